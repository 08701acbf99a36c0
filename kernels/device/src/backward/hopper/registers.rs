//! How Hopper's backward pipelines spend their registers on a variant.

use super::{HopperConfig, ROWS};
use crate::registers::Thrift;
use crate::rules::Features;

#[derive(Clone, Copy)]
pub(super) struct Registers {
    /// For each role of one warp. Some kernels spill unless those take some from the warpgroups.
    pub helpers: usize,
    /// Whether a warpgroup holds its rows of K, and of V.
    pub holds: [bool; 2],
    /// Up to a head dim of 128: whether addresses are worked out at each use, which leaves their
    /// registers to the scores.
    pub recomputes_indices: bool,
    /// Whether the arithmetic takes a few columns at a time. Up to 128, it then waits for both products.
    pub works_in_slices: bool,
    /// Up to 128: the queries of a block that are taken at once.
    pub queries: usize,
    /// Up to 128: whether the accumulator of dPᵀ starts at minus delta, which is loaded early for that.
    pub folds_delta: bool,
    /// Above 128: whether the second slot of dQ waits for the next step.
    pub holds_dq: bool,
    /// In `wide`: whether each slice of a variant that learns has a product of its own for dPᵀ.
    pub multiplies_slices: bool,
    /// Whether there are enough for the short kernel's partial dQ.
    pub finishes_dq: bool,
}

impl Registers {
    /// `has_sums` is false for the short kernel.
    pub fn new(config: &HopperConfig, features: Features, has_sums: bool) -> Self {
        let (is_heavy, is_plain, thrift) =
            (features.is_heavy(), features.is_plain(), config.thrift);
        let widest = config.head_dim.max(config.value_dim);
        let others = Features { drops: false, needs_one_head: false, ..features };
        // Dropout alone fits where a narrow head's K and V would be.
        let is_light = !features.drops || has_sums && widest <= 64 && others.is_plain();
        let has_room = is_plain || widest <= 64 && !(is_heavy && is_light);
        // The waits of two pieces would take longer than their products.
        let takes_block = is_plain && widest <= 32;
        let [holds_k, holds_v] = config.in_registers.map(|holds| holds && has_room);
        let is_tight = has_sums && (config.head_dim == 128 || takes_block);
        let mixes = has_sums && features.drops && features.transforms && config.head_dim == 128;
        let is_busy = features.lists && !config.is_wide()
            || config.passes() > 1
            || config.result_stages > 1
            || mixes;
        let widest_piece = match (takes_block, is_light) {
            (true, _) => config.queries(),
            (_, true) if !is_heavy || widest <= 64 => ROWS,
            _ => ROWS / 2,
        };
        let slices_from = if config.is_wide() { Thrift::Leaner } else { Thrift::Leanest };
        Self {
            helpers: thrift.pick([if is_busy { 40 } else { 24 }, 40, 40, 56]),
            holds: [holds_k, holds_v && !takes_block],
            recomputes_indices: if is_plain {
                is_tight
            } else {
                is_light || thrift > Thrift::Usual
            },
            works_in_slices: !is_light || thrift >= slices_from,
            queries: thrift.pick([widest_piece, ROWS / 2, ROWS / 4, ROWS / 4]),
            folds_delta: !features.lists && !features.has_two_factors() && !takes_block,
            holds_dq: config.passes() == 1
                && thrift == Thrift::Usual
                && !is_heavy
                && !features.transforms
                && !features.is_pointwise,
            multiplies_slices: thrift == Thrift::Leanest && config.passes() == 1,
            finishes_dq: !features.is_pointwise || config.head_dim <= 64,
        }
    }
}
