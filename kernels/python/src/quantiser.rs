//! The quantisers to FP8 and MXFP8, on the Python half's tensors.

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tlx_kernels::{MxScales, Quantiser};
use tlx_runtime::{Device as Card, Error, Result};

use crate::attention::view;
use crate::device::Site;
use crate::prepared::enqueue;
use crate::tensor::{Contiguous, Fresh, RawTensor, Strided};
use crate::tuning::Tuning;

/// `_quantise.Rounding`.
#[derive(FromPyObject)]
pub struct Rounding {
    offsets: Option<Contiguous>,
    k: Option<Strided>,
    k_scales: Option<Contiguous>,
    along: Option<PyBackedStr>,
    side: Option<PyBackedStr>,
    centre: bool,
    seed: Option<u32>,
    sm_margin: u32,
}

impl Rounding {
    fn quantiser<'a>(&'a self, device: &Card, x: &'a RawTensor) -> Result<Quantiser<'a>> {
        let mut quantiser =
            Quantiser::new(view(device, "x", x)?).centre(self.centre).sm_margin(self.sm_margin);
        if let Some(offsets) = &self.offsets {
            quantiser = match self.side.as_deref() {
                Some("q") => quantiser.q_offsets(view(device, "q_offsets", offsets)?),
                Some(_) => quantiser.k_offsets(view(device, "k_offsets", offsets)?),
                None => quantiser.offsets(view(device, "offsets", offsets)?),
            };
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

/// Rounds the one input to data and scales. Only MXFP8 along both axes has transposed scales too.
#[pyfunction]
pub fn quantise(
    py: Python,
    inputs: [Strided; 1],
    rounding: Rounding,
    _tuning: &Tuning,
    results: Vec<Fresh>,
) -> PyResult<()> {
    let [x] = &inputs;
    enqueue(py, &Site::of("attention", "x", x.owner.bind(py))?, |device| {
        let quantiser = rounding.quantiser(device, x)?;
        let (data, scales) =
            (view(device, "data", &results[0])?, view(device, "scales", &results[1])?);
        let scales = match (rounding.along.as_deref(), results.get(2)) {
            (None, _) => return quantiser.to_fp8(device, data, scales),
            (Some("head_dim"), _) => MxScales::along_head_dim(scales),
            (Some("sequence"), _) => MxScales::along_sequence(scales),
            (_, Some(transposed)) => MxScales::squares(scales, view(device, "scales", transposed)?),
            _ => return Err(Error::argument("attention", "along", "it names no axis")),
        };
        quantiser.to_mxfp8(device, data, scales)
    })
}

/// Writes the numbers that data and its scales stand for, in FP8 or in MXFP8 along the head dim.
#[pyfunction]
pub fn dequantise(
    py: Python,
    inputs: [Bound<PyAny>; 2],
    rounding: Rounding,
    _tuning: &Tuning,
    results: [Fresh; 1],
) -> PyResult<()> {
    let (data, scales) = (&inputs[0].extract::<Strided>()?, &inputs[1].extract::<Contiguous>()?);
    let [x] = &results;
    enqueue(py, &Site::of("attention", "x", x.owner.bind(py))?, |device| {
        let quantiser = rounding.quantiser(device, x)?;
        quantiser.dequantise(device, view(device, "data", data)?, view(device, "scales", scales)?)
    })
}
