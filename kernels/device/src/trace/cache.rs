//! The kernels that read or write a cache.

use tlx::*;
use tlx_abi::{Arch, Dtype};
use tlx_catalogue::{CacheFormat, Entry, Role, caches};

use super::companions::of_arguments;
use super::fallbacks::{with_fallbacks, with_fallbacks_of_its_size};
use super::{Member, dtype, head_dim, member, members};
use crate::cache::{Served, append};
use crate::decode::{Config, decode, decode_direct, decode_wide};
use crate::forward::{BlackwellConfig, HopperConfig, blackwell_paged, hopper_paged};
use crate::registers::Thrift;
use crate::{Plain, Variant};

/// Those of the variant `V`. One that the pipeline refuses, as for a field's name, goes without.
pub(super) fn kernels<T: Half, V: Variant>(name: &str, head_dim: usize) -> Vec<Member> {
    let entries = caches(Some(name), dtype::<T>(), head_dim);
    let each = entries.iter().map(|entry| with_fallbacks(entry, with_companions::<T, V>));
    each.filter(|members| members[0].2.is_ok()).flatten().collect()
}

fn with_companions<T: Half, V: Variant>(entry: &Entry, thrift: Thrift) -> Vec<Member> {
    members::<V>(entry, traced::<T, V>(entry, thrift), of_arguments::<V>)
}

pub(super) fn shipped(entry @ (key, _): &Entry) -> Vec<Member> {
    if key.dtype == Some(Dtype::F16) { of_halves::<f16>(entry) } else { of_halves::<bf16>(entry) }
}

fn of_halves<T: Half>(entry @ (key, _): &Entry) -> Vec<Member> {
    let kernel = match key.role {
        Role::Prefill if key.variant.is_none() => prefill::<T, Plain>(entry),
        Role::Prefill => prefill::<T, Served>(entry),
        Role::Append(CacheFormat::Fp8) => append::<T, e4m3>(),
        Role::Append(_) => append::<T, T>(),
        Role::DecodeDirect(CacheFormat::Fp8) => {
            decode_direct::<T, e4m3>(&Config::direct(head_dim(key), 1))
        }
        Role::DecodeDirect(_) => decode_direct::<T, T>(&Config::direct(head_dim(key), 2)),
        Role::DecodeWide => decode_wide::<T>(&Config::wide()),
        _ => {
            return with_fallbacks_of_its_size(entry, |entry, thrift| {
                vec![member(entry, traced::<T, Served>(entry, thrift))]
            });
        }
    };
    vec![member(entry, kernel)]
}

/// On Hopper the loader needs the registers of a third warpgroup, or of the queries.
fn prefill<T: Half, V: Variant>((key, arch): &Entry) -> Result<Kernel, Error> {
    let (dim, thrift) =
        (head_dim(key), key.variant.as_ref().map_or(Thrift::Usual, |_| Thrift::Lean));
    match arch {
        Arch::Sm90a if dim <= 64 => hopper_paged::<T, V>(&HopperConfig::small([dim; 2])),
        Arch::Sm90a => hopper_paged::<T, V>(&HopperConfig::new(dim).thrifty(Thrift::Lean)),
        _ => blackwell_paged::<T, V>(&BlackwellConfig::new(dim).thrifty(thrift)),
    }
}

fn traced<T: Half, V: Variant>((key, arch): &Entry, thrift: Thrift) -> Result<Kernel, Error> {
    let own = |config: Config| {
        // For Blackwell, ptxas would spill in these.
        let is_tight = key.role != Role::Decode(CacheFormat::Half) && config.value_dim > 64;
        let steps = (thrift as usize).max(usize::from(is_tight && *arch != Arch::Sm90a));
        let config = (0..steps).fold(config, |config, _| config.lean());
        Config { has_plain_path: key.variant.is_none(), ..config }
    };
    let has_room = *arch != Arch::Sm90a && key.variant.is_none();
    match key.role {
        Role::Decode(CacheFormat::Half) if head_dim(key) == 128 && has_room => {
            decode::<T, T, V>(&own(Config::blackwell()))
        }
        Role::Decode(CacheFormat::Half) => decode::<T, T, V>(&own(Config::new(head_dim(key), 2))),
        Role::Decode(CacheFormat::Fp8) => decode::<T, e4m3, V>(&own(Config::new(head_dim(key), 1))),
        Role::Decode(CacheFormat::Latent) => decode::<T, T, V>(&own(Config::latent())),
        _ => unreachable!("`{key}` is no kernel that decodes"),
    }
}
