//! Random tile programs, compiled, run and compared with a plain evaluation.

mod compare;
mod evaluate;
mod generate;
#[path = "../../../dsl/tests/interpreter/integers.rs"]
mod integers;
mod number;
mod program;
mod trace;

use std::error::Error;
use std::panic::{self, AssertUnwindSafe};

use generate::generate;
use program::Program;
use tlx_codegen::Compiler;
use tlx_runtime::{Arch, Bundle, Device, SimulatorOptions};

/// One seed in so many also goes through ptxas, which takes longer than all the rest.
pub const ASSEMBLED_EVERY: u64 = 16;

/// One packed program in so many has a cubin. More would not fit the GPU bundle.
const PACKED_CUBIN_EVERY: u64 = 8;

/// A kernel's name is this and its seed.
const PREFIX: &str = "random_";

type Outcome<T> = Result<T, Box<dyn Error>>;

/// Compiles and checks programs by their seeds.
pub struct Checker {
    quick: Compiler,
    full: Compiler,
}

impl Checker {
    /// Finds LLVM and ptxas.
    pub fn new() -> Result<Self, tlx::Error> {
        Ok(Self { quick: Compiler::new()?.ptx_only(), full: Compiler::new()? })
    }

    /// Simulates the program of `seed`. An error says what went wrong, and shows the program.
    pub fn check(&self, seed: u64) -> Result<(), String> {
        with_program(seed, |program| {
            // A gather's indices are random, and what lies outside its view must read as the last.
            let mut options = SimulatorOptions::default().allow(tlx_runtime::Rule::Bounds);
            options.seed = seed;
            let device = Device::simulator_with(program.arch, options);
            compare::compare(program, self.compile(seed, program, ASSEMBLED_EVERY)?, &device)
        })
    }

    /// The program of `seed`, for [`check_bundle`].
    pub fn bundle(&self, seed: u64) -> Result<Bundle, String> {
        with_program(seed, |program| self.compile(seed, program, PACKED_CUBIN_EVERY))
    }

    fn compile(&self, seed: u64, program: &Program, cubin_every: u64) -> Outcome<Bundle> {
        let assembles = seed.is_multiple_of(cubin_every);
        let compiler = if assembles { &self.full } else { &self.quick };
        let name = format!("{PREFIX}{seed}");
        let bundle = compiler.compile(&name, program.arch, &trace::trace(program)?)?.bundle;
        if assembles && bundle.cubin.is_none() {
            return Err("there is no ptxas; run `make tools`".into());
        }
        Ok(bundle)
    }
}

/// The seeds whose programs are for `arch`.
pub fn seeds_for(arch: Arch) -> impl Iterator<Item = u64> {
    (0..).filter(move |&seed| generate(seed).arch == arch)
}

/// Runs a compiled program from its PTX, and from its cubin if it has one. This needs no LLVM.
pub fn check_bundle(bundle: &Bundle, device: &Device) -> Result<(), String> {
    let seed = bundle.name.strip_prefix(PREFIX).and_then(|seed| seed.parse().ok());
    let seed = seed.ok_or_else(|| format!("`{}` is no random program", bundle.name))?;
    with_program(seed, |program| {
        let mut unassembled = bundle.clone();
        let assembled = unassembled.cubin.take().map(|_| ("cubin", bundle.clone()));
        [("PTX", unassembled)].into_iter().chain(assembled).try_for_each(|(form, bundle)| {
            compare::compare(program, bundle, device)
                .map_err(|fault| format!("from its {form}, {fault}").into())
        })
    })
}

fn with_program<T>(seed: u64, work: impl FnOnce(&Program) -> Outcome<T>) -> Result<T, String> {
    let program = generate(seed);
    let outcome = panic::catch_unwind(AssertUnwindSafe(|| work(&program)));
    let outcome = outcome.unwrap_or_else(|_| Err("it panicked".into()));
    outcome.map_err(|fault| format!("seed {seed}: {fault}\n{program}"))
}
