//! How Hopper's backward pipelines spend their registers on a variant.

use super::{HopperConfig, ROWS};
use crate::rules::Features;

#[derive(Clone, Copy)]
pub(super) struct Registers {
    /// For each role of one warp. Walking a list takes some from the warpgroups.
    pub helpers: usize,
    /// Up to a head dim of 128: whether a warpgroup holds its rows of K and V.
    pub holds_keys: bool,
    /// Up to 128: whether addresses are worked out at each use, which leaves their registers to a
    /// light variant's own values.
    pub recomputes_indices: bool,
    /// Up to 128: the queries of a block that are taken at once.
    pub queries: usize,
    /// Up to 128: whether the accumulator of dPᵀ starts at minus delta, which is loaded early for that.
    pub folds_delta: bool,
    /// At 256: whether the second slot of dQ waits for the next step.
    pub holds_dq: bool,
    /// Whether there are enough for the short kernel's partial dQ.
    pub finishes_dq: bool,
}

impl Registers {
    pub fn new(config: &HopperConfig, features: Features) -> Self {
        let is_heavy = features.is_heavy();
        Self {
            helpers: if features.lists && !config.is_wide() { 40 } else { 24 },
            holds_keys: config.keys_in_registers,
            recomputes_indices: !features.is_plain() && !is_heavy,
            queries: if is_heavy { ROWS / 2 } else { ROWS },
            folds_delta: !features.lists,
            holds_dq: !is_heavy && !features.transforms && !features.is_pointwise,
            finishes_dq: !features.is_pointwise || config.head_dim <= 64,
        }
    }
}
