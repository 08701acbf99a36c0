//! FP8 and MXFP8 on the Python half's tensors.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tlx_kernels::{Attention, Centre, Gradients, MxScales, Quantiser};
use tlx_runtime::{Device as Card, Error, Result};

use crate::attention::{Call, view, with_scratch};
use crate::device::Device;
use crate::error::exception_on;
use crate::tensor::RawTensor;

/// The scales along the head dim and those along the sequence, of which one may be missing.
type RawMxScales = (Option<RawTensor>, Option<RawTensor>);

/// Those of `q`, `k` and `v`.
#[derive(FromPyObject)]
#[expect(clippy::large_enum_variant, reason = "there is one, on the stack")]
pub enum Scales {
    Fp8([RawTensor; 3]),
    Mx([RawMxScales; 3]),
}

impl Scales {
    fn apply<'a>(&'a self, device: &Card, to: Attention<'a>) -> Result<Attention<'a>> {
        let names = ["q_scales", "k_scales", "v_scales"];
        Ok(match self {
            Self::Fp8(all) => {
                let of = |input: usize| view(device, names[input], &all[input]);
                to.fp8_scales(of(0)?, of(1)?, of(2)?)
            }
            Self::Mx(all) => {
                let of = |input: usize| mx_scales(device, names[input], &all[input]);
                to.mxfp8_scales(of(0)?, of(1)?, of(2)?)
            }
        })
    }
}

fn mx_scales<'a>(device: &Card, name: &str, raw: &'a RawMxScales) -> Result<MxScales<'a>> {
    let of = |raw| view(device, name, raw);
    match raw {
        (Some(first), Some(second)) => Ok(MxScales::squares(of(first)?, of(second)?)),
        (Some(scales), None) => Ok(MxScales::along_head_dim(of(scales)?)),
        (None, Some(scales)) => Ok(MxScales::along_sequence(of(scales)?)),
        (None, None) => Err(Error::argument("attention", name, "MXFP8 data needs its scales")),
    }
}

/// What the quantisers take: the device and stream, the tensor, its offsets, its bytes, the margin,
/// and how it is centred.
#[derive(FromPyObject)]
pub struct Rounding(Py<Device>, usize, RawTensor, Option<RawTensor>, RawTensor, u32, Centring);

/// `_quantise.Centring`: `"keys"` or `"any"`, and the queries, their offsets and the window's left bound.
#[derive(FromPyObject)]
struct Centring(Option<PyBackedStr>, Option<RawTensor>, Option<RawTensor>, Option<i64>);

impl Centring {
    fn apply<'a>(&'a self, device: &Card, mut to: Quantiser<'a>) -> Result<Quantiser<'a>> {
        let Self(centre, q, q_offsets, left) = self;
        if let Some(centre) = centre {
            to = to.centre(if centre == "keys" { Centre::Keys } else { Centre::Any });
        }
        let (Some(q), Some(left)) = (q, left) else { return Ok(to) };
        let offsets = q_offsets.as_ref().map(|it| view(device, "q_offsets", it)).transpose()?;
        let left = (*left).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        Ok(to.window(view(device, "q", q)?, offsets, left))
    }
}

impl Rounding {
    /// Runs `quantise` without the interpreter's lock.
    fn run(
        &self,
        py: Python,
        quantise: impl Send + FnOnce(&Card, Quantiser, tlx_runtime::Tensor) -> Result<()>,
    ) -> PyResult<()> {
        let Self(device, stream, x, offsets, data, margin, centring) = self;
        let device = device.get().on_stream(*stream);
        let outcome = py.detach(|| {
            let mut quantiser = Quantiser::new(view(&device, "x", x)?).sm_margin(*margin);
            if let Some(offsets) = offsets {
                quantiser = quantiser.offsets(view(&device, "offsets", offsets)?);
            }
            quantise(&device, centring.apply(&device, quantiser)?, view(&device, "data", data)?)
        });
        outcome.map_err(|error| exception_on(&device, error))
    }
}

/// Enqueues the rounding to FP8, after a rotation by a `seed`, or that which the `keys` need.
#[pyfunction]
pub fn quantise_fp8(
    py: Python,
    call: Rounding,
    scales: RawTensor,
    seed: Option<u32>,
    keys: Option<(RawTensor, RawTensor)>,
) -> PyResult<()> {
    call.run(py, |device, quantiser, data| {
        let mut quantiser = seed.into_iter().fold(quantiser, Quantiser::rotate);
        if let Some((k, scales)) = &keys {
            quantiser =
                quantiser.for_keys(view(device, "k", k)?, view(device, "k_scales", scales)?);
        }
        quantiser.to_fp8(device, data, view(device, "scales", &scales)?)
    })
}

/// Enqueues the rounding to MXFP8.
#[pyfunction]
pub fn quantise_mxfp8(py: Python, call: Rounding, scales: RawMxScales) -> PyResult<()> {
    call.run(py, |device, quantiser, data| {
        quantiser.to_mxfp8(device, data, mx_scales(device, "scales", &scales)?)
    })
}

/// Enqueues the way back from either.
#[pyfunction]
pub fn dequantise(py: Python, call: Rounding, scales: RawTensor) -> PyResult<()> {
    call.run(py, |device, quantiser, data| {
        quantiser.dequantise(device, data, view(device, "scales", &scales)?)
    })
}

/// Enqueues the forward pass, which writes `out` and `lse`. Centred keys need `unrounded_q`.
#[pyfunction]
pub fn scaled_forward(
    call: Call,
    scales: Scales,
    tensors: [RawTensor; 2],
    unrounded_q: Option<RawTensor>,
    centred_lse: Option<RawTensor>,
    allocate: &Bound<PyAny>,
) -> PyResult<()> {
    call.with(|device, attention| {
        let attention = scales.apply(device, attention).map_err(|it| exception_on(device, it))?;
        let bytes = attention.forward_scratch_bytes(device);
        with_scratch(allocate, device, attention, bytes, |attention| {
            let at = |index: usize, name| view(device, name, &tensors[index]);
            let mut attention = attention;
            if let Some(q) = &unrounded_q {
                attention = attention.unrounded_q(view(device, "q", q)?);
            }
            if let Some(lse) = &centred_lse {
                attention = attention.centred_lse(view(device, "centred_lse", lse)?);
            }
            attention.forward(device, at(0, "out")?, at(1, "lse")?)
        })
    })
}

/// Enqueues the backward pass, which reads `out`, the centred keys' LSE, `dout` and `dlse`, and writes
/// `dq`, `dk` and `dv`.
#[pyfunction]
pub fn mxfp8_backward(
    call: Call,
    scales: Scales,
    tensors: [RawTensor; 7],
    dout: (RawTensor, RawMxScales),
    allocate: &Bound<PyAny>,
) -> PyResult<()> {
    call.with(|device, attention| {
        let attention = scales.apply(device, attention).map_err(|it| exception_on(device, it))?;
        let bytes = attention.backward_scratch_bytes(device);
        with_scratch(allocate, device, attention, bytes, |attention| {
            let at = |index: usize, name| view(device, name, &tensors[index]);
            let gradients =
                Gradients::new(at(2, "dout")?, at(4, "dq")?, at(5, "dk")?, at(6, "dv")?)
                    .dlse(at(3, "dlse")?)
                    .mxfp8_dout(
                        view(device, "dout", &dout.0)?,
                        mx_scales(device, "dout", &dout.1)?,
                    );
            let lse = at(1, "lse")?;
            attention.centred_lse(lse).backward(device, at(0, "out")?, lse, gradients)
        })
    })
}
