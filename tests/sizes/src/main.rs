//! `make sizes`: prints each kernel's device lines beside its original's, and enforces the limits.
//!
//! A kernel's size is the non-blank, non-comment lines, after rustfmt, of every function that it
//! reaches outside the `tlx` crate. Attributes are left out, as decorators are in the originals.
//! With `--functions`, each function that counts is listed too.

mod index;
mod reach;

use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};
use std::{env, fs, ptr};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::index::{Function, Index, Kind};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    sources: Vec<PathBuf>,
    original: Vec<Original>,
    #[serde(default)]
    together: Vec<Together>,
}

/// All the kernels of some files, whose common functions count once.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Together {
    title: String,
    files: Vec<PathBuf>,
    #[serde(default)]
    types: Vec<String>,
    name: String,
    lines: usize,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Original {
    file: PathBuf,
    function: Option<String>,
    #[serde(default)]
    types: Vec<String>,
    name: String,
    lines: usize,
    limit: Option<usize>,
}

impl Original {
    fn describes(&self, index: &Index, kernel: &Function) -> bool {
        index.files[kernel.file].path == self.file
            && self.function.as_ref().is_none_or(|name| *name == kernel.name)
    }
}

fn main() -> ExitCode {
    let result = run().inspect_err(|error| eprintln!("error: {error:#}"));
    if result.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run() -> Result<()> {
    env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))?;
    let table: Table = toml::from_str(include_str!("../sizes.toml"))?;
    let mut index = Index::default();
    for folder in &table.sources {
        for path in rust_files(folder).with_context(|| format!("reading {}", folder.display()))? {
            let context = || format!("reading {}", path.display());
            index.add(&path, &formatted(&path).with_context(context)?).with_context(context)?;
        }
    }
    print(&table, &index, env::args().any(|argument| argument == "--functions"))
}

fn print(table: &Table, index: &Index, list_functions: bool) -> Result<()> {
    let kernels = || index.functions.iter().filter(|function| function.kind == Kind::Kernel);
    let title = |f: &Function| format!("{}: {}", index.files[f.file].path.display(), f.name);
    let width = kernels().map(|kernel| title(kernel).len()).max().unwrap_or_default();
    let mut failures = Vec::new();
    println!("{:width$}  lines    TLX  original", "kernel");
    for kernel in kernels() {
        let original = table.original.iter().find(|original| original.describes(index, kernel));
        let reached = reach::from(index, kernel, original.map_or(&[], |o| &o.types));
        let lines: usize = reached.iter().map(|function| function.lines).sum();
        let beside = original.map(|o| format!("  {:5}  {}", o.lines, o.name)).unwrap_or_default();
        println!("{:width$}  {lines:5}{beside}", title(kernel));
        for function in reached.iter().filter(|_| list_functions) {
            println!("{:8}  {}", function.lines, title(function));
        }
        if let Some(limit) = original.and_then(|o| o.limit).filter(|&limit| lines > limit) {
            failures.push(format!("{} has {lines} lines; its limit is {limit}", title(kernel)));
        }
    }
    for Together { title, files, types, name, lines: theirs, limit } in &table.together {
        let mut reached = Vec::new();
        for file in files {
            let before = reached.len();
            let own = kernels().filter(|kernel| index.files[kernel.file].path == *file);
            reached.extend(own.flat_map(|kernel| reach::from(index, kernel, types)));
            ensure!(reached.len() > before, "{} holds no kernel", file.display());
        }
        let is_reached = |function: &&Function| reached.iter().any(|&it| ptr::eq(it, *function));
        let lines: usize = index.functions.iter().filter(is_reached).map(|it| it.lines).sum();
        println!("{title:width$}  {lines:5}  {theirs:5}  {name}");
        if let Some(limit) = limit.filter(|&limit| lines > limit) {
            failures.push(format!("{title} has {lines} lines; its limit is {limit}"));
        }
    }
    for original in &table.original {
        if !kernels().any(|kernel| original.describes(index, kernel)) {
            let file = original.file.display();
            failures.push(format!("{file} holds no counterpart of {}", original.name));
        }
    }
    if !failures.is_empty() {
        bail!(failures.join("\n"));
    }
    Ok(())
}

fn rust_files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let path = entry?.path();
        if path.is_dir() {
            files.extend(rust_files(&path)?);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

fn formatted(path: &Path) -> Result<String> {
    let output = Command::new("rustfmt")
        .args(["--edition=2024", "--config=max_width=100,use_small_heuristics=Max"])
        .stdin(fs::File::open(path)?)
        .stderr(Stdio::inherit())
        .output()
        .context("cannot run rustfmt; install it with `rustup component add rustfmt`")?;
    ensure!(output.status.success(), "rustfmt failed");
    Ok(String::from_utf8(output.stdout)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(original: &str) -> Result<()> {
        let mut index = Index::default();
        index.add(Path::new("a.rs"), "#[tlx::kernel]\nfn k() {\n    work();\n}").unwrap();
        let table = format!("sources = []\noriginal = [{{ name = 'o', lines = 9, {original} }}]");
        print(&toml::from_str(&table).unwrap(), &index, false)
    }

    #[test]
    fn a_limit_may_be_met_but_not_passed() {
        check("file = 'a.rs', limit = 3").unwrap();
        let error = check("file = 'a.rs', limit = 2").unwrap_err();
        assert_eq!(error.to_string(), "a.rs: k has 3 lines; its limit is 2");
    }

    #[test]
    fn kernels_together_count_a_common_function_once() {
        let mut index = Index::default();
        let kernel = |name| format!("#[tlx::kernel]\nfn {name}() {{\n    work();\n}}\n");
        index.add(Path::new("a.rs"), &(kernel("k") + &kernel("l") + "fn work() {}")).unwrap();
        let check = |limit: usize| {
            let row =
                format!("title = 't', files = ['a.rs'], name = 'o', lines = 9, limit = {limit}");
            let table = format!("sources = []\noriginal = []\ntogether = [{{ {row} }}]");
            print(&toml::from_str(&table).unwrap(), &index, false)
        };
        check(7).unwrap();
        assert_eq!(check(6).unwrap_err().to_string(), "t has 7 lines; its limit is 6");
    }

    #[test]
    fn a_row_without_its_kernel_fails() {
        let error = check("file = 'a.rs', function = 'gone'").unwrap_err();
        assert_eq!(error.to_string(), "a.rs holds no counterpart of o");
    }
}
