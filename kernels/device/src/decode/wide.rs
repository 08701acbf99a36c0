//! The pipeline for a latent cache with many heads, on sm_90a.
//!
//! | Role           | Warps  | Does                                                         |
//! |----------------|--------|--------------------------------------------------------------|
//! | `schedule`     | 1      | finds the CTA's share of all blocks                          |
//! | `load_queries` | 1      | copies each piece's queries                                  |
//! | `load_blocks`  | 2      | each looks up half of every block, and copies it, best by TMA |
//! | `weigh`        | 4      | the scores of all 64 rows, and their softmax                 |
//! | `sum`          | 2 of 4 | each adds up half of the columns of the output, and joins it |
//!
//! The output alone fills the registers of two warpgroups, so a third computes the weights for both. A
//! piece ends with a slot of the blocks that nothing is loaded into, through which its output leaves.
//!
//! Shared memory holds only two blocks. So each comes in two halves of its columns: the scores start on the
//! first while the second lands, and the next load starts once the first has been added up.

use tlx::*;

use super::Config;
use super::feed::{Arguments, Feed};
use super::join::{Join, Shape};
use super::piece::Piece;
use super::scores::rows_of;
use crate::cache::Block;
use crate::forward::RESCALE_SLACK;
use crate::{Plain, Problem, Softmax};

/// The columns of the output in one product. With more, a CTA could not have 16 warps.
const COLUMNS: usize = 128;
/// The columns of the values in each half of a block. The second also has the rest of the keys.
const HALF: usize = 2 * COLUMNS;
const BATCH: Shape = Shape { vectors: 8, parts: 2 };
/// Those of `weigh`, and of each warp that does not multiply.
const REGISTERS: [usize; 2] = [104, 72];

/// A block's weights, and the factor by which the output shrinks before they count. After a piece's last
/// block: the factor that normalises the output, and the LSE.
type Weights<T> = (Buffers<T>, Buffers<f32>, Buffers<f32>);

/// The launch arguments that let TMA copy a loader's keys, which L2 serves faster than `cp.async`.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct Boxes<T: Half> {
    /// The pools of K and of V.
    pools: [Desc<T>; 2],
    /// Whether each run of `box_rows` keys lies in one page.
    has_whole_boxes: Bool,
}

/// Attention forward on a latent cache.
#[tlx::kernel]
pub(crate) fn decode_wide<T: Half>(
    config: &Config,
    arguments: Arguments<T, T>,
    boxes: Boxes<T>,
    problem: Problem,
) {
    let Config { rows, keys, loaders, workers, stages, .. } = *config;
    export_constant("box_rows", keys / loaders);
    let feed = Feed::new(config, (arguments, problem, Plain), [1 + workers, 1]);
    let column = || local_alloc([rows, 1], 1);
    let half =
        |width| Ring::with_producers(local_alloc([keys, width], stages[1]), loaders, workers);
    let pipeline = Pipeline {
        feed,
        boxes,
        halves: [HALF, HALF + config.head_dim].map(half),
        weights: Ring::new((local_alloc([rows, keys], 1), column(), column()), workers),
        staged: alloc_named_barriers(1, 128 * workers),
        join: Join::new(config, feed.rules, arguments.results),
    };
    async_tasks(|| {
        let task = |name| async_task(name).recompute_indices(true);
        let helper = |name| task(name).warps(1).registers(REGISTERS[1]);
        task("sum").replicate_shared(workers, |id| pipeline.sum(id));
        async_task("weigh").registers(REGISTERS[0]).run(|| pipeline.weigh());
        helper("load_blocks").replicate_shared(loaders, |id| pipeline.load_blocks(id));
        helper("load_queries").run(|| feed.load_queries());
        helper("schedule").run(|| feed.schedule());
    });
}

#[derive(Clone, Copy)]
struct Pipeline<T: Half> {
    feed: Feed<T, T, Plain>,
    boxes: Boxes<T>,
    /// Only `sum` releases them, as a block's weights show that `weigh` is done with it.
    halves: [Ring<Buffers<T>>; 2],
    weights: Ring<Weights<T>>,
    staged: NamedBarriers,
    join: Join<T>,
}

#[tlx::device]
impl<T: Half> Pipeline<T> {
    fn load_blocks(self, id: I32) {
        let (Config { keys, loaders, .. }, cache) = (self.feed.config, self.feed.arguments.cache);
        let (mut halves, count) = (self.halves.map(Ring::producer), keys / loaders);
        for piece in self.feed.pieces.each() {
            for entry in piece.entries() {
                let block =
                    cache.look_up(piece.stream(), (entry * keys + id * count, count), piece.seen);
                if self.boxes.has_whole_boxes & !block.is_lost {
                    let at = block.in_page();
                    for half in 0..2 {
                        self.load_boxes(at, half, (halves[half].acquire(), id));
                    }
                } else {
                    for half in 0..2 {
                        self.gather(&block, half, (halves[half].acquire(), id));
                    }
                }
            }
            halves.iter_mut().for_each(|half| half.acquire().publish());
        }
    }

