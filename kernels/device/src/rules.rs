//! A variant as one pipeline applies it.

use std::ops::Range;

use tlx::*;

use crate::mask::Mask;
use crate::reading::Reading;
use crate::work::Work;
use crate::{Area, At, Pass, Problem, Sequence, Strip, Variant, Visit};

/// How a pipeline cuts up the scores.
#[derive(Clone, Copy, State)]
pub(crate) struct Cut {
    pub pass: Pass,
    /// The rows of a tile, and the columns of a block.
    pub rows: usize,
    pub block: usize,
    /// How often each tile is worked on.
    pub passes: usize,
}

/// Which of its methods a variant defines, for one pass. The pipelines spend nothing on the others.
#[derive(Clone, Copy, Default, PartialEq, State)]
pub(crate) struct Features {
    pub transforms: bool,
    pub stages_bias: bool,
    pub is_pointwise: bool,
    pub normalises: bool,
    /// Whether its scores depend on something that gets a gradient.
    pub learns: bool,
    pub has_sink: bool,
    pub drops: bool,
    pub masks: bool,
    pub has_range: bool,
    pub lists: bool,
    /// Whether a survey of its mask makes that list.
    pub is_surveyed: bool,
    /// Whether it needs the rows of a block to be neighbouring queries of one head.
    pub needs_one_head: bool,
}

/// Which blocks each tile visits, and what happens to their scores.
#[derive(Clone, Copy, State)]
pub(crate) struct Rules<V> {
    pub problem: Problem,
    pub variant: V,
    pub cut: Cut,
    pub features: Features,
}

impl Features {
    pub fn is_plain(self) -> bool {
        self == Self::default()
    }

    /// Whether a tile may leave out blocks that the launch's window has.
    pub fn skips(self) -> bool {
        self.has_range || self.lists
    }

    /// Whether a forward tile may have the rows of several heads.
    pub fn packs(self) -> bool {
        !self.needs_one_head && !self.lists && !self.has_sink && !self.learns
    }

    /// Whether the backward pass needs more of a score than one number until its dP arrives.
    pub fn is_heavy(self) -> bool {
        self.learns || self.has_two_factors()
    }

    /// Whether dP and delta are multiplied by different numbers, on their way to a score's gradient.
    pub fn has_two_factors(self) -> bool {
        self.drops || self.normalises
    }
}

#[tlx::device]
impl<V: Variant> Rules<V> {
    pub fn new(problem: Problem, variant: V, cut: Cut) -> Self {
        let rules = Self { problem, variant, cut, features: Features::default() };
        let features = dry_run(|| rules.probe());
        if features.transforms || features.is_pointwise || features.masks {
            share_along_lines();
        }
        Self { features, ..rules }
    }

    fn probe(self) -> Features {
        let (variant, shape) = (self.variant, [16, 16]);
        let strip = self.whole(Work::end(self.problem)).strip();
        let at = At::new(strip.sequence, self.cut.pass, val(1.0), (val(0), val(0)), shape);
        let scores = zeros(shape);
        check_methods(variant, scores, at.traceable(), self.problem.scale);
        let weigh =
            |x| variant.activation(variant.score(x, at), at).unwrap_or(variant.score(x, at));
        let (lists, stages_bias) = (variant.list(strip).is_some(), variant.staged_bias().is_some());
        Features {
            transforms: stages_bias || !variant.score(scores, at).is(scores),
            stages_bias,
            is_pointwise: variant.activation(scores, at).is_some(),
            normalises: variant.normalise(scores, scores).is_some(),
            learns: differentiate(scores, weigh).has_hooks(),
            has_sink: variant.sink(strip.sequence).is_some(),
            drops: !variant.dropout(scores, at).is(scores),
            masks: variant.visible(at).is_some(),
            has_range: self.own_columns(strip.area).is_some(),
            lists,
            is_surveyed: lists && variant.visit(strip, val(0)).is_whole.is_some(),
            needs_one_head: stages_bias || needs_one_head(variant, scores, at),
        }
    }

    /// What the scores that a [`Mask`] gives must be multiplied by.
    pub fn unit(self) -> F32 {
        match self.features.transforms {
            true => self.variant.unit(self.problem.scale),
            false => self.problem.scale,
        }
    }

    /// The mask of `rows` rows of a sequence, from `first` on.
    pub fn mask(self, work: Work, first: I32, rows: usize) -> Mask<V> {
        let (queries, keys) = (work.out.len, work.k.len);
        let batch = work.sequence.min(self.problem.batch - 1).max(0);
        let sequence = Sequence {
            batch,
            head: work.out.head,
            queries,
            keys,
            shift: self.problem.shift(queries, keys),
            query_offset: work.out.end - queries,
            key_offset: work.k.end - keys,
            scale: self.problem.scale,
        };
        let is_padding = batch != work.sequence;
        let lacks_sink = work.split.map_or(is_padding, |it| is_padding | (it.index + 1 < it.count));
        Mask { rules: self, sequence, lacks_sink, first, rows, packed: None, is_whole: None }
    }

