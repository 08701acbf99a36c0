//! Most head dims above 128, where dK or dV of 64 keys fills up to half of a warpgroup's registers. At 128
//! it serves the variants that need the most of those.
//!
//! | Warpgroup | Computes                     | Keeps |
//! |-----------|------------------------------|-------|
//! | `weights` | Sᵀ = K Qᵀ, and Pᵀ from it    | dV    |
//! | `dscores` | dPᵀ = V dOᵀ, and dSᵀ from it | dK    |
//!
//! Pᵀ and dSᵀ pass between them through shared memory, and each computes some columns of dQ. That
//! is up to two slots' worth, of which the second leaves during the next step. dQ is computed a step
//! late, so that `weights` never waits for `dscores`, and one's arithmetic runs under the other's products.
//!
//! At 512 a tile takes two passes, each for one chunk of the gradients' columns. Every step then loads
//! all four operands anew: first the other chunk, which only starts Sᵀ and dPᵀ, and then its own.

use tlx::*;

use super::{Cursors, ROWS, Roles, SLOT};
use crate::Variant;
use crate::backward::Step;
use crate::backward::dims::PANEL;
use crate::backward::slices::Slice;
use crate::registers::Thrift;
use crate::resident::Resident;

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
    /// With dropout or a variant's own normaliser, `dP` has factors of its own. Those of `delta` follow.
    TwoFactors(D),
    /// Sᵀ, for a variant that learns. Both warpgroups then weigh it.
    Scores(S),
}

type Rings<T> = Handover<Ring<Buffers<T>>, Ring<(Buffers<T>, Buffers<T>)>, Ring<Buffers<f32>>>;

