//! Strided views of device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use tlx_abi::Dtype;

use crate::device::Place;
use crate::recording::recorder;
use crate::{Device, Element, Error, Result};

const MAX_RANK: usize = 8;

/// Stands for the element type of a [`Tensor`] when only the running program knows it.
#[derive(Debug)]
pub enum Untyped {}

/// A strided view of device memory, with up to 8 axes. Shapes and strides count elements.
///
/// A view never reaches outside the memory that it was made from. The host holds no reference
/// into that memory, so, as with a `Cell`, a kernel may write through a shared view.
pub struct Tensor<'a, T = Untyped> {
    layout: Layout,
    borrow: PhantomData<&'a T>,
}

#[derive(Clone, Copy)]
struct Layout {
    place: Place,
    dtype: Dtype,
    address: u64,
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl<'a> Tensor<'a> {
    /// Views memory that another library owns.
    ///
    /// # Safety
    ///
    /// Every byte from `address` to the end of the view's last element must belong to one
    /// allocation that `device` can read and write: memory of its GPU, or of the host for a
    /// simulator. It must stay so for `'a` and until the kernels launched on it have finished, and
    /// nothing else may race with those kernels.
    pub unsafe fn from_raw_parts(
        device: &Device,
        dtype: Dtype,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let place = device.foreign_place();
        Layout::new("from_raw_parts", place, dtype, address, shape, strides).map(Self::wrap)
    }

    /// The same view with its element type, if that is `T`.
    pub fn typed<T: Element>(self) -> Option<Tensor<'a, T>> {
        (self.dtype() == T::DTYPE).then(|| Tensor::wrap(self.layout))
    }
}

impl<'a, T> Tensor<'a, T> {
    fn wrap(layout: Layout) -> Self {
        Self { layout, borrow: PhantomData }
    }

    /// A view of one axis over a whole allocation.
    pub(crate) fn flat(place: Place, dtype: Dtype, address: u64, len: usize) -> Self {
        let (shape, strides) = ([len; MAX_RANK], [1; MAX_RANK]);
        Self::wrap(Layout { place, dtype, address, rank: 1, shape, strides })
    }

