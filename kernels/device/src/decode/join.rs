//! Joins the results of a tile's pieces, in a fixed order.
//!
//! Each worker takes some *vectors*, which are one slice of one row each. If the tile has several pieces,
//! it leaves them in global memory and counts itself in. The last of a few neighbouring pieces to arrive
//! joins theirs, and so on up a tree. It also sets the counter back to 0, for the next launch.

use std::f32::consts::LN_2;

use tlx::*;

use super::Config;
use super::piece::{Piece, Place};
use crate::Problem;
use crate::cache::{NO_VECTOR, Vectors};
use crate::merge::{normaliser, weight};
use crate::rules::Rules;

/// How many vectors a worker joins at once, and of how many parts.
#[derive(Clone, Copy, State)]
pub(super) struct Shape {
    pub vectors: usize,
    pub parts: usize,
}

/// The launch arguments that take results.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Results<T: Half> {
    out: Vectors<T>,
    /// Contiguous `[batch, heads, rows]`.
    lse: Ptr<f32>,
    partial_outs: Ptr<f32>,
    partial_lses: Ptr<f32>,
    /// Zeros, before the kernel and after it.
    counters: Ptr<i32>,
    /// The results over a shared prefix, whose LSE is `[heads, batch * rows]`; or null.
    prefix_out: Vectors<T>,
    prefix_lse: Ptr<f32>,
}

/// Some vectors of an output, and their LSEs.
pub(super) type Partial = (Tile<f32>, Tile<f32>);

#[derive(Clone, Copy, State)]
pub(super) struct Join<T: Half> {
    pub config: Config,
    problem: Problem,
    results: Results<T>,
    /// Whether results only add up, as there is no softmax.
    is_pointwise: bool,
}

/// The vectors of a piece that a worker joins at once.
#[derive(Clone, Copy, State)]
pub(super) struct Batch {
    /// Those past the piece's last repeat it.
    index: Tile<i32>,
    exist: Tile<bool>,
    pub row: Tile<i32>,
    pub slice: Tile<i32>,
    /// Where their output goes, and their LSE.
    place: Place,
    starts: Tile<i64>,
    statistics: Tile<i32>,
}

#[tlx::device]
impl<T: Half> Join<T> {
    pub fn new<V>(config: &Config, rules: Rules<V>, results: Results<T>) -> Self {
        let is_pointwise = rules.features.is_pointwise;
        Self { config: *config, problem: rules.problem, results, is_pointwise }
    }

    pub fn vectors(self, piece: Piece) -> I32 {
        piece.rows * self.config.slices
    }

    /// The first vector of each batch of the worker that has this `turn`.
    pub fn firsts(self, shape: Shape, piece: Piece, turn: I32) -> DeviceRange {
        (turn * shape.vectors..self.vectors(piece)).step_by(self.config.workers * shape.vectors)
    }

    pub fn batch(self, shape: Shape, piece: Piece, first: I32) -> Batch {
        let (Self { config, problem, .. }, vectors) = (self, self.vectors(piece));
        let wanted = first + arange(shape.vectors).expand_dims(1);
        let index = wanted.min(vectors - 1);
        let (row, slice) = (index >> config.slices.ilog2(), index & (config.slices - 1));
        let place = piece.locate(row);
        let statistics = (place.outer * problem.heads + place.head) * problem.q.rows + place.token;
        let (exist, starts) = (wanted < vectors, place.of(self.results.out));
        Batch { index, exist, row, slice, place, starts, statistics }
    }

    /// Joins the parts that `load` gives: `count` of them, but no more than the `most`.
    pub fn of_parts(self, most: usize, count: I32, load: impl Fn(I32) -> Partial) -> Partial {
        // A part that is missing repeats the last, so that all loads are under way at once.
        let parts = (0..most).map(|part| (load((count - 1).min(part)), count > part));
        let parts =
            parts.map(|((out, lse), is_there)| (out, select(is_there, lse, f32::NEG_INFINITY)));
        self.joined(&Vec::from_iter(parts))
    }

    pub fn joined(self, parts: &[Partial]) -> Partial {
        let (vectors, width) = (parts[0].0.shape()[0], self.config.slice_width());
        let threads = 32 * self.config.worker_warps;
        let layout = Layout::new().along(1, threads / vectors, self.run()).along(0, vectors, 1);
        let max = parts.iter().fold(full([vectors, 1], f32::MIN), |max, (_, lse)| max.max(*lse));
        let (mut total, mut sum) = (zeros([vectors, width]), zeros::<f32>([vectors, 1]));
        for &(out, lse) in parts {
            let weight = weight(lse, max);
            (total, sum) = (require_layout(out, &layout).mul_add(weight, total), sum + weight);
        }
        match self.is_pointwise {
            true => (total, zeros([vectors, 1])),
            false => (total * normaliser(sum), sum.log2().mul_add(LN_2, max)),
        }
    }

