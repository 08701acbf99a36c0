//! No ptxas gets the chance to lose a negation, as none can fuse two signed minima or maxima.

use std::fs;

use tlx::*;
use tlx_codegen::{Arch, Compiler, inspect};

type Formula<T> = fn([Tile<T>; 3]) -> Tile<T>;

#[tlx::kernel]
fn apply<T: Element>(formula: &Formula<T>, x: Ptr<T>) {
    let at = x + arange(128);
    at.store(formula([0, 128, 256].map(|offset| (at + offset).load())));
}

/// Whether ptxas makes a minimum or maximum of three operands, for each generation.
fn fuses<T: Element>(formula: Formula<T>) -> Vec<bool> {
    let (compiler, cubin) = (Compiler::new().unwrap(), tempfile::NamedTempFile::new().unwrap());
    Vec::from_iter(Arch::GENERATIONS.iter().map(|&arch| {
        let compiled = compiler.compile("apply", arch, &apply(&formula).unwrap()).unwrap();
        fs::write(&cubin, compiled.bundle.cubin.expect("run `make tools`")).unwrap();
        inspect::disassemble(cubin.path(), &[]).unwrap().contains("VIMNMX3")
    }))
}

#[test]
fn signed_chains_stay_apart() {
    let formulas: [Formula<i32>; 5] = [
        |[a, b, c]| a.max(-b).max(c),
        |[a, b, c]| c.min((b * -1).min(a)),
        |[a, _, c]| a.abs().max(c),
        |[a, b, c]| a.max(-b.abs()).max(c).max(0),
        |[a, b, c]| {
            let inner = select(a.gt(-b), a, -b);
            select(inner.gt(c), inner, c)
        },
    ];
    for (index, formula) in formulas.into_iter().enumerate() {
        assert_eq!(fuses(formula), [false; 2], "formula {index}");
    }
    assert_eq!(fuses::<i16>(|[a, b, c]| a.max(-b).max(c)), [false; 2]);
    assert_eq!(fuses::<i8>(|[a, b, c]| a.min(-b).min(c)), [false; 2]);
}

#[test]
fn unsigned_chains_are_still_fused() {
    assert_eq!(fuses::<u32>(|[a, b, c]| a.max(b).max(c)), [true; 2]);
}
