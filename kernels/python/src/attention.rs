//! Attention on the Python half's tensors.

use std::sync::{Mutex, PoisonError};

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tlx_kernels::{Alignment, Attention, Gradients, Scheduler};
use tlx_runtime::{Error, Result, Tensor};

use crate::device::Device;
use crate::error::exception_on;
use crate::kernel::Kernel;
use crate::sparse::RawBlocks;
use crate::tensor::RawTensor;
use crate::variant::Scores;

/// An order for the forward pass's tiles.
#[pyclass(frozen, module = "tlx_kernels._native")]
pub struct Plan {
    tiles: tlx_kernels::Plan,
    /// The stream that frees it, and then each other one that has used it.
    streams: Mutex<Vec<(usize, tlx_runtime::Device)>>,
}

impl Plan {
    fn used_on(&self, stream: usize, device: &tlx_runtime::Device) -> &tlx_kernels::Plan {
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

/// `_passes.Options`: the scale, causal, the window's bounds, top-left, a shared query, deterministic,
/// the margin and the longest keys.
#[derive(FromPyObject)]
struct Options(Option<f32>, bool, Option<i64>, Option<i64>, bool, bool, bool, u32, Option<i64>);

/// `_tuning.Tuning`: the scheduler, the backward's CTAs, the checking mode, the forward and backward
/// kernels, and the plan.
#[derive(FromPyObject)]
struct Tuning(
    Option<PyBackedStr>,
    Option<u32>,
    bool,
    Option<Py<Kernel>>,
    Option<Py<Kernel>>,
    Option<Py<Plan>>,
);

/// What both passes take: the device and stream, `q`, `k` and `v`, the query offsets, key offsets and
/// used keys, and the settings.
#[derive(FromPyObject)]
pub struct Call(
    Py<Device>,
    usize,
    [RawTensor; 3],
    [Option<RawTensor>; 3],
    Options,
    Tuning,
    Option<Scores>,
);

impl Call {
    /// Gives `run` the device and the attention that the call describes.
    pub fn with<'a, R>(
        &'a self,
        run: impl FnOnce(&tlx_runtime::Device, Attention<'a>) -> PyResult<Result<R>>,
    ) -> PyResult<R> {
        let device = self.0.get().on_stream(self.1);
        let outcome = match self.attention(&device) {
            Ok(attention) => run(&device, attention)?,
            Err(error) => Err(error),
        };
        outcome.map_err(|error| exception_on(&device, error))
    }

    /// As [`Call::with_blocks`], with the call's variant or its options on the scores.
    fn with_scores(
        &self,
        blocks: Option<RawBlocks>,
        run: impl FnOnce(&tlx_runtime::Device, Attention) -> PyResult<Result<()>>,
    ) -> PyResult<()> {
        self.with_blocks(blocks, |device, attention| match &self.6 {
            None => run(device, attention),
            Some(scores) => match scores.arguments(device) {
                Ok(arguments) => run(device, scores.apply(attention, &arguments)),
                Err(error) => Ok(Err(error)),
            },
        })
    }

    fn attention(&self, device: &tlx_runtime::Device) -> Result<Attention<'_>> {
        let Self(_, _, [q, k, v], [q_offsets, k_offsets, k_used], options, tuning, _) = self;
        let Options(scale, causal, left, right, top_left, shared_q, deterministic, margin, longest) =
            *options;
        let Tuning(scheduler, backward_ctas, check_offsets, forward, backward, plan) = tuning;
        let bound = |bound: i64| bound.clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        let mut attention =
            Attention::new(view(device, "q", q)?, view(device, "k", k)?, view(device, "v", v)?)
                .causal(causal)
                .window(left.map(bound), right.map(bound))
                .alignment(if top_left { Alignment::TopLeft } else { Alignment::BottomRight })
                .shared_q(shared_q)
                .deterministic(deterministic)
                .sm_margin(margin)
                .check_offsets(*check_offsets);
        if let Some(offsets) = q_offsets {
            attention = attention.q_offsets(view(device, "q_offsets", offsets)?);
        }
        if let Some(offsets) = k_offsets {
            attention = attention.k_offsets(view(device, "k_offsets", offsets)?);
        }
        if let Some(lengths) = k_used {
            attention = attention.k_used(view(device, "k_used", lengths)?);
        }
        if let Some(keys) = longest.and_then(|keys| keys.try_into().ok()) {
            attention = attention.longest_keys(keys);
        }
        if let Some(scale) = scale {
            attention = attention.scale(scale);
        }
        if let Some(name) = scheduler {
            attention = attention.scheduler(scheduler_named(name)?);
        }
        if let Some(ctas) = *backward_ctas {
            attention = attention.backward_ctas(ctas);
        }
        if let Some(plan) = plan {
            attention = attention.plan(plan.get().used_on(self.1, device));
        }
        if let Some(kernel) = forward {
            // SAFETY: whoever loads a kernel vouches for it; `load` says so.
            attention = unsafe { attention.with_forward_kernel(&kernel.get().0) };
        }
        if let Some(kernel) = backward {
            // SAFETY: as above.
            attention = unsafe { attention.with_backward_kernel(&kernel.get().0) };
        }
        Ok(attention)
    }
}

pub fn view<'a>(
    device: &tlx_runtime::Device,
    name: &str,
    raw: &'a RawTensor,
) -> Result<Tensor<'a>> {
    raw.view(None, device, "attention", name)
}

