//! Each command of `docs/inspecting.md`, on two GEMMs and a kernel with a bank conflict.

use std::fs;

use serde_json::{Value, json};
use tlx_codegen::Bundle;

use crate::{UserCrate, checkout};

/// Swaps the manual's kernel for those of `pipelines.build.rs`.
pub fn add_pipelines(user: &UserCrate) {
    for file in ["hopper_gemm.rs", "blackwell_gemm.rs"] {
        let example = checkout().join("kernels/examples/kernels").join(file);
        fs::copy(example, user.path(file)).unwrap();
    }
    fs::write(user.path("build.rs"), include_str!("pipelines.build.rs")).unwrap();
    fs::write(user.path("src/main.rs"), "fn main() {}").unwrap();
}

/// The number of the first line of `file` that holds `text`.
pub fn line_of(user: &UserCrate, file: &str, text: &str) -> usize {
    let source = fs::read_to_string(user.path(file)).unwrap();
    source.lines().position(|line| line.contains(text)).unwrap() + 1
}

fn shown(user: &UserCrate, command: &str) -> String {
    user.succeed(&format!("cargo tlx {command}")).stdout
}

pub fn stages_follow_their_rust_lines_and_tasks(user: &UserCrate) {
    for (stage, load, dot) in [
        ("ir", "descriptor_load", "= dot"),
        ("llvm", "call void @llvm.nvvm.cp.async.bulk.tensor.g2s", "wgmma.mma_async"),
        ("ptx", "cp.async.bulk.tensor.2d.shared", "wgmma.mma_async"),
        ("sass", "UTMALDG", "HGMMA"),
    ] {
        let [all, loader] = ["", " --task load"]
            .map(|filter| shown(user, &format!("{stage} gemm --arch sm_90a{filter}")));
        assert!(all.contains(dot) && !loader.contains(dot), "{stage}:\n{loader}");
        assert_eq!(loader.matches(load).count(), 2, "{stage}:\n{loader}");
        let before = loader[..loader.find(load).unwrap()].lines();
        let source = before.rev().find(|line| line.contains("hopper_gemm.rs:")).unwrap();
        assert!(source.contains(": tiles.load((a, b),"), "{stage}: {source}");
    }
    let says = "there is no task `lode`; choose from load, multiply";
    user.fail("cargo tlx ptx gemm --task lode", says);
}

pub fn ptx_names_storage_and_decodes_descriptors(user: &UserCrate) {
    let ptx = shown(user, "ptx gemm");
    let operands = "A = a_tiles+96 (K-major, swizzle 128, LBO 16, SBO 1024), B = b_tiles+96 (";
    for (remark, instruction) in [
        ("barrier_wait tiles.empty", "mbarrier.try_wait"),
        ("descriptor_load b_tiles, tiles.full", "cp.async.bulk.tensor"),
        ("local_load sum", "tcgen05.ld"),
        (&format!("dot {operands}"), "wgmma.mma_async"),
        (&format!("dot D = sum (M 128, N 256, bf16 x bf16), {operands}"), "tcgen05.mma"),
    ] {
        let (_, after) = ptx.split_once(&format!("// tlx.does {remark}")).expect(remark);
        assert!(after.lines().nth(1).unwrap().contains(instruction), "{remark}");
    }
}

pub fn the_full_report_finds_loops_and_conflicts(user: &UserCrate) {
    let rows: Value = serde_json::from_str(&shown(user, "report --full --json")).unwrap();
    let [hopper, blackwell, transpose] = &rows.as_array().unwrap()[..] else { panic!("{rows}") };
    for (row, file, mma, first_line) in [
        (hopper, "hopper_gemm.rs", "HGMMA", "let next = tiles.wait"),
        (blackwell, "blackwell_gemm.rs", "UTCHMMA", "let slot = tiles.wait"),
    ] {
        let [load, multiply] = &row["main_loops"].as_array().unwrap()[..] else { panic!("{row}") };
        // A step loads two tiles, and multiplies their 64 columns 16 at a time.
        assert_eq!([&load["mix"]["UTMALDG"], &multiply["mix"][mma]], [2, 4]);
        assert_eq!([&load["task"], &multiply["task"]], [0, 1]);
        assert_eq!(load["place"]["line"], line_of(user, file, "for step in"));
        assert_eq!(multiply["place"]["line"], line_of(user, file, first_line) - 1);
        assert_eq!(
            [&row["barriers"][0]["signallers"][0], &row["barriers"][0]["waiters"][0]],
            [0, 1]
        );
        assert_eq!(row["bank_conflicts"], json!([]));
    }
    let used = |task: usize| hopper["task_code"][task]["registers_used"].as_u64().unwrap();
    assert!(used(0) <= 24 && (128..=240).contains(&used(1)), "{hopper}");

    let place = json!({"file": "build.rs", "line": line_of(user, "build.rs", "local_trans")});
    let conflict =
        json!({"place": place, "task": 0, "buffer": "buffer", "ways": 4, "instructions": 8});
    assert_eq!(transpose["bank_conflicts"], json!([conflict]));

    let text = shown(user, "report gemm --arch sm_100a");
    let text = Vec::from_iter(text.split(' ').filter(|word| !word.is_empty())).join(" ");
    for row in [
        "c_tile 65536..131072 1 x bf16[128, 256] b_tiles",
        "sum 0..256 1 x f32[128, 256]",
        "a task barrier guards `c_tile`",
        "loop of `multiply` at blackwell_gemm.rs",
    ] {
        assert!(text.contains(row), "{row}:\n{text}");
    }
}

