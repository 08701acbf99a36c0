//! What the passes and the plan ask of an architecture. `backends` has the answers.

mod features;

pub(crate) use features::{Feature, check_conversion};
use tlx_ir::{Error, Inst, Kernel, Op, Value};

use crate::layout::Distribution;
use crate::program::Program;

/// Registers in each thread. With fewer, ptxas fails or drops the tasks' budgets; the margins that
/// it wants beyond an instruction's operands are those of release 13.0.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    pub in_task: usize,
    /// ptxas holds each instruction to the launch's count too, whatever its task has by then.
    pub at_launch: usize,
}

pub(crate) trait Target {
    /// Refuses what the hardware cannot do in a task of `warps`.
    fn check(&self, kernel: &Kernel, warps: usize, op: &Op) -> Result<(), Error>;

    /// The distribution that `op` imposes on all of its tiles, if any.
    fn distribution(&self, kernel: &Kernel, warps: usize, op: &Op) -> Option<Distribution>;

    /// An operand that `op` takes at less cost in this distribution than in the one it imposes.
    fn preference(&self, _: &Kernel, _warps: usize, _: &Op) -> Option<(Value, Distribution)> {
        None
    }

    /// The registers that `inst` cannot do without, if it is this target's own.
    fn footprint(&self, program: &Program, inst: &Inst) -> Option<Footprint>;

    fn has(&self, feature: Feature) -> bool;
}
