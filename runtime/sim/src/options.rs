use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Rule;

/// How a launch is simulated. Start from [`Options::default`] and set fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// Chooses the order of warps and the moments at which asynchronous operations take effect.
    /// The same seed gives the same run.
    pub seed: u64,
    /// How many CTAs run at once; the rest of the grid waits, as on a card. One whole cluster
    /// always runs. Persistent kernels should take this as the number of multiprocessors.
    pub resident_ctas: u32,
    /// A warp that executes more instructions than this is taken to loop for ever.
    pub instruction_limit: u64,
    /// The rules that a kernel may break.
    pub allowed: BTreeSet<Rule>,
    /// Whether a timing model, and not the seed, orders events. The launch then estimates a timeline.
    pub timing: bool,
    /// Lets another thread end the launch.
    pub stop: Option<Stop>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            seed: 0,
            resident_ctas: 4,
            instruction_limit: 1 << 26,
            allowed: BTreeSet::new(),
            timing: false,
            stop: None,
        }
    }
}

impl Options {
    /// The same options with one more rule switched off.
    #[must_use]
    pub fn allow(mut self, rule: Rule) -> Self {
        self.allowed.insert(rule);
        self
    }
}

/// Ends launches early, with [`ErrorKind::Stopped`](crate::ErrorKind::Stopped). Clones are the same switch.
#[derive(Clone, Debug, Default)]
pub struct Stop(Arc<AtomicBool>);

impl Stop {
    /// Ends each launch whose options hold this switch, now or later.
    pub fn request(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_requested(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

impl PartialEq for Stop {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stop {}
