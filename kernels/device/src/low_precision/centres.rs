//! How the forward pipelines put back the centres that keys and values have lost.
//!
//! A score lacks its query's product with its key's centre. Mostly all keys of a block have chosen
//! alike, and like the block before, so that shift is a number for each row which is already at hand.
//! An output lacks each centre of the values, times the share of the weights on those that chose it.

use std::f32::consts::LOG2_E;

use tlx::*;

use super::SCALED_ROWS;
use super::notes::{BlockNotes, CENTRES, Choices, Notes};
use super::scales::{AllNotes, per_product};
use crate::Variant;
use crate::mask::Mask;
use crate::work::Work;

/// A larger shift would overflow beside the maximum of a row that has seen nothing.
const LARGEST_SHIFT: f32 = 1e30;

/// The columns of the output that are restored at once.
const SLICE: usize = 64;

/// The rows of a tile that one task attends for. They lie in one block.
#[derive(Clone, Copy, State)]
pub(super) struct Rows<V> {
    pub notes: AllNotes,
    pub work: Work,
    pub mask: Mask<V>,
}

#[tlx::device]
impl<V: Variant> Rows<V> {
    /// Keeps the addresses that only rare steps need from being worked out beforehand, in registers that
    /// all steps lack.
    fn here(mut self) -> Self {
        let Self { work, mask, .. } = &mut self;
        for word in [
            &mut work.sequence,
            &mut work.out.head,
            &mut work.k.head,
            &mut work.k.end,
            &mut mask.first,
        ] {
            *word = opaque(*word);
        }
        self
    }

    /// Their shifts for the keys that have made this `choice`, in the softmax's unit.
    fn shifts(self, choice: I32) -> Tile<f32> {
        let Self { notes, work, mask } = self.here();
        let block =
            notes.q_shifts.first(mask.rules.problem.q, work.sequence, work.out).at(mask.first);
        let rows = (mask.first & (SCALED_ROWS - 1)) + arange(mask.rows).expand_dims(1);
        let products =
            block.shifts(full([1, 1], choice), rows).load_masked(mask.first < work.out.len, 0);
        let shifts = products.bitcast::<f32>() * (per_product(mask.rules) * notes.sign);
        shifts.clamp(-LARGEST_SHIFT, LARGEST_SHIFT)
    }

    /// Those of `notes` that concern a `block` of `width` keys, and where it starts in theirs.
    fn of_block(self, notes: Notes, block: I32, width: usize) -> (BlockNotes, I32) {
        let (rules, work) = (self.mask.rules, self.here().work);
        let key = block * width;
        (notes.first(rules.problem.k, work.sequence, work.k).at(key), key & (SCALED_ROWS - 1))
    }
}

/// What each row's scores lack, for keys that have all made the same choice.
#[derive(Clone, Copy, State)]
pub(super) struct Shifts {
    pub of_rows: Tile<f32>,
    choices: Choices,
}

#[tlx::device]
impl Shifts {
    pub fn none(rows: usize) -> Self {
        Self { of_rows: zeros([rows, 1]), choices: Choices::uncentred() }
    }

    pub fn suit(self, made: Choices) -> Bool {
        made.0 == self.choices.0
    }

    /// Goes on to a `block` whose keys have `made` these choices. If they differ, the `products` become
    /// true scores, and their `factor` 1.
    pub fn enter<V: Variant>(
        &mut self,
        (rows, block): (Rows<V>, I32),
        made: Choices,
        (mut products, mut factor): (Tile<f32>, F32),
    ) -> (Tile<f32>, F32) {
        if !self.suit(made) {
            let made = Choices(opaque(made.0));
            *self = Self::none(rows.mask.rows);
            if made.is_mixed() {
                (products, factor) = (products * factor, val(1.0));
                let (keys, first) = rows.of_block(rows.notes.k_notes, block, products.shape()[1]);
                for choice in val(1)..=CENTRES {
                    if made.has(choice) {
                        let shifts = rows.shifts(choice);
                        let add = |scores, has_chosen| select(has_chosen, scores + shifts, scores);
                        products = keys.by_choice((products, first), choice, add);
                    }
                }
            } else if made.has_centre() {
                let choice = (made.0.to::<f32>().bitcast::<i32>() >> 23) - 127;
                *self = Self { of_rows: rows.shifts(choice), choices: made };
            }
        }
        (products, factor)
    }
}

/// For each centre of the values, the log2 of each row's sum of exponentials over those that chose it.
#[derive(Clone, Copy, State)]
pub(super) struct Shares {
    sums: Buffers<f32>,
    /// The stage before that of the first centre.
    before: I32,
    /// The choices for which there are sums so far.
    met: Choices,
}

#[tlx::device]
impl Shares {
    pub fn buffers(rows: usize, tasks: usize) -> Buffers<f32> {
        local_alloc([rows], tasks * CENTRES)
    }

    pub fn new(sums: Buffers<f32>, task: I32) -> Self {
        Self { sums, before: task * CENTRES - 1, met: Choices::uncentred() }
    }

    /// Adds the `weights`, under this `max`, of a `block` whose values have `made` these choices.
    pub fn add<V: Variant>(
        &mut self,
        (rows, block): (Rows<V>, I32),
        made: Choices,
        weights: Tile<f32>,
        max: Tile<f32>,
    ) {
        let (values, first) = rows.of_block(rows.notes.v_notes, block, weights.shape()[1]);
        for choice in val(1)..=CENTRES {
            if made.has(choice) {
                let keep = |weights, has_chosen| select(has_chosen, weights, 0.0);
                let mut sum =
                    values.by_choice((weights, first), choice, keep).reduce_sum(1).log2() + max;
                if self.met.has(choice) {
                    let earlier = self.sum(choice);
                    let larger = sum.max(earlier).max(f32::MIN);
                    sum = ((sum - larger).exp2() + (earlier - larger).exp2()).log2() + larger;
                }
                local_store(self.sums[self.before + choice], sum.squeeze(1));
            }
        }
        self.met = Choices(self.met.0 | made.0);
    }

    /// Adds the centres to the `output` of rows with this `lse`.
    pub fn restore<V: Variant>(self, rows: Rows<V>, lse: Tile<f32>, output: Smem<bf16>) {
        if self.met.has_centre() {
            let (work, batch) = (rows.here().work, rows.mask.rules.problem.batch);
            let record = rows.notes.v_notes.record(work.sequence, batch, work.k.head);
            let parts = output.shape()[1] / SLICE;
            for part in val(0)..parts {
                let (view, column) = (output.part(1, parts, part), part * SLICE);
                let mut slice = local_load(view).to::<f32>();
                for choice in val(1)..=CENTRES {
                    if self.met.has(choice) {
                        let sum = self.sum(choice);
                        let share = select(sum > f32::MIN, (sum - lse * LOG2_E).exp2(), 0.0);
                        let centre = record.centre(choice, column + arange(SLICE).expand_dims(0));
                        slice = share.mul_add(centre, slice);
                    }
                }
                local_store(view, slice.to());
            }
        }
    }

    fn sum(self, choice: I32) -> Tile<f32> {
        local_load(self.sums[self.before + choice]).expand_dims(1)
    }
}
