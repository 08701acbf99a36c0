//! A 16-bit bias that gets no gradient, and whose rows are contiguous and aligned for TMA.

use tlx::*;

use crate::{At, Table, Variant};

/// For Hopper's forward pipeline, which adds it.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct StagedBias {
    bias: BiasMap,
}

/// `[batch, heads, queries, keys]`, in the type of the queries.
#[derive(Clone, Copy, Parameter, State)]
pub struct BiasMap {
    pub(crate) tiles: Desc<u16>,
    /// The greatest batch and head. Any further one repeats it.
    pub(crate) last: [I32; 2],
}

impl Variant for StagedBias {
    fn unit(self, scale: F32) -> F32 {
        scale
    }

    fn staged_bias(self) -> Option<BiasMap> {
        Some(self.bias)
    }

    fn ties_sequences(self) -> Option<Bool> {
        Some(self.bias.last[0].eq(0) & self.bias.last[1].gt(0))
    }
}

/// For the backward pipelines, which have no shared memory to spare.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct FixedBias<T: Half> {
    bias: Table<T, 4>,
}

impl<T: Half> Variant for FixedBias<T> {
    fn score(self, score: Tile<f32>, at: At) -> Tile<f32> {
        let terms = self.bias.at((at.batch, at.head, at.query, at.key));
        terms.to::<f32>().mul_add(at.unit.recip(), score)
    }

    fn ties_sequences(self) -> Option<Bool> {
        Some(self.bias.ties_sequences())
    }

    fn prefetch(self, at: At) {
        self.bias.prefetch(at);
    }

    fn unit(self, scale: F32) -> F32 {
        scale
    }
}
