//! Attention on the blocks in which a variant's own mask shows anything.
//!
//! Before each pass, [`survey`] bounds the mask on 32 blocks at a time, by interval arithmetic. Only if
//! that lacks a rule does it evaluate the mask on the blocks that remain in doubt.

use std::cell::Cell;
use std::marker::PhantomData;
use std::ops::Range;

use tlx::*;

use super::BLOCK;
use super::lanes::{LANES, in_each_warp, lanes};
use super::lists::{Lists, entry};
use super::slots::Slots;
use crate::mask::Mask;
use crate::rules::{Cut, Rules};
use crate::{Area, At, Pass, Problem, Sequence, Strip, Variant, Visit};

const WARPS: usize = 8;

/// `V`, on the blocks that a survey finds if `V` has a mask and no word on which to skip. Otherwise
/// it is the same as `V`, down to its launch arguments.
pub(crate) type Surveyed<V> = (Found<V>, V);

/// The blocks that a survey of `V` has found, if it needs one.
pub(crate) struct Found<V>(Option<Lists>, PhantomData<V>);

#[derive(Parameter)]
struct Arguments {
    tile_lists: Lists,
}

/// What a survey writes, under names that no variant is likely to have.
#[derive(Parameter)]
struct Wanted {
    survey_lists: Lists,
    survey_block_rows: I32,
    survey_by_head: Bool,
}

impl<V: Variant> Parameter for Found<V> {
    fn declare(name: &str, prefix: &str) -> Self {
        let is_needed = Cell::new(false);
        // If `V` is refused, the kernel that is being traced will say why.
        let _ = probe::<V>(&is_needed);
        Self(is_needed.get().then(|| Arguments::declare(name, prefix).tile_lists), PhantomData)
    }
}

#[tlx::kernel]
fn probe<V: Variant>(is_needed: &Cell<bool>, variant: V) {
    is_needed.set(variant.manner().is_surveyed());
}

impl<V> Clone for Found<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Found<V> {}

impl<V> State for Found<V> {
    fn visit(&mut self, visitor: &mut Visitor) {
        self.0.visit(visitor);
    }
}

impl<V: Variant> Variant for Found<V> {
    fn list(self, strip: Strip) -> Option<Range<I32>> {
        Some(self.0?.entries(strip))
    }

    fn visit(self, strip: Strip, entry: I32) -> Visit {
        let lists = self.0.expect("it has a list");
        lists.visit(strip.pass, entry, has_idle_parts(strip), true)
    }
}

fn has_idle_parts(strip: Strip) -> bool {
    strip.pass == Pass::Forward && strip.tile_rows > BLOCK && strip.tile_rows.is_multiple_of(BLOCK)
}

/// Lists in rising order the blocks in which the window and the mask may show a tile something, and
/// marks those of which the mask hides nothing. A backward tile takes a block for all heads of its
/// group, or for none.
///
/// A block of the `cut` may be several of the pass, which have `block_rows`. The grid has a CTA for each
/// head of the lists, in each slot. It exports `reads_head` if the mask does, and the host says whether
/// it varies `by_head`.
#[tlx::kernel]
pub(crate) fn survey<V: Variant>(cut: &Cut, wanted: Wanted, problem: Problem, variant: V) {
    num_warps(WARPS);
    let Wanted { survey_lists: lists, survey_block_rows: block_rows, survey_by_head: by_head } =
        wanted;
    export_constant("surveyed_rows", cut.rows);
    export_constant("reads_head", reads_head(variant));
    let slots = Slots::new(problem, cut.pass, cut.rows).with_heads(lists.heads);
    let (work, rules) = (slots.locate(program_id(0)), Rules::new(problem, variant, *cut));
    let (strip, blocks) = (rules.whole(work).strip(), rules.whole(work).blocks(cut.block));
    let members = if cut.pass == Pass::Backward { strip.group } else { val(1) };
    let rows = if has_idle_parts(strip) { BLOCK } else { cut.rows };
    if work.is_tile() {
        let mut row = lists.writer(strip, WARPS);
        let parts = cut.block / block_rows;
        let listable =
            rules.whole(work).extents().1.div_ceil(block_rows).min((lists.width - 1) / members);
        let end = blocks.end.min(listable.div_ceil(parts));
        for first in (blocks.start..end).step_by(LANES) {
            let (block, mut idle) = (first + lanes(), zeros::<i32>([1, LANES]));
            let (mut is_whole, mut is_seen) = (full([1, LANES], true), full([1, LANES], false));
            for member in 0..select(by_head, members, 1) {
                for part in 0..cut.rows / rows {
                    let mask = rules.mask(work, work.first + part * rows, rows).of_member(member);
                    let Bounds { all, any, .. } = mask.survey(first, end);
                    let exists = mask.first < mask.extents().0;
                    is_whole &= all | !exists;
                    is_seen |= any & exists;
                    if has_idle_parts(strip) {
                        idle |= (!(any & exists)).to::<i32>() << part;
                    }
                }
            }
            let run = select(is_seen & (block < end), (listable - block * parts).min(parts), 0);
            row.append_runs(entry(block * parts, idle, is_whole), (run, parts), members);
        }
        row.finish();
    }
}

