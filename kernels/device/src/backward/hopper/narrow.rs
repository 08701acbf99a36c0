//! Head dims up to 128: each group takes 64 of a tile's keys.
//!
//! A step computes Sᵀ = K Qᵀ and dPᵀ = V dOᵀ. Pᵀ and dSᵀ then feed dV and dK from registers. dSᵀ also
//! goes to shared memory, where both groups' parts meet, and each computes half of dQ from it.
//!
//! That half is computed a step late, so that no group waits for the other and one's arithmetic runs
//! under the other's products. A group hands over its dSᵀ only once it has read the one before, so
//! that also frees the other slot. Likewise a tile's results leave during the first step of the next,
//! one at a time. A CTA's first step finds the results of no tile, which are dropped.
//!
//! Each signal lengthens a step, so a group sends and awaits few. A step's statistics speak for its Q,
//! its dO and its tile's message, and the release of Q frees dO and the statistics too.

use tlx::*;

use super::{Corner, Cursors, GROUPS, ROWS, Roles, fill_with_dq};
use crate::Variant;
use crate::backward::statistics::Rows;
use crate::backward::{Step, Steps};
use crate::mask::Mask;
use crate::resident::Resident;

#[derive(Clone, Copy)]
struct Pipeline<T: Half, V> {
    roles: Roles<T, V>,
    /// dSᵀ, with the rows of one group above the other's.
    dscores: Ring<Buffers<T>>,
}

#[derive(State)]
struct Group<T: Half> {
    id: usize,
    cursors: Cursors<T>,
    own_dscores: Producer<Buffers<T>>,
    dscores: Consumer<Buffers<T>>,
    /// Those of the next step.
    statistics: FullSlot<Rows>,
}

/// What a group holds for a tile.
#[derive(State)]
struct KeyTile<T: Half, V> {
    k: FullSlot<Buffers<T>>,
    v: FullSlot<Buffers<T>>,
    /// The group's rows of both.
    own: [Resident<T>; 2],
    mask: Mask<V>,
    dk: Tile<f32>,
    dv: Tile<f32>,
}

/// What a group has left of the tile before: K for its last dQ, and its results.
#[derive(Clone, Copy, State)]
struct Leftovers<T: Half> {
    k: FullSlot<Buffers<T>>,
    dk: Tile<T>,
    dv: Tile<T>,
}

#[tlx::device]
pub(super) fn run<T: Half, V: Variant>(roles: Roles<T, V>) {
    let buffers = local_alloc([GROUPS * ROWS, roles.config.queries()], 2);
    let dscores = Ring::with_producers(buffers, GROUPS, GROUPS);
    let pipeline = Pipeline { roles, dscores };
    async_tasks(|| {
        roles.start_helpers(|| pipeline.load(), || pipeline.store());
        async_task("compute.0").warps(4).run(|| pipeline.compute(0));
        async_task("compute.1").warps(4).registers(roles.registers().1).run(|| pipeline.compute(1));
    });
}

#[tlx::device]
impl<T: Half, V: Variant> Pipeline<T, V> {
    fn load(self) {
        let mut keys = self.roles.keys.producer();
        keys.claim().publish();
        self.roles.load(keys);
    }

    fn compute(self, id: usize) {
        let (roles, config) = (self.roles, self.roles.config);
        let (own_dscores, dscores) = (self.dscores.producer(), self.dscores.consumer());
        let mut cursors = roles.cursors(id);
        let statistics = cursors.statistics.wait();
        let mut group = Group { id, cursors, own_dscores, dscores, statistics };
        let shape = [ROWS, config.head_dim];
        let mut left =
            Leftovers { k: group.cursors.keys.claim(), dk: zeros(shape), dv: zeros(shape) };
        group.own_dscores.claim().publish();
        for work in roles.tiles.follow() {
            let (k, v) = (group.cursors.keys.wait(), group.cursors.values.wait());
            let own = [k.slice([id * ROWS, 0], shape), *v]
                .map(|rows| Resident::new(rows, config.keys_in_registers));
            let mask = roles.tiles.mask(work, id * ROWS, ROWS);
            let mut tile = KeyTile { k, v, own, mask, dk: zeros(shape), dv: zeros(shape) };
            let mut steps = Steps::new(roles.tiles.rules, work);
            self.step(&mut group, &mut tile, steps.item(), Some(left));
            steps.advance();
            for step in steps.each() {
                self.step(&mut group, &mut tile, step, None);
            }
            left =
                Leftovers { k, dk: (tile.dk * roles.tiles.problem.scale).to(), dv: tile.dv.to() };
        }
        group.cursors.stage(left.dv);
        group.cursors.stage(left.dk);
        let dq = self.query_gradient(id, *group.dscores.wait(), *left.k);
        group.cursors.stage_dq(async_dot_wait(0, dq));
    }

