//! The arithmetic between the products: from Sᵀ to Pᵀ, and from dPᵀ to dSᵀ.
//!
//! `P = exp(S - LSE)`, and `dS = P * (dP - delta)`, times the slope of the variant's `score`. With a
//! variant's own weights `w` and shares `s` of P, it is `P * (w' * dP - s' * delta)`.

use std::f32::consts::LOG2_E;

use tlx::*;

use crate::Variant;
use crate::mask::Mask;
use crate::polynomial::exp2_partly_by_polynomial;
use crate::softmax::is_hidden;

/// The weights of a block, and what their gradient needs.
pub(crate) struct Probs<T: Half> {
    /// Pᵀ before dropout.
    pub weights: Tile<f32>,
    /// Pᵀ after dropout.
    pub rounded: Tile<T>,
    /// What turns `dP - delta` into the gradient of a score.
    pub factors: Tile<f32>,
    /// With a variant's own normaliser, what takes the place of those for dP, while they serve delta.
    of_dprobs: Option<Tile<f32>>,
    pub dropout: Option<Tile<f32>>,
    /// If the variant learns: its functions, whose slope `factors` then leaves out, and the factor on
    /// what its tensors get. That is its unit, shared among the passes over a tile.
    chain: Option<(Differentiated, F32)>,
}

#[tlx::device]
impl<V: Variant> Mask<V> {
    /// From the products of `block`, and their queries' shifts. Of each 16 weights, `polynomial` come
    /// from a polynomial.
    pub(crate) fn weigh<T: Half>(
        self,
        products: Tile<f32>,
        block: I32,
        shifts: impl Fn() -> Tile<f32>,
        polynomial: usize,
    ) -> Probs<T> {
        let (features, width) = (self.rules.features, products.shape()[1]);
        let chain = differentiate(self.in_units(products), |x| self.transform(x, block));
        // A tile of indices alone would be computed anew at each of its uses.
        let dropout = features
            .drops
            .then(|| release_layout(self.drop_out(full(products.shape(), 1.0), block * width)));
        let round = |probs: Tile<f32>| dropout.map_or(probs, |by| probs * by).to::<T>();
        let exponential = |scores: Tile<f32>| {
            exp2_partly_by_polynomial(
                scores.mul_add(self.rules.unit() * LOG2_E, shifts()),
                polynomial,
            )
        };
        let slope = chain.slope().filter(|_| !features.learns);
        let mut of_dprobs = None;
        let (weights, rounded, factors) = if features.normalises {
            let [probs, by_weight, by_share] = self.normalise(chain.value(), shifts());
            let [by_weight, by_share] =
                [by_weight, by_share].map(|it| slope.map_or(it, |by| it * by));
            let all = self.hide([probs, by_weight, by_share], block, width, |all, visible| {
                all.map(|tile| select(visible, tile, 0.0))
            });
            of_dprobs = Some(all[1]);
            (all[0], round(all[0]), all[2])
        } else if slope.is_none() && !features.is_pointwise {
            let hide = |scores, visible| select(visible, scores, f32::NEG_INFINITY);
            let probs = exponential(self.hide(chain.value(), block, width, hide));
            (probs, round(probs), probs)
        } else {
            // Hiding comes last, as the slope of a hidden score may not be finite.
            let (probs, factors) = match features.is_pointwise {
                true => (chain.value(), full(products.shape(), 1.0) * self.rules.unit().recip()),
                false => [exponential(chain.value()); 2].into(),
            };
            let all = (probs, round(probs), slope.map_or(factors, |slope| factors * slope));
            self.hide(all, block, width, |(probs, rounded, factors), visible| {
                let keep = |tile| select(visible, tile, 0.0);
                (keep(probs), select(visible, rounded, 0.0), keep(factors))
            })
        };
        let chain = Some((chain, self.rules.unit() * (self.rules.cut.passes as f32).recip()))
            .filter(|_| features.learns);
        Probs { weights, rounded, factors, of_dprobs, dropout, chain }
    }

    /// The variant's own weights of `scores`, and the slopes along those of its weights and its shares.
    fn normalise(self, scores: Tile<f32>, shifts: Tile<f32>) -> [Tile<f32>; 3] {
        let powers = scores.mul_add(self.rules.unit() * LOG2_E, shifts);
        let (power, one) = (powers.exp2(), shifts.exp2());
        let both = |power| self.rules.variant.normalise(power, one).expect("it normalises");
        let (weight, share) =
            (differentiate(power, |it| both(it).0), differentiate(power, |it| both(it).1));
        [
            select(is_hidden(powers), 0.0, weight.value()),
            weight.backward(power),
            share.backward(power),
        ]
    }
}

impl<T: Half> Probs<T> {
    /// What dP is multiplied by, on its way to dSᵀ.
    pub fn factors_of_dprobs(&self) -> Tile<f32> {
        let factors = self.of_dprobs.unwrap_or(self.factors);
        self.dropout.map_or(factors, |by| factors * by)
    }

    /// dSᵀ, from dPᵀ and minus delta.
    pub fn dscores(&self, dprobs: Tile<f32>, deltas: Tile<f32>) -> Tile<T> {
        self.through_variant(match self.of_dprobs {
            Some(_) => self.factors_of_dprobs().mul_add(dprobs, self.factors * deltas),
            None => self.factors * (self.dropout.map_or(dprobs, |by| dprobs * by) + deltas),
        })
    }

    /// dSᵀ, from `dPᵀ - delta`.
    pub fn dscores_of(&self, differences: Tile<f32>) -> Tile<T> {
        assert!(self.of_dprobs.or(self.dropout).is_none(), "dP has factors of its own");
        self.through_variant(self.factors * differences)
    }

    /// From the gradient of the changed scores to dSᵀ. It also adds to those of the variant's tables.
    fn through_variant(&self, dscores: Tile<f32>) -> Tile<T> {
        match &self.chain {
            Some((chain, share)) => {
                chain.run_hooks(dscores * *share);
                chain.backward(dscores).to()
            }
            None => dscores.to(),
        }
    }
}
