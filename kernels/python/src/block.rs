//! Block attention on the Python half's tensors.

use pyo3::prelude::*;
use tlx_kernels::{BlockAttention, Gradients, Rotary};
use tlx_runtime::Result;

use crate::attention::view;
use crate::device::Device;
use crate::error::exception_on;
use crate::tensor::RawTensor;

/// `_block.Options`: the block size, causal, the scale, interleaved pairs, a rotated `v` and the margin.
#[derive(FromPyObject)]
struct Options(usize, bool, Option<f32>, bool, bool, u32);

/// What both passes take: the device and stream, `q`, `k`, `v` and the offsets, the rotary table, the
/// options and the checking mode.
#[derive(FromPyObject)]
pub struct Call(Py<Device>, usize, [RawTensor; 4], Option<RawTensor>, Options, bool);

impl Call {
    /// Runs `pass` without the interpreter's lock.
    fn run(
        &self,
        py: Python,
        pass: impl Send + FnOnce(&tlx_runtime::Device, BlockAttention) -> Result<()>,
    ) -> PyResult<()> {
        let device = self.0.get().on_stream(self.1);
        let outcome = py.detach(|| pass(&device, self.attention(&device)?));
        outcome.map_err(|error| exception_on(&device, error))
    }

    fn attention(&self, device: &tlx_runtime::Device) -> Result<BlockAttention<'_>> {
        let Self(_, _, [q, k, v, offsets], sinu_pos, options, check_offsets) = self;
        let Options(block_size, causal, scale, interleaved, rotate_v, margin) = *options;
        let (q, k, v) = (view(device, "q", q)?, view(device, "k", k)?, view(device, "v", v)?);
        let mut attention = BlockAttention::new(q, k, v, view(device, "offsets", offsets)?)
            .block_size(block_size)
            .causal(causal)
            .sm_margin(margin)
            .check_offsets(*check_offsets);
        if let Some(scale) = scale {
            attention = attention.scale(scale);
        }
        if let Some(table) = sinu_pos {
            let rotary = Rotary::new(view(device, "sinu_pos", table)?);
            attention = attention.rotary(rotary.interleaved(interleaved).rotate_v(rotate_v));
        }
        Ok(attention)
    }
}

/// Enqueues the forward pass.
#[pyfunction]
pub fn block_forward(py: Python, call: Call, out: RawTensor) -> PyResult<()> {
    call.run(py, |device, attention| attention.forward(device, view(device, "out", &out)?))
}

/// Enqueues the backward pass, which reads `dout`, and writes `dq`, `dk` and `dv`.
#[pyfunction]
pub fn block_backward(py: Python, call: Call, tensors: [RawTensor; 4]) -> PyResult<()> {
    call.run(py, |device, attention| {
        let at = |index: usize, name| view(device, name, &tensors[index]);
        let gradients = Gradients::new(at(0, "dout")?, at(1, "dq")?, at(2, "dk")?, at(3, "dv")?);
        attention.backward(device, gradients)
    })
}
