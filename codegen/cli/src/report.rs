//! `cargo tlx report`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use serde::Serialize;
use tlx_codegen::inspect::MachineCode;
use tlx_codegen::{Report, inspect};

use crate::details::Details;
use crate::kernels::Built;
use crate::sass;

/// What the build reported of one kernel, and what its machine code shows.
#[derive(Serialize)]
pub struct Row<'a> {
    #[serde(flatten)]
    report: &'a Report,
    /// Loads and stores of local memory inside loops; unknown without a cubin or nvdisasm.
    spills_in_loops: Option<usize>,
    ptx: PathBuf,
    cubin: Option<PathBuf>,
    #[serde(flatten)]
    details: Option<Details>,
}

impl<'a> Row<'a> {
    pub fn new(kernel: &'a Built, is_full: bool) -> Result<Self> {
        let spills_in_loops = match kernel.report.stack_bytes {
            Some(0) => Some(0),
            Some(_) if sass::nvdisasm().is_ok() => Some(
                MachineCode::parse(&sass::disassemble(kernel, sass::RUST_LINES)?).spills_in_loops(),
            ),
            _ => None,
        };
        let (ptx, cubin) = (kernel.path("ptx"), kernel.cubin());
        let details = is_full.then(|| Details::of(kernel)).transpose()?;
        Ok(Self { report: &kernel.report, spills_in_loops, ptx, cubin, details })
    }

    /// What may slow the kernel, or keeps us from knowing.
    fn faults(&self) -> Vec<String> {
        let spills = match self.spills_in_loops {
            Some(0) => None,
            Some(count) => Some(format!("spills in loops: {count} LDL and STL instructions")),
            None if self.cubin.is_none() => Some("not assembled: the build had no ptxas".into()),
            None => sass::nvdisasm().err().map(|why| format!("spills in loops are unknown: {why}")),
        };
        let remarks = self.report.remarks.iter().map(|remark| format!("ptxas: {remark}"));
        spills.into_iter().chain(remarks).collect()
    }
}

pub fn json(rows: &[Row]) -> Result<String> {
    Ok(serde_json::to_string_pretty(rows)? + "\n")
}

pub fn text(rows: &[Row]) -> String {
    let mut text = inspect::table(rows.iter().map(|row| row.report));
    for row in rows {
        let lines = [row.faults(), row.report.notes.clone()].concat();
        if !lines.is_empty() || row.details.is_some() {
            text += &format!("\n{} for {}\n", row.report.name, row.report.arch);
            text.extend(lines.iter().map(|line| format!("  {line}\n")));
            text.extend(row.details.iter().map(Details::to_string));
        }
    }
    if rows.iter().all(|row| row.faults().is_empty()) {
        text += "\nNo kernel spills in a loop, and ptxas made no remarks.\n";
    }
    if rows.iter().all(|row| row.details.is_none()) {
        text += "For tasks, memory maps, bank conflicts and main loops, name a kernel or pass --full.\n";
    }
    text
}

pub fn check(rows: &[Row]) -> Result<()> {
    let describe = |row: &Row| {
        let Report { name, arch, debug, .. } = row.report;
        let faults = if *debug { Vec::new() } else { row.faults() };
        faults.iter().map(|fault| format!("\n  {name} for {arch}: {fault}")).collect::<String>()
    };
    let faults: String = rows.iter().map(describe).collect();
    ensure!(faults.is_empty(), "some kernels fail the check:{faults}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The text and the verdict for one kernel.
    fn judge(debug: bool, remarks: &[&str], spills_in_loops: Option<usize>) -> (String, bool) {
        let report = serde_json::json!({
            "name": "k", "arch": "sm_90a", "debug": debug, "threads": 128, "registers": 168,
            "shared_bytes": 1024, "tensor_memory_columns": 0, "remarks": remarks,
            "notes": ["a hidden barrier"],
        });
        let report = &serde_json::from_value(report).unwrap();
        let rows =
            [Row { report, spills_in_loops, ptx: PathBuf::new(), cubin: None, details: None }];
        (text(&rows), check(&rows).is_ok())
    }

    #[test]
    fn a_clean_kernel_passes_with_its_notes() {
        let expected = "\
kernel  arch    threads  registers  spill bytes  shared bytes  tmem columns
k       sm_90a      128        168            -          1024             0

k for sm_90a
  a hidden barrier

No kernel spills in a loop, and ptxas made no remarks.
For tasks, memory maps, bank conflicts and main loops, name a kernel or pass --full.
";
        assert_eq!(judge(false, &[], Some(0)), (expected.to_owned(), true));
    }

    #[test]
    fn faults_and_doubts_fail_all_but_debug_builds() {
        for (remarks, spills, says) in [
            (&["(C7514) serialized"][..], Some(0), "ptxas: (C7514) serialized"),
            (&[], Some(3), "spills in loops: 3"),
            (&[], None, "the build had no ptxas"),
        ] {
            let (text, passes) = judge(false, remarks, spills);
            assert!(text.contains(says) && !text.contains("No kernel") && !passes, "{text}");
            assert!(judge(true, remarks, spills).1);
        }
    }
}
