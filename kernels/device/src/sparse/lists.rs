//! From a mask to the blocks that each tile visits.

use std::ops::Range;

use tlx::*;

use super::lanes::{LANES, lanes, tally};
use super::slots::Slots;
use super::{BLOCK, Listed};
use crate::rules::{Cut, Rules};
use crate::{Area, Pass, Plain, Problem, Strip, Table, Visit};

/// The low bits of an entry hold its block. The others hold its member in the backward pass, and the
/// parts of the tile that are idle in the forward pass.
const BLOCK_BITS: i32 = 23;

/// A mask of blocks, and what [`list`] has made of it.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Lists {
    /// By batch, head, query block and key block.
    mask: Table<u8, 4>,
    /// The binary logarithms of the blocks' sizes.
    query_shift: I32,
    key_shift: I32,
    /// `[slots, list_heads, width]`. A row is a count, and that many entries.
    lists: Ptr<i32>,
    list_heads: I32,
    width: I32,
    /// The tiles of a dense sequence, or 1 if they are jagged.
    sequence_slots: I32,
}

#[tlx::device]
impl Lists {
    /// Where a tile's row starts.
    fn row(self, strip: Strip) -> I32 {
        let (offset, first, head) = match strip.pass {
            Pass::Forward => (strip.query_offset, strip.first_query, strip.head),
            Pass::Backward => (strip.key_offset, strip.first_key, strip.head / strip.group),
        };
        let tiles = offset / strip.tile_rows + first / strip.tile_rows;
        ((strip.batch * self.sequence_slots + tiles) * self.list_heads + head) * self.width
    }

    /// Whether the mask has the block that `area` starts in.
    pub fn chooses(self, area: Area) -> Bool {
        let (query, key) = (area.first_query >> self.query_shift, area.first_key >> self.key_shift);
        self.mask.at((area.batch, area.head, query, key)) != 0
    }

    /// The rows of tiles that see nothing may be unwritten, so the count is clamped.
    pub fn entries(self, strip: Strip) -> Range<I32> {
        let ((rows, _), row) = (strip.pass.orient((strip.queries, strip.keys)), self.row(strip));
        let (first, _) = strip.pass.orient((strip.first_query, strip.first_key));
        let exists = (first >= 0) & (first < rows);
        let count = (self.lists + row).load_masked(exists, 0).clamp(0, self.width - 1);
        Range { start: row + 1, end: row + 1 + count }
    }

    /// Only a tile that `has_parts` of 128 rows may have idle ones.
    pub fn visit(self, strip: Strip, entry: I32, has_parts: bool) -> Visit {
        let word = (self.lists + entry).load();
        let visit = Visit::new(word & ((1 << BLOCK_BITS) - 1));
        match strip.pass {
            Pass::Forward if has_parts => Visit { idle: word >> BLOCK_BITS, ..visit },
            Pass::Forward => Visit::new(word),
            Pass::Backward => visit.of_member(word >> BLOCK_BITS),
        }
    }
}

/// Lists in rising order the blocks that both the mask and the window show to a tile. Its grid has a
/// CTA for each head of each slot.
#[tlx::kernel]
pub(crate) fn list(cut: &Cut, problem: Problem, variant: Listed<Plain, false>) {
    num_warps(1);
    let listed = variant.blocks;
    let work = Slots::new(problem, cut.pass, cut.rows).locate(program_id(0));
    let window = Rules::new(problem, Plain, *cut).whole(work);
    let (strip, blocks) = (window.strip(), window.blocks(cut.block));
    let members = if cut.pass == Pass::Backward { strip.group } else { val(1) };
    if work.is_tile() {
        let (row, mut count) = (listed.lists + listed.row(strip), val(0));
        let end = (blocks.end * members).min(listed.width - 1);
        for first in (blocks.start * members..end).step_by(LANES) {
            let candidate = first + lanes();
            let (block, member) = (candidate / members, candidate % members);
            let (mut is_chosen, mut idle) = (full([1, LANES], false), zeros::<i32>([1, LANES]));
            for part in (0..cut.rows).step_by(BLOCK) {
                let own = full([1, LANES], work.first + part);
                let (query, key) = cut.pass.orient((own, block * cut.block));
                let (query, key) = (query >> listed.query_shift, key >> listed.key_shift);
                let byte = listed.mask.at((strip.batch, strip.head + member, query, key));
                let chooses = (byte != 0) & (own < window.extents().0) & (candidate < end);
                is_chosen |= chooses;
                idle |= (!chooses).to::<i32>() << (part / BLOCK);
            }
            let (before, all) = tally(is_chosen);
            let high = if cut.pass == Pass::Backward { member } else { idle };
            (row + (count + 1) + before).store_masked(block | (high << BLOCK_BITS), is_chosen);
            count += all;
        }
        row.store(count);
    }
}

/// Sets the bytes of `mask` that a caller's lists of up to `length` key blocks name. Its grid has a
/// CTA for each list.
#[tlx::kernel]
pub(crate) fn mark(
    counts: Ptr<i32>,
    indices: Ptr<i32>,
    length: I32,
    mask: Ptr<u8>,
    key_blocks: I32,
) {
    num_warps(1);
    let row = program_id(0);
    let count = (counts + row).load().clamp(0, length);
    for first in (0..count).step_by(LANES) {
        let entry = first + lanes();
        let block = (indices + row * length + entry).load_masked(entry < count, -1);
        (mask + row * key_blocks + block).store_masked(1, (block >= 0) & (block < key_blocks));
    }
}
