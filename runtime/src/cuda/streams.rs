//! Refuses a caller's stream on which our work would not be in order with the caller's.

use std::ptr;

use cudarc::driver::{result, sys};

use super::Stream;
use super::context::Entered;
use crate::{Error, Result};

/// `CU_STREAM_LEGACY` and `CU_STREAM_PER_THREAD`. Like null, they belong to the current context.
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;

impl Stream {
    /// As [`Gpu::enter`](super::Gpu::enter), before a call that uses the stream.
    pub(super) fn enter(self) -> Result<Entered> {
        let refuse = |reason| Err(Error::argument("on_stream", "stream", reason));
        match self.handle.addr() {
            _ if !self.is_callers => self.gpu.enter(),
            PER_THREAD => refuse("`CU_STREAM_PER_THREAD` is another stream on each thread"),
            0 | LEGACY if self.is_under_foreign_context()? => refuse(
                "it is the default stream of a current context that is not the GPU's primary one, \
                 such as a green context; leave that context for the call",
            ),
            0 | LEGACY => self.gpu.enter(),
            _ => match (self.gpu.enter()?, self.context()? == self.gpu.context) {
                (entered, true) => Ok(entered),
                (_, false) => refuse(
                    "it is not of this GPU's primary context, but of a green context or another \
                     one; use a stream of the primary context",
                ),
            },
        }
    }

    /// Another GPU's context is no sign of that: PyTorch leaves one current as a matter of course.
    fn is_under_foreign_context(self) -> Result<bool> {
        let (gpu, action) = (self.gpu, "read the current context");
        if gpu.check(action, result::ctx::get_current())?.is_none_or(|it| it == gpu.context) {
            return Ok(false);
        }
        let mut device = 0;
        // SAFETY: the call writes one handle.
        gpu.check(action, unsafe { sys::cuCtxGetDevice(&mut device) }.result())?;
        Ok(device == gpu.check(action, result::device::get(gpu.ordinal as i32))?)
    }

    fn context(self) -> Result<sys::CUcontext> {
        let mut context = ptr::null_mut();
        // SAFETY: the stream is alive, as `new` demands, and the call writes one handle.
        let status = unsafe { sys::cuStreamGetCtx(self.handle, &mut context) };
        self.gpu.check("read the stream's context", status.result()).map(|()| context)
    }
}
