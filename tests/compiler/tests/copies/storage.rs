use tlx_compiler_tests::kernels::{OtherShapes, SharedOverlap, SwapQuarters, TensorOverlap};
use tlx_harness::{Target, on_each_target};
use tlx_runtime::{Fenced, Kernel};

use crate::{args, assert_uses, integers, launch};

on_each_target!(overlap_in_shared_memory, reshaped_and_reinterpreted_views, parts_of_a_view);
on_each_target!(sm_100a: overlap_in_tensor_memory);

fn overlap_in_shared_memory(target: Target) {
    let places = [
        "large space=shared offset=0 stride=32768",
        "pairs.0 space=shared offset=0 stride=32768",
        "pairs.1 space=shared offset=8192 stride=32768",
        "singles space=shared offset=16384 stride=32768",
    ];
    check_overlap(target, SharedOverlap::kernel(), &places);
}

fn overlap_in_tensor_memory(target: Target) {
    let places =
        ["pairs.1 space=tensor offset=16 stride=64", "singles space=tensor offset=32 stride=64"];
    check_overlap(target, TensorOverlap::kernel(), &places);
}

fn check_overlap(target: Target, kernel: &Kernel, places: &[&str]) {
    let (device, values) = (target.device(), integers(0, 10 * 2048));
    let from = Fenced::<f32>::packed(&device, &[10, 2048], &values);
    let to = Fenced::<f32>::packed(&device, &[7, 2048], &[]);
    launch(kernel, &device, [1; 3], args![from, to]);
    assert_eq!(to.read_wide(), values[3 * 2048..]);
    assert_uses(kernel, &device, places);
}

fn reshaped_and_reinterpreted_views(target: Target) {
    let (device, values) = (target.device(), integers(0, 2048));
    let tensor = |shape: &[usize], values: &[f64]| Fenced::<f32>::packed(&device, shape, values);
    let (from, stacked, half) =
        (tensor(&[32, 64], &values), tensor(&[2, 16, 64], &[]), tensor(&[32, 32], &[]));
    launch(OtherShapes::kernel(), &device, [1; 3], args![from, stacked, half]);
    assert_eq!(stacked.read_wide(), values);
    assert_eq!(half.read_wide(), Vec::from_iter(values.chunks(64).map(|row| &row[32..])).concat());
}

fn parts_of_a_view(target: Target) {
    let (device, values) = (target.device(), integers(0, 2048));
    let [from, to] = [&values[..], &[]].map(|it| Fenced::<f32>::packed(&device, &[32, 64], it));
    launch(SwapQuarters::kernel(), &device, [1; 3], args![from, to]);
    assert_eq!(to.read_wide(), Vec::from_iter((0..2048).map(|at| values[at ^ (16 * 64 + 32)])));
}
