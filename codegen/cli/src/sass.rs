//! Disassembles cubins.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tlx_codegen::inspect::Tool;

use crate::kernels::Built;

/// The options that have nvdisasm say where each instruction came from.
pub const RUST_LINES: &str = "--print-line-info";
pub const PTX_LINES: &str = "--print-line-info-ptx";

pub fn nvdisasm() -> Result<PathBuf> {
    let found = Tool::NVDISASM.candidates().into_iter().next();
    found.with_context(|| format!("nvdisasm was not found; {}", Tool::NVDISASM.advice()))
}

pub fn is_at_hand(kernel: &Built) -> bool {
    kernel.cubin().is_some() && nvdisasm().is_ok()
}

pub fn is_instruction(line: &str) -> bool {
    line.trim_start().starts_with("/*")
}

pub fn disassemble(kernel: &Built, lines: &str) -> Result<String> {
    let advice = Tool::PTXAS.advice();
    let cubin = kernel.cubin().with_context(|| format!("{kernel} has no cubin; {advice}"))?;
    disassemble_file(&cubin, lines)
}

fn disassemble_file(cubin: &Path, lines: &str) -> Result<String> {
    let program = nvdisasm()?;
    let output = Command::new(&program).args(["--print-code", lines]).arg(cubin).output();
    let output = output.with_context(|| format!("cannot run {}", program.display()))?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "nvdisasm failed on {}: {complaint}", cubin.display());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tlx_codegen::inspect::MachineCode;

    use super::*;

    #[test]
    fn real_machine_code_is_understood() {
        let folder = tempfile::tempdir().unwrap();
        let [source, cubin] = ["k.ptx", "k.cubin"].map(|name| folder.path().join(name));
        let ptxas = Tool::PTXAS.candidates().into_iter().next().expect("run `make tools`");
        for arch in tlx_codegen::Arch::ALL {
            let ptx = format!(
                ".version 8.8\n.target {arch}\n.address_size 64
                .visible .entry k(.param .u64 p) {{
                    .local .align 4 .b8 table[256];
                    .reg .b64 %p, %at; .reg .b32 %v; .reg .pred %more;
                    ld.param.u64 %p, [p];
                again: .pragma \"nounroll\";
                    ld.volatile.global.u64 %at, [%p]; st.local.u32 [%at], 1;
                    setp.ne.u64 %more, %at, 0; @%more bra again;
                    ld.local.u32 %v, [table]; st.global.u32 [%p], %v; ret;
                }}"
            );
            fs::write(&source, ptx).unwrap();
            let mut assemble = Command::new(&ptxas);
            assemble.args(["-arch", arch.name(), "-o"]).args([&cubin, &source]);
            assert!(assemble.status().unwrap().success());
            let sass = disassemble_file(&cubin, RUST_LINES).unwrap();
            assert!(
                sass.contains("LDL") && MachineCode::parse(&sass).spills_in_loops() == 1,
                "{sass}"
            );
        }
    }
}