fn scheduler_named(name: &str) -> Result<Scheduler> {
    match name {
        "zigzag" => Ok(Scheduler::Zigzag),
        "counter" => Ok(Scheduler::Counter),
        "launch_control" => Ok(Scheduler::LaunchControl),
        _ => {
            let reason = format!("expected zigzag, counter or launch_control, found `{name}`");
            Err(Error::argument("attention", "scheduler", reason))
        }
    }
}

/// Runs `pass` without the interpreter's lock, on scratch from `allocate(bytes)` if it needs any.
pub fn with_scratch(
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

/// Enqueues the forward pass.
#[pyfunction]
pub fn attention_forward(
    call: Call,
    #[pyo3(from_py_with = RawTensor::fresh)] out: RawTensor,
    #[pyo3(from_py_with = RawTensor::fresh)] lse: RawTensor,
    allocate: &Bound<PyAny>,
    blocks: Option<RawBlocks>,
) -> PyResult<()> {
    call.with_scores(blocks, |device, attention| {
        let bytes = attention.forward_scratch_bytes(device);
        with_scratch(allocate, device, attention, bytes, |attention| {
            attention.forward(device, view(device, "out", &out)?, view(device, "lse", &lse)?)
        })
    })
}

/// Enqueues the backward pass, which reads `out`, `lse` and `dout`, and writes `dq`, `dk`, `dv`
/// and the gradients of the variant's `learned` tensors.
#[pyfunction]
pub fn attention_backward(
    call: Call,
    tensors: [RawTensor; 6],
    dlse: Option<RawTensor>,
    learned: Vec<(PyBackedStr, RawTensor)>,
    allocate: &Bound<PyAny>,
    blocks: Option<RawBlocks>,
) -> PyResult<()> {
    call.with_scores(blocks, |device, attention| {
        let bytes = attention.backward_scratch_bytes(device);
        with_scratch(allocate, device, attention, bytes, |attention| {
            let at = |index: usize, name| view(device, name, &tensors[index]);
            let mut gradients =
                Gradients::new(at(2, "dout")?, at(3, "dq")?, at(4, "dk")?, at(5, "dv")?);
            if let Some(dlse) = &dlse {
                gradients = gradients.dlse(view(device, "dlse", dlse)?);
            }
            let learned = learned.iter().map(|(name, raw)| Ok((&**name, view(device, name, raw)?)));
            let learned = learned.collect::<Result<Vec<_>>>()?;
            attention.backward(device, at(0, "out")?, at(1, "lse")?, gradients.learned(&learned))
        })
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
