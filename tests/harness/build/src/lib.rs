//! Makes and checks what the tests' build scripts compile.

use std::path::Path;
use std::{env, fs};

use tlx_codegen::{Arch, Compiler, Error, Kernel, inspect};

/// Writes a bundle for `debug_kernel!`, which is a debug build whatever the others are.
pub fn debug_build(
    compiler: Compiler,
    name: &str,
    arch: Arch,
    kernel: &Kernel,
) -> Result<(), Error> {
    let bundle = compiler.debug(true).compile(name, arch, kernel)?.bundle;
    let folder = env::var_os("OUT_DIR").expect("cargo sets it");
    let path = Path::new(&folder).join(format!("{name}.{arch}.tlx"));
    fs::write(path, bundle.to_bytes()).map_err(|error| Error::new(error.to_string()))
}

/// Asserts that ptxas made no remark on any kernel in a build's `ARTIFACTS`.
pub fn assert_no_remarks(artifacts: &str) {
    let reports = inspect::reports(Path::new(artifacts)).unwrap();
    assert!(
        reports.iter().any(|it| it.registers.is_some()),
        "there was no ptxas; run `make tools`"
    );
    // A debug build's waits are loops with exits, which ptxas may remark on.
    let remarks = Vec::from_iter(reports.iter().filter(|it| !it.debug).flat_map(|it| {
        it.remarks.iter().map(|remark| format!("{} for {}: {remark}", it.name, it.arch))
    }));
    assert!(remarks.is_empty(), "{}", remarks.join("\n"));
}
