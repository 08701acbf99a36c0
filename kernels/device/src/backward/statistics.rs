//! The two numbers that the backward pass needs of each query.

use std::f32::consts::LOG2_E;

use tlx::*;

use super::{Step, Steps, Tensors};
use crate::Variant;
use crate::tiles::Tiles;

pub(super) const STAGES: usize = 4;

/// What turns a scaled score into its weight's power of two, and minus delta. Both are 0 past the end
/// of the sequence, and without a softmax.
pub(super) type Rows = (Buffers<f32>, Buffers<f32>);

/// A ring with a row of each for a step.
#[derive(Clone, Copy)]
pub(super) struct Statistics {
    pub ring: Ring<Rows>,
    rows: usize,
}

#[tlx::device]
impl Statistics {
    pub fn new(rows: usize, consumers: usize) -> Self {
        let (shifts, deltas) = (local_alloc([1, rows], STAGES), local_alloc([1, rows], STAGES));
        Self::over((shifts, deltas), consumers)
    }

    /// In buffers of the caller's, each `[1, rows]`.
    pub fn over(buffers: Rows, consumers: usize) -> Self {
        Self { ring: Ring::new(buffers, consumers), rows: buffers.0.shape()[1] }
    }

    /// The role of one warp. Sequences start at any address, so TMA cannot do this.
    pub fn load<T: Half, V: Variant>(self, tensors: Tensors<T, impl Element>, tiles: Tiles<V>) {
        self.relay(tensors, tiles, &[], |_, _| ());
    }

    /// Loads each step's LSE and delta. A step's slot also says that it has a full slot in each of
    /// `blocks`. Consumers then release only those, and may wait a step ahead: an unwritten slot
    /// follows the last. `note` may store more for a step, whose stage it gets.
    pub fn relay<T: Half, V: Variant>(
        self,
        tensors: Tensors<T, impl Element>,
        tiles: Tiles<V>,
        blocks: &[Ring<Buffers<T>>],
        note: impl Fn(Step, I32),
    ) {
        let mut ring = self.ring.producer();
        assert!(blocks.iter().all(|it| it.stages() < STAGES), "the blocks pace the statistics");
        let mut blocks = Vec::from_iter(blocks.iter().map(|ring| ring.consumer()));
        for work in tiles.each() {
            for step in Steps::new(tiles.rules, work).each() {
                let rows = arange(self.rows).expand_dims(0);
                let (at, inside) = (step.statistics(), rows < work.out.len - step.row());
                let inside = inside & !tiles.rules.features.is_pointwise;
                let [lse, delta] = [tensors.lse, tensors.delta]
                    .map(|all| (all + at + rows).load_masked(inside, 0.0));
                // A row that saw no key has an LSE of -inf, and so has each of its masked scores.
                let saw_none = lse == f32::NEG_INFINITY;
                let slot = if blocks.is_empty() { ring.acquire() } else { ring.claim() };
                local_store(slot.0, select(saw_none, 0.0, lse * -LOG2_E));
                local_store(slot.1, select(saw_none, 0.0, -delta));
                note(step, slot.index());
                blocks.iter_mut().for_each(|ring| _ = ring.wait());
                slot.publish();
            }
        }
        if !blocks.is_empty() {
            ring.claim().publish();
        }
    }
}