    /// Fills a loader's rows of a `half` by TMA.
    fn load_boxes(self, at: Ragged, half: usize, (slot, id): (EmptySlot<Buffers<T>>, I32)) {
        let (rows, [k, v]) = (slot.part(0, self.feed.config.loaders, id), self.boxes.pools);
        let barrier = slot.expect_bytes(rows.bytes());
        async_descriptor_load(v, subslice(rows, 0, HALF), at.at(0, half * HALF), barrier);
        if half == 1 {
            async_descriptor_load(k, subslice(rows, HALF, self.feed.config.head_dim), at, barrier);
        }
    }

    /// The same from pages of any size.
    fn gather(self, block: &Block, half: usize, (slot, id): (EmptySlot<Buffers<T>>, I32)) {
        let (Config { head_dim, loaders, .. }, cache) =
            (self.feed.config, self.feed.arguments.cache);
        let rows = slot.part(0, loaders, id);
        cache.copy(cache.v.skip_columns(half * HALF), block, subslice(rows, 0, HALF));
        if half == 1 {
            cache.copy(cache.k, block, subslice(rows, HALF, head_dim));
        }
        slot.publish_loads();
    }

    fn weigh(self) {
        let Feed { config: Config { rows, keys, .. }, rules, .. } = self.feed;
        let (mut queries, mut halves) =
            (self.feed.queries.consumer(), self.halves.map(Ring::consumer));
        let mut weights = self.weights.producer();
        for piece in self.feed.pieces.each() {
            let (tile, mask) = (queries.wait(), rows_of(rules, piece.work, val(0), rows));
            let mut softmax = Softmax::new(rows, rules.unit());
            for entry in piece.entries() {
                let mut products = InFlight::from(zeros([rows, keys]));
                for at in 0..2 {
                    let half = *halves[at].wait();
                    let queries = subslice(*tile, at * HALF, half.shape()[1]);
                    products = async_dot(queries, local_trans(half), products);
                }
                let scores = mask.apply(async_dot_wait(0, products), entry);
                let factor = softmax.raise(scores, RESCALE_SLACK);
                let (probs, slot) = (softmax.weights(scores).to(), weights.acquire());
                local_store(slot.0, probs);
                local_store(slot.1, factor);
                slot.publish();
            }
            tile.release();
            // Were they only claimed, the next wait on these slots could pass a phase early.
            halves.iter_mut().for_each(|half| _ = half.wait());
            let ((normaliser, lse), slot) = (softmax.finish(), weights.acquire());
            local_store(slot.1, normaliser);
            local_store(slot.2, lse);
            slot.publish();
        }
    }

    fn sum(self, id: I32) {
        let Config { rows, workers, .. } = self.feed.config;
        let (mut halves, mut weights) = (self.halves.map(Ring::consumer), self.weights.consumer());
        let columns = |half: Smem<T>| subslice(half, 0, HALF).part(1, workers, id);
        let mut pieces = self.feed.pieces.reader();
        let mut piece = pieces.peek();
        while piece.work.is_tile() {
            let mut output = [zeros([rows, COLUMNS]); 2];
            for _ in piece.entries() {
                let (block, slot) = (halves.each_mut().map(Consumer::wait), weights.wait());
                let factor = local_load(slot.1);
                if (factor < 1.0).any_in_warp() {
                    output = output.map(|part| part * factor);
                }
                let products = [0, 1].map(|at| async_dot(slot.0, columns(*block[at]), output[at]));
                for at in 0..2 {
                    output[at] = async_dot_wait(1 - at, products[at]);
                    block[at].release();
                }
                slot.release();
            }
            let (block, slot) = (halves.each_mut().map(Consumer::wait), weights.wait());
            let normaliser = local_load(slot.1);
            for at in 0..2 {
                local_store(columns(*block[at]), (output[at] * normaliser).to());
            }
            named_barrier_wait(self.staged[0]);
            // To read the piece again is cheaper than to keep it in registers.
            let finished = pieces.next();
            self.store(finished, id, (block.map(|half| subslice(*half, 0, HALF)), slot.2));
            block.into_iter().for_each(FullSlot::release);
            slot.release();
            if finished.part.count > 1 {
                self.join.climb(BATCH, finished, id);
            }
            piece = pieces.peek();
        }
    }

    /// Writes this worker's rows of a piece's output.
    fn store(self, piece: Piece, id: I32, (outs, lses): ([Smem<T>; 2], Smem<f32>)) {
        let (join, batches) = (self.join, self.feed.config.rows / BATCH.vectors);
        for first in join.firsts(BATCH, piece, id) {
            let batch = join.batch(BATCH, piece, first);
            let out =
                outs.map(|it| local_load(it.part(0, batches, first >> BATCH.vectors.ilog2())));
            let own = join.joined(&[(concat(&out, 1).to(), local_gather(lses, batch.row, 0))]);
            join.store(piece, (batch, piece.part.index), own, piece.part.count == 1);
        }
    }
}
