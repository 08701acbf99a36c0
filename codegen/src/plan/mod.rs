//! Shares out a CTA's resources, and refuses a kernel that wants more than there is.

mod aliases;
mod barriers;
mod boxes;
mod handovers;
mod memory;
mod registers;
mod warps;

pub(crate) use barriers::{Arrivers, BarrierPlan, Home};
pub(crate) use boxes::{Boxes, DescriptorPlan};
pub(crate) use handovers::Handover;
pub(crate) use memory::MemoryPlan;
pub(crate) use registers::check_registers;
use tlx_abi::Arch;
use tlx_ir::{Error, Kernel};
pub(crate) use warps::{Crew, WarpPlan};

pub(crate) struct Plan {
    pub warps: WarpPlan,
    pub barriers: BarrierPlan,
    pub memory: MemoryPlan,
    pub descriptors: DescriptorPlan,
}

impl Plan {
    pub fn new(kernel: &Kernel, arch: Arch, debug: bool) -> Result<Self, Error> {
        let descriptors = DescriptorPlan::new(kernel)?;
        let barriers = BarrierPlan::new(kernel, debug)?;
        let memory = MemoryPlan::new(kernel, arch, barriers.bytes)?;
        Ok(Self { warps: WarpPlan::new(kernel)?, barriers, memory, descriptors })
    }
}

/// A refusal with a table of who takes what.
fn over_budget(message: String, rows: impl IntoIterator<Item = (usize, String)>) -> Error {
    let rows = rows.into_iter().map(|(amount, who)| format!("\n{amount:>7}  {who}"));
    Error::new(message).note(format!("they are taken like this:{}", String::from_iter(rows)))
}
