//! Head dims up to 128: each warpgroup takes 64 of a tile's keys.
//!
//! A step computes Sᵀ = K Qᵀ and dPᵀ = V dOᵀ. Pᵀ and dSᵀ then feed dV and dK from registers. dSᵀ also
//! goes to shared memory, where both warpgroups' parts meet, and each computes half of dQ from it.
//!
//! That half is computed a step late, so that no warpgroup waits for the other and one's arithmetic
//! runs under the other's products. Likewise a tile's results leave during the first step
//! of the next, one at a time. A CTA's first step finds the results of no tile, which are dropped.
//!
//! Each signal lengthens a step, so a warpgroup sends and awaits few. A step's statistics speak for
//! its Q, its dO and its tile's message, and the release of Q frees dO and the statistics too.
//!
//! Both warpgroups and all steps share one copy of the code. With more, short tiles would spend a
//! quarter of their time waiting for instructions.

use tlx::*;

use super::exchange::{Ends, Exchange};
use super::short::Route;
use super::{Corner, Cursors, ROWS, Roles, WARPGROUPS, fill_with_dq};
use crate::Variant;
use crate::backward::dims::PANEL;
use crate::backward::statistics::Rows;
use crate::backward::{Step, Steps};
use crate::mask::Mask;
use crate::resident::Resident;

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
    /// The LSE and delta of the next step.
    statistics: FullSlot<Rows>,
    /// The K of the step before.
    earlier_k: FullSlot<Buffers<T>>,
    /// Until a tile's first step, those of the tile before.
    dk: Tile<f32>,
    dv: Tile<f32>,
}

/// What a warpgroup holds for a tile.
#[derive(Clone, Copy, State)]
struct KeyTile<T: Half, V> {
    k: FullSlot<Buffers<T>>,
    v: FullSlot<Buffers<T>>,
    /// The warpgroup's rows of both.
    own: [Resident<T>; 2],
    mask: Mask<V>,
}

