//! Attention for few queries on a cache.
//!
//! The rows of a tile are the heads of a group, query after query. A *piece* is the run of a tile's blocks
//! that falls to one CTA. No CTA waits for another.
//!
//! In [`slabs`], warps multiply, and the time is that of reading the cache. In [`wide`], warpgroups do,
//! as the many heads of a latent cache leave the tensor cores no time to spare. [`direct`] takes the calls that
//! are too short to pay for balancing.

mod balance;
mod config;
mod direct;
mod feed;
mod join;
mod lanes;
mod piece;
mod scores;
mod slab;
mod slabs;
mod wide;

pub use self::config::Config;
pub(crate) use self::direct::decode_direct;
pub use self::slabs::decode;
pub(crate) use self::wide::decode_wide;

/// The rows that a warp multiplies at once.
const SLAB: usize = 16;
