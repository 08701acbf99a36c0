//! The small kernels that go with a pass, if its variant needs them.

use std::cell::Cell;

use tlx::*;
use tlx_catalogue::{Companion, KernelKey};

use crate::audit::audit;
use crate::backward::{mend_deltas, sinks};
use crate::guard::tables;
use crate::rules::{Cut, Features, Rules};
use crate::sparse::survey::survey;
use crate::sparse::{BLOCK, Listed, list};
use crate::{Pass, Problem, Variant};

pub(super) type Companions = Vec<(Companion, Result<Kernel, Error>)>;

pub(super) fn companions<V: Variant>(key: &KernelKey, pass: &Kernel) -> Companions {
    let cut = cut(key, pass);
    let features = features::<V>(cut.pass);
    let mut all = of_arguments::<V>(key, pass);
    if features.masks || features.has_range {
        all.push((Companion::Audit, audit::<V>(&cut)));
    }
    if features.is_surveyed {
        all.push((Companion::Survey, survey::<V>(&cut)));
    }
    all
}

/// A sparse pass visits its lists whatever the variant states about blocks, so it has no audit.
pub(super) fn sparse_companions<V: Variant>(key: &KernelKey, pass: &Kernel) -> Companions {
    let mut all = of_arguments::<Listed<V, false>>(key, pass);
    all.push((Companion::List, list(&cut(key, pass))));
    all
}

/// The companions that check a variant's tables, or add to their gradients.
pub(super) fn of_arguments<V: Variant>(key: &KernelKey, pass: &Kernel) -> Companions {
    let (cut, mut all) = (cut(key, pass), Vec::new());
    match cut.pass {
        // One that exports nothing has found nothing to check.
        Pass::Forward => all.extend(
            Some(tables::<V>(&cut))
                .filter(|it| !it.as_ref().is_ok_and(|kernel| kernel.constants.is_empty()))
                .map(|kernel| (Companion::Tables, kernel)),
        ),
        Pass::Backward if features::<V>(cut.pass).has_sink => {
            all.push((Companion::Sinks, sinks::<V>(&cut)))
        }
        Pass::Backward => {}
    }
    all
}

/// That of a 16-bit backward pass, if the output is too coarse for some of its rows.
pub(super) fn delta<T: Half, V: Variant>(key: &KernelKey) -> Companions {
    let features = features::<V>(Pass::Backward);
    let is_needed = features.normalises || features.drops && !features.is_pointwise;
    let trace = || (Companion::Delta, mend_deltas::<T, V>(&key.is_sparse));
    Vec::from_iter((key.role.is_backward() && is_needed).then(trace))
}

fn cut(key: &KernelKey, pass: &Kernel) -> Cut {
    let [rows, block] = ["tile_rows", "block_rows"].map(|name| pass.constants[name] as usize);
    let pass = if key.role.is_backward() { Pass::Backward } else { Pass::Forward };
    Cut { pass, rows, block, passes: 1 }
}

/// The features of `V` in a `pass`. One that is refused has none; tracing that pass gives the reason.
pub(super) fn features<V: Variant>(pass: Pass) -> Features {
    let found = Cell::default();
    let _ = probe::<V>(&Cut { pass, rows: BLOCK, block: BLOCK, passes: 1 }, &found);
    found.get()
}

#[tlx::kernel]
fn probe<V: Variant>(cut: &Cut, found: &Cell<Features>, problem: Problem, variant: V) {
    found.set(Rules::new(problem, variant, *cut).features);
}
