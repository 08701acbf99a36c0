//! One-time set-up that may fall into the capture of a CUDA graph.

use cudarc::driver::sys::{self, CUstreamCaptureMode as Mode};

/// Until it drops, the thread may make calls that a capture forbids, such as pinning memory.
///
/// A graph does not replay them, so what they make must last as long as the process.
#[must_use]
pub(super) struct RelaxedCapture(Mode);

impl RelaxedCapture {
    pub fn begin() -> Self {
        let mut guard = Self(Mode::CU_STREAM_CAPTURE_MODE_RELAXED);
        guard.exchange();
        guard
    }

    fn exchange(&mut self) {
        // SAFETY: the call swaps one value with the thread's own. It refuses only an unknown mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.exchange();
    }
}
