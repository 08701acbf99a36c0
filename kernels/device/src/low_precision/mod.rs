//! Attention on FP8 and MXFP8 data, and the kernels that quantise to them.
//!
//! The forward kernels take the launch arguments of those in [`forward`](crate::forward), and their
//! inputs' scales. They round the weights to `e4m3`, keep all statistics in `f32`, and write `bf16`.
//! MXFP8's backward pipeline is [`backward::mxfp8`](crate::backward::mxfp8()).

mod annotate;
mod blackwell;
mod blocks;
mod centres;
mod dequantise;
mod frame;
pub(crate) mod gradients;
mod hopper;
mod notes;
pub(crate) mod packed;
mod progress;
mod quantise;
mod scales;
mod softmax;
mod transpose;
mod watch;

pub use annotate::annotate;
pub use blackwell::{BlackwellConfig, blackwell_fp8, blackwell_mxfp8};
pub use dequantise::{dequantise, requantise};
pub use gradients::restore_dq;
pub use hopper::{HopperConfig, hopper_fp8};
pub use quantise::{quantise_fp8, quantise_mxfp8};

/// The rows of one head that share an FP8 scale, or a packed tile of MXFP8 scales.
const SCALED_ROWS: usize = 128;
