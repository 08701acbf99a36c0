//! The kernels that quantise `bf16` to FP8 and to MXFP8, as its [notes](super::notes) say.

use tlx::*;

use super::blocks::{Extents, Place, for_each_block, hadamard};
use super::notes::Notes;
use super::scales::LEAST_SCALE;
use super::{SCALED_ROWS, packed};
use crate::problem::Side;

/// The tensors' ragged maps.
#[derive(Clone, Copy, Parameter, State)]
struct Tensors {
    x: Desc<bf16>,
    data: Desc<u8>,
}

/// Contiguous scales, of which each head has room for `stride` blocks.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Written<T: Element> {
    pub scales: Ptr<T>,
    pub stride: I32,
}

/// FP8 with an `f32` scale for each block, which takes its largest magnitude to the type's. The type
/// is `e4m3`, or `e5m2` if `is_e5m2`.
///
/// Where there is a centre, the scale is the next power of two. A row of zeros then rounds exactly, if
/// the centre has no more bits than the type.
#[tlx::kernel]
pub fn quantise_fp8(
    head_dim: &usize,
    tensors: Tensors,
    side: Side,
    extents: Extents,
    notes: Notes,
    written: Written<f32>,
    is_e5m2: Bool,
) {
    let head_dim = *head_dim;
    let largest_code = select(is_e5m2, val(e5m2::MAX), e4m3::MAX);
    let peak = |at: Place| notes.of(at.sequence, extents.batch, at.span.head).peak();
    let maps = (tensors.x, tensors.data);
    for_each_block(head_dim, maps, (side, extents, notes), peak, |block, to| {
        let (rows, rotates) = (block.centred_rows(8), block.is_rotated());
        let norm = select(rotates, val((head_dim as f32).sqrt().recip()), 1.0);
        let x = if rotates { hadamard((rows * block.signs()).to()) } else { rows.to() };
        let largest = x.abs().reshape([SCALED_ROWS * head_dim]).reduce_max(0).item();
        let scale = (largest * norm / largest_code).max(LEAST_SCALE);
        let power = ((scale.bitcast::<u32>() + 0x007f_ffff) & 0x7f80_0000).bitcast::<f32>();
        let scale = select(block.found() > 0.0, power, scale);
        (written.scales + block.scales(written.stride)).store(scale);
        let x = x * (norm / scale);
        if is_e5m2 {
            local_store(to, x.to::<e5m2>().bitcast());
        } else {
            local_store(to, x.to::<e4m3>().bitcast());
        }
    });
}

/// The scales along the head dim, and those along the sequence. One may be null.
#[derive(Clone, Copy, Parameter, State)]
struct Packed {
    rows: Written<e8m0>,
    columns: Written<e8m0>,
}

/// MXFP8 with packed scales along the head dim, along the sequence, or both. For both, each square of
/// 32 by 32 has one scale, so that the data serves either way.
#[tlx::kernel]
pub fn quantise_mxfp8(tensors: Tensors, side: Side, extents: Extents, notes: Notes, all: Packed) {
    use packed::{HEAD_DIM, RUN};

    let (maps, runs) = ((tensors.x, tensors.data), HEAD_DIM / RUN);
    let nothing = |_| val(0.0);
    for_each_block(HEAD_DIM, maps, (side, extents, notes), nothing, |block, to| {
        let [of_rows, of_columns] = [all.rows, all.columns]
            .map(|it| it.scales + block.scales(it.stride).to::<i64>() * packed::BYTES);
        let places = packed::places(val(0), runs);
        if all.rows.scales.is_null() {
            let x = block.in_layout(&Layout::new().along(1, HEAD_DIM / 2, 2).along(0, runs, RUN));
            let (data, scales) = to_mxfp8_block::<e4m3>(x.to::<f32>().trans());
            local_store(to, data.trans().bitcast());
            (of_columns + places).store(scales);
        } else if all.columns.scales.is_null() {
            let (data, scales) = to_mxfp8_block::<e4m3>(block.centred_rows(RUN).to());
            local_store(to, data.bitcast());
            (of_rows + places).store(scales);
        } else {
            let (data, scales) = to_mxfp8_32x32_block::<e4m3>(block.centred_rows(RUN).to());
            local_store(to, data.bitcast());
            (of_rows + places).store(scales);
            (of_columns + packed::transposed_places(val(0), runs)).store(scales);
        }
    });
}
