//! A mutex that a forked process cannot wait on for ever.

use std::process;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError, TryLockError};

use crate::{Error, Result};

/// A fork copies a held mutex, but not the thread that would release it.
pub(crate) struct ForkSafeMutex<T> {
    mutex: Mutex<T>,
    /// The last process to have held it.
    process: AtomicU32,
}

impl<T> ForkSafeMutex<T> {
    pub fn new(value: T) -> Self {
        Self { mutex: Mutex::new(value), process: process::id().into() }
    }

    pub fn lock(&self) -> Result<MutexGuard<'_, T>> {
        let own = process::id();
        let guard = match self.mutex.try_lock() {
            Err(TryLockError::WouldBlock) if self.process.load(Ordering::Relaxed) != own => {
                return Err(Error::Forked);
            }
            Err(TryLockError::WouldBlock) => self.mutex.lock(),
            Err(TryLockError::Poisoned(poisoned)) => Err(poisoned),
            Ok(guard) => Ok(guard),
        };
        self.process.store(own, Ordering::Relaxed);
        Ok(guard.unwrap_or_else(PoisonError::into_inner))
    }
}
