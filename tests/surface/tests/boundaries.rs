//! What each published crate exports, and what it depends on.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use toml::{Table, Value};

const LLVM: &str = "inkwell";
const DRIVER: &str = "cudarc";

/// The table of `docs/architecture.md`: each crate's folder, and what it must not reach at run time.
/// `tlx*` is any crate of ours, but for those that follow a `+`.
const CRATES: [(&str, &str, &[&str]); 13] = [
    ("tlx", "dsl", &[LLVM, DRIVER, "tlx*", "+tlx-ir", "+tlx-macros"]),
    ("tlx-macros", "dsl/macros", &[LLVM, DRIVER, "tlx*"]),
    ("tlx-ir", "dsl/ir", &[LLVM, DRIVER, "syn", "tlx*"]),
    ("tlx-codegen", "codegen", &[DRIVER, "tlx*", "+tlx-abi", "+tlx-ir"]),
    ("cargo-tlx", "codegen/cli", &["tlx-attention", "tlx-kernels"]),
    ("tlx-runtime", "runtime", &[LLVM, "tlx*", "+tlx-abi", "+tlx-sim"]),
    ("tlx-abi", "runtime/abi", &[LLVM, DRIVER, "tlx*"]),
    ("tlx-sim", "runtime/sim", &[LLVM, DRIVER, "tlx*", "+tlx-abi"]),
    ("tlx-catalogue", "kernels/catalogue", &[LLVM, DRIVER, "tlx*", "+tlx-abi"]),
    ("tlx-attention", "kernels/device", &[LLVM, DRIVER, "tlx-runtime", "tlx-sim"]),
    ("tlx-kernels", "kernels", &[LLVM, "tlx-attention", "tlx-ir"]),
    ("tlx-check", "kernels/check", &[LLVM, "tlx-attention", "tlx-ir"]),
    ("tlx-reference", "kernels/reference", &[LLVM, DRIVER, "tlx*"]),
];

fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

fn manifest(folder: &str) -> Table {
    fs::read_to_string(checkout().join(folder).join("Cargo.toml")).unwrap().parse().unwrap()
}

/// The names in its tables of one `kind` of dependency, for any platform.
fn dependencies(folder: &str, kind: &str) -> BTreeSet<String> {
    let manifest = manifest(folder);
    let platforms = manifest.get("target").and_then(Value::as_table).into_iter().flatten();
    let tables = platforms.map(|(_, it)| it.get(kind)).chain([manifest.get(kind)]).flatten();
    let entries = tables.filter_map(Value::as_table).flatten();
    let names = entries.map(|(key, it)| it.get("package").and_then(Value::as_str).unwrap_or(key));
    names.map(|name| if name == "llvm-sys" { LLVM } else { name }.to_owned()).collect()
}

/// Its dependencies at run time, and those of any that are ours.
fn reach(folder: &str) -> BTreeSet<String> {
    let mut all = dependencies(folder, "dependencies");
    for (name, folder, _) in CRATES {
        if all.contains(name) {
            all.extend(reach(folder));
        }
    }
    all
}

fn assert_keeps_to(rules: &[&str], folder: &str, dependencies: BTreeSet<String>) {
    for found in dependencies {
        let is_ours = found.starts_with("tlx") && !rules.contains(&&*format!("+{found}"));
        let is_barred = rules.contains(&&*found) || is_ours && rules.contains(&"tlx*");
        assert!(!is_barred, "{folder} reaches {found}");
    }
}

#[test]
fn each_crate_keeps_to_its_row() {
    for (name, folder, rules) in CRATES {
        assert_keeps_to(rules, folder, reach(folder));
        // Only the shipped kernels are compiled by a build script.
        if name != "tlx-kernels" {
            assert_keeps_to(rules, folder, dependencies(folder, "build-dependencies"));
        }
        // These judge the others, so even their tests stand alone.
        if ["tlx-abi", "tlx-reference", "tlx-sim"].contains(&name) {
            assert_keeps_to(rules, folder, dependencies(folder, "dev-dependencies"));
        }
    }
    assert_keeps_to(&[LLVM, "tlx-attention", "tlx-ir"], "kernels/python", reach("kernels/python"));
    assert!(reach("kernels").contains(DRIVER) && reach("codegen/cli").contains(LLVM));
}

/// They would wait for every attention kernel to compile.
#[test]
fn the_compilers_tests_reach_no_attention() {
    let rules = ["tlx-attention", "tlx-check", "tlx-examples", "tlx-kernels", "tlx-tests"];
    for folder in ["tests/compiler", "tests/compiler/cases", "tests/harness", "tests/harness/build"]
    {
        assert_keeps_to(&rules, folder, reach(folder));
        for kind in ["build-dependencies", "dev-dependencies"] {
            assert_keeps_to(&rules, folder, dependencies(folder, kind));
        }
    }
}

#[test]
fn each_published_crate_has_a_row() {
    let workspace = manifest(".");
    let members = workspace["workspace"]["members"].as_array().unwrap();
    let folders = members.iter().map(|it| it.as_str().unwrap());
    let published = folders.filter(|folder| manifest(folder)["package"].get("publish").is_none());
    assert_eq!(BTreeSet::from_iter(published), CRATES.map(|(_, folder, _)| folder).into());
}

/// After a release, a snapshot may only gain lines. `INSTA_UPDATE=always` rewrites them.
#[test]
fn the_public_items_are_pinned() {
    for (name, folder, _) in CRATES.into_iter().filter(|(name, ..)| *name != "cargo-tlx") {
        insta::assert_snapshot!(name, tlx_surface::surface(&checkout().join(folder).join("src")));
    }
}
