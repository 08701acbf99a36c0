//! The steps of `docs/tuning.md`, on the simulator.

use std::fs;

use crate::UserCrate;

pub fn the_winner_of_a_tuning_run_is_built(user: &UserCrate) {
    user.add_files_of("docs/tuning.md");
    user.edit(
        "kernels/mod.rs",
        "    let i =",
        "    export_constant(\"block\", *block);\n    let i =",
    );
    let is_built = |block: &str| {
        let ir = user.succeed("cargo tlx ir saxpy --arch sm_100a");
        assert!(ir.stdout.contains(&format!("export block = {block}\n")), "{}", ir.stdout);
        ir.stderr
    };
    let warnings = user.fail("cargo run", "build with TLX_TUNE=1");
    assert!(warnings.contains("`saxpy` has not been tuned"), "{warnings}");

    user.fail("TLX_TUNE=1 TLX_DEBUG=1 cargo build", "would time debug builds");
    let table = user.succeed("TLX_TUNE=1 cargo run").stdout;
    assert!(table.contains("`1024` wins") && table.contains("1048576  dropped: "), "{table}");
    assert!(!is_built("1024").contains("warning"));

    user.edit("tlx-tuning.json", "\"1024\"", "\"512\"");
    assert!(
        is_built("128").contains("names `512` for `saxpy` on sm_100a, which is no longer listed")
    );
    user.edit("tlx-tuning.json", "\"version\": 1", "\"version\": 2");
    user.fail("cargo build", "cannot read tlx-tuning.json: it has version 2");
    fs::remove_file(user.path("tlx-tuning.json")).unwrap();
}

pub fn a_run_leaves_a_timeline_for_the_explorer(user: &UserCrate) {
    let summary = user.succeed("TLX_INSTRUMENT=1 TLX_TIMELINE=traces cargo run").stderr;
    assert!(summary.contains("`saxpy`, estimated by the simulator"), "{summary}");
    let explore = "cargo tlx explore saxpy --arch sm_100a --timeline";
    user.succeed(&format!("{explore} traces/saxpy.sm_100a.json"));
    assert!(fs::read_to_string(user.path("saxpy.sm_100a.html")).unwrap().contains("\"roles\":[{"));
    user.fail(&format!("{explore} Cargo.toml"), "--timeline: cannot read Cargo.toml");
    user.edit("traces/saxpy.sm_100a.json", "\"kernel\":\"saxpy\"", "\"kernel\":\"gemm\"");
    user.fail(&format!("{explore} traces/saxpy.sm_100a.json"), "is of `gemm`, not of `saxpy`");
}
