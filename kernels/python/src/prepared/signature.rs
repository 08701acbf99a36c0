//! All that a call depends on, but for the addresses and contents of its tensors.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::dlpack::{Layout, Location};
use crate::tensor::Memory;
use crate::torch::Torch;
use crate::tuning::Tuning;

/// No sensible call comes near it, but a list that holds itself would not end.
const LONGEST_KEY: usize = 2048;

pub struct Signature<'py> {
    pub key: Vec<u64>,
    /// Each distinct one.
    pub tensors: Vec<Bound<'py, PyAny>>,
    layouts: Vec<Layout>,
    /// That of all tensors.
    pub location: Location,
    torch: &'static Torch,
    /// Whether a tensor that requires a gradient would get one.
    is_learning: bool,
}

/// Whether a value could be added.
type Added = PyResult<bool>;

impl<'py> Signature<'py> {
    /// `None` if an argument is unfit, or cannot be compared.
    pub fn of(
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
        kwargs: Option<&Bound<'py, PyDict>>,
        is_public: bool,
    ) -> PyResult<Option<Self>> {
        let (py, torch) = (function.py(), Torch::get(function.py())?);
        let mut signature = Self {
            key: Vec::with_capacity(120),
            tensors: Vec::with_capacity(12),
            layouts: Vec::with_capacity(5),
            location: Location::Elsewhere,
            torch,
            is_learning: is_public && torch.is_grad_enabled(py)?,
        };
        signature.key.extend([identity(function), torch.is_deterministic(py)?.into()]);
        if !signature.add(args)? {
            return Ok(None);
        }
        for (name, value) in kwargs.into_iter().flatten() {
            if !(signature.add(&name)? && signature.add(&value)?) {
                return Ok(None);
            }
        }
        if is_public {
            signature
                .key
                .push(torch.autocast(py, signature.location)?.map_or(0, |it| identity(&it)));
            return Ok(signature.add_tuning(Tuning::in_force(py)?.get()).then_some(signature));
        }
        Ok(Some(signature))
    }

    /// Those of the tensors, unless one is not what its layout says. Asking that takes a while, so
    /// the key leaves it out.
    pub fn addresses(&mut self) -> PyResult<Option<Vec<u64>>> {
        let mut addresses = Vec::with_capacity(self.tensors.capacity());
        for (tensor, layout) in self.tensors.iter().zip(self.layouts.drain(..)) {
            addresses.push(layout.address);
            if !Memory::behind(tensor, layout)?.is_plain() {
                return Ok(None);
            }
        }
        Ok(Some(addresses))
    }

    fn add(&mut self, value: &Bound<'py, PyAny>) -> Added {
        let (py, kind) = (value.py(), value.get_type_ptr().cast::<pyo3::ffi::PyObject>());
        if self.key.len() > LONGEST_KEY {
            return Ok(false);
        }
        self.key.push(kind as u64);
        if self.torch.is_plain(value) {
            return self.add_tensor(value);
        }
        if value.is_none()
            || value.is_exact_instance_of::<PyBool>()
            || kind == self.torch.dtype.as_ptr()
        {
            self.key.push(identity(value));
        } else if let Ok(integer) = value.cast_exact::<PyInt>() {
            let Ok(integer) = integer.extract::<i64>() else { return Ok(false) };
            self.key.push(integer as u64);
        } else if let Ok(number) = value.cast_exact::<PyFloat>() {
            self.key.push(number.value().to_bits());
        } else if let Ok(text) = value.cast_exact::<PyString>() {
            let Ok(text) = text.to_str() else { return Ok(false) };
            self.add_text(text);
        } else if let Ok(tuple) = value.cast::<PyTuple>() {
            return self.add_all(tuple.iter());
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            return self.add_all(list.iter());
        } else if let Ok(tuning) = value.cast_exact::<Tuning>() {
            return Ok(self.add_tuning(tuning.get()));
        } else {
            // A variant stands for the name of its kernels.
            return value.getattr(intern!(py, "_identity")).map_or(Ok(false), |it| self.add(&it));
        }
        Ok(true)
    }

    fn add_all(&mut self, values: impl ExactSizeIterator<Item = Bound<'py, PyAny>>) -> Added {
        self.key.push(values.len() as u64);
        for value in values {
            if !self.add(&value)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn add_text(&mut self, text: &str) {
        let word = |bytes: &[u8]| bytes.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
        self.key.push(text.len() as u64);
        self.key.extend(text.as_bytes().chunks(size_of::<u64>()).map(word));
    }

    fn add_tuning(&mut self, tuning: &Tuning) -> bool {
        let Some((scheduler, numbers)) = tuning.plain_choices() else { return false };
        self.add_text(scheduler);
        self.key.extend(numbers);
        true
    }

    fn add_tensor(&mut self, tensor: &Bound<'py, PyAny>) -> Added {
        let known = self.tensors.iter().position(|known| known.is(tensor));
        self.key.push(known.unwrap_or(self.tensors.len()) as u64);
        if known.is_some() {
            return Ok(true);
        }
        let learns = self.is_learning
            && tensor.getattr(intern!(tensor.py(), "requires_grad"))?.is_truthy()?;
        let Some(layout) = Layout::of(tensor)? else { return Ok(false) };
        let is_first = self.tensors.is_empty();
        let (Some(dtype), true) = (layout.dtype, is_first || layout.location == self.location)
        else {
            return Ok(false);
        };
        let (shape, strides) = layout.shape_and_strides();
        self.key.extend([learns.into(), dtype as u64, layout.address % 16, shape.len() as u64]);
        self.key.extend(shape.iter().chain(strides).map(|&number| number as u64));
        self.location = layout.location;
        self.tensors.push(tensor.clone());
        self.layouts.push(layout);
        Ok(true)
    }
}

/// That of an object which outlives the key.
fn identity(object: &Bound<PyAny>) -> u64 {
    object.as_ptr() as u64
}
