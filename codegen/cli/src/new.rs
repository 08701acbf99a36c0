//! `cargo tlx new`: a crate with an attention variant, its build script and its test.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

const MANIFEST: &str = include_str!("../template/Cargo.toml.in");
const FILES: [(&str, &str); 4] = [
    (".gitignore", "/.tools\n/kernels\n/target\n"),
    ("build.rs", include_str!("../template/build.rs")),
    ("src/lib.rs", include_str!("../template/src/lib.rs")),
    ("variant.rs", include_str!("../template/variant.rs")),
];

#[derive(Args)]
pub struct New {
    /// The folder to make, whose name the package takes
    folder: PathBuf,
    /// Depend on tlx-rs at this git URL
    #[arg(long, value_name = "URL")]
    git: Option<String>,
    /// Depend on this checkout of tlx-rs [default: the one that this program was built from, or
    /// else the released crates]
    #[arg(long, value_name = "DIR", conflicts_with = "git")]
    path: Option<PathBuf>,
}

impl New {
    /// Writes the crate, and says what to do next.
    pub fn write(&self) -> Result<String> {
        let folder = self.folder.display();
        let name = self.folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        ensure!(
            name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(is_allowed),
            "`{name}` cannot name a package; use a letter, and then letters, digits, `-` and `_`"
        );
        ensure!(!self.folder.exists(), "{folder} exists already");
        let manifest = self.manifest(name)?;
        let context = || format!("cannot write to {folder}");
        fs::create_dir_all(self.folder.join("src")).with_context(context)?;
        for (file, text) in FILES.into_iter().chain([("Cargo.toml", &*manifest)]) {
            fs::write(self.folder.join(file), text).with_context(context)?;
        }
        Ok(format!("made {folder}; edit its variant.rs, and run `cargo test` there\n"))
    }

    /// The template has `SOURCE(folder)` where a dependency's source goes.
    fn manifest(&self, name: &str) -> Result<String> {
        let template = MANIFEST.replace("NAME", name);
        let mut parts = template.split("SOURCE(");
        let start = parts.next().unwrap_or_default().to_owned();
        parts.try_fold(start, |text, part| {
            let (folder, rest) = part.split_once(')').expect("the template closes each bracket");
            Ok(text + &self.source(folder)? + rest)
        })
    }

    /// A string of JSON is one of TOML too.
    fn source(&self, folder: &str) -> Result<String> {
        if let Some(url) = &self.git {
            return Ok(format!("git = {}", serde_json::to_string(url)?));
        }
        let own = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        if self.path.is_none() && !own.join("kernels/device").is_dir() {
            return Ok(concat!("version = \"", env!("CARGO_PKG_VERSION"), "\"").to_owned());
        }
        let checkout = self.path.clone().unwrap_or(own);
        let path = checkout.join(folder).canonicalize().with_context(|| {
            format!("{} is no checkout of tlx-rs; give --git or --path", checkout.display())
        })?;
        Ok(format!("path = {}", serde_json::to_string(&path)?))
    }
}
