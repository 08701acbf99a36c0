//! Finds NVIDIA's command-line tools.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

/// One of NVIDIA's programs.
#[derive(Clone, Copy, Debug)]
pub struct Tool {
    name: &'static str,
    variable: &'static str,
}

/// They share a folder, which `pip install --upgrade` replaces, so one command must bring both.
const WHEELS: &str = "nvidia-cuda-nvcc==13.5.37 nvidia-cuda-nvdisasm==13.5.76";

/// Where `pip install` puts the programs, below its target folder.
const WHEEL_FOLDER: &str = "nvidia/cu13/bin";

impl Tool {
    /// The assembler.
    pub const PTXAS: Self = Self { name: "ptxas", variable: "TLX_PTXAS" };
    /// The disassembler.
    pub const NVDISASM: Self = Self { name: "nvdisasm", variable: "TLX_NVDISASM" };

    /// The environment variable that names the one copy to use.
    pub fn variable(self) -> &'static str {
        self.variable
    }

    /// The copies to try, best first.
    pub fn candidates(self) -> Vec<PathBuf> {
        // The second is for crates that depend on a checkout of tlx by path.
        let projects = [env::current_dir().unwrap_or_default(), env!("CARGO_MANIFEST_DIR").into()];
        self.candidates_in(&projects, |name| env::var_os(name).filter(|value| !value.is_empty()))
    }

    /// What to do when there is no usable copy.
    pub fn advice(self) -> String {
        let Self { name, variable } = self;
        format!(
            "run `python3 -m pip install --no-deps --upgrade --target .tools {WHEELS}` in your \
             project, or set {variable} to the path of {name}"
        )
    }

    fn candidates_in(
        self,
        projects: &[PathBuf],
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Vec<PathBuf> {
        if let Some(chosen) = variable(self.variable) {
            return vec![chosen.into()];
        }
        let local = (projects.iter().flat_map(|project| project.ancestors()))
            .flat_map(|folder| ["bin", WHEEL_FOLDER].map(|bin| folder.join(".tools").join(bin)));
        let path = variable("PATH").unwrap_or_default();
        let toolkits = variable("CUDA_HOME").into_iter().chain(["/usr/local/cuda".into()]);
        (local.chain(env::split_paths(&path)))
            .chain(toolkits.map(|toolkit| Path::new(&toolkit).join("bin")))
            .map(|folder| folder.join(self.name))
            .filter(|path| path.is_file())
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_project_comes_before_the_path_and_the_toolkit_and_the_variable_before_all() {
        let root = tempfile::tempdir().unwrap();
        let folders = ["work/crate/.tools/nvidia/cu13/bin", "work/.tools/bin", "path", "cuda/bin"];
        let copies = folders.map(|folder| root.path().join(folder).join("ptxas"));
        for copy in &copies {
            fs::create_dir_all(copy.parent().unwrap()).unwrap();
            fs::write(copy, "").unwrap();
        }
        let projects = [root.path().join("work/crate")];
        let mut found = Tool::PTXAS.candidates_in(&projects, |name| match name {
            "PATH" => Some(root.path().join("path").into()),
            "CUDA_HOME" => Some(root.path().join("cuda").into()),
            _ => None,
        });
        found.retain(|path| path.starts_with(&root));
        assert_eq!(found, copies);
        let chosen = Tool::PTXAS.candidates_in(&projects, |_| Some("mine".into()));
        assert_eq!(chosen, [Path::new("mine")]);
    }
}
