//! A kernel that differentiates one function for each rule.

use tlx::*;

type Function = fn(Tile<f32>, F32) -> Tile<f32>;

#[tlx::device]
fn branching(x: Tile<f32>, weight: F32) -> Tile<f32> {
    let mut y = x;
    if weight > 0.0 {
        y = if weight > 1.0 { x * x * weight } else { x.exp2() };
    }
    y + x
}

/// For each function of 128 `x`s and a `weight`: its slopes along `x`, and then along `weight`.
#[tlx::kernel]
pub fn slopes(x: Ptr<f32>, weight: F32, out: Ptr<f32>) {
    let functions: [Function; 10] = [
        |x, w| -(x * w).tanh(),
        |x, w| (x.abs() + 0.5).log2() - w,
        |x, w| x.mul_add(x, w * w).sqrt(),
        |x, w| (x * x + 1.0).rsqrt() * w.exp2(),
        |x, w| x / (x * x + w * w) + (x + 9.0).recip(),
        |x, w| x.min(w).max(x * 0.25),
        |x, w| select(x.gt(0.0), x * w, w - x),
        |x, w| (x.to::<f16>() * w.to::<f16>()).to(),
        |x, w| with_slopes(x * w, [(x, x.exp2())]),
        branching,
    ];
    for (row, function) in functions.into_iter().enumerate() {
        let out = out + row * 256 + arange(128);
        let weight = || on_gradient(weight, move |slopes| (out + 128).store(slopes));
        let chain = differentiate((x + arange(128)).load(), |x| function(x, weight()));
        out.store(chain.backward(full([128], 1.0)));
        chain.run_hooks(full([128], 1.0));
    }
}
