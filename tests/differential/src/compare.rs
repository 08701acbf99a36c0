//! Running cases on both sides, and reporting every form on which they differ.

use std::env;
use std::path::Path;

use tlx_runtime::{Arch, Device, Rule, SimulatorOptions};

use crate::case::{Bound, Case, Section};
use crate::record::{self, Outputs};
use crate::values::Type;

/// How many differing values are shown for one form.
const EXAMPLES: usize = 3;

/// The simulated card. Cases store past a tensor's last column on purpose, to see what is written.
pub fn simulator() -> Device {
    Device::simulator_with(Arch::Sm90a, SimulatorOptions::default().allow(Rule::Bounds))
}

/// Prints each form whose results on the simulator are not the card's, then panics if there was one.
pub fn compare_with_card(cases: &[Case]) {
    let card = match env::var_os("TLX_DIFFERENTIAL_REPLAY") {
        Some(folder) => record::read(Path::new(&folder)),
        None => run_on_card(cases),
    };
    let simulator = simulator();
    let (mut forms, mut differing) = (0, 0);
    for case in cases {
        let simulated = case.run(&simulator).expect("the simulator takes the launch");
        for section in &case.sections {
            let difference = match (card.get(&section.label).map(Vec::as_slice), &simulated) {
                (None, _) => Some("no result from the card".into()),
                (Some([]), Err(_)) => None,
                (Some([]), Ok(_)) => Some("only the card faults".into()),
                (Some(_), Err(fault)) => Some(format!("only the simulator faults: {fault}")),
                (Some(card), Ok(output)) => section.differences(&case.input, card, output),
            };
            forms += 1;
            if let Some(difference) = difference {
                differing += 1;
                println!("{}: {difference}", section.label);
            }
        }
    }
    println!("{} of {forms} results agree", forms - differing);
    assert_eq!(differing, 0, "the simulator and the card differ");
}

fn run_on_card(cases: &[Case]) -> Outputs {
    let device = Device::cuda(0).expect("there is a GPU");
    assert_eq!(device.arch(), Arch::Sm90a, "these tests need a Hopper card");
    let mut outputs = Outputs::new();
    for case in cases {
        let output = match case.run(&device) {
            Ok(Ok(output)) => Some(output),
            Ok(Err(fault)) if case.faults => {
                println!("{} faults on the card: {fault}", case.name);
                None
            }
            Ok(Err(error)) | Err(error) => {
                println!("{} failed on the card: {error}", case.name);
                continue;
            }
        };
        for Section { label, range, .. } in &case.sections {
            let bytes = output.as_ref().map(|output| output[range.clone()].to_vec());
            outputs.insert(label.clone(), bytes.unwrap_or_default());
        }
    }
    if let Some(folder) = env::var_os("TLX_DIFFERENTIAL_SAVE") {
        record::append(Path::new(&folder), &outputs);
    }
    outputs
}

fn value_at(bytes: &[u8], ty: &Type, index: usize) -> u64 {
    let value = &bytes[index * ty.bytes()..][..ty.bytes()];
    value.iter().rev().fold(0, |high, &byte| high << 8 | u64::from(byte))
}

impl Section {
    fn differences(&self, input: &[u8], card: &[u8], output: &[u8]) -> Option<String> {
        let (simulated, ty) = (&output[self.range.clone()], &self.ty);
        if card.len() != simulated.len() {
            return Some("the recording is of another version of this test".into());
        } else if card == simulated {
            return None;
        }
        let count = card.len() / ty.bytes();
        let results = |index| [card, simulated].map(|bytes| value_at(bytes, ty, index));
        let wrong: Vec<_> = (0..count).filter(|&at| !self.bound.admits(ty, results(at))).collect();
        let example = |&index: &usize| {
            let operand = |(ty, start): &(Type, usize)| {
                format!(" {:x}", value_at(&input[*start..], ty, index))
            };
            let operands: String = self.operands.iter().map(operand).collect();
            let [card, simulated] = results(index);
            format!("; [{index}]{operands} -> card {card:x}, simulator {simulated:x}")
        };
        let spread = wrong.iter().step_by(wrong.len().div_ceil(EXAMPLES).max(1));
        let examples: String = spread.map(example).collect();
        (!wrong.is_empty()).then(|| format!("{} of {count} differ{examples}", wrong.len()))
    }
}

impl Bound {
    fn admits(self, ty: &Type, results: [u64; 2]) -> bool {
        (0..ty.elements).all(|element| {
            let [a, b] =
                results.map(|bits| bits >> (element * ty.bits) << (64 - ty.bits) >> (64 - ty.bits));
            let Some(float) = ty.float.filter(|_| a != b) else { return a == b };
            let ((a, ulp_a), (b, ulp_b)) = (float.value_and_ulp(a), float.value_and_ulp(b));
            match self {
                Bound::SameBits => false,
                Bound::Within { ulps, absolute } if a.is_finite() && b.is_finite() => {
                    (a - b).abs() <= absolute.max(ulps * ulp_a.max(ulp_b))
                }
                _ => a.is_nan() && b.is_nan(),
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bounds_admit_what_they_say_and_no_more() {
        let (pair, two_ulps) = (Type::named("f16x2"), Bound::Within { ulps: 2.0, absolute: 0.0 });
        assert!(two_ulps.admits(&pair, [0x3c00_3c00, 0x3c02_3c01]));
        assert!(!two_ulps.admits(&pair, [0x3c00_3c00, 0x3c03_3c00]));
        assert!(!two_ulps.admits(&pair, [0x7c00, 0x7bff]));
        assert!(Bound::AnyNan.admits(&pair, [0x7fff, 0xfe00]));
        assert!(!Bound::AnyNan.admits(&pair, [0, 0x8000]));
        assert!(!Bound::SameBits.admits(&pair, [0x7fff, 0xfe00]));
    }
}
