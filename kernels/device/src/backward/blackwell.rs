//! Attention backward on sm_100a, with 128 keys to a CTA.
//!
//! | Role         | Warps | Work                                                |
//! |--------------|-------|-----------------------------------------------------|
//! | `schedule`   | 1     | claims tiles                                        |
//! | `load`       | 1     | TMA loads of K and V, and of each step's Q and dO   |
//! | `statistics` | 1     | loads each step's LSE and delta                     |
//! | `mma`        | 1     | issues the five products                            |
//! | `compute`    | 2 x 4 | 64 queries each: turns Sᵀ into Pᵀ, and dPᵀ into dSᵀ |
//! | `drain`      | 4     | adds dQ to its sums, and stores dK and dV, by TMA   |
//!
//! The order of issue is dPᵀ, dV, the next step's Sᵀ, dQ, dK. So the exponentials run under three
//! products, dSᵀ is computed under two, and dQ is read under dK. dSᵀ goes through shared memory,
//! where dQ can read it transposed.
//!
//! Above a head dim of 128, dK and dV would fill tensor memory. Each tile then takes two passes,
//! which compute half the columns of each gradient, in blocks of 64 queries.

use tlx::*;

use super::blackwell_roles::{BlackwellConfig, KEYS, Roles, WARPGROUP_QUERIES};
use super::{QuerySums, Steps, Tensors};
use crate::work::Work;
use crate::{Problem, Schedule, Variant};

/// Attention backward for Blackwell.
#[tlx::kernel]
pub fn blackwell<T: Half, V: Variant>(
    config: &BlackwellConfig,
    tensors: Tensors<T>,
    sums: QuerySums,
    problem: Problem,
    variant: V,
    schedule: Schedule,
) {
    let (BlackwellConfig { head_dim, stages, .. }, block) = (*config, config.queries());
    let gradients = local_alloc([KEYS, block], 1);
    let pipeline = Pipeline {
        roles: Roles::new(*config, (tensors, sums), (problem, variant, schedule)),
        keys: Ring::new(local_alloc([KEYS, head_dim], stages[0]), 1),
        values: Ring::new(local_alloc([KEYS, head_dim], stages[1]), 1),
        queries: Ring::new(local_alloc([block, head_dim], stages[2]), 1),
        douts: Ring::new(local_alloc([block, head_dim], stages[3]), 1),
        gradients: Ring::with_producers(gradients, config.warpgroups(), 1),
        gradient_parts: gradients.reuse([KEYS, WARPGROUP_QUERIES], config.warpgroups()),
    };
    pipeline.roles.start(|| pipeline.load(), || pipeline.mma(), |id| pipeline.compute(id));
}

#[derive(Clone, Copy)]
struct Pipeline<T: Half, V> {
    roles: Roles<T, V>,
    keys: Ring<Buffers<T>>,
    values: Ring<Buffers<T>>,
    queries: Ring<Buffers<T>>,
    douts: Ring<Buffers<T>>,
    /// dSᵀ, and each warpgroup's part of it.
    gradients: Ring<Buffers<T>>,
    gradient_parts: Buffers<T>,
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    /// K comes after the first step's blocks, as its slot is free last.
    fn load(self) {
        let Roles { config, tensors: Tensors { q, k, v, dout, .. }, tiles, .. } = self.roles;
        let [mut keys, mut values, mut queries, mut douts] =
            [self.keys, self.values, self.queries, self.douts].map(Ring::producer);
        for work in tiles.each() {
            for column in (0..config.head_dim).step_by(64) {
                async_descriptor_prefetch_tensor(k, work.k.at(work.first, column));
            }
            values.load(v, work.k.at(work.first, 0));
            for step in Steps::new(tiles.rules, work).each() {
                queries.load(q, step.q().at(step.row(), 0));
                douts.load(dout, step.dout().at(step.row(), 0));
                if step.is_first() {
                    keys.load(k, work.k.at(work.first, 0));
                }
            }
        }
    }

    fn mma(self) {
        let Roles { config, tiles, scores, dprobs, dq, dv, dk, .. } = self.roles;
        let [mut keys, mut values, mut queries, mut douts, mut gradients] =
            [self.keys, self.values, self.queries, self.douts, self.gradients].map(Ring::consumer);
        let [mut dq, mut dv, mut dk] = [dq, dv, dk].map(Ring::producer);
        let (mut probs, looks_ahead) = (self.roles.probs.consumer(), config.stages[2] > 1);
        for work in tiles.each() {
            let k = keys.wait();
            let score = |queries: &mut Consumer<Buffers<T>>| {
                let q = queries.wait();
                product(*k, *q, scores);
                q
            };
            let (mut next_q, v) = (score(&mut queries), values.wait());
            let dv = dv.claim();
            for step in Steps::new(tiles.rules, work).each() {
                let (q, dout, dq) = (next_q, douts.wait(), dq.acquire());
                product(*v, *dout, dprobs);
                if step.is_last() {
                    v.commit();
                }
                for warpgroup in 0..config.warpgroups() {
                    let rows = dout.slice(
                        [warpgroup * WARPGROUP_QUERIES, 0],
                        [WARPGROUP_QUERIES, config.head_dim],
                    );
                    let adds = !step.is_first() | (warpgroup > 0);
                    self.dot(work, *probs.wait(), rows, dv.use_acc(adds));
                }
                dout.commit();
                if step.is_last() {
                    dv.commit();
                } else if looks_ahead {
                    next_q = score(&mut queries);
                }
                let dscores = *gradients.wait();
                self.dot(work, local_trans(dscores), *k, dq.use_acc(false));
                dq.commit();
                if step.is_last() {
                    k.commit();
                }
                // Until the tile ends, this waits for the same phase.
                self.dot(work, dscores, *q, dk.clone().acquire().use_acc(!step.is_first()));
                q.commit();
                if !looks_ahead && !step.is_last() {
                    next_q = score(&mut queries);
                }
            }
            dk.claim().commit();
        }
    }

    /// `a` times the columns of `b` that belong to the tile's pass.
    fn dot(self, work: Work, a: impl LeftOperand<T, ()> + Copy, b: Smem<T>, to: UseAcc<Tmem<f32>>) {
        let (passes, width) = (self.roles.config.passes(), self.roles.config.width());
        for pass in 0..passes {
            if passes == 1 || work.pass == pass {
                async_dot(a, subslice(b, pass * width, width), to);
            }
        }
    }

    fn compute(self, id: I32) {
        let tiles = self.roles.tiles;
        let (mut warpgroup, mut gradients) = (self.roles.warpgroup(id), self.gradients.producer());
        for work in tiles.each() {
            for step in Steps::new(tiles.rules, work).each() {
                local_store(
                    self.gradient_parts[id],
                    self.roles.differentiate(&mut warpgroup, step),
                );
                gradients.claim().publish();
            }
        }
    }
}

/// Fills the one slot of `to` with `a` times the transpose of `b`.
pub(super) fn product<T: Half>(a: Smem<T>, b: Smem<T>, to: Ring<Buffers<f32, Tensor>>) {
    let slot = to.producer().claim();
    async_dot(a, local_trans(b), slot.use_acc(false));
    slot.commit();
}
