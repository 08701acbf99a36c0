//! Torch tensors as arguments.

use std::fmt::Display;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;
use tlx_runtime::{Device, Dtype, Error, Tensor};

use crate::dlpack::{Layout, Location};

/// Any `torch.Tensor`. What is wrong with it comes out in [`RawTensor::view`], which knows its name.
pub struct RawTensor {
    owner: Py<PyAny>,
    layout: Option<Layout>,
    /// The address after its storage.
    storage_end: u64,
}

pub fn is_tensor(object: &Bound<PyAny>) -> PyResult<bool> {
    static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    object.is_instance(TENSOR.import(object.py(), "torch", "Tensor")?)
}

impl FromPyObject<'_, '_> for RawTensor {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        if !is_tensor(&object)? {
            return Err(PyTypeError::new_err("expected a tensor"));
        }
        let (py, mut layout, mut storage_end) = (object.py(), Layout::of(&object)?, 0);
        if layout.is_some() {
            let storage = object.call_method0(intern!(py, "untyped_storage"))?;
            let number = |name| storage.call_method0(name)?.extract::<u64>();
            // A tensor with no memory of its own has a size, but no address.
            if let start @ 1.. = number(intern!(py, "data_ptr"))? {
                storage_end = start + number(intern!(py, "nbytes"))?;
            }
            if object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
                layout = None;
            }
        }
        Ok(Self { owner: object.to_owned().unbind(), layout, storage_end })
    }
}

impl RawTensor {
    /// A plain tensor that the Python half has just allocated, which needs fewer questions.
    pub fn fresh(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let layout = Layout::of(tensor)?;
        Ok(Self { owner: tensor.clone().unbind(), layout, storage_end: u64::MAX })
    }

    fn part(&self, py: Python, index: usize) -> Self {
        let layout = self.layout.as_ref().and_then(|layout| layout.part(index));
        Self { owner: self.owner.clone_ref(py), layout, storage_end: self.storage_end }
    }

    /// Views the argument `name` of `function`. PyTorch has no FP6, so where such elements are
    /// `wanted`, bytes stand for them.
    pub fn view(
        &self,
        wanted: Option<Dtype>,
        device: &Device,
        function: &str,
        name: &str,
    ) -> Result<Tensor<'_>, Error> {
        let refuse = |reason: &dyn Display| Error::argument(function, name, reason);
        let here = device.ordinal().map_or(Location::Host, Location::Gpu);
        let Some(layout) = self.layout.as_ref().filter(|layout| layout.location == here) else {
            let here = device.ordinal().map_or("cpu".into(), |ordinal| format!("cuda:{ordinal}"));
            return Err(match self.attribute("device") {
                there if there == here => refuse(&"expected a plain, strided tensor"),
                there => refuse(&format!("it is on {there}, not on {here}")),
            });
        };
        let dtype = match (layout.dtype, wanted) {
            (Some(Dtype::U8), Some(fp6 @ (Dtype::E2m3 | Dtype::E3m2))) => fp6,
            (Some(dtype), _) => dtype,
            (None, _) => self.attribute("dtype").parse().map_err(|error| refuse(&error))?,
        };
        let (shape, strides) = layout.shape_and_strides();
        // SAFETY: this is a strided tensor on `device`, which we hold during the call. PyTorch's
        // allocator then reuses its memory only in stream order. The view is dropped unused if it
        // leaves its storage.
        match unsafe { Tensor::from_raw_parts(device, dtype, layout.address, shape, strides) } {
            // A view outlives the shrinking of its storage, which is how FSDP frees parameters.
            Ok(view) if !view.is_empty() && view.byte_range().end > self.storage_end => {
                Err(refuse(&"the tensor's storage was freed or shrunk"))
            }
            Err(Error::Argument { reason, .. }) => Err(refuse(&reason)),
            other => other,
        }
    }

    fn attribute(&self, name: &str) -> String {
        Python::attach(|py| {
            self.owner.getattr(py, name).map(|it| it.to_string()).unwrap_or_default()
        })
    }
}

/// `q`, `k` and `v` or their gradients, from those three, from `q` and a packed `kv`, or from a
/// packed `qkv`. PyTorch's `unbind` would cost the host microseconds.
pub struct Qkv(pub [RawTensor; 3]);

impl FromPyObject<'_, '_> for Qkv {
    type Error = PyErr;

    fn extract(object: Borrowed<PyAny>) -> PyResult<Self> {
        let (py, at) = (object.py(), |index| object.get_item(index)?.extract::<RawTensor>());
        Ok(Self(match object.len()? {
            1 => at(0).map(|qkv| [0, 1, 2].map(|index| qkv.part(py, index)))?,
            2 => {
                let kv = at(1)?;
                [at(0)?, kv.part(py, 0), kv.part(py, 1)]
            }
            _ => [at(0)?, at(1)?, at(2)?],
        }))
    }
}
