//! Attention backward on sm_100a, with 256 keys to a pair of CTAs.
//!
//! | Role         | Warps | Work                                                         |
//! |--------------|-------|--------------------------------------------------------------|
//! | `schedule`   | 1     | claims tiles                                                 |
//! | `load`       | 1     | TMA loads of this CTA's half of each operand                 |
//! | `statistics` | 1     | loads each step's LSE and delta                              |
//! | `mma`        | 1     | the leader's issues the products; the other relays its inbox |
//! | `compute`    | 2 x 4 | 64 queries each: turns Sᵀ into Pᵀ, and dPᵀ into dSᵀ          |
//! | `drain`      | 4     | adds dQ to its sums, and stores dK and dV, by TMA            |
//!
//! Each CTA holds half of a product's right operand, which spares shared memory's bandwidth, and
//! the pair adds to dQ half as often as two single CTAs would. Q and dO are therefore loaded twice:
//! halved by rows for Sᵀ and dPᵀ, and by columns for dK and dV. So is K, by columns for dQ.
//!
//! CTA `r` computes dQ for the queries of warpgroup `r`, from all 256 keys, so the other warpgroup
//! sends its dSᵀ across. The order of issue is Sᵀ, the last step's dK, dPᵀ, the last step's dQ, dV,
//! which leaves two products' time for that. dK reads dSᵀ from tensor memory, where it lies over
//! dPᵀ.

use tlx::*;

use super::blackwell::product;
use super::blackwell_roles::{BlackwellConfig, KEYS, Roles, WARPGROUP_QUERIES, first_key};
use super::{QuerySums, Steps, Tensors};
use crate::interleaving::Interleaving;
use crate::problem::Span;
use crate::{Problem, Schedule, Variant};

const HEAD_DIM: usize = 128;
const COLUMNS: usize = HEAD_DIM / 2;
/// The stage of dSᵀ from which it is sent. The two before it hold each CTA's keys.
const OUTBOX: usize = 2;

/// Attention backward for Blackwell, in clusters of two CTAs. It takes a head dim of 128, no `turns`
/// and no `counter`.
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
    assert!(config.dims() == [HEAD_DIM; 2], "a pair takes a head dim of {HEAD_DIM}");
    two_ctas();
    let [k, v, q, dout] = config.stages;
    let by_rows = |rows, stages| Ring::loaded_by_pair(local_alloc([rows, HEAD_DIM], stages), 1);
    let by_columns = |rows, stages| {
        let halves = (local_alloc([rows, COLUMNS], stages), local_alloc([rows, COLUMNS], stages));
        Ring::loaded_by_pair(halves, 1)
    };
    let roles = Roles::new(*config, (tensors, sums, interleaving), (problem, variant, schedule));
    let gradients = local_alloc([KEYS, WARPGROUP_QUERIES], OUTBOX + 1);
    let pipeline = Pipeline {
        roles,
        keys: by_rows(KEYS, k),
        values: by_rows(KEYS, v),
        queries: by_rows(WARPGROUP_QUERIES, q),
        douts: by_rows(WARPGROUP_QUERIES, dout),
        key_columns: by_columns(KEYS, k),
        query_columns: by_columns(WARPGROUP_QUERIES, q),
        dout_columns: by_columns(WARPGROUP_QUERIES, dout),
        dscores: Ring::published_by_pair(roles.parts.0[1].overlay([KEYS, WARPGROUP_QUERIES], 0), 1),
        gradients,
        inbox: alloc_barriers(1, 1)[0],
        relayed: alloc_barriers(1, 1)[0],
    };
    roles.start(|| pipeline.load(), || pipeline.mma(), |id| pipeline.compute(id));
}

/// The upper and the lower rows of a CTA's columns. They take the same box as a CTA's rows do.
type Columns<T> = Ring<(Buffers<T>, Buffers<T>)>;

