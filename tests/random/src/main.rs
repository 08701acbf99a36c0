//! Checks random programs, and prints each one that fails.

use std::error::Error;
use std::path::Path;
use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs};

use tlx_random::{ASSEMBLED_EVERY, Checker, check_bundle, seeds_for};
use tlx_runtime::{Arch, Bundle, Device};

const USAGE: &str = "usage: tlx-random [COUNT [FIRST_SEED]]   simulates programs
       tlx-random pack ARCH COUNT FOLDER  writes their bundles
       tlx-random gpu BUNDLE...           runs those on the GPU";

/// How many programs failed.
type Failures = Result<usize, Box<dyn Error>>;

fn main() -> ExitCode {
    let arguments = Vec::from_iter(env::args().skip(1));
    match run(&Vec::from_iter(arguments.iter().map(String::as_str))) {
        Ok(0) => return ExitCode::SUCCESS,
        Ok(_) => {}
        Err(error) => eprintln!("{error}"),
    }
    ExitCode::FAILURE
}

fn run(arguments: &[&str]) -> Failures {
    let number = |text: &str| text.parse::<u64>().map_err(|_| USAGE);
    match *arguments {
        ["pack", arch, count, folder] => pack(arch.parse()?, number(count)?, Path::new(folder)),
        ["gpu", _, ..] => run_on_gpu(&arguments[1..]),
        [] => simulate(1000, 0),
        [count] => simulate(number(count)?, 0),
        [count, first] => simulate(number(count)?, number(first)?),
        _ => Err(USAGE.into()),
    }
}

fn simulate(count: u64, first: u64) -> Failures {
    let (checker, start, mut failed, mut assembled) = (Checker::new()?, Instant::now(), 0, 0);
    for (done, seed) in (1..=count).zip(first..) {
        if let Err(fault) = checker.check(seed) {
            println!("{fault}");
            failed += 1;
        }
        assembled += u64::from(seed.is_multiple_of(ASSEMBLED_EVERY));
        if done % 500 == 0 || done == count {
            let seconds = start.elapsed().as_secs();
            println!("{done} programs in {seconds} s, {assembled} through ptxas: {failed} failed");
        }
    }
    Ok(failed)
}

fn pack(arch: Arch, count: u64, folder: &Path) -> Failures {
    let checker = Checker::new()?;
    fs::create_dir_all(folder)?;
    for seed in seeds_for(arch).take(count as usize) {
        fs::write(folder.join(format!("{seed}.tlx")), checker.bundle(seed)?.to_bytes())?;
    }
    Ok(0)
}

fn run_on_gpu(paths: &[&str]) -> Failures {
    let (device, mut failed, mut assembled) = (Device::cuda(0)?, 0, 0);
    for path in paths {
        let bytes = fs::read(path).map_err(|error| format!("{path}: {error}"))?;
        let bundle = Bundle::from_bytes(&bytes).map_err(|error| format!("{path}: {error}"))?;
        if let Err(fault) = check_bundle(&bundle, &device) {
            println!("{fault}");
            failed += 1;
        }
        assembled += usize::from(bundle.cubin.is_some());
    }
    println!("{} programs from PTX, {assembled} also from cubins: {failed} failed", paths.len());
    Ok(failed)
}
