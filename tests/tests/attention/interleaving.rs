//! Backward tiles whose steps are split, and the head dims that only some kernels have.

use tlx_reference::Precision::{Bf16, F16};
use tlx_reference::{Attention as Problem, Layout};
use tlx_tests::{Target, on_each_target};

use crate::problems::{causal, dense, jagged, laid_out, shared};
use crate::run::Run;
use crate::schedules::ways;

on_each_target!(split_steps, split_turns, each_head_dim);

/// Splits take heads, blocks or both, and some get nothing.
fn split_steps(target: Target) {
    let device = target.device_with(1, 5);
    let uneven = causal(jagged(F16, [4, 2, 128], &[2, 5, 5, 200], &[1, 140, 150, 290]));
    let layout = Layout { k_used: Some(vec![0, 129]), ..Layout::default() };
    let partly_used = laid_out(layout, Bf16, [3, 1, 40], [2, 260, 140]);
    for (problem, counts) in [(uneven, [2, 3, 4, 7, 2]), (partly_used, [3, 6, 2, 9, 3])] {
        for (run, splits) in ways(&device).into_iter().zip(counts) {
            Run { splits: Some(splits), strided: true, ..run }.check(&device, &problem);
        }
    }
    let run = Run { splits: Some(2), ..Run::default() };
    run.check(&device, &shared(Bf16, [2, 1, 64], 70, &[0, 0, 300]));
}

/// Runs of tiles of one step fill the mailbox while turns are due.
fn split_turns(target: Target) {
    let heads = if target == Target::Gpu { [32, 8, 128] } else { [4, 1, 128] };
    let windowed = Problem { window: (Some(130), Some(20)), ..dense(Bf16, heads, [1, 280, 390]) };
    for (problem, splits) in [(windowed, 6), (dense(F16, heads, [1, 5, 1100]), 4)] {
        let run = Run { splits: Some(splits), ..Run::deterministic() };
        let first = run.check(&target.device_with(1, 1), &problem);
        for seed in 2..4 {
            let device = target.device_with(seed, seed as u32);
            assert!(run.results(&device, &problem) == first, "seed {seed} differs");
        }
    }
}

/// Each kernel at its own dims, and some at dims that they pad. Tiles take turns, in every pass.
fn each_head_dim(target: Target) {
    let device = target.device();
    let own = [(32, 32), (80, 80), (96, 96), (64, 128), (192, 128), (192, 192), (512, 512)];
    for (turn, (head_dim, value_dim)) in own.into_iter().chain([(160, 72), (264, 8)]).enumerate() {
        let precision = if turn % 2 == 0 { Bf16 } else { F16 };
        let problem = jagged(precision, [2, 1, head_dim], &[0, 130, 135], &[0, 140, 149]);
        let run = Run { splits: Some(1 + turn as u32 % 2), strided: true, ..Run::deterministic() };
        run.check(&device, &causal(problem).with_value_dim(value_dim));
    }
}
