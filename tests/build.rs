//! Compiles the tests' kernels, so that the GPU tests need no LLVM where they run.

#[path = "kernels/blackwell_switches.rs"]
mod blackwell_switches;
#[path = "tests/compiler/cases/mod.rs"]
mod cases;
#[path = "kernels/copies/mod.rs"]
mod copies;
#[path = "kernels/deadlocks.rs"]
mod deadlocks;
#[path = "kernels/derivatives.rs"]
mod derivatives;
#[path = "kernels/global_order.rs"]
mod global_order;
#[path = "kernels/how_to.rs"]
mod how_to;
#[path = "kernels/logs.rs"]
mod logs;
#[path = "kernels/timing.rs"]
mod timing;
#[path = "kernels/variants.rs"]
mod variants;

use std::path::Path;
use std::{env, fs};

use tlx::{Error, Kernel, bf16};
use tlx_attention::Plain;
use tlx_attention::forward::{BlackwellConfig, HopperConfig, blackwell, hopper};
use tlx_codegen::{Arch, Build, Compiler};

const HEAD_DIM: usize = 128;

type Change = fn(&mut HopperConfig);

/// Departures from the shipped Hopper kernel, by name.
const HOPPER_VARIANTS: &[(&str, Change)] = &[
    ("176_keys", |config| {
        (config.keys, config.queries_in_registers, config.staged_columns) = (176, false, 64);
    }),
    ("shared_queries", |config| config.queries_in_registers = false),
    ("eager_rescale", |config| config.lazy_rescale = false),
    ("no_ping_pong", |config| config.ping_pong = false),
    ("one_stage", |config| config.stages = [1, 1]),
];

fn main() -> Result<(), Error> {
    let mut build = Build::new();
    for (variant, change) in HOPPER_VARIANTS {
        build.kernel(&format!("attention_{variant}"), Arch::Sm90a, attention(Arch::Sm90a, *change));
    }
    for spec in cases::all() {
        build.kernel(&spec.name, spec.arch, spec.trace().1);
    }
    for &arch in Arch::GENERATIONS {
        build.kernel("chatty", arch, logs::chatty());
        build.kernel("slopes", arch, derivatives::slopes());
        build.kernel("flood", arch, logs::flood());
        build.kernel("picky", arch, logs::picky());
        build.kernel("triple", arch, global_order::triple());
        build.tuned("tuned_gemm", arch, timing::STAGES, |stages| timing::gemm(arch, stages));
    }
    build.kernel("logs_between_dots", Arch::Sm90a, logs::logs_between_dots());
    blackwell_switches::add_to(&mut build);
    copies::add_to(&mut build);
    // Only the GPU bundle is a release build, and only a GPU has any use for their machine code.
    let is_simulated = env::var("PROFILE").is_ok_and(|profile| profile == "debug");
    build.ptx_only(is_simulated).kernels(variants::all(|usual| usual)).kernels(variants::faulty());
    build.kernels(variants::on_blocks());
    build.kernels(tlx_attention::kernels::<bf16, how_to::Decay>("decay", 64));
    build.candidates(true).compile();
    for &arch in Arch::GENERATIONS {
        debug_build("attention", arch, &attention(arch, |_| {})?)?;
        debug_build("starved_consumer", arch, &deadlocks::starved_consumer()?)?;
        debug_build("missed_turn", arch, &deadlocks::missed_turn()?)?;
        let instrumenting = Compiler::new()?.instrument(true);
        debug_build_with(instrumenting, "instrumented_gemm", arch, &timing::gemm(arch, &4)?)?;
    }
    Ok(())
}

/// Attention in bf16. `change` applies to Hopper's configuration.
fn attention(arch: Arch, change: Change) -> Result<Kernel, Error> {
    if arch == Arch::Sm100a {
        return blackwell::<bf16, Plain>(&BlackwellConfig::new(HEAD_DIM));
    }
    let mut config = HopperConfig::new(HEAD_DIM);
    change(&mut config);
    hopper::<bf16, Plain>(&config)
}

/// Writes a bundle for `debug_kernel!`, which is a debug build whatever the others are.
fn debug_build(name: &str, arch: Arch, kernel: &Kernel) -> Result<(), Error> {
    debug_build_with(Compiler::new()?, name, arch, kernel)
}

fn debug_build_with(
    compiler: Compiler,
    name: &str,
    arch: Arch,
    kernel: &Kernel,
) -> Result<(), Error> {
    let bundle = compiler.debug(true).compile(name, arch, kernel)?.bundle;
    let folder = env::var_os("OUT_DIR").expect("cargo sets it");
    let path = Path::new(&folder).join(format!("{name}.{arch}.tlx"));
    fs::write(path, bundle.to_bytes()).map_err(|error| Error::new(error.to_string()))
}
