//! Each random program means the same as a kernel as in plain Rust, or the kernel is refused.

#[path = "../../../../dsl/tests/interpreter/mod.rs"]
mod interpreter;
#[allow(dead_code, reason = "a small batch may not use everything")]
mod preludes;

use std::panic::{self, AssertUnwindSafe};

use preludes::{device, plain};

const ARGUMENTS: [i32; 8] = [i32::MIN, -3, 0, 3, 7, 250, 2_000_000_000, i32::MAX];

struct Program {
    seed: u64,
    may_be_refused: bool,
    source: &'static str,
    plain: fn(plain::Out, i32, i32),
    kernel: fn() -> Result<tlx::Kernel, tlx::Error>,
}

#[allow(warnings, clippy::all, reason = "the programs are random")]
static PROGRAMS: &[Program] = &include!(concat!(env!("OUT_DIR"), "/programs.rs"));

#[derive(PartialEq)]
enum Outcome {
    Agrees,
    Refused,
    Fails,
}

impl Program {
    fn check(&self) -> Outcome {
        let fault = match (self.kernel)() {
            Ok(kernel) => self.disagreement(&kernel),
            Err(error)
                if self.may_be_refused && error.message().contains("device control flow") =>
            {
                return Outcome::Refused;
            }
            Err(error) => Some(error.message().to_owned()),
        };
        let Some(fault) = fault else { return Outcome::Agrees };
        println!("seed {}: {fault}\n{}", self.seed, self.source);
        Outcome::Fails
    }

    fn disagreement(&self, kernel: &tlx::Kernel) -> Option<String> {
        let mut pairs = ARGUMENTS.iter().flat_map(|&a| ARGUMENTS.map(|b| (a, b)));
        pairs.find_map(|(a, b)| {
            let emitted = Default::default();
            (self.plain)(&emitted, a, b);
            let (right, run) = (emitted.take(), || interpreter::run(kernel, &[0, a, b]));
            match panic::catch_unwind(AssertUnwindSafe(run)) {
                Ok(got) if got == right => None,
                Ok(got) => Some(format!("a = {a}, b = {b} gives {got:?}, not {right:?}")),
                Err(_) => Some(format!("a = {a}, b = {b} does not end")),
            }
        })
    }
}

#[test]
fn each_program_agrees_or_is_refused() {
    let outcomes = Vec::from_iter(PROGRAMS.iter().map(Program::check));
    let [agree, refused, fail] = [Outcome::Agrees, Outcome::Refused, Outcome::Fails]
        .map(|wanted| outcomes.iter().filter(|&outcome| *outcome == wanted).count());
    println!("{} programs: {agree} agree, {refused} are refused, {fail} fail", PROGRAMS.len());
    assert_eq!(fail, 0);
    // One program by itself may well be refused.
    assert!(PROGRAMS.len() < 50 || agree >= refused);
}
