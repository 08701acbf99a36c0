//! The settings that operations on values carry.

use crate::Dtype;

/// One digit of a hardware index, which moves along one axis of a tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Digit {
    pub radix: usize,
    pub axis: usize,
    /// How far a step of the digit moves along the axis. With 0, its values all hold copies.
    pub stride: usize,
}

impl Digit {
    pub const fn new(radix: usize, axis: usize, stride: usize) -> Self {
        Self { radix, axis, stride }
    }

    pub const fn copies(radix: usize) -> Self {
        Self::new(radix, 0, 0)
    }

    pub fn moves(self) -> bool {
        self.stride != 0
    }

    /// The length along the axis after which the digit wraps.
    pub fn span(self) -> usize {
        self.radix.saturating_mul(self.stride)
    }
}

/// Sets of elements of a matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Lines {
    Rows,
    Columns,
    /// Each is numbered by its column minus its row.
    Diagonals,
}

/// What `warp_redux` takes of a warp's lanes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Redux {
    /// The smallest number.
    Min,
    /// The largest number.
    Max,
    /// The smallest magnitude.
    AbsMin,
    /// The largest magnitude.
    AbsMax,
}

/// How an atomic operation changes an element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    Add,
    Min,
    Max,
    And,
    Or,
    Xor,
    Xchg,
    Cas,
}

/// What an atomic operation orders, as in C++ and PTX. TLX's `sem`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryOrder {
    /// Nothing but itself.
    Relaxed,
    /// The task's later accesses come after it, and so do its copies.
    Acquire,
    /// The task's earlier accesses come before it.
    Release,
    /// Both.
    AcqRel,
}

/// The threads among which an operation is atomic. TLX's `scope`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemoryScope {
    /// Those of this CTA.
    Cta,
    /// Those of this cluster.
    Cluster,
    /// Those of this GPU.
    Gpu,
    /// Those of the host and of other GPUs too.
    System,
}

/// How near `prefetch` brings data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheLevel {
    /// The multiprocessor's own cache, and L2.
    L1,
    /// The cache that the whole GPU shares.
    L2,
}

/// PTX that takes `pack` elements of each input, and gives as many of each result.
#[derive(Clone, Debug)]
pub struct InlinePtx {
    /// `$0` is the first register of the first result, and the inputs follow the results.
    pub text: String,
    pub results: Vec<Dtype>,
    pub pack: usize,
    pub is_pure: bool,
}

impl InlinePtx {
    /// The number of registers that an operand takes, and the bytes of each.
    pub fn registers(&self, dtype: Dtype) -> (usize, usize) {
        let bytes = self.pack * dtype.bytes();
        let width = bytes.clamp(2, dtype.bytes().max(4));
        (bytes.div_ceil(width), width)
    }
}
