//! FP8's scales, and the softmax that applies them.
//!
//! Those of Q and K join the factor on the scores. Those of V join the weights, as a shift of the
//! softmax, so the output is not rescaled when a block has another scale than the last. A variant's
//! `score` must see true scores, so there those of Q and K join the conversion to its unit.

use tlx::*;

use super::SCALED_ROWS;
use super::watch::Watch;
use crate::forward::normaliser::{new_softmax, with_sink};
use crate::mask::Mask;
use crate::polynomial::exp2_partly_by_polynomial;
use crate::problem::{Side, Span};
use crate::rules::{Features, Rules};
use crate::schedule::first_slot;
use crate::work::Work;
use crate::{Problem, Softmax, Variant};

/// The weight of a row's maximum, and how far that maximum may lag, in powers of two. Their sum
/// must stay below log2(448), or weights would saturate in `e4m3` but not in their sum.
const LIFT: f32 = 5.0;
const SLACK: f32 = 3.75;
const _: () = assert!(LIFT + SLACK < 8.8);

/// So many weights are added up to see whether one is too large. Equal ones must stay within the slack.
const CHECKED: usize = 8;

/// A smaller scale counts as this, so that the ratio of two stays finite.
pub(super) const LEAST_SCALE: f32 = 1.0 / (1u128 << 64) as f32;

/// Between scales further apart than this power of two, a row's sum would vanish or overflow. The
/// row is then NaN.
const WIDEST_GAP: f32 = 100.0;

/// The maximum of a row that has seen nothing starts this many powers of two above the softmax's floor,
/// so that shifts by the values' scales leave it above.
const SHIFT_ROOM: f32 = (1 << 22) as f32;

/// The launch arguments that scale Q, K and V.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Scales {
    q: Strided,
    k: Strided,
    v: Strided,
}

/// A scale for each block of each head of each sequence. A stride of 0 repeats one.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Strided {
    scales: Ptr<f32>,
    sequence_stride: I32,
    head_stride: I32,
    block_stride: I32,
}

/// The number of a sequence's first block, along the scales' axis of blocks.
pub(super) fn first_block(side: Side, sequence: I32, span: Span) -> I32 {
    select(side.is_jagged(), first_slot(span.end - span.len, sequence, SCALED_ROWS), 0)
}

/// The scales of one head of one sequence.
#[derive(Clone, Copy, State)]
pub(super) struct Run {
    first: Ptr<f32>,
    stride: I32,
}

#[tlx::device]
impl Run {
    pub fn new(of: Strided, side: Side, sequence: I32, span: Span) -> Self {
        let start = sequence * of.sequence_stride + span.head * of.head_stride;
        let first = of.scales + (start + first_block(side, sequence, span) * of.block_stride);
        Self { first, stride: of.block_stride }
    }

    pub fn load(self, row: I32, exists: Bool) -> F32 {
        let block = (row.to::<u32>() / SCALED_ROWS).to::<i32>();
        (self.first + block * self.stride).load_masked(exists, 1.0)
    }
}

/// The scales of a tile's keys and values.
#[derive(Clone, Copy, State)]
pub(super) struct KeyScales {
    runs: [Run; 2],
    has_keys: Bool,
}

#[tlx::device]
impl KeyScales {
    pub fn new(problem: Problem, Scales { k, v, .. }: Scales, work: Work) -> Self {
        let runs = [k, v].map(|of| Run::new(of, problem.k, work.sequence, work.k));
        Self { runs, has_keys: work.k.len > 0 }
    }

    /// Loads those of the key and of the value at `row`. Call it well before they are needed.
    pub fn at(self, row: I32) -> [F32; 2] {
        self.runs.map(|run| run.load(row, self.has_keys))
    }
}

/// What a block's scales do to the softmax.
#[derive(Clone, Copy, State)]
pub(super) struct BlockScales {
    pub of_keys: F32,
    /// The scale of the values, as a power of two.
    pub unit: F32,
    /// The values' scale divided by the previous block's: its log2, and the ratio itself.
    growth: [F32; 2],
    pub watch: Watch,
}

#[tlx::device]
impl BlockScales {
    pub const FIELDS: usize = 8;

    /// The unit before a tile's first block is 0.
    pub fn new([of_keys, of_values]: [F32; 2], unit_before: F32, watch: Watch) -> Self {
        let unit = at_least(unless_negative(of_values), LEAST_SCALE).log2();
        let power = unit - unit_before;
        let growth = [power, select(power < -WIDEST_GAP, f32::NAN, power.exp2())];
        Self { of_keys: unless_negative(of_keys), unit, growth, watch: watch.after(growth[0]) }
    }

    pub fn write(self, to: Smem<f32>) {
        let Self { of_keys, unit, growth, watch } = self;
        let fields = [of_keys, unit, growth[0], growth[1], watch.ample, watch.floor];
        for (at, field) in fields.into_iter().enumerate() {
            local_store(to.slice([at], [1]), full([1], field));
        }
    }

    pub fn read(from: Smem<f32>) -> Self {
        let field = |at: usize| local_load(from.slice([at], [1])).item();
        let watch = Watch { ample: field(4), floor: field(5) };
        Self { of_keys: field(0), unit: field(1), growth: [field(2), field(3)], watch }
    }
}

/// No result passes for right if a scale is negative.
#[tlx::device]
fn unless_negative(scale: F32) -> F32 {
    select(scale < 0.0, f32::NAN, scale)
}

/// A NaN stays one, which `max` would not let it.
#[tlx::device]
fn at_least(x: F32, least: f32) -> F32 {
    select(x < least, least, x)
}

