//! Random attention variants: arithmetic, masks, and learned tables with each kind of index.

mod model;
mod program;
mod variant;

use std::collections::HashMap;
use std::error::Error;
use std::fs;
use std::path::Path;

pub use program::Program;
use tlx_attention::Member;
use tlx_catalogue::KernelKey;
use tlx_catalogue::Role::{Backward, Finish, FinishSplit, Forward, Prepare};
use tlx_codegen::inspect::{self, Verdict};
use tlx_codegen::{Arch, Compiler, Report};
use tlx_kernels::Variant;

const NAME: &str = "random";

pub type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

/// Which of a variant's kernels are built.
#[derive(Clone, Copy)]
pub enum Scope {
    All,
    /// Only what training needs on Hopper and on Blackwell, which takes about half as long.
    Training,
}

impl Scope {
    fn has(self, (_, arch, kernel): &Member) -> bool {
        let key = kernel.as_ref().ok().and_then(|it| it.key.as_deref());
        let is_extra = key.is_some_and(|key| {
            let key: KernelKey = serde_json::from_str(key).expect("the library wrote it");
            !matches!(key.role, Forward | Backward | Prepare | Finish | FinishSplit)
        });
        matches!(self, Self::All) || !is_extra && *arch != Arch::Sm103a
    }
}

/// One seed's variant at one head dim, built.
pub struct Built {
    seed: u64,
    folder: tempfile::TempDir,
    pub reports: Vec<Report>,
}

impl Built {
    /// Its passes take the `configuration` of that name, or else the one that the build settles on.
    pub fn new(
        compiler: &Compiler,
        (seed, head_dim): (u64, usize),
        scope: Scope,
        configuration: Option<&str>,
    ) -> Result<Self> {
        variant::SEED.set(seed);
        let (mut kernels, folder) = (
            tlx_attention::kernels::<tlx::bf16, variant::Random>(NAME, head_dim),
            tempfile::tempdir()?,
        );
        kernels.retain(|it| scope.has(it));
        let reports = export(compiler, kernels, configuration, folder.path())?;
        Ok(Self { seed, folder, reports })
    }

    /// What `cargo tlx report --check` would complain of.
    pub fn faults(&self) -> Vec<String> {
        Vec::from_iter(self.reports.iter().flat_map(|report @ Report { name, arch, .. }| {
            let faults = Verdict::of(self.folder.path(), report).faults.into_iter();
            faults.map(move |fault| format!("{name} for {arch}: {fault}"))
        }))
    }

    /// Runs both passes on both simulated cards, and panics unless they match the plain evaluation.
    pub fn check(&self) -> Result<()> {
        // SAFETY: it reaches memory only through its tables.
        let variant = unsafe { Variant::load(self.folder.path(), NAME) }?;
        tlx_check::check(&variant, model::model(self.seed));
        Ok(())
    }
}

/// Builds `kernels` into `folder`, but for the passes that lack the `configuration`.
pub fn export(
    compiler: &Compiler,
    kernels: Vec<Member>,
    configuration: Option<&str>,
    folder: &Path,
) -> Result<Vec<Report>> {
    let (mut reports, mut companions) = (Vec::new(), HashMap::new());
    for (name, arch, kernel) in kernels {
        let kernel = companions.remove(&(name.clone(), arch)).unwrap_or(kernel)?;
        let is_chosen = |it: &tlx::Configuration| configuration.is_none_or(|name| it.name == name);
        if !kernel.configurations.is_empty() && !kernel.configurations.iter().any(is_chosen) {
            continue;
        }
        let settled = compiler.settle((&name, arch), &kernel, configuration)?;
        companions.extend(settled.companions.into_iter().map(|(name, it)| ((name, arch), it)));
        let Some(compiled) = settled.compiled else { continue };
        let path = |extension| inspect::path(folder, arch, &name, extension);
        fs::create_dir_all(folder.join(arch.name()))?;
        fs::write(path("tlx"), compiled.bundle.to_bytes())?;
        fs::write(path("cubin"), compiled.bundle.cubin.unwrap_or_default())?;
        reports.push(compiled.report);
    }
    Ok(reports)
}
