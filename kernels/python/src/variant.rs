//! Variants, and their arguments from Python's values.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use tlx_kernels::Field;
use tlx_runtime::{Arg, Device, Dtype, Error, Result};

use crate::attention::view;
use crate::error::exception;
use crate::kernel::scalar;
use crate::tensor::RawTensor;

/// A variant's kernels, and its fields.
#[pyclass(frozen, module = "tlx_kernels._native")]
pub struct Variant(tlx_kernels::Variant, Vec<Field>);

#[pymethods]
impl Variant {
    #[new]
    fn new(name: &str, folder: PathBuf) -> PyResult<Self> {
        // SAFETY: whoever loads a kernel vouches for it; `load_variant` says so.
        let variant = unsafe { tlx_kernels::Variant::load(folder, name) }.map_err(exception)?;
        let fields = variant.fields();
        Ok(Self(variant, fields))
    }

    /// The name and type of each field, whether it takes a tensor, and whether that is learned.
    fn fields(&self) -> Vec<(&str, &str, bool, bool)> {
        self.1.iter().map(|it| (&*it.name, it.dtype.name(), it.is_tensor, it.is_learned)).collect()
    }
}

/// A variant, with its tables and its scalars by name.
#[derive(FromPyObject)]
pub struct VariantCall(Py<Variant>, Vec<(PyBackedStr, RawTensor)>, Vec<(PyBackedStr, Py<PyAny>)>);

type Arguments<'a> = Vec<(&'a str, Arg<'a>)>;

impl VariantCall {
    /// The kernels and their arguments. Python's numbers get the types of their fields.
    pub fn bind(&self, device: &Device) -> Result<(&tlx_kernels::Variant, Arguments<'_>)> {
        let Self(variant, tables, scalars) = self;
        let Variant(kernels, fields) = variant.get();
        let tables =
            tables.iter().map(|(name, raw)| Ok((&**name, view(device, name, raw)?.into())));
        let scalars = scalars.iter().map(|(name, value)| {
            let dtype =
                fields.iter().find(|it| it.name == **name).map_or(Dtype::F32, |it| it.dtype);
            let arg = Python::attach(|py| scalar(dtype, value.bind(py)));
            let refusal =
                || Error::argument("attention", name, format!("expected {dtype}, found {value}"));
            Ok((&**name, arg.ok_or_else(refusal)?))
        });
        Ok((kernels, tables.chain(scalars).collect::<Result<_>>()?))
    }
}
