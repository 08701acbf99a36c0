//! MXFP8 attention backward on sm_100a. Its roles are those of [`blackwell`](super::blackwell()).
//!
//! Q, K and dO each enter two products, once along each axis. They come with a scale for each square
//! of 32 by 32, packed both ways, so one copy of their data serves both; dSᵀ is quantised likewise.
//!
//! Scales need tensor memory too. So Sᵀ takes turns with dPᵀ and dQ in the same columns, and leaves
//! its own to Pᵀ and the scales. The order of issue is dPᵀ, dV, the next step's Sᵀ, dK, dQ: the
//! exponentials run under the last two and the next dPᵀ, and dSᵀ is computed under dV and Sᵀ. In a
//! tile's last step dQ has no Sᵀ to wait for, and goes before dK, as the drain takes them.

use tlx::*;

use super::blackwell_roles::{BlackwellConfig, KEYS, Roles, Sums, WARPGROUP_QUERIES};
use super::{QuerySums, Steps, Tensors};
use crate::interleaving::Interleaving;
use crate::low_precision::gradients::{Centres, TileCentres};
use crate::low_precision::packed::{self, HEAD_DIM, RUN};
use crate::problem::{Side, Span};
use crate::work::Work;
use crate::{Plain, Problem, Schedule};

/// The queries of a step.
const QUERIES: usize = 128;

/// The packed scales of a tensor, for products along each of its axes.
#[derive(Clone, Copy, Parameter)]
struct Scales {
    head_dim_scales: Desc<e8m0>,
    sequence_scales: Desc<e8m0>,
}

#[derive(Clone, Copy, Parameter)]
struct AllScales {
    q: Scales,
    k: Scales,
    v_head_dim_scales: Desc<e8m0>,
    dout: Scales,
}

/// Matrices, with the scales of their rows and those of their columns.
type Squares = (Buffers<e4m3>, Buffers<e8m0>, Buffers<e8m0>);

/// MXFP8 attention backward for Blackwell.
#[tlx::kernel]
pub fn mxfp8(
    tensors: Tensors<bf16, e4m3>,
    sums: QuerySums,
    interleaving: Interleaving,
    scales: AllScales,
    centres: Centres,
    problem: Problem,
    schedule: Schedule,
) {
    let mut roles = Roles::new(
        BlackwellConfig::new(HEAD_DIM),
        (tensors, sums, interleaving),
        (problem, Plain, schedule),
    );
    roles.tiles = roles.tiles.with_sequences();
    let ([spare, turns], warpgroups) = (roles.parts.0, roles.config.warpgroups());
    let data = |stages| local_alloc([KEYS, HEAD_DIM], stages);
    let squares = |stages| (data(stages), packed::buffers(stages), packed::buffers(stages));
    let probs = spare.reuse([KEYS, QUERIES], 1);
    let gradients = squares(1);
    let pipeline = Pipeline {
        roles,
        scales,
        centres,
        keys: Ring::new(squares(2), 1),
        values: Ring::new((data(2), packed::buffers(2)), 1),
        queries: Ring::new(squares(3), 1),
        douts: Ring::new(squares(2), 1),
        products: turns.reuse([KEYS, QUERIES], 1),
        probs: Ring::with_producers(probs, warpgroups, 1),
        weight_parts: spare.reuse([KEYS, WARPGROUP_QUERIES], warpgroups),
        weight_scales: packed::buffers(1),
        gradients: Ring::with_producers(gradients, warpgroups, 1),
        placed: std::array::from_fn(|product| {
            [0, 4].map(|at| spare.overlay([KEYS, 4], 8 * product + at))
        }),
    };
    roles.start(|| pipeline.load(), || pipeline.mma(), |id| pipeline.compute(id));
}

#[derive(Clone, Copy)]
struct Pipeline {
    roles: Roles<bf16, Plain, e4m3>,
    scales: AllScales,
    centres: Centres,
    keys: Ring<Squares>,
    values: Ring<(Buffers<e4m3>, Buffers<e8m0>)>,
    queries: Ring<Squares>,
    douts: Ring<Squares>,
    /// Sᵀ and dPᵀ in turn, for which the rings of `roles` signal.
    products: Sums,
    /// Pᵀ, and each warpgroup's part of it.
    probs: Ring<Buffers<e4m3, Tensor>>,
    weight_parts: Buffers<e4m3, Tensor>,
    weight_scales: Buffers<e8m0>,
    /// dSᵀ.
    gradients: Ring<Squares>,
    /// The scales of both operands of each product, in the second stage of these.
    placed: [[Buffers<e8m0, Tensor>; 2]; 5],
}

#[tlx::device]
impl Pipeline {
    fn load(self) {
        let (Roles { tensors, tiles, .. }, scales) = (self.roles, self.scales);
        let [mut keys, mut queries, mut douts] =
            [self.keys, self.queries, self.douts].map(Ring::producer);
        let (mut values, Problem { q, k, .. }) = (self.values.producer(), tiles.problem);
        for work in tiles.each() {
            scales.k.load(keys.acquire(), tensors.k, work, (k, work.k, work.first));
            let at = (work.k.at(work.first, 0), packed::at(k, work, work.k, work.first));
            // V is done with before K is.
            values.claim().load((tensors.v, scales.v_head_dim_scales), at);
            for step in Steps::new(tiles.rules, work).each() {
                scales.q.load(queries.acquire(), tensors.q, work, (q, step.q(), step.row()));
                scales.dout.load(douts.acquire(), tensors.dout, work, (q, step.dout(), step.row()));
            }
        }
    }

