//! Attention backward on sm_100a, with 256 keys to a pair of CTAs.
//!
//! | Role         | Warps | Work                                                         |
//! |--------------|-------|--------------------------------------------------------------|
//! | `schedule`   | 1     | claims tiles                                                 |
//! | `load`       | 1     | TMA loads of this CTA's two quarters of each operand         |
//! | `statistics` | 1     | loads each step's LSE and delta                              |
//! | `mma`        | 1     | the leader's issues the products; the other relays its inbox |
//! | `compute`    | 2 x 4 | 64 queries each: turns Sᵀ into Pᵀ, and dPᵀ into dSᵀ          |
//! | `drain`      | 4     | adds dQ to its sums, and stores dK and dV, by TMA            |
//!
//! Each CTA holds half of a product's right operand, which spares shared memory's bandwidth, and
//! the pair adds to dQ half as often as two single CTAs would. Q and dO are therefore loaded twice:
//! halved by rows for Sᵀ and dPᵀ, and by columns for dK and dV. So is K, by columns for dQ. Either
//! half comes as two quarters of the whole, so one box of TMA and one ring serve both.
//!
//! CTA `r` computes dQ for the queries of warpgroup `r`, from all 256 keys, so the other warpgroup
//! sends its dSᵀ across. The order of issue is Sᵀ, the last step's dK, dPᵀ, the last step's dQ, dV,
//! which leaves two products' time for that. dK reads dSᵀ from tensor memory, where it lies over
//! dPᵀ.
//!
//! At 192 with 128, dQ lies over both Sᵀ and dPᵀ. It then goes between the two, and dPᵀ waits until
//! it has been drained.

use tlx::*;

use super::blackwell_roles::{BlackwellConfig, KEYS, Roles, Sums, WARPGROUP_QUERIES};
use super::{QuerySums, Steps, Tensors};
use crate::interleaving::Interleaving;
use crate::pair::{loaded, published, rank};
use crate::problem::Span;
use crate::{Problem, Schedule, Variant};

/// The stage of dSᵀ from which it is sent. The two before it hold each CTA's keys.
const OUTBOX: usize = 2;
/// The quarters of Q and dO for which keys of 192 leave room.
const FEW_QUARTERS: usize = 3;

/// Attention backward for Blackwell, in clusters of two CTAs. It takes a head dim of 128 or 192 with
/// values of 128, no `turns` and no `counter`.
#[tlx::kernel]
pub fn blackwell_pair<T: Half, V: Variant>(
    config: &BlackwellConfig,
    tensors: Tensors<T>,
    sums: QuerySums,
    interleaving: Interleaving,
    problem: Problem,
    variant: V,
    schedule: Schedule,
) {
    assert!(matches!(config.dims(), [128 | 192, 128]), "a pair takes 128, or 192 with 128");
    two_ctas();
    let ([k, v, q, dout], [width, v_width]) = (config.stages, config.dims().map(|dim| dim / 2));
    let of_tile = |columns, stages| loaded([0, 1].map(|_| local_alloc([KEYS, columns], stages)));
    let roles = Roles::new(*config, (tensors, sums, interleaving), (problem, variant, schedule));
    let (part, dprobs) = ([KEYS, WARPGROUP_QUERIES], roles.parts.0[1]);
    let (quarters, dscores) = match config.is_crowded() {
        true => (FEW_QUARTERS, dprobs.reuse(part, 2)),
        false => (4 * (q + dout), dprobs.overlay(part, 0)),
    };
    let queries = local_alloc([WARPGROUP_QUERIES, width], quarters);
    let pipeline = Pipeline {
        roles,
        keys: of_tile(width, k),
        values: of_tile(v_width, v),
        key_columns: of_tile(width, k),
        quarters: loaded(queries),
        queries,
        douts: queries.overlay([WARPGROUP_QUERIES, v_width], 0),
        dscores: published(dscores),
        gradients: local_alloc(part, OUTBOX + 1),
        inbox: alloc_barriers(1, 1)[0],
        relayed: alloc_barriers(1, 1)[0],
    };
    let mma = || if rank() == 0 { pipeline.lead() } else { pipeline.relay() };
    roles.start(|| pipeline.load(), mma, |id| pipeline.compute(id));
}

