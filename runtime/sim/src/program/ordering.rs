//! What an instruction promises under the memory consistency model. Only the checks care.

/// An instruction's semantics and scope, as written. Each instruction has its own defaults.
#[derive(Clone, Copy, Default)]
pub struct Ordering {
    pub semantics: Option<Semantics>,
    pub scope: Option<Scope>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Semantics {
    Weak,
    Relaxed,
    Acquire,
    Release,
    AcquireRelease,
}

/// `.sys` is `Gpu`, since there is one card and the host waits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Scope {
    Cta,
    Cluster,
    Gpu,
}

#[derive(Clone, Copy)]
pub enum Fence {
    /// `fence` and `membar`.
    Memory {
        only_shared: bool,
    },
    AsyncProxy {
        shared: bool,
        global: bool,
    },
    /// `bar.warp.sync`.
    Warp,
    Wgmma,
    BeforeThreadSync,
    AfterThreadSync,
}
