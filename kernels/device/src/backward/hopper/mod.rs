//! Attention backward on sm_90a.
//!
//! | Role           | Warps | Work                                              |
//! |----------------|-------|---------------------------------------------------|
//! | `schedule`     | 1     | claims tiles                                      |
//! | `load`         | 1     | TMA loads of K and V, and of each step's Q and dO |
//! | `statistics`   | 1     | loads each step's LSE and delta                   |
//! | two warpgroups | 2 x 4 | the five products, and the arithmetic between     |
//! | `store`        | 1     | adds dQ to its sums, and stores dK and dV, by TMA |
//!
//! How the warpgroups share the work depends on the head dim: see `narrow` and `wide`. A warpgroup's
//! products, loads and waits pass through one queue in order, so the length of its step is the bound.

mod narrow;
mod registers;
mod short;
mod wide;

use tlx::*;

use self::registers::Registers;
use self::short::Finisher;
pub use self::short::hopper_short;
use super::rows::shuffle_columns;
use super::semaphores::{await_semaphore, raise_semaphore};
use super::statistics::{Rows, Statistics};
use super::{QuerySums, Step, Steps, Tensors};
use crate::rules::Features;
use crate::tiles::{Tiles, Tiling};
use crate::work::Work;
use crate::{Pass, Problem, Schedule, Variant};

const WARPGROUPS: usize = 2;
/// The rows of a product.
const ROWS: usize = 64;

/// The build-time choices of [`hopper`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HopperConfig {
    /// The length of a query, a key and a value: 64, 128 or 256.
    pub head_dim: usize,
    /// Tiles of K and of V, and blocks of Q and of dO, in shared memory.
    pub stages: [usize; 4],
    /// Keeps K and V in registers for their scores. Only a head dim of 64 leaves room for that.
    pub keys_in_registers: bool,
}

impl HopperConfig {
    /// The fastest known choices.
    pub fn new(head_dim: usize) -> Self {
        let stages = if head_dim > 128 { [1, 1, 2, 1] } else { [2, 1, 2, 2] };
        Self { head_dim, stages, keys_in_registers: head_dim <= 64 }
    }

    /// Whether [`hopper_short`] takes a variant. A head's tiles pass dQ on by the window's blocks, so
    /// it may skip none.
    pub(crate) fn has_short_kernel(self, features: Features) -> bool {
        !features.skips() && Registers::new(&self, features).finishes_dq
    }

    fn is_wide(self) -> bool {
        self.head_dim > 128
    }

    /// Keys in a tile.
    fn keys(self) -> usize {
        if self.is_wide() { ROWS } else { WARPGROUPS * ROWS }
    }

    /// Queries in a block, which leaves each warpgroup at least 64 x 64 of its dQ.
    fn queries(self) -> usize {
        ROWS.max(WARPGROUPS * ROWS * ROWS / self.head_dim)
    }
}

/// Attention backward for Hopper.
#[tlx::kernel]
pub fn hopper<T: Half, V: Variant>(
    config: &HopperConfig,
    tensors: Tensors<T>,
    sums: QuerySums,
    problem: Problem,
    variant: V,
    schedule: Schedule,
) {
    run(config, (tensors, Destination::Sums(sums)), (problem, variant, schedule));
}

/// Where dQ goes.
#[derive(Clone, Copy)]
enum Destination<T: Half> {
    Sums(QuerySums),
    Finished(Finisher<T>),
}

