//! What the backward pipelines of Blackwell share: tensor memory, and the roles that work in it.
//!
//! | Columns | Hold                      |
//! |---------|---------------------------|
//! | 128     | Sᵀ, with Pᵀ over its ends |
//! | 128     | dPᵀ                       |
//! | 2 x 128 | dV and dK                 |
//!
//! dQ lies over dPᵀ in a single CTA, and over the middle of Sᵀ in a pair. Products run in the order
//! of issue, and a commit speaks for all before it, so most slots are claimed without a wait.
//!
//! A pair's dK may have 192 columns. The rest is then *crowded* into the 192 that dV leaves:
//!
//! | Columns    | Hold, in turn |
//! |------------|---------------|
//! | 64 to 192  | Sᵀ            |
//! | 128 to 192 | Pᵀ            |
//! | 0 to 96    | the last dQ   |
//! | 0 to 128   | dPᵀ           |
//! | 0 to 64    | dSᵀ           |

use tlx::*;

use super::dims;
use super::statistics::Statistics;
use super::turns::Turns;
use super::{QuerySums, Step, Steps, Tensors};
use crate::interleaving::Interleaving;
use crate::pair::{is_pair, published, rank, released};
use crate::problem::Span;
use crate::registers::Thrift;
use crate::rules::Features;
use crate::tiles::{Tiles, Tiling};
use crate::{Pass, Problem, Schedule, Variant};

/// The keys of one CTA.
pub(super) const KEYS: usize = 128;
/// The queries of one compute warpgroup.
pub(super) const WARPGROUP_QUERIES: usize = 64;
/// The most columns of dK and of dV that a single CTA computes at once.
pub(super) const WIDEST: usize = 128;

/// The build-time choices of [`blackwell`](super::blackwell()) and
/// [`blackwell_pair`](super::blackwell_pair()).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BlackwellConfig {
    /// The length of a query and a key, and that of a value. Each is a multiple of 32 up to 128, or
    /// of 64 up to 256; or both are 512.
    pub head_dim: usize,
    pub value_dim: usize,
    /// Tiles of K and of V, and blocks of Q and of dO, in shared memory. With two blocks of Q, a
    /// single CTA issues the next scores before the products for dQ and dK. A pair pools its blocks,
    /// and at 192 with 128 has the few that fit.
    pub stages: [usize; 4],
    /// The slots through which results leave, and the columns of dQ in one. With two slots, one is
    /// filled while the other is added to the sums.
    pub staging: (usize, usize),
    /// Reads all of dQ into registers and releases its tensor memory, before any of it is staged.
    /// It has no effect on a single CTA above a head dim of 128.
    pub early_release: bool,
    /// Of each 16 weights, how many come from a polynomial and not from the special-function unit.
    pub polynomial: usize,
    /// Lets a launch choose cluster launch control.
    pub launch_control: bool,
    thrift: Thrift,
}

impl BlackwellConfig {
    /// The default choices for a single CTA.
    pub fn new(head_dim: usize) -> Self {
        Self::with_dims([head_dim; 2])
    }

    /// The same, for values with a dim of their own.
    pub fn with_dims([head_dim, value_dim]: [usize; 2]) -> Self {
        let stages = match head_dim.max(value_dim) {
            ..=64 => [2, 2, 3, 2],
            65..=192 => [1, 1, 2, 1],
            _ => [1; 4],
        };
        let (staging, early_release, launch_control) = ((2, 32), true, true);
        let (polynomial, thrift) = (0, Thrift::Usual);
        Self {
            head_dim,
            value_dim,
            stages,
            staging,
            early_release,
            polynomial,
            launch_control,
            thrift,
        }
    }

    /// The same with the arithmetic in slices, and then with results that leave in slices too.
    pub(crate) fn thrifty(self, thrift: Thrift) -> Self {
        let early_release = self.early_release && thrift <= Thrift::Lean;
        let launch_control = self.launch_control && thrift <= Thrift::Leaner;
        Self { early_release, launch_control, thrift, ..self }
    }