    /// Takes a block of queries 64 at a time, or 32 for a heavy variant, and computes the group's part
    /// of the step before's dQ.
    fn step(
        self,
        group: &mut Group<T>,
        tile: &mut KeyTile<T, V>,
        step: Step,
        left: Option<Leftovers<T>>,
    ) {
        let (config, id, cursors) = (self.roles.config, group.id, &mut group.cursors);
        let width = if step.features.is_heavy() { ROWS / 2 } else { ROWS };
        let pieces = config.queries() / width;
        let (statistics, q, dout) =
            (group.statistics, cursors.queries.claim(), cursors.douts.claim());
        let (mut dk, mut dv) = (InFlight::from(tile.dk), InFlight::from(tile.dv));
        let rows = |block: Smem<T>, piece: usize| {
            block.slice([piece * width, 0], [width, config.head_dim])
        };
        let mut dscores = Vec::<Tile<T>>::new();
        for piece in 0..pieces {
            let mut left = left.filter(|_| piece == 0);
            if let Some(&before) = dscores.last() {
                dk = async_dot(before, rows(*q, piece - 1), dk);
            }
            let [shifts, deltas] =
                [statistics.0, statistics.1].map(|row| subslice(row, piece * width, width));
            let [k, v] = tile.own;
            let (mask, block) = (tile.mask.of_member(step.member), step.block * pieces + piece);
            if step.features.is_heavy() {
                let products = (k.dot(rows(*q, piece)), v.dot(rows(*dout, piece)));
                left.inspect(|left| group.cursors.stage(left.dv));
                left.take().inspect(|left| group.cursors.stage(left.dk));
                let (scores, dweights) = async_dot_wait(0, products);
                let [weights, sliced] = mask.in_slices(
                    (block, width),
                    |slice| (slice.of(scores), slice.load(shifts)),
                    |slice, it| [it.rounded, it.dscores(slice.of(dweights), slice.load(deltas))],
                );
                dv = async_dot(weights, rows(*dout, piece), dv);
                dscores.push(sliced);
            } else {
                // A load that follows products waits until they have all started, so these go first.
                // The sums of dPᵀ start at minus delta, unless a list has left too few registers.
                let (shifts, is_folded) = (local_load(shifts), !step.features.lists);
                let start = if is_folded { local_load(deltas) } else { zeros([1, width]) };
                let start = start.broadcast_to([ROWS, width]);
                let scores = k.dot(rows(*q, piece));
                let sums = v.add_dot(rows(*dout, piece), start);
                left.inspect(|left| group.cursors.stage(left.dv));
                let weights = mask.weigh::<T>(async_dot_wait(1, scores), block, || shifts, 0);
                let deltas = (!is_folded).then(|| local_load(deltas));
                dv = async_dot(weights.rounded, rows(*dout, piece), dv);
                let sums = async_dot_wait(1, sums);
                dscores.push(weights.dscores_of(deltas.map_or(sums, |deltas| sums + deltas)));
            }
            left.inspect(|left| group.cursors.stage(left.dk));
        }

        let (earlier, k) = (group.dscores.wait(), left.map_or(tile.k, |left| left.k));
        let dq = self.query_gradient(id, *earlier, *k);
        let dk = async_dot(dscores[pieces - 1], rows(*q, pieces - 1), dk);
        if step.is_last() {
            tile.v.release();
        }
        let (staging, shared) = (group.cursors.results.acquire(), group.own_dscores.claim());
        local_store(shared.slice([id * ROWS, 0], [ROWS, config.queries()]), concat(&dscores, 1));
        // The group is idle here, but not when the next step starts.
        group.statistics = group.cursors.statistics.wait();
        let (dv, dq) = async_dot_wait(1, (dv, dq));
        fill_with_dq(staging, dq);
        shared.publish();
        left.inspect(|left| left.k.release());
        (tile.dk, tile.dv) = (async_dot_wait(0, dk), dv);
        q.release();
    }

    /// Starts a group's part of dQ = dS K.
    fn query_gradient(self, id: usize, dscores: Smem<T>, k: Smem<T>) -> InFlight {
        let ((_, row, column), shape) = (self.query_corner(id), [GROUPS * ROWS, ROWS]);
        let dscores = local_trans(dscores.slice([0, row], shape));
        async_dot(dscores, k.slice([0, column], shape), zeros([ROWS, ROWS]))
    }

    fn query_corner(self, id: usize) -> Corner {
        if self.roles.config.queries() > ROWS { (id, id * ROWS, 0) } else { (id, 0, id * ROWS) }
    }

    fn store(self) {
        let (roles, mut outbox) = (self.roles, self.roles.outbox());
        for _ in val(0)..3 {
            outbox.0.iter_mut().for_each(|slots| slots.wait().release());
        }
        for work in roles.tiles.each() {
            for step in roles.steps(work) {
                if step.is_last() {
                    for to in [roles.tensors.dv, roles.tensors.dk] {
                        for id in 0..GROUPS {
                            roles.store(&mut outbox, work, to, (id, id * ROWS, 0));
                        }
                    }
                }
                roles.add_dq(&mut outbox, step, &[self.query_corner(0), self.query_corner(1)]);
            }
        }
    }
}
