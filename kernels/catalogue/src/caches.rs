//! The kernels that read or write a cache.

use serde::{Deserialize, Serialize};
use tlx_abi::{Arch, Dtype};

use self::CacheFormat::{Fp8, Half, Latent};
use crate::Role::{self, Append, Decode, DecodeDirect, DecodeWide, Prefill};
use crate::lists::{GENERATIONS, HEAD_DIMS, built, sized};
use crate::{Entry, KernelKey};

/// What a cache holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheFormat {
    /// Elements of the queries' type.
    Half,
    /// Elements of `e4m3`, with a descale for each head.
    Fp8,
    /// As `Half`, with values that are also part of the keys.
    Latent,
}

/// The shipped variant that applies the built-in options to a prefill.
pub const SERVED: &str = "served";

impl Role {
    pub fn takes_cache(self) -> bool {
        matches!(self, Decode(_) | DecodeDirect(_) | DecodeWide | Append(_) | Prefill)
    }

    /// That of the cache which it takes, if there is a choice.
    pub fn cache_format(self) -> Option<CacheFormat> {
        match self {
            Decode(format) | DecodeDirect(format) | Append(format) => Some(format),
            DecodeWide => Some(Latent),
            _ => None,
        }
    }
}

impl CacheFormat {
    /// Its word in a kernel's name.
    pub fn name(self) -> &'static str {
        match self {
            Half => "cache",
            Fp8 => "fp8cache",
            Latent => "latent",
        }
    }
}

/// The passes of a `variant` over caches. Those of plain attention also take the built-in options.
pub fn caches(variant: Option<&str>, dtype: Dtype, head_dim: usize) -> Vec<Entry> {
    let variant = variant.map(String::from);
    let key =
        |format| KernelKey { variant: variant.clone(), ..sized(Decode(format), dtype, head_dim) };
    [Half, Fp8].into_iter().flat_map(|format| built(&key(format), &GENERATIONS)).collect()
}

pub(crate) fn shipped(dtype: Dtype) -> Vec<Entry> {
    let append = |format| KernelKey { dtype: Some(dtype), ..KernelKey::new(Append(format)) };
    let latent = KernelKey { value_dim: Some(512), ..sized(Decode(Latent), dtype, 64) };
    let served = |dim| KernelKey { variant: Some(SERVED.into()), ..sized(Prefill, dtype, dim) };
    let wide = (latent.with_role(DecodeWide), Arch::Sm90a);
    let mut keys = vec![append(Half), append(Fp8), sized(Decode(Half), dtype, 512), latent];
    keys.extend(
        HEAD_DIMS.map(|dim| sized(Prefill, dtype, dim)).into_iter().chain([128, 256].map(served)),
    );
    keys.extend([Half, Fp8].map(|format| sized(DecodeDirect(format), dtype, 128)));
    let usual = HEAD_DIMS.into_iter().flat_map(|head_dim| caches(None, dtype, head_dim));
    usual.chain(keys.iter().flat_map(|key| built(key, &GENERATIONS))).chain([wide]).collect()
}
