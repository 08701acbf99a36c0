//! Checks and times the configurations of a kernel, and picks the fastest.

use std::fmt;
use std::io::{self, IsTerminal};
use std::path::Path;

use tlx_abi::Arch;
use tlx_abi::tuning::{self, Winner};

use crate::device::Backend;
use crate::{Device, Error, Kernel, Result, capture_timelines};

/// The candidates take turns, so that a card's drifting clock favours none.
const ROUNDS: usize = 9;
/// A turn launches often enough to last about this long, within a limit.
const TURN_MICROSECONDS: f64 = 5000.0;
const MOST_LAUNCHES: usize = 200;

/// One configuration of a kernel. A launcher's `candidates()` lists them.
#[derive(Debug)]
pub struct Candidate {
    arch: Arch,
    configuration: &'static str,
    kernel: Result<Kernel, &'static str>,
}

impl Candidate {
    /// A configuration with its `.tlx` file, or with the reason why the compiler refused it.
    #[doc(hidden)]
    pub const fn new(
        arch: Arch,
        configuration: &'static str,
        built: Result<&'static [&'static [u8]], &'static str>,
    ) -> Self {
        let kernel = match built {
            Ok(bundles) => Ok(Kernel::embedded(bundles)),
            Err(reason) => Err(reason),
        };
        Self { arch, configuration, kernel }
    }
}

/// What [`tune`] found. It displays as a table.
#[derive(Clone, Debug)]
pub struct Tuning {
    winner: Winner,
    /// Each configuration's time in words or why it was dropped, the fastest first.
    verdicts: Vec<(&'static str, String)>,
}

impl Tuning {
    /// The fastest configuration that passed its check, as `{:?}` prints it.
    pub fn winner(&self) -> &str {
        &self.winner.configuration
    }

    /// Records the winner in a tuning file, and keeps the other kernels and architectures there.
    /// The build reads `tlx-tuning.json`, beside the package's `Cargo.toml`.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        tuning::record(path, &self.winner).map_err(|error| {
            Error::argument("save", "path", format!("{}: {error}", path.display()))
        })
    }
}

impl fmt::Display for Tuning {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Winner { kernel, arch, configuration, evidence, .. } = &self.winner;
        write!(f, "`{kernel}` for {arch}: `{configuration}` wins, with {evidence}")?;
        f.write_str(&table(&self.verdicts))
    }
}

fn table(verdicts: &[(&str, String)]) -> String {
    let width = verdicts.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    verdicts.iter().map(|(name, verdict)| format!("\n  {name:width$}  {verdict}")).collect()
}

/// Finds the fastest of the `candidates` for `device`, with a progress bar on a terminal.
///
/// `check` runs a candidate on fresh outputs and says whether they are right; an error drops the
/// candidate too. `launch` only launches it, and is timed many times. The simulator has no clock, and
/// ranks by its timing model's estimate.
pub fn tune(
    device: &Device,
    candidates: &[Candidate],
    mut check: impl FnMut(&Kernel) -> Result<bool>,
    mut launch: impl FnMut(&Kernel) -> Result<()>,
) -> Result<Tuning> {
    let refuse = |reason: String| Error::argument("tune", "candidates", reason);
    let usable = candidates.iter().map(|it| it.arch).filter(|arch| arch.runs_on(device.arch()));
    let arch = usable.max_by_key(|&arch| arch == device.arch()).ok_or_else(|| {
        refuse(format!("there is none for {}; build with TLX_TUNE=1", device.arch()))
    })?;
    let candidates = Vec::from_iter(candidates.iter().filter(|it| it.arch == arch));

    let (mut runners, mut dropped) = (Vec::new(), Vec::new());
    let progress = Progress::new("checking", candidates.len());
    for (done, Candidate { configuration, kernel, .. }) in candidates.into_iter().enumerate() {
        progress.show(done);
        let reason = match kernel.as_ref().map(|kernel| (kernel, check(kernel))) {
            Ok((kernel, Ok(true))) => {
                runners.push(Runner { configuration, kernel, times: Vec::new() });
                None
            }
            Ok((_, Ok(false))) => Some("its results are wrong".to_owned()),
            Ok((_, Err(error))) => Some(error.to_string().lines().take(1).collect()),
            Err(reason) => Some((*reason).to_owned()),
        };
        dropped.extend(reason.map(|reason| (*configuration, format!("dropped: {reason}"))));
        // A fault ends this process's use of the GPU, so the other candidates cannot be judged.
        let fault = |error| refuse(format!("`{configuration}` faulted, so leave it out: {error}"));
        device.synchronize().map_err(fault)?;
    }
    drop(progress);

    let rounds = if device.is_simulator() { 1 } else { ROUNDS };
    let progress = Progress::new("timing", rounds * runners.len());
    for turn in 0..rounds * runners.len() {
        progress.show(turn);
        // Each round starts with another candidate.
        let index = (turn + turn / runners.len()) % runners.len();
        runners[index].take_turn(device, &mut launch)?;
    }
    runners.sort_by(|a, b| a.median().total_cmp(&b.median()));
    let best =
        runners.first().ok_or_else(|| refuse(format!("none is left:{}", table(&dropped))))?;
    let time = |runner: &Runner| match device.is_simulator() {
        true => format!("{} cycles (estimated)", runner.median()),
        false => format!("{:.2} us", runner.median()),
    };
    let (name, evidence) = (&best.kernel.bundle(arch)?.name, format!("{} on {device}", time(best)));
    Ok(Tuning {
        winner: Winner::new(name.clone(), arch, best.configuration.to_owned(), evidence),
        verdicts: runners.iter().map(|it| (it.configuration, time(it))).chain(dropped).collect(),
    })
}

/// A candidate that has passed its check.
struct Runner<'a> {
    configuration: &'static str,
    kernel: &'a Kernel,
    /// Of one launch in each turn, in order of size.
    times: Vec<f64>,
}

impl Runner<'_> {
    fn take_turn(
        &mut self,
        device: &Device,
        launch: &mut impl FnMut(&Kernel) -> Result<()>,
    ) -> Result<()> {
        let time = match device.backend() {
            Backend::Cuda(stream) => {
                // The first launch also warms the caches.
                let once = stream.microseconds(|| launch(self.kernel))?;
                let count = ((TURN_MICROSECONDS / once) as usize).clamp(1, MOST_LAUNCHES);
                let all = || (0..count).try_for_each(|_| launch(self.kernel));
                stream.microseconds(all)? / count as f64
            }
            Backend::Simulator(_) => {
                let (outcome, timelines) = capture_timelines(|| launch(self.kernel));
                outcome?;
                timelines.iter().filter_map(|timeline| timeline.launch_cycles).sum::<u64>() as f64
            }
        };
        self.times.insert(self.times.partition_point(|&other| other < time), time);
        Ok(())
    }

    fn median(&self) -> f64 {
        self.times[self.times.len() / 2]
    }
}

/// A bar on standard error, if that is a terminal.
struct Progress {
    verb: &'static str,
    steps: usize,
    is_shown: bool,
}

impl Progress {
    const WIDTH: usize = 40;

    fn new(verb: &'static str, steps: usize) -> Self {
        Self { verb, steps, is_shown: io::stderr().is_terminal() }
    }

    fn show(&self, done: usize) {
        if self.is_shown {
            let bar = "=".repeat(Self::WIDTH * done / self.steps);
            eprint!("\r{:>8} [{bar:2$}] {done}/{}", self.verb, self.steps, Self::WIDTH);
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.is_shown {
            eprint!("\r\x1b[K");
        }
    }
}
