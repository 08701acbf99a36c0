//! Joins the results of the warps that took turns at a piece's blocks, and hands them to its [`Join`].

use tlx::*;

use super::join::{Batch, Join, Partial, Shape};
use super::piece::Piece;
use super::slab::Seat;
use super::{Config, SLAB};

/// For a piece of up to 16 vectors, and for one of more. A warp has the registers for 16 in all.
const FEW: Shape = Shape { vectors: 1, parts: 16 };
const MANY: Shape = Shape { vectors: 4, parts: 4 };

type Slots<W> = (Buffers<W>, Buffers<f32>);

/// The workers' results pass through shared memory as `W`.
#[derive(Clone, Copy, State)]
pub(super) struct Lanes<T: Half, W: Half> {
    join: Join<T>,
    ring: Ring<Slots<W>>,
}

/// One worker's part in it.
#[derive(State)]
pub(super) struct Worker<T: Half, W: Half> {
    lanes: Lanes<T, W>,
    id: I32,
    producer: Producer<Slots<W>>,
    consumer: Consumer<Slots<W>>,
}

#[tlx::device]
impl<T: Half, W: Half> Lanes<T, W> {
    pub fn new(join: Join<T>) -> Self {
        let (workers, rows) = (join.config.workers, join.config.workers * SLAB);
        let slots = (local_alloc([rows, join.config.slice_width()], 1), local_alloc([rows, 1], 1));
        Self { join, ring: Ring::with_producers(slots, workers, workers) }
    }

    pub fn worker(self, id: I32) -> Worker<T, W> {
        Worker { lanes: self, id, producer: self.ring.producer(), consumer: self.ring.consumer() }
    }

    /// Joins the results of up to `count` lanes.
    fn join(
        self,
        (outs, lses): (Smem<W>, Smem<f32>),
        seat: Seat,
        batch: Batch,
        count: usize,
    ) -> Partial {
        let worker = (batch.row >> SLAB.ilog2()) * self.join.config.slices + batch.slice;
        let in_lane = worker * SLAB + (batch.row & (SLAB - 1));
        self.join.of_parts(count, seat.busy_lanes, |lane| {
            let rows = in_lane + lane * seat.width * SLAB;
            let all = rows.broadcast_to([rows.shape()[0], self.join.config.slice_width()]);
            (local_gather(outs, all, 0).to(), local_gather(lses, rows, 0))
        })
    }
}

#[tlx::device]
impl<T: Half, W: Half> Worker<T, W> {
    pub fn hand_in(&mut self, (out, lse): Partial) {
        let slot = self.producer.acquire();
        local_store(slot.0.part(0, self.lanes.join.config.workers, self.id), out.to());
        local_scatter(slot.1, lse, self.id * SLAB + arange(SLAB).expand_dims(1), 0);
        slot.publish();
    }

    /// Hands in nothing.
    pub fn pass(&mut self) {
        self.producer.acquire().publish();
    }

    /// Joins the worker's share of all the results for a `piece`.
    pub fn finish(&mut self, piece: Piece) {
        // The last workers go first, as a short piece gives them no blocks.
        let (vectors, turn) =
            (self.lanes.join.vectors(piece), (self.lanes.join.config.workers - 1) - self.id);
        let Config { rows, slices, .. } = self.lanes.join.config;
        if rows * slices > SLAB && vectors > SLAB && turn * MANY.vectors < vectors {
            self.finish_in(MANY, piece, turn);
        } else if (vectors <= SLAB) & (turn < vectors) {
            self.finish_in(FEW, piece, turn);
        } else {
            self.consumer.claim().release();
        }
    }

    fn finish_in(&mut self, shape: Shape, piece: Piece, turn: I32) {
        let (lanes @ Lanes { join, .. }, id) = (self.lanes, self.id);
        let Config { workers, slices, .. } = join.config;
        let seat = Seat::new(&join.config, piece, id);
        for first in join.firsts(shape, piece, turn) {
            let batch = join.batch(shape, piece, first);
            let slot = self.consumer.peek();
            let of = |count: usize| lanes.join(*slot, seat, batch, count);
            let most = shape.parts.min(workers / slices);
            let joined = if most > 4 && seat.busy_lanes > 4 { of(most) } else { of(most.min(4)) };
            join.store(piece, (batch, piece.part.index), joined, piece.part.count == 1);
        }
        self.consumer.claim().release();
        if piece.part.count > 1 {
            join.climb(shape, piece, turn);
        }
    }
}