pub fn an_export_can_be_loaded_and_compared(user: &UserCrate) {
    shown(user, "build --out old");
    let read = |path: &str| fs::read(user.path("old").join(path)).unwrap();
    let manifest: Value = serde_json::from_slice(&read("manifest.json")).unwrap();
    let gemm = &manifest["kernels"][0];
    assert!(manifest["version"] == 1 && gemm["launch"]["threads"] == 384, "{manifest}");
    let bundle = Bundle::from_bytes(&read(gemm["bundle"].as_str().unwrap())).unwrap();
    assert_eq!(bundle.cubin, Some(read(gemm["cubin"].as_str().unwrap())));

    user.edit("hopper_gemm.rs", "use tlx::*;", "// Only the lines move.\nuse tlx::*;");
    assert_eq!(shown(user, "diff old --stage sass"), "unchanged kernels: 3\n");
    user.edit("hopper_gemm.rs", "const K: usize = 64", "const K: usize = 32");
    user.edit("build.rs", "\"transpose\"", "\"flip\"");
    let changes = shown(user, "diff old --stage ptx");
    for change in [
        "`flip` for sm_90a was added\n`gemm` for sm_90a changed\n  shared bytes: 196672 -> 98368",
        "loop 1 of `multiply`, HGMMA: 4 -> 2",
        "\n+\tmov.b32 \t%r, 24576;",
        "`transpose` for sm_90a was removed\nunchanged kernels: 1",
    ] {
        assert!(changes.contains(change), "{change}:\n{changes}");
    }

    let stored = crate::checkout().join("tests/stored/version-1");
    let changes =
        shown(user, &format!("diff {} old --kernel sinks_finish_f16_d64", stored.display()));
    assert!(changes.contains("`sinks_finish_f16_d64` for sm_90a was removed"), "{changes}");

    user.fail("cargo tlx diff nowhere", "make it with `cargo tlx build --out`");
    user.fail("cargo tlx diff old old --kernel flip", "select nothing");
    user.fail("cargo tlx build --out build.rs", "--out: cannot write to build.rs");
    for (file, says) in
        [("cubin", "differs from its bundle"), ("bundle", "checksum does not match")]
    {
        let path = gemm[file].as_str().unwrap();
        let mut bytes = read(path);
        bytes[100] ^= 1;
        fs::write(user.path("old").join(path), bytes).unwrap();
        user.fail("cargo tlx diff old", says);
    }
    user.edit("old/manifest.json", "\"version\": 1", "\"version\": 2");
    user.fail("cargo tlx diff old", "has version 2, but this release reads 1");
}

pub fn the_doctor_tells_what_is_missing(user: &UserCrate) {
    assert!(shown(user, "doctor").contains("ok       ptxas"));
    let advice = user.succeed("TLX_PTXAS=/no/ptxas cargo tlx doctor").stdout;
    assert!(advice.contains("absent   ptxas") && advice.contains("pip install"), "{advice}");
    assert!(
        advice.contains("cuda-nvcc") && advice.contains("cuda-nvdisasm"),
        "one replaces the other"
    );
    user.fail("TLX_LLVM=/no/libLLVM.so cargo tlx doctor", "kernels cannot be built here");
}

pub fn the_explorer_keeps_source_as_text(user: &UserCrate) {
    assert_eq!(shown(user, "explore transpose"), "transpose.sm_90a.html\n");
    let page = fs::read_to_string(user.path("transpose.sm_90a.html")).unwrap();
    assert!(page.contains("injected") && !page.contains("<b id="));
    user.fail("cargo tlx explore gemm --out gemm.html", "choose one with --arch");
}
