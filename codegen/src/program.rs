//! What the passes hand to the plan and to lowering.

use std::collections::HashMap;

use tlx_ir::{Kernel, Value};

use crate::layout::{Distribution, RegisterLayout};

/// A kernel on its way through the passes, with what they have decided.
pub(crate) struct Program {
    pub kernel: Kernel,
    /// Of each tile. Afterwards, every operation finds its operands in the threads that need them.
    pub distributions: HashMap<Value, Distribution>,
    /// Costs that the source does not show, for the kernel's report.
    pub notes: Vec<String>,
}

impl Program {
    pub fn layout(&self, tile: Value) -> RegisterLayout {
        self.distributions[&tile].of(self.kernel.types[tile].shape().expect("a tile has a shape"))
    }
}
