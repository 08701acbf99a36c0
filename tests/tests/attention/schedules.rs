//! Results do not depend on how tiles reach CTAs, or on the order in which warps run.

use tlx_kernels::Scheduler;
use tlx_reference::Precision::{Bf16, F16};
use tlx_reference::{Attention as Problem, Layout};
use tlx_runtime::{Arch, Device};
use tlx_tests::{Target, on_each_target};

use crate::problems::{ONE_HEAD, causal, dense, jagged, laid_out, rising, shared};
use crate::run::{Run, check};

on_each_target!(each_scheduler, grids, the_same_bits);

/// Each way to schedule that `device` has.
pub fn ways(device: &Device) -> Vec<Run<'static>> {
    let by = |scheduler| Run { scheduler: Some(scheduler), ..Run::default() };
    let mut ways = vec![
        by(Scheduler::Zigzag),
        by(Scheduler::Counter),
        Run { planned: true, ..Run::default() },
        Run::confined(device, 1),
    ];
    if device.arch() != Arch::Sm90a {
        let alone = |run| Run { backward_ctas: Some(1), ..run };
        let launch_control = by(Scheduler::LaunchControl);
        ways.extend([launch_control, alone(launch_control), alone(by(Scheduler::Zigzag))]);
    }
    ways
}

fn each_scheduler(target: Target) {
    let device = target.device_with(2, 3);
    let (q_offsets, k_offsets) = (Some(vec![2, 290, 290, 300]), Some(vec![1, 270, 280, 281]));
    let layout = Layout { q_offsets, k_offsets, ..Layout::default() };
    let uneven = laid_out(layout, Bf16, ONE_HEAD, [3, 305, 290]);
    for problem in [causal(uneven), dense(F16, [2, 2, 128], [1, 70, 260])] {
        let whole = |run| Run { splits: Some(1), ..run };
        let first = whole(Run::default()).check(&device, &problem);
        for run in ways(&device) {
            let results = whole(run).check(&device, &problem);
            assert!(results.out == first.out && results.lse == first.lse, "{run:?} differs");
        }
    }
}

/// With these lengths a CTA meets tiles of odd and even numbers of blocks, and of none.
fn grids(target: Target) {
    for (sm_count, causal) in [(1, true), (2, false), (3, true)] {
        let (device, heads) = (target.device_with(1, sm_count), sm_count as usize + 1);
        let problem = Problem { causal, ..dense(Bf16, [heads, heads, 128], [1, 530, 260]) };
        Run::confined(&device, sm_count).check(&device, &problem);
    }
    check(&target.device_with(0, 64), &dense(Bf16, [2, 1, 128], [1, 300, 100]));
}

/// A race that stays within the bounds would still change some bits.
fn the_same_bits(target: Target) {
    // A GPU needs many tiles at once before their order varies.
    let heads = if target == Target::Gpu { [32, 16, 128] } else { [2, 1, 128] };
    let windowed = jagged(F16, heads, &[0, 20, 300], &[0, 130, 520]);
    for problem in [
        rising(causal(dense(Bf16, heads, [1, 200, 400])), 9.0),
        Problem { window: (Some(150), Some(20)), ..windowed },
        shared(Bf16, heads, 70, &[0, 260, 270, 400]),
    ] {
        let run = Run { splits: Some(2), ..Run::deterministic() };
        let first = run.check(&target.device_with(1, 1), &problem);
        for seed in 2..4 {
            let device = target.device_with(seed, seed as u32);
            assert!(run.results(&device, &problem) == first, "seed {seed} differs");
        }
    }
}
