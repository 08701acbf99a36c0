//! Python values in which a prepared call's tensors stand by their numbers.

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::tensor::is_tensor;

pub enum Template {
    Tensor(usize),
    /// It holds no tensor.
    Constant(Py<PyAny>),
    Tuple(Vec<Template>),
}

impl Template {
    /// `None` if `value` holds a tensor that is not among `tensors`. Lists count as tuples.
    pub fn of(value: &Bound<PyAny>, tensors: &[Bound<PyAny>]) -> PyResult<Option<Self>> {
        if is_tensor(value)? {
            return Ok(tensors.iter().position(|known| known.is(value)).map(Self::Tensor));
        }
        if value.is_instance_of::<PyTuple>() || value.is_instance_of::<PyList>() {
            let items = value.try_iter()?.map(|item| Self::of(&item?, tensors));
            let Some(items) = items.collect::<PyResult<Option<Vec<_>>>>()? else { return Ok(None) };
            if items.iter().any(|item| !matches!(item, Self::Constant(_))) {
                return Ok(Some(Self::Tuple(items)));
            }
        }
        Ok(Some(Self::Constant(value.clone().unbind())))
    }

    pub fn fill<'py>(
        &self,
        py: Python<'py>,
        tensors: &[Bound<'py, PyAny>],
    ) -> PyResult<Bound<'py, PyAny>> {
        Ok(match self {
            Self::Tensor(number) => tensors[*number].clone(),
            Self::Constant(value) => value.bind(py).clone(),
            Self::Tuple(items) => {
                let items = items.iter().map(|item| item.fill(py, tensors));
                PyTuple::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any()
            }
        })
    }
}
