//! What `cargo tlx report --check` demands, of the kernels that this workspace has built anyway.

use std::path::Path;

use tlx_codegen::inspect::{self, Verdict};

#[test]
fn no_kernel_spills_in_a_loop_and_ptxas_makes_no_remark() {
    for root in [tlx_kernels::ARTIFACTS, tlx_examples::kernels::ARTIFACTS].map(Path::new) {
        let reports = inspect::reports(root).unwrap();
        assert!(!reports.is_empty());
        let faults = Vec::from_iter(reports.iter().filter(|it| !it.debug).flat_map(|it| {
            let faults = Verdict::of(root, it).faults.into_iter();
            faults.map(|fault| format!("{} for {}: {fault}", it.name, it.arch))
        }));
        assert!(faults.is_empty(), "{}", faults.join("\n"));
    }
}

#[test]
fn ptxas_makes_no_remark_on_the_switches() {
    tlx_build_harness::assert_no_remarks(tlx_tests::kernels::ARTIFACTS);
}