    /// The mask of a whole tile.
    pub fn whole(self, work: Work) -> Mask<V> {
        self.mask(work, work.first, self.cut.rows)
    }

    /// The entries that the tile of `mask` visits, or `0..0`. Without a list, an entry is a block.
    pub fn entries(self, mask: Mask<V>) -> Range<I32> {
        if !self.features.skips() {
            return mask.blocks(self.cut.block);
        }
        let strip = mask.strip();
        let (Range { start, end }, has_columns) = match self.variant.list(strip) {
            Some(entries) => (entries, val(true)),
            None => {
                let (first, last) = self.own_range(strip);
                (
                    Range { start: first / self.cut.block, end: last / self.cut.block + 1 },
                    first <= last,
                )
            }
        };
        let sees =
            has_columns & (start >= 0) & (start < end) & (mask.blocks(self.cut.block).end > 0);
        Range { start: select(sees, start, 0), end: select(sees, end, 0) }
    }

    /// The block at an entry of a tile. An empty tile has block 0, and no list to read.
    pub fn visit(self, mut work: Work, entry: I32) -> Visit {
        let mut visit = Visit::new(entry);
        if !self.features.lists {
            return visit;
        }
        visit.is_whole = self.features.is_surveyed.then(|| val(true));
        if self.features.is_surveyed {
            // Nothing that follows from these then takes a register throughout each role's loop.
            [work.k.len, work.out.len, work.out.head] =
                [work.k.len, work.out.len, work.out.head].map(opaque);
        }
        if work.k.len > 0 {
            let mask = self.whole(work);
            let last = (mask.extents().1 - 1) / self.cut.block;
            // A survey's entries need only stay in bounds, which takes no division.
            let members = match self.features.is_surveyed {
                true => self.problem.heads - work.out.head,
                false => self.problem.queries_per_kv_head(),
            };
            let own @ Visit { block, member, .. } = self.variant.visit(mask.strip(), entry);
            visit =
                Visit { block: block.clamp(0, last), member: member.clamp(0, members - 1), ..own };
        }
        visit
    }

    /// The first and last column of `strip` that the variant leaves to any head of the tile.
    fn own_range(self, strip: Strip) -> (I32, I32) {
        let Area { first_query, last_query, first_key, last_key, .. } = strip.area;
        let (heads, window) = match self.cut.pass {
            Pass::Forward => (val(1), (first_key, last_key)),
            Pass::Backward => (strip.group, (first_query, last_query)),
        };
        let (mut first, mut last) = (val(i32::MAX), val(-1));
        for member in 0..heads {
            let mut area = strip.area;
            area.sequence.head += member;
            let own = self.own_columns(area).expect("the variant narrows");
            (first, last) = (first.min(own.0), last.max(own.1));
        }
        (first.max(window.0), last.min(window.1))
    }

    fn own_columns(self, area: Area) -> Option<(I32, I32)> {
        match self.cut.pass {
            Pass::Forward => self.variant.keys(area),
            Pass::Backward => self.variant.queries(area),
        }
    }
}

/// Whether a variant reads its head, or reads a block's bounds where it should tell each query's result.
fn needs_one_head<V: Variant>(variant: V, scores: Tile<f32>, mut at: At) -> bool {
    let marks @ [head, first, last] = [0, 1, 2].map(|mark: i32| opaque(val(mark)));
    (at.area.sequence.head, at.area.first_query, at.area.last_query) = (head, first, last);
    let of_scores = || {
        let _ = (variant.score(scores, at), variant.activation(scores, at));
        let _ = (variant.dropout(scores, at), variant.visible(at));
    };
    let of_areas = || _ = (variant.all_visible(at.area), variant.keys(at.area));
    reads(&marks, of_scores) || reads(&[head], of_areas)
}

/// Refuses the methods that would give wrong results when they run on one block at a time, or wrong
/// gradients.
fn check_methods<V: Variant>(variant: V, scores: Tile<f32>, at: At, scale: F32) {
    let rule = "a variant sees one block of scores at a time, so it must treat each by itself";
    let drop_out = || Reading::WithoutGradient("dropout").during(|| variant.dropout(scores, at));
    let normalise =
        || Reading::WithoutGradient("normalise").during(|| variant.normalise(scores, scores));
    let methods: [&dyn Fn() -> Tile<f32>; 5] = [
        &|| normalise().map_or(scores, |(weight, share)| weight + share),
        &|| variant.score(scores, at),
        &|| variant.activation(scores, at).unwrap_or(scores),
        &|| variant.visible(at).map_or(scores, Tile::to),
        &drop_out,
    ];
    for method in methods {
        dependence(scores, rule, method);
        dependence(at.query, rule, method);
        dependence(at.key, rule, method);
    }
    assert!(
        dependence(scores, rule, drop_out) == Dependence::Proportional,
        "`dropout` must multiply each weight by a factor that does not depend on it"
    );
    assert!(
        normalise().is_none() || variant.activation(scores, at).is_none(),
        "`normalise` changes the softmax, which `activation` replaces; keep one of them"
    );
    let _ = Reading::WithoutGradient("unit").during(|| variant.unit(scale));
}
