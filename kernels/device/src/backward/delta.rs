//! Deltas from the scores, for the rows where the 16-bit output is too coarse.
//!
//! The gradient of a score is `(w' * dP - s' * delta) / divisor`. Where one key has all of a row's weight,
//! the two terms cancel, and leave what the output has lost. A softmax's output is then that key's value,
//! and has lost nothing, unless dropout has scaled it. A variant's own small divisor magnifies the loss.
//! So such rows get the sum of their weights times dP, in `f32`. They mostly see few keys.

use tlx::*;

use crate::forward::normaliser::Normaliser;
use crate::mask::Mask;
use crate::problem::Span;
use crate::rules::{Cut, Rules};
use crate::sparse::{BLOCK, Slots};
use crate::strided::{Strided, WORDS};
use crate::work::Work;
use crate::{Pass, Problem, Variant};

/// The queries and the keys that the warp multiplies at once.
const ROWS: usize = 16;
const KEYS: usize = 32;
/// The LSE of a divisor of 20. A key that has most of a larger one has a weight that rounds well.
const SMALL_LSE: f32 = 3.0;
/// A row whose divisor differs by more than this share, and than the noise of a score, has other keys too,
/// as in ring attention. Only `out` tells of those.
const SAME_DIVISOR: [f32; 2] = [1.0 / 256.0, 1e-5];

#[derive(Clone, Copy, Parameter, State)]
struct Operands {
    q: Strided,
    k: Strided,
    v: Strided,
    dout: Strided,
    lse: Ptr<f32>,
    /// It may be null.
    dlse: Ptr<f32>,
    delta: Ptr<f32>,
}

#[derive(Clone, Copy, State)]
struct Mender<T: Half, V> {
    tensors: Operands,
    rules: Rules<V>,
    work: Work,
    buffers: [Smem<T>; 2],
}

/// Replaces the deltas that `prepare` took from the output. The grid has a CTA for each head of each
/// slot. Lists that the library made are the backward pass's, so with those it goes by the mask alone.
#[tlx::kernel]
pub(crate) fn mend_deltas<T: Half, V: Variant>(
    is_sparse: &bool,
    tensors: Operands,
    problem: Problem,
    variant: V,
) {
    num_warps(1);
    export_constant("tile_rows", BLOCK);
    let cut = Cut { pass: Pass::Forward, rows: BLOCK, block: BLOCK, passes: 1 };
    let mut rules = Rules::new(problem, variant, cut);
    rules.features.lists &= !(*is_sparse || rules.features.is_surveyed);
    let work = Slots::new(problem, cut.pass, cut.rows).locate(program_id(0));
    let buffers = [ROWS, KEYS].map(|rows| local_alloc::<T>([rows, WORDS], 1)[0]);
    if work.is_tile() {
        for first in (work.first..work.out.len.min(work.first + BLOCK)).step_by(ROWS) {
            Mender { tensors, rules, work, buffers }.mend(first);
        }
    }
}

#[tlx::device]
impl<T: Half, V: Variant> Mender<T, V> {
    /// Mends those of the rows from `first` on that need it.
    fn mend(self, first: I32) {
        let (Operands { lse, dlse, delta, .. }, work) = (self.tensors, self.work);
        let rows = first + arange(ROWS).expand_dims(1);
        let index = work.statistics + rows;
        let (mask, normalises) =
            (self.rules.mask(work, first, ROWS), self.rules.features.normalises);
        let is_read = (rows < work.out.len) & (mask.width_of_window().eq(1) | normalises);
        let lse = (lse + index).load_masked(is_read, f32::NEG_INFINITY);
        let is_coarse = (lse > f32::NEG_INFINITY) & ((lse < SMALL_LSE) | !normalises);
        if is_coarse.any_in_warp() {
            let ((own_delta, own_lse), [share, noise]) = (self.attend(mask), SAME_DIVISOR);
            let bound = if normalises { (-lse).exp() } else { lse.abs() }.mul_add(noise, share);
            let is_mended = is_coarse & (((own_lse - lse).exp() - 1.0).abs() < bound);
            let dlse = (dlse + index).load_masked(is_mended & !dlse.is_null(), 0.0);
            (delta + index).store_masked(own_delta - dlse, is_mended);
        }
    }

    /// A forward pass with dP in the place of the values. It gives each row's output and LSE.
    fn attend(self, mask: Mask<V>) -> (Tile<f32>, Tile<f32>) {
        let (Self { rules, work, .. }, Operands { q, k, v, dout, .. }) = (self, self.tensors);
        let (mut softmax, mut sums) = (Normaliser::new(rules, ROWS), zeros([ROWS, 1]));
        let entries = rules.entries(rules.whole(work));
        for entry in entries.start..entries.end {
            let block = rules.visit(work, entry).block;
            for part in block * (BLOCK / KEYS)..(block + 1) * (BLOCK / KEYS) {
                let keep = |all: Tile<f32>, visible| select(visible, all, 0.0);
                if (mask.hide(full([ROWS, KEYS], 1.0), part, KEYS, keep) > 0.0).any_in_warp() {
                    let at = [mask.first, part * KEYS];
                    let scores = mask.apply(self.products([q, k], work.q(), at), part);
                    sums *= softmax.raise(scores, 0.0);
                    let weights = softmax.probs((mask, part * KEYS), scores, Tile::exp2);
                    sums += (weights * self.products([dout, v], work.out, at)).reduce_sum(1);
                }
            }
        }
        let (factor, lse) = softmax.finish(mask);
        (sums * factor, lse)
    }

    /// Some rows of the first of `tensors`, which lie in `span`, times some keys' rows of the second.
    fn products(self, tensors: [Strided; 2], span: Span, firsts: [I32; 2]) -> Tile<f32> {
        let mut sums = zeros([ROWS, KEYS]);
        for word in (0..tensors[0].words).step_by(WORDS) {
            for (side, span) in [span, self.work.k].into_iter().enumerate() {
                let place = (span.batch, span.head, span.end - span.len + firsts[side], word);
                let to = self.buffers[side];
                let (at, is_inside) = tensors[side].tile(place, to.shape()[0], span.end);
                local_store(to, at.masked(is_inside).contiguous(8).load().bitcast());
            }
            sums = dot(local_load(self.buffers[0]), local_trans(self.buffers[1]), sums);
        }
        sums
    }
}