#[tlx::device]
pub(super) fn run<T: Half, V: Variant>(roles: Roles<T, V>) {
    let pipeline = Pipeline { roles, exchange: Exchange::new(roles.config.queries()) };
    async_tasks(|| {
        roles.start_helpers(|| pipeline.load(), || pipeline.store());
        let compute =
            async_task("compute").warps(4).recompute_indices(roles.registers.recomputes_indices);
        compute.replicate_shared(WARPGROUPS, |id| pipeline.compute(id));
    });
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    fn load(self) {
        let mut keys = self.roles.keys.producer();
        keys.claim().publish();
        self.roles.load(keys);
    }

    fn compute(self, id: I32) {
        let (roles, config) = (self.roles, self.roles.config);
        let (dscores, mut cursors) = (self.exchange.ends(id), roles.cursors(id));
        let (statistics, earlier_k) = (cursors.statistics.wait(), cursors.keys.claim());
        let [dk, dv] = config.columns().map(|columns| zeros([ROWS, columns]));
        let mut warpgroup = Warpgroup { id, cursors, dscores, statistics, earlier_k, dk, dv };
        warpgroup.dscores.skip();
        for work in roles.tiles.follow() {
            let (k, v) = (warpgroup.cursors.keys.wait(), warpgroup.cursors.values.wait());
            let own = [roles.resident(0, k.part(0, WARPGROUPS, id)), roles.resident(1, *v)];
            let tile = KeyTile { k, v, own, mask: roles.tiles.mask(work, id * ROWS, ROWS) };
            let mut steps = Steps::new(roles.tiles.rules, work);
            let (mut is_first, mut has_more) = (val(true), val(true));
            while has_more {
                self.step(&mut warpgroup, tile, steps.item(), is_first);
                steps.advance();
                (is_first, has_more) = (val(false), steps.has_item());
            }
        }
        warpgroup.cursors.stage(warpgroup.dv.to());
        warpgroup.cursors.stage((warpgroup.dk * roles.tiles.problem.scale).to());
        let route = self.route(&warpgroup);
        let dq = async_dot_wait(0, self.query_gradient(&mut warpgroup, route));
        match route {
            None => warpgroup.cursors.stage_dq(dq),
            Some(route) => route.pass_on(dq, &mut warpgroup.cursors),
        }
    }

    /// Takes a block of queries a piece at a time, and computes the
    /// warpgroup's part of the step before's dQ.
    fn step(self, warpgroup: &mut Warpgroup<T>, tile: KeyTile<T, V>, step: Step, is_first: Bool) {
        let (config, cursors) = (self.roles.config, &mut warpgroup.cursors);
        let width = self.roles.registers.queries;
        let pieces = config.queries() / width;
        let (statistics, q, dout) =
            (warpgroup.statistics, cursors.queries.claim(), cursors.douts.claim());
        let (mut dk, mut dv) = (InFlight::from(warpgroup.dk), InFlight::from(warpgroup.dv));
        let (q_rows, dout_rows) =
            (subslice(*q, 0, config.head_dim), subslice(*dout, 0, config.value_dim));
        let rows = |block: Smem<T>, piece: usize| {
            block.slice([piece * width, 0], [width, block.shape()[1]])
        };
        let add = |tile: Tile<T>, block: Smem<T>, piece: usize, sums: InFlight| {
            async_dot(tile, rows(block, piece), sums.use_acc(!is_first | (piece > 0)))
        };
        let mut dscores = Vec::<Tile<T>>::new();
        for piece in 0..pieces {
            if let Some(&before) = dscores.last() {
                dk = add(before, q_rows, piece - 1, dk);
            }
            let [shifts, deltas] =
                [statistics.0, statistics.1].map(|row| subslice(row, piece * width, width));
            let [k, v] = tile.own;
            let (mask, block) = (tile.mask.visiting(step.visit()), step.block * pieces + piece);
            if self.roles.registers.works_in_slices {
                let products = (k.dot(rows(q_rows, piece)), v.dot(rows(dout_rows, piece)));
                let (scores, dprobs) = async_dot_wait(0, products);
                if piece == 0 && is_first {
                    warpgroup.cursors.stage(warpgroup.dv.to());
                }
                let [probs, sliced] = mask.in_slices(
                    (block, width, config.thrift),
                    |slice| (slice.of(scores), slice.load(shifts)),
                    |slice, it| [it.rounded, it.dscores(slice.of(dprobs), slice.load(deltas))],
                );
                dv = add(probs, dout_rows, piece, dv);
                dscores.push(sliced);
            } else {
                // A load that follows products waits until they have all started, so these go first.
                let (shifts, is_folded) = (local_load(shifts), self.roles.registers.folds_delta);
                let start = if is_folded { local_load(deltas) } else { zeros([1, width]) };
                let start = start.broadcast_to([ROWS, width]);
                let scores = k.dot(rows(q_rows, piece));
                let sums = v.add_dot(rows(dout_rows, piece), start);
                if piece == 0 && is_first {
                    // Without this empty wait, ptxas would await both products before it reads dV.
                    async_dot_wait(2, ());
                    warpgroup.cursors.stage(warpgroup.dv.to());
                }
                let probs = mask.weigh::<T>(async_dot_wait(1, scores), block, || shifts, 0);
                let deltas = (!is_folded).then(|| local_load(deltas));
                dv = add(probs.rounded, dout_rows, piece, dv);
                let sums = async_dot_wait(1, sums);
                dscores.push(
                    deltas.map_or_else(|| probs.dscores_of(sums), |it| probs.dscores(sums, it)),
                );
            }
            if piece == 0 && is_first {
                warpgroup.cursors.stage((warpgroup.dk * step.problem.scale).to());
            }
        }

        let route = self.route(warpgroup);
        let dq = self.query_gradient(warpgroup, route);
        let dk = add(dscores[pieces - 1], q_rows, pieces - 1, dk);
        if step.is_last() {
            tile.v.release();
        }
        let staging = route.is_none().then(|| warpgroup.cursors.results.acquire());
        let shared = warpgroup.dscores.write(concat(&dscores, 1));
        // The warpgroup is idle here, but not when the next step starts.
        warpgroup.statistics = warpgroup.cursors.statistics.wait();
        let dq = async_dot_wait(1, dq);
        staging.inspect(|&slot| fill_with_dq(slot, dq));
        route.inspect(|route| route.pass_on(dq, &mut warpgroup.cursors));
        shared.publish();
        if is_first {
            warpgroup.earlier_k.release();
        }
        warpgroup.earlier_k = tile.k;
        (warpgroup.dk, warpgroup.dv) = async_dot_wait(0, (dk, dv));
        q.release();
    }

    /// The route of the step before's dQ, unless it is added to sums.
    fn route(self, warpgroup: &Warpgroup<T>) -> Option<Route> {
        self.roles.finisher().map(|it| it.route(warpgroup.statistics.index(), warpgroup.id))
    }

    /// Starts a warpgroup's part of the step before's dQ = dS K. The warpgroups split the longer side.
    fn query_gradient(self, warpgroup: &mut Warpgroup<T>, route: Option<Route>) -> InFlight {
        let columns = self.roles.config.widths()[0].min(PANEL);
        let start = route.map_or_else(|| zeros([ROWS, columns]), Route::resume);
        let [dscores, k] = [*warpgroup.dscores.both.wait(), *warpgroup.earlier_k].map(|all| {
            if all.shape()[1] > PANEL { all.part(1, WARPGROUPS, warpgroup.id) } else { all }
        });
        async_dot(local_trans(dscores), k, start)
    }

    fn query_corner(self, id: usize) -> Corner {
        if self.roles.config.queries() > ROWS { (id, id * ROWS, 0) } else { (id, 0, id * PANEL) }
    }

    fn store(self) {
        let (roles, mut outbox) = (self.roles, self.roles.outbox());
        let dropped = if roles.finisher().is_some() { 2 } else { 3 };
        for _ in val(0)..dropped {
            outbox.drop_next();
        }
        for work in roles.tiles.each() {
            for step in roles.steps(work) {
                if step.is_last() {
                    let [k_columns, v_columns] = roles.config.columns();
                    for to in [(roles.tensors.dv, v_columns), (roles.tensors.dk, k_columns)] {
                        for id in 0..WARPGROUPS {
                            roles.store(&mut outbox, work, to, (id, id * ROWS, 0));
                        }
                    }
                }
                roles.send_dq(&mut outbox, step, &[self.query_corner(0), self.query_corner(1)]);
            }
        }
    }
}
