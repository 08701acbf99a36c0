//! The GPU and stream, or the simulator, that a call runs on.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyValueError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use pyo3::sync::PyOnceLock;
use tlx_runtime::{Arch, Error, Rule, SimulatorOptions};

use crate::dlpack::Location;
use crate::error::exception;
use crate::interrupt::is_interrupted;
use crate::prepared::Cache;
use crate::torch::Torch;

/// A GPU or a simulated card.
#[pyclass(frozen, module = "tlx_kernels._native")]
pub struct Device {
    card: tlx_runtime::Device,
    pub prepared: Cache,
}

/// The GPUs that have been used. Like each lock of this crate, it is held only under the
/// interpreter's, so no fork finds it held.
fn gpus() -> MutexGuard<'static, BTreeMap<usize, Py<Device>>> {
    static GPUS: Mutex<BTreeMap<usize, Py<Device>>> = Mutex::new(BTreeMap::new());
    GPUS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The `ContextVar` that holds the simulator of CPU tensors.
#[pyfunction]
pub fn current_simulator(py: Python<'_>) -> PyResult<&Bound<'_, PyAny>> {
    static VARIABLE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let make = || py.import("contextvars")?.call_method1("ContextVar", ("simulator",));
    Ok(VARIABLE.get_or_try_init(py, || make().map(Bound::unbind))?.bind(py))
}

#[pymethods]
impl Device {
    #[staticmethod]
    fn simulator(
        arch: &str,
        seed: u64,
        sm_count: Option<u32>,
        allow: Vec<PyBackedStr>,
    ) -> PyResult<Self> {
        let arch =
            arch.parse::<Arch>().map_err(|error| PyValueError::new_err(error.to_string()))?;
        let mut options = SimulatorOptions::default();
        options.seed = seed;
        options.resident_ctas = sm_count.unwrap_or(options.resident_ctas);
        for name in allow {
            let rule =
                name.parse::<Rule>().map_err(|error| PyValueError::new_err(error.to_string()))?;
            options = options.allow(rule);
        }
        Ok(Self::new(tlx_runtime::Device::interruptible_simulator(arch, options, is_interrupted)))
    }

    /// How many calls it keeps prepared.
    fn prepared_calls(&self) -> usize {
        self.prepared.len()
    }

    fn check_alarms(&self) -> PyResult<()> {
        self.card.check_alarms().map_err(exception)
    }
}

impl Device {
    fn new(card: tlx_runtime::Device) -> Self {
        Self { card, prepared: Cache::default() }
    }

    /// The one that reaches tensors at `location`, if any does.
    fn at(py: Python, location: Location) -> PyResult<Option<Py<Self>>> {
        match location {
            Location::Gpu(ordinal) => {
                if let Some(gpu) = gpus().get(&ordinal) {
                    return Ok(Some(gpu.clone_ref(py)));
                }
                let gpu = Self::new(tlx_runtime::Device::cuda(ordinal).map_err(exception)?);
                let gpu = Py::new(py, gpu)?;
                Ok(Some(gpus().entry(ordinal).or_insert(gpu).clone_ref(py)))
            }
            Location::Host => {
                let found =
                    current_simulator(py)?.call_method1(intern!(py, "get"), (py.None(),))?;
                Ok(found.extract()?)
            }
            Location::Elsewhere => Ok(None),
        }
    }
}

/// A device, on PyTorch's current stream.
pub struct Site {
    pub owner: Py<Device>,
    pub location: Location,
    pub stream: usize,
    pub device: tlx_runtime::Device,
}

impl Site {
    /// `None` if nothing runs on tensors at `location`.
    pub fn at(py: Python, location: Location) -> PyResult<Option<Self>> {
        let Some(owner) = Device::at(py, location)? else { return Ok(None) };
        let stream = match location {
            Location::Gpu(ordinal) => Torch::get(py)?.current_stream(py, ordinal)?,
            _ => 0,
        };
        // SAFETY: this is PyTorch's current stream of this GPU, whose own streams are never
        // destroyed. The manual asks the same of others.
        let device =
            unsafe { owner.get().card.on_stream(ptr::with_exposed_provenance_mut(stream)) };
        Ok(Some(Self { owner, location, stream, device }))
    }

    /// That of `tensor`, which is the argument `name` of `function`.
    pub fn of(function: &str, name: &str, tensor: &Bound<PyAny>) -> PyResult<Self> {
        let location = Location::of(tensor)?;
        match Self::at(tensor.py(), location)? {
            Some(site) => Ok(site),
            None => Err(unreachable(function, name, &tensor.getattr("device")?.to_string())),
        }
    }

    /// That of a call of `function` that has no tensor to tell it, but only the argument `name`.
    pub fn by_default(py: Python, function: &str, name: &str) -> PyResult<Self> {
        if let Some(simulator) = Self::at(py, Location::Host)? {
            return Ok(simulator);
        }
        let torch = Torch::get(py)?;
        let has_gpu =
            torch.module(py).getattr("cuda")?.call_method0("is_available")?.is_truthy()?;
        let location = if has_gpu { Location::Gpu(torch.current_gpu(py)?) } else { Location::Host };
        Self::at(py, location)?.ok_or_else(|| unreachable(function, name, "cpu"))
    }
}

fn unreachable(function: &str, name: &str, device: &str) -> PyErr {
    let advice = r#"use a GPU, or CPU tensors within `with tlx_kernels.simulate("sm_100a"):`"#;
    exception(Error::argument(function, name, format!("it is on {device}; {advice}")))
}

/// Waits for the current stream of each GPU that this package has used.
///
/// If a kernel has found a fault in an argument, such as offsets that fall, it raises a
/// `ValueError` that names it, unless a later call has done so.
///
/// If a debug build has trapped, it raises `KernelTimeout`, which names each task, barrier and
/// line that waited too long. It does so even after PyTorch has reported the failure.
#[pyfunction]
pub fn synchronize(py: Python) -> PyResult<()> {
    let used = Vec::from_iter(gpus().keys().copied().map(Location::Gpu));
    for location in used.into_iter().chain([Location::Host]) {
        if let Some(Site { device, .. }) = Site::at(py, location)? {
            py.detach(|| device.synchronize()).map_err(exception)?;
        }
    }
    Ok(())
}

/// Prints what kernels have left to report, as the process ends.
///
/// PyTorch usually sees a trap first, and can only call it an unspecified launch failure. A fault in
/// an argument of the last call has had no later one to report it.
#[pyfunction]
pub fn explain_traps(py: Python) {
    let cards = Vec::from_iter(gpus().values().map(|gpu| gpu.get().card.clone()));
    for card in cards {
        let assertion = card.failed_assertion().map(|error| error.to_string());
        let waits = card.stalled_waits().into_iter().map(|wait| format!("timed out: {wait}"));
        let fault = card.check_alarms().err().map(|error| exception(error).value(py).to_string());
        for line in assertion.into_iter().chain(waits).chain(fault) {
            eprintln!("tlx_kernels: {line}");
        }
    }
}
