//! A few dozen random programs. `make random` runs any number.

use tlx_random::{Checker, check_bundle, seeds_for};
use tlx_runtime::{Arch, Device, Rule, SimulatorOptions};

#[test]
fn the_first_programs_agree_with_their_evaluation() {
    let checker = Checker::new().unwrap();
    let faults = Vec::from_iter((0..96).filter_map(|seed| checker.check(seed).err()));
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_packed_program_is_checked_by_its_bundle_alone() {
    // A gather's indices are random, and may lie outside its view.
    let options = SimulatorOptions::default().allow(Rule::Bounds);
    let (checker, device) = (Checker::new().unwrap(), Device::simulator_with(Arch::Sm90a, options));
    for seed in seeds_for(Arch::Sm90a).take(3) {
        check_bundle(&checker.bundle(seed).unwrap(), &device).unwrap();
    }
    // What a faulty ptxas makes of the first program.
    let mut bundle = checker.bundle(0).unwrap();
    bundle.ptx = bundle.ptx.replace("neg.s32", "mov.b32");
    let fault = check_bundle(&bundle, &device).unwrap_err();
    assert!(fault.contains("element 0 is Int(2), not Int(50)"), "{fault}");
}