#[tlx::device]
fn run<T: Half, V: Variant>(
    config: &HopperConfig,
    (tensors, dq): (Tensors<T>, Destination<T>),
    arguments: (Problem, V, Schedule),
) {
    let HopperConfig { head_dim, stages, .. } = *config;
    assert!([64, 128, 256].contains(&head_dim), "the head dim is 64, 128 or 256, not {head_dim}");
    assert!(config.is_wide() || stages[0] >= 2, "a tile's first step needs the last tile's K too");
    assert!(config.is_wide() || stages[2] == stages[3], "a slot of Q also frees one of dO");
    assert!(config.is_wide() || stages[2] >= 2, "a step waits for the next one's Q");
    let (rows, block) = (config.keys(), config.queries());
    let readers = if config.is_wide() { WARPGROUPS + 3 } else { 3 };
    let tiling =
        Tiling { pass: Pass::Backward, rows, block, head_dim, readers, launch_control: false };
    let tiles = Tiles::taking_heads(matches!(dq, Destination::Finished(_)), arguments, tiling);
    let sums = local_alloc::<f32>([ROWS, ROWS], WARPGROUPS);
    let roles = Roles {
        config: *config,
        registers: Registers::new(config, tiles.rules.features),
        tensors,
        dq,
        tiles,
        keys: Ring::new(local_alloc([rows, head_dim], stages[0]), WARPGROUPS),
        values: Ring::new(local_alloc([ROWS, head_dim], stages[1] * rows / ROWS), 1),
        queries: Ring::new(local_alloc([block, head_dim], stages[2]), WARPGROUPS),
        douts: Ring::new(local_alloc([block, head_dim], stages[3]), WARPGROUPS),
        statistics: Statistics::new(block, WARPGROUPS),
        results: Ring::new((sums, sums.overlay([ROWS, head_dim.min(2 * ROWS)], 0)), 1),
    };
    assert!(
        roles.finisher().is_none() || config.has_short_kernel(tiles.rules.features),
        "this variant skips blocks, or leaves the short kernel too few registers"
    );
    if config.is_wide() { wide::run(roles) } else { narrow::run(roles) }
}

/// A slot for results holds 64 columns of dQ, or up to 128 of dK or dV.
type Results<T> = (Buffers<f32>, Buffers<T>);

/// What the warpgroups share with the other roles.
#[derive(Clone, Copy)]
struct Roles<T: Half, V> {
    config: HopperConfig,
    registers: Registers,
    tensors: Tensors<T>,
    dq: Destination<T>,
    tiles: Tiles<V>,
    keys: Ring<Buffers<T>>,
    /// A slot has 64 rows, which one warpgroup reads.
    values: Ring<Buffers<T>>,
    queries: Ring<Buffers<T>>,
    douts: Ring<Buffers<T>>,
    statistics: Statistics,
    /// A slot for each warpgroup.
    results: Ring<Results<T>>,
}

/// One warpgroup's ends of those rings.
#[derive(State)]
struct Cursors<T: Half> {
    keys: Consumer<Buffers<T>>,
    values: Consumer<Buffers<T>>,
    queries: Consumer<Buffers<T>>,
    douts: Consumer<Buffers<T>>,
    statistics: Consumer<Rows>,
    results: Producer<Results<T>>,
}

/// The store role's ends of the warpgroups' slots.
#[derive(State)]
struct Outbox<T: Half>([Consumer<Results<T>>; WARPGROUPS]);

/// Which warpgroup fills a slot, and its first row and column within a block or a tile.
type Corner = (usize, usize, usize);

#[tlx::device]
impl<T: Half, V: Variant> Roles<T, V> {
    /// Starts the roles of one warp. `load` and `store` are the last two.
    fn start_helpers(self, load: impl Fn(), store: impl Fn()) {
        let helper = |name| async_task(name).warps(1).registers(self.registers.helpers);
        helper("schedule").run(|| self.tiles.schedule());
        // Each wait lengthens a narrow step, so its statistics also speak for its Q and dO.
        let relayed = if self.config.is_wide() { vec![] } else { vec![self.queries, self.douts] };
        helper("statistics").run(|| {
            self.finisher().inspect(|it| it.start());
            let note =
                |step, stage| _ = self.finisher().inspect(|it| it.note(self.config, step, stage));
            self.statistics.relay(self.tensors, self.tiles, &relayed, note);
        });
        helper("load").run(load);
        helper("store").run(store);
    }

    fn finisher(self) -> Option<Finisher<T>> {
        match self.dq {
            Destination::Sums(_) => None,
            Destination::Finished(finisher) => Some(finisher),
        }
    }

