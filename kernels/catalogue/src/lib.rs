//! What each attention kernel is, and the list of them all.
//!
//! `tlx-attention` traces a kernel from its [`KernelKey`] and stores that in the bundle, where
//! `tlx-kernels` finds it again. This crate is the joint between the two, and may change in any release.

#![doc(hidden)]

mod caches;
mod key;
mod lists;
mod masks;
mod teams;
mod version_1;

pub use caches::{CacheFormat, SERVED, caches};
pub use key::{Companion, Hook, KernelKey, Role, Scaling};
pub use lists::{
    ALIBI, DROPOUT, Entry, MIXTURE, SOFT_CAP, VALUE_SLICE, dense, fp8, hook, shipped, sparse,
};
pub use masks::{ALIGNED, BIASED, GENERAL, LEARNING, MASKED};
pub use teams::{TEAM_BLOCKS, TEAM_TILES, teams};
