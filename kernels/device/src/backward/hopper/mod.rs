//! Attention backward on sm_90a.
//!
//! | Role           | Warps | Work                                              |
//! |----------------|-------|---------------------------------------------------|
//! | `schedule`     | 1     | claims tiles, and passes turns on                 |
//! | `load`         | 1     | TMA loads of K and V, and of each step's Q and dO |
//! | `statistics`   | 1     | loads each step's LSE and delta                   |
//! | two warpgroups | 2 x 4 | the five products, and the arithmetic between     |
//! | `store`        | 1     | adds dQ to its sums, and stores dK and dV, by TMA |
//!
//! How the warpgroups share the work depends on the head dim: see `narrow`, `long` and `wide`. A warpgroup's
//! products, loads and waits pass through one queue in order, so the length of its step is the bound.

mod config;
mod exchange;
mod long;
mod narrow;
mod registers;
mod short;
mod wide;

use tlx::*;

pub use self::config::HopperConfig;
use self::registers::Registers;
use self::short::Finisher;
pub use self::short::hopper_short;
use super::dims::{CHUNK, PANEL, padded};
use super::rows::shuffle_columns;
use super::statistics::{Rows, Statistics};
use super::turns::Turns;
use super::{QuerySums, Step, Steps, Tensors};
use crate::interleaving::Interleaving;
use crate::resident::Resident;
use crate::tiles::{Tiles, Tiling};
use crate::work::Work;
use crate::{Pass, Problem, Schedule, Variant};

const WARPGROUPS: usize = 2;
/// The rows of a product.
const ROWS: usize = 64;
/// The columns of dK or dV in a slot of results.
const SLOT: usize = 2 * PANEL;

/// Attention backward for Hopper.
#[tlx::kernel]
pub fn hopper<T: Half, V: Variant>(
    config: &HopperConfig,
    tensors: Tensors<T>,
    sums: QuerySums,
    interleaving: Interleaving,
    problem: Problem,
    variant: V,
    schedule: Schedule,
) {
    run(config, (tensors, Destination::Sums(sums, interleaving)), (problem, variant, schedule));
}

/// Where dQ goes.
#[derive(Clone, Copy)]
enum Destination<T: Half> {
    Sums(QuerySums, Interleaving),
    Finished(Finisher<T>),
}

#[tlx::device]
fn run<T: Half, V: Variant>(
    config: &HopperConfig,
    (tensors, dq): (Tensors<T>, Destination<T>),
    arguments: (Problem, V, Schedule),
) {
    let HopperConfig { head_dim, value_dim, stages, .. } = *config;
    let [k_width, v_width] = config.widths();
    export_constant("value_dim", value_dim);
    assert!(
        config.is_wide() || config.has_long_keys || stages[0] >= 2,
        "a tile's first step needs the last tile's K too"
    );
    assert!(config.is_wide() || stages[2] == stages[3], "a slot of Q also frees one of dO");
    assert!(config.is_wide() || stages[2] >= 2, "a step waits for the next one's Q");
    let (rows, block) = (config.keys(), config.queries());
    let readers = if config.is_wide() { WARPGROUPS + 3 } else { 3 };
    let tiling =
        Tiling { pass: Pass::Backward, rows, block, head_dim, readers, launch_control: false };
    let tiles = match dq {
        Destination::Sums(sums, it) => Tiles::interleaved(arguments, tiling, (it, sums.turns)),
        Destination::Finished(_) => Tiles::taking_heads(arguments, tiling),
    };
    let tiles = tiles.in_passes(config.passes());
    let sums = local_alloc::<f32>([ROWS, k_width.min(PANEL)], WARPGROUPS * config.result_stages);
    let rounded = sums.overlay([ROWS, k_width.max(v_width).min(SLOT)], 0);
    let roles = Roles {
        config: *config,
        registers: Registers::new(
            config,
            tiles.rules.features,
            matches!(dq, Destination::Sums(..)),
        ),
        tensors,
        dq,
        tiles,
        keys: Ring::new(local_alloc([rows, k_width], stages[0]), WARPGROUPS),
        values: Ring::new(local_alloc([ROWS, v_width], stages[1] * rows / ROWS), 1),
        queries: Ring::new(local_alloc([block, k_width], stages[2]), WARPGROUPS),
        douts: Ring::new(local_alloc([block, v_width], stages[3]), WARPGROUPS),
        statistics: Statistics::new(block, WARPGROUPS),
        results: Ring::new((sums, rounded), 1),
    };
    assert!(
        roles.finisher().is_none() || config.has_short_kernel(tiles.rules.features),
        "this variant skips blocks, or leaves the short kernel too few registers"
    );
    match (config.has_long_keys, config.is_wide()) {
        (true, _) => long::run(roles),
        (_, true) => wide::run(roles),
        _ => narrow::run(roles),
    }
}

