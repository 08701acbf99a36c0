//! The left operand of the scores on Hopper, which stays the same for all steps of a tile.

use tlx::*;

/// 64 rows in shared memory, and perhaps a copy in registers, which spares shared-memory reads.
#[derive(Clone, Copy, State)]
pub(crate) struct Resident<T: Factor> {
    view: Smem<T>,
    registers: Option<Tile<T>>,
}

impl<T: Factor> Resident<T> {
    pub fn new(view: Smem<T>, in_registers: bool) -> Self {
        Self { view, registers: in_registers.then(|| local_load(view)) }
    }

    /// Starts the products of these rows with each row of `block`.
    pub fn dot(self, block: Smem<T>) -> InFlight {
        self.add_dot(block, zeros([self.view.shape()[0], block.shape()[0]]))
    }

    /// Starts `start + rows * blockᵀ`.
    pub fn add_dot(self, block: Smem<T>, start: Tile<f32>) -> InFlight {
        match self.registers {
            Some(rows) => async_dot(rows, local_trans(block), start),
            None => async_dot(self.view, local_trans(block), start),
        }
    }
}
