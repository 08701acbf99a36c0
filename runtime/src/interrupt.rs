//! Simulations that the caller can interrupt, as Python's Ctrl-C does.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;
use std::{panic, thread};

use tlx_sim::Stop;

use crate::{Error, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// Runs `simulate` until it ends, or `is_interrupted` says to stop.
///
/// The simulation gets a thread of its own, so that the question is asked with no lock held: its
/// answer may need Python's lock, whose holder may be waiting for the simulator's.
pub(crate) fn watch<T: Send>(
    is_interrupted: Option<fn() -> bool>,
    simulate: impl Send + FnOnce(Option<Stop>) -> Result<T>,
) -> Result<T> {
    let Some(is_interrupted) = is_interrupted else { return simulate(None) };
    let (stop, (running, ended)) = (Stop::default(), mpsc::channel::<()>());
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            let _running = running;
            simulate(Some(stop.clone()))
        });
        let mut interrupted = false;
        while !interrupted && ended.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            interrupted = is_interrupted();
        }
        stop.request();
        let outcome = worker.join().unwrap_or_else(|payload| panic::resume_unwind(payload));
        if interrupted { Err(Error::Interrupted) } else { outcome }
    })
}
