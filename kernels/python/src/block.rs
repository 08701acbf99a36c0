//! Block attention on the Python half's tensors.

use pyo3::prelude::*;
use tlx_kernels::{BlockAttention, Gradients, Rotary};
use tlx_runtime::Result;

use crate::attention::view;
use crate::device::Device;
use crate::error::exception_on;
use crate::tensor::{Qkv, RawTensor};

/// `_block.Options`.
#[derive(FromPyObject)]
struct Options {
    offsets: RawTensor,
    sinu_pos: Option<RawTensor>,
    block_size: usize,
    causal: bool,
    scale: Option<f32>,
    interleaved: bool,
    rotate_v: bool,
    sm_margin: u32,
}

/// What both passes take: the device and stream, `q`, `k` and `v`, the options and the checking mode.
#[derive(FromPyObject)]
pub struct Call(Py<Device>, usize, Qkv, Options, bool);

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
        let Self(_, _, Qkv([q, k, v]), options, check_offsets) = self;
        let (q, k, v) = (view(device, "q", q)?, view(device, "k", k)?, view(device, "v", v)?);
        let mut attention =
            BlockAttention::new(q, k, v, view(device, "offsets", &options.offsets)?)
                .block_size(options.block_size)
                .causal(options.causal)
                .sm_margin(options.sm_margin)
                .check_offsets(*check_offsets);
        if let Some(scale) = options.scale {
            attention = attention.scale(scale);
        }
        if let Some(table) = &options.sinu_pos {
            let rotary = Rotary::new(view(device, "sinu_pos", table)?);
            attention = attention
                .rotary(rotary.interleaved(options.interleaved).rotate_v(options.rotate_v));
        }
        Ok(attention)
    }
}

/// Enqueues the forward pass.
#[pyfunction]
pub fn block_forward(
    py: Python,
    call: Call,
    #[pyo3(from_py_with = RawTensor::fresh)] out: RawTensor,
) -> PyResult<()> {
    call.run(py, |device, attention| attention.forward(device, view(device, "out", &out)?))
}

/// Enqueues the backward pass, which reads `dout`, and writes `dq`, `dk` and `dv`.
#[pyfunction]
pub fn block_backward(py: Python, call: Call, dout: RawTensor, written: Qkv) -> PyResult<()> {
    call.run(py, |device, attention| {
        let (Qkv([dq, dk, dv]), of) = (&written, |name, raw| view(device, name, raw));
        attention.backward(
            device,
            Gradients::new(of("dout", &dout)?, of("dq", dq)?, of("dk", dk)?, of("dv", dv)?),
        )
    })
}