    /// The default choices for a pair.
    pub fn pair() -> Self {
        Self::pair_with_dims([128; 2])
    }

    /// The same for either of the dims that a pair takes: 128, or 192 with 128.
    pub fn pair_with_dims(dims: [usize; 2]) -> Self {
        let slots = if dims[0] > WIDEST { 1 } else { 2 };
        Self { stages: [1; 4], staging: (slots, 16), ..Self::with_dims(dims) }
    }

    pub(super) fn dims(self) -> [usize; 2] {
        [self.head_dim, self.value_dim]
    }

    /// The most columns of dQ and dK, and of dV, that one pass over a tile computes.
    pub(super) fn columns(self) -> [usize; 2] {
        self.dims().map(|dim| if is_pair() { dim } else { dim.min(WIDEST) })
    }

    /// The chunks in which a row passes through shared memory.
    pub(super) fn chunks(self) -> usize {
        dims::chunks(self.dims())
    }

    pub(super) fn passes(self) -> usize {
        if is_pair() { 1 } else { self.head_dim.max(self.value_dim).div_ceil(WIDEST) }
    }

    /// Whether Sᵀ and dPᵀ overlap in tensor memory.
    pub(super) fn is_crowded(self) -> bool {
        self.columns()[0] > WIDEST
    }

    /// Compute warpgroups. Long rows leave shared memory for only one warpgroup's queries.
    pub(super) fn warpgroups(self) -> usize {
        if self.passes() > 1 { 1 } else { 2 }
    }

    pub(super) fn queries(self) -> usize {
        self.warpgroups() * WARPGROUP_QUERIES
    }
}

/// How the pipelines spend their registers on a variant.
struct Registers {
    /// For each role of one warp, and for `drain`. The warpgroups of `compute` get the rest.
    helpers: usize,
    drain: usize,
}

impl Registers {
    fn new(config: &BlackwellConfig, features: Features) -> Self {
        // A heavy variant's warpgroups need what the helpers can spare, unless those look for its
        // blocks.
        let usual = if features.is_heavy() && !features.skips() { 40 } else { 56 };
        let (helpers, drain) = config.thrift.pick([(usual, 152), (56, 152), (56, 88), (72, 88)]);
        Self { helpers, drain }
    }
}

pub(super) type Sums = Buffers<f32, Tensor>;

/// The buffers that the products fill or the compute warpgroups read.
#[derive(Clone, Copy)]
pub(super) struct Roles<T: Half, V, I: Element = T> {
    pub config: BlackwellConfig,
    pub tensors: Tensors<T, I>,
    sums: QuerySums,
    pub tiles: Tiles<V>,
    pub scores: Ring<Sums>,
    /// Pᵀ, with a stage for each warpgroup.
    pub probs: Ring<Buffers<T, Tensor>>,
    pub dprobs: Ring<Sums>,
    pub dq: Ring<Sums>,
    pub dv: Ring<Sums>,
    pub dk: Ring<Sums>,
    pub statistics: Statistics,
    /// Each warpgroup's part of Sᵀ, of dPᵀ and of both statistics.
    pub parts: ([Sums; 2], [Buffers<f32>; 2]),
    /// Both warpgroups have read Sᵀ, and in the next phase dPᵀ. Only where tensor memory is crowded
    /// does one write over the other's part.
    have_read: Option<Barrier>,
}

/// One compute warpgroup's cursors.
#[derive(State)]
pub(super) struct Warpgroup<T: Half> {
    id: I32,
    scores: Consumer<Sums>,
    probs: Producer<Buffers<T, Tensor>>,
    dprobs: Consumer<Sums>,
    statistics: Consumer<(Buffers<f32>, Buffers<f32>)>,
}

