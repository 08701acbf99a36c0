//! Attention on the Python half's tensors.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tlx_kernels::{Attention, Gradients, MxScales, Selection};
use tlx_runtime::{Result, Tensor};

use crate::device::Device;
use crate::error::exception_on;
use crate::options::{Options, Tuning};
use crate::tensor::{Qkv, RawTensor};
use crate::variant::VariantCall;

/// An order for the forward pass's tiles.
#[pyclass(frozen, module = "tlx_kernels._native")]
pub struct Plan {
    tiles: tlx_kernels::Plan,
    /// The stream that frees it, and then each other one that has used it.
    streams: Mutex<Vec<(usize, tlx_runtime::Device)>>,
}

impl Plan {
    pub fn used_on(&self, stream: usize, device: &tlx_runtime::Device) -> &tlx_kernels::Plan {
        let mut streams = self.streams.lock().unwrap_or_else(PoisonError::into_inner);
        if streams.iter().all(|(known, _)| *known != stream) {
            streams.push((stream, device.clone()));
        }
        &self.tiles
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        let streams = self.streams.get_mut().unwrap_or_else(PoisonError::into_inner);
        // A stream that has failed runs nothing more.
        streams.iter().skip(1).for_each(|(_, device)| _ = device.drain());
    }
}

/// What both passes take: the device and stream, `q`, `k` and `v`, and all that varies.
#[derive(FromPyObject)]
pub struct Call(Py<Device>, usize, Qkv, Options, Tuning, Option<VariantCall>);

impl Call {
    /// Gives `run` the device and the attention that the call describes.
    fn with<R>(
        &self,
        run: impl FnOnce(&tlx_runtime::Device, Attention) -> PyResult<Result<R>>,
    ) -> PyResult<R> {
        let Self(device, stream, Qkv([q, k, v]), options, tuning, variant) = self;
        let device = &device.get().on_stream(*stream);
        let describe_and_run = || {
            let blocks = options.blocks(device)?;
            let variant = variant.as_ref().map(|it| it.bind(device)).transpose()?;
            let mut attention =
                Attention::new(view(device, "q", q)?, view(device, "k", k)?, view(device, "v", v)?);
            if let Some((variant, arguments)) = &variant {
                attention = attention.variant(variant, arguments);
            }
            let attention = options.apply(device, attention, &blocks)?;
            Ok(run(device, tuning.apply(device, *stream, attention)?))
        };
        let raise = |error| exception_on(device, error);
        describe_and_run().map_err(raise)??.map_err(raise)
    }
}

pub fn view<'a>(
    device: &tlx_runtime::Device,
    name: &str,
    raw: &'a RawTensor,
) -> Result<Tensor<'a>> {
    raw.view(None, device, "attention", name)
}

/// Runs `pass` without the interpreter's lock, on scratch from `allocate(bytes)` if it needs any.
fn with_scratch(
    allocate: &Bound<PyAny>,
    device: &tlx_runtime::Device,
    attention: Attention,
    bytes: Result<usize>,
    pass: impl Send + FnOnce(Attention) -> Result<()>,
) -> PyResult<Result<()>> {
    let py = allocate.py();
    match bytes {
        // The pass has the same error, and perhaps one that comes before it.
        Ok(0) | Err(_) => Ok(py.detach(|| pass(attention))),
        Ok(bytes) => {
            let raw = RawTensor::fresh(&allocate.call1((bytes,))?)?;
            Ok(py.detach(|| pass(attention.scratch(view(device, "scratch", &raw)?))))
        }
    }
}

/// Enqueues the forward pass. MXFP8's backward pass needs `centred_lse`.
#[pyfunction]
#[pyo3(signature = (call, allocate, out, lse, centred_lse=None))]
pub fn attention_forward(
    call: Call,
    allocate: &Bound<PyAny>,
    #[pyo3(from_py_with = RawTensor::fresh)] out: RawTensor,
    #[pyo3(from_py_with = RawTensor::fresh)] lse: RawTensor,
    centred_lse: Option<RawTensor>,
) -> PyResult<()> {
    call.with(|device, attention| {
        let bytes = attention.forward_scratch_bytes(device);
        with_scratch(allocate, device, attention, bytes, |attention| {
            let mut attention = attention;
            if let Some(lse) = &centred_lse {
                attention = attention.centred_lse(view(device, "centred_lse", lse)?);
            }
            attention.forward(device, view(device, "out", &out)?, view(device, "lse", &lse)?)
        })
    })
}

/// Enqueues the backward pass, which reads `out`, `lse` and `dout`, and writes `dq`, `dk`, `dv`
/// and the gradients of the variant's `learned` tensors.
///
/// MXFP8 takes the LSE of the centred keys, and `rounded_dout` with its scales along both axes.
#[pyfunction]
pub fn attention_backward(
    call: Call,
    allocate: &Bound<PyAny>,
    read: [RawTensor; 3],
    written: Qkv,
    dlse: Option<RawTensor>,
    learned: Vec<(PyBackedStr, RawTensor)>,
    rounded_dout: Option<[RawTensor; 3]>,
) -> PyResult<()> {
    call.with(|device, attention| {
        let bytes = attention.backward_scratch_bytes(device);
        with_scratch(allocate, device, attention, bytes, |attention| {
            let ([out, lse, dout], Qkv([dq, dk, dv])) = (&read, &written);
            let of = |name, raw| view(device, name, raw);
            let (mut attention, out, lse) = (attention, of("out", out)?, of("lse", lse)?);
            let mut gradients =
                Gradients::new(of("dout", dout)?, of("dq", dq)?, of("dk", dk)?, of("dv", dv)?);
            if let Some(dlse) = &dlse {
                gradients = gradients.dlse(view(device, "dlse", dlse)?);
            }
            if let Some(rounded) = &rounded_dout {
                let part = |index: usize| view(device, "dout", &rounded[index]);
                gradients = gradients.mxfp8_dout(part(0)?, MxScales::squares(part(1)?, part(2)?));
                attention = attention.centred_lse(lse);
            }
            let learned = learned.iter().map(|(name, raw)| Ok((&**name, view(device, name, raw)?)));
            let learned = learned.collect::<Result<Vec<_>>>()?;
            attention.backward(device, out, lse, gradients.learned(&learned))
        })
    })
}

/// Enqueues the selection of blocks, and writes it to `mask`.
#[pyfunction]
pub fn select_blocks(
    call: Call,
    allocate: &Bound<PyAny>,
    mask: RawTensor,
    ratio: f32,
    query_block: usize,
    keep_diagonal: bool,
) -> PyResult<()> {
    let selection = Selection::new(ratio).query_block(query_block).keep_diagonal(keep_diagonal);
    call.with(|device, attention| {
        let mask = || view(device, "mask", &mask);
        let bytes = mask().and_then(|it| attention.select_scratch_bytes(selection, it.shape()));
        with_scratch(allocate, device, attention, bytes, |it| it.select(device, selection, mask()?))
    })
}

/// Makes a plan from the host's copies of the offsets.
#[pyfunction]
pub fn attention_plan(
    call: Call,
    q_offsets: Option<Vec<i32>>,
    k_offsets: Option<Vec<i32>>,
) -> PyResult<Plan> {
    let (queries, keys) = (q_offsets.as_deref(), k_offsets.as_deref());
    call.with(|device, attention| {
        let streams = Mutex::new(vec![(call.1, device.clone())]);
        Ok(attention.make_plan(device, queries, keys).map(|tiles| Plan { tiles, streams }))
    })
}
