//! Attention forward on sm_90a.
//!
//! | Role           | Warps            | Work                                           |
//! |----------------|------------------|------------------------------------------------|
//! | `schedule`     | 1                | claims tiles                                   |
//! | `load_queries` | 1                | TMA loads of Q, a tile ahead                   |
//! | `load_blocks`  | 1                | TMA loads of K and V, and of any dense bias    |
//! | `attend`       | 4 each warpgroup | 64 queries each: both products and the softmax |
//! | `store`        | 1                | TMA stores of the output                       |
//!
//! A step issues the scores of one block of keys and the output product of the block before, and
//! takes the softmax while the second runs. The warpgroups take turns to issue, so each one's softmax
//! also runs under the others' products. The steps run on from one tile into the next, so the tensor
//! cores do not drain between tiles; the step that ends a CTA's last tile starts an empty one.

use tlx::*;

use super::bias::{self, BiasBlocks, BiasLoader};
use super::division::Division;
use super::normaliser::Normaliser;
use super::source::{Paged, Source};
use super::warpgroup::{WARPGROUP_ROWS, Warpgroup};
use super::{RESCALE_SLACK, Tensors};
use crate::registers::Thrift;
use crate::rules::Features;
use crate::tiles::{Tiles, Tiling};
use crate::work::Work;
use crate::{Pass, Problem, Schedule, Variant, Visit};

/// A CTA claims its next tile when this many blocks are left to load. Any sooner, it might take one
/// that another CTA could have started first.
const BLOCKS_AHEAD: usize = 6;

/// The build-time choices of [`hopper`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HopperConfig {
    /// The length of a query and a key.
    pub head_dim: usize,
    pub value_dim: usize,
    /// Buffers are padded to a multiple of this many columns, as TMA is slow to move short runs.
    pub padding: usize,
    /// Warpgroups of 64 queries in a tile: 2 or 3.
    pub warpgroups: usize,
    /// Keys in a block.
    pub keys: usize,
    /// Blocks of keys, and blocks of values, in shared memory.
    pub stages: [usize; 2],
    /// Keeps the queries in registers, which spares shared-memory reads and frees their buffer
    /// for the next tile. It leaves less room for keys, and none for dropout or learned tensors.
    pub queries_in_registers: bool,
    /// Columns of the output that are staged in shared memory at once.
    pub staged_columns: usize,
    /// Rescales the output only when a row's maximum has risen far.
    pub lazy_rescale: bool,
    /// Makes the warpgroups take turns at the tensor cores.
    pub ping_pong: bool,
    thrift: Thrift,
}

impl HopperConfig {
    /// The fastest known choices.
    pub fn new(head_dim: usize) -> Self {
        Self::with_dims([head_dim; 2])
    }

    /// The same for keys and values of different lengths.
    pub fn with_dims([head_dim, value_dim]: [usize; 2]) -> Self {
        let (warpgroups, keys, stages, staged_columns) = match (head_dim, value_dim) {
            (..=32, ..=32) => (3, 128, [4, 4], value_dim),
            (..=48, ..=48) => (3, 112, [4, 4], value_dim),
            (..=64, ..=64) => (3, 96, [4, 4], value_dim),
            (..=128, ..=128) => (2, 128, [2, 2], value_dim),
            (..=192, ..=128) => (2, 96, [2, 2], value_dim),
            (..=160, ..=160) => (2, 96, [2, 2], value_dim),
            (..=192, ..=192) => (2, 64, [3, 3], 96),
            (..=256, _) => (2, 64, [2, 2], 128),
            _ => (2, 32, [2, 1], 64),
        };
        Self {
            head_dim,
            value_dim,
            padding: if (65..128).contains(&head_dim) { 64 } else { 32 },
            warpgroups,
            keys,
            stages,
            queries_in_registers: head_dim <= 192,
            staged_columns,
            lazy_rescale: true,
            ping_pong: true,
            thrift: Thrift::Usual,
        }
    }

