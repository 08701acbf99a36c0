//! Block attention on the Python half's tensors.

use pyo3::prelude::*;
use tlx_kernels::{BlockAttention, Gradients, Rotary};
use tlx_runtime::{Device, Result};

use crate::attention::view;
use crate::device::Site;
use crate::prepared::enqueue;
use crate::tensor::{Contiguous, Fresh, RawTensor, Strided, qkv, readable_gradient};
use crate::tuning::Tuning;

/// `_block.Options`.
#[derive(FromPyObject)]
pub struct Options {
    offsets: Contiguous,
    sinu_pos: Option<Strided>,
    block_size: usize,
    causal: bool,
    scale: Option<f32>,
    interleaved: bool,
    rotate_v: bool,
    sm_margin: u32,
}

impl Options {
    fn enqueue(
        &self,
        py: Python,
        (inputs, tuning): (&[Strided], &Tuning),
        pass: impl Send + FnOnce(&Device, BlockAttention) -> Result<()>,
    ) -> PyResult<()> {
        let qkv = qkv(inputs)?;
        enqueue(py, &Site::of("attention", "q", qkv[0].owner.bind(py))?, |device| {
            pass(device, self.attention(device, &qkv)?.check_offsets(tuning.check_offsets))
        })
    }

    fn attention<'a>(
        &'a self,
        device: &Device,
        [q, k, v]: &'a [RawTensor; 3],
    ) -> Result<BlockAttention<'a>> {
        let (q, k, v) = (view(device, "q", q)?, view(device, "k", k)?, view(device, "v", v)?);
        let mut attention = BlockAttention::new(q, k, v, view(device, "offsets", &self.offsets)?)
            .block_size(self.block_size)
            .causal(self.causal)
            .sm_margin(self.sm_margin);
        if let Some(scale) = self.scale {
            attention = attention.scale(scale);
        }
        if let Some(table) = &self.sinu_pos {
            let rotary = Rotary::new(view(device, "sinu_pos", table)?);
            attention =
                attention.rotary(rotary.interleaved(self.interleaved).rotate_v(self.rotate_v));
        }
        Ok(attention)
    }
}

/// Writes the output.
#[pyfunction]
pub fn block_forward(
    py: Python,
    inputs: Vec<Strided>,
    options: Options,
    tuning: &Tuning,
    results: [Fresh; 1],
) -> PyResult<()> {
    options.enqueue(py, (&inputs, tuning), |device, attention| {
        attention.forward(device, view(device, "out", &results[0])?)
    })
}

/// Writes the gradient of a packed `qkv`. It keeps no outputs, and has no LSE.
#[pyfunction]
pub fn block_backward(
    inputs: Vec<Strided>,
    options: Options,
    tuning: &Tuning,
    results: [Fresh; 1],
    _outputs: &Bound<PyAny>,
    dout: &Bound<PyAny>,
    _dlse: &Bound<PyAny>,
) -> PyResult<()> {
    let (py, [dq, dk, dv]) = (dout.py(), &qkv(&results)?);
    let like = results[0].owner.bind(py).call_method1("select", (1, 0))?;
    let dout = readable_gradient(dout, &like)?.extract::<RawTensor>()?;
    options.enqueue(py, (&inputs, tuning), |device, attention| {
        let of = |name, raw| view(device, name, raw);
        let gradients =
            Gradients::new(of("dout", &dout)?, of("dq", dq)?, of("dk", dk)?, of("dv", dv)?);
        attention.backward(device, gradients)
    })
}