#[tlx::device]
impl<T: Half, V: Variant, I: Element> Roles<T, V, I> {
    pub fn new(
        config: BlackwellConfig,
        (tensors, sums, interleaving): (Tensors<T, I>, QuerySums, Interleaving),
        arguments: (Problem, V, Schedule),
    ) -> Self {
        let BlackwellConfig { head_dim, launch_control, .. } = config;
        let (warpgroups, block) = (config.warpgroups(), config.queries());
        let [width, v_width] = config.columns();
        export_constant("value_dim", config.value_dim);
        let (pass, rows, readers) = (Pass::Backward, KEYS * cluster_size_1d(), warpgroups + 4);
        let tiling = Tiling { pass, rows, block, head_dim, readers, launch_control };
        let tiles = Tiles::interleaved(arguments, tiling, (interleaving, sums.turns))
            .in_passes(config.passes());

        let ([s, dp, dq], p) = if config.is_crowded() { crowded(config) } else { roomy(config) };
        let (shifts, deltas) = (local_alloc([1, block], 2), local_alloc([1, block], 2));
        Self {
            config,
            tensors,
            sums,
            tiles,
            scores: released(s, warpgroups),
            probs: published(p),
            dprobs: released(dp, warpgroups),
            dq: released(dq, 1),
            dv: released(tmem_alloc([KEYS, v_width], 1), 1),
            dk: released(tmem_alloc([KEYS, width], 1), 1),
            statistics: Statistics::over((shifts, deltas), warpgroups),
            parts: (
                [s, dp].map(|whole| whole.reuse([KEYS, WARPGROUP_QUERIES], warpgroups)),
                [shifts, deltas].map(|whole| whole.reuse([1, WARPGROUP_QUERIES], 2 * warpgroups)),
            ),
            have_read: config.is_crowded().then(|| alloc_barriers(1, warpgroups)[0]),
        }
    }

    /// Starts all roles, given those that differ between the pipelines.
    pub fn start(self, load: impl Fn(), mma: impl Fn(), compute: impl Fn(I32)) {
        let registers = Registers::new(&self.config, self.tiles.rules.features);
        async_tasks(|| {
            let helper = |name| async_task(name).warps(1).registers(registers.helpers);
            helper("schedule").run(|| self.tiles.schedule());
            helper("load").run(load);
            helper("statistics").run(|| self.statistics.load(self.tensors, self.tiles));
            helper("mma").run(mma);
            async_task("compute").warps(4).replicate_shared(self.config.warpgroups(), compute);
            async_task("drain").warps(4).registers(registers.drain).run(|| self.drain());
        });
    }

    pub fn warpgroup(self, id: I32) -> Warpgroup<T> {
        Warpgroup {
            id,
            scores: self.scores.consumer(),
            probs: self.probs.lane(id, self.config.warpgroups()).producer(),
            dprobs: self.dprobs.consumer(),
            statistics: self.statistics.ring.consumer(),
        }
    }

    /// Publishes a warpgroup's part of Pᵀ, and returns its part of dSᵀ.
    pub fn differentiate(self, warpgroup: &mut Warpgroup<T>, step: Step) -> Tile<T> {
        let (([s, dp], [shifts, deltas]), warpgroups) = (self.parts, self.config.warpgroups());
        let (statistics, slot) = (warpgroup.statistics.wait(), warpgroup.scores.wait());
        let (id, part) = (warpgroup.id, statistics.index() * warpgroups + warpgroup.id);
        let mask = self.tiles.mask(step.work, first_key(), KEYS).visiting(step.visit());
        let (block, release) = (step.block * warpgroups + id, || is_pair().then(|| slot.release()));
        // Slices need Sᵀ and dPᵀ in tensor memory at once.
        let is_lean = step.features.is_heavy() || self.config.thrift > Thrift::Usual;
        let dscores = match is_lean && !self.config.is_crowded() {
            false => {
                let (scores, shifts) = (local_load(s[id]), || local_load(shifts[part]));
                release();
                self.meet(0);
                let probs = mask.weigh(scores, block, shifts, self.config.polynomial);
                warpgroup.probs.claim().write(probs.rounded);
                let (slot, dprobs) = (warpgroup.dprobs.wait(), local_load(dp[id]));
                self.config.is_crowded().then(|| slot.release());
                self.meet(1);
                probs.dscores(dprobs, local_load(deltas[part]))
            }
            true => {
                let _ = warpgroup.dprobs.wait();
                let [probs, dscores] = mask.in_slices(
                    (block, WARPGROUP_QUERIES, self.config.thrift),
                    |slice| (slice.load(s[id]), slice.load(shifts[part])),
                    |slice, it| {
                        [it.rounded, it.dscores(slice.load(dp[id]), slice.load(deltas[part]))]
                    },
                );
                release();
                warpgroup.probs.claim().write(probs);
                dscores
            }
        };
        statistics.release();
        dscores
    }

