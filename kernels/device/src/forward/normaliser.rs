//! From a tile's scores to its weights: the online softmax, a variant's own, or nothing.

use std::f32::consts::{LN_2, LOG2_E};

use tlx::*;

use crate::mask::Mask;
use crate::rules::Rules;
use crate::softmax::is_hidden;
use crate::{Softmax, Variant};

/// Its methods are those of [`Softmax`], on what [`Mask::apply`] gives.
#[derive(Clone, Copy, State)]
pub(crate) struct Normaliser {
    softmax: Option<Softmax>,
}

#[tlx::device]
impl Normaliser {
    pub fn new<V: Variant>(rules: Rules<V>, rows: usize) -> Self {
        let softmax = match rules.features {
            it if it.is_pointwise => None,
            it if it.normalises => Some(Softmax::new(rows, rules.unit()).including_zero()),
            _ => Some(new_softmax(rules, rows)),
        };
        Self { softmax }
    }

    pub fn start<V: Variant>(rules: Rules<V>, scores: Tile<f32>) -> (Self, Tile<f32>) {
        let mut fresh = Self::new(rules, scores.shape()[0]);
        fresh.softmax.iter_mut().for_each(|softmax| softmax.cover(scores));
        let probs = fresh.weights(rules, (scores, || val(true)), Tile::exp2);
        (fresh, probs)
    }

    /// `hides` tells whether any of the `scores` may be hidden.
    fn weights<V: Variant>(
        &mut self,
        rules: Rules<V>,
        (scores, hides): (Tile<f32>, impl Fn() -> Bool),
        exp2: impl Fn(Tile<f32>) -> Tile<f32>,
    ) -> Tile<f32> {
        let Some(softmax) = &mut self.softmax else { return scores };
        if !rules.features.normalises {
            return softmax.weights_by(scores, exp2);
        }
        // A difference from `one` would magnify the error of any cheaper `exp2`.
        let (powers, one) = (softmax.powers(scores), softmax.power_of_zero().exp2());
        let both = || rules.variant.normalise(powers.exp2(), one).expect("it normalises");
        let softmax = &mut *softmax;
        if hides() {
            let (weights, shares) = both();
            softmax.add(select(is_hidden(powers), 0.0, shares));
            select(is_hidden(powers), 0.0, weights)
        } else {
            let (weights, shares) = both();
            softmax.add(shares);
            weights
        }
    }

    pub fn raise(&mut self, scores: Tile<f32>, slack: f32) -> Tile<f32> {
        match &mut self.softmax {
            Some(softmax) => softmax.raise(scores, slack),
            None => full([scores.shape()[0], 1], 1.0),
        }
    }

    /// The weights of scores from `column` on, after dropout.
    pub fn probs<V: Variant>(
        &mut self,
        (mask, column): (Mask<V>, I32),
        scores: Tile<f32>,
        exp2: impl Fn(Tile<f32>) -> Tile<f32>,
    ) -> Tile<f32> {
        let hides = || mask.may_hide(column, scores.shape()[1]);
        let probs = self.weights(mask.rules, (scores, hides), exp2);
        mask.rules.features.registers().settles_sums.then(|| self.settle_sums());
        mask.drop_out_unscaled(probs, column)
    }

    pub fn settle_sums(&mut self) {
        self.softmax.iter_mut().for_each(Softmax::settle_sums);
    }

    /// The factor that normalises each row of `mask`, and its LSE, which is 0 without a softmax.
    pub fn finish<V: Variant>(self, mask: Mask<V>) -> (Tile<f32>, Tile<f32>) {
        let Some(softmax) = self.softmax else {
            let sink = mask.rules.variant.sink(mask.sequence);
            assert!(sink.is_none(), "a sink needs the softmax, which `activation` replaces");
            return (mask.with_kept_scale(full([mask.rows, 1], 1.0)), zeros([mask.rows, 1]));
        };
        let (factor, lse) = with_sink(mask, softmax.finish());
        (mask.with_kept_scale(factor), lse)
    }
}

/// The softmax of `rows` queries, on scores in the variant's unit.
pub(crate) fn new_softmax<V: Variant>(rules: Rules<V>, rows: usize) -> Softmax {
    assert!(!rules.features.normalises, "this kernel takes no variant that has `normalise`");
    let softmax = Softmax::new(rows, rules.unit());
    if rules.features.transforms { softmax.floored() } else { softmax }
}

/// Lets the variant's sink, if it has one, into a finished softmax: the LSE becomes
/// `log(e^lse + e^sink)`, and the normalising factor shrinks by `e^lse / (e^lse + e^sink)`.
#[tlx::device]
pub(crate) fn with_sink<V: Variant>(
    mask: Mask<V>,
    (factor, lse): (Tile<f32>, Tile<f32>),
) -> (Tile<f32>, Tile<f32>) {
    let Some(sink) = mask.rules.variant.sink(mask.sequence) else { return (factor, lse) };
    let sink = select(mask.lacks_sink, f32::NEG_INFINITY, sink);
    let max = lse.max(sink).max(f32::MIN);
    let (share, sunk) = (((lse - max) * LOG2_E).exp2(), ((sink - max) * LOG2_E).exp2());
    let sum = share + sunk;
    (select(sum == 0.0, 0.0, factor * share * sum.recip()), sum.log2().mul_add(LN_2, max))
}
