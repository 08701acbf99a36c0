//! How the task that adds dQ tells the scheduler of each step that it has ended.
//!
//! The scheduler then claims a tile only a few steps before the last one ends. So tiles start in the
//! order of their indices, and each finds the rows of the one before in L2 and its turns passed. The
//! scheduler also passes those turns on, as the release would cost the adding task a third of a step.

use tlx::*;

/// A tile is claimed when this many steps are left to end. Loads run about four steps ahead of them.
const STEPS_AHEAD: usize = 6;

#[derive(Clone, Copy, State)]
pub(crate) struct Progress {
    /// Each has the number of a tile, or -1 without `turns`, and the new value of its word of `turns`.
    reports: Ring<Buffers<i32>>,
    /// Whether CTAs claim their tiles. Otherwise nothing is reported.
    is_heard: Bool,
    /// Null if the order of the additions is free.
    pub turns: Ptr<i32>,
}

/// The adding task's end.
#[derive(State)]
pub(crate) struct Reporter {
    pub progress: Progress,
    reports: Producer<Buffers<i32>>,
}

/// The scheduler's end.
#[derive(State)]
pub(crate) struct Listener {
    progress: Progress,
    reports: Consumer<Buffers<i32>>,
    /// The steps of the tiles sent that it has not yet heard of.
    unheard: I32,
}

#[tlx::device]
impl Progress {
    pub fn new(is_heard: Bool, turns: Ptr<i32>) -> Self {
        Self { reports: Ring::new(local_alloc([2], 4), 1), is_heard, turns }
    }

    pub fn reporter(self) -> Reporter {
        Reporter { progress: self, reports: self.reports.producer() }
    }

    pub fn listener(self) -> Listener {
        Listener { progress: self, reports: self.reports.consumer(), unheard: val(0) }
    }
}

#[tlx::device]
impl Reporter {
    /// Ends a step of the tile with this `number`, whose word becomes `value`.
    pub fn report(&mut self, number: I32, value: I32) {
        if self.progress.is_heard {
            let number = select(self.progress.turns.is_null(), -1, number);
            self.reports.acquire().write(select(arange(2).eq(0), number, value));
        }
    }
}

#[tlx::device]
impl Listener {
    /// Follows the sending of a tile of these `steps`, until it is time for the next.
    ///
    /// All but the last tiles of a mailbox of these `slots` have then ended. So the scheduler never
    /// waits for a slot behind a turn, while it holds one that is due to another CTA.
    pub fn follow(&mut self, steps: I32, slots: usize) {
        self.unheard += select(self.progress.is_heard, steps, 0);
        self.hear_all_but((steps + (slots - 1)).min(STEPS_AHEAD));
    }

    pub fn hear_all_but(&mut self, steps: I32) {
        let turns = self.progress.turns;
        while self.unheard > steps {
            let slot = self.reports.wait();
            let [number, value] = [0, 1].map(|at| local_load(slot.slice([at], [1])).item());
            slot.release();
            if number >= 0 {
                let _ = atomic_max((turns + number).ordered(MemoryOrder::Release), value);
            }
            self.unheard -= 1;
        }
    }
}
