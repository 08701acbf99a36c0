//! Strided tensors that threads reach by themselves, as their rows follow no pattern that TMA has.

use tlx::*;

/// The bytes that a thread moves at once, and those in a line of the cache.
const RUN_BYTES: usize = 16;
pub(crate) const LINE_BYTES: usize = 128;
/// The start of no vector. A copy's address must be aligned even if it reads nothing.
pub(crate) const NO_VECTOR: i64 = -(RUN_BYTES as i64);

/// A tensor of `[outer, rows, heads, width]`. Each vector is contiguous, and aligned to 16 bytes.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct Vectors<T: Element> {
    pub data: Ptr<T>,
    /// In units of 16 bytes.
    strides: [U32; 3],
    pub width: I32,
}

#[tlx::device]
impl<T: Element> Vectors<T> {
    /// The offset of each of these vectors, whose indices are not negative.
    pub fn starts(self, outer: Tile<i32>, row: Tile<i32>, head: Tile<i32>) -> Tile<i64> {
        let along = |axis: usize, index: Tile<i32>| {
            index.to::<u32>().to::<i64>() * self.strides[axis].to::<i64>()
        };
        (along(0, outer) + along(2, head) + along(1, row)) * (RUN_BYTES / size_of::<T>())
    }

    /// These `columns` of the vectors at `starts`, in runs of `run`. A start may be [`NO_VECTOR`].
    pub fn at(self, starts: Tile<i64>, columns: Tile<i32>, run: usize) -> Addresses<T> {
        (self.data + columns + starts)
            .masked(((starts >> 32).to::<i32>() >= 0) & (columns < self.width))
            .contiguous(run)
    }

    /// These vectors without their first `columns`.
    pub fn skip_columns(self, columns: usize) -> Self {
        Self { data: self.data + columns, width: self.width - columns, ..self }
    }

    /// One warp starts copying the vectors at `starts`, and zeros for what they lack. It is quicker if
    /// told that `all_exist`.
    pub fn copy(self, (starts, all_exist): (Tile<i64>, Bool), to: Smem<T>, policy: EvictionPolicy) {
        let (run, width) = (RUN_BYTES / size_of::<T>(), to.shape()[1]);
        // Neighbouring lanes take a whole line, and each lane has few rows to keep the starts of.
        let lanes = (LINE_BYTES / RUN_BYTES).min(width / run);
        let layout = Layout::new().along(1, lanes, run).along(0, 32 / lanes, 1);
        let starts = require_layout(release_layout(starts).broadcast_to(to.shape()), &layout);
        let columns = arange(width).expand_dims(0);
        if all_exist & (self.width >= width) {
            async_load((self.data + columns + starts).contiguous(run).eviction_policy(policy), to);
        } else {
            async_load(self.at(starts, columns, run).eviction_policy(policy), to);
        }
    }
}

/// A column of which each lane of a warp works out one row.
pub(crate) fn by_lane(column: Tile<i32>) -> Tile<i32> {
    let rows = column.shape()[0];
    require_layout(column, &Layout::new().along(0, rows, 1).copies(32 / rows))
}
