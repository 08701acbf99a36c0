//! The samples of the README and the manual that are files or shell commands.

use std::fs;
use std::path::Path;
use std::process::Command;

use crate::checkout;

/// The pages whose shell samples `installs.rs` runs, with how many each has.
const RUN: [(&str, usize); 7] = [
    ("README.md", 1),
    ("docs/building.md", 1),
    ("docs/inspecting.md", 1),
    ("docs/pytorch.md", 1),
    ("docs/tuning.md", 2),
    ("docs/tutorial.md", 1),
    ("docs/variants.md", 1),
];

/// The pages whose shell samples need a card.
const MEASUREMENTS: [&str; 3] = ["docs/evidence.md", "docs/performance.md", "docs/race.md"];

/// The language and the text of each block.
pub fn blocks(page: &str) -> Vec<(String, String)> {
    let text = fs::read_to_string(checkout().join(page)).unwrap();
    let blocks = text.split("```").skip(1).step_by(2).filter_map(|it| it.split_once('\n'));
    blocks.map(|(language, text)| (language.to_owned(), text.to_owned())).collect()
}

pub fn shell_samples(page: &str) -> Vec<String> {
    let is_shell = |language: &str| ["sh", "bash", "console"].contains(&language);
    blocks(page).into_iter().filter(|it| is_shell(&it.0)).map(|it| it.1).collect()
}

/// Writes each block whose first line is a comment that names a file, for a checkout at `tlx_rs`.
pub fn write_files(page: &str, folder: &Path, tlx_rs: &Path) {
    for (_, block) in blocks(page) {
        let Some((title, text)) = block.split_once('\n') else { continue };
        if let Some(name) = title.strip_prefix("// ").or(title.strip_prefix("# ")) {
            let path = folder.join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text.replace("../tlx-rs", tlx_rs.to_str().unwrap())).unwrap();
        }
    }
}

fn pages() -> Vec<String> {
    let names = fs::read_dir(checkout().join("docs")).unwrap().map(|it| it.unwrap().file_name());
    let files = names.map(|name| format!("docs/{}", name.display()));
    files.filter(|file| file.ends_with(".md")).chain(["README.md".to_owned()]).collect()
}

#[test]
fn each_shell_sample_that_needs_no_card_has_a_test() {
    for page in pages().iter().filter(|page| !MEASUREMENTS.contains(&page.as_str())) {
        let run = RUN.iter().find(|(name, _)| name == page).map_or(0, |(_, count)| *count);
        assert_eq!(shell_samples(page).len(), run, "`installs.rs` must run those of {page}");
    }
}

#[test]
fn shell_samples_parse_and_what_they_name_exists() {
    let makefile = fs::read_to_string(checkout().join("Makefile")).unwrap();
    let locked = fs::read_to_string(checkout().join("Cargo.lock")).unwrap();
    for sample in pages().iter().flat_map(|page| shell_samples(page)) {
        let parsed = Command::new("bash").args(["-n", "-c", &sample]).status().unwrap();
        assert!(parsed.success(), "{sample}");
        let code = sample.lines().filter_map(|line| line.split('#').next());
        for pair in Vec::from_iter(code.flat_map(str::split_whitespace)).windows(2) {
            let exists = match *pair {
                ["make", target] => makefile.contains(&format!("\n{target}:")),
                ["-p", package] => locked.contains(&format!("name = \"{package}\"")),
                // `make race-bundle` copies them there.
                [_, script] if script.starts_with(".race/") => true,
                [_, script] if script.ends_with(".py") => checkout().join(script).is_file(),
                _ => true,
            };
            assert!(exists, "{pair:?} in\n{sample}");
        }
    }
}
