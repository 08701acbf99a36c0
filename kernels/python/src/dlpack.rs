//! Reads a tensor's layout through DLPack's exchange API, which builds no Python object.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::{array, fmt};

use pyo3::exceptions::PyImportError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyCapsule;
use tlx_runtime::Dtype;

/// As for the runtime's views.
const MAX_RANK: usize = 8;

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

impl Location {
    /// That of any tensor, even one that has no [`Layout`].
    pub fn of(tensor: &Bound<PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        Ok(match Layout::of(tensor)? {
            Some(layout) => layout.location,
            None if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? => Self::Host,
            None if tensor.getattr(intern!(py, "is_cuda"))?.is_truthy()? => {
                Self::Gpu(tensor.call_method0("get_device")?.extract()?)
            }
            None => Self::Elsewhere,
        })
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("cpu"),
            Self::Gpu(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::Elsewhere => f.write_str("another device"),
        }
    }
}

#[derive(Clone)]
pub struct Layout {
    pub location: Location,
    /// `None` if kernels have no such elements.
    pub dtype: Option<Dtype>,
    pub address: u64,
    element_bytes: usize,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Layout {
    /// `None` if `tensor` is no strided `torch.Tensor` with memory, or has too many axes.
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
        let rank @ ..=MAX_RANK = found.rank as usize else { return Ok(None) };
        let [shape, strides] = [found.shape, found.strides].map(|numbers| {
            array::from_fn(
                // SAFETY: each has a number for each axis, until Python runs again.
                |axis| if axis < rank { (unsafe { *numbers.add(axis) }) as usize } else { 0 },
            )
        });
        let location = match found.device_type {
            1 | 3 => Location::Host,
            2 => Location::Gpu(found.device_id as usize),
            _ => Location::Elsewhere,
        };
        let address = (found.data as u64).wrapping_add(found.byte_offset);
        let element_bytes = usize::from(found.bits) * usize::from(found.lanes) / 8;
        Ok(Some(Self {
            location,
            dtype: dtype(&found),
            address,
            element_bytes,
            rank,
            shape,
            strides,
        }))
    }

    pub fn shape_and_strides(&self) -> (&[usize], &[usize]) {
        (&self.shape[..self.rank], &self.strides[..self.rank])
    }

    /// The address after the last element, if there is one.
    pub fn end(&self) -> Option<u64> {
        let (shape, strides) = self.shape_and_strides();
        let elements = shape.iter().zip(strides).try_fold(1usize, |sum, (extent, &stride)| {
            Some(sum.saturating_add(extent.checked_sub(1)?.saturating_mul(stride)))
        })?;
        Some(self.address.saturating_add(elements.saturating_mul(self.element_bytes) as u64))
    }

    pub fn is_contiguous(&self) -> bool {
        let (shape, strides) = self.shape_and_strides();
        let mut moving = shape.iter().zip(strides).rev().filter(|(extent, _)| **extent != 1);
        let packed = moving.try_fold(1, |inner: usize, (&extent, &stride)| {
            (stride == inner).then(|| inner.saturating_mul(extent))
        });
        packed.is_some() || shape.contains(&0)
    }

    /// That of one part of a tensor of shape `[.., parts, heads, head_dim]`, if it has that part.
    pub fn part(&self, index: usize) -> Option<Self> {
        let (axis, mut part) = (self.rank.checked_sub(3)?, self.clone());
        let (parts, stride) = (self.shape[axis], self.strides[axis]);
        part.rank -= 1;
        part.shape.copy_within(axis + 1.., axis);
        part.strides.copy_within(axis + 1.., axis);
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

/// Each type that kernels share with PyTorch, with DLPack's code, bits and lanes, and its name in `torch`.
const DTYPES: [(Dtype, (u8, u8, u16), &str); 16] = [
    (Dtype::Bf16, (4, 16, 1), "bfloat16"),
    (Dtype::F16, (2, 16, 1), "float16"),
    (Dtype::F32, (2, 32, 1), "float32"),
    (Dtype::I8, (0, 8, 1), "int8"),
    (Dtype::I16, (0, 16, 1), "int16"),
    (Dtype::I32, (0, 32, 1), "int32"),
    (Dtype::I64, (0, 64, 1), "int64"),
    (Dtype::U8, (1, 8, 1), "uint8"),
    (Dtype::U16, (1, 16, 1), "uint16"),
    (Dtype::U32, (1, 32, 1), "uint32"),
    (Dtype::U64, (1, 64, 1), "uint64"),
    (Dtype::Bool, (6, 8, 1), "bool"),
    (Dtype::E4m3, (10, 8, 1), "float8_e4m3fn"),
    (Dtype::E5m2, (12, 8, 1), "float8_e5m2"),
    (Dtype::E8m0, (14, 8, 1), "float8_e8m0fnu"),
    (Dtype::E2m1x2, (17, 4, 2), "float4_e2m1fn_x2"),
];

fn dtype(tensor: &DlTensor) -> Option<Dtype> {
    let found = DTYPES.iter().find(|(_, its, _)| *its == (tensor.code, tensor.bits, tensor.lanes));
    found.map(|(dtype, ..)| *dtype)
}

/// PyTorch has no FP6, for which bytes stand.
pub fn torch_name(dtype: Dtype) -> &'static str {
    DTYPES.iter().find(|(its, ..)| *its == dtype).map_or("uint8", |(.., name)| name)
}
