//! All the kernels of a variant, for a build script.

use std::cell::Cell;

use tlx::*;
use tlx_abi::Arch;

use crate::audit::audit;
use crate::backward::{self, RowsConfig};
use crate::guard::tables;
use crate::rules::{Cut, Features, Rules};
use crate::{Pass, Problem, Variant, forward};

/// A kernel, with the name and the architecture to build it under.
pub type Member = (String, Arch, Result<Kernel, Error>);

/// Both passes of the variant `V` for Hopper and Blackwell, on elements of `T` and heads of up to
/// `head_dim`, which is 64, 128 or 256. Each name starts with `name`, by which the host finds them.
///
/// ```
/// use tlx_attention::{kernels, variants::SoftCap};
///
/// // In a build script: Build::new().kernels(..).compile()
/// let all = kernels::<tlx::bf16, SoftCap>("capped", 64);
/// assert_eq!(all[0].0, "capped_forward_bf16_d64");
/// ```
pub fn kernels<T: Half, V: Variant>(name: &str, head_dim: usize) -> Vec<Member> {
    let name = |kind: &str| format!("{name}_{kind}_{}_d{head_dim}", T::DTYPE);
    let (hopper, blackwell) = (Arch::Sm90a, Arch::Sm100f);
    let mut passes = vec![
        (name("forward"), hopper, forward::hopper::<T, V>(&forward::HopperConfig::new(head_dim))),
        (
            name("backward"),
            hopper,
            backward::hopper::<T, V>(&backward::HopperConfig::new(head_dim)),
        ),
        (
            name("forward"),
            blackwell,
            forward::blackwell::<T, V>(&forward::BlackwellConfig::new(head_dim)),
        ),
        (
            name("backward"),
            blackwell,
            backward::blackwell::<T, V>(&backward::BlackwellConfig::new(head_dim)),
        ),
    ];
    if head_dim == 128 {
        let pair = backward::blackwell_pair::<T, V>(&backward::BlackwellConfig::pair());
        passes.push((name("backward_pair"), blackwell, pair));
    }
    let companions = Vec::from_iter(passes.iter().flat_map(companions::<V>));
    let rows =
        [(hopper, RowsConfig::hopper(head_dim)), (blackwell, RowsConfig::blackwell(head_dim))];
    let rows = rows.into_iter().flat_map(|(arch, config)| {
        let prepare = (name("prepare"), arch, backward::prepare::<T>(&config));
        [prepare, (name("finish"), arch, backward::finish::<T>(&config))]
    });
    passes.into_iter().chain(companions).chain(rows).collect()
}

/// The small kernels that go with a pass, if the variant needs them.
fn companions<V: Variant>((name, arch, pass): &Member) -> Vec<Member> {
    let Ok(Kernel { constants, params, .. }) = pass else { return Vec::new() };
    let [rows, block] = ["tile_rows", "block_rows"].map(|name| constants[name] as usize);
    let is_backward = params.iter().any(|param| param.name == "dout");
    let pass = if is_backward { Pass::Backward } else { Pass::Forward };
    let (cut, found) = (Cut { pass, rows, block, passes: 1 }, Cell::default());
    probe::<V>(&cut, &found).expect("the pass has traced the same");
    let (features, mut all) = (found.get(), Vec::new());
    if features.masks || features.narrows {
        all.push((format!("{name}_audit"), *arch, audit::<V>(&cut)));
    }
    let has_axes = params.iter().any(|param| param.name.ends_with("_shape0"));
    if has_axes && !is_backward {
        all.push((format!("{name}_tables"), *arch, tables::<V>(&cut)));
    }
    if features.has_sink && is_backward {
        all.push((format!("{name}_sinks"), *arch, backward::sinks::<V>(&cut)));
    }
    all
}

#[tlx::kernel]
fn probe<V: Variant>(cut: &Cut, found: &Cell<Features>, problem: Problem, variant: V) {
    found.set(Rules::new(problem, variant, *cut).features);
}
