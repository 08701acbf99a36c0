//! The 150 kernels of every variant at every head dim. `make variants` runs them.

#[path = "../../kernels/variants.rs"]
mod device;

use tlx_check::Model;
use tlx_kernels::Variant;

use crate::models::*;

fn models() -> [(&'static str, Model); 12] {
    [
        ("alibi", alibi()),
        ("soft_cap", soft_cap()),
        ("dropout", with_dropout(Model::softmax(|score, _| score), 0.3)),
        ("bias", bias()),
        ("sinks", sinks()),
        ("lowered", lowered()),
        ("silu", silu()),
        ("first_and_recent", first_and_recent()),
        ("prefix_lm", prefix_lm()),
        ("documents", documents()),
        ("learned_temperature", learned_temperature()),
        ("checkerboard", checkerboard()),
    ]
}

#[test]
fn every_variant_passes_through_every_pipeline() {
    let compiler = tlx_codegen::Compiler::new().unwrap().ptx_only();
    for head_dim in [64, 128, 256] {
        let folder = tempfile::tempdir().unwrap();
        for (name, arch, kernel) in
            device::all(|_| head_dim).into_iter().chain(device::built_in(head_dim))
        {
            let bundle = compiler.compile(&name, arch, &kernel.unwrap()).unwrap().bundle;
            let folder = folder.path().join(arch.name());
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join(name + ".tlx"), bundle.to_bytes()).unwrap();
        }
        for (name, model) in models() {
            println!("{name} at a head dim of {head_dim}");
            // SAFETY: all of them reach memory only through their tables.
            tlx_check::check(&unsafe { Variant::load(&folder, name) }.unwrap(), model);
        }
    }
}
