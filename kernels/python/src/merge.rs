//! Merging on the Python half's tensors. The inputs are each part's output, and then each part's LSE.

use pyo3::prelude::*;
use tlx_kernels::Merge;
use tlx_runtime::{Device, Dtype, Result, Tensor};

use crate::attention::view;
use crate::device::Site;
use crate::dlpack::Location;
use crate::prepared::enqueue;
use crate::tensor::{Aligned, Fresh, RawTensor, readable_gradient};

/// Whether the kernels take these parts, whose shapes agree.
#[pyfunction]
pub fn merge_takes(py: Python, outs: Vec<RawTensor>, lses: Vec<RawTensor>) -> PyResult<bool> {
    let Ok(Some(Site { device, .. })) = Site::at(py, Location::of(outs[0].owner.bind(py))?) else {
        return Ok(false);
    };
    let kind = |raw: &RawTensor| {
        let view = raw.view(None, &device, "merge", "outs").ok()?;
        Some((view.dtype(), view.shape().to_vec()))
    };
    let first = kind(&outs[0]);
    Ok(first.as_ref().is_some_and(|(dtype, shape)| Merge::takes(outs.len(), *dtype, shape))
        && outs.iter().all(|out| kind(out) == first)
        && lses.iter().all(|lse| kind(lse).is_some_and(|(dtype, _)| dtype == Dtype::F32)))
}

/// Writes the output and the LSE.
#[pyfunction]
pub fn merge_forward(
    py: Python,
    inputs: Vec<Aligned>,
    _options: &Bound<PyAny>,
    _tuning: &Bound<PyAny>,
    results: [Fresh; 2],
) -> PyResult<()> {
    enqueue(py, &Site::of("attention", "outs", inputs[0].owner.bind(py))?, |device| {
        let [outs, lses] = halves(device, inputs.iter().map(|it| &**it))?;
        let [out, lse] = [&results[0], &results[1]].map(|it| view(device, "outs", it));
        Merge::new(&outs, &lses).forward(device, out?, lse?)
    })
}

/// Writes the gradient of each input. It keeps no outputs.
#[pyfunction]
pub fn merge_backward(
    inputs: Vec<Aligned>,
    _options: &Bound<PyAny>,
    _tuning: &Bound<PyAny>,
    results: Vec<Fresh>,
    _outputs: &Bound<PyAny>,
    dout: &Bound<PyAny>,
    dlse: &Bound<PyAny>,
) -> PyResult<()> {
    let py = dout.py();
    let read = |gradient, like: &RawTensor| {
        readable_gradient(gradient, like.owner.bind(py))?.extract::<Aligned>()
    };
    let dout = read(dout, &inputs[0])?;
    let dlse = (!dlse.is_none()).then(|| read(dlse, &inputs[inputs.len() - 1])).transpose()?;
    enqueue(py, &Site::of("attention", "outs", inputs[0].owner.bind(py))?, |device| {
        let [outs, lses] = halves(device, inputs.iter().map(|it| &**it))?;
        let [douts, dlses] = halves(device, results.iter().map(|it| &**it))?;
        let dlse = dlse.as_ref().map(|it| view(device, "dlse", it)).transpose()?;
        let upstream = (view(device, "dout", &dout)?, dlse);
        Merge::new(&outs, &lses).backward(device, upstream, (&douts, &dlses))
    })
}

fn halves<'a>(
    device: &Device,
    tensors: impl Iterator<Item = &'a RawTensor>,
) -> Result<[Vec<Tensor<'a>>; 2]> {
    let mut outs = tensors.map(|raw| view(device, "outs", raw)).collect::<Result<Vec<_>>>()?;
    let lses = outs.split_off(outs.len() / 2);
    Ok([outs, lses])
}