    /// K and V come after the first step's blocks, as their slots may be free last.
    ///
    /// A prefetch delays the copies behind it. It pays where K has one slot, and where most blocks
    /// are new to L2.
    fn load(self, mut keys: Producer<Buffers<T>>) {
        let Tensors { q, k, v, dout, .. } = self.tensors;
        let [mut queries, mut douts] = [self.queries, self.douts].map(Ring::producer);
        let (parts, is_short) = (self.config.keys() / ROWS, self.finisher().is_some());
        let mut values = Vec::from_iter((0..parts).map(|part| self.values_of(part).producer()));
        for work in self.tiles.each() {
            let part = |part: usize| work.k.at(work.first + part * ROWS, 0);
            if self.config.is_wide() || is_short {
                async_descriptor_prefetch_tensor(k, part(0));
                (0..parts).for_each(|at| async_descriptor_prefetch_tensor(v, part(at)));
            }
            for step in self.steps(work) {
                let [q_at, dout_at] = [step.q(), step.dout()].map(|span| span.at(step.row(), 0));
                if is_short {
                    async_descriptor_prefetch_tensor(q, q_at);
                    async_descriptor_prefetch_tensor(dout, dout_at);
                }
                queries.load(q, q_at);
                let slot = if self.config.is_wide() { douts.acquire() } else { douts.claim() };
                slot.load(dout, dout_at);
                if step.is_first() {
                    keys.load(k, part(0));
                    (0..parts).for_each(|at| values[at].load(v, part(at)));
                }
            }
        }
    }

    fn values_of(self, warpgroup: impl IntoI32) -> Ring<Buffers<T>> {
        if self.config.is_wide() { self.values } else { self.values.lane(warpgroup, WARPGROUPS) }
    }

    fn steps(self, work: Work) -> DeviceIter<Steps<V>> {
        Steps::new(self.tiles.rules, work).each()
    }

    fn cursors(self, warpgroup: impl IntoI32 + Copy) -> Cursors<T> {
        Cursors {
            keys: self.keys.consumer(),
            values: self.values_of(warpgroup).consumer(),
            queries: self.queries.consumer(),
            douts: self.douts.consumer(),
            statistics: self.statistics.ring.consumer(),
            results: self.results.lane(warpgroup, WARPGROUPS).producer(),
        }
    }

    fn outbox(self) -> Outbox<T> {
        Outbox([0, 1].map(|warpgroup: usize| self.results.lane(warpgroup, WARPGROUPS).consumer()))
    }

    /// Adds a step's dQ to its sums in its turn, or stores it if it is finished.
    fn send_dq(self, outbox: &mut Outbox<T>, step: Step, corners: &[Corner]) {
        match self.dq {
            Destination::Sums(sums) => {
                await_semaphore(sums.turns, step, self.config.keys());
                let to = sums.dq_sums.store_reduce(StoreReduce::Add);
                for &(warpgroup, row, column) in corners.iter() {
                    let at = sums.span(step).at(step.row() + row, column);
                    outbox.store(warpgroup, to, |slot| slot.0, at);
                }
                raise_semaphore(sums.turns, step, self.config.keys());
            }
            Destination::Finished(finisher) => {
                if short::is_final(step) {
                    for &(warpgroup, row, column) in corners.iter() {
                        let at = step.dout().at(step.row() + row, column);
                        outbox.store(warpgroup, finisher.dq, |slot| subslice(slot.1, 0, ROWS), at);
                    }
                }
            }
        }
    }

    /// Stores a slot of a tile's dK or dV.
    fn store(
        self,
        outbox: &mut Outbox<T>,
        work: Work,
        to: Desc<T>,
        (warpgroup, row, column): Corner,
    ) {
        let at = self.tensors.dk_span(work).at(work.first + row, column);
        outbox.store(warpgroup, to, |slot| slot.1, at);
    }
}

impl<T: Half> Outbox<T> {
    /// Stores a `part` of the warpgroup's next slot.
    fn store<E: Element>(
        &mut self,
        warpgroup: usize,
        to: Desc<E>,
        part: impl Fn((Smem<f32>, Smem<T>)) -> Smem<E>,
        at: Ragged,
    ) {
        let slot = self.0[warpgroup].wait();
        async_descriptor_store(to, part(*slot), at);
        async_descriptor_store_wait(0);
        slot.release();
    }
}

#[tlx::device]
impl<T: Half> Cursors<T> {
    /// Hands 64 columns of dQ to the store role.
    fn stage_dq(&mut self, dq: Tile<f32>) {
        fill_with_dq(self.results.acquire(), dq);
    }

    /// Hands up to 128 columns of dK or dV to the store role.
    fn stage(&mut self, rounded: Tile<T>) {
        let slot = self.results.acquire();
        local_store(slot.1, rounded);
        slot.publish();
    }
}

fn fill_with_dq<T: Half>(slot: EmptySlot<Results<T>>, dq: Tile<f32>) {
    local_store(slot.0, shuffle_columns(dq));
    slot.publish();
}
