//! Each optimisation of the Blackwell kernels, switched away from its default. Zigzag dealing and
//! launch control are chosen at launch, and `schedules.rs` has their tests.

use tlx_kernels::Scheduler;
use tlx_reference::Attention as Problem;
use tlx_reference::Precision::{Bf16, F16};
use tlx_runtime::{Arch, Kernel};
use tlx_tests::{Target, kernels, on_each_target};

use crate::problems::{ONE_HEAD, dense, jagged, rising};
use crate::run::{Run, check, own};

on_each_target!(sm_100a: forwards, backwards, pairs, the_polynomial_keeps_nan, turns_of_two_passes);

/// Short and empty tiles, and a long one with masked steps at both ends and whole ones between.
fn problem() -> Problem {
    let problem = jagged(Bf16, ONE_HEAD, &[0, 9, 14, 284, 290], &[0, 130, 130, 730, 740]);
    Problem { window: (Some(400), Some(10)), ..problem }
}

fn each(prefix: &str) -> Vec<&'static Kernel> {
    let is_pair = |name: &str| name.contains("_pair_");
    let fits = |name: &str| name.starts_with(prefix) && is_pair(name) == is_pair(prefix);
    let found = Vec::from_iter(kernels::KERNELS.iter().filter(|it| fits(it.0)).map(|it| it.1));
    assert!(!found.is_empty());
    found
}

fn forwards(target: Target) {
    let problem = rising(Problem { dout: None, ..problem() }, 9.0);
    for (kernel, seed) in each("blackwell_forward_").into_iter().zip(0..) {
        let run = Run { forward_kernel: own(kernel), ..Run::default() };
        run.check(&target.device_with(seed, 1), &problem);
    }
}

fn backwards(target: Target) {
    for (kernel, seed) in each("blackwell_backward_").into_iter().zip(0..) {
        let run = Run { backward_kernel: own(kernel), ..Run::default() };
        run.check(&target.device_with(seed, 1), &problem());
    }
}

fn pairs(target: Target) {
    let schedulers = [Scheduler::Zigzag, Scheduler::LaunchControl].into_iter().cycle();
    for (kernel, scheduler) in each("blackwell_backward_pair_").into_iter().zip(schedulers) {
        let run =
            Run { backward_kernel: own(kernel), scheduler: Some(scheduler), ..Run::default() };
        run.check(&target.device_with(0, 2), &problem());
    }
}

/// Key 15 falls to the polynomial, whose clamp must not hide it.
fn the_polynomial_keeps_nan(target: Target) {
    let mut problem = Problem { dout: None, ..dense(Bf16, ONE_HEAD, [1, 4, 16]) };
    problem.k[15 * 128] = f64::NAN;
    let results = Run::default().results(&target.device(), &problem);
    assert!(results.out.iter().all(|element| element.is_nan()));
}

/// Above a head dim of 128 each pass takes its own turn, except in a block of one query.
fn turns_of_two_passes(target: Target) {
    let problem = dense(F16, [1, 1, 256], [1, 65, 400]);
    let run = Run { splits: Some(1), ..Run::deterministic() };
    let first = run.check(&target.device_with(0, 1), &problem);
    for seed in 1..4 {
        assert!(run.results(&target.device_with(seed, 4), &problem) == first);
    }
}

/// Its forward kernel has no polynomial.
#[test]
fn the_shipped_kernels_of_sm_103a() {
    check(&Target::Simulated(Arch::Sm103a).device(), &problem());
}
