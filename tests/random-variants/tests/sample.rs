//! A few of the variants of `make random-variants`.

use tlx_codegen::Compiler;
use tlx_random_variants::{Built, Result, Scope};

#[test]
fn one_builds_without_spills_and_matches_its_model() -> Result<()> {
    let built = Built::new(&Compiler::new()?, (4, 64), Scope::All, None)?;
    assert_eq!(built.faults(), [""; 0]);
    built.check()
}

#[test]
fn the_leanest_configuration_is_right_too() -> Result<()> {
    Built::new(&Compiler::new()?.ptx_only(), (6, 64), Scope::All, Some("leanest"))?.check()
}