/// Shares the rows among the threads, and gives each lane a block of the columns. No tile has both.
fn spread(at: At) -> At {
    let (rows, columns) = at.pass.orient((at.query, at.key));
    let rows = require_layout(rows, &Layout::new().along(0, 2 * LANES, 1).copies(WARPS / 2));
    let block = at.shape()[1] / LANES;
    let columns = require_layout(
        columns,
        &Layout::new().along(1, LANES, block).along(1, WARPS, block / WARPS),
    );
    at.with_positions(at.pass.orient((rows, columns)))
}

fn reads_head<V: Variant>(variant: V) -> bool {
    let sequence = Sequence { head: opaque(val(0)), ..Sequence::sample() };
    reads(&[sequence.head], || _ = variant.visible(At::sample(sequence)))
}

#[tlx::device]
impl<V: Variant> Mask<V> {
    /// What the variant shows these rows of each lane's block, from `first` on and below `end`.
    fn survey(self, first: I32, end: I32) -> Bounds {
        let Rules { variant, cut, .. } = self.rules;
        let at = spread(self.at(first * cut.block, LANES * cut.block).clamped());
        let mut found = variant.survey(at, [self.rows, cut.block]).expect("the variant has a mask");
        [found.all, found.any] = [found.all, found.any].map(|it| in_each_warp(it, WARPS));
        if !found.is_derived {
            let is_in_doubt = found.any & !found.all & (first + lanes() < end);
            let doubts = (is_in_doubt.to::<i32>() << lanes()).reduce_sum(1).item();
            for lane in val(0)..LANES {
                if (doubts >> lane) & 1 == 1 {
                    let [all, any] = self.evaluate(first + lane);
                    found.all = select(lanes() == lane, all, found.all);
                    found.any = select(lanes() == lane, any, found.any);
                }
            }
        }
        found
    }

    /// Whether the variant shows all of a `block`, and whether any of it.
    fn evaluate(self, block: I32) -> [Bool; 2] {
        let Rules { variant, cut, .. } = self.rules;
        let at = self.at(block * cut.block, cut.block);
        let visible = variant.visible(at).expect("the variant has a mask");
        // One sum counts both the shown scores and the hidden.
        let counts = select(at.exists(), select(visible, 1, 1 << 16), 0);
        let counts = counts.reduce_sum(0).reduce_sum(1).item();
        [counts >> 16 == 0, counts & 0xffff != 0]
    }
}

/// [`Variant::survey`], for any variant.
pub(crate) fn derive<V: Variant>(variant: V, at: At, block: [usize; 2]) -> Option<Bounds> {
    let mut has_mask = false;
    let Area { first_query, last_query, first_key, last_key, .. } = at.area;
    let corners = [first_query, last_query, first_key, last_key];
    // Such a mask may count on the size of a block.
    let reads_corners = reads(&corners, || has_mask = variant.visible(at).is_some());
    has_mask.then(|| match reads_corners {
        true => {
            Bounds { all: full([1, LANES], false), any: full([1, LANES], true), is_derived: false }
        }
        false => bounds(at.shape(), block, || variant.visible(at).expect("it has a mask")),
    })
}
