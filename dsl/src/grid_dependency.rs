//! Programmatic dependent launch, by which a kernel starts while the one before it still runs.

use tlx_ir::Op;

use crate::trace::record;

/// Waits until the kernel before this one has ended, and its writes can be seen.
///
/// Triton's `gdc_wait`; `griddepcontrol.wait` in PTX. It returns at once unless the launch was allowed
/// to overlap that kernel.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn double(data: Ptr<i32>) {
///     gdc_wait();
///     gdc_launch_dependents();
///     let at = data + arange(128);
///     at.store(at.load() * 2);
/// }
/// # double().unwrap();
/// ```
#[track_caller]
pub fn gdc_wait() {
    record(Op::GridDependencyWait);
}

/// Lets a next kernel that may overlap this one start, once each CTA has called this or has ended.
///
/// Triton's `gdc_launch_dependents`; `griddepcontrol.launch_dependents` in PTX. It orders no memory.
/// [`gdc_wait`] has an example.
#[track_caller]
pub fn gdc_launch_dependents() {
    record(Op::LaunchDependents);
}
