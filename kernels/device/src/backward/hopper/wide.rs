//! A head dim of 256, where dK or dV of 64 keys fills half of a warpgroup's registers.
//!
//! | Warpgroup | Computes                     | Keeps |
//! |-----------|------------------------------|-------|
//! | `weights` | Sᵀ = K Qᵀ, and Pᵀ from it    | dV    |
//! | `dscores` | dPᵀ = V dOᵀ, and dSᵀ from it | dK    |
//!
//! Pᵀ and dSᵀ pass between them through shared memory, and each computes half the columns of dQ. That
//! is two slots' worth, of which the second leaves during the next step.

use tlx::*;

use super::{Cursors, ROWS, Roles};
use crate::Variant;
use crate::backward::Step;
use crate::backward::probs::Slice;

/// The columns of dQ that a warpgroup computes.
const HALF: usize = 2 * ROWS;

#[derive(Clone, Copy)]
struct Pipeline<T: Half, V> {
    roles: Roles<T, V>,
    probs: Rings<T>,
    dscores: Ring<Buffers<T>>,
}

/// What `weights` hands to `dscores`. Each is a ring, or an end of one.
#[derive(Clone, Copy, State)]
enum Handover<F, D, S> {
    /// What turns `dP - delta` into dSᵀ: Pᵀ, times the variant's slope.
    Factors(F),
    /// With dropout, `dP` has factors of its own. Those of `delta` follow.
    Dropped(D),
    /// Sᵀ, for a variant that learns. Both warpgroups then weigh it.
    Scores(S),
}

type Rings<T> = Handover<Ring<Buffers<T>>, Ring<(Buffers<T>, Buffers<T>)>, Ring<Buffers<f32>>>;

impl<F, D, S> Handover<F, D, S> {
    fn map<A, B, C>(self, a: fn(F) -> A, b: fn(D) -> B, c: fn(S) -> C) -> Handover<A, B, C> {
        match self {
            Self::Factors(ring) => Handover::Factors(a(ring)),
            Self::Dropped(ring) => Handover::Dropped(b(ring)),
            Self::Scores(ring) => Handover::Scores(c(ring)),
        }
    }
}

/// A warpgroup's share of dQ.
#[derive(State)]
struct Share<T: Half> {
    cursors: Cursors<T>,
    dscores: Consumer<Buffers<T>>,
    column: usize,
    /// Whether the second slot of dQ waits for the next step.
    holds: bool,
}

