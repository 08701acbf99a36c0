//! FP8 attention forward on sm_90a.
//!
//! | Role        | Warps            | Work                                                       |
//! |-------------|------------------|------------------------------------------------------------|
//! | `schedule`  | 1                | claims tiles                                               |
//! | `load`      | 1                | TMA loads of Q, K and V, and each block's scales           |
//! | `transpose` | 2 or 4           | transposes each block of V                                 |
//! | `attend`    | 4 each warpgroup | 64 queries each: both products, the softmax and the output |
//!
//! The warpgroups' steps are those of [`forward::hopper`](crate::forward::hopper()). Each is so
//! short that its waits and its scalar work count, so the other roles take over what they can.

use tlx::*;

use super::SCALED_ROWS;
use super::scales::{BlockScales, Fp8Softmax, KeyScales, Scales, admit};
use super::transpose::{Transposition, regroup_keys, restore_columns};
use super::watch::Watch;
use crate::forward::Tensors;
use crate::forward::warpgroup::{Product, Queries, WARPGROUP_ROWS, Warpgroup};
use crate::rules::Features;
use crate::tiles::{Tiles, Tiling};
use crate::work::Work;
use crate::{Pass, Problem, Schedule, Variant};

/// Columns of the output that are loaded at once.
const SLICE: usize = 64;

/// The build-time choices of [`hopper_fp8`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HopperConfig {
    /// The length of a query, a key and a value: 64, 128 or 256.
    pub head_dim: usize,
    /// Warpgroups of 64 queries in a tile: 2 or 3.
    pub warpgroups: usize,
    /// Keys in a block: 64 or 128.
    pub keys: usize,
    /// Blocks of keys, of values and of transposed values in shared memory.
    pub stages: [usize; 3],
    /// Keeps the queries in registers, which spares shared-memory reads.
    pub queries_in_registers: bool,
    /// The keys of a block whose exponentials run under the output product before. Each takes half a
    /// register.
    pub early_keys: usize,
    /// The warps that transpose: 2, or 4 with two warpgroups and a head dim of 128.
    pub transposers: usize,
    /// The registers of each role but `attend`. With more, the transposers load further ahead.
    pub spare_registers: usize,
    /// The keys after which the output's leading bits leave the tensor cores' short sums.
    pub summed_keys: usize,
}

impl HopperConfig {
    /// The default choices.
    pub fn new(head_dim: usize) -> Self {
        let (warpgroups, keys, stages, spare_registers) = match head_dim {
            ..=64 => (3, 128, [4, 3, 4], 32),
            65..=128 => (3, 64, [6, 4, 6], 32),
            _ => (2, 64, [3, 2, 3], 40),
        };
        Self {
            head_dim,
            warpgroups,
            keys,
            stages,
            queries_in_registers: true,
            early_keys: if head_dim > 128 { 16 } else { 0 },
            transposers: 2,
            spare_registers,
            summed_keys: 1024,
        }
    }

    /// The choices for a variant. Walking a list takes more registers than three warpgroups leave, and
    /// the 128 queries of two are also a block of sparse attention.
    pub(crate) fn for_variant(head_dim: usize, features: Features) -> Self {
        let usual = Self::new(head_dim);
        match features.lists && head_dim <= 128 {
            true => {
                Self { warpgroups: 2, keys: 128, stages: [4, 2, 4], spare_registers: 56, ..usual }
            }
            false => usual,
        }
    }
}

/// FP8 attention forward for Hopper.
#[tlx::kernel]
pub fn hopper_fp8<T: Fp8 + Factor, V: Variant>(
    config: &HopperConfig,
    tensors: Tensors<T, bf16>,
    scales: Scales,
    problem: Problem,
    variant: V,
    schedule: Schedule,
) where
    Tile<e4m3>: LeftOperand<T, InFlight>,
{
    let HopperConfig { head_dim, warpgroups, keys: block, stages, transposers, .. } = *config;
    assert!(SCALED_ROWS.is_multiple_of(block), "a block of keys has one scale");
    assert!(config.summed_keys >= block, "the sums are set aside between blocks");
    let (rows, readers) = (warpgroups * WARPGROUP_ROWS, warpgroups + 2);
    let tiling =
        Tiling { pass: Pass::Forward, rows, block, head_dim, readers, launch_control: false };
    let tiles = Tiles::new(problem, variant, schedule, tiling).with_sequences();
    admit(tiles.rules.features);
    // The loads of the next tile start while this one's queries are still in use.
    let tiles_of_queries = if config.queries_in_registers { 1 } else { 2 };
    let values = local_alloc([block, head_dim], stages[1]);
    let transposed = local_alloc([head_dim, block], stages[2]);
    let pipeline = Pipeline {
        config: *config,
        tensors,
        scales,
        tiles,
        queries: Ring::new(
            local_alloc([WARPGROUP_ROWS, head_dim], tiles_of_queries * warpgroups),
            1,
        ),
        keys: Ring::new(local_alloc([block, head_dim], stages[0]), warpgroups + 1),
        block_scales: local_alloc([BlockScales::FIELDS], stages[0]),
        values: Ring::new(values, 1),
        transposed: Ring::new(transposed, warpgroups),
        transposition: Transposition::new(values, transposed, transposers),
        outputs: local_alloc([WARPGROUP_ROWS, head_dim], warpgroups),
    };
    async_tasks(|| {
        let helper = |name| async_task(name).registers(config.spare_registers);
        helper("schedule").warps(1).run(|| tiles.schedule());
        helper("load").warps(1).run(|| pipeline.load());
        helper("transpose").warps(transposers).run(|| pipeline.transpose());
        let attend = async_task("attend").warps(4).recompute_indices(head_dim > 128);
        attend.replicate_shared(warpgroups, |id| pipeline.attend(id));
    });
}

