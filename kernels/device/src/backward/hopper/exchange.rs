//! Where two warpgroups that each take half of a tile's keys give each other their dSᵀ.

use tlx::*;

use super::{ROWS, WARPGROUPS};

/// A slot has the rows of one warpgroup above the other's. A warpgroup fills one only once it has read
/// the one before, so nothing waits for a free slot.
#[derive(Clone, Copy)]
pub(super) struct Exchange<T: Half> {
    dscores: Ring<Buffers<T>>,
}

/// One warpgroup's ends of it.
#[derive(State)]
pub(super) struct Ends<T: Half> {
    id: I32,
    own: Producer<Buffers<T>>,
    pub both: Consumer<Buffers<T>>,
}

#[tlx::device]
impl<T: Half> Exchange<T> {
    pub fn new(queries: usize) -> Self {
        let buffers = local_alloc([WARPGROUPS * ROWS, queries], 2);
        Self { dscores: Ring::with_producers(buffers, WARPGROUPS, WARPGROUPS) }
    }

    pub fn ends(self, id: I32) -> Ends<T> {
        Ends { id, own: self.dscores.producer(), both: self.dscores.consumer() }
    }
}

impl<T: Half> Ends<T> {
    /// Publishes a slot unwritten, for a step that has none before it.
    pub fn skip(&mut self) {
        self.own.claim().publish();
    }

    /// Writes the warpgroup's rows. It publishes the slot once its product with the one before is done.
    pub fn write(&mut self, dscores: Tile<T>) -> EmptySlot<Buffers<T>> {
        let slot = self.own.claim();
        local_store(slot.part(0, WARPGROUPS, self.id), dscores);
        slot
    }
}
