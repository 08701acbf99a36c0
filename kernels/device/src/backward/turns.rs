//! Makes the sums of dQ deterministic, by letting the tiles of a sequence add in their order.
//!
//! All tiles visit their blocks in one order. Each has a word, which says up to which step its
//! additions have landed, and waits for that of the tile before. Tiles are claimed in rising order and
//! each CTA takes its own in that order, so the tile that is waited for is always running, or next in
//! line behind tiles that wait for nothing later. A split waits only for the same split.
//!
//! If a variant skips blocks, no tile knows which was the last to add to one. A word then speaks for
//! all tiles before it too.

use tlx::*;

use super::Step;
use crate::progress::Reporter;

/// The progress that one pass over a tile makes.
const PASS: usize = 1 << 27;

/// What the task that adds dQ knows of the turns.
#[derive(State)]
pub(super) struct Turns {
    reporter: Reporter,
    passes: usize,
    /// The word of the tile before as last read, and 0 between tiles. A tile that keeps well behind
    /// seldom has to read it.
    seen: I32,
}

#[tlx::device]
impl Turns {
    pub fn new(reporter: Reporter, passes: usize) -> Self {
        Self { reporter, passes, seen: val(0) }
    }

    /// Waits until the tile before has added to the block of `step`, if it adds to it at all.
    pub fn wait(&mut self, step: Step) {
        if self.is_ordered() && step.block < step.work.follows_until {
            self.wait_for(step, step.rank());
        }
    }

    /// Ends `step`, and lets the tile after add to its block.
    pub fn pass_on(&mut self, step: Step) {
        let mut rank = step.rank();
        if self.is_ordered() {
            if step.features.skips() && step.is_last() {
                rank = val(PASS);
                if step.work.follows_until > 0 {
                    self.wait_for(step, rank);
                }
            }
            fence_stores();
            self.seen = select(step.is_last(), 0, self.seen);
        }
        self.reporter.report(number(step), self.word(step, rank));
    }

    fn word(&self, step: Step, rank: I32) -> I32 {
        if self.passes > 1 { step.work.pass * PASS + rank } else { rank }
    }

    /// A kernel with clusters is never given turns.
    fn is_ordered(&self) -> Bool {
        if cluster_size_1d() > 1 { val(false) } else { !self.reporter.progress.turns.is_null() }
    }

    fn wait_for(&mut self, step: Step, rank: I32) {
        let least = self.word(step, rank);
        // Lifted out of the loop, the address would take two of a helper's few registers.
        let before = self.reporter.progress.turns + (opaque(number(step)) - 1);
        while self.seen < least {
            self.seen = atomic_or(before.ordered(MemoryOrder::Acquire), 0);
        }
    }
}

fn number(step: Step) -> I32 {
    step.work.number.expect("a pipeline with sums numbers its tiles")
}
