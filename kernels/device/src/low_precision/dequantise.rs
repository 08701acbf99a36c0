//! The kernel that takes FP8 and MXFP8 back to `bf16`.

use tlx::*;

use super::blocks::{Extents, Place, for_each_block, hadamard};
use super::notes::Notes;
use super::quantise::Written;
use super::scales::{Run, Strided};
use super::{SCALED_ROWS, packed};
use crate::problem::Side;

/// The scales of the data's format. Those of the other format are null.
#[derive(Clone, Copy, Parameter, State)]
struct Scales {
    fp8: Strided,
    /// Along the head dim.
    mx: Written<e8m0>,
}

/// Writes to `x` the numbers that `data` stands for.
#[tlx::kernel]
pub fn dequantise(
    head_dim: &usize,
    data: Desc<u8>,
    x: Desc<bf16>,
    side: Side,
    extents: Extents,
    notes: Notes,
    scales: Scales,
    is_e5m2: Bool,
) {
    let (head_dim, is_mx) = (*head_dim, !scales.mx.scales.is_null());
    let scale = |Place { sequence, span, row }| {
        let exists = !is_mx & (sequence >= 0) & (sequence < extents.batch) & (row < span.len);
        let scale = Run::new(scales.fp8, side, sequence, span).load(row, exists);
        select(notes.of(sequence, extents.batch, span.head).is_genuine(), scale, f32::NAN)
    };
    for_each_block(head_dim, (data, x), (side, extents, notes), scale, |block, to| {
        let (codes, scale) = (block.rows(8), block.found());
        let mut x: Tile<f32> =
            if is_e5m2 { codes.bitcast::<e5m2>().to() } else { codes.bitcast::<e4m3>().to() };
        if head_dim == packed::HEAD_DIM && is_mx {
            let (runs, start) = (head_dim / packed::RUN, block.scales(scales.mx.stride));
            let tile = scales.mx.scales + start.to::<i64>() * packed::BYTES;
            let powers = (tile + packed::places(val(0), runs)).load().to::<f32>().expand_dims(2);
            x = (x.reshape([SCALED_ROWS, runs, packed::RUN]) * powers).reshape(x.shape());
        }
        if block.is_rotated() {
            x = hadamard(x) * (head_dim as f32).sqrt().recip() * block.signs().to::<f32>();
        }
        local_store(to, x.mul_add(scale, block.centre().to::<f32>()).to());
    });
}
