//! No ptxas gets the chance to make an illegal instruction of a `cp.async` with an eviction policy.

use std::fs;

use tlx::*;
use tlx_codegen::{Arch, Compiler, inspect};

#[tlx::kernel]
fn stream(from: Ptr<f32>, to: Ptr<f32>, steps: I32) {
    let stages = local_alloc([16, 64], 4);
    let within = arange(16).expand_dims(1) * 64 + arange(64).expand_dims(0);
    for step in val(0)..steps {
        let (at, stage) = (step * 1024 + within, stages[step & 3]);
        async_load((from + at).contiguous(4).eviction_policy(EvictionPolicy::EvictFirst), stage);
        async_load_commit_group();
        async_load_wait_group(0);
        (to + at).store(local_load(stage));
    }
}

#[test]
fn the_shared_address_has_no_uniform_term() {
    let (compiler, cubin) = (Compiler::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
    for &arch in Arch::GENERATIONS {
        let compiled = compiler.compile("stream", arch, &stream().unwrap()).unwrap();
        fs::write(&cubin, compiled.bundle.cubin.expect("run `make tools`")).unwrap();
        let sass = inspect::disassemble(cubin.path(), &[]).unwrap();
        let copies = Vec::from_iter(sass.lines().filter(|line| line.contains("LDGSTS.E")));
        assert!(!copies.is_empty() && copies.iter().all(|it| !it.contains("+UR")), "{copies:#?}");
    }
}
