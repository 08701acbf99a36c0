//! Powers of two by multiply-adds, which run beside the special-function unit.

use tlx::*;

/// Columns are shared between the two ways in runs of this many.
const RUN: usize = 16;

/// Adding this rounds to a whole number, and leaves its biased exponent in the lowest bits.
const ROUNDER: f32 = (3 << 22) as f32 + 127.0;

/// The polynomial for 2^f for |f| <= 1/2, from the fourth power down. The relative error is below
/// 3e-6; a cubic's 1e-4 would show in the LSE.
const COEFFICIENTS: [f32; 5] = [0.009_582_9, 0.055_906_4, 0.240_241, 0.693_124_2, 1.0];

/// `x.exp2()` for `x` below 127, with `share` of each 16 columns by a polynomial.
pub(crate) fn exp2_partly_by_polynomial(x: Tile<f32>, share: usize) -> Tile<f32> {
    assert!(share < RUN, "the polynomial takes fewer than {RUN} of each {RUN} columns");
    if share == 0 {
        return x.exp2();
    }
    let part = |first, columns| x.slice([0, first], [x.shape()[0], columns]);
    let run = |at| [part(at, RUN - share).exp2(), polynomial(part(at + RUN - share, share))];
    concat(&Vec::from_iter((0..x.shape()[1]).step_by(RUN).flat_map(run)), 1)
}

/// `-inf` gives exactly 0, and a NaN stays one, which `max` would not let it.
fn polynomial(x: Tile<f32>) -> Tile<f32> {
    let x = select(x.lt(-127.0), -127.0, x);
    let rounded = x + ROUNDER;
    let (fraction, [highest, rest @ ..]) = (x - (rounded - ROUNDER), COEFFICIENTS);
    let power = rest.into_iter().fold(full(x.shape(), highest), |sum, c| sum.mul_add(fraction, c));
    power * (rounded.bitcast::<i32>() << 23).bitcast::<f32>()
}
