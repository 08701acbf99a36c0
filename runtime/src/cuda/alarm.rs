//! The pinned memory of an alarm.

use std::sync::atomic::AtomicU64;

use cudarc::driver::{result, sys};

use super::Gpu;
use crate::Result;

impl Gpu {
    /// A zeroed word of host memory that is never freed, and the address at which the GPU finds it.
    pub fn pinned_word(&self) -> Result<(&'static AtomicU64, u64)> {
        let (_context, mut address) = (self.enter()?, 0);
        // SAFETY: the allocation holds one aligned word, and is zeroed before it is viewed.
        let word = self.check("allocate pinned memory", unsafe {
            result::malloc_host(8, sys::CU_MEMHOSTALLOC_DEVICEMAP).and_then(|host| {
                host.cast::<u64>().write(0);
                sys::cuMemHostGetDevicePointer_v2(&mut address, host, 0).result()?;
                Ok(AtomicU64::from_ptr(host.cast()))
            })
        })?;
        Ok((word, address))
    }
}
