//! The build-time choices of Blackwell's forward pass.

use crate::registers::Thrift;
use crate::rules::Features;

/// The fewest columns in a slot of the output.
const SLICE: usize = 32;

/// The build-time choices of [`blackwell`](super::blackwell()).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct BlackwellConfig {
    /// The length of a query and a key: a multiple of 32.
    pub head_dim: usize,
    pub value_dim: usize,
    /// Runs of 128 queries in a tile: 1 or 2.
    pub halves: usize,
    /// Whether two CTAs share each block, and a tile has the halves of both. Values may then be no longer
    /// than keys.
    pub paired: bool,
    /// Keys in a block.
    pub keys: usize,
    /// The slots in which the output is staged, and the columns of each.
    pub staging: (usize, usize),
    /// Blocks of keys and values, together, in shared memory; at least 2.
    pub stages: usize,
    /// Lets a row's maximum lag by up to 8 powers of two, so that O is seldom rescaled.
    pub lazy_rescale: bool,
    /// Of each 16 weights, how many come from a polynomial and not from the special-function unit.
    pub polynomial: usize,
    /// Gives the steps that hide no score a loop of their own, which has no mask.
    pub peel_masked: bool,
    /// Lets that loop weigh a block's first 32 keys under the old maxima, while it finds the new ones.
    pub speculate: bool,
    /// The keys of a block whose weights are published first, so that their product runs while the
    /// others are computed. A multiple of 16; with all of them, P is published whole.
    pub early_keys: usize,
    /// Lets a launch choose cluster launch control.
    pub launch_control: bool,
    thrift: Thrift,
}

impl BlackwellConfig {
    /// The default choices for sm_100a.
    pub fn new(head_dim: usize) -> Self {
        Self::with_dims([head_dim; 2])
    }

    /// The same for keys and values of different lengths.
    pub fn with_dims([head_dim, value_dim]: [usize; 2]) -> Self {
        let (keys, stages, early_keys, slots) = match (head_dim, value_dim) {
            (..=64, ..=64) => (128, 6, 128, 4),
            (..=96, ..=96) => (128, 5, 96, 4),
            (..=128, ..=128) => (128, 3, 96, 4),
            (..=192, 129..=192) => (128, 3, 128, 2),
            (..=256, ..=128) => (128, 2, 96, 2),
            (..=256, _) => (128, 2, 128, 2),
            _ => (32, 2, 32, 2),
        };
        Self {
            head_dim,
            value_dim,
            halves: if value_dim > 128 { 1 } else { 2 },
            paired: false,
            keys,
            staging: (slots, if value_dim.is_multiple_of(64) { 64 } else { 32 }),
            stages,
            lazy_rescale: true,
            polynomial: 4,
            peel_masked: true,
            early_keys,
            speculate: keys > 32,
            launch_control: true,
            thrift: Thrift::Usual,
        }
    }

    /// The default choices for sm_103a, whose special-function unit is twice as fast.
    pub fn ultra(dims: [usize; 2]) -> Self {
        Self { polynomial: 0, ..Self::with_dims(dims) }
    }

    /// Tiles of one half, of which a small problem has more.
    pub fn small(dims: [usize; 2]) -> Self {
        Self { halves: 1, early_keys: 128, ..Self::with_dims(dims) }
    }

    /// The same on a pair of CTAs, whose slots are half as large.
    pub fn pair(self) -> Self {
        Self { paired: true, stages: 2 * self.stages, ..self }
    }

    /// Whether tensor memory has room for P beside S.
    pub(super) fn keeps_apart(self) -> bool {
        self.halves == 2 && self.value_dim <= 64 && !self.paired
    }

    /// Whether a half's next S is issued before its P V.
    pub(super) fn looks_ahead(self) -> bool {
        self.halves == 1 || self.keeps_apart()
    }

    /// The same with one loop and narrower slots for the output, and then with ever fewer keys.
    pub(crate) fn thrifty(self, thrift: Thrift) -> Self {
        if thrift == Thrift::Usual {
            return self;
        }
        let keys = self.keys.min(thrift.pick([128, 128, 64, 32]));
        let (early_keys, (slots, columns)) = (self.early_keys.min(keys), self.staging);
        let staging = (slots * columns / SLICE, SLICE);
        Self { keys, early_keys, staging, polynomial: 0, peel_masked: false, thrift, ..self }
    }
}

/// How the pipeline spends its registers on a variant.
#[derive(Clone, Copy)]
pub(super) struct Registers {
    /// For each role of one warp, and for `finish`. The softmax gets the rest.
    pub helpers: usize,
    pub finish: usize,
    /// Whether the softmax has a second loop, for blocks that need no mask.
    pub peels: bool,
    pub speculates: bool,
    /// Whether it keeps the mask's alignment in a register of its own. Short of predicates, ptxas would
    /// spill the one that it shares with the scheduler.
    pub owns_alignment: bool,
}

impl Registers {
    pub fn new(config: &BlackwellConfig, features: Features) -> Self {
        // That loop knows neither a variant's mask nor its list, and dropout leaves no room for it.
        let peels = config.peel_masked && !features.masks && !features.lists && !features.drops;
        let (helpers, finish) = config.thrift.pick([(56, 88), (56, 56), (72, 72), (88, 88)]);
        // The products of such rows have many descriptors, and their one softmax leaves registers over.
        let helpers = if config.head_dim > 256 && config.halves == 1 { 128 } else { helpers };
        // A variant's arithmetic would have to be done for parts of a block, and leaves no time idle.
        let speculates = config.speculate && !features.transforms && !features.is_pointwise;
        let owns_alignment = config.thrift == Thrift::Leanest;
        Self { helpers, finish, peels, speculates, owns_alignment }
    }
}