    /// Tiles of 128 queries, for a head dim whose usual ones have more.
    pub fn small(dims: [usize; 2]) -> Self {
        Self { warpgroups: 2, keys: 128, ..Self::with_dims(dims) }
    }

    /// The shapes of a block of keys and of a block of values in shared memory.
    fn blocks(&self) -> [[usize; 2]; 2] {
        [self.head_dim, self.value_dim].map(|dim| [self.keys, dim.next_multiple_of(self.padding)])
    }

    /// The same with Q in shared memory, and then with two warpgroups and ever fewer keys.
    pub(crate) fn thrifty(self, thrift: Thrift) -> Self {
        let Self { warpgroups, keys, .. } = self;
        let (warpgroups, keys) = match warpgroups {
            2 => (2, thrift.pick([keys, keys, keys / 2, keys / 4]).next_multiple_of(16)),
            _ => thrift.pick([(warpgroups, keys), (warpgroups, 64), (2, 96), (2, 32)]),
        };
        let queries_in_registers = self.queries_in_registers && thrift == Thrift::Usual;
        Self { warpgroups, keys, queries_in_registers, thrift, ..self }
    }
}

/// How the pipeline spends its registers on a variant.
#[derive(Clone, Copy)]
struct Registers {
    /// For each role of one warp.
    helpers: usize,
    holds_queries: bool,
}

impl Registers {
    fn new(config: &HopperConfig, features: Features) -> Self {
        let helpers = match config.warpgroups {
            // There ptxas spills the scheduler at 24, and the warpgroups can spare some.
            2 if config.head_dim > 128 && features.drops => 40,
            2 if features.stages_bias => 40,
            2 => config.thrift.pick([24, 40, 40, 56]),
            _ => 32,
        };
        Self { helpers, holds_queries: config.queries_in_registers && !features.is_heavy() }
    }
}

/// Attention forward for Hopper.
#[tlx::kernel]
pub fn hopper<T: Half, V: Variant>(
    config: &HopperConfig,
    tensors: Tensors<T>,
    problem: Problem,
    variant: V,
    schedule: Schedule,
    division: Division<T>,
) {
    run(config, (tensors, None), (problem, variant, schedule), division);
}

/// The same on the pages of a cache.
#[tlx::kernel]
pub(crate) fn hopper_paged<T: Half, V: Variant>(
    config: &HopperConfig,
    tensors: Tensors<T>,
    problem: Problem,
    variant: V,
    schedule: Schedule,
    division: Division<T>,
    paged: Paged<T>,
) {
    run(config, (tensors, Some(paged)), (problem, variant, schedule), division);
}

#[tlx::device]
fn run<T: Half, V: Variant>(
    config: &HopperConfig,
    (tensors, paged): (Tensors<T>, Option<Paged<T>>),
    arguments: (Problem, V, Schedule),
    division: Division<T>,
) {
    let HopperConfig { head_dim, value_dim, warpgroups, keys: block, stages, .. } = *config;
    let (rows, readers) = (warpgroups * WARPGROUP_ROWS, warpgroups + 3);
    let tiling =
        Tiling { pass: Pass::Forward, rows, block, head_dim, readers, launch_control: false };
    export_constant("value_dim", value_dim);
    let tiles =
        division.tiles(arguments, tiling).of_more_queries(paged.map(|it| it.fewest_queries));
    let mut registers = Registers::new(config, tiles.rules.features);
    if paged.is_some() {
        registers.helpers = if head_dim > 128 { 40 } else { 56 };
    }
    let (bias, bias_stages) =
        (tiles.rules.variant.staged_bias(), if head_dim <= 64 { 2 } else { 1 });
    let [head_dim, value_dim, staged_columns] =
        [head_dim, value_dim, config.staged_columns].map(|it| it.next_multiple_of(config.padding));
    let pipeline = Pipeline {
        config: *config,
        registers,
        tensors,
        source: Source { problem: tiles.problem, maps: [tensors.k, tensors.v], paged },
        division,
        tiles,
        queries: Ring::new(local_alloc([WARPGROUP_ROWS, head_dim], warpgroups), 1),
        keys: Ring::new(local_alloc([block, head_dim], stages[0]), warpgroups),
        values: Ring::new(local_alloc([block, value_dim], stages[1]), warpgroups),
        bias: bias.map(|map| BiasBlocks::new(map, warpgroups, (block, bias_stages))),
        outputs: Ring::new(local_alloc([WARPGROUP_ROWS, staged_columns], warpgroups), 1),
        ping_pong: alloc_named_barriers(warpgroups, 2 * 128),
    };
    async_tasks(|| {
        let helper = |name| async_task(name).warps(1).registers(registers.helpers);
        helper("schedule").run(|| tiles.schedule());
        helper("load_queries").run(|| pipeline.load_queries());
        helper("load_blocks").recompute_indices(paged.is_some()).run(|| pipeline.load_blocks());
        async_task("attend").warps(4).replicate_shared(warpgroups, |id| pipeline.attend(id));
        helper("store").run(|| pipeline.store());
    });
}

