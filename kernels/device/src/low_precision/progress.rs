//! What a warpgroup of Hopper's FP8 pipeline holds of its tile, and what a step does to that.

use tlx::*;

use super::centres::Rows;
use super::scales::BlockScales;
use super::softmax::Fp8Softmax;
use super::transpose::regroup_keys;
use super::watch::Watch;
use crate::Variant;
use crate::forward::warpgroup::{Queries, WARPGROUP_ROWS};
use crate::mask::Mask;

/// A row that has seen few keys has a low maximum, which the next steps would each pass. So at the end
/// of the window, and in the step after, maxima rise with no slack.
pub(super) fn is_eager<V: Variant>(mask: Mask<V>, step: I32, width: usize) -> Bool {
    mask.hides(step + 1, width)[1]
}

/// How far a warpgroup has got with a tile.
#[derive(Clone, Copy, State)]
pub(super) struct Progress {
    pub softmax: Fp8Softmax,
    pub output: Output,
    /// Those of the next step.
    pub products: Tile<f32>,
}

#[tlx::device]
impl Progress {
    /// The weights of any `step`. One that is all hidden takes no exponentials.
    pub fn follow<V: Variant>(
        &mut self,
        at @ (rows, step): (Rows<V>, I32),
        scales: (F32, BlockScales),
    ) -> Tile<e4m3> {
        let (mut probs, width) = (zeros(self.products.shape()), self.products.shape()[1]);
        let visible = rows.mask.blocks(width);
        if (step >= visible.start) & (step < visible.end) {
            let scores = self.softmax.scores(at, self.products, scales);
            let (highest, is_eager) =
                (self.softmax.highest(scores), is_eager(rows.mask, step, width));
            let factor = self.softmax.follow(highest, scales.1.watch, is_eager);
            if !self.output.is_zero & factor.ne(1.0).any_in_warp() {
                self.output.rescale(factor);
            }
            (probs, self.output.is_zero) =
                (self.softmax.probs(at, (scores, scales.1), 0), val(false));
        }
        regroup_keys(probs)
    }

    /// Those of a step that meets no centres, and of which the window hides nothing.
    pub fn guess<V: Variant>(&mut self, at: (Mask<V>, I32), watch: Watch) -> Tile<e4m3> {
        let scores = self.softmax.plain_scores(at, self.products);
        regroup_keys(self.softmax.guess_and_confirm(
            scores,
            watch,
            &mut self.output,
            Output::rescale,
        ))
    }

    /// Takes the next step's products, and adds `probs * values` to the output. A block of keys that is
    /// `spent` by that goes at once, as a short ring has no time to spare.
    pub fn multiply<T: Factor>(
        &mut self,
        (queries, keys): (Queries<T>, Smem<T>),
        (probs, values): (Tile<e4m3>, Smem<T>),
        spent: Option<FullSlot<Buffers<T>>>,
    ) where
        Tile<e4m3>: LeftOperand<T, InFlight>,
    {
        let (products, sums) = (queries.rows.dot(keys), async_dot(probs, values, self.output.sums));
        (self.products, self.output.sums) = match spent {
            Some(keys) => {
                let products = async_dot_wait(1, products);
                keys.release();
                (products, async_dot_wait(0, sums))
            }
            None => async_dot_wait(0, (products, sums)),
        };
    }
}

/// A warpgroup's output, in two parts. Hopper adds FP8 products with about 14 bits, and drops the rest
/// of each, so a sum of thousands would lose most of its later terms. Its leading bits therefore wait
/// in the buffer through which it will leave.
#[derive(Clone, Copy, State)]
pub(super) struct Output {
    sums: Tile<f32>,
    pub aside: Smem<bf16>,
    has_aside: Bool,
    /// Whether no block has had weights yet.
    pub is_zero: Bool,
    /// What the part aside has yet to be multiplied by.
    factor: Tile<f32>,
}

#[tlx::device]
impl Output {
    pub fn new(aside: Smem<bf16>) -> Self {
        let (sums, factor) = (zeros(aside.shape()), full([WARPGROUP_ROWS, 1], 1.0));
        Self { sums, aside, has_aside: val(false), is_zero: val(true), factor }
    }

    fn rescale(&mut self, factor: Tile<f32>) {
        self.sums *= factor;
        self.factor *= factor;
    }

    /// The sum of both parts. The buffer may then be written.
    pub fn take(self) -> Tile<f32> {
        let mut slices = Vec::<Tile<f32>>::new();
        let width = if self.sums.shape()[1] > 128 { 32 } else { 64 };
        // A branch for each slice keeps ptxas from loading more than the registers hold.
        for column in (0..self.sums.shape()[1]).step_by(width) {
            let mut slice = self.sums.slice([0, column], [WARPGROUP_ROWS, width]);
            if self.has_aside {
                let aside = local_load(subslice(self.aside, column, width));
                slice = aside.to::<f32>().mul_add(self.factor, slice);
            }
            slices.push(slice);
        }
        if !self.has_aside {
            async_descriptor_store_wait(0);
        }
        concat(&slices, 1)
    }

    /// What `bf16` cannot hold stays in the sums, so nothing is lost.
    pub fn set_aside(&mut self) {
        let whole = self.take();
        let leading = whole.bitcast::<u32>() & 0xffff_0000u32;
        local_store(self.aside, (leading >> 16).to::<u16>().bitcast());
        *self = Self {
            sums: whole - leading.bitcast::<f32>(),
            has_aside: val(true),
            is_zero: self.is_zero,
            ..Self::new(self.aside)
        };
    }
}
