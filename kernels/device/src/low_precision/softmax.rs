//! The softmax of FP8 and MXFP8, which applies each block's scales and centres.
//!
//! Its maxima are those of the true scores. A variant's `score` gets those, in its own unit. Without
//! one the unit is a power of two, and the factor and the shift join the exponent.

use std::f32::consts::LN_2;

use tlx::*;

use super::centres::{Rows, Shares, Shifts};
use super::scales::BlockScales;
use super::watch::Watch;
use crate::forward::normaliser::{new_softmax, with_sink};
use crate::mask::Mask;
use crate::polynomial::exp2_partly_by_polynomial;
use crate::rules::Features;
use crate::{Softmax, Variant};

/// The weight of a row's maximum, and how far that maximum may lag, in powers of two. Their sum
/// must stay below log2(448), or weights would saturate in `e4m3` but not in their sum.
const LIFT: f32 = 5.0;
const SLACK: f32 = 3.75;
const _: () = assert!(LIFT + SLACK < 8.8);

/// So many weights are added up to see whether one is too large. Equal ones must stay within the slack.
const CHECKED: usize = 8;

/// The maximum of a row that has seen nothing starts this many powers of two above the softmax's floor,
/// so that shifts by the values' scales leave it above.
const SHIFT_ROOM: f32 = (1 << 22) as f32;

/// Refuses a variant that FP8 cannot apply.
pub(super) fn admit(features: Features) {
    assert!(
        !features.is_pointwise && !features.drops,
        "FP8 takes no `activation` or `dropout`, as only a softmax's weights are sure to fit `e4m3`"
    );
}

/// A softmax whose weights are rounded to `e4m3`.
#[derive(Clone, Copy, State)]
pub(super) struct Fp8Softmax {
    softmax: Softmax,
    /// A true score is its product times the first, plus the second.
    factor: F32,
    shifts: Shifts,
    pub shares: Shares,
    /// Whether [`Self::scores`] gives true scores, and not products.
    sees_true_scores: bool,
}

#[tlx::device]
impl Fp8Softmax {
    pub fn new<V: Variant>(mask: Mask<V>, shares: Shares) -> Self {
        let mut softmax = new_softmax(mask.rules, mask.rows).lifted(LIFT);
        let sees_true_scores = mask.rules.features.transforms;
        if sees_true_scores {
            softmax.shift(full([1, 1], -SHIFT_ROOM), full([1, 1], 1.0));
        } else {
            softmax.set_scale(val(LN_2));
        }
        let shifts = Shifts::none(mask.rows);
        Self { softmax, factor: val(1.0), shifts, shares, sees_true_scores }
    }

    /// Goes on to a block with this factor on its products, and these scales.
    pub fn scale(&mut self, factor: F32, scales: BlockScales) {
        self.softmax.shift(full([1, 1], scales.growth[0]), full([1, 1], scales.growth[1]));
        self.factor = factor;
    }

    /// Whether a block with these scales needs [`Self::scores`] or [`Self::probs`] for its centres.
    pub fn meets_centres(self, scales: BlockScales) -> Bool {
        !self.shifts.suit(scales.choices[0]) | scales.choices[1].has_centre()
    }

    /// What [`Mask::apply`] makes of the `products` of that `block`.
    pub fn scores<V: Variant>(
        &mut self,
        (rows, block): (Rows<V>, I32),
        products: Tile<f32>,
        (factor, scales): (F32, BlockScales),
    ) -> Tile<f32> {
        let (products, factor) =
            self.shifts.enter((rows, block), scales.choices[0], (products, factor));
        self.factor = factor;
        rows.mask.apply_in_units(self.in_units(products), block)
    }

    /// The same, if the block meets no centres and the window hides none of it.
    pub fn plain_scores<V: Variant>(
        self,
        (mask, block): (Mask<V>, I32),
        products: Tile<f32>,
    ) -> Tile<f32> {
        let scores = self.in_units(products);
        if mask.rules.features.masks {
            mask.apply_in_units(scores, block)
        } else {
            mask.transform(scores, block)
        }
    }

    fn in_units(self, products: Tile<f32>) -> Tile<f32> {
        if self.sees_true_scores {
            products.mul_add(self.factor, self.shifts.of_rows)
        } else {
            products
        }
    }

