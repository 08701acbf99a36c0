//! `differentiate`, against central differences in float64.

use tlx_compiler_tests::kernels;
use tlx_harness::{Target, on_each_target};
use tlx_runtime::Buffer;

on_each_target!(slopes_are_those_of_the_functions);

/// Those of `kernels/derivatives.rs`, or for a stated slope its integral.
const FUNCTIONS: [fn(f64, f64) -> f64; 10] = [
    |x, w| -(x * w).tanh(),
    |x, w| (x.abs() + 0.5).log2() - w,
    |x, w| x.hypot(w),
    |x, w| w.exp2() / x.hypot(1.0),
    |x, w| x / (x * x + w * w) + 1.0 / (x + 9.0),
    |x, w| x.min(w).max(x / 4.0),
    |x, w| if x > 0.0 { x * w } else { w - x },
    |x, w| x * w,
    |x, _| x.exp2() / 2f64.ln(),
    |x, w| x + [x, x.exp2(), x * x * w][usize::from(w > 0.0) + usize::from(w > 1.0)],
];

fn slopes_are_those_of_the_functions(target: Target) {
    let (device, step) = (target.device(), 1e-6);
    let xs = Vec::from_iter((0..128).map(|i| (i as f32 - 63.5) / 32.0));
    let x = Buffer::from_slice(&device, &xs).unwrap();
    for weight in [-0.75, 0.5, 1.5] {
        let out = Buffer::<f32>::zeros(&device, FUNCTIONS.len() * 256).unwrap();
        let kernel = kernels::Slopes { x: x.flat(), weight, out: out.flat() };
        // SAFETY: both buffers are as large as the kernel needs.
        unsafe { kernel.launch(&device, [1, 1, 1]) }.unwrap();
        for (index, found) in out.to_vec().unwrap().into_iter().enumerate() {
            let (f, x, w) = (FUNCTIONS[index / 256], f64::from(xs[index % 128]), f64::from(weight));
            let (dx, dw) = if index % 256 < 128 { (step, 0.0) } else { (0.0, step) };
            let exact = (f(x + dx, w + dw) - f(x - dx, w - dw)) / (2.0 * step);
            // A GPU's tanh is good to 2^-11, and its square is scaled by up to 2.
            let bound = if index < 256 { 2e-3 } else { 1e-5 };
            assert!((f64::from(found) - exact).abs() < bound, "{index}, {w}: {found}, not {exact}");
        }
    }
}
