//! What this half asks of PyTorch. Its private names come from `tlx_kernels._torch`.

use std::sync::OnceLock;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyTuple, PyType};

use crate::dlpack::{Layout, Location};

/// The name that the package was imported under. The race renames a second copy.
pub static PACKAGE: OnceLock<String> = OnceLock::new();

pub struct Torch {
    module: Py<PyModule>,
    pub tensor: Py<PyType>,
    parameter: Py<PyType>,
    pub dtype: Py<PyType>,
    ours: Adapters,
}

/// Those of `_torch.py`.
#[derive(FromPyObject)]
struct Adapters {
    empty_on_gpu: Option<Py<PyAny>>,
    empty_on_cpu: Option<Py<PyAny>>,
    current_device: Py<PyAny>,
    current_stream: Py<PyAny>,
    is_deterministic: Py<PyAny>,
    may_autocast: Py<PyAny>,
    is_zero: Py<PyAny>,
}

impl Torch {
    pub fn get(py: Python) -> PyResult<&'static Self> {
        static TORCH: PyOnceLock<Torch> = PyOnceLock::new();
        TORCH.get_or_try_init(py, || {
            let module = py.import("torch")?;
            Ok(Self {
                tensor: module.getattr("Tensor")?.extract()?,
                parameter: module.getattr("nn")?.getattr("Parameter")?.extract()?,
                dtype: module.getattr("dtype")?.extract()?,
                ours: py
                    .import(format!("{}._torch", PACKAGE.get().map_or("tlx_kernels", |it| it)))?
                    .extract()?,
                module: module.unbind(),
            })
        })
    }

    pub fn module<'py>(&self, py: Python<'py>) -> &Bound<'py, PyModule> {
        self.module.bind(py)
    }

    /// Whether `object` is a tensor of no subclass that could change what it means.
    pub fn is_plain(&self, object: &Bound<PyAny>) -> bool {
        [&self.tensor, &self.parameter].iter().any(|it| it.as_ptr() == object.get_type_ptr().cast())
    }

    pub fn current_stream(&self, py: Python, gpu: usize) -> PyResult<usize> {
        self.ours.current_stream.bind(py).call1((gpu,))?.extract()
    }

    pub fn current_gpu(&self, py: Python) -> PyResult<usize> {
        self.ours.current_device.bind(py).call0()?.extract()
    }

    pub fn is_deterministic(&self, py: Python) -> PyResult<bool> {
        self.ours.is_deterministic.bind(py).call0()?.is_truthy()
    }

    pub fn is_grad_enabled(&self, py: Python) -> PyResult<bool> {
        self.module(py).call_method0(intern!(py, "is_grad_enabled"))?.is_truthy()
    }

    /// Autograd gives no memory to a gradient that it knows to be zero.
    pub fn is_zero(&self, gradient: &Bound<PyAny>) -> PyResult<bool> {
        self.ours.is_zero.bind(gradient.py()).call1((gradient,))?.is_truthy()
    }

    /// The type that autocast gives to tensors at `location`, if it is on.
    pub fn autocast<'py>(
        &self,
        py: Python<'py>,
        location: Location,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let kind =
            if location == Location::Host { intern!(py, "cpu") } else { intern!(py, "cuda") };
        let ask = |question| self.module(py).call_method1(question, (kind,));
        let is_on = self.ours.may_autocast.bind(py).call0()?.is_truthy()?
            && ask(intern!(py, "is_autocast_enabled"))?.is_truthy()?;
        is_on.then(|| ask(intern!(py, "get_autocast_dtype"))).transpose()
    }
}

/// The shape, strides and type of a tensor that is yet to be allocated.
pub struct Blank(Py<PyTuple>);

impl Blank {
    pub fn like(tensor: &Bound<PyAny>, layout: &Layout) -> PyResult<Self> {
        let (shape, strides) = layout.shape_and_strides();
        Self::new(shape, strides, tensor.getattr(intern!(tensor.py(), "dtype"))?)
    }

    pub fn bytes(py: Python, count: usize) -> PyResult<Self> {
        Self::new(&[count], &[1], Torch::get(py)?.module(py).getattr(intern!(py, "uint8"))?)
    }

    fn new(shape: &[usize], strides: &[usize], dtype: Bound<PyAny>) -> PyResult<Self> {
        let py = dtype.py();
        let all = (PyTuple::new(py, shape)?, PyTuple::new(py, strides)?, dtype);
        Ok(Self(all.into_pyobject(py)?.unbind()))
    }
}

/// The fastest way to unwritten tensors at one location.
pub struct Allocator<'py> {
    py: Python<'py>,
    location: Location,
    shortcut: Option<&'static Py<PyAny>>,
}

impl<'py> Allocator<'py> {
    pub fn new(py: Python<'py>, location: Location) -> PyResult<Self> {
        let torch = Torch::get(py)?;
        let shortcut = match location {
            // PyTorch's public functions then fill what they allocate.
            _ if torch.is_deterministic(py)? => None,
            Location::Gpu(gpu) if gpu == torch.current_gpu(py)? => torch.ours.empty_on_gpu.as_ref(),
            Location::Host => torch.ours.empty_on_cpu.as_ref(),
            _ => None,
        };
        Ok(Self { py, location, shortcut })
    }

    /// The tensor, and its address.
    pub fn allocate(&self, blank: &Blank) -> PyResult<(Bound<'py, PyAny>, u64)> {
        let tensor = self.empty(blank)?;
        let address = tensor.call_method0(intern!(self.py, "data_ptr"))?.extract()?;
        Ok((tensor, address))
    }

    fn empty(&self, blank: &Blank) -> PyResult<Bound<'py, PyAny>> {
        let blank = blank.0.bind(self.py);
        if let Some(empty) = self.shortcut {
            return empty.bind(self.py).call1(blank);
        }
        let keywords = [("dtype", blank.get_item(2)?)].into_py_dict(self.py)?;
        keywords.set_item("device", self.location.to_string())?;
        let torch = Torch::get(self.py)?.module(self.py);
        torch.call_method("empty_strided", blank.get_slice(0, 2), Some(&keywords))
    }
}

/// `like.new_empty(shape, dtype=dtype)`, at half its cost. `like` is a fake, or a call is eager.
#[pyfunction]
pub fn new_empty<'py>(
    like: &Bound<'py, PyAny>,
    shape: &Bound<'py, PyTuple>,
    dtype: Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = like.py();
    let is_plain = Torch::get(py)?.is_plain(like);
    let location = if is_plain { Location::of(like)? } else { Location::Elsewhere };
    if location == Location::Elsewhere {
        return like.call_method(
            "new_empty",
            (shape,),
            Some(&[("dtype", dtype)].into_py_dict(py)?),
        );
    }
    let shape = shape.iter().map(|extent| extent.extract()).collect::<PyResult<Vec<usize>>>()?;
    let mut strides = vec![1usize; shape.len()];
    for axis in (1..shape.len()).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    Allocator::new(py, location)?.empty(&Blank::new(&shape, &strides, dtype)?)
}
