//! Devices and streams, as the Python half names them.

use std::ptr;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tlx_runtime::{Arch, Rule, SimulatorOptions};

use crate::error::exception;
use crate::interrupt::is_interrupted;

/// A GPU or a simulated card.
#[pyclass(frozen, module = "tlx_kernels._native")]
pub struct Device(tlx_runtime::Device);

#[pymethods]
impl Device {
    #[staticmethod]
    fn cuda(ordinal: usize) -> PyResult<Self> {
        tlx_runtime::Device::cuda(ordinal).map(Self).map_err(exception)
    }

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
        Ok(Self(tlx_runtime::Device::interruptible_simulator(arch, options, is_interrupted)))
    }

    fn stalled_waits(&self) -> Vec<String> {
        self.0.stalled_waits().iter().map(ToString::to_string).collect()
    }

    fn failed_assertion(&self) -> Option<String> {
        self.0.failed_assertion().map(|error| error.to_string())
    }

    fn check_alarms(&self) -> PyResult<()> {
        self.0.check_alarms().map_err(exception)
    }

    fn synchronize(&self, py: Python, stream: usize) -> PyResult<()> {
        let device = self.on_stream(stream);
        py.detach(|| device.synchronize()).map_err(exception)
    }
}

impl Device {
    pub fn on_stream(&self, stream: usize) -> tlx_runtime::Device {
        // SAFETY: the Python half passes PyTorch's current stream of this GPU, whose own streams
        // are never destroyed. The manual asks the same of others.
        unsafe { self.0.on_stream(ptr::with_exposed_provenance_mut(stream)) }
    }
}