#[tlx::device]
pub(super) fn run<T: Half, V: Variant>(roles: Roles<T, V>) {
    let halves = || local_alloc([ROWS, ROWS], 1);
    let probs = match roles.tiles.rules.features {
        it if it.learns => Handover::Scores(Ring::new(local_alloc([ROWS, ROWS], 1), 1)),
        it if it.drops => Handover::Dropped(Ring::new((halves(), halves()), 1)),
        _ => Handover::Factors(Ring::new(halves(), 1)),
    };
    let dscores = Ring::new(local_alloc([ROWS, ROWS], 1), 2);
    let pipeline = Pipeline { roles, probs, dscores };
    async_tasks(|| {
        roles.start_helpers(|| roles.load(roles.keys.producer()), || pipeline.store());
        async_task("weights").warps(4).run(|| pipeline.probs());
        async_task("dscores").warps(4).run(|| pipeline.dscores());
    });
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    fn probs(self) {
        let (roles, mut share) = (self.roles, self.share(0));
        let mut shared = self.probs.map(Ring::producer, Ring::producer, Ring::producer);
        for work in roles.tiles.each() {
            let (k, mask) = (share.cursors.keys.wait(), roles.tiles.mask(work, 0, ROWS));
            let (mut dv, mut held) = (zeros([ROWS, roles.config.head_dim]), zeros([ROWS, ROWS]));
            for step in roles.steps(work) {
                let q = share.cursors.queries.wait();
                let statistics = share.cursors.statistics.wait();
                let shifts = local_load(statistics.0);
                let scores = async_dot(*k, local_trans(*q), zeros([ROWS, ROWS]));
                let (scores, mask) = (async_dot_wait(0, scores), mask.of_member(step.member));
                q.release();
                let read = |slice: Slice| (slice.of(scores), slice.load(statistics.0));
                let probs = match &mut shared {
                    Handover::Factors(ring) => {
                        let probs = mask.weigh::<T>(scores, step.block, || shifts, 0);
                        let factors = probs.factors.to();
                        ring.acquire().write(factors);
                        probs.rounded
                    }
                    Handover::Dropped(ring) => {
                        let slot = ring.acquire();
                        let [probs] = mask.in_slices((step.block, ROWS), read, |slice, it| {
                            slice
                                .store(slot.0, it.factors * it.dropout.expect("the variant drops"));
                            slice.store(slot.1, it.factors);
                            [it.rounded]
                        });
                        slot.publish();
                        probs
                    }
                    Handover::Scores(ring) => {
                        ring.acquire().write(scores);
                        mask.in_slices((step.block, ROWS), read, |_, it| [it.rounded])[0]
                    }
                };
                statistics.release();
                let dout = share.cursors.douts.wait();
                let sums = async_dot(probs, *dout, dv);
                (dv, held) = share.end_step(step, (sums, dout), *k, held);
            }
            k.release();
            share.end_tile(held, dv.to());
        }
    }

    fn dscores(self) {
        let (roles, mut share) = (self.roles, self.share(1));
        let mut probs = self.probs.map(Ring::consumer, Ring::consumer, Ring::consumer);
        let mut shared = self.dscores.producer();
        for work in roles.tiles.each() {
            let (k, v) = (share.cursors.keys.wait(), share.cursors.values.wait());
            let (mut dk, mut held) = (zeros([ROWS, roles.config.head_dim]), zeros([ROWS, ROWS]));
            for step in roles.steps(work) {
                let dout = share.cursors.douts.wait();
                let statistics = share.cursors.statistics.wait();
                let deltas = local_load(statistics.1);
                let dprobs = async_dot(*v, local_trans(*dout), zeros([ROWS, ROWS]));
                let dprobs = async_dot_wait(0, dprobs);
                let dscores = match &mut probs {
                    Handover::Factors(ring) => {
                        let differences = dprobs + deltas;
                        dout.release();
                        statistics.release();
                        (ring.wait().read().to::<f32>() * differences).to::<T>()
                    }
                    Handover::Dropped(ring) => {
                        dout.release();
                        let (slot, wide) =
                            (ring.wait(), |view| local_load::<T, _>(view).to::<f32>());
                        let dscores = wide(slot.0).mul_add(dprobs, wide(slot.1) * deltas);
                        slot.release();
                        statistics.release();
                        dscores.to()
                    }
                    Handover::Scores(ring) => {
                        dout.release();
                        let mask = roles.tiles.mask(work, 0, ROWS).of_member(step.member);
                        let scores = ring.wait();
                        let [dscores] = mask.in_slices(
                            (step.block, ROWS),
                            |slice| (slice.load(*scores), slice.load(statistics.0)),
                            |slice, it| [it.dscores(slice.of(dprobs), slice.load(statistics.1))],
                        );
                        scores.release();
                        statistics.release();
                        dscores
                    }
                };
                shared.acquire().write(dscores);
                let q = share.cursors.queries.wait();
                let sums = async_dot(dscores, *q, dk);
                (dk, held) = share.end_step(step, (sums, q), *k, held);
            }
            k.release();
            v.release();
            share.end_tile(held, (dk * roles.tiles.problem.scale).to());
        }
    }

    fn share(self, id: usize) -> Share<T> {
        Share {
            cursors: self.roles.cursors(id),
            dscores: self.dscores.consumer(),
            column: id * HALF,
            holds: self.roles.registers.holds_dq,
        }
    }

    fn store(self) {
        let (roles, mut outbox) = (self.roles, self.roles.outbox());
        let corners = [(0, 0, 0), (1, 0, HALF), (0, 0, ROWS), (1, 0, HALF + ROWS)];
        for work in roles.tiles.each() {
            for step in roles.steps(work) {
                roles.send_dq(&mut outbox, step, &corners);
            }
            for column in [0, HALF] {
                roles.store(&mut outbox, work, roles.tensors.dv, (0, 0, column));
                roles.store(&mut outbox, work, roles.tensors.dk, (1, 0, column));
            }
        }
    }
}

#[tlx::device]
impl<T: Half> Share<T> {
    /// Stages the dQ `held` from the step before, and computes this step's. Gives the warpgroup's
    /// `sums`, whose operand `block` it releases, and the part of dQ that is now held.
    fn end_step(
        &mut self,
        step: Step,
        (sums, block): (InFlight, FullSlot<Buffers<T>>),
        k: Smem<T>,
        held: Tile<f32>,
    ) -> (Tile<f32>, Tile<f32>) {
        if self.holds && !step.is_first() {
            self.cursors.stage_dq(held);
        }
        let dscores = self.dscores.wait();
        let column = self.column;
        let product = |at: usize, width: usize| {
            let columns = k.slice([0, column + at], [ROWS, width]);
            async_dot(local_trans(*dscores), columns, zeros([ROWS, width]))
        };
        let dq = product(0, if self.holds { HALF } else { ROWS });
        let sums = async_dot_wait(1, sums);
        block.release();
        let mut dq = async_dot_wait(0, dq);
        if !self.holds {
            self.cursors.stage_dq(dq);
            dq = async_dot_wait(0, product(ROWS, ROWS));
        }
        dscores.release();
        self.cursors.stage_dq(dq.slice([0, 0], [ROWS, ROWS]));
        (sums, if self.holds { dq.slice([0, ROWS], [ROWS, ROWS]) } else { held })
    }

    fn end_tile(&mut self, held: Tile<f32>, sums: Tile<T>) {
        if self.holds {
            self.cursors.stage_dq(held);
        }
        for column in [0, HALF] {
            self.cursors.stage(sums.slice([0, column], [ROWS, HALF]));
        }
    }
}
