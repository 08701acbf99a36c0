//! The choices that `python -m tlx_kernels.tune` has measured on a card. The planner prefers them, and so
//! they never make a call fail.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::{env, fs};

use serde::Deserialize;
use tlx_catalogue::Scaling;
use tlx_runtime::{Arch, Device, Result};

use crate::Scheduler;
use crate::built::Build;
use crate::checks::refuse;
use crate::problem::{NO_BOUND, Problem, Side};

const VERSION: u32 = 1;
/// The measured cases fill the card. With fewer queries for each multiprocessor, the model knows better.
const FILLING_ROWS: usize = 256;
/// A case speaks for sequences that are longer or shorter by up to so many powers of two.
const REACH: f64 = 1.5;

/// What was faster than the planner's own way.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub(crate) struct Choices {
    pub ctas: Option<u32>,
    pub scheduler: Option<Scheduler>,
}

/// What a call must share with a case.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
struct Kind {
    is_backward: bool,
    dims: [usize; 2],
    is_causal: bool,
    is_jagged: bool,
}

#[derive(Debug, Deserialize)]
struct Case {
    #[serde(flatten)]
    kind: Kind,
    /// The mean length of its sequences.
    tokens: f64,
    choices: Choices,
}

/// Where the tuning file of a card lies: in `$TLX_TUNED`, or else in `~/.config/tlx`.
#[doc(hidden)]
pub fn tuning_file(device: &Device) -> Option<PathBuf> {
    let usual = || Some(env::home_dir()?.join(".config/tlx"));
    let folder = env::var_os("TLX_TUNED").map(PathBuf::from).or_else(usual)?;
    Some(folder.join(format!("{}-{}.json", device.arch(), device.sm_count())))
}

impl Problem<'_> {
    /// The choices for the pass that `kernel` could run.
    pub(crate) fn tuned(&self, device: &Device, kernel: &Build) -> Result<Choices> {
        let options = self.options();
        let is_measured =
            kernel.key().is_some_and(|key| !key.is_sparse && key.scaling == Scaling::None);
        let fills = self.out.all_rows() >= FILLING_ROWS * device.sm_count() as usize;
        let is_usual = self.window.0 == NO_BOUND && !options.deterministic;
        if !(is_measured && kernel.role.is_pass() && fills && is_usual) {
            return Ok(Choices::default());
        }
        let kind = Kind {
            is_backward: kernel.role.is_backward(),
            dims: [kernel.head_dim, kernel.value_dim],
            is_causal: self.is_masked(),
            is_jagged: self.k.batch.is_none(),
        };
        let mean = |side: Side| side.all_rows() as f64 / (side.heads * self.batch) as f64;
        let choices = nearest(&cases(device)?, kind, [self.out, self.k].map(mean));
        // A caller's `splits` promise bits that do not depend on the batch, and a plan has its own tiles.
        let is_free = options.splits.is_none() && options.plan.is_none();
        Ok(Choices { ctas: choices.ctas.filter(|_| is_free), ..choices })
    }
}

fn nearest(cases: &[Case], kind: Kind, lengths: [f64; 2]) -> Choices {
    let distance = |case: &Case| {
        lengths.into_iter().map(|it| (it / case.tokens).log2().abs()).fold(0.0, f64::max)
    };
    let near = cases.iter().filter(|case| case.kind == kind && distance(case) <= REACH);
    near.min_by(|a, b| distance(a).total_cmp(&distance(b))).map(|it| it.choices).unwrap_or_default()
}

/// A process reads each card's file once, so that a call's scratch and its launch agree.
fn cases(device: &Device) -> Result<Arc<[Case]>> {
    type Known = HashMap<(Arch, u32), Arc<[Case]>>;
    static KNOWN: LazyLock<Mutex<Known>> = LazyLock::new(Mutex::default);
    let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
    let card = (device.arch(), device.sm_count());
    if let Some(cases) = known.get(&card) {
        return Ok(cases.clone());
    }
    let cases = tuning_file(device).map_or(Ok(Vec::new()), read)?;
    Ok(known.entry(card).or_insert(cases.into()).clone())
}

fn read(path: PathBuf) -> Result<Vec<Case>> {
    let parsed = match fs::read_to_string(&path) {
        Ok(text) => parse(&text),
        // A service may be unable to enter the home that it is given.
        Err(error) if error.kind() == ErrorKind::NotFound || !path.exists() => Ok(Vec::new()),
        Err(error) => Err(error.to_string()),
    };
    parsed.map_err(|cause| {
        let cure = "delete it, or run `python -m tlx_kernels.tune` again";
        refuse("device", format!("its tuning file {} is unfit: {cause}; {cure}", path.display()))
    })
}

fn parse(text: &str) -> Result<Vec<Case>, String> {
    #[derive(Deserialize)]
    struct File<Cases> {
        version: u32,
        cases: Cases,
    }
    let File::<serde_json::Value> { version, cases } =
        serde_json::from_str(text).map_err(|error| error.to_string())?;
    if version != VERSION {
        return Err(format!("it has version {version}, and this release knows only {VERSION}"));
    }
    serde_json::from_value(cases).map_err(|error| error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../tests/version-1-card-tuning.json");
    const KIND: Kind =
        Kind { is_backward: false, dims: [128; 2], is_causal: false, is_jagged: false };

    #[test]
    fn a_call_takes_the_nearest_case_of_its_kind_within_reach() {
        let (cases, none) = (parse(SAMPLE).unwrap(), Choices::default());
        let long = Choices { ctas: Some(2), scheduler: Some(Scheduler::LaunchControl) };
        assert_eq!(nearest(&cases, KIND, [4000.0, 4000.0]), long);
        assert_eq!(nearest(&cases, KIND, [2000.0, 2000.0]), none);
        assert_eq!(nearest(&cases, KIND, [40000.0, 40000.0]), none);
        assert_eq!(nearest(&cases, KIND, [16.0, 8192.0]), none);
        assert_eq!(nearest(&cases, Kind { is_causal: true, ..KIND }, [8192.0; 2]), none);
    }

    #[test]
    fn an_unfit_file_is_refused_with_the_cause() {
        let cause = |old, new| parse(&SAMPLE.replace(old, new)).unwrap_err();
        assert!(cause("\"version\": 1", "\"version\": 2").contains("version 2"));
        assert!(cause("launch_control", "fastest").contains("unknown variant `fastest`"));
        assert!(cause("\"ctas\"", "\"cats\"").contains("unknown field `cats`"));
    }
}
