//! The quantisers to FP8 and MXFP8, on the Python half's tensors.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tlx_kernels::{Centre, MxScales, Quantiser};
use tlx_runtime::{Device as Card, Error, Result, Tensor};

use crate::attention::view;
use crate::device::Device;
use crate::error::exception_on;
use crate::options::bound;
use crate::tensor::RawTensor;

/// `_quantise.Rounding`.
#[derive(FromPyObject)]
struct Rounding {
    offsets: Option<RawTensor>,
    q: Option<RawTensor>,
    q_offsets: Option<RawTensor>,
    k: Option<RawTensor>,
    k_scales: Option<RawTensor>,
    along: Option<PyBackedStr>,
    centre: Option<PyBackedStr>,
    window_left: Option<i64>,
    seed: Option<u32>,
    sm_margin: u32,
}

impl Rounding {
    fn quantiser<'a>(&'a self, device: &Card, x: &'a RawTensor) -> Result<Quantiser<'a>> {
        let mut quantiser = Quantiser::new(view(device, "x", x)?).sm_margin(self.sm_margin);
        if let Some(offsets) = &self.offsets {
            quantiser = quantiser.offsets(view(device, "offsets", offsets)?);
        }
        if let Some(centre) = &self.centre {
            quantiser = quantiser.centre(if centre == "keys" { Centre::Keys } else { Centre::Any });
        }
        if let (Some(q), Some(left)) = (&self.q, self.window_left) {
            let offsets = self.q_offsets.as_ref().map(|it| view(device, "q_offsets", it));
            quantiser = quantiser.window(view(device, "q", q)?, offsets.transpose()?, bound(left));
        }
        if let Some(seed) = self.seed {
            quantiser = quantiser.rotate(seed);
        }
        if let (Some(k), Some(scales)) = (&self.k, &self.k_scales) {
            quantiser =
                quantiser.for_keys(view(device, "k", k)?, view(device, "k_scales", scales)?);
        }
        Ok(quantiser)
    }
}

/// The device and stream, the tensor in bfloat16, and how it is rounded.
#[derive(FromPyObject)]
pub struct Call(Py<Device>, usize, RawTensor, Rounding);

impl Call {
    /// Runs `kernel` on the quantiser and `data`, without the interpreter's lock.
    fn run(
        &self,
        py: Python,
        data: &RawTensor,
        kernel: impl Send + FnOnce(&Card, Quantiser, Tensor) -> Result<()>,
    ) -> PyResult<()> {
        let Self(device, stream, x, rounding) = self;
        let device = device.get().on_stream(*stream);
        let outcome = py.detach(|| {
            kernel(&device, rounding.quantiser(&device, x)?, view(&device, "data", data)?)
        });
        outcome.map_err(|error| exception_on(&device, error))
    }
}

/// Enqueues the rounding. Only MXFP8 along both axes has `transposed` scales.
#[pyfunction]
#[pyo3(signature = (call, data, scales, transposed=None))]
pub fn quantise(
    py: Python,
    call: Call,
    #[pyo3(from_py_with = RawTensor::fresh)] data: RawTensor,
    #[pyo3(from_py_with = RawTensor::fresh)] scales: RawTensor,
    transposed: Option<RawTensor>,
) -> PyResult<()> {
    call.run(py, &data, |device, quantiser, data| {
        let scales = view(device, "scales", &scales)?;
        let scales = match (call.3.along.as_deref(), &transposed) {
            (None, _) => return quantiser.to_fp8(device, data, scales),
            (Some("head_dim"), _) => MxScales::along_head_dim(scales),
            (Some("sequence"), _) => MxScales::along_sequence(scales),
            (_, Some(transposed)) => MxScales::squares(scales, view(device, "scales", transposed)?),
            _ => return Err(Error::argument("attention", "along", "it names no axis")),
        };
        quantiser.to_mxfp8(device, data, scales)
    })
}

/// Enqueues the way back to bfloat16.
#[pyfunction]
pub fn dequantise(py: Python, call: Call, data: RawTensor, scales: RawTensor) -> PyResult<()> {
    call.run(py, &data, |device, quantiser, data| {
        quantiser.dequantise(device, data, view(device, "scales", &scales)?)
    })
}