    /// Waits until the other warpgroup has read what this one is about to overwrite.
    fn meet(self, phase: usize) {
        if let Some(barrier) = self.have_read {
            barrier_arrive(barrier);
            barrier_wait(barrier, phase);
        }
    }

    /// Takes each step's dQ out of tensor memory, and each tile's dV and dK. dV goes before the last
    /// dQ, so whoever has waited for the room of that may write dV again.
    fn drain(self) {
        let Self { config, tensors, sums, .. } = self;
        let [mut dq, mut dv, mut dk] = [self.dq, self.dv, self.dk].map(Ring::consumer);
        let (mut staging, mut turns) = (
            Staging::new(config),
            Turns::new(self.tiles.reporter().expect("they are interleaved"), config.passes()),
        );
        for work in self.tiles.each() {
            let column = if config.passes() > 1 { work.pass * WIDEST } else { val(0) };
            let keys = (tensors.dk_span(work), work.first + first_key(), column);
            for step in Steps::new(self.tiles.rules, work).each() {
                if step.is_last() {
                    staging.store(tensors.dv, keys, *dv.wait(), |tile| tile, || ());
                }
                turns.wait(step);
                let queries = (sums.span(step), step.row(), column);
                staging.add(sums.dq_sums, queries, dq.wait());
                turns.pass_on(step);
            }
            let (slot, scale) = (dk.wait(), self.tiles.problem.scale);
            staging.store(tensors.dk, keys, *slot, |tile| tile * scale, || slot.release());
        }
    }
}

/// Sᵀ, dPᵀ and dQ, and then Pᵀ.
type Places<T> = ([Sums; 3], Buffers<T, Tensor>);

#[tlx::device]
fn roomy<T: Half>(config: BlackwellConfig) -> Places<T> {
    let (warpgroups, block) = (config.warpgroups(), config.queries());
    let storage = storage_alias_spec::<Tensor>();
    let (p, dp) =
        (storage.local_alloc([KEYS, WARPGROUP_QUERIES], warpgroups), tmem_alloc([KEYS, block], 1));
    let middle = storage.local_alloc::<f32>([KEYS, WARPGROUP_QUERIES], 1);
    let parts = [p.into(), middle.into()];
    storage.set_buffer_overlap(match warpgroups {
        1 => ReuseGroup::shared(parts),
        _ => ReuseGroup::distinct(parts),
    });
    let (s, host) = (p.reuse([KEYS, block], 1), if is_pair() { middle } else { dp });
    let dq = host.reuse([block / cluster_size_1d(), config.columns()[0]], 1);
    ([s, dp, dq], p)
}

#[tlx::device]
fn crowded<T: Half>(config: BlackwellConfig) -> Places<T> {
    let (block, all) = (config.queries(), tmem_alloc::<f32>([KEYS, 3 * WARPGROUP_QUERIES], 1));
    let (s, dp) = (all.overlay([KEYS, block], WARPGROUP_QUERIES), all.reuse([KEYS, block], 1));
    let p = all.overlay::<T>([KEYS, block], block).reuse([KEYS, WARPGROUP_QUERIES], 2);
    ([s, dp, all.reuse([block / 2, config.head_dim], 1)], p)
}

