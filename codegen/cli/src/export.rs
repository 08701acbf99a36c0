//! `cargo tlx build --out`: a folder of kernels for hosts that do not build with cargo.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tlx_codegen::{Bundle, Report, inspect};

use crate::kernels::Built;

const VERSION: u32 = 1;
const MANIFEST: &str = "manifest.json";

#[derive(Serialize, Deserialize)]
struct Manifest<Kernels> {
    version: u32,
    kernels: Kernels,
}

#[derive(Serialize, Deserialize)]
struct Entry {
    /// The bundle's header, so that a host needs to read only this and the cubin.
    #[serde(flatten, with = "tlx_abi::Header")]
    header: Bundle,
    report: Report,
    /// Paths from the manifest's folder.
    bundle: PathBuf,
    ptx: PathBuf,
    cubin: Option<PathBuf>,
}

pub fn write(kernels: &[Built], folder: &Path) -> Result<()> {
    let is_same =
        |pair: &&[Built]| (&pair[0].report.name, pair[0].report.arch) == pair[1].identity();
    if let Some(pair) = kernels.windows(2).find(is_same) {
        bail!("two packages build {}; choose one with -p", pair[0]);
    }
    let context = || format!("--out: cannot write to {}", folder.display());
    let entries = kernels.iter().map(|kernel| copy(kernel, folder)).collect::<Result<Vec<_>>>();
    let manifest = Manifest { version: VERSION, kernels: entries.with_context(context)? };
    fs::write(folder.join(MANIFEST), serde_json::to_string_pretty(&manifest)? + "\n")
        .with_context(context)
}

fn copy(kernel: &Built, folder: &Path) -> Result<Entry> {
    let (name, arch) = kernel.identity();
    let relative = |extension| inspect::path(Path::new(""), arch, name, extension);
    let header = checked_bundle(kernel)?;
    fs::create_dir_all(folder.join(arch.name()))?;
    for extension in ["tlx", "ptx", "cubin", "ir", "ll"] {
        let (from, to) = (kernel.path(extension), folder.join(relative(extension)));
        if from.is_file() {
            // Not `fs::copy`, which would empty the file if the folder is the build's own.
            fs::write(to, fs::read(from)?)?;
        } else if to.is_file() {
            fs::remove_file(to)?;
        }
    }
    Ok(Entry {
        header,
        report: kernel.report.clone(),
        bundle: relative("tlx"),
        ptx: relative("ptx"),
        cubin: kernel.cubin().map(|_| relative("cubin")),
    })
}

/// The bundle of `kernel`, whose checksum also vouches for the cubin beside it.
fn checked_bundle(kernel: &Built) -> Result<Bundle> {
    let path = kernel.path("tlx");
    let read = || anyhow::Ok(Bundle::from_bytes(&fs::read(&path)?)?);
    let bundle = read().with_context(|| format!("cannot read {}", path.display()))?;
    let path = kernel.path("cubin");
    ensure!(
        !path.exists() || Some(fs::read(&path)?) == bundle.cubin,
        "{} is damaged, as it differs from its bundle; build it again",
        path.display()
    );
    Ok(bundle)
}

pub fn read(folder: &Path) -> Result<Vec<Built>> {
    let path = folder.join(MANIFEST);
    let text = fs::read(&path).with_context(|| {
        format!("cannot read {}; make it with `cargo tlx build --out`", path.display())
    })?;
    let damaged = || format!("{} is damaged", path.display());
    let Manifest::<serde_json::Value> { version, kernels } =
        serde_json::from_slice(&text).with_context(damaged)?;
    ensure!(
        version == VERSION,
        "{} has version {version}, but this release reads {VERSION}; upgrade cargo-tlx",
        path.display()
    );
    let entries = Vec::<Entry>::deserialize(kernels).with_context(damaged)?;
    let built = |Entry { report, .. }| {
        let kernel = Built::new(report, folder, Path::new(""));
        checked_bundle(&kernel).map(|_| kernel)
    };
    entries.into_iter().map(built).collect()
}
