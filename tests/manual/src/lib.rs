//! The manual's samples of Rust. Whole programs run as doctests, and fragments are compiled.

use tlx_kernels::{Attention, Gradients, MxScales, Variant};
use tlx_runtime::{Arch, Device, Tensor};

#[cfg(doctest)]
#[doc = include_str!("../../../README.md")]
#[doc = include_str!("../../../docs/language.md")]
struct Programs;

type Outcome = Result<(), Box<dyn std::error::Error>>;

/// Its parameters are the names that the fragments leave to the reader.
#[allow(unused_variables, clippy::too_many_arguments)]
pub fn fragments<'a>(
    device: Device,
    [q, k, v, out, lse, dout, dq, dk, dv, offsets, mask, sinu_pos]: [Tensor<'a>; 12],
    [q8, k8, v8, dout8, q_scales, k_scales, v_scales]: [Tensor<'a>; 7],
    [along_head_dim, along_sequence, rates, drates]: [Tensor<'a>; 4],
    [of_q, of_v, of_dout]: [MxScales<'a>; 3],
    gradients: Gradients<'a>,
    (seed, ptx): (u32, String),
    decay: fn() -> Variant,
) {
    include!(concat!(env!("OUT_DIR"), "/samples.rs"))
}
