//! What lowering leaves to each architecture.

use tlx_ir::Inst;

use super::{Lowering, Registers};
use crate::target::Target;

pub(crate) trait Backend: Target {
    /// Lowers `inst`, if it is this target's own.
    fn lower<'c>(&self, cx: &mut Lowering<'_, 'c>, inst: &Inst) -> Option<Vec<Registers<'c>>>;

    /// Runs in every warp, as part of the CTA's set-up.
    fn open(&self, _: &Lowering<'_, '_>) {}

    /// Runs at the top of each task.
    fn start_task(&self, _: &mut Lowering<'_, '_>) {}

    /// Runs in every warp, once its task has ended.
    fn close(&self, _: &Lowering<'_, '_>) {}

    /// Runs before a thread that has used tensor memory signals any barrier.
    fn before_signal(&self, _: &Lowering<'_, '_>) {}

    /// Runs after such a thread has arrived on an mbarrier.
    fn after_arrival(&self, _: &Lowering<'_, '_>) {}

    /// Runs in a whole warp, before it traps.
    fn before_trap(&self, _: &Lowering<'_, '_>) {}

    /// Runs between a thread's wait on any barrier and its next use of tensor memory.
    fn after_wait(&self, _: &Lowering<'_, '_>) {}
}

/// The registers that a dot takes, which nothing may touch from its fence until it lands.
pub(crate) struct FencedRegisters<'c> {
    /// `None` if they start as zeros.
    pub sums: Option<Registers<'c>>,
    pub fragments: Registers<'c>,
}
