//! The example GEMMs, for the tests of tuning and of timelines.

mod blackwell_gemm;
mod hopper_gemm;

use tlx::{Error, Kernel, bf16};
use tlx_codegen::Arch;

/// The first fits neither target, and Hopper's refuses a single stage.
pub const STAGES: [usize; 5] = [8, 2, 1, 3, 4];

pub fn gemm(arch: Arch, stages: &usize) -> Result<Kernel, Error> {
    match arch {
        Arch::Sm90a => hopper_gemm::hopper_gemm::<bf16>(stages),
        _ => blackwell_gemm::blackwell_gemm::<bf16>(stages),
    }
}
