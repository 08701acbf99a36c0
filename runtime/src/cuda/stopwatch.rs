//! Timing a stream's work by the GPU's own clock.

use cudarc::driver::{DriverError, result, sys};

use super::Stream;
use crate::Result;

struct Event(sys::CUevent);

impl Event {
    /// A new event in the current context, which happens after the work now on `stream`.
    fn after(stream: Stream) -> Result<Self, DriverError> {
        let event = Self(result::event::create(sys::CUevent_flags::CU_EVENT_DEFAULT)?);
        // SAFETY: the event is new, and the stream is alive, as `Stream::new` demands.
        unsafe { result::event::record(event.0, stream.handle) }.map(|()| event)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the handle is ours, and is destroyed once.
        let _ = unsafe { result::event::destroy(self.0) };
    }
}

impl Stream {
    /// How long the GPU takes over what `work` enqueues. It waits for the end of that.
    pub fn microseconds(self, work: impl FnOnce() -> Result<()>) -> Result<f64> {
        let (gpu, action) = (self.gpu, "time a kernel");
        let _context = self.enter()?;
        let start = gpu.check(action, Event::after(self))?;
        work()?;
        let end = gpu.check(action, Event::after(self))?;
        self.synchronize()?;
        // SAFETY: both events are alive, and have happened.
        let milliseconds = gpu.check(action, unsafe { result::event::elapsed(start.0, end.0) })?;
        Ok(f64::from(milliseconds) * 1e3)
    }
}
