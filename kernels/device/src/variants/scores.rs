//! Variants that change the scores or their normalisation.

use tlx::*;

use crate::manner::Manner;
use crate::{At, Learned, Sequence, Table, Variant};

/// Lowers each score by its head's slope times the distance from query to key.
#[derive(Clone, Copy, Parameter, State)]
pub struct Alibi {
    /// `[batch, heads]`.
    pub slopes: Table<f32, 2>,
}

impl Variant for Alibi {
    fn score(self, score: Tile<f32>, at: At) -> Tile<f32> {
        let slope = self.slopes.at((at.batch, at.head)) * at.unit.recip();
        at.distance_by_steps().abs().mul_add(-slope, score)
    }

    fn unit(self, scale: F32) -> F32 {
        scale
    }

    fn manner(self) -> Manner {
        Manner::in_any_unit(self)
    }
}

/// `cap * tanh(score / cap)`.
#[derive(Clone, Copy, Parameter, State)]
pub struct SoftCap {
    /// It must be positive.
    pub cap: F32,
}

impl Variant for SoftCap {
    fn score(self, score: Tile<f32>, at: At) -> Tile<f32> {
        if at.unit.is(self.cap) {
            return score.tanh();
        }
        (score * (at.unit * self.cap.recip())).tanh() * (self.cap * at.unit.recip())
    }

    fn unit(self, _: F32) -> F32 {
        self.cap
    }
}

/// Adds a tensor to the scores. An element below -2^17 hides its score, as `-inf` would.
#[derive(Clone, Copy, Parameter, State)]
pub struct Bias {
    /// `[batch, heads, queries, keys]`, with positions counted within each sequence.
    pub bias: Learned<4>,
}

impl Variant for Bias {
    fn score(self, score: Tile<f32>, at: At) -> Tile<f32> {
        let bias = self.bias.at((at.batch, at.head, at.query, at.key));
        // Masks such as -1e9 would leave the score, and the LSE of a whole row of them, no bits.
        score + select(bias.lt(-131_072.0), f32::NEG_INFINITY, bias)
    }
}

/// Adds a tensor of 16-bit floats to the scores. It is fastest where the keys are neighbours in memory.
#[derive(Clone, Copy, Parameter, State)]
pub struct HalfBias<T: Half> {
    /// `[batch, heads, queries, keys]`, with positions counted within each sequence.
    pub bias: Learned<4, T>,
}

impl<T: Half> Variant for HalfBias<T> {
    fn score(self, score: Tile<f32>, at: At) -> Tile<f32> {
        self.bias.at((at.batch, at.head, at.query, at.key)).mul_add(at.unit.recip(), score)
    }

    fn ties_sequences(self) -> Option<Bool> {
        Some(self.bias.table().ties_sequences())
    }

    fn prefetch(self, at: At) {
        self.bias.table().prefetch(at);
    }

    fn unit(self, scale: F32) -> F32 {
        scale
    }

    fn manner(self) -> Manner {
        Manner::in_any_unit(self)
    }
}

/// Gives each head a logit that takes weight from its keys.
#[derive(Clone, Copy, Parameter, State)]
pub struct Sinks {
    /// `[heads]`.
    pub sinks: Learned<1>,
}

impl Variant for Sinks {
    fn sink(self, sequence: Sequence) -> Option<F32> {
        Some(self.sinks.at(sequence.head))
    }
}

/// Each weight is `factor * score * sigmoid(score)`, and there is no softmax.
#[derive(Clone, Copy, Parameter, State)]
pub struct Silu {
    /// Commonly 1 over the longest length.
    pub factor: F32,
}

impl Variant for Silu {
    fn activation(self, score: Tile<f32>, _: At) -> Option<Tile<f32>> {
        Some(score * self.factor * score.sigmoid())
    }
}
