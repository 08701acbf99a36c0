//! The sizes of the decoding pipeline.

use tlx::*;

use super::SLAB;

/// The build-time choices of [`decode`](super::decode).
#[derive(Clone, Copy, Debug, State)]
#[non_exhaustive]
pub struct Config {
    /// The widest key and the widest value: multiples of 64.
    pub head_dim: usize,
    pub value_dim: usize,
    /// Whether each value is also the first part of its key, as in absorbed MLA.
    pub is_latent: bool,
    /// Whether a launch may leave the variant out, so that one kernel serves plain attention too.
    pub has_plain_path: bool,
    /// The most rows of a tile: 16, 32 or 64.
    pub rows: usize,
    /// The keys of a block: 16, 32 or 64.
    pub keys: usize,
    /// The warps that copy, which are no more than the blocks in shared memory.
    pub loaders: usize,
    /// The tasks that hold the output, and the warps of each.
    pub workers: usize,
    pub worker_warps: usize,
    /// The slices of a value, each of which has workers of its own: 1 or 2.
    pub slices: usize,
    /// The tiles of queries, and the blocks, in shared memory.
    pub stages: [usize; 2],
    /// Whether the workers have the registers to keep their addresses from block to block.
    pub keeps_indices: bool,
}

impl Config {
    /// The fastest known choices, for a cache whose elements have this many `bytes`.
    pub fn new(head_dim: usize, bytes: usize) -> Self {
        let (rows, keys, workers, slices, stages) = match (head_dim, bytes) {
            (..=64, 1) => (64, 64, 8, 1, [4, 16]),
            (..=64, _) => (64, 64, 8, 1, [4, 10]),
            (..=128, 1) => (64, 32, 8, 1, [3, 16]),
            (..=128, _) => (64, 32, 8, 1, [2, 9]),
            (..=256, 1) => (32, 32, 4, 2, [2, 8]),
            (..=256, _) => (32, 16, 8, 2, [2, 9]),
            _ => (16, 16, 4, 2, [2, 4]),
        };
        Self {
            head_dim,
            value_dim: head_dim,
            is_latent: false,
            has_plain_path: false,
            rows,
            keys,
            loaders: workers - 2,
            workers,
            worker_warps: 1,
            slices,
            stages,
            keeps_indices: false,
        }
    }

    /// Those for 16-bit heads of 128 on Blackwell, whose faster memory leaves the workers less time.
    pub(crate) fn blackwell() -> Self {
        Self { keeps_indices: true, ..Self::new(128, 2) }
    }

    /// The same for absorbed MLA, whose keys add 64 columns to its values of 512.
    pub fn latent() -> Self {
        Self { head_dim: 64, is_latent: true, keys: 32, ..Self::new(512, 2) }
    }

    /// Those of [`decode_wide`](super::decode_wide), whose queries and two blocks fill shared memory.
    pub(crate) fn wide() -> Self {
        let (workers, worker_warps) = (2, 4);
        Self {
            rows: 64,
            keys: 64,
            workers,
            worker_warps,
            slices: 1,
            stages: [1, 2],
            ..Self::latent()
        }
    }

    /// Those of [`decode_direct`](super::decode_direct), whose stages are each worker's own.
    pub(crate) fn direct(head_dim: usize, bytes: usize) -> Self {
        Self { rows: SLAB, loaders: 0, stages: [1, 2 / bytes], ..Self::new(head_dim, bytes) }
    }

    /// The same with more registers to spare: half the workers, or else blocks of half the keys, or else
    /// tiles of half the rows.
    pub fn lean(self) -> Self {
        if self.workers > 4 {
            return Self { workers: 4, loaders: 2, keeps_indices: false, ..self };
        }
        if self.keys == SLAB {
            return Self { rows: (self.rows / 2).max(SLAB), ..self };
        }
        Self { keys: self.keys / 2, stages: [self.stages[0], 2 * self.stages[1]], ..self }
    }

    /// The length of the products of queries and keys.
    pub(super) fn depth(&self) -> usize {
        self.head_dim + if self.is_latent { self.value_dim } else { 0 }
    }

    /// The shape of a block in shared memory.
    pub(super) fn block(&self) -> [usize; 2] {
        [self.keys, self.value_dim + self.head_dim]
    }

    /// The columns of a value that one worker takes.
    pub(super) fn slice_width(&self) -> usize {
        self.value_dim / self.slices
    }

    pub(super) fn helper_registers(&self) -> usize {
        if self.workers > 4 { 72 } else { 128 }
    }

    pub(super) fn export(&self) {
        export_constant("contract", crate::CONTRACT);
        export_constant("tile_rows", self.rows);
        export_constant("block_rows", self.keys);
        export_constant("workers", self.workers);
        export_constant("slices", self.slices);
        export_constant("overlaps", true);
    }
}
