//! `device_print` and `device_assert`.

use tlx_compiler_tests::kernels::{Chatty, Flood, Picky};
use tlx_harness::{Target, on_each_target};
use tlx_runtime::{Buffer, Error, capture_prints};

on_each_target!(
    prints_come_in_order,
    a_full_log_says_what_it_lost,
    a_failed_assertion_names_its_line
);

fn prints_come_in_order(target: Target) {
    let of_cta = |y: i32| {
        let lines = [
            format!("tiles: turn = {}", -y),
            "tiles: x = [[0.0, -0.0, 0.0], [0.0, 0.0, 0.0]]".into(),
            format!("tiles: turn = {}", 1 - y),
            "tiles: x = [[0.5, -1.0, 2.0], [3.0, 4.0, 500.0]]".into(),
            "tiles: small = [true, true, false]".into(),
            "tiles: fp8 = [[3.5, 3.0, 448.0]]".into(),
            "pair.0: wide = -1099511627776".into(),
            "pair.1: wide = -1099511627775".into(),
        ];
        lines.map(|line| format!("(0, {y}, 0) {line}\n")).concat()
    };
    for seed in 0..3 {
        let device = target.device_with(seed, 2);
        let data = Buffer::from_slice(&device, &[0.5f32, -1.0, 2.0, 3.0, 4.0, 500.0]).unwrap();
        let kernel = Chatty { data: data.flat(), turns: 2 };
        // SAFETY: the kernel reads six numbers.
        let (outcome, text) = capture_prints(|| unsafe { kernel.launch(&device, [1, 2, 1]) });
        outcome.unwrap();
        assert_eq!(text, of_cta(0) + &of_cta(1));
    }
}

fn a_full_log_says_what_it_lost(target: Target) {
    // SAFETY: the kernel takes no memory.
    let (outcome, text) =
        capture_prints(|| unsafe { Flood { turns: 66 }.launch(&target.device(), [1; 3]) });
    outcome.unwrap();
    let first = format!("(0, 0, 0) main: i = {:?}", Vec::from_iter(0..1024));
    assert_eq!(text.lines().next(), Some(&*first));
    assert_eq!(text.lines().last(), Some("`flood` printed 2048 more elements, which were lost"));
}

/// A trap ends the process's use of the GPU, so there this test must run alone.
fn a_failed_assertion_names_its_line(target: Target) {
    let device = target.device();
    // SAFETY: the kernel takes no memory.
    let run = |limit| capture_prints(|| unsafe { Picky { limit }.launch(&device, [1; 3]) });
    run(384).0.unwrap();
    let (outcome, text) = run(383);
    assert_eq!(text, "(0, 0, 0) main: limit = 383\n");
    let Err(Error::Assertion { kernel, task, location, message, .. }) = outcome else {
        panic!("{outcome:?}");
    };
    assert_eq!([kernel, task, message], ["picky", "main", "every index is below the limit"]);
    let source = include_str!("../kernels/logs.rs");
    let line = 1 + source.lines().position(|line| line.ends_with("// fails")).unwrap();
    assert!(location.contains(&format!("kernels/logs.rs:{line}:")), "{location}");
}
