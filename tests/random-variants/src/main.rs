//! Builds random variants at each head dim, checks some on the simulator, and prints each fault.

use std::env;
use std::process::ExitCode;

use rayon::prelude::*;
use tlx_codegen::Compiler;
use tlx_random_variants::{Built, Program, Result, Scope};

const USAGE: &str = "usage: tlx-random-variants [--training] [COUNT [FIRST_SEED]]";
const HEAD_DIMS: [usize; 3] = [64, 128, 256];
/// It shares no factor with the kinds of index, so the checked ones meet each at each head dim.
const CHECKED_EVERY: usize = 7;

fn main() -> Result<ExitCode> {
    let mut words = env::args().skip(1).peekable();
    let scope = words.next_if_eq("--training").map_or(Scope::All, |_| Scope::Training);
    let numbers = words.map(|text| text.parse().map_err(|_| USAGE));
    let (count, first) = match *numbers.collect::<std::result::Result<Vec<u64>, _>>()? {
        [] => (200, 0),
        [count] => (count, 0),
        [count, first] => (count, first),
        _ => return Err(USAGE.into()),
    };
    rayon::ThreadPoolBuilder::new().stack_size(16 << 20).build_global()?;
    let cases =
        Vec::from_iter((first..first + count).flat_map(|seed| HEAD_DIMS.map(|it| (seed, it))));
    let compiler = Compiler::new()?;
    let fails = |&(index, &case @ (seed, head_dim)): &(usize, &(u64, usize))| {
        let outcome = run(&compiler, (case, scope), index.is_multiple_of(CHECKED_EVERY));
        match &outcome {
            Ok(configurations) => println!("seed {seed} at {head_dim}: {configurations}"),
            Err(fault) => {
                println!("seed {seed} at {head_dim} FAILS: {fault}\n{:?}", Program::new(seed))
            }
        }
        outcome.is_err()
    };
    let failed = cases.iter().enumerate().par_bridge().filter(fails).count();
    println!("{count} variants at {} head dims: {failed} failed", HEAD_DIMS.len());
    Ok(if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Gives the configuration of each pass.
fn run(
    compiler: &Compiler,
    (case, scope): ((u64, usize), Scope),
    is_checked: bool,
) -> Result<String> {
    let built = Built::new(compiler, case, scope, None)?;
    if is_checked {
        built.check()?;
    }
    let configurations = built.reports.iter().filter_map(|it| it.configuration.as_deref());
    match built.faults().join("\n") {
        faults if faults.is_empty() => Ok(Vec::from_iter(configurations).join(" ")),
        faults => Err(faults.into()),
    }
}