/// Refuses a variant that FP8 cannot apply, and tells the host whether the keys may be centred.
pub(super) fn admit(features: Features) {
    assert!(
        !features.is_pointwise && !features.drops,
        "FP8 takes no `activation` or `dropout`, as only a softmax's weights are sure to fit `e4m3`"
    );
    export_constant("changes_scores", features.transforms);
}

/// A softmax whose weights are rounded to `e4m3`.
#[derive(Clone, Copy, State)]
pub(super) struct Fp8Softmax {
    softmax: Softmax,
    /// The problem's scale times that of the queries.
    scale: F32,
    /// The scale of the latest values, as a power of two.
    pub unit: F32,
    /// Whether the scales of Q and K are applied before the variant's `score`, and not in the exponent.
    sees_true_scores: bool,
}

#[tlx::device]
impl Fp8Softmax {
    /// For `rows` queries of a tile from `offset` on, which lie in one block.
    pub fn new<V: Variant>(
        rules: Rules<V>,
        scales: Option<Scales>,
        work: Work,
        (offset, rows): (I32, usize),
    ) -> Self {
        let (first, mut scale) = (work.first + offset, rules.problem.scale);
        if let Some(Scales { q, .. }) = scales {
            let of_queries = Run::new(q, rules.problem.q, work.sequence, work.q());
            let exists = (work.k.len > 0) & (first < work.out.len);
            scale *= unless_negative(of_queries.load(first, exists));
        }
        let mut softmax = new_softmax(rules, rows).lifted(LIFT);
        let sees_true_scores = rules.features.transforms;
        if sees_true_scores {
            softmax.shift(full([1, 1], -SHIFT_ROOM), full([1, 1], 1.0));
        }
        Self { softmax, scale, unit: val(0.0), sees_true_scores }
    }

    /// What [`Mask::apply`] makes of the products of a `block` whose keys have the scale `of_keys`.
    pub fn scores<V: Variant>(
        self,
        (mask, block): (Mask<V>, I32),
        products: Tile<f32>,
        of_keys: Option<F32>,
    ) -> Tile<f32> {
        match of_keys.filter(|_| self.sees_true_scores) {
            Some(of_keys) => {
                let to_units = self.scale * unless_negative(of_keys) * mask.rules.unit().recip();
                mask.apply_in_units(products * to_units, block)
            }
            None => mask.apply(products, block),
        }
    }

    /// Goes on to a block with these scales.
    pub fn enter(&mut self, BlockScales { of_keys, unit, growth, .. }: BlockScales) {
        if !self.sees_true_scores {
            // Zero times a hidden score would be NaN.
            self.softmax.set_scale(at_least(self.scale * of_keys, f32::MIN_POSITIVE));
        }
        self.softmax.shift(full([1, 1], growth[0]), full([1, 1], growth[1]));
        self.unit = unit;
    }

    /// As [`Softmax::raise`].
    pub fn raise(&mut self, scores: Tile<f32>) -> Tile<f32> {
        self.softmax.raise(scores, SLACK)
    }

    /// Makes each row's maximum follow a block's `highest` score: up by [`Self::raise`], or down as
    /// the `watch` has it. Returns the factor on the row's earlier results.
    pub fn follow(&mut self, highest: Tile<f32>, watch: Watch) -> Tile<f32> {
        let fall = watch.fall(self.softmax, highest);
        let factor = self.raise(highest) * fall.exp2();
        self.softmax.shift(fall, fall.exp2());
        factor
    }

    /// The weights of `scores`, if no maximum must rise for them.
    pub fn guess(self, scores: Tile<f32>) -> Tile<f32> {
        self.softmax.powers(scores).exp2()
    }

    /// [`Self::follow`] and [`Self::weights`], which give the `guess` unless a maximum moves. Sums that
    /// are needed anyway tell whether one may, so a step seldom has to look for its maxima. `rescale`
    /// gets `earlier` and the factor, if there is one.
    pub fn confirm<S: State>(
        &mut self,
        scores: Tile<f32>,
        guess: Tile<f32>,
        watch: Watch,
        earlier: &mut S,
        rescale: fn(&mut S, Tile<f32>),
    ) -> Tile<e4m3> {
        let shape = [guess.shape()[0], guess.shape()[1] / CHECKED];
        let round_and_add = |probs: Tile<f32>| {
            let parts = (0..CHECKED).map(|part| probs.slice([0, part * shape[1]], shape));
            (probs.to::<e4m3>(), parts.reduce(|a, b| a + b).expect("there are parts"))
        };
        let (mut probs, mut sums) = round_and_add(guess);
        if (sums > (LIFT + SLACK).exp2()).any_in_warp() | watch.may_fall(self.softmax) {
            let highest = scores.reduce_max(1);
            let rises = self.softmax.powers(highest) > LIFT + SLACK;
            if (rises | (watch.fall(self.softmax, highest) > 0.0)).any_in_warp() {
                rescale(earlier, self.follow(highest, watch));
                (probs, sums) = round_and_add(self.guess(scores));
            }
        }
        self.softmax.add(sums);
        probs
    }

    /// The weights of `scores`, of which `polynomial` in 16 do without the special-function unit.
    pub fn probs(&mut self, scores: Tile<f32>, polynomial: usize) -> Tile<e4m3> {
        self.softmax.weights_by(scores, |x| exp2_partly_by_polynomial(x, polynomial)).to()
    }

    /// As [`Softmax::finish`], with the variant's sink.
    pub fn finish<V: Variant>(self, mask: Mask<V>) -> (Tile<f32>, Tile<f32>) {
        let (normaliser, lse) = self.softmax.finish();
        // A sum that has overflowed must not pass for a row of zeros.
        let normaliser = select(lse == f32::INFINITY, f32::NAN, normaliser * self.unit.exp2());
        with_sink(mask, (normaliser, lse))
    }
}