    /// The same view, with the element type left to [`Tensor::dtype`].
    pub fn untyped(self) -> Tensor<'a> {
        Tensor::wrap(self.layout)
    }

    /// The element type.
    pub fn dtype(&self) -> Dtype {
        self.layout.dtype
    }

    /// The device address of the first element.
    pub fn address(&self) -> u64 {
        self.layout.address
    }

    /// Elements along each axis, outermost first.
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape[..self.layout.rank]
    }

    /// Elements from one index to the next along each axis.
    pub fn strides(&self) -> &[usize] {
        &self.layout.strides[..self.layout.rank]
    }

    /// Whether the view has no element.
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Whether kernels on `device` can reach this memory.
    pub fn is_on(&self, device: &Device) -> bool {
        match self.layout.place {
            Place::Recorded(origin) => recorder::reaches(device, origin),
            place => place == device.place() || place == device.foreign_place(),
        }
    }

    pub(crate) fn place(&self) -> Place {
        self.layout.place
    }

    /// The same layout in other memory, for which the caller answers.
    pub(crate) fn moved<'b>(&self, place: Place, address: u64) -> Tensor<'b> {
        Tensor::wrap(Layout { place, address, ..self.layout })
    }

    /// The same view, which may outlive its memory.
    pub(crate) fn unbound(&self) -> Tensor<'static> {
        self.moved(self.layout.place, self.layout.address)
    }

    pub(crate) fn is_host_memory(&self) -> bool {
        self.layout.place == Place::Host
    }

    /// Whether the elements lie in row-major order, without gaps.
    pub fn is_contiguous(&self) -> bool {
        let packed = packed_strides(self.shape());
        let mut axes = self.shape().iter().zip(self.strides()).zip(packed);
        self.is_empty() || axes.all(|((&extent, &stride), packed)| extent == 1 || stride == packed)
    }

    /// The addresses from the first element to the end of the last.
    pub fn byte_range(&self) -> Range<u64> {
        self.address()..self.layout.end().expect("the end was checked when the view was made")
    }

    /// The view whose axis `i` is this one's axis `axes[i]`.
    pub fn permute(self, axes: &[usize]) -> Result<Self> {
        let mut layout = self.layout;
        if axes.len() != layout.rank || !(0..layout.rank).all(|axis| axes.contains(&axis)) {
            let reason = format!("{axes:?} is no order of the {} axes", layout.rank);
            return Err(Error::argument("permute", "axes", reason));
        }
        for (to, &from) in axes.iter().enumerate() {
            layout.shape[to] = self.layout.shape[from];
            layout.strides[to] = self.layout.strides[from];
        }
        Ok(Self::wrap(layout))
    }

    /// The part whose index along `axis` is in `range`.
    pub fn slice(self, axis: usize, range: Range<usize>) -> Result<Self> {
        let shape = self.shape();
        if !shape.get(axis).is_some_and(|&extent| range.start <= range.end && range.end <= extent) {
            let reason = format!("{range:?} is not within axis {axis} of shape {shape:?}");
            return Err(Error::argument("slice", "range", reason));
        }
        let mut layout = self.layout;
        layout.shape[axis] = range.len();
        if !self.is_empty() && !range.is_empty() {
            layout.address += (range.start * layout.strides[axis] * layout.dtype.bytes()) as u64;
        }
        Ok(Self::wrap(layout))
    }

    /// The same contiguous elements under another shape.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        if !self.is_contiguous() || element_count(shape) != element_count(self.shape()) {
            let reason = format!("{self:?} cannot be viewed as {shape:?} without a copy");
            return Err(Error::argument("reshape", "shape", reason));
        }
        let strides = &packed_strides(shape)[..shape.len().min(MAX_RANK)];
        self.with_layout("reshape", shape, strides).map(Self::wrap)
    }

    /// Any layout that starts at the same element and ends within [`Tensor::byte_range`].
    pub fn strided(self, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let layout = self.with_layout("strided", shape, strides)?;
        if layout.end() > self.layout.end() {
            let reason = format!("shape {shape:?} with strides {strides:?} overruns {self:?}");
            return Err(Error::argument("strided", "strides", reason));
        }
        Ok(Self::wrap(layout))
    }

    /// The same view with its bits read as `U`, which has the size of its elements.
    pub fn bitcast<U: Element>(self) -> Result<Tensor<'a, U>> {
        if self.dtype().bytes() != U::DTYPE.bytes() {
            let reason = format!("{} and {} differ in size", self.dtype(), U::DTYPE);
            return Err(Error::argument("bitcast", "self", reason));
        }
        Ok(Tensor::wrap(Layout { dtype: U::DTYPE, ..self.layout }))
    }

    /// The same contiguous bytes as elements of type `U`, along one axis.
    pub fn cast<U: Element>(self) -> Result<Tensor<'a, U>> {
        self.cast_to(U::DTYPE).map(|bytes| Tensor::wrap(bytes.layout))
    }

    /// [`Tensor::cast`], to a type that is a run-time value.
    pub fn cast_to(self, dtype: Dtype) -> Result<Tensor<'a>> {
        let (Range { start, end }, size) = (self.byte_range(), dtype.bytes() as u64);
        if !self.is_contiguous() || !start.is_multiple_of(size) || !end.is_multiple_of(size) {
            let reason = format!("{self:?} at {start:#x} cannot be viewed as {dtype}");
            return Err(Error::argument("cast", "self", reason));
        }
        Ok(Tensor::flat(self.layout.place, dtype, start, ((end - start) / size) as usize))
    }

    fn with_layout(&self, function: &str, shape: &[usize], strides: &[usize]) -> Result<Layout> {
        Layout::new(function, self.layout.place, self.dtype(), self.address(), shape, strides)
    }
}

impl Layout {
    fn new(
        function: &str,
        place: Place,
        dtype: Dtype,
        address: u64,
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let rank = shape.len();
        if rank > MAX_RANK {
            let reason = format!("a tensor has at most {MAX_RANK} axes, not {rank}");
            return Err(Error::argument(function, "shape", reason));
        }
        if strides.len() != rank {
            let reason = format!("shape {shape:?} needs {rank} strides, not {strides:?}");
            return Err(Error::argument(function, "strides", reason));
        }
        let mut layout =
            Self { place, dtype, address, rank, shape: [0; MAX_RANK], strides: [0; MAX_RANK] };
        layout.shape[..rank].copy_from_slice(shape);
        layout.strides[..rank].copy_from_slice(strides);
        if layout.end().is_none() {
            let reason = format!("shape {shape:?} with strides {strides:?} overflows an address");
            return Err(Error::argument(function, "strides", reason));
        }
        Ok(layout)
    }

    /// The address after the last element, unless it overflows.
    fn end(&self) -> Option<u64> {
        let shape = &self.shape[..self.rank];
        if shape.contains(&0) {
            return Some(self.address);
        }
        let elements =
            shape.iter().zip(self.strides).try_fold(1usize, |sum, (extent, stride)| {
                sum.checked_add((extent - 1).checked_mul(stride)?)
            })?;
        self.address.checked_add(elements.checked_mul(self.dtype.bytes())? as u64)
    }
}

fn element_count(shape: &[usize]) -> Option<usize> {
    if shape.contains(&0) {
        return Some(0);
    }
    shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent))
}

fn packed_strides(shape: &[usize]) -> [usize; MAX_RANK] {
    let mut strides = [1usize; MAX_RANK];
    for axis in (1..shape.len().min(MAX_RANK)).rev() {
        strides[axis - 1] = strides[axis].saturating_mul(shape[axis].max(1));
    }
    strides
}

impl<T> Clone for Tensor<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Tensor<'_, T> {}

impl<T> fmt::Debug for Tensor<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?} with strides {:?}", self.dtype(), self.shape(), self.strides())
    }
}
