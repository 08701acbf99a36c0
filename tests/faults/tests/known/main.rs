//! Faults from public bug reports. Each is reported under every schedule, and its twin is clean.
//!
//! Where the compiler makes the mistake impossible, the source that would have it is the twin, and
//! the fault is put back by editing its PTX.

mod barriers;
mod clusters;
mod indices;
mod memory;

use tlx::{Error, Kernel};
use tlx_codegen::Compiler;
use tlx_runtime::abi::ParamKind;
use tlx_runtime::{Arch, Arg, Buffer, Bundle, Device, Rule, SimulationErrorKind as Kind};
use tlx_runtime::{SimulationError, SimulatorOptions, f16};

const SCHEDULES: u64 = 12;
/// The input has 8 blocks of `SIDE` by `SIDE` elements.
const SIDE: usize = 64;

fn input(row: usize, column: usize) -> f32 {
    ((row * 31 + column * 17 + row * column) % 7) as f32 - 3.0
}

/// For each row of a block, the sum over that row in the first `blocks` blocks.
fn row_sums(blocks: usize) -> Vec<f32> {
    let of_row = |row| (0..SIDE).map(|column| input(row, column)).sum::<f32>();
    Vec::from_iter((0..SIDE).map(|row| (0..blocks).map(|it| of_row(it * SIDE + row)).sum()))
}

/// A kernel whose descriptors are all the input, and whose pointer is the output.
#[derive(Clone)]
struct Subject(Bundle);

impl Subject {
    fn new(arch: Arch, kernel: Result<Kernel, Error>) -> Self {
        let compiled = kernel.and_then(|kernel| Compiler::new()?.compile("subject", arch, &kernel));
        Self(compiled.unwrap_or_else(|error| panic!("{error}")).bundle)
    }

    /// With each line of PTX that starts with `start` replaced, given its number among those.
    fn edited(&self, start: &str, edit: impl Fn(usize, &str) -> String) -> Self {
        let (mut bundle, mut numbers) = (self.0.clone(), 0..);
        let line = |line: &str| match line.trim().replace('\t', " ").replace("  ", " ") {
            line if line.starts_with(start) => edit(numbers.next().unwrap(), &line) + "\n",
            _ => format!("{line}\n"),
        };
        bundle.ptx = self.0.ptx.lines().map(line).collect();
        assert!(numbers.start > 0, "no `{start}` in\n{}", self.0.ptx);
        Self(bundle)
    }

    fn without(&self, start: &str) -> Self {
        self.edited(start, |_, _| String::new())
    }

    /// Barrier 0 is the CTA's.
    fn without_task_barriers(&self) -> Self {
        self.without("bar.sync 1")
    }

    fn run(&self, device: &Device) -> Result<Vec<f32>, SimulationError> {
        let elements = (0..8 * SIDE * SIDE).map(|at| f16::from_f32(input(at / SIDE, at % SIDE)));
        let input = Buffer::from_slice(device, &Vec::from_iter(elements)).unwrap();
        let out = Buffer::from_slice(device, &[f32::NAN; 2 * SIDE]).unwrap();
        let args = Vec::from_iter(self.0.params.iter().map(|param| match param.kind {
            ParamKind::TensorMap(_) => {
                (&*param.name, input.view(&[8 * SIDE, SIDE]).unwrap().into())
            }
            _ => (&*param.name, Arg::from(out.flat())),
        }));
        let kernel = tlx_runtime::Kernel::from(self.0.clone());
        // SAFETY: the simulator checks every access.
        match unsafe { kernel.launch(device, self.0.launch.cluster, &args) } {
            Ok(()) => Ok(out.to_vec().unwrap()),
            Err(tlx_runtime::Error::Simulation(error)) => Err(error),
            Err(error) => panic!("{error}"),
        }
    }

    #[track_caller]
    fn gives(&self, expected: &[f32]) -> &Self {
        for device in Device::schedules(self.0.arch, SCHEDULES) {
            assert_eq!(self.run(&device).unwrap()[..expected.len()], *expected);
        }
        self
    }

    /// Every schedule reports one of `kinds`, with all of `phrases` and a line of the source.
    #[track_caller]
    fn is_reported(&self, kinds: &[Kind], phrases: &[&str]) -> &Self {
        for device in Device::schedules(self.0.arch, SCHEDULES) {
            let error = self.run(&device).expect_err("the fault goes unnoticed");
            let report = error.to_string();
            let is_complete =
                ["tests/known/", "help: "].iter().chain(phrases).all(|it| report.contains(it));
            assert!(kinds.contains(&error.kind()) && is_complete, "{report}");
        }
        self
    }

    /// Without the checks, some schedule would have hidden the fault.
    #[track_caller]
    fn can_be_lucky(&self, expected: &[f32]) {
        let lax =
            Rule::ALL.iter().copied().fold(SimulatorOptions::default(), SimulatorOptions::allow);
        let is_right = |device| self.run(&device).is_ok_and(|out| out.starts_with(expected));
        assert!(Device::schedules(self.0.arch, SCHEDULES).with(lax).any(is_right));
    }
}

const RACE: Kind = Kind::Rule(Rule::Race);

/// What a barrier that is out of step leads to first depends on the schedule.
const OUT_OF_STEP: &[Kind] = &[
    RACE,
    Kind::Rule(Rule::OvertakenPhase),
    Kind::Rule(Rule::StalePhase),
    Kind::Rule(Rule::EarlyArrival),
    Kind::Rule(Rule::Uninitialised),
    Kind::Rule(Rule::CtaLifetime),
    Kind::Undefined,
    Kind::Deadlock,
];

/// A waiter that has been overtaken hangs, or takes a later phase for its own.
const OVERTAKEN: &[Kind] =
    &[Kind::Rule(Rule::OvertakenPhase), Kind::Rule(Rule::StalePhase), Kind::Deadlock];