impl<F, D, S> Handover<F, D, S> {
    fn map<A, B, C>(self, a: fn(F) -> A, b: fn(D) -> B, c: fn(S) -> C) -> Handover<A, B, C> {
        match self {
            Self::Factors(ring) => Handover::Factors(a(ring)),
            Self::TwoFactors(ring) => Handover::TwoFactors(b(ring)),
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
    panels: usize,
    /// Whether the second slot of dQ waits for the next step.
    holds: bool,
    /// Whether dQ is computed a step late, which needs K to stay.
    lags: bool,
}

/// The second slot of dQ, and whether it has yet to leave.
type Held = (Tile<f32>, Bool);

/// The K of a warpgroup's dQ, and the left operand of its first product.
#[derive(Clone, Copy, State)]
struct Keys<T: Half> {
    k: FullSlot<Buffers<T>>,
    /// Only `dscores` has it.
    v: Option<FullSlot<Buffers<T>>>,
    left: Resident<T>,
}

#[tlx::device]
pub(super) fn run<T: Half, V: Variant>(roles: Roles<T, V>) {
    let halves = || local_alloc([ROWS, ROWS], 1);
    let probs = match roles.tiles.rules.features {
        it if it.learns => Handover::Scores(Ring::new(local_alloc([ROWS, ROWS], 1), 1)),
        it if it.has_two_factors() => Handover::TwoFactors(Ring::new((halves(), halves()), 1)),
        _ => Handover::Factors(Ring::new(halves(), 1)),
    };
    let dscores = Ring::new(local_alloc([ROWS, ROWS], 2), 2);
    let pipeline = Pipeline { roles, probs, dscores };
    async_tasks(|| {
        roles.start_helpers(|| roles.load(roles.keys.producer()), || pipeline.store());
        let recomputes = roles.config.thrift > Thrift::Usual;
        let warpgroup = |name| async_task(name).warps(4).recompute_indices(recomputes);
        warpgroup("weights").run(|| pipeline.probs());
        warpgroup("dscores").run(|| pipeline.dscores());
    });
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    fn probs(self) {
        let (roles, mut share) = (self.roles, self.share(0));
        let mut shared = self.probs.map(Ring::producer, Ring::producer, Ring::producer);
        for work in roles.tiles.each() {
            let (kept, mask) = (self.start_tile(&mut share, 0), roles.tiles.mask(work, 0, ROWS));
            let (mut dv, mut held) = (zeros([ROWS, roles.config.columns()[1]]), nothing_held());
            for step in roles.steps(work) {
                let (keys, start) = self.start_step(&mut share, 0, kept);
                let q = share.cursors.queries.wait();
                let statistics = share.cursors.statistics.wait();
                let shifts = local_load(statistics.0);
                let scores = keys.left.add_dot(*q, start);
                let (scores, mask) = (async_dot_wait(0, scores), mask.visiting(step.visit()));
                q.release();
                let block = (step.block, ROWS, roles.config.thrift);
                let read = |slice: Slice| (slice.of(scores), slice.load(statistics.0));
                let probs = match &mut shared {
                    Handover::Factors(ring) if roles.registers.works_in_slices => {
                        let slot = ring.acquire();
                        let [probs] = mask.in_slices(block, read, |slice, it| {
                            slice.store(*slot, it.factors.to());
                            [it.rounded]
                        });
                        slot.publish();
                        probs
                    }
                    Handover::Factors(ring) => {
                        let probs = mask.weigh::<T>(scores, step.block, || shifts, 0);
                        let factors = probs.factors.to();
                        ring.acquire().write(factors);
                        probs.rounded
                    }
                    Handover::TwoFactors(ring) => {
                        let slot = ring.acquire();
                        let [probs] = mask.in_slices(block, read, |slice, it| {
                            slice.store(slot.0, it.factors_of_dprobs().to());
                            slice.store(slot.1, it.factors.to());
                            [it.rounded]
                        });
                        slot.publish();
                        probs
                    }
                    Handover::Scores(ring) => {
                        let slot = ring.acquire();
                        slot.write(scores);
                        let read = |slice: Slice| (slice.load(*slot), slice.load(statistics.0));
                        mask.in_slices(block, read, |_, it| [it.rounded])[0]
                    }
                };
                statistics.release();
                let dout = share.cursors.douts.wait();
                let sums = async_dot(probs, *dout, dv);
                (dv, held) = share.end_step(step, (sums, dout), *keys.k, held);
                kept.is_none().then(|| keys.release());
            }
            share.end_tile(kept, held, dv.to());
        }
    }

    fn dscores(self) {
        let (roles, mut share) = (self.roles, self.share(1));
        let mut probs = self.probs.map(Ring::consumer, Ring::consumer, Ring::consumer);
        let mut shared = self.dscores.producer();
        for work in roles.tiles.each() {
            let kept = self.start_tile(&mut share, 1);
            let (mut dk, mut held) = (zeros([ROWS, roles.config.columns()[0]]), nothing_held());
            for step in roles.steps(work) {
                let (keys, start) = self.start_step(&mut share, 1, kept);
                let dout = share.cursors.douts.wait();
                let statistics = share.cursors.statistics.wait();
                let deltas = local_load(statistics.1);
                let multiply = || async_dot_wait(0, keys.left.add_dot(*dout, start));
                let mut share_whole = |dscores: Tile<T>| {
                    shared.acquire().write(dscores);
                    dscores
                };
                let dscores = match &mut probs {
                    Handover::Factors(ring) => {
                        let differences = multiply() + deltas;
                        dout.release();
                        statistics.release();
                        share_whole((ring.wait().read().to::<f32>() * differences).to::<T>())
                    }
                    Handover::TwoFactors(ring) => {
                        let dprobs = multiply();
                        dout.release();
                        let (slot, wide) =
                            (ring.wait(), |view| local_load::<T, _>(view).to::<f32>());
                        let dscores = wide(slot.0).mul_add(dprobs, wide(slot.1) * deltas);
                        slot.release();
                        statistics.release();
                        share_whole(dscores.to())
                    }
                    Handover::Scores(ring) => {
                        let whole = (!roles.registers.multiplies_slices).then(multiply);
                        whole.inspect(|_| dout.release());
                        let dprobs = |slice: Slice| match whole {
                            Some(all) => slice.of(all),
                            None => async_dot_wait(0, keys.left.dot(slice.rows(*dout))),
                        };
                        let mask = roles.tiles.mask(work, 0, ROWS).visiting(step.visit());
                        let (scores, slot) = (ring.wait(), shared.acquire());
                        // Each slice leaves at once, and its registers are free for the next.
                        mask.in_slices::<T, 0>(
                            (step.block, ROWS, roles.config.thrift),
                            |slice| (slice.load(*scores), slice.load(statistics.0)),
                            |slice, it| {
                                let deltas = slice.load(statistics.1);
                                slice.store(*slot, it.dscores(dprobs(slice), deltas));
                                []
                            },
                        );
                        whole.is_none().then(|| dout.release());
                        scores.release();
                        statistics.release();
                        slot.publish();
                        local_load(*slot)
                    }
                };
                let q = share.cursors.queries.wait();
                let sums = async_dot(dscores, *q, dk);
                (dk, held) = share.end_step(step, (sums, q), *keys.k, held);
                kept.is_none().then(|| keys.release());
            }
            share.end_tile(kept, held, (dk * roles.tiles.problem.scale).to());
        }
    }

    fn keys(self, share: &mut Share<T>, id: usize) -> Keys<T> {
        let (k, v) = (share.cursors.keys.wait(), (id == 1).then(|| share.cursors.values.wait()));
        Keys { k, v, left: self.roles.resident(id, *v.unwrap_or(k)) }
    }

    /// The keys of all steps, unless each has its own.
    fn start_tile(self, share: &mut Share<T>, id: usize) -> Option<Keys<T>> {
        (self.roles.config.passes() == 1).then(|| self.keys(share, id))
    }

    /// The keys of a step, and what the other chunk adds to the warpgroup's first product.
    fn start_step(
        self,
        share: &mut Share<T>,
        id: usize,
        kept: Option<Keys<T>>,
    ) -> (Keys<T>, Tile<f32>) {
        if let Some(keys) = kept {
            return (keys, zeros([ROWS, ROWS]));
        }
        let blocks = [share.cursors.queries.wait(), share.cursors.douts.wait()];
        let other = self.keys(share, id);
        let start = async_dot_wait(0, other.left.dot(*blocks[id]));
        blocks.into_iter().for_each(FullSlot::release);
        other.release();
        (self.keys(share, id), start)
    }

    /// The first column of a warpgroup's dQ, and its panels.
    fn columns_of(self, id: usize) -> (usize, usize) {
        let all = self.roles.config.widths()[0] / PANEL;
        let [k_columns, v_columns] = self.roles.config.columns();
        let first = if v_columns < k_columns { all.div_ceil(2) } else { all / 2 };
        if id == 0 { (0, first) } else { (first * PANEL, all - first) }
    }

    fn share(self, id: usize) -> Share<T> {
        let (column, panels) = self.columns_of(id);
        Share {
            cursors: self.roles.cursors(id),
            dscores: self.dscores.consumer(),
            column,
            panels,
            holds: self.roles.registers.holds_dq && panels > 1,
            lags: self.roles.config.passes() == 1,
        }
    }

    fn store(self) {
        let (roles, mut outbox) = (self.roles, self.roles.outbox());
        let corners = [(0, 0), (1, 0), (0, 1), (1, 1)].into_iter().filter_map(|(id, panel)| {
            let (column, panels) = self.columns_of(id);
            (panel < panels).then_some((id, 0, column + panel * PANEL))
        });
        let (corners, [k_columns, v_columns]) = (Vec::from_iter(corners), roles.config.columns());
        let results = [(0, roles.tensors.dv, v_columns), (1, roles.tensors.dk, k_columns)];
        for work in roles.tiles.each() {
            for step in roles.steps(work) {
                roles.send_dq(&mut outbox, step, &corners);
            }
            for column in [0, SLOT] {
                for (id, to, columns) in results.into_iter().filter(|it| column < it.2) {
                    roles.store(&mut outbox, work, (to, columns - column), (id, 0, column));
                }
            }
        }
    }
}

#[tlx::device]
impl<T: Half> Share<T> {
    /// Computes the dQ that is due. Gives the warpgroup's `sums`, whose operand `block` it releases,
    /// and the part of dQ that is now held.
    fn end_step(
        &mut self,
        step: Step,
        (sums, block): (InFlight, FullSlot<Buffers<T>>),
        k: Smem<T>,
        held: Held,
    ) -> (Tile<f32>, Held) {
        let end = |pending: usize| {
            let sums = async_dot_wait(pending, sums);
            block.release();
            sums
        };
        if self.lags && step.is_first() {
            (end(0), nothing_held())
        } else {
            self.query_gradient(k, held, || end(1))
        }
    }

    /// Stages what is `held`, and computes the dQ of the next dSᵀ. `meanwhile` runs under its product.
    fn query_gradient<R>(
        &mut self,
        k: Smem<T>,
        held: Held,
        meanwhile: impl Fn() -> R,
    ) -> (R, Held) {
        self.stage_held(held);
        let dscores = self.dscores.wait();
        let column = self.column;
        let product = |at: usize, width: usize| {
            let columns = k.slice([0, column + at], [ROWS, width]);
            async_dot(local_trans(*dscores), columns, zeros([ROWS, width]))
        };
        let dq = product(0, if self.holds { 2 * PANEL } else { PANEL });
        let result = meanwhile();
        let mut dq = async_dot_wait(0, dq);
        if !self.holds && self.panels > 1 {
            self.cursors.stage_dq(dq);
            dq = async_dot_wait(0, product(PANEL, PANEL));
        }
        dscores.release();
        self.cursors.stage_dq(dq.slice([0, 0], [ROWS, PANEL]));
        let held = if self.holds {
            (dq.slice([0, PANEL], [ROWS, PANEL]), val(true))
        } else {
            nothing_held()
        };
        (result, held)
    }

    fn stage_held(&mut self, (dq, is_due): Held) {
        if self.holds && is_due {
            self.cursors.stage_dq(dq);
        }
    }

    fn end_tile(&mut self, kept: Option<Keys<T>>, mut held: Held, sums: Tile<T>) {
        if let Some(keys) = kept {
            if self.lags {
                held = self.query_gradient(*keys.k, held, || ()).1;
            }
            keys.release();
        }
        self.stage_held(held);
        self.cursors.stage(sums);
    }
}

impl<T: Half> Keys<T> {
    fn release(self) {
        self.k.release();
        self.v.into_iter().for_each(FullSlot::release);
    }
}

fn nothing_held() -> Held {
    (zeros([ROWS, PANEL]), val(false))
}