#[derive(Clone, Copy)]
struct Pipeline<T: Half, V> {
    roles: Roles<T, V>,
    keys: Ring<Buffers<T>>,
    values: Ring<Buffers<T>>,
    queries: Ring<Buffers<T>>,
    douts: Ring<Buffers<T>>,
    key_columns: Columns<T>,
    query_columns: Columns<T>,
    dout_columns: Columns<T>,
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
    /// Loads come in the order in which their slots are freed.
    fn load(self) {
        let Roles { tensors: Tensors { q, k, v, dout, .. }, tiles, .. } = self.roles;
        let [mut keys, mut values, mut queries, mut douts] =
            [self.keys, self.values, self.queries, self.douts].map(Ring::producer);
        let [mut key_columns, mut query_columns, mut dout_columns] =
            [self.key_columns, self.query_columns, self.dout_columns].map(Ring::producer);
        let (row, column) = (cluster_cta_rank() * WARPGROUP_QUERIES, cluster_cta_rank() * COLUMNS);
        for work in tiles.each() {
            keys.load(k, work.k.at(work.first + first_key(), 0));
            values.load(v, work.k.at(work.first + first_key(), 0));
            for step in Steps::new(tiles.rules, work).each() {
                let [upper, lower] = [step.row(), step.row() + WARPGROUP_QUERIES];
                let halves = |span: Span| (span.at(upper, column), span.at(lower, column));
                queries.load(q, step.q().at(upper + row, 0));
                douts.load(dout, step.dout().at(upper + row, 0));
                dout_columns.load((dout, dout), halves(step.dout()));
                query_columns.load((q, q), halves(step.q()));
                if step.is_first() {
                    let at = |rank: usize| work.k.at(work.first + rank * KEYS, column);
                    key_columns.load((k, k), (at(0), at(1)));
                }
            }
        }
    }

    fn mma(self) {
        if cluster_cta_rank() == 0 {
            self.lead();
        } else {
            let (tiles, mut phase) = (self.roles.tiles, val(0));
            for work in tiles.each() {
                for _ in Steps::new(tiles.rules, work).each() {
                    barrier_wait(self.inbox, phase);
                    barrier_arrive(remote_view(self.relayed, 0));
                    phase += 1;
                }
            }
        }
    }

    /// Round `i` starts step `i` and ends the step before. A cloned cursor waits without moving on.
    fn lead(self) {
        let Roles { tiles, scores, dprobs, dq, dv, dk, probs, .. } = self.roles;
        let [mut keys, mut values, mut queries, mut douts] =
            [self.keys, self.values, self.queries, self.douts].map(Ring::consumer);
        let [mut key_columns, mut query_columns, mut dout_columns] =
            [self.key_columns, self.query_columns, self.dout_columns].map(Ring::consumer);
        let [mut probs, mut dscores] = [probs, self.dscores].map(Ring::consumer);
        let [mut read_scores, mut dq, mut dv, mut dk] = [scores, dq, dv, dk].map(Ring::producer);
        let mut phase = val(0);
        for work in tiles.each() {
            let steps = Steps::new(tiles.rules, work).count();
            let (k, v, dv) = (keys.wait(), values.wait(), dv.claim());
            for round in 0..=steps {
                let (starts, ends, is_last) = (round < steps, round > 0, round + 1 == steps);
                let _ = dq.clone().acquire();
                if starts {
                    let q = queries.wait();
                    product(*k, *q, scores);
                    let _ = read_scores.claim();
                    q.commit();
                    if is_last {
                        k.commit();
                    }
                }
                if ends {
                    let dk = *dk.clone().acquire();
                    add_groups(&mut dscores, query_columns.wait(), dk, round > 1);
                }
                if starts {
                    let dout = douts.wait();
                    product(*v, *dout, dprobs);
                    dout.commit();
                    if is_last {
                        v.commit();
                    }
                }
                if ends {
                    let _ = read_scores.clone().acquire();
                    let (dq, k) = (dq.claim(), key_columns.peek());
                    barrier_wait(self.inbox, phase);
                    barrier_wait(self.relayed, phase);
                    phase += 1;
                    async_dot(local_trans(self.gradients[0]), k.0, dq.use_acc(false));
                    async_dot(local_trans(self.gradients[1]), k.1, *dq);
                    dq.commit();
                    if !starts {
                        key_columns.claim().commit();
                    }
                }
                if starts {
                    add_groups(&mut probs, dout_columns.wait(), *dv, ends);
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
        let (tiles, rank) = (self.roles.tiles, cluster_cta_rank());
        let (mut warpgroup, mut dscores) =
            (self.roles.warpgroup(id), self.dscores.lane(id, 2).producer());
        let (mut dq, mut is_first) = (self.roles.dq.consumer(), val(true));
        for work in tiles.each() {
            for step in Steps::new(tiles.rules, work).each() {
                let tile = self.roles.differentiate(&mut warpgroup, step);
                dscores.claim().write(tile);
                if !is_first {
                    // The last step's dQ has read the gradients in both CTAs.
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

/// Adds each warpgroup's part of Pᵀ or dSᵀ times its rows of `right`, and frees that slot.
#[tlx::device]
fn add_groups<T: Half>(
    left: &mut Consumer<Buffers<T, Tensor>>,
    right: FullSlot<(Buffers<T>, Buffers<T>)>,
    sums: Tmem<f32>,
    has_earlier: Bool,
) {
    async_dot(*left.wait(), right.0, sums.use_acc(has_earlier));
    async_dot(*left.wait(), right.1, sums);
    right.commit();
}