#[derive(Clone, Copy)]
struct Pipeline<T: Half, V> {
    config: HopperConfig,
    registers: Registers,
    tensors: Tensors<T>,
    source: Source<T>,
    division: Division<T>,
    tiles: Tiles<V>,
    queries: Ring<Buffers<T>>,
    keys: Ring<Buffers<T>>,
    values: Ring<Buffers<T>>,
    bias: Option<BiasBlocks>,
    outputs: Ring<Buffers<T>>,
    ping_pong: NamedBarriers,
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    fn load_queries(self) {
        let (mut tiles, mut queries) = (self.tiles.reader(), self.queries.producer());
        let mut is_tile = val(true);
        while is_tile {
            let work = tiles.next();
            for warpgroup in val(0)..self.config.warpgroups {
                let rows = (work, warpgroup * WARPGROUP_ROWS);
                self.division.load_queries(self.tensors, queries.acquire(), rows);
            }
            is_tile = work.is_tile();
        }
    }

    /// Values run one block behind keys, as the steps use them.
    fn load_blocks(self) {
        let (mut keys, mut values) = (self.keys.producer(), self.values.producer());
        let (mut tiles, shapes) = (self.tiles.reader(), self.config.blocks());
        let load = |side: usize, ring: &mut Producer<_>, work: Work, entry: I32| {
            self.source.load((side, ring), (work, self.block(work, entry)), shapes[side]);
        };
        let mut bias = self.bias.map(BiasBlocks::loader);
        let (mut work, mut message) = tiles.hold();
        load(0, &mut keys, work, work.last);
        self.load_bias(&mut bias, work, work.last);
        while work.is_tile() {
            if work.last - work.lowest <= BLOCKS_AHEAD {
                message.release();
            }
            for entry in (work.lowest..work.last).rev() {
                load(0, &mut keys, work, entry);
                load(1, &mut values, work, entry + 1);
                self.load_bias(&mut bias, work, entry);
                if entry - work.lowest == BLOCKS_AHEAD {
                    message.release();
                }
            }
            let (next, its_message) = tiles.hold();
            load(0, &mut keys, next, next.last);
            load(1, &mut values, work, work.lowest);
            self.load_bias(&mut bias, next, next.last);
            (work, message) = (next, its_message);
        }
    }

    fn load_bias(self, bias: &mut Option<BiasLoader>, work: Work, entry: I32) {
        if let Some(bias) = bias {
            let corner = (work.first.max(0), self.block(work, entry) * self.config.keys);
            bias.load(self.tiles.rules.whole(work).sequence, corner);
        }
    }

