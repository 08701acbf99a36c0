//! A few of the variants of `make random-variants`.

use tlx_codegen::Compiler;
use tlx_random_variants::{Built, Result, Scope};

#[test]
fn one_builds_without_spills_and_matches_its_model() -> Result<()> {
    let built = Built::new(&Compiler::new()?, (4, 64), Scope::All, None)?;
    assert_eq!(built.faults(), [""; 0]);
    built.check()
}

/// These are among the heaviest. Each head dim takes another way through Hopper's backward pipelines.
#[test]
fn the_leanest_configuration_is_right_and_does_not_spill() -> Result<()> {
    for case in [(23, 64), (38, 128), (41, 256)] {
        let built = Built::new(&Compiler::new()?, case, Scope::Training, Some("leanest"))?;
        assert_eq!(built.faults(), [""; 0]);
        built.check()?;
    }
    Ok(())
}
