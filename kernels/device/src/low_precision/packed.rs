//! MXFP8's scales, which lie in memory as the tensor cores want them: 512 bytes for each 128 rows
//! of a head, in a tensor of the shape `[batch, heads, blocks, 2, 256]`.

use tlx::*;

use super::SCALED_ROWS;
use super::notes::first_block;
use crate::problem::{Side, Span};
use crate::work::Work;

/// The one head dim of MXFP8, at which a block's scales fill one packed tile.
pub(crate) const HEAD_DIM: usize = 128;

/// The elements that share a scale.
pub(crate) const RUN: usize = 32;

/// The bytes of a packed tile.
pub(crate) const BYTES: usize = SCALED_ROWS * HEAD_DIM / RUN;

pub(crate) fn buffers(stages: usize) -> Buffers<e8m0> {
    local_alloc([1, 1, 2, BYTES / 2], stages)
}

/// Where the scales of the block at `row` lie. A block that `work` does not use lies outside the
/// tensor, so TMA gives zeros, which are finite scales.
#[tlx::device]
pub(crate) fn at(side: Side, work: Work, span: Span, row: I32) -> (I32, I32, I32, usize, usize) {
    let block = first_block(side, work.sequence, span) + row / SCALED_ROWS;
    (span.batch, span.head, select((work.k.len > 0) & (row < span.len), block, -1), 0, 0)
}

/// The byte of each scale of a `[128, runs]` tile, whose first run is `first`.
pub(crate) fn places(first: I32, runs: usize) -> Tile<i32> {
    let (row, run) = indices(first, runs);
    row % RUN * 16 + row / RUN * 4 + run
}

/// The byte of each such scale among the scales of the transposed matrix, if each square of 32 by
/// 32 has one scale.
pub(crate) fn transposed_places(first: I32, runs: usize) -> Tile<i32> {
    let (row, run) = indices(first, runs);
    row % RUN * 16 + run * 4 + row / RUN
}

fn indices(first: I32, runs: usize) -> (Tile<i32>, Tile<i32>) {
    (arange(SCALED_ROWS).expand_dims(1), first + arange(runs).expand_dims(0))
}
