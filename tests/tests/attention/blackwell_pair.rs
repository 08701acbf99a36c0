//! Both ways in which a pair's backward pass lays out tensor memory.

use std::ops::Range;

use tlx_kernels::Scheduler;
use tlx_reference::Expected;
use tlx_reference::Precision::{Bf16, F16};
use tlx_runtime::{Arch, capture_timelines};
use tlx_tests::{Target, on_each_target};

use crate::problems::{causal, dense, jagged};
use crate::run::{Run, check};

on_each_target!(sm_100a: layouts);

fn layouts(target: Target) {
    under_schedules(target, 192, 0..1);
}

#[test]
#[ignore = "takes minutes; `make sweep` runs it"]
fn many_schedules() {
    for head_dim in [192, 128] {
        under_schedules(Target::Simulated(Arch::Sm100a), head_dim, 0..20);
    }
    under_schedules(Target::Simulated(Arch::Sm103a), 192, 0..2);
}

/// Tiles have no step, one or several, and some have no keys for their second CTA.
fn under_schedules(target: Target, head_dim: usize, seeds: Range<u64>) {
    let uneven = jagged(F16, [1, 1, head_dim], &[0, 9, 14, 14, 284], &[0, 130, 130, 140, 440]);
    for (problem, splits) in [
        (dense(Bf16, [1, 1, head_dim], [1, 390, 260]), 1),
        (causal(uneven), 1),
        (causal(dense(Bf16, [4, 2, head_dim], [1, 140, 140])), 2),
    ] {
        let problem = problem.with_value_dim(128);
        let expected = Expected::new(&problem);
        for seed in seeds.clone() {
            let scheduler = Some([Scheduler::Zigzag, Scheduler::LaunchControl][seed as usize % 2]);
            let device = target.device_with(seed, 2 * (1 + seed as u32 / 2 % 2));
            Run { scheduler, backward_ctas: Some(2), splits: Some(splits), ..Run::default() }
                .check_against(&device, &problem, &expected);
        }
    }
}

#[test]
fn the_planner_takes_it_for_narrower_dims() {
    let device = Target::Simulated(Arch::Sm100a).device();
    let problem = dense(Bf16, [2, 1, 136], [1, 70, 200]).with_value_dim(72);
    let (_, timelines) = capture_timelines(|| check(&device, &problem));
    assert!(timelines.iter().any(|it| it.kernel == "attention_backward_pair_bf16_d192_v128"));
}
