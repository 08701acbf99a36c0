//! Clusters, asynchronous copies and shared storage, against known values.

mod clusters;
mod pointers;
mod refusals;
mod storage;
mod tasks;
mod tma;

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tlx_runtime::{Arg, Device, Kernel};

/// Small whole numbers, whose sums and products are exact.
fn integers(seed: u64, count: usize) -> Vec<f64> {
    let mut random = StdRng::seed_from_u64(seed);
    (0..count).map(|_| random.random_range(-99..100).into()).collect()
}

fn launch(kernel: &Kernel, device: &Device, grid: [usize; 3], args: &[(&str, Arg<'_>)]) {
    // SAFETY: each test sizes its tensors for its grid.
    let launched = unsafe { kernel.launch(device, grid.map(|ctas| ctas as u32), args) };
    launched.unwrap_or_else(|error| panic!("{error}"));
}

/// Asserts that the kernel's code for the device has each of these instructions or parts of them.
fn assert_uses(kernel: &Kernel, device: &Device, forms: &[&str]) {
    let bundle = kernel.bundle(device.arch()).unwrap();
    for form in forms {
        assert!(bundle.ptx.contains(form), "`{}` has no `{form}`", bundle.name);
    }
}

/// Arguments by name, from tensors or from scalars.
macro_rules! args {
    ($($tensor:ident),* $(; $($scalar:ident),*)?) => {
        &[
            $((stringify!($tensor), $tensor.view().into()),)*
            $($((stringify!($scalar), ($scalar as i32).into()),)*)?
        ]
    };
}
use args;
