use tlx_compiler_tests::kernels::{BulkCopies, ThreadLoads};
use tlx_harness::{Target, on_each_target};
use tlx_runtime::{Fenced, f16};

use crate::{args, assert_uses, integers, launch};

on_each_target!(bulk_loads_and_stores, masked_loads_by_threads);

fn bulk_loads_and_stores(target: Target) {
    for (seed, count) in (0..).zip([4, 132, 256]) {
        let (device, values) = (target.device_with(seed, 1), integers(0, 256));
        let from = Fenced::<f32>::packed(&device, &[256], &values);
        let to = Fenced::<f32>::packed(&device, &[count], &[]);
        launch(BulkCopies::kernel(), &device, [1; 3], args![from, to; count]);
        assert_eq!(to.read_wide(), Vec::from_iter(values[..count].iter().map(|value| 2.0 * value)));
    }
}

fn masked_loads_by_threads(target: Target) {
    for (seed, rows) in (0..).zip([1, 37, 64]) {
        let (device, mut values) = (target.device_with(seed, 1), integers(0, rows * 48));
        let floats = Fenced::<f32>::packed(&device, &[rows, 48], &values);
        let halves = Fenced::<f16>::packed(&device, &[rows, 48], &values);
        let to = Fenced::<f32>::packed(&device, &[64, 48], &[]);
        let copy = Fenced::<f16>::packed(&device, &[64, 48], &[]);
        launch(ThreadLoads::kernel(), &device, [1; 3], args![floats, halves, to, copy; rows]);

        values.resize(64 * 48, 0.0);
        assert_eq!(to.read_wide(), values);
        assert_eq!(copy.read_wide(), values);
        assert_uses(ThreadLoads::kernel(), &device, &["cp.async.ca", "cp.async.cg"]);
    }
}
