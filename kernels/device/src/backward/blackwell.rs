//! Attention backward on sm_100a, with 128 keys to a CTA.
//!
//! | Role         | Warps | Work                                                |
//! |--------------|-------|-----------------------------------------------------|
//! | `schedule`   | 1     | claims tiles, and passes turns on                   |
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
//! Above a head dim of 128, dK and dV would fill tensor memory. Each tile then takes a pass for
//! each 128 columns of the gradients, in blocks of 64 queries. At 512, every step loads all four
//! operands anew: first the chunk that only starts Sᵀ and dPᵀ, and then the one with those columns.

use tlx::*;

use super::blackwell_roles::{BlackwellConfig, KEYS, Roles, WARPGROUP_QUERIES, WIDEST};
use super::dims::{CHUNK, padded};
use super::{QuerySums, Steps, Tensors};
use crate::interleaving::Interleaving;
use crate::problem::Span;
use crate::work::Work;
use crate::{Problem, Schedule, Variant};

/// Attention backward for Blackwell.
#[tlx::kernel]
pub fn blackwell<T: Half, V: Variant>(
    config: &BlackwellConfig,
    tensors: Tensors<T>,
    sums: QuerySums,
    interleaving: Interleaving,
    problem: Problem,
    variant: V,
    schedule: Schedule,
) {
    let (stages, block) = (config.stages, config.queries());
    let [k_width, v_width] = config.dims().map(|dim| padded(dim / config.chunks()));
    let gradients = local_alloc([KEYS, block], 1);
    let pipeline = Pipeline {
        roles: Roles::new(*config, (tensors, sums, interleaving), (problem, variant, schedule)),
        keys: Ring::new(local_alloc([KEYS, k_width], stages[0]), 1),
        values: Ring::new(local_alloc([KEYS, v_width], stages[1]), 1),
        queries: Ring::new(local_alloc([block, k_width], stages[2]), 1),
        douts: Ring::new(local_alloc([block, v_width], stages[3]), 1),
        gradients: Ring::with_producers(gradients, config.warpgroups(), 1),
        gradient_parts: gradients.reuse([KEYS, WARPGROUP_QUERIES], config.warpgroups()),
    };
    let load = || if config.chunks() > 1 { pipeline.load_chunks() } else { pipeline.load() };
    pipeline.roles.start(load, || pipeline.mma(), |id| pipeline.compute(id));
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

type Slot<T> = FullSlot<Buffers<T>>;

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

    fn load_chunks(self) {
        let Roles { tensors: Tensors { q, k, v, dout, .. }, tiles, .. } = self.roles;
        let [mut keys, mut values, mut queries, mut douts] =
            [self.keys, self.values, self.queries, self.douts].map(Ring::producer);
        for work in tiles.each() {
            let own = work.pass / (CHUNK / WIDEST) * CHUNK;
            for step in Steps::new(tiles.rules, work).each() {
                let at = |span: Span, column: I32| span.at(step.row(), column);
                for column in [CHUNK - own, own] {
                    keys.load(k, work.k.at(work.first, column));
                    queries.load(q, at(step.q(), column));
                }
                for column in [CHUNK - own, own] {
                    values.load(v, work.k.at(work.first, column));
                    douts.load(dout, at(step.dout(), column));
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
        let ([head_dim, value_dim], is_chunked) = (config.dims(), config.chunks() > 1);
        for work in tiles.each() {
            let kept_k = (!is_chunked).then(|| keys.wait());
            let score = |keys: &mut Consumer<_>, queries: &mut Consumer<_>| {
                multiply((keys, kept_k), queries, head_dim, scores)
            };
            let mut next = score(&mut keys, &mut queries);
            let (kept_v, dv) = ((!is_chunked).then(|| values.wait()), dv.claim());
            for step in Steps::new(tiles.rules, work).each() {
                let ((k, q), dq) = (next, dq.acquire());
                let (v, dout) = multiply((&mut values, kept_v), &mut douts, value_dim, dprobs);
                if step.is_last() | is_chunked {
                    v.commit();
                }
                for warpgroup in 0..config.warpgroups() {
                    let rows = dout.slice(
                        [warpgroup * WARPGROUP_QUERIES, 0],
                        [WARPGROUP_QUERIES, dout.shape()[1]],
                    );
                    let adds = !step.is_first() | (warpgroup > 0);
                    self.dot(work, *probs.wait(), (rows, value_dim), (*dv, adds));
                }
                dout.commit();
                if step.is_last() {
                    dv.commit();
                } else if looks_ahead {
                    next = score(&mut keys, &mut queries);
                }
                let dscores = *gradients.wait();
                self.dot(work, local_trans(dscores), (*k, head_dim), (*dq, val(false)));
                dq.commit();
                if step.is_last() | is_chunked {
                    k.commit();
                }
                // Until the tile ends, this waits for the same phase.
                self.dot(work, dscores, (*q, head_dim), (*dk.clone().acquire(), !step.is_first()));
                q.commit();
                if !looks_ahead && !step.is_last() {
                    next = score(&mut keys, &mut queries);
                }
            }
            dk.claim().commit();
        }
    }

    /// `a` times those of the `dim` columns of `b` that belong to the tile's pass. TMA clips whatever
    /// lies beyond them in `to`.
    fn dot(
        self,
        work: Work,
        a: impl LeftOperand<T, ()> + Copy,
        (b, dim): (Smem<T>, usize),
        (to, adds): (Tmem<f32>, Bool),
    ) {
        for pass in 0..dim.div_ceil(WIDEST) {
            if self.roles.config.passes() == 1 || work.pass == pass {
                let columns = WIDEST.min(dim - pass * WIDEST);
                let b = subslice(b, pass * WIDEST % CHUNK, columns);
                async_dot(a, b, subslice(to, 0, columns).use_acc(adds));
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

/// Fills the one slot of `to` with the products of a tile's rows and the next block's, over `dim`
/// columns. Gives the slots of both. Unless the tile's is `kept`, each comes in two chunks.
fn multiply<T: Half>(
    (tile, kept): (&mut Consumer<Buffers<T>>, Option<Slot<T>>),
    blocks: &mut Consumer<Buffers<T>>,
    dim: usize,
    to: Ring<Buffers<f32, Tensor>>,
) -> (Slot<T>, Slot<T>) {
    let sums = to.producer().claim();
    if let Some(rows) = kept {
        let block = blocks.wait();
        let [a, b] = [rows, block].map(|it| subslice(*it, 0, dim));
        async_dot(a, local_trans(b), sums.use_acc(false));
        sums.commit();
        return (rows, block);
    }
    let other = [tile.wait(), blocks.wait()];
    async_dot(*other[0], local_trans(*other[1]), sums.use_acc(false));
    other.into_iter().for_each(FullSlot::commit);
    let (rows, block) = (tile.wait(), blocks.wait());
    async_dot(*rows, local_trans(*block), *sums);
    sums.commit();
    (rows, block)
}
