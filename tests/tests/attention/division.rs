//! Tiles of several heads, and tiles whose keys are split.

use tlx_reference::Attention as Problem;
use tlx_reference::Precision::{Bf16, F16};
use tlx_tests::{Target, on_each_target};

use crate::problems::{causal, dense, jagged, rising, shared};
use crate::run::Run;
use crate::schedules::ways;

on_each_target!(packed_heads, split_keys, long_heads, served_batches);

fn forward(problem: Problem) -> Problem {
    Problem { dout: None, ..problem }
}

/// With one multiprocessor, the fewer tiles of packed heads are always the faster.
fn packed_heads(target: Target) {
    let device = target.device();
    let run = Run { strided: true, ..Run::confined(&device, 1) };
    for problem in [
        dense(Bf16, [8, 1, 128], [2, 1, 140]),
        causal(dense(F16, [14, 2, 64], [1, 37, 200])),
        causal(dense(Bf16, [40, 1, 32], [1, 9, 5])),
        Problem { window: (Some(20), Some(3)), ..dense(Bf16, [3, 1, 256], [1, 150, 150]) },
        causal(jagged(Bf16, [10, 2, 96], &[3, 4, 4, 50, 57], &[0, 150, 160, 290, 291])),
        shared(F16, [4, 1, 128], 11, &[0, 130, 131]),
    ] {
        run.check(&device, &forward(problem));
    }
}

/// Some splits get no block, and the maxima of the others lie far apart.
fn split_keys(target: Target) {
    let device = target.device_with(1, 5);
    let steep = rising(causal(dense(Bf16, [2, 1, 128], [1, 140, 1200])), 20.0);
    let uneven = causal(jagged(F16, [2, 2, 72], &[2, 5, 5, 140], &[0, 700, 720, 800]));
    for problem in [steep, uneven, shared(Bf16, [1, 1, 64], 9, &[0, 0, 300])].map(forward) {
        for (run, splits) in ways(&device).into_iter().zip([2, 3, 5, 11, 4]) {
            Run { splits: Some(splits), strided: true, ..run }.check(&device, &problem);
        }
    }
}

/// Their last 32 sequences go by falling keys, of which some have equally many.
fn served_batches(target: Target) {
    let device = target.device();
    let offsets = |first: i32, lengths: &[i32]| {
        Vec::from_iter((0..=lengths.len()).map(|end| first + lengths[..end].iter().sum::<i32>()))
    };
    let many = [|it| it % 3, |it| it * 331 % 1100]
        .map(|of: fn(i32) -> i32| Vec::from_iter((0..34).map(of)));
    for [queries, keys] in [[vec![2, 140, 0, 1, 1], vec![300, 700, 900, 0, 700]], many] {
        let problem = jagged(Bf16, [2, 1, 64], &offsets(3, &queries), &offsets(0, &keys));
        let run = Run { splits: (queries.len() < 32).then_some(2), ..Run::default() };
        run.check(&device, &forward(causal(problem)));
    }
}

/// Values of more than 256 columns take two launches.
fn long_heads(target: Target) {
    let device = target.device();
    for (head_dim, value_dim, splits) in [(512, 512, 1), (264, 264, 2), (64, 320, 1)] {
        let problem = causal(jagged(Bf16, [2, 1, head_dim], &[0, 70, 75], &[0, 90, 99]));
        let run = Run { splits: Some(splits), strided: true, ..Run::default() };
        run.check(&device, &forward(problem).with_value_dim(value_dim));
    }
}
