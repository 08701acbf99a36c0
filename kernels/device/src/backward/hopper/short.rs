//! Sequences of few keys, for which zeroing and converting sums of dQ would cost as much as the
//! pipeline.
//!
//! One CTA takes all tiles of a sequence's head, one after the other. The last to visit a block of
//! queries rounds its dQ. The earlier ones save a partial dQ in `parked`, in global memory, where
//! each thread finds its own numbers again, as the start of its next sums. So no CTA waits for
//! another, and the result is deterministic. Longer sequences come out right too, but slowly.

use tlx::*;

use super::{Cursors, Destination, HopperConfig, ROWS, WARPGROUPS};
use crate::backward::{Step, Tensors, statistics};
use crate::{Problem, Schedule, Variant};

/// A warpgroup's part of a block's dQ.
const PART: usize = ROWS * ROWS;

// A route is a word. It has these flags, and above them the block's place among the partial dQs.
const RESUMES: usize = 1;
const SAVES: usize = 2;
const IS_FINAL: usize = 4;
const FLAG_BITS: usize = 3;

/// Attention backward for Hopper, which writes `dq` for each block of queries that sees a key. The
/// query is not shared, and the variant skips no blocks. `docs/attention.md` gives the size of
/// `parked`.
#[tlx::kernel]
pub fn hopper_short<T: Half, V: Variant>(
    config: &HopperConfig,
    tensors: Tensors<T>,
    dq: Desc<T>,
    parked: Ptr<f32>,
    problem: Problem,
    variant: V,
    schedule: Schedule,
) {
    let dims = [config.head_dim, config.value_dim];
    assert!(dims == [64; 2] || dims == [128; 2], "the head dims are 64 or 128, not {dims:?}");
    let routes = local_alloc([1], statistics::STAGES);
    let finisher = Finisher { dq, parked, routes, scale: problem.scale };
    super::run(config, (tensors, Destination::Finished(finisher)), (problem, variant, schedule));
}

/// What takes the place of the sums.
#[derive(Clone, Copy)]
pub(super) struct Finisher<T: Half> {
    pub dq: Desc<T>,
    parked: Ptr<f32>,
    /// For each stage of the statistics, the route of the step before. The warpgroups have no
    /// registers to work it out.
    routes: Buffers<i32>,
    scale: F32,
}

/// Where a warpgroup's part of a step's dQ comes from, and where it goes.
#[derive(Clone, Copy)]
pub(super) struct Route {
    word: I32,
    parked: Ptr<f32>,
    scale: F32,
}

/// Whether no later tile visits the block of `step`.
#[tlx::device]
pub(super) fn is_final(step: Step) -> Bool {
    step.block < step.work.precedes_from.expect("a pipeline that takes whole heads declares it")
}

#[tlx::device]
impl<T: Half> Finisher<T> {
    /// A CTA's first step has no step before it, whose dQ goes nowhere.
    pub fn start(self) {
        local_store(self.routes[0], zeros([1]));
    }

    /// Notes the route of a step that has this `stage` of the statistics.
    pub fn note(self, config: HopperConfig, step: Step, stage: I32) {
        // Only sequences of more than a tile save any, and each of them leaves a gap for its last
        // block.
        let (queries, keys) = (step.dout(), step.work.k);
        let first =
            queries.start_in_batch() / config.queries() + keys.start_in_batch() / config.keys();
        let place = (first + step.block) * step.problem.heads + queries.head;
        let from = select(step.block < step.work.follows_until, RESUMES, 0);
        let word = (place << FLAG_BITS) + from + select(is_final(step), IS_FINAL, SAVES);
        local_store(self.routes[(stage + 1) & (statistics::STAGES - 1)], full([1], word));
    }

    /// The route of the step before the one that has this `stage`.
    pub fn route(self, stage: I32, warpgroup: I32) -> Route {
        let word = local_load(self.routes[stage]).item();
        let parked =
            self.parked + (word >> FLAG_BITS).to::<i64>() * (WARPGROUPS * PART) + warpgroup * PART;
        Route { word, parked, scale: self.scale }
    }
}

#[tlx::device]
impl Route {
    /// The sums of the tiles before.
    pub fn resume(self) -> Tile<f32> {
        if (self.word & RESUMES) != 0 {
            from_threads((self.parked + arange(PART)).load())
        } else {
            zeros([ROWS, ROWS])
        }
    }

    /// Saves `sums` as a partial dQ, or hands them to the store role.
    pub fn pass_on<T: Half>(self, sums: Tile<f32>, cursors: &mut Cursors<T>) {
        if (self.word & IS_FINAL) != 0 {
            let slot = cursors.results.acquire();
            local_store(subslice(slot.1, 0, ROWS), (sums * self.scale).to());
            slot.publish();
        } else if (self.word & SAVES) != 0 {
            (self.parked + arange(PART)).store(by_thread(sums));
        }
    }
}

/// Orders a `wgmma`'s sums by register and then by thread, so that a warp's access is one line.
fn by_thread(sums: Tile<f32>) -> Tile<f32> {
    let by_half_and_parity = sums.reshape([4, 2, 8, 32, 2]).permute([1, 4, 0, 2, 3]);
    by_half_and_parity.reshape([4, 32, 8, 4]).permute([0, 2, 1, 3]).reshape([PART])
}

/// Undoes [`by_thread`].
fn from_threads(parked: Tile<f32>) -> Tile<f32> {
    let by_half_and_parity = parked.reshape([4, 8, 32, 4]).permute([0, 2, 1, 3]);
    by_half_and_parity.reshape([2, 2, 4, 8, 32]).permute([2, 0, 3, 4, 1]).reshape([ROWS, ROWS])
}
