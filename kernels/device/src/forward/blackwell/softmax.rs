//! The role that turns a half's S into P.
//!
//! A row's maximum seldom rises once it has seen a block. So where no mask applies, the first weights are
//! computed under the old maximum, while the other scores arrive and the new one is found. A warp in which
//! one has risen computes them again, and rescales its rows of O.

use tlx::*;

use super::{BlackwellConfig, HALF_ROWS, Pipeline, first_row};
use crate::forward::RESCALE_SLACK;
use crate::forward::normaliser::Normaliser;
use crate::mask::Mask;
use crate::polynomial::exp2_partly_by_polynomial;
use crate::tiles::Tiles;
use crate::{Variant, Visit};

/// Columns that are stored at once, so that a signal waits for only a short store.
const RUN: usize = 16;

/// A half's softmax, with its cursors.
#[derive(State)]
struct Rows<T: Half> {
    half: I32,
    softmax: Normaliser,
    scores: Consumer<Buffers<f32, Tensor>>,
    probs: Producer<Buffers<T, Tensor>>,
    late_probs: Option<Producer<Buffers<T, Tensor>>>,
    added: Producer,
}

/// A half's scores in one step, from a `key` on.
#[derive(Clone, Copy, State)]
struct Block<V> {
    mask: Mask<V>,
    key: I32,
    scores: Tile<f32>,
}

/// What O must be multiplied by, and any weights that are known by then.
type Outcome<T> = (Tile<f32>, Option<Tile<T>>);

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    pub(super) fn softmax(self, half: I32) {
        let (halves, keys, rules) = (self.config.halves, self.config.keys, self.tiles.rules);
        let mut normalisers = self.normalisers.lane(half, halves).producer();
        let mut rows = Rows {
            half,
            softmax: Normaliser::new(rules, HALF_ROWS),
            scores: self.scores.lane(half, halves).consumer(),
            probs: self.probs.lane(half, halves).producer(),
            late_probs: self.late_probs.map(|ring| ring.lane(half, halves).producer()),
            added: self.added.lane(half, halves).producer(),
        };
        let tiles = self.own_tiles();
        for work in tiles.each() {
            let (mask, mut entry) = (tiles.mask(work, first_row(half), HALF_ROWS), work.last);
            rows.softmax = Normaliser::new(rules, HALF_ROWS);
            while entry >= work.lowest {
                let visit @ Visit { block, .. } = rules.visit(work, entry);
                let products = *rows.scores.peek();
                if !rules.features.lists || visit.is_for(half) {
                    let scores = mask.visiting(visit).apply(local_load(products), block);
                    // Before the first step, O still holds the last tile's sums.
                    let factor = select(entry < work.last, self.raise(&mut rows, scores), 1.0);
                    let block = Block { mask, key: block * keys, scores };
                    self.publish(&mut rows, Some(block), (factor, None));
                } else {
                    self.publish(&mut rows, None, (full([HALF_ROWS, 1], 1.0), None));
                }
                entry -= 1;
                if self.registers.peels {
                    let lowest = mask.lowest_whole(keys).max(work.lowest);
                    let lowest = select(mask.hides(entry, keys)[1], i32::MAX, lowest);
                    while entry >= lowest {
                        self.weigh_whole(&mut rows, mask, entry);
                        entry -= 1;
                    }
                }
            }
            let (normaliser, lse) = rows.softmax.finish(mask);
            normalisers.acquire().write(normaliser);
            self.tensors.store_lse(work, first_row(half), lse);
        }
    }

    fn own_tiles(self) -> Tiles<V> {
        let mut tiles = self.tiles;
        if self.registers.owns_alignment {
            tiles.rules.problem.top_left = opaque(tiles.problem.top_left.to::<i32>()) != 0;
        }
        tiles
    }

    /// A step that hides no score, and is not the tile's first.
    fn weigh_whole(self, rows: &mut Rows<T>, mask: Mask<V>, block: I32) {
        let (products, keys) = (*rows.scores.peek(), self.config.keys);
        let key = block * keys;
        if !self.registers.speculates {
            let scores = mask.transform(mask.in_units(local_load(products)), block);
            let factor = self.raise(rows, scores);
            return self.publish(rows, Some(Block { mask, key, scores }), (factor, None));
        }
        let (mut hopeful, scores) = (rows.softmax, local_load(subslice(products, 0, RUN)));
        let first = self.probs(&mut hopeful, Block { mask, key, scores }, [0, RUN]);
        let (tail, max) = local_load_max(subslice(products, RUN, keys - RUN));
        let block = Block { mask, key, scores: concat(&[scores, tail], 1) };
        let second = self.probs(&mut hopeful, block, [RUN, 2 * RUN]);
        // LLVM would otherwise move them into the branch that keeps them.
        let mut probs = opaque(concat(&[first, second], 1));
        hopeful.settle_sums();
        let factor = self.raise(rows, max.max(scores.reduce_max(1)));
        if (factor < 1.0).any_in_warp() {
            let again = Block { scores: local_load(subslice(products, 0, 2 * RUN)), ..block };
            probs = self.probs(&mut rows.softmax, again, [0, 2 * RUN]);
        } else {
            rows.softmax = hopeful;
        }
        self.publish(rows, Some(block), (factor, Some(probs)));
    }

    fn raise(self, rows: &mut Rows<T>, scores: Tile<f32>) -> Tile<f32> {
        rows.softmax.raise(scores, if self.config.lazy_rescale { RESCALE_SLACK } else { 0.0 })
    }

    /// The weights of a `block`, from one column up to another.
    fn probs(self, softmax: &mut Normaliser, block: Block<V>, [start, end]: [usize; 2]) -> Tile<T> {
        let scores = block.scores.slice([0, start], [HALF_ROWS, end - start]);
        let exp2 = |x| exp2_partly_by_polynomial(x, self.config.polynomial);
        softmax.probs((block.mask, block.key + start), scores, exp2).to()
    }

    /// Ends a step with its weights, of which the first may be `known`. An idle half has no `block`.
    fn publish(self, rows: &mut Rows<T>, block: Option<Block<V>>, (factor, known): Outcome<T>) {
        let BlackwellConfig { keys, early_keys, .. } = self.config;
        let (products, slot) = (rows.scores.claim(), rows.probs.claim());
        self.config.keeps_apart().then(|| products.release());
        self.config.looks_ahead().then(|| rows.added.acquire());
        if (factor < 1.0).any_in_warp() {
            let sums = self.open_sums[rows.half];
            for run in (0..self.config.value_dim).step_by(RUN).map(|at| subslice(sums, at, RUN)) {
                local_store(run, local_load(run) * factor);
            }
        }
        let start = known.map_or(0, |probs| probs.shape()[1]);
        known.map(|probs| local_store(subslice(*slot, 0, start), probs));
        let late = rows.late_probs.as_mut().map(|late| (late.claim(), early_keys..keys));
        for (part, keys) in [(slot, start..early_keys)].into_iter().chain(late) {
            for (first, block) in keys.step_by(RUN).zip(block.into_iter().cycle()) {
                let probs = self.probs(&mut rows.softmax, block, [first, first + RUN]);
                local_store(subslice(*slot, first, RUN), probs);
            }
            part.publish();
        }
    }
}
