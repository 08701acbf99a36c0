//! The pipeline in which each warp multiplies a slab of 16 rows. One source serves every target.
//!
//! | Role           | Warps     | Does                                                              |
//! |----------------|-----------|-------------------------------------------------------------------|
//! | `schedule`     | 1         | finds the CTA's share of all blocks                               |
//! | `load_queries` | 1         | copies each piece's queries                                       |
//! | `load_blocks`  | `loaders` | each looks up a block of keys and values in turn, and copies it   |
//! | `attend`       | `workers` | each takes 16 rows through some blocks; then all join the results |
//!
//! The workers share out a piece's slabs, and those of one slab take turns at the blocks, so all have
//! work however few rows there are.

use tlx::*;

use super::Config;
use super::feed::{Arguments, Feed};
use super::join::Join;
use super::lanes::Lanes;
use super::piece::Piece;
use super::slab::{Seat, Slab};
use crate::rules::Rules;
use crate::{Problem, Variant};

/// Attention forward on a cache of `C`, which is `T` or FP8.
#[tlx::kernel]
pub fn decode<T: Half, C: WarpFactor, V: Variant>(
    config: &Config,
    arguments: Arguments<T, C>,
    problem: Problem,
    variant: V,
) {
    let Config { loaders, workers, stages, .. } = *config;
    let feed = Feed::new(config, (arguments, problem, variant), [workers; 2]);
    let pipeline = Pipeline {
        feed,
        blocks: Ring::new(local_alloc(config.block(), stages[1]), workers),
        lanes: Lanes::new(Join::new(config, feed.rules, arguments.results)),
    };
    async_tasks(|| {
        let warp = |name, recomputes| async_task(name).warps(1).recompute_indices(recomputes);
        let helper = |name| warp(name, true).registers(config.helper_registers());
        warp("attend", !config.keeps_indices).replicate_shared(workers, |id| pipeline.attend(id));
        helper("load_blocks").replicate_shared(loaders, |id| pipeline.load_blocks(id));
        helper("load_queries").run(|| feed.load_queries());
        helper("schedule").run(|| feed.schedule());
    });
}

#[derive(Clone, Copy)]
struct Pipeline<T: Half, C: WarpFactor, V> {
    feed: Feed<T, C, V>,
    blocks: Ring<Buffers<C>>,
    lanes: Lanes<T, C::Wide>,
}

#[tlx::device]
impl<T: Half, C: WarpFactor, V: Variant> Pipeline<T, C, V> {
    /// The turns go on from one piece to the next.
    fn load_blocks(self, id: I32) {
        let Feed { config: Config { keys, loaders, value_dim, .. }, rules, .. } = self.feed;
        let cache = self.feed.arguments.cache;
        let (mut blocks, mut turn) = (self.blocks.producer(), id);
        for _ in 0..id {
            let _ = blocks.claim();
        }
        for piece in self.feed.pieces.each() {
            let mut entry = piece.work.lowest + turn;
            while entry <= piece.work.last {
                let first = rules.visit(piece.work, entry).block * keys;
                let block = cache.look_up(piece.stream(), (first, keys), piece.seen);
                let slot = blocks.acquire();
                cache.copy_rows(&block, *slot, value_dim);
                slot.publish_loads();
                (1..loaders).for_each(|_| _ = blocks.claim());
                entry += loaders;
            }
            turn = entry - (piece.work.last + 1);
        }
    }

    fn attend(self, id: I32) {
        let (mut pieces, mut join) = (self.feed.pieces.reader(), self.lanes.worker(id));
        let mut rings = (self.feed.queries.consumer(), self.blocks.consumer());
        let mut piece = pieces.peek();
        while piece.work.is_tile() {
            let seat = Seat::new(&self.feed.config, piece, id);
            if !seat.is_busy {
                rings.0.wait().release();
                for _ in piece.entries() {
                    rings.1.wait().release();
                }
                join.pass();
            } else if self.feed.config.has_plain_path && self.feed.arguments.is_plain {
                join.hand_in(self.take_blocks(self.feed.plain, (piece, seat), &mut rings));
            } else {
                join.hand_in(self.take_blocks(self.feed.rules, (piece, seat), &mut rings));
            }
            // To read the piece again is cheaper than to keep it in registers.
            join.finish(pieces.next());
            piece = pieces.peek();
        }
    }

    /// Takes a worker's slab through its blocks of a piece, and gives its output and its LSE.
    fn take_blocks<W: Variant>(
        self,
        rules: Rules<W>,
        (piece, seat): (Piece, Seat),
        (queries, blocks): &mut (Consumer<Buffers<T>>, Consumer<Buffers<C>>),
    ) -> (Tile<f32>, Tile<f32>) {
        let (config, held) = (&self.feed.config, queries.wait());
        let mut slab = Slab::<T, C, W>::new(config, rules, (piece, seat), *held);
        if slab.holds_queries() {
            held.release();
        }
        let mut own = piece.work.lowest + seat.lane;
        for entry in piece.entries() {
            let slot = blocks.wait();
            if entry == own {
                slab.take(*slot, rules.visit(piece.work, entry).block);
                own += seat.lanes;
            }
            slot.release();
        }
        if !slab.holds_queries() {
            held.release();
        }
        slab.results()
    }
}