/// This CTA's first key, within the tile.
pub(super) fn first_key() -> I32 {
    rank() * KEYS
}

/// A span, and a row and a column in it.
type Corner = (Span, I32, I32);

/// The slots in shared memory through which results leave by TMA.
#[derive(State)]
struct Staging<T: Half> {
    sums: Buffers<f32>,
    rounded: Buffers<T>,
    slot: I32,
    /// The columns of dQ that are read at once.
    held: usize,
    /// Whether dK and dV are read whole, or in halves above 128 columns. Otherwise a slot's
    /// worth is read at a time.
    reads_whole: bool,
}

#[tlx::device]
impl<T: Half> Staging<T> {
    fn new(config: BlackwellConfig) -> Self {
        let ((slots, columns), rows) = (config.staging, config.queries());
        let sums = local_alloc::<f32>([rows, columns], slots);
        let divisors = config.columns().map(|all| 1 << all.trailing_zeros());
        let width = divisors.into_iter().fold(2 * rows * columns / KEYS, usize::min);
        let rounded = sums.overlay([KEYS, width], 0);
        let holds_all = config.early_release && rows == KEYS;
        let held = if holds_all { config.columns()[0] / cluster_size_1d() } else { columns };
        Self { sums, rounded, slot: val(0), held, reads_whole: config.thrift <= Thrift::Lean }
    }

    /// Rounds and stores what `finish` makes of dK or dV. `release` follows the last read of those.
    fn store(
        &mut self,
        to: Desc<T>,
        (span, row, column): Corner,
        sums: Tmem<f32>,
        finish: impl Fn(Tile<f32>) -> Tile<f32>,
        release: impl Fn(),
    ) {
        let (shape, width) = (self.rounded.shape(), sums.shape()[1]);
        let held = if self.reads_whole { width / width.div_ceil(WIDEST) } else { shape[1] };
        for first in (0..width).step_by(held) {
            let tile = local_load(subslice(sums, first, held));
            if first + held == width {
                release();
            }
            let tile = finish(tile);
            for at in (0..held).step_by(shape[1]) {
                self.send(self.rounded, tile.slice([0, at], shape).to(), |view| {
                    async_descriptor_store(to, view, span.at(row, column + (first + at)));
                });
            }
        }
    }

    /// Adds dQ to its sums. A CTA of a pair has half the rows, with their right half below the left.
    fn add(&mut self, to: Desc<f32>, (span, row, column): Corner, dq: FullSlot<Sums>) {
        let (shape, held, to) = (self.sums.shape(), self.held, to.store_reduce(StoreReduce::Add));
        let (rows, width) = (dq.shape()[0], dq.shape()[1] / cluster_size_1d());
        let lanes = local_reinterpret::<f32, _>(*dq, [shape[0], width]);
        for first in (0..width).step_by(held) {
            let tile = local_load(subslice(lanes, first, held));
            if first + held == width {
                dq.release();
            }
            for at in (0..held).step_by(shape[1]) {
                self.send(self.sums, tile.slice([0, at], shape), |view| {
                    for half in 0..cluster_size_1d() {
                        let corner =
                            span.at(row + rank() * rows, column + first + at + half * width);
                        async_descriptor_store(
                            to,
                            view.slice([half * rows, 0], [rows, shape[1]]),
                            corner,
                        );
                    }
                });
            }
        }
    }

    /// The wait for the next slot comes before `copy`, so that one task barrier serves both.
    fn send<E: Element>(&mut self, slots: Buffers<E>, tile: Tile<E>, copy: impl Fn(Smem<E>)) {
        let view = slots[self.slot];
        local_store(view, tile);
        if slots.stages() > 1 {
            async_descriptor_store_wait(slots.stages() - 2);
        }
        copy(view);
        if slots.stages() == 1 {
            async_descriptor_store_wait(0);
        }
        self.slot = select(self.slot == slots.stages() - 1, 0, self.slot + 1);
    }
}
