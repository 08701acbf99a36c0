//! The kernels that quantise `bf16` to FP8 and to MXFP8, as its [records](super::notes) say. They write
//! the rest of its notes.

use tlx::*;

use super::blocks::{Block, BothNotes, Extents, Subject, for_each_block, nth};
use super::notes::{Choices, Notes};
use super::packed;
use super::scales::LEAST_SCALE;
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
    stride: I32,
}

impl<T: Element> Written<T> {
    /// Those of the block with these indices, if each has `count`.
    pub fn at(self, [batch, head, block]: [I32; 3], heads: I32, count: usize) -> Ptr<T> {
        self.scales + ((batch * heads + head) * self.stride + block).to::<i64>() * count
    }
}

/// Whether FP8 data is `e5m2`, and not `e4m3`.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Codes {
    is_e5m2: Bool,
}

#[tlx::device]
impl Codes {
    /// The scale that takes the largest magnitude of `x` to the type's.
    pub fn scale(self, x: Tile<f32>) -> F32 {
        let largest = x.abs().reshape([x.shape().elements()]).reduce_max(0).item();
        largest / select(self.is_e5m2, val(e5m2::MAX), e4m3::MAX)
    }

    pub fn store(self, to: Smem<u8>, x: Tile<f32>) {
        if self.is_e5m2 {
            local_store(to, x.to::<e5m2>().bitcast());
        } else {
            local_store(to, x.to::<e4m3>().bitcast());
        }
    }

    pub fn widen(self, codes: Tile<u8>) -> Tile<f32> {
        if self.is_e5m2 { codes.bitcast::<e5m2>().to() } else { codes.bitcast::<e4m3>().to() }
    }
}

/// The launch arguments for one tensor. It may have no blocks.
type Job = (Tensors, (Side, Extents, BothNotes), Written<f32>, Codes);

/// FP8 with an `f32` scale for each block, which takes its largest magnitude to the type's. It takes
/// three tensors, as a launch for each would spend much of a short call on filling its pipeline.
#[tlx::kernel]
pub fn quantise_fp8(head_dim: &usize, jobs: [Job; 3]) {
    export_constant("jobs", jobs.len());
    let (maps, nothing) = (jobs.map(|(it, ..)| (it.x, it.data)), |_| val(0.0));
    let subjects = jobs.map(|(_, (side, extents, notes), ..)| Subject { side, extents, notes });
    let results = jobs.map(|(.., written, codes)| (written, codes));
    for_each_block(*head_dim, &maps, &subjects, nothing, |block, to| {
        let Subject { extents, notes, .. } = nth(&subjects, block.tensor);
        let frame = block.keys.or(block.own, notes.own.has_shifts());
        let (x, norm) = (frame.rotate(centred_rows(block, 8, notes.own).0), frame.norm());
        let (written, codes) = nth(&results, block.tensor);
        let scale = (codes.scale(x) * norm).max(LEAST_SCALE);
        written.at(block.indices, extents.heads, 1).store(scale);
        codes.store(to, x * (norm / scale));
    });
}

/// The scales along the head dim, and those along the sequence. One may be null.
#[derive(Clone, Copy, Parameter, State)]
struct Packed {
    rows: Written<e8m0>,
    columns: Written<e8m0>,
    /// Those behind the second, which are only summaries.
    column_notes: Notes,
}

/// MXFP8 with packed scales along the head dim, along the sequence, or both. For both, each square of
/// 32 by 32 has one scale, so that the data serves either way.
#[tlx::kernel]
pub fn quantise_mxfp8(
    tensors: Tensors,
    side: Side,
    extents: Extents,
    notes: BothNotes,
    all: Packed,
) {
    use packed::{HEAD_DIM, RUN};

    let (maps, runs, nothing) = ((tensors.x, tensors.data), HEAD_DIM / RUN, |_| val(0.0));
    for_each_block(HEAD_DIM, &[maps], &[Subject { side, extents, notes }], nothing, |block, to| {
        let [of_rows, of_columns] =
            [all.rows, all.columns].map(|it| it.at(block.indices, extents.heads, packed::BYTES));
        let (places, mut choices) = (packed::places(val(0), runs), Choices::uncentred());
        if all.rows.scales.is_null() {
            let x = block.in_layout(&Layout::new().along(1, HEAD_DIM / 2, 2).along(0, runs, RUN));
            let (data, scales) = to_mxfp8_block::<e4m3>(x.to::<f32>().trans());
            local_store(to, data.trans().bitcast());
            (of_columns + places).store(scales);
        } else {
            let (x, made) = centred_rows(block, RUN, notes.own);
            choices = made;
            if all.columns.scales.is_null() {
                let (data, scales) = to_mxfp8_block::<e4m3>(x.to());
                local_store(to, data.bitcast());
                (of_rows + places).store(scales);
            } else {
                let (data, scales) = to_mxfp8_32x32_block::<e4m3>(x.to());
                local_store(to, data.bitcast());
                (of_rows + places).store(scales);
                (of_columns + packed::transposed_places(val(0), runs)).store(scales);
            }
        }
        block.write_summary(all.column_notes.slot(block.indices), choices);
    });
}

/// [`Block::rows`] less their centres, and their choices. It writes the block's notes.
fn centred_rows(block: Block<bf16>, together: usize, notes: Notes) -> (Tile<bf16>, Choices) {
    let notes = notes.slot(block.indices);
    block.keys.write_shifts(|| block.rows(together).to(), notes);
    let (x, choices) = block.own.centre(block.rows(together), block.length(), notes);
    block.write_summary(notes, choices);
    (x, choices)
}
