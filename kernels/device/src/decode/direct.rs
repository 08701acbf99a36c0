//! The kernel for calls of a few microseconds, which spend most of those on latency.
//!
//! Each tile has one slab and the same number of CTAs, so a CTA knows its tile before it reads a length.
//! There are no roles to pass messages between: each worker copies and multiplies its own blocks.

use tlx::*;

use super::balance::Balance;
use super::join::{Join, Results};
use super::lanes::Lanes;
use super::piece::{Draft, Part, Piece};
use super::scores::{entries, seen};
use super::slab::{Seat, Slab};
use super::{Config, SLAB};
use crate::cache::{Bounds, Cache, NO_VECTOR, Vectors, complaint};
use crate::guard::raise;
use crate::rules::{Cut, Rules};
use crate::schedule::div_rem;
use crate::{Pass, Plain, Problem};

#[derive(Clone, Copy, Parameter, State)]
struct Arguments<T: Half, C: WarpFactor> {
    queries: [Vectors<T>; 1],
    cache: Cache<C>,
    bounds: Bounds,
    balance: Balance,
    results: Results<T>,
}

#[derive(Clone, Copy)]
struct Pipeline<T: Half, C: WarpFactor> {
    config: Config,
    arguments: Arguments<T, C>,
    rules: Rules<Plain>,
    queries: Ring<Buffers<T>>,
    blocks: Buffers<C>,
    lanes: Lanes<T, C::Wide>,
}

/// Plain attention forward on a cache of `C`. Neither side is jagged. The grid has `shares` CTAs for each
/// run of heads of each sequence.
#[tlx::kernel]
pub(crate) fn decode_direct<T: Half, C: WarpFactor>(
    config: &Config,
    arguments: Arguments<T, C>,
    problem: Problem,
) {
    let Config { rows, keys, workers, stages, .. } = *config;
    let cut = Cut { pass: Pass::Forward, rows, block: keys, passes: 1 };
    let rules = Rules::new(problem, Plain, cut);
    config.export();
    export_constant("packs", true);
    let pipeline = Pipeline {
        config: *config,
        arguments,
        rules,
        queries: Ring::new(local_alloc([rows, config.depth()], 1), workers),
        blocks: local_alloc(config.block(), workers * stages[1]),
        lanes: Lanes::new(Join::new(config, rules, arguments.results)),
    };
    async_tasks(|| {
        async_task("attend").warps(1).replicate_shared(workers, |id| pipeline.start(id));
    });
}

#[tlx::device]
impl<T: Half, C: WarpFactor> Pipeline<T, C> {
    fn start(self, id: I32) {
        let (balance, problem) = (self.arguments.balance, self.rules.problem);
        let (index, tile) = div_rem(program_id(0), problem.batch * balance.runs);
        let (sequence, run) = div_rem(tile, balance.runs);
        let kv_head = div_rem(run, balance.runs_of_group).0;
        // It always holds. But LLVM then drops the code that reads offsets, and ptxas keeps the divisions
        // before the wait, where they cost nothing.
        if !problem.q.is_jagged() & !problem.k.is_jagged() & (kv_head < problem.kv_heads) {
            gdc_wait();
            gdc_launch_dependents();
            let mut piece = Piece::of_heads(problem, balance.packed, sequence, [run, kv_head]);
            piece.work.out = problem.q.span(sequence, problem.batch, piece.work.out.head);
            piece.rows = problem.q.rows * balance.packed.heads;
            // The last worker has the fewest blocks.
            if id == self.config.workers - 1 {
                self.load_queries(piece);
            }
            self.attend(self.measured(piece, (tile, index)), id);
        }
    }

    fn load_queries(self, piece: Piece) {
        let (place, slot) =
            (piece.locate(arange(SLAB).expand_dims(1)), self.queries.producer().claim());
        let starts = select(place.attends, place.of(self.arguments.queries[0]), NO_VECTOR);
        self.arguments.queries[0].copy((starts, val(false)), *slot, EvictionPolicy::Normal);
        slot.publish_loads();
    }

    fn attend(self, piece: Piece, id: I32) {
        if piece.part.index < piece.part.count {
            let (seat, mut join) = (Seat::new(&self.config, piece, id), self.lanes.worker(id));
            if seat.is_busy {
                join.hand_in(self.take_blocks(piece, seat));
            } else {
                join.pass();
            }
            join.finish(piece);
        } else {
            let _ = self.queries.consumer().wait();
        }
    }

    /// The piece at `index` in a tile, once its sequence's lengths are known.
    fn measured(self, piece: Piece, (tile, index): (I32, I32)) -> Piece {
        let Arguments { cache, bounds, balance, .. } = self.arguments;
        let (sequence, problem) = (piece.work.sequence, self.rules.problem);
        let mut piece = piece.with_lengths(bounds.lengths(problem, sequence + arange(1)));
        if piece.fault > 0 {
            raise(cache.pages.alarm, complaint(piece.fault, sequence));
        }
        let (start, end) = entries(self.rules, piece.work);
        piece.part = Part {
            index,
            count: val(1),
            first_partial: tile * balance.shares * SLAB,
            first_counter: tile * balance.shares * self.config.workers,
        };
        (piece.work.lowest, piece.work.last) = (start, end - 1);
        if (end - start > balance.whole_steps) & (balance.shares > 1) {
            piece.part.count = div_rem(end - start, balance.least_share).0.min(balance.shares);
            piece = Draft { piece, bounds: [index, index + 1, piece.part.count] }
                .narrowed((start, end));
        }
        if size_of::<C>() == 1 {
            piece.descales = cache.descales(sequence, piece.work.k.head);
        }
        Piece { seen: seen(self.rules, piece.work), ..piece }
    }

    /// Takes the slab through a worker's blocks, and gives its output and its LSE.
    fn take_blocks(self, piece: Piece, seat: Seat) -> (Tile<f32>, Tile<f32>) {
        let Config { keys, workers, stages: [_, stages], .. } = self.config;
        let (cache, last) = (self.arguments.cache, piece.work.last);
        let slot = |block: I32| self.blocks[(block - piece.work.lowest) & (workers * stages - 1)];
        let load = |block: I32| {
            if block <= last {
                cache.copy_rows(
                    &cache.look_up(piece.stream(), (block * keys, keys), piece.seen),
                    slot(block),
                    self.config.value_dim,
                );
            }
            async_load_commit_group();
        };
        let first = piece.work.lowest + seat.lane;
        for stage in val(0)..stages {
            load(first + stage * workers);
        }
        let queries = *self.queries.consumer().wait();
        let mut slab = Slab::<T, C, Plain>::new(&self.config, self.rules, (piece, seat), queries);
        for block in (first..last + 1).step_by(workers) {
            async_load_wait_group(stages - 1);
            slab.take(slot(block), block);
            load(block + stages * workers);
        }
        slab.results()
    }
}
