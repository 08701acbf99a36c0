//! From the keys of the catalogue to traced kernels, for a build script.

mod cache;
mod companions;
mod fallbacks;
mod fp8;
mod hooks;
mod shipped;
mod teams;

use tlx::*;
use tlx_abi::{Arch, Dtype};
use tlx_catalogue::{self as catalogue, Entry, KernelKey, Role};

pub use fp8::{Fp8Format, fp8_kernels, sparse_fp8_kernels};
pub use shipped::shipped;
pub use teams::short_kernels;

use self::companions::{companions, delta, features, sparse_companions};
use self::fallbacks::{with_fallbacks_of_its_size, with_own_fallbacks};
use self::hooks::{flag_hooks, hooks};
use crate::backward::{self, RowsConfig};
use crate::registers::Thrift;
use crate::sparse::{Listed, Surveyed};
use crate::{Pass, Variant, forward};

/// A kernel, with the name and the architecture to build it under.
pub type Member = (String, Arch, Result<Kernel, Error>);

/// Both passes of the variant `V` for Hopper and Blackwell, on elements of `T` and heads of up to
/// `head_dim`, which is at most 512. The host finds them by `name`.
///
/// ```
/// use tlx_attention::{kernels, variants::SoftCap};
///
/// // In a build script: Build::new().kernels(..).compile()
/// let all = kernels::<tlx::bf16, SoftCap>("capped", 64);
/// assert_eq!(all[0].0, "capped_forward_bf16_d64");
/// ```
pub fn kernels<T: Half, V: Variant>(name: &str, head_dim: usize) -> Vec<Member> {
    kernels_with_dims::<T, V>(name, [head_dim; 2])
}

/// The same for keys and values of different lengths, such as `[192, 128]`.
pub fn kernels_with_dims<T: Half, V: Variant>(name: &str, dims: [usize; 2]) -> Vec<Member> {
    let entries = catalogue::dense(Some(name), dtype::<T>(), dims);
    let mut more = hooks::<T, V>(name, dims);
    // A hook would have to pass over the whole cache at each call.
    if more.is_empty() {
        more = cache::kernels::<T, V>(name, dims[0].max(dims[1]).next_power_of_two().max(64));
    }
    [dense_kernels::<T, Surveyed<V>>(&entries), more].concat()
}

fn dense_kernels<T: Half, V: Variant>(entries: &[Entry]) -> Vec<Member> {
    let head_dim = head_dim(&entries[0].0);
    let is_short = |(key, _): &&Entry| matches!(key.role, Role::BackwardShort | Role::Blank);
    let trace = |entry| with_own_fallbacks(entry, dense::<T, V>);
    // A pair would visit the blocks of four halves, and most of them for nothing.
    let is_wasteful =
        |(key, _): &&Entry| key.role == Role::ForwardPair && features::<V>(Pass::Forward).skips();
    let usual = entries.iter().filter(|it| !is_short(it) && !is_wasteful(it));
    let mut all = Vec::from_iter(usual.flat_map(trace));
    if backward::HopperConfig::new(head_dim).has_short_kernel(features::<V>(Pass::Backward)) {
        // It is only a faster way, so a variant that it refuses, as for a field's name, goes without.
        let short = Vec::from_iter(entries.iter().filter(is_short).flat_map(trace));
        if short.iter().all(|(_, _, kernel)| kernel.is_ok()) {
            all.extend(short);
        }
    }
    all
}

/// What [`kernels`] lacks for calls that also give blocks. `head_dim` is 64 or 128. Blackwell's
/// backward pass is always built for 128, so one call serves each type.
pub fn sparse_kernels<T: Half, V: Variant>(name: &str, head_dim: usize) -> Vec<Member> {
    let entries = catalogue::sparse(Some(name), dtype::<T>(), head_dim);
    entries.iter().flat_map(|entry| with_fallbacks_of_its_size(entry, sparse::<T, V>)).collect()
}

