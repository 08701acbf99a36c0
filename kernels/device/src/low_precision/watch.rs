//! When a row's maximum falls.
//!
//! A weight below 2^-10 rounds to zero in `e4m3`, but counts in its row's sum, and thousands of them
//! may hold much of that. So the maximum also falls, to suit a block whose weights are all faint.

use tlx::*;

use crate::rules::Rules;
use crate::work::Work;
use crate::{Softmax, Variant};

/// With a sum of this much for each key still to come, those keys cannot lose 1% of it.
const AMPLE: f32 = 0.125;

/// A block's largest weight when it is faint, and after the fall, in powers of two. Both are low, or
/// the maximum would go up and down with each block of widely spread scores.
const FAINT: f32 = -5.0;
const FALLEN: f32 = -1.0;

/// The most by which a maximum falls at once, as a power of two. It keeps the sums finite.
const DEEPEST: f32 = 24.0;

/// One block in so many keys is looked at, and those between cannot lose 1% of the sum either.
const PERIOD: usize = 256;

/// When the scale of the values falls by more powers of two than this, the block is looked at too.
const STEEP: f32 = 2.0;

/// What the softmax looks for in one block.
#[derive(Clone, Copy, State)]
pub(super) struct Watch {
    /// The sum from which a row's maximum stays.
    pub ample: F32,
    /// It falls if all weights are below this power of two.
    pub floor: F32,
}

#[tlx::device]
impl Watch {
    /// For one `entry` of a tile. Of a whole number of periods, the second block visited is the first
    /// looked at.
    pub fn new<V: Variant>(rules: Rules<V>, work: Work, entry: I32) -> Self {
        let (problem, keys) = (rules.problem, rules.cut.block);
        let later_blocks = if rules.features.lists { entry - work.lowest } else { entry };
        let [left, right] = [problem.window_left, problem.window_right].map(|it| it.to::<f32>());
        let to_come = ((later_blocks + 1) * keys).to::<f32>().min(left + right + 1.0);
        let is_due = ((later_blocks + 2) & (PERIOD / keys - 1)) == 0;
        Self { ample: to_come * AMPLE, floor: select(is_due, val(FAINT), f32::NEG_INFINITY) }
    }

    /// The watch for a block where the scale of the values, which multiplies the weights, has grown
    /// by `2^growth`. The maximum may then be that of values which no row attends to.
    pub fn after(self, growth: F32) -> Self {
        Self { floor: select(growth < -STEEP, FALLEN, self.floor), ..self }
    }

    pub fn only_if(self, applies: Bool) -> Self {
        Self { floor: select(applies, self.floor, f32::NEG_INFINITY), ..self }
    }

    /// False if no maximum of this warp falls. It needs no other thread's sums.
    pub fn may_fall(self, softmax: Softmax) -> Bool {
        let mut may = val(false);
        if self.floor > f32::NEG_INFINITY {
            let parts = softmax.sums();
            may = (parts < self.ample / parts.shape()[1] as f32).any_in_warp();
        }
        may
    }

    /// How far each maximum falls for a block's `highest` score. One that is all hidden moves none.
    pub fn fall(self, softmax: Softmax, highest: Tile<f32>) -> Tile<f32> {
        let (power, sum) = (softmax.powers(highest), softmax.sums().reduce_sum(1));
        let falls = (power < self.floor) & (highest > f32::NEG_INFINITY) & (sum < self.ample);
        select(falls, (FALLEN - power).min(DEEPEST), 0.0)
    }
}
