//! Which scores of a tile are visible, and what the variant makes of them.
//!
//! The forward pass has queries as the rows of its scores, and the backward pass has keys. All else
//! is alike, so this file speaks of rows and columns.

use std::ops::Range;

use tlx::*;

use crate::packing::Packed;
use crate::rules::Rules;
use crate::{Area, At, Pass, Sequence, Strip, Variant, Visit};

/// The visible columns of a run of rows.
#[derive(Clone, Copy, State)]
pub(crate) struct Mask<V> {
    pub rules: Rules<V>,
    pub sequence: Sequence,
    /// Whether the rows leave the variant's sink out: they lie outside every sequence, or another
    /// split of their tile has it.
    pub lacks_sink: Bool,
    /// The position of the first row.
    pub first: I32,
    pub rows: usize,
    /// The order of the rows, if they are of several heads.
    pub packed: Option<Packed>,
    /// Whether the variant hides nothing of the block in hand, if its list has told.
    pub is_whole: Option<Bool>,
}

#[tlx::device]
impl<V: Variant> Mask<V> {
    /// These rows for one step of the backward pass, which is of a later head.
    pub fn of_member(mut self, member: I32) -> Self {
        self.sequence.head += member;
        if self.rules.features.registers().recomputes_bounds {
            self.first = opaque(self.first);
        }
        if self.rules.features.registers().recomputes_sequence {
            self = self.without_invariants();
        }
        self
    }

    /// These rows for the block of one `visit`.
    pub fn visiting(self, visit: Visit) -> Self {
        let mask = Self { is_whole: visit.is_whole, ..self };
        if self.rules.cut.pass == Pass::Backward { mask.of_member(visit.member) } else { mask }
    }

    /// The blocks of `width` columns in which the window shows any row something, or `0..0`.
    pub fn blocks(self, width: usize) -> Range<I32> {
        let (Range { start, end }, last) = self.window();
        let sees = (start < end) & (self.first >= 0) & (self.first <= last);
        Range { start: select(sees, start / width, 0), end: select(sees, end.div_ceil(width), 0) }
    }

    /// How many columns the window shows each row, or less than 1 for none.
    pub fn width_of_window(self) -> Tile<i32> {
        let Range { start, end } = self.columns(self.positions());
        end.min(self.extents().1) - start.max(0)
    }

    /// These rows as a tile.
    pub fn strip(self) -> Strip {
        let (cut, group) = (self.rules.cut, self.rules.problem.queries_per_kv_head());
        let rows = Range { start: self.first, end: self.last() + 1 };
        let area = Area::new(self.sequence, cut.pass, rows, self.window().0);
        Strip { area, pass: cut.pass, tile_rows: self.rows, block_rows: cut.block, group }
    }

    /// The positions of `width` columns, from `column` on.
    pub fn at(self, column: I32, width: usize) -> At {
        let (pass, unit) = (self.rules.cut.pass, self.rules.unit());
        let rows = (self.positions(), Range { start: self.first, end: self.last() + 1 });
        At::of_rows(self.sequence, pass, unit, rows, (column, width))
    }

    /// Whether the window hides scores at the start of a block of `width` columns, and at its end.
    pub fn hides(self, block: I32, width: usize) -> [Bool; 2] {
        self.hides_from(block * width, width)
    }

    /// Whether anything may hide a score in `width` columns, from `column` on.
    pub fn may_hide(self, column: I32, width: usize) -> Bool {
        let [start, end] = self.hides_from(column, width);
        start | end | (self.rules.features.transforms || self.rules.features.masks)
    }

    fn hides_from(self, start: I32, width: usize) -> [Bool; 2] {
        let last = self.last();
        let mut end = self.columns(self.first).end.min(self.extents().1);
        if self.rules.cut.pass == Pass::Backward {
            end = select(last < self.extents().0, end, 0);
        }
        [start < self.columns(last).start, start + width > end]
    }

    /// The lowest block of `width` columns in which the window hides no scores at the start.
    pub fn lowest_whole(self, width: usize) -> I32 {
        self.columns(self.last()).start.max(0).div_ceil(width)
    }

    /// From the products `q·k` of `block` to its scores, with `-inf` where they are hidden. Without a
    /// softmax they are its weights, with 0.
    pub fn apply(self, products: Tile<f32>, block: I32) -> Tile<f32> {
        self.apply_in_units(self.in_units(products), block)
    }

    /// [`Mask::apply`], for products that are [in units](Mask::in_units) already.
    pub fn apply_in_units(self, scores: Tile<f32>, block: I32) -> Tile<f32> {
        let hidden = if self.rules.features.is_pointwise { 0.0 } else { f32::NEG_INFINITY };
        let scores = self.transform(scores, block);
        self.hide(scores, block, scores.shape()[1], |all, visible| select(visible, all, hidden))
    }

    /// The scores that the variant takes.
    pub fn in_units(self, products: Tile<f32>) -> Tile<f32> {
        let (scale, unit) = (self.rules.problem.scale, self.rules.unit());
        if unit.is(scale) { products } else { products * (scale * unit.recip()) }
    }

    /// What the variant makes of the scores of `block`, hidden or not.
    pub fn transform(self, scores: Tile<f32>, block: I32) -> Tile<f32> {
        let (variant, width) = (self.rules.variant, scores.shape()[1]);
        let at = self.at(block * width, width);
        let changed = variant.score(scores, at).broadcast_to(scores.shape());
        variant.activation(changed * at.unit, at).unwrap_or(changed)
    }