/// A slot for results holds up to 64 columns of dQ, or up to 128 of dK or dV.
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
    /// A lane for each warpgroup.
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
struct Outbox<T: Half> {
    slots: [Consumer<Results<T>>; WARPGROUPS],
    turns: Option<Turns>,
}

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
            let note = |step: Step, stage| {
                self.finisher().inspect(|it| it.note(self.config, step, stage));
                self.prefetch_tables(step);
            };
            self.statistics.relay(self.tensors, self.tiles, &relayed, note);
        });
        helper("load").run(load);
        helper("store").run(store);
    }

    /// The statistics run some steps ahead of the warpgroups, which read a variant's tables by themselves.
    fn prefetch_tables(self, step: Step) {
        let mask = self.tiles.rules.whole(step.work).visiting(step.visit());
        self.tiles.rules.variant.prefetch(mask.at(step.row(), self.config.queries()));
    }

    fn finisher(self) -> Option<Finisher<T>> {
        match self.dq {
            Destination::Sums(..) => None,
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
            let column = self.first_column(work);
            let part = |part: usize| work.k.at(work.first + part * ROWS, column);
            if self.config.stages[0] == 1 || is_short {
                async_descriptor_prefetch_tensor(k, part(0));
                (0..parts).for_each(|at| async_descriptor_prefetch_tensor(v, part(at)));
            }
            for step in self.steps(work) {
                let is_chunked = self.config.passes() > 1;
                if is_chunked {
                    let other = CHUNK - column;
                    queries.load(q, step.q().at(step.row(), other));
                    douts.load(dout, step.dout().at(step.row(), other));
                    values[0].load(v, work.k.at(work.first, other));
                    keys.load(k, work.k.at(work.first, other));
                }
                let [q_at, dout_at] = [step.q(), step.dout()].map(|it| it.at(step.row(), column));
                if is_short {
                    async_descriptor_prefetch_tensor(q, q_at);
                    async_descriptor_prefetch_tensor(dout, dout_at);
                }
                queries.load(q, q_at);
                let slot = if self.config.is_wide() { douts.acquire() } else { douts.claim() };
                slot.load(dout, dout_at);
                if step.is_first() | is_chunked {
                    keys.load(k, part(0));
                    (0..parts).for_each(|at| values[at].load(v, part(at)));
                }
            }
        }
    }

    /// Where the columns of a tile's pass start.
    fn first_column(self, work: Work) -> I32 {
        if self.config.passes() > 1 { work.pass * CHUNK } else { val(0) }
    }

    /// A warpgroup's `rows` of K, which is `tensor` 0, or of V.
    fn resident(self, tensor: usize, rows: Smem<T>) -> Resident<T> {
        let used = subslice(rows, 0, self.config.columns()[tensor]);
        Resident::new(used, self.registers.holds[tensor])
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
        let slots = [0, 1].map(|id: usize| self.results.lane(id, WARPGROUPS).consumer());
        Outbox {
            slots,
            turns: self.tiles.reporter().map(|it| Turns::new(it, self.config.passes())),
        }
    }

    /// Adds a step's dQ to its sums in its turn, or stores it if it is finished.
    fn send_dq(self, outbox: &mut Outbox<T>, step: Step, corners: &[Corner]) {
        match self.dq {
            Destination::Sums(sums, _) => {
                outbox.turns().wait(step);
                let to = sums.dq_sums.store_reduce(StoreReduce::Add);
                // One at a time, a wide step's slots would take longer than its products.
                for together in corners.chunks(if self.config.is_wide() { WARPGROUPS } else { 1 }) {
                    let slots = together.iter().map(|&(warpgroup, row, column)| {
                        let column = self.first_column(step.work) + column;
                        let at = sums.span(step).at(step.row() + row, column);
                        outbox.start_store(warpgroup, to, |slot| slot.0, at)
                    });
                    end_stores(&Vec::from_iter(slots));
                }
                outbox.turns().pass_on(step);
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

    /// Stores a slot of a tile's dK or dV, of which there are `columns` from the corner on.
    fn store(
        self,
        outbox: &mut Outbox<T>,
        work: Work,
        (to, columns): (Desc<T>, usize),
        (warpgroup, row, column): Corner,
    ) {
        let at = self.tensors.dk_span(work).at(work.first + row, self.first_column(work) + column);
        outbox.store(warpgroup, to, |slot| subslice(slot.1, 0, padded(columns).min(SLOT)), at);
    }
}

impl<T: Half> Outbox<T> {
    fn turns(&mut self) -> &mut Turns {
        self.turns.as_mut().expect("sums have turns")
    }

    /// Frees each warpgroup's next slot unread.
    fn drop_next(&mut self) {
        self.slots.iter_mut().for_each(|slots| slots.wait().release());
    }

    /// Stores a `part` of the warpgroup's next slot.
    fn store<E: Element>(
        &mut self,
        warpgroup: usize,
        to: Desc<E>,
        part: impl Fn((Smem<f32>, Smem<T>)) -> Smem<E>,
        at: Ragged,
    ) {
        end_stores(&[self.start_store(warpgroup, to, part, at)]);
    }

    fn start_store<E: Element>(
        &mut self,
        warpgroup: usize,
        to: Desc<E>,
        part: impl Fn((Smem<f32>, Smem<T>)) -> Smem<E>,
        at: Ragged,
    ) -> FullSlot<Results<T>> {
        let slot = self.slots[warpgroup].wait();
        async_descriptor_store(to, part(*slot), at);
        slot
    }
}

/// Releases the `slots` of the latest stores, each as soon as it has been read.
fn end_stores<T: Half>(slots: &[FullSlot<Results<T>>]) {
    for (later, slot) in slots.iter().rev().enumerate().rev() {
        async_descriptor_store_wait(later);
        slot.release();
    }
}

#[tlx::device]
impl<T: Half> Cursors<T> {
    /// Hands 64 columns of dQ to the store role.
    fn stage_dq(&mut self, dq: Tile<f32>) {
        fill_with_dq(self.results.acquire(), dq);
    }

    /// Hands dK or dV to the store role, a slot's worth at a time.
    fn stage(&mut self, rounded: Tile<T>) {
        let columns = rounded.shape()[1];
        for column in (0..columns).step_by(SLOT) {
            let (slot, width) = (self.results.acquire(), SLOT.min(columns - column));
            local_store(subslice(slot.1, 0, width), rounded.slice([0, column], [ROWS, width]));
            slot.publish();
        }
    }
}

fn fill_with_dq<T: Half>(slot: EmptySlot<Results<T>>, dq: Tile<f32>) {
    local_store(slot.0, shuffle_columns(dq));
    slot.publish();
}
