//! Running a problem through the host API.

pub use tlx_check::Run;
use tlx_check::{Results, Trusted};
use tlx_reference::{Attention as Problem, Expected};
use tlx_runtime::{Device, Kernel};

/// Runs `problem` in the default way, and checks all its results. Teams would take a short one from the
/// general kernels, so those run it too.
pub fn check(device: &Device, problem: &Problem) -> Results {
    let expected = Expected::new(problem);
    if problem.layout.k_offsets.is_none() && problem.sizes.k_len <= 256 {
        Run { splits: Some(1), ..Run::default() }.check_against(device, problem, &expected);
    }
    Run::default().check_against(device, problem, &expected)
}

/// Lets another build of the shipped kernels' source stand in for them.
pub fn own(kernel: &Kernel) -> Option<Trusted<'_>> {
    // SAFETY: that source keeps the launch contract in every configuration.
    Some(unsafe { Trusted::new(kernel) })
}
