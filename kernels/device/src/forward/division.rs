//! How a launch divides the forward pass among its tiles, and the copies that follow from that.

use tlx::*;

use super::Tensors;
use crate::packing::{CHUNK, Packing};
use crate::problem::Span;
use crate::tiles::{Tiles, Tiling};
use crate::work::Work;
use crate::{Problem, Schedule, Variant};

/// The launch arguments that pack heads and split keys.
#[derive(Clone, Copy, Parameter)]
pub struct Division<T: Half> {
    /// With several, `out` and `lse` have a whole batch for each, which [`merge`](crate::merge) joins.
    tile_splits: I32,
    packed: Packing,
    /// `q` and `out` again, for copies of one chunk.
    q_chunks: Desc<T>,
    out_chunks: Desc<T>,
}

#[tlx::device]
impl<T: Half> Division<T> {
    /// Tiles that are divided in each way that the variant allows.
    pub(super) fn tiles<V: Variant>(
        self,
        arguments: (Problem, V, Schedule),
        tiling: Tiling,
    ) -> Tiles<V> {
        Tiles::divided(arguments, tiling, |features| {
            // Without a softmax there is no LSE to join the parts by.
            let splits = (!features.is_pointwise).then_some(self.tile_splits);
            (features.packs().then_some(self.packed), splits)
        })
    }

    /// Fills `slot` with a tile's queries, from row `offset` on.
    pub(super) fn load_queries(
        self,
        tensors: Tensors<T>,
        slot: EmptySlot<Buffers<T>>,
        (work, offset): (Work, I32),
    ) {
        let barrier = slot.expect_bytes(slot.bytes());
        let load = |from, view, at| async_descriptor_load(from, view, at, barrier);
        self.copy([tensors.q, self.q_chunks], *slot, (work, work.q()), (offset, val(0)), load);
    }

    /// Stores `slot` in a tile's output, from a row and a column on.
    pub(super) fn store_output(
        self,
        tensors: Tensors<T>,
        slot: FullSlot<Buffers<T>>,
        (work, corner): (Work, (I32, I32)),
    ) {
        let maps = [tensors.out, self.out_chunks];
        self.copy(maps, *slot, (work, work.partial(work.out)), corner, async_descriptor_store);
        async_descriptor_store_wait(0);
        slot.release();
    }

    fn copy(
        self,
        [whole, chunked]: [Desc<T>; 2],
        view: Smem<T>,
        (work, span): (Work, Span),
        (offset, column): (I32, I32),
        copy: impl Fn(Desc<T>, Smem<T>, Ragged) + Copy,
    ) {
        let (first, chunks) = (work.first.max(0), view.shape()[0] / CHUNK);
        if work.packed.is_some() && self.packed.heads > 1 {
            for chunk in val(0)..chunks {
                let (member, query) = work.locate(offset + chunk * CHUNK);
                let span = span.of_later_head(member);
                copy(chunked, view.part(0, chunks, chunk), span.at(first + query, column));
            }
        } else {
            copy(whole, view, span.at(first + offset, column));
        }
    }
}
