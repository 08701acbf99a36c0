//! Host memory that kernels write to, and that the host reads without a call of the driver.

use std::slice;
use std::sync::atomic::AtomicU64;

use cudarc::driver::{DriverError, result, sys};

use super::Gpu;
use super::capture::RelaxedCapture;
use crate::Result;

/// `count` zeroed words that are never freed, and the address at which the current context finds them.
///
/// # Safety
///
/// `W` must be an atomic integer.
pub(super) unsafe fn words<W>(count: usize) -> Result<(&'static [W], u64), DriverError> {
    let (_relaxed, mut address) = (RelaxedCapture::begin(), 0);
    // SAFETY: the allocation holds `count` aligned words, and is zeroed before it is viewed.
    unsafe {
        let host = result::malloc_host(count * size_of::<W>(), sys::CU_MEMHOSTALLOC_DEVICEMAP)?;
        host.cast::<W>().write_bytes(0, count);
        sys::cuMemHostGetDevicePointer_v2(&mut address, host, 0).result()?;
        Ok((slice::from_raw_parts(host.cast(), count), address))
    }
}

impl Gpu {
    /// One such word of this GPU.
    pub fn pinned_word(&self) -> Result<(&'static AtomicU64, u64)> {
        let _context = self.enter()?;
        // SAFETY: the type is an atomic integer.
        let (all, address) = self.check("pin host memory", unsafe { words::<AtomicU64>(1) })?;
        Ok((&all[0], address))
    }
}
