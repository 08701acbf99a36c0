//! Filling and reading contiguous views, in the order of a device's stream.

use bytemuck::Zeroable;

use crate::device::Backend;
use crate::recording::{Step, recorder};
use crate::{Device, Element, Error, Result, Tensor};

impl Device {
    /// Enqueues a fill of the contiguous `tensor` with zeros, without waiting for it.
    pub fn zero<T>(&self, tensor: Tensor<T>) -> Result<()> {
        let tensor = tensor.untyped();
        let (address, bytes) = (tensor.address(), self.packed_bytes("zero", &tensor)?);
        match self.backend() {
            _ if bytes == 0 => Ok(()),
            _ if recorder::is_on() => {
                recorder::add(self, [&tensor].into_iter(), Step::Zero(tensor.unbound()))
            }
            // SAFETY: a view stays within its allocation, which is freed in stream order.
            Backend::Cuda(stream) => unsafe { stream.zero(address, bytes) },
            Backend::Simulator(card) => {
                card.with_tensor(&tensor, |memory| memory.fill(address, bytes, 0))
            }
        }
    }

    /// Waits for the work on the device's stream, and copies the contiguous `tensor` to the host.
    pub fn read<T: Element>(&self, tensor: Tensor<T>) -> Result<Vec<T>> {
        let tensor = recorder::readable(tensor.untyped())?;
        let (address, bytes) = (tensor.address(), self.packed_bytes("read", &tensor)?);
        read_elements(bytes / T::DTYPE.bytes(), |target| match self.backend() {
            _ if bytes == 0 => Ok(()),
            // SAFETY: a view stays within its allocation, and `target` has the view's size.
            Backend::Cuda(stream) => unsafe { stream.read(address, target) },
            Backend::Simulator(card) => {
                card.with_tensor(&tensor, |memory| memory.read(address, target))
            }
        })
    }

    fn packed_bytes(&self, function: &str, tensor: &Tensor) -> Result<usize> {
        let refuse = |reason: String| Err(Error::argument(function, "tensor", reason));
        if !tensor.is_on(self) {
            return refuse(format!("the tensor is not on {self}"));
        }
        if !tensor.is_contiguous() {
            return refuse(format!("expected a contiguous tensor, found {tensor:?}"));
        }
        Ok((tensor.byte_range().end - tensor.address()) as usize)
    }
}

/// The `len` elements whose bytes `read` gives.
pub(crate) fn read_elements<T: Element>(
    len: usize,
    read: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Vec<T>> {
    let mut stored = vec![T::Bits::zeroed(); len];
    read(bytemuck::cast_slice_mut(&mut stored))?;
    Ok(stored.into_iter().map(T::from_stored).collect())
}
