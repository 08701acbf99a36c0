//! The sizes of Hopper's backward pipelines.

use super::registers::Registers;
use super::{ROWS, WARPGROUPS};
use crate::backward::dims::{self, PANEL};
use crate::registers::Thrift;
use crate::rules::Features;

/// The build-time choices of [`hopper`](super::hopper).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct HopperConfig {
    /// The length of a query and a key, and that of a value. Each is a multiple of 16 up to 128, or
    /// of 64 up to 256; or both are 512.
    pub head_dim: usize,
    pub value_dim: usize,
    /// Tiles of K and of V, and blocks of Q and of dO, in shared memory.
    pub stages: [usize; 4],
    /// The slots in which each warpgroup hands over results.
    pub result_stages: usize,
    /// Keeps K, and V, in registers for their products with each block, which spares shared memory.
    pub in_registers: [bool; 2],
    /// Whether the warpgroups each take 64 keys, though those are longer than 128.
    pub(super) has_long_keys: bool,
    /// Whether they take the same 64 keys, though those are no longer than 128.
    shares_short_keys: bool,
    pub(super) thrift: Thrift,
}

impl HopperConfig {
    /// The fastest known choices.
    pub fn new(head_dim: usize) -> Self {
        Self::with_dims([head_dim; 2])
    }

    /// The fastest known choices for values with a dim of their own.
    pub fn with_dims([head_dim, value_dim]: [usize; 2]) -> Self {
        let stages = match head_dim.max(value_dim) {
            ..=128 => [2, 1, 2, 2],
            129..=192 if value_dim <= 128 => [1, 1, 2, 2],
            _ => [1, 1, 2, 1],
        };
        // A thread has a register for each two columns of dK or dV, and for each four of K or V.
        let in_registers = if head_dim.max(value_dim) > 2 * PANEL {
            // Each warpgroup may hold one. With long values, that of V has more of dQ instead.
            let fit = value_dim / 2 + head_dim / 4 <= 144;
            [fit, fit && value_dim < head_dim]
        } else {
            let sums = (head_dim + value_dim) / 2;
            [head_dim, head_dim + value_dim].map(|held| sums + held / 4 <= 120)
        };
        let result_stages = if head_dim == 192 { 2 } else { 1 };
        Self {
            head_dim,
            value_dim,
            stages,
            result_stages,
            in_registers,
            has_long_keys: false,
            shares_short_keys: false,
            thrift: Thrift::Usual,
        }
    }

    /// Tiles of 128 keys for 192 with 128, which halve the additions to dQ that L2 must take. They leave no
    /// registers to a variant.
    pub(crate) fn long_keys() -> Self {
        let usual = Self::with_dims([3 * PANEL, 2 * PANEL]);
        Self { has_long_keys: true, result_stages: 1, in_registers: [false; 2], ..usual }
    }

    /// The same with K and V in shared memory, and with ever fewer queries at once.
    pub(crate) fn thrifty(self, thrift: Thrift) -> Self {
        let in_registers = self.in_registers.map(|holds| holds && thrift == Thrift::Usual);
        let result_stages = thrift.pick([self.result_stages, 1, 1, 1]);
        Self { result_stages, in_registers, thrift, ..self }
    }

    /// The same where tiles may shrink. At last, a warpgroup keeps only one of dK and dV.
    pub(crate) fn thrifty_in_any_tiles(self, thrift: Thrift) -> Self {
        let is_full = [self.head_dim, self.value_dim] == [2 * PANEL; 2];
        Self { shares_short_keys: is_full && thrift == Thrift::Leanest, ..self.thrifty(thrift) }
    }

    /// Whether [`hopper_short`](super::hopper_short) takes a variant. A head's tiles pass dQ on by the
    /// window's blocks, so it may skip none.
    pub(crate) fn has_short_kernel(self, features: Features) -> bool {
        !features.skips() && Registers::new(&self, features, false).finishes_dq
    }

    pub(super) fn is_wide(self) -> bool {
        self.head_dim.max(self.value_dim) > 2 * PANEL && !self.has_long_keys
            || self.shares_short_keys
    }

    /// Keys in a tile.
    pub(super) fn keys(self) -> usize {
        if self.is_wide() { ROWS } else { WARPGROUPS * ROWS }
    }

    /// Queries in a block. The warpgroups of a narrow head share dQ by rows, and others by columns.
    pub(super) fn queries(self) -> usize {
        if self.head_dim.max(self.value_dim) <= PANEL { WARPGROUPS * ROWS } else { ROWS }
    }

    /// How often a tile is worked on, for a part of the gradients' columns each time.
    pub(super) fn passes(self) -> usize {
        dims::chunks([self.head_dim, self.value_dim])
    }

    /// The columns of dK and of dV that a pass computes.
    pub(super) fn columns(self) -> [usize; 2] {
        [self.head_dim, self.value_dim].map(|dim| dim / self.passes())
    }

    /// The columns of the buffers for Q and K, and of those for V and dO.
    pub(super) fn widths(self) -> [usize; 2] {
        let [keys, values] = self.columns().map(dims::padded);
        [if self.queries() == ROWS { keys.max(WARPGROUPS * PANEL) } else { keys }, values]
    }
}
