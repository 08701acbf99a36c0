//! Reads a tensor's layout through DLPack's exchange API, which builds no Python object.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::exceptions::PyImportError;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;
use tlx_runtime::Dtype;

/// The start of `DLPackExchangeAPI`, in its major version 1.
#[repr(C)]
struct ExchangeApi {
    major: u32,
    _minor: u32,
    _other_entries: [*const c_void; 4],
    describe: Option<Describe>,
}

type Describe = unsafe extern "C" fn(*mut pyo3::ffi::PyObject, *mut DlTensor) -> c_int;

#[repr(C)]
struct DlTensor {
    data: *mut c_void,
    device_type: i32,
    device_id: i32,
    rank: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

/// Where a tensor lies.
#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    Host,
    Gpu(usize),
    Elsewhere,
}

#[derive(Clone)]
pub struct Layout {
    pub location: Location,
    /// `None` if kernels have no such elements.
    pub dtype: Option<Dtype>,
    pub address: u64,
    element_bytes: usize,
    /// The extents, and then the strides.
    axes: Vec<usize>,
}

impl Layout {
    /// `None` if `tensor` is no strided `torch.Tensor` with memory.
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Option<Self>> {
        static DESCRIBE: PyOnceLock<Describe> = PyOnceLock::new();
        let py = tensor.py();
        let describe = DESCRIBE.get_or_try_init(py, || find_describe(py))?;
        let mut found = MaybeUninit::uninit();
        // SAFETY: we hold the interpreter's lock and the object, whose type PyTorch checks.
        if unsafe { describe(tensor.as_ptr(), found.as_mut_ptr()) } != 0 {
            drop(PyErr::take(py));
            return Ok(None);
        }
        // SAFETY: a call that succeeds fills it.
        let found = unsafe { found.assume_init() };
        let mut axes = Vec::with_capacity(2 * found.rank as usize);
        for numbers in [found.shape, found.strides].into_iter().filter(|_| found.rank > 0) {
            // SAFETY: each has a number for each axis, until Python runs again.
            let numbers = unsafe { slice::from_raw_parts(numbers, found.rank as usize) };
            axes.extend(numbers.iter().map(|&number| number as usize));
        }
        let location = match found.device_type {
            1 | 3 => Location::Host,
            2 => Location::Gpu(found.device_id as usize),
            _ => Location::Elsewhere,
        };
        let address = (found.data as u64).wrapping_add(found.byte_offset);
        let element_bytes = usize::from(found.bits) * usize::from(found.lanes) / 8;
        Ok(Some(Self { location, dtype: dtype(&found), address, element_bytes, axes }))
    }

    pub fn shape_and_strides(&self) -> (&[usize], &[usize]) {
        self.axes.split_at(self.axes.len() / 2)
    }

    /// That of one part of a tensor of shape `[.., parts, heads, head_dim]`, if it has that part.
    pub fn part(&self, index: usize) -> Option<Self> {
        let rank = self.axes.len() / 2;
        let (axis, mut part) = (rank.checked_sub(3)?, self.clone());
        let (stride, parts) = (part.axes.remove(rank + axis), part.axes.remove(axis));
        part.address = part.address.wrapping_add((index * stride * self.element_bytes) as u64);
        (index < parts).then_some(part)
    }
}

fn find_describe(py: Python) -> PyResult<Describe> {
    let capsule = py.import("torch")?.getattr("Tensor")?.getattr("__dlpack_c_exchange_api__")?;
    let table = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
    let table = table.cast::<ExchangeApi>().as_ptr();
    // SAFETY: the table is static, starts with its version, and in version 1 has these entries.
    let describe = unsafe { if (*table).major == 1 { (*table).describe } else { None } };
    describe.ok_or_else(|| PyImportError::new_err("this torch is too new; upgrade tlx_kernels"))
}

fn dtype(tensor: &DlTensor) -> Option<Dtype> {
    Some(match (tensor.code, tensor.bits, tensor.lanes) {
        (0, 8, 1) => Dtype::I8,
        (0, 16, 1) => Dtype::I16,
        (0, 32, 1) => Dtype::I32,
        (0, 64, 1) => Dtype::I64,
        (1, 8, 1) => Dtype::U8,
        (1, 16, 1) => Dtype::U16,
        (1, 32, 1) => Dtype::U32,
        (1, 64, 1) => Dtype::U64,
        (2, 16, 1) => Dtype::F16,
        (2, 32, 1) => Dtype::F32,
        (4, 16, 1) => Dtype::Bf16,
        (6, 8, 1) => Dtype::Bool,
        (10, 8, 1) => Dtype::E4m3,
        (12, 8, 1) => Dtype::E5m2,
        (14, 8, 1) => Dtype::E8m0,
        (17, 4, 2) => Dtype::E2m1x2,
        _ => return None,
    })
}
