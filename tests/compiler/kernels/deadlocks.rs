//! Kernels that never end. `tests/deadlocks.rs` finds their waits by the comments.

use tlx::*;

/// The consumer waits for one slot more than is filled.
#[tlx::kernel]
pub fn starved_consumer(count: I32) {
    let ready = alloc_barriers(2, 1);
    async_tasks(|| {
        async_task("producer").warps(1).run(|| barrier_arrive(ready[0]));
        async_task("consumer").warps(4).run(|| {
            for slot in 0..count {
                barrier_wait(ready[slot], 0); // the endless mbarrier
            }
        });
    });
}

/// The first task passes one turn, and the second waits for more.
#[tlx::kernel]
pub fn missed_turn(count: I32) {
    let turns = alloc_named_barriers(2, 256);
    async_tasks(|| {
        async_task("first").warps(4).run(|| named_barrier_arrive(turns[0]));
        async_task("second").warps(4).run(|| {
            for turn in 0..count {
                named_barrier_wait(turns[turn]); // the endless named barrier
            }
        });
    });
}
