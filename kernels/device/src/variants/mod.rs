//! The variants that come with the library. `docs/variants.md` defines each.

mod aligned_bias;
mod any_bias;
mod dropout;
mod masks;
mod optional;
mod scores;

pub(crate) use aligned_bias::{BiasMap, FixedBias, StagedBias};
pub(crate) use any_bias::AnyBias;
pub use dropout::Dropout;
pub use masks::{Chunks, Documents, FirstAndRecent, PrefixLm};
pub use optional::Mixture;
pub(crate) use optional::{FlaggedAlibi, Optional};
pub use scores::{Alibi, Bias, HalfBias, Silu, Sinks, SoftCap};