#[derive(Clone, Copy)]
struct Pipeline<T: Half, V> {
    roles: Roles<T, V>,
    keys: Ring<[Buffers<T>; 2]>,
    values: Ring<[Buffers<T>; 2]>,
    key_columns: Ring<[Buffers<T>; 2]>,
    /// The quarters of each step's blocks, and the same slots as they hold Q and as they hold dO.
    quarters: Ring<Buffers<T>>,
    queries: Buffers<T>,
    douts: Buffers<T>,
    /// dSᵀ for dK, with a stage for each warpgroup.
    dscores: Ring<Buffers<T, Tensor>>,
    /// dSᵀ for dQ.
    gradients: Buffers<T>,
    /// This CTA's `gradients` are full, and in the leader the other's are.
    inbox: Barrier,
    relayed: Barrier,
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    /// Loads come in the order in which the products need them.
    fn load(self) {
        let Roles { config, tensors: Tensors { q, k, v, dout, .. }, tiles, .. } = self.roles;
        let [mut keys, mut values, mut key_columns] =
            [self.keys, self.values, self.key_columns].map(Ring::producer);
        let [width, v_width] = config.dims().map(|dim| dim / 2);
        let mut quarters = self.quarters.producer();
        let (q, dout) = ((q, self.queries), (dout, self.douts));
        for work in tiles.each() {
            let at = |(row, column): (I32, I32)| work.k.at(work.first + row, column);
            keys.load([k; 2], own_rows([KEYS, width]).map(at));
            values.load([v; 2], own_rows([KEYS, v_width]).map(at));
            let mut behind = (work.q(), val(0));
            for step in Steps::new(tiles.rules, work).each() {
                load_block(&mut quarters, q, (step.q(), step.row()), own_rows);
                if !step.is_first() {
                    load_block(&mut quarters, q, behind, own_columns);
                }
                load_block(&mut quarters, dout, (step.dout(), step.row()), own_rows);
                load_block(&mut quarters, dout, (step.dout(), step.row()), own_columns);
                if step.is_first() {
                    key_columns.load([k; 2], own_columns([KEYS, width]).map(at));
                }
                behind = (step.q(), step.row());
            }
            load_block(&mut quarters, q, behind, own_columns);
        }
    }

    fn relay(self) {
        let (tiles, mut phase) = (self.roles.tiles, val(0));
        for work in tiles.each() {
            for _ in Steps::new(tiles.rules, work).each() {
                barrier_wait(self.inbox, phase);
                barrier_arrive(remote_view(self.relayed, 0));
                phase += 1;
            }
        }
    }

    /// Round `i` starts step `i` and ends the step before. A cloned cursor waits without moving on.
    fn lead(self) {
        let Roles { config, tiles, scores, dprobs, dq, dv, dk, probs, .. } = self.roles;
        let [mut keys, mut values, mut key_columns] =
            [self.keys, self.values, self.key_columns].map(Ring::consumer);
        let (mut quarters, mut phase) = (self.quarters.consumer(), val(0));
        let is_crowded = config.is_crowded();
        let [mut probs, mut dscores] = [probs, self.dscores].map(Ring::consumer);
        let [mut scores, mut dprobs, mut dq, mut dv, mut dk] =
            [scores, dprobs, dq, dv, dk].map(Ring::producer);
        for work in tiles.each() {
            let steps = Steps::new(tiles.rules, work).count();
            let (k, v, dv) = (keys.wait(), values.wait(), dv.claim());
            for round in 0..=steps {
                let (starts, ends, is_last) = (round < steps, round > 0, round + 1 == steps);
                let _ = dq.clone().acquire();
                if starts {
                    is_crowded.then(|| dprobs.clone().acquire());
                    multiply((k, is_last), (&mut quarters, self.queries), scores.claim());
                }
                if ends {
                    let dk = *dk.clone().acquire();
                    add_groups(&mut dscores, (&mut quarters, self.queries), dk, round > 1);
                }
                for is_dq in [is_crowded, !is_crowded] {
                    if is_dq && ends {
                        let _ = scores.clone().acquire();
                        let (dq, k) = (dq.claim(), key_columns.peek());
                        barrier_wait(self.inbox, phase);
                        barrier_wait(self.relayed, phase);
                        phase += 1;
                        async_dot(local_trans(self.gradients[0]), k[0], dq.use_acc(false));
                        async_dot(local_trans(self.gradients[1]), k[1], *dq);
                        dq.commit();
                        if !starts {
                            key_columns.claim().commit();
                        }
                    }
                    if !is_dq && starts {
                        is_crowded.then(|| [&scores, &dq].map(|it| it.clone().acquire()));
                        multiply((v, is_last), (&mut quarters, self.douts), dprobs.claim());
                    }
                }
                if starts {
                    add_groups(&mut probs, (&mut quarters, self.douts), *dv, ends);
                }
                if is_last {
                    dv.commit();
                }
            }
            // Both CTAs wait for this commit, so no earlier one can land after they have left.
            dk.claim().commit();
        }
    }

