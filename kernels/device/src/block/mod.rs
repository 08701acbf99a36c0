//! Block attention: each jagged sequence is cut into blocks, and a token attends to its own block.
//!
//! One tile of queries meets one tile of keys, so there is no loop over keys and no stored LSE, and
//! the backward pass is one kernel that needs only Q, K, V and dO. Memory bounds both passes. A tile
//! has 64 or 128 rows, and holds one block or several.
//!
//! The kernels of a pass take the same launch arguments, with ragged tensor maps. They are
//! persistent, and right on any grid of one axis.

mod blackwell;
mod hopper;
mod rotary;
mod stages;
mod walk;

use std::f32::consts::LOG2_E;

use tlx::*;

pub use blackwell::{blackwell_backward, blackwell_forward};
pub use hopper::{hopper_backward, hopper_forward};

use crate::problem::Side;
use walk::Stop;

/// The build-time choices of the block kernels.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The length of a query, a key and a value: 64 or 128.
    pub head_dim: usize,
    /// Tokens in a tile: 64 or 128.
    pub rows: usize,
    /// The tiles that a CTA has in shared memory at once.
    pub stages: usize,
    /// On Hopper, loads all stages at once. They hold neighbouring heads, so memory sees longer runs.
    pub lockstep: bool,
    /// On Hopper, where a task brings its next tile while it works.
    pub lookahead: Lookahead,
}

/// With few tasks in a CTA, each must keep memory busy while it computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookahead {
    /// Nowhere.
    None,
    /// Into L2.
    Cache,
    /// Into a second set of buffers.
    Buffers,
}

impl Config {
    /// The fastest known choices for the forward pass.
    pub fn forward(head_dim: usize, rows: usize) -> Self {
        let stages = if rows > 64 { 128 / head_dim } else { 5 - head_dim / 64 };
        let lookahead = if rows > 64 { Lookahead::Buffers } else { Lookahead::None };
        Self { head_dim, rows, stages, lockstep: false, lookahead }
    }

    /// The fastest known choices for the backward pass.
    pub fn backward(head_dim: usize, rows: usize) -> Self {
        let stages = if rows > 64 { 1 } else { 256 / head_dim };
        let lookahead = match (rows, head_dim) {
            (..=64, _) => Lookahead::None,
            (_, ..=64) => Lookahead::Buffers,
            _ => Lookahead::Cache,
        };
        Self { head_dim, rows, stages, lockstep: stages > 1, lookahead }
    }

    fn tile(self) -> [usize; 2] {
        [self.rows, self.head_dim]
    }
}

/// The launch arguments that size the problem.
#[derive(Clone, Copy, Parameter, State)]
struct Problem {
    batch: I32,
    heads: I32,
    token: Side,
    /// Tokens in a block: a power of two, up to the rows of a tile.
    block: I32,
    /// Hides the later tokens of a block.
    causal: Bool,
    scale: F32,
    /// How many tiles in a row a CTA takes.
    run: I32,
}

#[derive(Clone, Copy, Parameter)]
struct Inputs<T: Half> {
    q: Desc<T>,
    k: Desc<T>,
    v: Desc<T>,
}

#[derive(Clone, Copy, Parameter)]
struct Gradients<T: Half> {
    dout: Desc<T>,
    dq: Desc<T>,
    dk: Desc<T>,
    dv: Desc<T>,
}

#[tlx::device]
impl Problem {
    /// The softmax of a tile's scores, over each query's block.
    fn weights(self, mut scores: Tile<f32>, stop: Stop) -> Tile<f32> {
        let rows = scores.shape()[0];
        if self.causal | (self.block < rows) | (stop.keys() < rows) {
            let (query, key) = (arange(rows).expand_dims(1), arange(rows).expand_dims(0));
            let start = query & -self.block;
            let end = select(self.causal, query + 1, start + self.block).min(stop.keys());
            scores = select((key >= start) & (key < end), scores, f32::NEG_INFINITY);
        }
        // Past a sequence's end, a block may have no key at all.
        let (scale, max) = (self.scale * LOG2_E, scores.reduce_max(1));
        let weights = scores.mul_add(scale, (max * -scale).min(f32::MAX)).exp2();
        weights * weights.reduce_sum(1).max(f32::MIN_POSITIVE).recip()
    }

    /// The gradient of the unscaled scores. `delta` is each row's sum of `weights * dweights`.
    fn score_gradient(
        self,
        weights: Tile<f32>,
        dweights: Tile<f32>,
        delta: Tile<f32>,
    ) -> Tile<f32> {
        weights * (dweights - delta) * self.scale
    }
}
