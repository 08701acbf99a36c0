//! The tuning file, in which a tuning program tells the build which configurations won.

use std::path::Path;
use std::{fs, io, process};

use serde::{Deserialize, Serialize};

use crate::Arch;

/// The file's name, beside the `Cargo.toml` of the package that builds the kernels.
pub const FILE: &str = "tlx-tuning.json";

const VERSION: u32 = 1;

/// The fastest configuration of one kernel on one architecture.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Winner {
    /// The kernel's name.
    pub kernel: String,
    /// The architecture that it was built for.
    pub arch: Arch,
    /// As `{:?}` prints it.
    pub configuration: String,
    /// Its time and where it was taken, for people to read.
    pub evidence: String,
}

impl Winner {
    /// `configuration` as the best one of `kernel` for `arch`.
    pub fn new(kernel: String, arch: Arch, configuration: String, evidence: String) -> Self {
        Self { kernel, arch, configuration, evidence }
    }
}

#[derive(Serialize, Deserialize)]
struct Contents<Winners> {
    version: u32,
    winners: Winners,
}

/// The winners in a file. A missing or empty one has none.
pub fn read(path: &Path) -> io::Result<Vec<Winner>> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        text => text?,
    };
    if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    match serde_json::from_str(&text)? {
        Contents::<serde_json::Value> { version: VERSION, winners } => {
            Ok(Vec::deserialize(winners)?)
        }
        Contents { version, .. } => Err(io::Error::other(format!(
            "it has version {version}, but this release reads {VERSION}; upgrade tlx"
        ))),
    }
}

/// Adds `winner` to a file, in place of any for the same kernel and architecture.
pub fn record(path: &Path, winner: &Winner) -> io::Result<()> {
    let mut winners = read(path)?;
    winners.retain(|other| (&other.kernel, other.arch) != (&winner.kernel, winner.arch));
    winners.push(winner.clone());
    winners.sort_by(|a, b| (&a.kernel, a.arch).cmp(&(&b.kernel, b.arch)));
    let text = serde_json::to_string_pretty(&Contents { version: VERSION, winners })? + "\n";
    // A write that is cut short could leave an empty file, which would read as one without winners.
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let draft = path.with_added_extension(process::id().to_string());
    fs::write(&draft, text)?;
    fs::rename(draft, path)
}