    fn compute(self, id: I32) {
        let (tiles, rank) = (self.roles.tiles, rank());
        let (mut warpgroup, mut dscores) =
            (self.roles.warpgroup(id), self.dscores.lane(id, 2).producer());
        let (mut dq, mut is_first) = (self.roles.dq.consumer(), val(true));
        for work in tiles.each() {
            for step in Steps::new(tiles.rules, work).each() {
                let tile = self.roles.differentiate(&mut warpgroup, step);
                dscores.claim().write(tile);
                // The last step's dQ reads the gradients in both CTAs. It may have gone before dPᵀ.
                if !self.roles.config.is_crowded() && !is_first {
                    let _ = dq.wait();
                }
                is_first = val(false);
                let own = self.gradients[select(id == rank, rank, OUTBOX)];
                local_store(own, tile);
                if id == rank {
                    barrier_expect_bytes(self.inbox, own.bytes());
                } else {
                    async_remote_shmem_copy(self.gradients[rank], own, id, self.inbox);
                }
            }
        }
    }
}

/// From a quarter's shape, the first row and column of each of the two that this CTA takes.
type Share = fn([usize; 2]) -> [(I32, I32); 2];

fn own_rows([rows, columns]: [usize; 2]) -> [(I32, I32); 2] {
    [0, columns].map(|column| (rank() * rows, val(column)))
}

fn own_columns([rows, columns]: [usize; 2]) -> [(I32, I32); 2] {
    [0, rows].map(|row| (val(row), rank() * columns))
}

/// Loads a `share` of the block of Q or dO that starts at the row `first` of `span`.
#[tlx::device]
fn load_block<T: Half>(
    quarters: &mut Producer<Buffers<T>>,
    (from, views): (Desc<T>, Buffers<T>),
    (span, first): (Span, I32),
    share: Share,
) {
    for (row, column) in share([WARPGROUP_QUERIES, views.shape()[1]]) {
        let (slot, at) = (quarters.acquire(), span.at(first + row, column));
        let view = views[slot.index()];
        async_descriptor_load(from, view, at, slot.expect_bytes(view.bytes()));
    }
}

/// The cursor of `quarters`, and its slots as they hold the next block.
type Block<'a, T> = (&'a mut Consumer<Buffers<T>>, Buffers<T>);

/// Fills `to` with the products of a tile's rows and the next block's. The last frees the tile.
#[tlx::device]
fn multiply<T: Half>(
    (tile, is_last): (FullSlot<[Buffers<T>; 2]>, Bool),
    (quarters, views): Block<T>,
    to: EmptySlot<Sums>,
) {
    for half in 0..2 {
        let slot = quarters.wait();
        async_dot(tile[half], local_trans(views[slot.index()]), to.use_acc(half > 0));
        slot.commit();
    }
    to.commit();
    if is_last {
        tile.commit();
    }
}

/// Adds each warpgroup's part of Pᵀ or dSᵀ times its rows of the next block.
#[tlx::device]
fn add_groups<T: Half>(
    left: &mut Consumer<Buffers<T, Tensor>>,
    (quarters, views): Block<T>,
    sums: Tmem<f32>,
    has_earlier: Bool,
) {
    for adds in [has_earlier, val(true)] {
        let slot = quarters.wait();
        async_dot(*left.wait(), views[slot.index()], sums.use_acc(adds));
        slot.commit();
    }
}
