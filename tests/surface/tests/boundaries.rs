//! What each published crate exports, and what it depends on.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use toml::Table;

const LLVM: &str = "inkwell";
const DRIVER: &str = "cudarc";

/// The table of `docs/architecture.md`: each crate's folder, and what it must not reach at run time.
/// `tlx*` is any crate of ours, but for those that follow a `+`.
const CRATES: [(&str, &str, &[&str]); 12] = [
    ("tlx", "dsl", &[LLVM, DRIVER, "tlx*", "+tlx-ir", "+tlx-macros"]),
    ("tlx-macros", "dsl/macros", &[LLVM, DRIVER, "tlx*"]),
    ("tlx-ir", "dsl/ir", &[LLVM, DRIVER, "syn", "tlx*"]),
    ("tlx-codegen", "codegen", &[DRIVER, "tlx*", "+tlx-abi", "+tlx-ir"]),
    ("cargo-tlx", "codegen/cli", &["tlx-attention", "tlx-kernels"]),
    ("tlx-runtime", "runtime", &[LLVM, "tlx*", "+tlx-abi", "+tlx-sim"]),
    ("tlx-abi", "runtime/abi", &[LLVM, DRIVER, "tlx*"]),
    ("tlx-sim", "runtime/sim", &[LLVM, DRIVER, "tlx*", "+tlx-abi"]),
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

/// Its dependencies, and those of any that are ours.
fn reach(folder: &str) -> BTreeSet<String> {
    let manifest = manifest(folder);
    let direct = manifest.get("dependencies").and_then(|it| it.as_table()).into_iter().flatten();
    let mut all = BTreeSet::from_iter(direct.map(|(name, _)| name.clone()));
    for (name, folder, _) in CRATES {
        if all.contains(name) {
            all.extend(reach(folder));
        }
    }
    all
}

#[test]
fn each_crate_keeps_to_its_row() {
    for (name, folder, rules) in CRATES {
        for found in reach(folder) {
            let is_ours = found.starts_with("tlx") && !rules.contains(&&*format!("+{found}"));
            let is_barred = rules.contains(&&*found) || is_ours && rules.contains(&"tlx*");
            assert!(!is_barred, "{name} reaches {found}");
        }
    }
    assert!(reach("kernels").contains(DRIVER) && reach("codegen/cli").contains(LLVM));
    assert!(!reach("kernels/python").contains("tlx-attention"));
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
