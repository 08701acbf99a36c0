//! What a device keeps of the kernels that it has loaded.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use tlx_abi::Bundle;

use crate::Result;
use crate::kernel::Build;

/// By the address of each bundle, which no other can take while the entry refers to it.
pub(crate) struct KernelCache<T>(Mutex<BTreeMap<usize, Entry<T>>>);

struct Entry<T> {
    bundle: Weak<Bundle>,
    loaded: Arc<T>,
}

impl<T> Default for KernelCache<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> KernelCache<T> {
    /// Runs `load` until it has succeeded once for `build`. Each load forgets the dropped kernels.
    pub fn get_or_load(&self, build: &Build, load: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let key = Arc::as_ptr(&build.bundle).addr();
        if let Some(entry) = entries.get(&key) {
            return Ok(entry.loaded.clone());
        }
        entries.retain(|_, entry| entry.bundle.strong_count() > 0);
        let entry = Entry { bundle: Arc::downgrade(&build.bundle), loaded: Arc::new(load()?) };
        Ok(entries.entry(key).or_insert(entry).loaded.clone())
    }
}