    fn mma(self) {
        let (Roles { tiles, scores, dprobs, dq, dv, dk, .. }, to) = (self.roles, self.products[0]);
        let [mut keys, mut queries, mut douts, mut gradients] =
            [self.keys, self.queries, self.douts, self.gradients].map(Ring::consumer);
        let [mut scores, mut dprobs, mut dq, mut dv, mut dk] =
            [scores, dprobs, dq, dv, dk].map(Ring::producer);
        let (mut values, mut probs) = (self.values.consumer(), self.probs.consumer());
        // Waits until a ring's latest product has been read.
        let await_read = |ring: &Producer<Sums>| _ = ring.clone().acquire();
        for work in tiles.each() {
            let k = keys.wait();
            let score = |queries: &mut Consumer<Squares>, scores: &mut Producer<Sums>| {
                let q = queries.wait();
                self.dot(0, (k.0, k.1), (local_trans(q.0), q.1), to.use_acc(false));
                scores.claim().commit();
                q
            };
            await_read(&dq);
            let (mut next_q, v, dv) = (score(&mut queries, &mut scores), values.wait(), dv.claim());
            await_read(&scores);
            for step in Steps::new(tiles.rules, work).each() {
                let (q, dout, dq, adds) = (next_q, douts.wait(), dq.acquire(), !step.is_first());
                self.dot(1, *v, (local_trans(dout.0), dout.1), to.use_acc(false));
                dprobs.claim().commit();
                self.dot(
                    2,
                    (*probs.wait(), self.weight_scales[0]),
                    (dout.0, dout.2),
                    dv.use_acc(adds),
                );
                dout.commit();
                if step.is_last() {
                    dv.commit();
                } else {
                    await_read(&dprobs);
                    next_q = score(&mut queries, &mut scores);
                }
                let ds = gradients.wait();
                let add_to_dk = |dk: &Producer<Sums>| {
                    self.dot(3, (ds.0, ds.1), (q.0, q.2), dk.clone().acquire().use_acc(adds));
                    q.commit();
                };
                if !step.is_last() {
                    add_to_dk(&dk);
                }
                await_read(&scores);
                self.dot(4, (local_trans(ds.0), ds.2), (k.0, k.2), dq.use_acc(false));
                dq.commit();
                if step.is_last() {
                    add_to_dk(&dk);
                }
            }
            k.commit();
            dk.claim().commit();
        }
    }

    /// Issues one of a step's five products.
    fn dot(
        self,
        product: usize,
        (a, a_scales): (impl LeftOperand<e4m3, ()>, Smem<e8m0>),
        (b, b_scales): (Smem<e4m3>, Smem<e8m0>),
        to: UseAcc<Tmem<f32>>,
    ) {
        let [of_a, of_b] = self.placed[product].map(|buffers| buffers[1]);
        tmem_copy(a_scales, of_a);
        tmem_copy(b_scales, of_b);
        async_dot_scaled(a, of_a, b, of_b, to);
    }

    fn compute(self, id: I32) {
        let (Roles { tiles, parts: ([_, parts], [shifts, deltas]), .. }, runs) =
            (self.roles, WARPGROUP_QUERIES / RUN);
        let [mut scores, mut dprobs] = [self.roles.scores, self.roles.dprobs].map(Ring::consumer);
        let (mut probs, mut gradients) = (self.probs.producer(), self.gradients.producer());
        let (mut statistics, warpgroups) = (self.roles.statistics.ring.consumer(), parts.stages());
        let read = |slot: FullSlot<Sums>| {
            let tile = local_load(parts[id]);
            slot.release();
            tile
        };
        let (places, turned) =
            (packed::places(id * runs, runs), packed::transposed_places(id * runs, runs));
        for work in tiles.each() {
            let centres = TileCentres::new(self.centres, tiles.problem, work);
            for step in Steps::new(tiles.rules, work).each() {
                let (slot, offset) = (statistics.wait(), id * WARPGROUP_QUERIES);
                let part = slot.index() * warpgroups + id;
                let (mask, shifts) = (tiles.mask(work, 0, KEYS), || local_load(shifts[part]));
                let products = centres.scores(read(scores.wait()), step.q(), step.row() + offset);
                let p =
                    mask.weigh::<bf16>(products, step.block * warpgroups + id, shifts, 0).factors;
                let (data, scales) = to_mxfp8_block(p);
                local_store(self.weight_parts[id], data);
                scatter(self.weight_scales[0], scales, places);
                probs.claim().publish();
                let dp = centres.dprobs(read(dprobs.wait()), step.dout(), step.row() + offset);
                let ds = p * (dp + local_load(deltas[part]));
                slot.release();
                let ((data, scales), slot) = (to_mxfp8_32x32_block(ds), gradients.claim());
                for warpgroup in 0..warpgroups {
                    if id == warpgroup {
                        local_store(
                            subslice(slot.0, warpgroup * WARPGROUP_QUERIES, WARPGROUP_QUERIES),
                            data,
                        );
                    }
                }
                scatter(slot.1, scales, places);
                scatter(slot.2, scales, turned);
                slot.publish();
                centres.add_masses(ds, step.row() + offset, step.statistics() + offset);
            }
        }
    }
}

impl Scales {
    fn load(
        self,
        slot: EmptySlot<Squares>,
        data: Desc<e4m3>,
        work: Work,
        block: (Side, Span, I32),
    ) {
        let (side, span, row) = block;
        let at = packed::at(side, work, span, row);
        slot.load((data, self.head_dim_scales, self.sequence_scales), (span.at(row, 0), at, at));
    }
}

fn scatter(to: Smem<e8m0>, scales: Tile<e8m0>, places: Tile<i32>) {
    let count = [scales.shape().elements()];
    local_scatter(
        local_reshape(to, [packed::BYTES]),
        scales.reshape(count),
        places.reshape(count),
        0,
    );
}