#[derive(Clone, Copy)]
struct Pipeline<T: Factor, V> {
    config: HopperConfig,
    tensors: Tensors<T, bf16>,
    scales: Scales,
    tiles: Tiles<V>,
    queries: Ring<Buffers<T>>,
    keys: Ring<Buffers<T>>,
    /// The scales of each slot of `keys`.
    block_scales: Buffers<f32>,
    values: Ring<Buffers<T>>,
    transposed: Ring<Buffers<T>>,
    transposition: Transposition<T>,
    outputs: Buffers<bf16>,
}

#[tlx::device]
impl<T: Factor, V: Variant> Pipeline<T, V>
where
    Tile<e4m3>: LeftOperand<T, InFlight>,
{
    /// The end of the tiles gets queries and keys too, as the last step multiplies them.
    fn load(self) {
        let (Tensors { q, k, v, .. }, config) = (self.tensors, self.config);
        let [mut keys, mut values] = [self.keys, self.values].map(Ring::producer);
        let lane = |id| self.queries.lane(id, config.warpgroups).producer();
        let mut queries = Vec::from_iter((0..config.warpgroups).map(lane));
        let (mut tiles, mut is_tile) = (self.tiles.reader(), val(true));
        while is_tile {
            let work = tiles.next();
            is_tile = work.is_tile();
            for warpgroup in 0..config.warpgroups {
                queries[warpgroup]
                    .load(q, work.q().at(work.first.max(0) + warpgroup * WARPGROUP_ROWS, 0));
            }
            let (all, mut unit) = (KeyScales::new(self.tiles.problem, self.scales, work), val(0.0));
            for entry in (work.lowest..=work.last).rev() {
                let block = self.tiles.rules.visit(work, entry).block;
                let watch = Watch::new(self.tiles.rules, work, entry);
                let scales = BlockScales::new(all.at(block * config.keys), unit, watch);
                let slot = keys.acquire();
                scales.write(self.block_scales[slot.index()]);
                slot.load(k, work.k.at(block * config.keys, 0));
                unit = scales.unit;
                if is_tile {
                    values.load(v, work.k.at(block * config.keys, 0));
                }
            }
        }
    }

    /// A block of values also speaks for the next block of keys, which the same step takes.
    fn transpose(self) {
        let (mut values, mut transposed) = (self.values.consumer(), self.transposed.producer());
        let ahead = self.config.spare_registers / 8 - 3;
        let mut keys = self.keys.consumer();
        keys.wait().release();
        for work in self.tiles.each() {
            for _ in work.lowest..=work.last {
                let (from, to) = (values.wait(), transposed.acquire());
                self.transposition.run(from.index(), to.index(), ahead);
                keys.wait().release();
                to.publish();
                from.release();
            }
        }
    }

    fn attend(self, id: I32) {
        let (config, offset) = (self.config, id * WARPGROUP_ROWS);
        let rings = [self.queries, self.keys, self.transposed];
        let mut warpgroup =
            Warpgroup::new(rings, None, (id, config.warpgroups), config.queries_in_registers);
        let mut tiles = self.tiles.reader();
        let (mut work, mut queries) = (tiles.next(), warpgroup.take_queries());
        let scales = BlockScales::read(self.block_scales[warpgroup.keys.peek().index()]);
        let (mut softmax, mut probs) =
            self.start_tile(work, offset, scales, warpgroup.first_scores(queries));
        while work.is_tile() {
            let mask = self.tiles.mask(work, offset, WARPGROUP_ROWS);
            let mut output = Output::new(self.outputs[id]);
            let span = config.summed_keys / config.keys;
            let (mut end, mut span_end) = (work.last, work.last + 1);
            while end > work.lowest {
                let start = (span_end - span).max(work.lowest);
                for entry in (start..end).rev() {
                    let block = mask.rules.visit(work, entry).block;
                    let (scores, product, scales) =
                        self.step(&mut warpgroup, queries, probs, output.sums);
                    let scores = softmax.scores((mask, block), scores, Some(scales.of_keys));
                    softmax.enter(scales);
                    let (early, late) = (config.early_keys, config.keys - config.early_keys);
                    let guess = |first, keys| {
                        softmax.guess(scores.slice([0, first], [WARPGROUP_ROWS, keys]))
                    };
                    let first = (early > 0).then(|| guess(0, early));
                    output.sums = product.wait();
                    let guess =
                        concat(&Vec::from_iter(first.into_iter().chain([guess(early, late)])), 1);
                    let (watch, rescale) = (scales.watch, Output::rescale);
                    probs =
                        regroup_keys(softmax.confirm(scores, guess, watch, &mut output, rescale));
                }
                if start > work.lowest {
                    output.set_aside();
                }
                (end, span_end) = (start, start);
            }
            if let Some(slot) = queries.slot {
                slot.release();
            }
            queries = warpgroup.take_queries();
            let (scores, product, scales) = self.step(&mut warpgroup, queries, probs, output.sums);
            let (normaliser, lse) = softmax.finish(mask);
            self.tensors.store_lse(work, offset, lse);
            output.sums = product.wait();
            let result = restore_columns(output.take() * normaliser, config.transposers);
            local_store(output.aside, result.to());
            async_descriptor_store(
                self.tensors.out,
                output.aside,
                work.out.at(work.first + offset, 0),
            );
            work = tiles.next();
            (softmax, probs) = self.start_tile(work, offset, scales, scores);
        }
    }

    /// As [`Warpgroup::step`], with the scales of the scores. Ping-pong barriers gain nothing here.
    fn step(
        self,
        warpgroup: &mut Warpgroup<T>,
        queries: Queries<T>,
        probs: Tile<e4m3>,
        output: Tile<f32>,
    ) -> (Tile<f32>, Product<T>, BlockScales) {
        let (values, keys) = (warpgroup.values.wait(), warpgroup.keys.claim());
        let scales = BlockScales::read(self.block_scales[keys.index()]);
        let scores = queries.rows.dot(*keys);
        let output = async_dot(probs, local_trans(*values), output);
        let scores = async_dot_wait(1, scores);
        keys.release();
        (scores, Product { output, values }, scales)
    }

    /// The softmax of a warpgroup's part of a tile, and the weights of its first step.
    fn start_tile(
        self,
        work: Work,
        offset: I32,
        scales: BlockScales,
        scores: Tile<f32>,
    ) -> (Fp8Softmax, Tile<e4m3>) {
        let rules = self.tiles.rules;
        let mut softmax = Fp8Softmax::new(rules, Some(self.scales), work, (offset, WARPGROUP_ROWS));
        softmax.enter(scales);
        let mask = self.tiles.mask(work, offset, WARPGROUP_ROWS);
        let block = rules.visit(work, work.last).block;
        let scores = softmax.scores((mask, block), scores, Some(scales.of_keys));
        let _ = softmax.raise(scores);
        let probs = regroup_keys(softmax.probs(scores, 0));
        (softmax, probs)
    }
}

