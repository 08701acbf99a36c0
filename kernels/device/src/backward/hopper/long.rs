//! Plain attention on *long keys*, of 192 with values of 128: each warpgroup takes 64 of a tile's keys.
//!
//! In [`wide`](super::wide) such heads wait for L2, which must add dQ for each 64 keys. This is the
//! schedule of [`narrow`](super::narrow), with three changes to make room:
//!
//! - dK and dV leave a warpgroup the registers for Sᵀ or dPᵀ, but not both. So dPᵀ follows Pᵀ, and dSᵀ
//!   is made from the rounded Pᵀ.
//! - dQ has a third panel, which the first warpgroup computes between those two.
//! - Shared memory holds one tile of K, so a tile's last dQ cannot wait for the next tile's first step.
//!   What that step computes of dQ is dropped.

use tlx::*;

use super::exchange::{Ends, Exchange};
use super::{Cursors, ROWS, Roles, SLOT, WARPGROUPS, fill_with_dq};
use crate::Variant;
use crate::backward::Step;
use crate::backward::dims::PANEL;

/// Where the third panel starts.
const THIRD: usize = WARPGROUPS * PANEL;

#[derive(Clone, Copy)]
struct Pipeline<T: Half, V> {
    roles: Roles<T, V>,
    exchange: Exchange<T>,
}

#[derive(State)]
struct Warpgroup<T: Half> {
    id: I32,
    cursors: Cursors<T>,
    dscores: Ends<T>,
}

/// All of a tile's K, and a warpgroup's rows of its V.
#[derive(Clone, Copy, State)]
struct KeyTile<T: Half> {
    k: Smem<T>,
    v: Smem<T>,
}

/// dK and dV.
type Sums = [Tile<f32>; 2];

#[tlx::device]
pub(super) fn run<T: Half, V: Variant>(roles: Roles<T, V>) {
    let pipeline = Pipeline { roles, exchange: Exchange::new(ROWS) };
    async_tasks(|| {
        roles.start_helpers(|| roles.load(roles.keys.producer()), || pipeline.store());
        let compute = async_task("compute").warps(4).recompute_indices(true);
        compute.replicate_shared(WARPGROUPS, |id| pipeline.compute(id));
    });
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    fn compute(self, id: I32) {
        let (roles, cursors) = (self.roles, self.roles.cursors(id));
        let _ = cursors.statistics.peek();
        let mut warpgroup = Warpgroup { id, cursors, dscores: self.exchange.ends(id) };
        for work in roles.tiles.follow() {
            warpgroup.dscores.skip();
            let (k, v) = (warpgroup.cursors.keys.wait(), warpgroup.cursors.values.wait());
            let mut sums = roles.config.columns().map(|columns| zeros([ROWS, columns]));
            for step in roles.steps(work) {
                sums = self.step(&mut warpgroup, KeyTile { k: *k, v: *v }, step, sums);
            }
            v.release();
            warpgroup.third_panel(*k);
            let dq = async_dot_wait(0, warpgroup.own_panel(*k));
            k.release();
            warpgroup.cursors.stage_dq(dq);
            warpgroup.cursors.stage(sums[1].to());
            warpgroup.cursors.stage((sums[0] * roles.tiles.problem.scale).to());
        }
        warpgroup.cursors.results.acquire().publish();
    }

    /// Takes a block of queries, and computes the warpgroup's part of the step before's dQ.
    fn step(
        self,
        warpgroup: &mut Warpgroup<T>,
        tile: KeyTile<T>,
        step: Step,
        [dk, dv]: Sums,
    ) -> Sums {
        let (q, dout) = (warpgroup.cursors.queries.claim(), warpgroup.cursors.douts.claim());
        let ((shifts, deltas), id) = (*warpgroup.cursors.statistics.claim(), warpgroup.id);
        let scores =
            async_dot(tile.k.part(0, WARPGROUPS, id), local_trans(*q), zeros([ROWS, ROWS]));
        let mask = self.roles.tiles.mask(step.work, id * ROWS, ROWS).without_invariants();
        let probs =
            mask.weigh::<T>(async_dot_wait(0, scores), step.block, || local_load(shifts), 0);
        // Otherwise the weights would stay in `f32` too.
        let probs = opaque(probs.rounded);
        let dv = async_dot(probs, *dout, dv);
        warpgroup.third_panel(tile.k);

        let start = local_load(deltas).broadcast_to([ROWS, ROWS]);
        let (dv, differences) =
            async_dot_wait(0, (dv, async_dot(tile.v, local_trans(*dout), start)));
        let dscores = (probs.to::<f32>() * differences).to::<T>();
        let dq = warpgroup.own_panel(tile.k);
        let dk = async_dot(dscores, *q, dk);
        let (slot, shared) =
            (warpgroup.cursors.results.acquire(), warpgroup.dscores.write(dscores));
        let _ = warpgroup.cursors.statistics.peek();
        fill_with_dq(slot, async_dot_wait(1, dq));
        shared.publish();
        let dk = async_dot_wait(0, dk);
        q.release();
        [dk, dv]
    }

    /// The slots that are dropped also tell that the warpgroups have read the next tile's message.
    fn store(self) {
        let (roles, mut outbox) = (self.roles, self.roles.outbox());
        let (dk, dv) = (roles.tensors.dk, roles.tensors.dv);
        outbox.drop_next();
        for work in roles.tiles.each() {
            outbox.slots[0].wait().release();
            for step in roles.steps(work) {
                roles.send_dq(&mut outbox, step, &[(0, 0, THIRD), (0, 0, 0), (1, 0, PANEL)]);
            }
            for (to, column, columns) in [(dv, 0, SLOT), (dk, 0, SLOT), (dk, SLOT, PANEL)] {
                for id in 0..WARPGROUPS {
                    roles.store(&mut outbox, work, (to, columns), (id, id * ROWS, column));
                }
            }
            outbox.drop_next();
        }
    }
}

#[tlx::device]
impl<T: Half> Warpgroup<T> {
    /// Starts its panel of the step before's dQ = dS K.
    fn own_panel(&mut self, k: Smem<T>) -> InFlight {
        let k = subslice(k, 0, THIRD).part(1, WARPGROUPS, self.id);
        async_dot(local_trans(*self.dscores.both.wait()), k, zeros([ROWS, PANEL]))
    }

    /// Computes the third and hands it on, if this is the first warpgroup.
    fn third_panel(&mut self, k: Smem<T>) {
        if self.id == 0 {
            let (dscores, k) = (*self.dscores.both.peek(), subslice(k, THIRD, PANEL));
            let dq = async_dot(local_trans(dscores), k, zeros([ROWS, PANEL]));
            self.cursors.stage_dq(async_dot_wait(0, dq));
        }
    }
}
