//! How the splits of a backward tile share its steps.
//!
//! A split takes a run of the group's heads, and one of each few blocks of their queries. All tiles of a
//! sequence are shared alike, so the same split of each meets the same rows, and no other does. The
//! schedule therefore treats a split as a head of its own, with fewer rows to keep in L2.

use std::ops::Range;

use tlx::*;

use crate::schedule::div_rem;

/// The launch arguments that split the tiles of a backward pass.
#[derive(Clone, Copy, Parameter, State)]
pub struct Interleaving {
    /// With several, `dk` and `dv` have a whole batch for each.
    pub(crate) tile_splits: I32,
    /// The query heads of a split. They divide the group, and are all of it if the variant skips.
    pub(crate) split_heads: I32,
    /// The splits that take turns at the blocks of the same heads.
    pub(crate) split_stride: I32,
    /// The last heads of a sequence, or of a dense batch, form a section of about this many tiles.
    pub(crate) last_section_tiles: I32,
}

#[tlx::device]
impl Interleaving {
    /// The same, of which nothing that is derived is lifted out of a loop.
    pub(crate) fn opaque(self) -> Self {
        let Self { tile_splits, split_heads, split_stride, last_section_tiles } = self;
        let [tile_splits, split_heads, split_stride, last_section_tiles] =
            [tile_splits, split_heads, split_stride, last_section_tiles].map(opaque);
        Self { tile_splits, split_heads, split_stride, last_section_tiles }
    }

    /// The first head of a `split`, counted within the group.
    pub(crate) fn first_member(self, split: I32) -> I32 {
        div_rem(split, self.split_stride).0 * self.split_heads
    }

    /// From the lowest of the `entries` that a `split` takes to its last, or `0..0`.
    pub(crate) fn share(self, entries: Range<I32>, split: I32) -> Range<I32> {
        let stride = self.split_stride;
        let own = div_rem(split, stride).1;
        let first_from = |entry: I32| div_rem(entry + stride - 1 - own, stride).0 * stride + own;
        let (start, end) = (first_from(entries.start), first_from(entries.end) - stride + 1);
        Range { start: select(start < end, start, 0), end: select(start < end, end, 0) }
    }
}