/// A warpgroup's output, in two parts. Hopper adds FP8 products with about 14 bits, and drops the rest
/// of each, so a sum of thousands would lose most of its later terms. Its leading bits therefore wait
/// in the buffer through which it will leave.
#[derive(Clone, Copy, State)]
struct Output {
    sums: Tile<f32>,
    aside: Smem<bf16>,
    has_aside: Bool,
    /// What the part aside has yet to be multiplied by.
    factor: Tile<f32>,
}

#[tlx::device]
impl Output {
    fn new(aside: Smem<bf16>) -> Self {
        let (sums, factor) = (zeros(aside.shape()), full([WARPGROUP_ROWS, 1], 1.0));
        Self { sums, aside, has_aside: val(false), factor }
    }

    fn rescale(&mut self, factor: Tile<f32>) {
        self.sums *= factor;
        self.factor *= factor;
    }

    /// The sum of both parts. The buffer may then be written.
    fn take(self) -> Tile<f32> {
        let mut slices = Vec::<Tile<f32>>::new();
        // A branch for each slice keeps ptxas from loading more than the registers hold.
        for column in (0..self.sums.shape()[1]).step_by(SLICE) {
            let mut slice = self.sums.slice([0, column], [WARPGROUP_ROWS, SLICE]);
            if self.has_aside {
                let aside = local_load(subslice(self.aside, column, SLICE));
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
    fn set_aside(&mut self) {
        let whole = self.take();
        let leading = whole.bitcast::<u32>() & 0xffff_0000u32;
        local_store(self.aside, (leading >> 16).to::<u16>().bitcast());
        *self = Self {
            sums: whole - leading.bitcast::<f32>(),
            has_aside: val(true),
            ..Self::new(self.aside)
        };
    }
}