    /// The highest true score of each row.
    pub fn highest(self, scores: Tile<f32>) -> Tile<f32> {
        let highest = scores.reduce_max(1);
        if self.sees_true_scores {
            highest
        } else {
            highest.mul_add(self.factor, self.shifts.of_rows)
        }
    }

    /// Makes each row's maximum follow a block's `highest` score: up as [`Softmax::raise`] has it, with
    /// no slack if it `is_eager`, or down as the `watch` has it. Returns the factor on the row's earlier
    /// results.
    pub fn follow(&mut self, highest: Tile<f32>, watch: Watch, is_eager: Bool) -> Tile<f32> {
        let fall = watch.fall(self.softmax, highest);
        let rises = is_eager | (self.softmax.powers(highest) > LIFT + SLACK);
        let factor =
            self.softmax.raise(select(rises, highest, f32::NEG_INFINITY), 0.0) * fall.exp2();
        self.softmax.shift(fall, fall.exp2());
        factor
    }

    /// The weights of `scores`, if no maximum must rise for them.
    fn guess(self, scores: Tile<f32>) -> Tile<f32> {
        self.powers(scores).exp2()
    }

    fn powers(self, scores: Tile<f32>) -> Tile<f32> {
        if self.sees_true_scores {
            self.softmax.powers(scores)
        } else {
            scores.mul_add(self.factor, self.softmax.powers(self.shifts.of_rows))
        }
    }

    /// [`Self::follow`] and [`Self::probs`], for a block that will hardly move a maximum. It takes the
    /// weights under the old ones, and sums that are needed anyway tell whether one may have to move.
    /// `rescale` then gets `earlier` and the factor.
    pub fn guess_and_confirm<S: State>(
        &mut self,
        scores: Tile<f32>,
        watch: Watch,
        earlier: &mut S,
        rescale: fn(&mut S, Tile<f32>),
    ) -> Tile<e4m3> {
        let shape = [scores.shape()[0], scores.shape()[1] / CHECKED];
        let round_and_add = |probs: Tile<f32>| {
            let parts = (0..CHECKED).map(|part| probs.slice([0, part * shape[1]], shape));
            (probs.to::<e4m3>(), parts.reduce(|a, b| a + b).expect("there are parts"))
        };
        let (mut probs, mut sums) = round_and_add(self.guess(scores));
        if (sums > (LIFT + SLACK).exp2()).any_in_warp() | watch.may_fall(self.softmax) {
            let highest = self.highest(scores);
            let rises = self.softmax.powers(highest) > LIFT + SLACK;
            if (rises | (watch.fall(self.softmax, highest) > 0.0)).any_in_warp() {
                rescale(earlier, self.follow(highest, watch, val(false)));
                (probs, sums) = round_and_add(self.guess(scores));
            }
        }
        self.softmax.add(sums);
        probs
    }

    /// The weights of a block's `scores`, which the maxima must cover. Of each 16, `polynomial` may do
    /// without the special-function unit.
    pub fn probs<V: Variant>(
        &mut self,
        at: (Rows<V>, I32),
        (scores, scales): (Tile<f32>, BlockScales),
        polynomial: usize,
    ) -> Tile<e4m3> {
        if scales.choices[1].has_centre() {
            let weights = self.guess(opaque(scores));
            self.shares.add(at, scales.choices[1], weights, -self.softmax.powers(zeros([1, 1])));
            self.softmax.add(weights);
            weights.to()
        } else {
            let weights = exp2_partly_by_polynomial(self.powers(scores), polynomial);
            self.softmax.add(weights);
            weights.to()
        }
    }

    /// As [`Softmax::finish`], with the variant's sink. The last values had a scale of `2^unit`.
    pub fn finish<V: Variant>(self, mask: Mask<V>, unit: F32) -> (Tile<f32>, Tile<f32>) {
        let (normaliser, lse) = self.softmax.finish();
        // A sum that has overflowed must not pass for a row of zeros.
        let normaliser = select(lse == f32::INFINITY, f32::NAN, normaliser * unit.exp2());
        with_sink(mask, (normaliser, lse))
    }
}
