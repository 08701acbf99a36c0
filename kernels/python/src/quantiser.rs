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
    name: PyBackedStr,
    centre: bool,
    seed: Option<u32>,
    sm_margin: u32,
}

/// `_quantise.InputsRounding`.
#[derive(FromPyObject)]
pub struct InputsRounding {
    q_offsets: Option<Contiguous>,
    k_offsets: Option<Contiguous>,
    seed: Option<u32>,
    sm_margin: u32,
}

/// For a tensor that errors call `name`: one of attention's inputs, or `x`.
fn quantiser<'a>(
    device: &Card,
    (name, x): (&'static str, &'a RawTensor),
    offsets: &'a Option<Contiguous>,
) -> Result<Quantiser<'a>> {
    let quantiser = Quantiser::new(view(device, name, x)?).named(name);
    let Some(offsets) = offsets else { return Ok(quantiser) };
    Ok(match name {
        "x" => quantiser.offsets(view(device, "offsets", offsets)?),
        "q" => quantiser.q_offsets(view(device, "q_offsets", offsets)?),
        _ => quantiser.k_offsets(view(device, "k_offsets", offsets)?),
    })
}

impl Rounding {
    fn name(&self) -> &'static str {
        ["q", "k", "v"].into_iter().find(|&it| self.name == it).unwrap_or("x")
    }

    fn quantiser<'a>(&'a self, device: &Card, x: &'a RawTensor) -> Result<Quantiser<'a>> {
        let mut quantiser = quantiser(device, (self.name(), x), &self.offsets)?
            .centre(self.centre)
            .sm_margin(self.sm_margin);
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
    enqueue(py, &Site::of("attention", rounding.name(), x.owner.bind(py))?, |device| {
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

/// Rounds `q`, `k` and `v` to FP8 for attention. The results are the data and the scales of each.
#[pyfunction]
pub fn quantise_inputs(
    py: Python,
    inputs: [Strided; 3],
    rounding: InputsRounding,
    _tuning: &Tuning,
    results: [Fresh; 6],
) -> PyResult<()> {
    let [q, k, v] = &inputs;
    enqueue(py, &Site::of("attention", "k", k.owner.bind(py))?, |device| {
        let job = |input, offsets, at: usize| {
            let quantiser = quantiser(device, input, offsets)?.sm_margin(rounding.sm_margin);
            let data = view(device, "data", &results[2 * at])?;
            Ok::<_, Error>((quantiser, data, view(device, "scales", &results[2 * at + 1])?))
        };
        let mut keys = job(("k", k), &rounding.k_offsets, 1)?;
        keys.0 = rounding.seed.map_or(keys.0, |seed| keys.0.rotate(seed));
        let mut queries = job(("q", q), &rounding.q_offsets, 0)?;
        queries.0 = queries.0.for_keys(keys.1, keys.2);
        let mut values = job(("v", v), &rounding.k_offsets, 2)?;
        values.0 = values.0.centre(false);
        Quantiser::all_to_fp8(device, &[keys, queries, values])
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
