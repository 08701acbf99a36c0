//! Attention on FP8 and MXFP8 data, and the kernels that quantise to them.
//!
//! The forward kernels take the launch arguments of those in [`forward`](crate::forward), and their
//! inputs' scales. They round the weights to `e4m3`, keep all statistics in `f32`, and write `bf16`.
//! MXFP8's backward pipeline is [`backward::mxfp8`](crate::backward::mxfp8()).

mod blackwell;
mod blocks;
mod dequantise;
mod hopper;
mod notes;
pub(crate) mod packed;
mod quantise;
mod restore;
mod scales;
mod transpose;
mod watch;

pub use blackwell::{BlackwellConfig, blackwell_fp8, blackwell_mxfp8};
pub use dequantise::dequantise;
pub use hopper::{HopperConfig, hopper_fp8};
pub use notes::annotate;
pub use quantise::{quantise_fp8, quantise_mxfp8};
pub use restore::{restore_dq, restore_outputs};

/// The rows of one head that share an FP8 scale, or a packed tile of MXFP8 scales.
const SCALED_ROWS: usize = 128;
