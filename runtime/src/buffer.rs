//! Owned device memory.

use std::fmt;
use std::marker::PhantomData;

use crate::device::{Backend, Place};
use crate::recording::recorder;
use crate::transfer::read_elements;
use crate::{Device, Element, Error, Result, Tensor, cuda, simulator};

/// Elements in a device's memory. Kernels take it through a [`Tensor`] view.
pub struct Buffer<T> {
    allocation: Allocation,
    place: Place,
    len: usize,
    element: PhantomData<T>,
}

enum Allocation {
    Cuda(cuda::Allocation),
    Simulator(simulator::Allocation),
    /// A part of a recording's scratch, at this address.
    Recorded(u64),
}

impl<T: Element> Buffer<T> {
    /// Allocates `len` zeros.
    pub fn zeros(device: &Device, len: usize) -> Result<Self> {
        Self::allocate(device, len, true)
    }

    /// Allocates `len` elements that may hold any bits, which saves a pass over the memory.
    pub fn unwritten(device: &Device, len: usize) -> Result<Self> {
        Self::allocate(device, len, false)
    }

    fn allocate(device: &Device, len: usize, is_zeroed: bool) -> Result<Self> {
        let bytes = len.checked_mul(T::DTYPE.bytes()).ok_or_else(|| {
            let function = if is_zeroed { "zeros" } else { "unwritten" };
            Error::argument(function, "len", format!("{len} elements overflow an address"))
        })?;
        if let Some((place, address)) = recorder::allocate(device, bytes).transpose()? {
            let allocation = Allocation::Recorded(address);
            let buffer = Self { allocation, place, len, element: PhantomData };
            return if is_zeroed {
                device.zero(buffer.flat()).map(|()| buffer)
            } else {
                Ok(buffer)
            };
        }
        let allocation = match device.backend() {
            Backend::Cuda(stream) => {
                Allocation::Cuda(cuda::Allocation::new(*stream, bytes, is_zeroed)?)
            }
            Backend::Simulator(card) => {
                let allocation = simulator::Allocation::zeroed(card, bytes)?;
                if !is_zeroed {
                    // As NaN, what nothing has written shows in the results.
                    allocation.write(&vec![0xff; bytes])?;
                }
                Allocation::Simulator(allocation)
            }
        };
        Ok(Self { allocation, place: device.place(), len, element: PhantomData })
    }

    /// Allocates a copy of `values`.
    pub fn from_slice(device: &Device, values: &[T]) -> Result<Self> {
        let mut buffer = Self::unwritten(device, values.len())?;
        buffer.copy_from_slice(values)?;
        Ok(buffer)
    }

    /// Overwrites every element, after the work already on the buffer's stream.
    pub fn copy_from_slice(&mut self, values: &[T]) -> Result<()> {
        if values.len() != self.len {
            let reason = format!("expected {} elements, found {}", self.len, values.len());
            return Err(Error::argument("copy_from_slice", "values", reason));
        }
        recorder::refuse_within("copy from the host")?;
        let bytes = bytemuck::cast_slice(values);
        match &self.allocation {
            Allocation::Cuda(allocation) => allocation.write(bytes),
            Allocation::Simulator(allocation) => allocation.write(bytes),
            Allocation::Recorded(_) => Err(without_memory("copy_from_slice")),
        }
    }

    /// Waits for the work on the buffer's stream, and copies the elements to the host.
    pub fn to_vec(&self) -> Result<Vec<T>> {
        recorder::refuse_within("copy a buffer to the host")?;
        read_elements(self.len, |bytes| match &self.allocation {
            Allocation::Cuda(allocation) => allocation.read(bytes),
            Allocation::Simulator(allocation) => allocation.read(bytes),
            Allocation::Recorded(_) => Err(without_memory("to_vec")),
        })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there is no element.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Every element, along one axis.
    pub fn flat(&self) -> Tensor<'_, T> {
        let address = match &self.allocation {
            Allocation::Cuda(allocation) => allocation.address(),
            Allocation::Simulator(allocation) => allocation.address(),
            Allocation::Recorded(address) => *address,
        };
        Tensor::flat(self.place, T::DTYPE, address, self.len)
    }

    /// Every element, as a row-major tensor of `shape`.
    pub fn view(&self, shape: &[usize]) -> Result<Tensor<'_, T>> {
        self.flat().reshape(shape)
    }
}

fn without_memory(function: &str) -> Error {
    Error::argument(function, "self", "it was made while a call was prepared, and has no memory")
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({}[{}])", T::DTYPE, self.len)
    }
}
