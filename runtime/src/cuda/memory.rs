//! GPU memory, allocated, copied and freed in stream order.

use cudarc::driver::result;

use super::Stream;
use crate::Result;

impl Stream {
    /// # Safety
    ///
    /// The bytes must be this GPU's, and stay allocated until the stream has passed the fill.
    pub unsafe fn zero(self, address: u64, bytes: usize) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the caller vouches for the bytes.
        let filled = unsafe { result::memset_d8_async(address, 0, bytes, self.handle) };
        self.gpu.check("zero a buffer", filled)
    }

    /// # Safety
    ///
    /// As many bytes as `target` has must be allocated on this GPU at `address`.
    pub unsafe fn read(self, address: u64, target: &mut [u8]) -> Result<()> {
        let _context = self.enter()?;
        // SAFETY: the caller vouches for the source, and `target` stays borrowed until the stream
        // has drained.
        let copied = unsafe { result::memcpy_dtoh_async(target, address, self.handle) };
        self.gpu.check("copy from the GPU", copied)?;
        self.synchronize()
    }
}

pub(crate) struct Allocation {
    stream: Stream,
    address: u64,
    bytes: usize,
}

impl Allocation {
    pub fn new(stream: Stream, bytes: usize, is_zeroed: bool) -> Result<Self> {
        let Stream { gpu, handle, .. } = stream;
        let _context = stream.enter()?;
        // The driver refuses to allocate nothing.
        let size = bytes.max(1);
        // SAFETY: the stream is alive, and any bits are valid elements.
        let address = gpu.check("allocate a buffer", unsafe {
            if gpu.has_memory_pools {
                result::malloc_async(handle, size)
            } else {
                result::malloc_sync(size)
            }
        })?;
        let allocation = Self { stream, address, bytes };
        if is_zeroed {
            // SAFETY: these are the bytes just allocated, on the same stream.
            unsafe { stream.zero(address, size) }?;
        }
        Ok(allocation)
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn write(&self, source: &[u8]) -> Result<()> {
        assert_eq!(source.len(), self.bytes);
        let Stream { gpu, handle, .. } = self.stream;
        let _context = self.stream.enter()?;
        // SAFETY: the sizes agree, and `source` stays borrowed until the stream has drained.
        let copied = unsafe { result::memcpy_htod_async(self.address, source, handle) };
        gpu.check("copy to the GPU", copied)?;
        self.stream.synchronize()
    }

    pub fn read(&self, target: &mut [u8]) -> Result<()> {
        assert_eq!(target.len(), self.bytes);
        // SAFETY: the sizes agree.
        unsafe { self.stream.read(self.address, target) }
    }

    fn free(&self) -> Result<()> {
        let Stream { gpu, handle, .. } = self.stream;
        let _context = gpu.enter()?;
        let freed = if gpu.has_memory_pools {
            // SAFETY: we own the memory, and the stream frees it after the kernels that use it.
            unsafe { result::free_async(self.address, handle) }
        } else {
            self.stream.synchronize()?;
            // SAFETY: we own the memory, and the kernels that used it have finished.
            unsafe { result::free_sync(self.address) }
        };
        gpu.check("free a buffer", freed)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // This fails only once a kernel has broken the context, which the next call reports.
        let _ = self.free();
    }
}