    /// `weights` after dropout. Their first is in `column`.
    pub fn drop_out(self, weights: Tile<f32>, column: I32) -> Tile<f32> {
        self.rules.variant.dropout(weights, self.at(column, weights.shape()[1]))
    }

    /// The same, but for the scale that [`with_kept_scale`](Self::with_kept_scale) makes up for.
    pub fn drop_out_unscaled(self, weights: Tile<f32>, column: I32) -> Tile<f32> {
        self.rules.variant.unscaled_dropout(weights, self.at(column, weights.shape()[1]))
    }

    pub fn with_kept_scale(self, factor: Tile<f32>) -> Tile<f32> {
        self.rules.variant.kept_scale().map_or(factor, |scale| factor * scale)
    }

    /// Passes `tiles` through `keep`, for each reason that a block of `width` columns may have to hide
    /// some scores.
    pub fn hide<S: State + Copy>(
        self,
        mut tiles: S,
        block: I32,
        width: usize,
        keep: impl Fn(S, Tile<bool>) -> S + Copy,
    ) -> S {
        let [hides_start, hides_end] = self.hides(block, width);
        // Counting the rows' bounds from the block's start leaves the columns constant.
        let columns = || arange(width).expand_dims(0);
        if hides_end | hides_start | !self.rules.features.registers().nests_branches {
            if hides_end {
                let rows = self.positions();
                let mut end = self.columns(rows).end.clamp(0, self.extents().1);
                if self.rules.cut.pass == Pass::Backward {
                    // Keys past the end would add to the queries' gradient.
                    end = select(rows < self.extents().0, end, 0);
                }
                tiles = keep(tiles, columns() < end - block * width);
            }
            if hides_start {
                let start = self.columns(self.positions()).start.max(0);
                tiles = keep(tiles, columns() >= start - block * width);
            }
        }
        let (variant, at) = (self.rules.variant, self.at(block * width, width));
        if !self.rules.features.masks {
            return tiles;
        }
        if !self.is_whole.unwrap_or_else(|| variant.all_visible(at.area)) {
            let visible = self.without_invariants().visible(block * width, width);
            tiles = keep(tiles, visible);
        }
        tiles
    }

    /// The same rows, of which nothing can be worked out before a loop and then take its registers.
    pub fn without_invariants(mut self) -> Self {
        let Sequence { batch, head, queries, keys, .. } = &mut self.sequence;
        [batch, head, queries, keys, &mut self.first].into_iter().for_each(|it| *it = opaque(*it));
        self.sequence.shift = self.rules.problem.shift(self.sequence.queries, self.sequence.keys);
        self
    }

    /// The sequence's rows and columns.
    pub fn extents(self) -> (I32, I32) {
        self.rules.cut.pass.orient((self.sequence.queries, self.sequence.keys))
    }

    /// The position of each row in its sequence.
    fn positions(self) -> Tile<i32> {
        let rows = arange(self.rows).expand_dims(1);
        self.first + self.packed.map_or(rows, |packed| packed.locate(rows).1)
    }

    /// The greatest of those.
    fn last(self) -> I32 {
        let last = val(self.rows - 1);
        self.first + self.packed.map_or(last, |packed| packed.locate(last).1)
    }

    /// The columns that the window shows any row, and the last row that exists.
    fn window(self) -> (Range<I32>, I32) {
        let last = (self.last() + 1).min(self.extents().0) - 1;
        let (start, end) = (self.columns(self.first).start, self.columns(last).end);
        (Range { start: start.max(0), end: end.min(self.extents().1) }, last)
    }

    /// The columns that the window shows `row`. They may pass the ends of the sequence.
    fn columns<K: Kind>(self, row: Value<i32, K>) -> Range<Value<i32, K>> {
        let (problem, shift) = (self.rules.problem, self.sequence.shift);
        let (left, right) = (problem.window_left, problem.window_right);
        match self.rules.cut.pass {
            Pass::Forward => Range { start: shift - left + row, end: shift + right + 1 + row },
            Pass::Backward => Range { start: -shift - right + row, end: left + 1 - shift + row },
        }
    }

    /// The variant's mask of `width` columns from `first` on. A whole block of it would take more
    /// registers than a pipeline has left, so a loop packs it into bits, a run of columns at a time.
    fn visible(self, first: I32, width: usize) -> Tile<bool> {
        /// The columns that share a word's place. A thread has the same of each such group.
        const GROUP: usize = 8;
        let of = |first, width| {
            let visible = self.rules.variant.visible(self.at(first, width));
            visible.expect("the variant has a mask").broadcast_to([self.rows, width])
        };
        let run = if self.rules.cut.pass == Pass::Forward { 32 } else { 16 };
        if !self.rules.features.is_surveyed || width <= run || !width.is_multiple_of(run) {
            return of(first, width);
        }
        let mut bits = zeros::<i32>([self.rows, GROUP]);
        for column in (val(0)..width).step_by(run) {
            let visible = of(first + column, run);
            let bit = |group: usize| {
                visible.slice([0, group * GROUP], [self.rows, GROUP]).to::<i32>() << group
            };
            let own = (0..run / GROUP).map(bit).reduce(|a, b| a | b).expect("a run has groups");
            bits |= own << (column / GROUP);
        }
        concat(&Vec::from_iter((0..width / GROUP).map(|group| bits & (1usize << group) != 0)), 1)
    }
}