    /// Goes up the tree for as long as this worker is the last to arrive.
    pub fn climb(self, shape: Shape, piece: Piece, turn: I32) {
        let (part, turns) = (piece.part, self.vectors(piece).min(self.config.workers));
        let (mut index, mut bits, mut goes_on) = (part.index, val(0), val(true));
        while goes_on {
            let above = bits + shape.parts.ilog2();
            index = index >> above << above;
            let members = (((part.count - 1 - index) >> bits) + 1).min(shape.parts);
            let is_root = (part.count - 1) >> above == 0;
            if members > 1 {
                // No other node of the tree has the same second member.
                let node = (index + (val(1) << bits)) * turns;
                let counter = self.results.counters + (part.first_counter + node + turn);
                goes_on = atomic_add(counter.ordered(MemoryOrder::AcqRel), 1) == members - 1;
                if goes_on {
                    counter.store(0);
                    for first in self.firsts(shape, piece, turn) {
                        let batch = self.batch(shape, piece, first);
                        let of = |most| {
                            self.of_parts(most, members, |member| {
                                let (outs, lses) =
                                    self.partials(piece, batch, index + (member << bits));
                                (outs.load(), lses.load())
                            })
                        };
                        let joined = if shape.parts > 4 && members > 4 {
                            of(shape.parts)
                        } else {
                            of(shape.parts.min(4))
                        };
                        task_barrier();
                        self.store(piece, (batch, index), joined, is_root);
                    }
                }
            }
            (bits, goes_on) = (above, goes_on & !is_root);
        }
    }

    /// Where the piece of a tile at `index` leaves some vectors.
    fn partials(self, piece: Piece, batch: Batch, index: I32) -> (Addresses<f32>, PtrTile<f32>) {
        let (first, width) =
            (piece.part.first_partial + index * self.vectors(piece), self.config.slice_width());
        let first = first.to::<u32>().to::<i64>();
        let outs = self.results.partial_outs + first * width;
        let outs = outs + (batch.index * width + arange(width).expand_dims(0));
        (outs.contiguous(self.run()), self.results.partial_lses + first + batch.index)
    }

    /// Writes some vectors as the output if they are whole, and else as those of the piece at `index`.
    pub fn store(
        self,
        piece: Piece,
        (batch, index): (Batch, I32),
        (out, lse): Partial,
        is_whole: Bool,
    ) {
        if is_whole {
            self.store_output(piece, batch, (out * piece.descales[1], lse));
        } else {
            let (outs, lses) = self.partials(piece, batch, index);
            outs.masked(batch.exist).store(out);
            lses.store_masked(lse, batch.exist);
        }
    }

    fn store_output(self, piece: Piece, batch: Batch, (mut out, mut lse): Partial) {
        let (Self { problem, results, .. }, width) = (self, self.config.slice_width());
        let Batch { place, exist, slice, .. } = batch;
        let columns = slice * width + arange(width).expand_dims(0);
        if !results.prefix_lse.is_null() {
            let tokens = select(problem.q.is_jagged(), 1, problem.batch) * problem.q.rows;
            let index = place.head * tokens + place.outer * problem.q.rows + place.token;
            let earlier = results.prefix_out.at(place.of(results.prefix_out), columns, self.run());
            (out, lse) = self
                .joined(&[(earlier.load().to(), (results.prefix_lse + index).load()), (out, lse)]);
        }
        let nothing = if self.is_pointwise { 0.0 } else { f32::NEG_INFINITY };
        let is_sound = place.attends & (piece.fault == 0);
        let [out, lse] = [(out, 0.0), (lse, nothing)].map(|(result, unused)| {
            select(is_sound, result, select(piece.fault > 0, f32::NAN, val::<f32>(unused)))
        });
        results
            .out
            .at(select(exist, batch.starts, NO_VECTOR), columns, self.run())
            .store(out.to::<T>());
        (results.lse + batch.statistics).store_masked(lse, exist & (slice == 0));
    }

    /// The neighbouring columns of a vector that a thread holds.
    fn run(self) -> usize {
        (self.config.slice_width() / 32).min(4)
    }
}
