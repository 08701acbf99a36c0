use std::fmt;

use crate::Rule;

/// Why PTX could not be read, or why a launch or a memory operation failed.
///
/// Its `Display` form is the whole report, and may take several lines.
#[derive(Clone, PartialEq, Eq)]
pub struct Error(Box<Details>);

#[derive(Clone, PartialEq, Eq)]
struct Details {
    kind: ErrorKind,
    message: String,
    ptx_line: Option<u32>,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The PTX is malformed, or uses something that the simulator does not know.
    Parse,
    /// A descriptor or tensor map selects a mode that the simulator does not have.
    Unsupported,
    /// The driver would refuse the launch.
    Launch,
    /// The host has too little memory for an allocation.
    OutOfMemory,
    /// An access is out of bounds or misaligned.
    Access,
    /// An instruction is used in a way that the PTX manual leaves undefined.
    Undefined,
    /// No thread can go on.
    Deadlock,
    /// Threads keep running, and never finish.
    Livelock,
    /// The kernel breaks a rule, whether or not this run came to harm.
    Rule(Rule),
    /// The kernel executed `trap`.
    Trap,
    /// A [`Stop`](crate::Stop) ended the launch.
    Stopped,
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// An [`Error`] of the named kind, with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`error!`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

/// Returns an [`error!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            $crate::error::bail!($($error)+);
        }
    };
}

pub(crate) use {bail, ensure, error};

impl Error {
    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details { kind, message: message.into(), ptx_line: None }))
    }

    /// Blames a line of the PTX; `context` is a description of the place, on lines of its own.
    #[cold]
    pub(crate) fn at(mut self, ptx_line: u32, context: &str) -> Self {
        self.0.ptx_line = Some(ptx_line);
        self.with(context)
    }

    /// Adds lines to the report.
    #[cold]
    pub(crate) fn with(mut self, lines: &str) -> Self {
        self.0.message = format!("{}\n{lines}", self.0.message);
        self
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The line of the PTX text that is most at fault, counted from 1. A hang has none.
    pub fn ptx_line(&self) -> Option<u32> {
        self.0.ptx_line
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

/// The same as `Display`, so that `unwrap` in a test prints a readable report.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}
