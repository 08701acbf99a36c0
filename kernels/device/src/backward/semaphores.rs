//! Makes the sums of dQ deterministic, by letting the tiles of a sequence add in their order.
//!
//! Each block of queries has a semaphore, which holds the first key of the tile that may add next.
//! Tiles are claimed in rising order and each CTA takes its own in that order, so the tile that is
//! waited for is always running, or next in line behind tiles that wait for nothing later.
//!
//! If a variant skips blocks, no tile knows which was the last to add to one. Then each tile has a
//! word instead, which says up to which step it and all tiles before it are done.

use tlx::*;

use super::Step;

/// The progress that one pass over a tile makes.
const PASS: usize = 1 << 27;

/// Waits until the tile before has added to the block of `step`, if it adds to it at all. Tiles have
/// `keys` rows.
#[tlx::device]
pub(super) fn await_semaphore(semaphores: Ptr<i32>, step: Step, keys: usize) {
    if step.features.skips() {
        if !semaphores.is_null() {
            await_progress(semaphores, step, keys, step.rank());
        }
    } else if !semaphores.is_null() & (step.block < step.work.follows_until) {
        await_word(semaphores + step.statistics(), step.work.first);
    }
}

/// Lets the tile after add, once this task's additions have landed.
#[tlx::device]
pub(super) fn raise_semaphore(semaphores: Ptr<i32>, step: Step, keys: usize) {
    if step.features.skips() {
        if !semaphores.is_null() {
            let rank = select(step.is_last(), PASS, step.rank());
            await_progress(semaphores, step, keys, rank);
            raise_word(progress(semaphores, step), step.work.pass * PASS + rank);
        }
    } else if !semaphores.is_null() & (step.work.out.len > 0) {
        raise_word(semaphores + step.statistics(), step.work.first + keys);
    }
}

/// The word of a tile, which lies at its first key.
fn progress(semaphores: Ptr<i32>, Step { work, problem, .. }: Step) -> Ptr<i32> {
    semaphores + work.k.wide_index(problem.kv_heads) + work.first
}

#[tlx::device]
fn await_progress(semaphores: Ptr<i32>, step: Step, keys: usize, rank: I32) {
    if step.work.first > 0 {
        await_word(progress(semaphores, step) + -val(keys), step.work.pass * PASS + rank);
    }
}

#[tlx::device]
fn await_word(word: Ptr<i32>, least: I32) {
    let word = word.ordered(MemoryOrder::Acquire);
    while atomic_or(word, 0) < least {}
    fence_gpu();
}

fn raise_word(word: Ptr<i32>, to: I32) {
    fence_gpu();
    let _ = atomic_max(word.ordered(MemoryOrder::Release), to);
}
