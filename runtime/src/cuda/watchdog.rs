//! The words through which a kernel prints, and says where it hung or which assertion failed.
//!
//! A trap leaves the GPU's memory unreadable, so the words lie in pinned host memory.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::DriverError;
use tlx_abi::Bundle;

use super::pinned;
use crate::log::Legend;
use crate::{Error, Result, StalledWait};

/// The watchdogs of every kernel that one GPU has loaded.
#[derive(Default)]
pub(crate) struct Watchdogs(Mutex<Vec<Arc<Watchdog>>>);

pub(super) struct Watchdog {
    legend: Legend,
    words: &'static [AtomicU32],
    /// Where the GPU finds the words.
    pub address: u64,
    /// Held through each launch of a kernel that prints.
    printing: Mutex<()>,
}

impl Watchdogs {
    /// Allocates the words of `bundle` in the current context.
    pub(super) fn add(&self, bundle: &Bundle) -> Result<Arc<Watchdog>, DriverError> {
        let legend = Legend::of(bundle);
        // SAFETY: the type is an atomic integer.
        let (words, address) = unsafe { pinned::words::<AtomicU32>(legend.words().max(1)) }?;
        let watchdog = Arc::new(Watchdog { legend, words, address, printing: Mutex::default() });
        self.all().push(watchdog.clone());
        Ok(watchdog)
    }

    pub fn stalled_waits(&self) -> Vec<StalledWait> {
        self.all().iter().flat_map(|one| one.legend.stalled_waits(|at| one.word(at))).collect()
    }

    pub fn failed_assertion(&self) -> Option<Error> {
        self.all().iter().find_map(|one| one.legend.failed_assertion(|at| one.word(at)))
    }

    fn all(&self) -> MutexGuard<'_, Vec<Arc<Watchdog>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watchdog {
    pub fn prints(&self) -> bool {
        self.legend.print_words() > 0
    }

    /// Prints what the kernel records during `run`, which launches it and waits for its end.
    pub fn print_after(&self, run: impl FnOnce() -> Result<()>) -> Result<()> {
        let _turn = self.printing.lock().unwrap_or_else(PoisonError::into_inner);
        self.words[..self.legend.print_words()].iter().for_each(|w| w.store(0, Ordering::Release));
        let outcome = run();
        self.legend.print(|at| self.word(at));
        outcome
    }

    fn word(&self, index: usize) -> u32 {
        self.words[index].load(Ordering::Acquire)
    }
}