/// A kernel of [`catalogue::dense`], and its companions.
fn dense<T: Half, V: Variant>(entry @ (key, arch): &Entry, thrift: Thrift) -> Vec<Member> {
    let (head_dim, is_hopper) = (head_dim(key), *arch == Arch::Sm90a);
    let dims = [head_dim, key.value_dim.unwrap_or(head_dim)];
    let columns = key.role.columns(dims).next_power_of_two();
    let rows = if is_hopper { RowsConfig::hopper(columns) } else { RowsConfig::blackwell(columns) };
    let kernel = match (key.role, arch) {
        (Role::Forward, Arch::Sm90a) if dims[0].max(dims[1]) <= 64 && wants_small_tiles::<V>() => {
            forward::hopper::<T, V>(&forward::HopperConfig::small(dims).thrifty(thrift))
        }
        (Role::Forward, Arch::Sm90a) => {
            forward::hopper::<T, V>(&forward::HopperConfig::with_dims(dims).thrifty(thrift))
        }
        (Role::ForwardSmall, Arch::Sm90a) => {
            forward::hopper::<T, V>(&forward::HopperConfig::small(dims).thrifty(thrift))
        }
        (Role::ForwardSmall, _) => {
            forward::blackwell::<T, V>(&forward::BlackwellConfig::small(dims).thrifty(thrift))
        }
        (Role::Forward | Role::ForwardPair, _) => {
            let config = match arch {
                Arch::Sm103a => forward::BlackwellConfig::ultra(dims),
                _ => forward::BlackwellConfig::with_dims(dims),
            };
            let config = if key.role == Role::ForwardPair { config.pair() } else { config };
            forward::blackwell::<T, V>(&config.thrifty(thrift))
        }
        (Role::Backward, Arch::Sm90a) if dims == [192, 128] && is_bare::<V>(thrift) => {
            backward::hopper::<T, V>(&backward::HopperConfig::long_keys())
        }
        (Role::Backward, Arch::Sm90a) => backward::hopper::<T, V>(
            &backward::HopperConfig::with_dims(dims).thrifty_in_any_tiles(thrift),
        ),
        (Role::Backward, _) => {
            let mut config = backward::BlackwellConfig::with_dims(dims).thrifty(thrift);
            config.launch_control &= !features::<V>(Pass::Backward).is_surveyed;
            backward::blackwell::<T, V>(&config)
        }
        (Role::BackwardPair, _) => {
            let config = backward::BlackwellConfig::pair_with_dims(dims);
            backward::blackwell_pair::<T, V>(&config.thrifty(thrift))
        }
        (Role::BackwardShort, _) => {
            backward::hopper_short::<T, V>(&backward::HopperConfig::new(head_dim).thrifty(thrift))
        }
        (Role::Prepare, _) => backward::prepare::<T>(&rows),
        (Role::Finish, _) => backward::finish::<T>(&rows),
        (Role::FinishSplit, _) => backward::finish_split::<T>(&rows),
        (Role::Blank, _) => backward::blank::<T>(&rows),
        _ => unreachable!("`{key}` is no kernel of dense attention"),
    };
    members::<V>(entry, kernel, |key, pass| {
        [companions::<V>(key, pass), delta::<T, V>(key)].concat()
    })
}

/// Whether a backward pass may use all registers for itself.
fn is_bare<V: Variant>(thrift: Thrift) -> bool {
    thrift == Thrift::Usual && features::<V>(Pass::Backward).is_plain()
}

/// Dropout's generator bounds a narrow head, so larger tiles would only waste more rows. Most masks
/// have their edges at multiples of 128, and TMA brings a bias in panels of 64.
fn wants_small_tiles<V: Variant>() -> bool {
    let features = features::<V>(Pass::Forward);
    features.drops || features.is_surveyed || features.stages_bias
}

/// A kernel of [`catalogue::sparse`], and its companions.
fn sparse<T: Half, V: Variant>(entry @ (key, arch): &Entry, thrift: Thrift) -> Vec<Member> {
    let head_dim = head_dim(key);
    let kernel = match (key.role, arch) {
        (Role::Forward, Arch::Sm90a) => {
            let config = forward::HopperConfig::small([head_dim; 2]).thrifty(thrift);
            forward::hopper::<T, Listed<V, false>>(&config)
        }
        (Role::Forward, _) => {
            let config = forward::BlackwellConfig::new(head_dim).thrifty(thrift);
            forward::blackwell::<T, Listed<V, true>>(&config)
        }
        (Role::Backward, Arch::Sm90a) => backward::hopper::<T, Listed<V, false>>(
            &backward::HopperConfig::new(head_dim).thrifty(thrift),
        ),
        (Role::Backward, _) => {
            let mut config = backward::BlackwellConfig::new(head_dim).thrifty(thrift);
            // With it, ptxas spills this pipeline's predicates.
            config.launch_control = false;
            backward::blackwell::<T, Listed<V, false>>(&config)
        }
        _ => unreachable!("`{key}` is no pass of sparse attention"),
    };
    members::<V>(entry, kernel, |key, pass| {
        [sparse_companions::<V>(key, pass), delta::<T, Listed<V, true>>(key)].concat()
    })
}

/// A traced kernel under its key, followed by its companions if it applies a variant.
fn members<V: Variant>(
    entry @ (key, arch): &Entry,
    mut kernel: Result<Kernel, Error>,
    companions: fn(&KernelKey, &Kernel) -> companions::Companions,
) -> Vec<Member> {
    let mut pass = kernel.as_mut().ok().filter(|_| applies_variant(key));
    pass.iter_mut().for_each(|pass| flag_hooks::<V>(pass, head_dim(key)));
    let small = pass.map(|pass| companions(key, pass)).unwrap_or_default().into_iter();
    let small =
        small.map(|(companion, kernel)| member(&(key.with_companion(companion), *arch), kernel));
    [member(entry, kernel)].into_iter().chain(small).collect()
}

fn applies_variant(key: &KernelKey) -> bool {
    key.role.is_pass() || matches!(key.role, Role::Decode(_))
}

fn member((key, arch): &Entry, mut kernel: Result<Kernel, Error>) -> Member {
    kernel.iter_mut().for_each(|kernel| kernel.key = Some(key.to_json()));
    (key.to_string(), *arch, kernel)
}

fn head_dim(key: &KernelKey) -> usize {
    key.head_dim.expect("this role has a kernel for each head dim")
}

fn dtype<T: Element>() -> Dtype {
    T::DTYPE.to_string().parse().expect("the IR and the bundle name their types alike")
}
