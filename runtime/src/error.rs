//! Everything that can go wrong on the host.

use std::fmt::{self, Write};

use tlx_abi::{BundleError, WaitSite};

/// The result of a call that can fail with an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine has no NVIDIA driver that serves, or no such GPU.
    #[error("{0}, or use the simulator")]
    NoGpu(String),
    /// The GPU is of an architecture that kernels are not built for.
    #[error(
        "{name} has compute capability {major}.{minor}, which tlx does not build for; use an H100, \
         H200, B200 or B300, or the simulator"
    )]
    #[non_exhaustive]
    #[allow(missing_docs)]
    UnsupportedGpu { name: String, major: u32, minor: u32 },
    /// The CUDA driver refused a call, or reported the fault of an earlier kernel.
    #[error("CUDA could not {action}: {reason}")]
    #[non_exhaustive]
    #[allow(missing_docs)]
    Driver { action: &'static str, reason: String },
    /// Bytes could not be read as a bundle.
    #[error(transparent)]
    Bundle(#[from] BundleError),
    /// A kernel has no code that this device can load.
    #[error("cannot load `{kernel}`: {reason}")]
    #[non_exhaustive]
    #[allow(missing_docs)]
    Load { kernel: String, reason: String },
    /// An argument is missing, unknown or unfit. Nothing was launched.
    #[error("argument `{name}` of `{function}`: {reason}")]
    #[non_exhaustive]
    #[allow(missing_docs)]
    Argument { function: String, name: String, reason: String },
    /// A kernel of an earlier call has found a fault in the contents of an argument. That call's
    /// results are NaN where the fault concerns them. This call launched nothing, and the device
    /// can be used on.
    #[error("argument `{name}` of an earlier call of `{function}`: {reason}")]
    #[non_exhaustive]
    #[allow(missing_docs)]
    EarlierArgument { function: String, name: String, reason: String },
    /// The simulator could not run a kernel, or found a fault in it.
    #[error(transparent)]
    Simulation(#[from] tlx_sim::Error),
    /// The caller's own function ended a simulation; see [`Device::interruptible_simulator`](crate::Device::interruptible_simulator).
    #[error("the simulation was interrupted")]
    Interrupted,
    /// The process is a fork, made while another thread was using the device.
    #[error(
        "this process was forked while another thread was using the device; make a new simulator \
         here, or start the process without a fork"
    )]
    Forked,
    /// A debug build trapped, because these waits lasted too long.
    #[error("a kernel trapped, because it waited too long:{}", lines(.0))]
    Timeout(Vec<StalledWait>),
    /// A kernel trapped, because a `device_assert` failed.
    #[error("an assertion failed in task `{task}` of `{kernel}` at {location}: {message}")]
    #[non_exhaustive]
    #[allow(missing_docs)]
    Assertion { kernel: String, task: String, location: String, message: String },
}

impl Error {
    /// The refusal of the argument `name` of `function`, for libraries that wrap kernels.
    #[doc(hidden)]
    pub fn argument(function: &str, name: &str, reason: impl fmt::Display) -> Self {
        Self::Argument { function: function.into(), name: name.into(), reason: reason.to_string() }
    }

    pub(crate) fn load(kernel: &str, reason: impl fmt::Display) -> Self {
        Self::Load { kernel: kernel.into(), reason: reason.to_string() }
    }
}

/// A wait of a debug build that lasted too long.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct StalledWait {
    /// The kernel's name.
    pub kernel: String,
    /// Which task waited on which barrier, and where.
    pub site: WaitSite,
}

impl StalledWait {
    /// The sites whose watchdog word is set.
    pub(crate) fn decode(
        kernel: &str,
        sites: &[WaitSite],
        words: impl IntoIterator<Item = u32>,
    ) -> Vec<Self> {
        let stalled = sites.iter().zip(words).filter(|&(_, word)| word != 0);
        stalled.map(|(site, _)| Self { kernel: kernel.into(), site: site.clone() }).collect()
    }
}

impl fmt::Display for StalledWait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let WaitSite { task, barrier, location, .. } = &self.site;
        write!(f, "task `{task}` of `{}` waits on `{barrier}` at {location}", self.kernel)
    }
}

fn lines(waits: &[StalledWait]) -> String {
    waits.iter().fold(String::new(), |mut text, wait| {
        let _ = write!(text, "\n  {wait}");
        text
    })
}

/// The items, with commas between them.
pub(crate) fn list(items: impl IntoIterator<Item = impl fmt::Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
