//! Compiles the tests' kernels, so that the GPU tests need no LLVM where they run.

mod kernels {
    pub mod copies;
    pub mod deadlocks;
    pub mod derivatives;
    pub mod global_order;
    pub mod logs;
    pub mod timing;
}

use kernels::{copies, deadlocks, derivatives, global_order, logs, timing};
use tlx_build_harness::debug_build;
use tlx_codegen::{Arch, Build, Compiler, Error};

fn main() -> Result<(), Error> {
    let mut build = Build::new();
    for spec in tlx_cases::all() {
        build.kernel(&spec.name, spec.arch, spec.trace().1);
    }
    for &arch in Arch::GENERATIONS {
        build.kernel("chatty", arch, logs::chatty());
        build.kernel("slopes", arch, derivatives::slopes());
        build.kernel("flood", arch, logs::flood());
        build.kernel("picky", arch, logs::picky());
        build.kernel("triple", arch, global_order::triple());
        build.kernel("double", arch, global_order::double());
        build.tuned("tuned_gemm", arch, timing::STAGES, |stages| timing::gemm(arch, stages));
    }
    build.kernel("logs_between_dots", Arch::Sm90a, logs::logs_between_dots());
    copies::add_to(&mut build);
    build.candidates(true).compile();
    for &arch in Arch::GENERATIONS {
        debug_build(Compiler::new()?, "starved_consumer", arch, &deadlocks::starved_consumer()?)?;
        debug_build(Compiler::new()?, "missed_turn", arch, &deadlocks::missed_turn()?)?;
        let instrumenting = Compiler::new()?.instrument(true);
        debug_build(instrumenting, "instrumented_gemm", arch, &timing::gemm(arch, &4)?)?;
    }
    Ok(())
}
