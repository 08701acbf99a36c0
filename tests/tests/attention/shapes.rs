//! Lengths, layouts, masks and scores, forward and backward.

use tlx_reference::Precision::{Bf16, F16};
use tlx_reference::{Attention as Problem, Layout};
use tlx_tests::{Target, on_each_target};

use crate::problems::{ONE_HEAD, causal, dense, jagged, laid_out, rising, shared};
use crate::run::{Run, check};

on_each_target!(lengths, head_dims, value_dims, layouts, windows, scores);

fn lengths(target: Target) {
    let device = target.device();
    let equal = [1, 127, 128, 129, 256, 600].map(|length| (length, length));
    let unequal = [(1, 127), (1, 600), (127, 129), (257, 384), (127, 1), (129, 127), (600, 129)];
    for (turn, (q_len, k_len)) in equal.into_iter().chain(unequal).enumerate() {
        let (one, other) = if turn % 2 == 0 { (Bf16, F16) } else { (F16, Bf16) };
        check(&device, &dense(one, ONE_HEAD, [1, q_len, k_len]));
        check(&device, &causal(dense(other, ONE_HEAD, [1, q_len, k_len])));
    }
}

/// Each shipped kernel, at its own head dim and at one that it pads. The gaps hold NaN.
fn head_dims(target: Target) {
    let (device, run) = (target.device(), Run { strided: true, ..Run::default() });
    let padded = [(8, F16), (40, Bf16), (72, Bf16), (96, F16), (136, F16), (248, Bf16)];
    let whole = [64, 128, 256].into_iter().flat_map(|head_dim| [(head_dim, Bf16), (head_dim, F16)]);
    for (head_dim, precision) in whole.chain(padded) {
        let heads = [2, 1, head_dim];
        run.check(&device, &causal(jagged(precision, heads, &[0, 70, 75], &[0, 200, 209])));
    }
}

fn value_dims(target: Target) {
    let (device, run) = (target.device(), Run { strided: true, ..Run::default() });
    for (head_dim, value_dim, precision) in [(192, 128, Bf16), (96, 64, F16), (64, 128, Bf16)] {
        let problem = jagged(precision, [2, 1, head_dim], &[0, 70, 75], &[0, 200, 209]);
        run.check(&device, &causal(problem).with_value_dim(value_dim));
    }
}

fn layouts(target: Target) {
    let (device, heads) = (target.device(), [2, 1, 64]);
    // Some rows lie before the first sequence, and some after the last.
    let (queries, keys) = (Some(vec![3, 70, 70, 200]), Some(vec![130, 135, 150, 300]));
    let used = Some(vec![4, 0, 129]);
    for (q_offsets, k_offsets, k_used, shared_q) in [
        (queries.clone(), keys.clone(), None, false),
        (queries, None, used.clone(), false),
        (None, keys.clone(), used.clone(), false),
        (None, keys, None, true),
        (None, None, used, true),
    ] {
        let q_len = if q_offsets.is_some() { 340 } else { 70 };
        let k_len = if k_offsets.is_some() { 310 } else { 140 };
        let layout = Layout { q_offsets, k_offsets, k_used, shared_q };
        let problem = laid_out(layout, Bf16, heads, [3, q_len, k_len]);
        Run { allocates: true, ..Run::default() }.check(&device, &problem);
        Run::deterministic().check(&device, &causal(problem.with_dlse()));
    }
    check(&device, &shared(F16, ONE_HEAD, 130, &[0, 300, 301, 560]).with_dlse());
}

fn windows(target: Target) {
    let device = target.device();
    let problem = jagged(Bf16, ONE_HEAD, &[0, 300, 340], &[0, 200, 500]);
    for (window, top_left) in [
        ((Some(0), Some(0)), false),
        ((Some(30), Some(30)), true),
        ((Some(130), None), false),
        ((None, Some(0)), true),
        ((Some(-100), Some(140)), true),
        ((Some(i32::MAX), Some(i32::MAX)), false),
    ] {
        check(&device, &Problem { window, top_left, ..problem.clone() });
    }
}

/// The forward kernels rescale when a maximum has risen by 8: at every block, at some, or at none.
fn scores(target: Target) {
    let device = target.device();
    for (precision, causal, slope) in
        [(Bf16, false, 3.0), (F16, true, 7.0), (Bf16, true, 20.0), (F16, false, -20.0)]
    {
        let problem = Problem { causal, ..dense(precision, ONE_HEAD, [1, 200, 900]) };
        check(&device, &rising(problem, slope));
    }
    for scale in [2f64.powi(-20), 0.25] {
        check(&device, &Problem { scale, ..causal(dense(Bf16, ONE_HEAD, [1, 130, 300])) });
    }
}
