//! The prepared calls of one device.

use std::collections::HashMap;
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xxhash_rust::xxh3::xxh3_64;

use super::Prepared;

/// A call takes a few KiB for each of its kernels.
const GENERATION: usize = 512;
const SIGHTINGS: usize = 4096;

/// It holds two generations. Once the young one is full, the calls that only the old one has are
/// forgotten.
#[derive(Default)]
pub struct Cache(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    /// Both by the hash of each call's key.
    young: HashMap<u64, Arc<Prepared>>,
    old: HashMap<u64, Arc<Prepared>>,
    /// The hashes of recent keys that were not found, each in the place that it picks.
    sightings: Vec<u64>,
}

pub(super) enum Found {
    Prepared(Arc<Prepared>),
    /// The key has been looked for before.
    Seen,
    /// It may never come again, so preparing it could be a waste.
    New,
}

impl Cache {
    pub(super) fn find(&self, key: &[u64]) -> Found {
        let (hash, mut tables) = (hash(key), self.lock());
        if let Some(found) = tables.young.get(&hash).filter(|it| it.key == key) {
            return Found::Prepared(found.clone());
        }
        if let Some(found) = tables.old.get(&hash).filter(|it| it.key == key).cloned() {
            drop(tables);
            self.insert(found.clone());
            return Found::Prepared(found);
        }
        tables.sightings.resize(SIGHTINGS, 0);
        // Two keys that pick one place, and take turns, must not keep each other out for ever.
        let places = [hash, hash >> 32].map(|bits| bits as usize % SIGHTINGS);
        let former = places.map(|place| mem::replace(&mut tables.sightings[place], hash));
        if former.contains(&hash) { Found::Seen } else { Found::New }
    }

    pub(super) fn insert(&self, prepared: Arc<Prepared>) {
        // Dropping Python's objects may run any code, so that waits until the lock is released.
        let _forgotten = {
            let Tables { young, old, .. } = &mut *self.lock();
            let oldest = (young.len() >= GENERATION).then(|| mem::replace(old, mem::take(young)));
            (oldest, young.insert(hash(&prepared.key), prepared))
        };
    }

    pub fn len(&self) -> usize {
        let tables = self.lock();
        tables.young.len() + tables.old.len()
    }

    fn lock(&self) -> MutexGuard<'_, Tables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn hash(key: &[u64]) -> u64 {
    xxh3_64(bytemuck::cast_slice(key))
}
