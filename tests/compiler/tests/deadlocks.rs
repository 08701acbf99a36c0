//! A debug build of a kernel that hangs names its task, barrier and line.

use tlx_harness::{Target, debug_kernel, on_each_target};
use tlx_runtime::{Error, Kernel, SimulationErrorKind};

on_each_target!(an_mbarrier, a_named_barrier);

fn an_mbarrier(target: Target) {
    check(target, &debug_kernel!("starved_consumer"), ["consumer", "ready", "endless mbarrier"]);
}

fn a_named_barrier(target: Target) {
    check(target, &debug_kernel!("missed_turn"), ["second", "turns", "endless named barrier"]);
}

/// A trap ends the process's use of the GPU, so there each of these tests must run alone.
fn check(target: Target, kernel: &Kernel, [task, barrier, comment]: [&str; 3]) {
    let source = include_str!("../kernels/deadlocks.rs");
    let line = 1 + source.lines().position(|line| line.ends_with(comment)).unwrap();
    let place = format!("kernels/deadlocks.rs:{line}:");
    let device = target.device();
    let run = |count: i32| {
        // SAFETY: the kernel takes no memory, and has two barriers in its array.
        unsafe { kernel.launch(&device, [1, 1, 1], &[("count", count.into())]) }?;
        device.synchronize()
    };
    run(1).unwrap();
    let error = run(2).unwrap_err();
    match (&error, target) {
        (Error::Timeout(waits), Target::Gpu) => assert_eq!(waits.len(), 1, "{error}"),
        (Error::Simulation(found), Target::Simulated(_)) => {
            assert_eq!(found.kind(), SimulationErrorKind::Deadlock, "{error}");
        }
        _ => panic!("{error}"),
    }
    let text = error.to_string();
    for words in [format!("task `{task}`"), format!("`{barrier}"), place] {
        assert!(text.contains(&words), "{words} is not in:\n{text}");
    }
}