    fn attend(self, id: I32) {
        let (config, offset) = (self.config, id * WARPGROUP_ROWS);
        let slack = if config.lazy_rescale { RESCALE_SLACK } else { 0.0 };
        let rings = [self.queries, self.keys, self.values];
        let ping_pong = config.ping_pong.then_some(self.ping_pong);
        let mut warpgroup =
            Warpgroup::new(rings, ping_pong, (id, config.warpgroups), self.registers.holds_queries)
                .with_dims([config.head_dim, config.value_dim]);
        let mut tiles = self.tiles.reader();
        let mut outputs = self.outputs.lane(id, config.warpgroups).producer();
        let (mut work, mut queries) = (tiles.next(), warpgroup.take_queries());
        let mut bias = self.bias.map(|it| it.of_warpgroup(id));
        let biased = |blocks: &mut Option<_>, products| {
            let scale = self.tiles.problem.scale;
            blocks.as_mut().map_or(products, |blocks| bias::add::<T>(blocks, products, scale))
        };
        let scores = biased(&mut bias, warpgroup.first_scores(queries));
        let (mut softmax, probs) = self.start_tile(work, offset, scores);
        let mut probs = probs.to::<T>();
        while work.is_tile() {
            let mask = self.tiles.mask(work, offset, WARPGROUP_ROWS);
            let mut output = zeros([WARPGROUP_ROWS, config.value_dim]);
            for entry in (work.lowest..work.last).rev() {
                let visit @ Visit { block, .. } = self.tiles.rules.visit(work, entry);
                let (scores, product) = warpgroup.step(queries, probs, output);
                let scores = mask.visiting(visit).apply(biased(&mut bias, scores), block);
                let factor = softmax.raise(scores, slack);
                let next_probs = softmax.probs((mask, block * config.keys), scores, Tile::exp2);
                (output, probs) = (product.wait(), next_probs.to());
                if !config.lazy_rescale || (factor < 1.0).any_in_warp() {
                    output *= factor;
                }
            }
            if let Some(slot) = queries.slot {
                slot.release();
            }
            queries = warpgroup.take_queries();
            let (scores, product) = warpgroup.step(queries, probs, output);
            let (normaliser, lse) = softmax.finish(mask);
            self.tensors.store_lse(work, offset, lse);
            work = tiles.next();
            let (next_softmax, next_probs) =
                self.start_tile(work, offset, biased(&mut bias, scores));
            let output = (product.wait() * normaliser).to::<T>();
            (softmax, probs) = (next_softmax, next_probs.to());
            for column in (0..config.value_dim).step_by(config.staged_columns) {
                let slot = outputs.acquire();
                let staged = subslice(*slot, 0, config.staged_columns);
                local_store(staged, output.slice([0, column], staged.shape()));
                slot.publish();
            }
        }
        warpgroup.finish();
    }

    /// The softmax of a warpgroup's part of a tile, and the weights of its first step.
    fn start_tile(self, work: Work, offset: I32, scores: Tile<f32>) -> (Normaliser, Tile<f32>) {
        let mask = self.tiles.mask(work, offset, WARPGROUP_ROWS);
        let visit @ Visit { block, .. } = self.tiles.rules.visit(work, work.last);
        let mask = mask.visiting(visit);
        let (softmax, probs) = Normaliser::start(mask.rules, mask.apply(scores, block));
        (softmax, mask.drop_out_unscaled(probs, block * self.config.keys))
    }

    fn block(self, work: Work, entry: I32) -> I32 {
        self.tiles.rules.visit(work, entry).block
    }

    fn store(self) {
        let HopperConfig { value_dim, warpgroups, staged_columns, .. } = self.config;
        let mut lanes =
            Vec::from_iter((0..warpgroups).map(|id| self.outputs.lane(id, warpgroups).consumer()));
        for work in self.tiles.each() {
            for warpgroup in 0..warpgroups {
                for column in (val(0)..value_dim).step_by(staged_columns) {
                    let at = (work, (val(warpgroup * WARPGROUP_ROWS), column));
                    self.division.store_output(self.tensors, lanes[warpgroup].wait(), at);
                }
            }
        }
    }
}
