//! The kernels that pass once over the rows, before and after the pipeline.
//!
//! Their tensor maps are plain ones over `[batch, heads, rows, head_dim]`, and their grids have a
//! CTA for each tile of each head.

use tlx::*;

/// Elements in a tile. Several CTAs fit an SM, so some load while others compute.
const TILE: usize = 8192;

/// The build-time choices of [`prepare`] and [`finish`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RowsConfig {
    /// The widest head: a power of two from 32 on.
    pub head_dim: usize,
    /// Whether the pipeline leaves the columns of dQ in the order that Hopper's does.
    pub shuffled: bool,
}

impl RowsConfig {
    /// What suits [`hopper`](super::hopper()).
    pub fn hopper(head_dim: usize) -> Self {
        Self { head_dim, shuffled: true }
    }

    /// What suits Blackwell's pipelines.
    pub fn blackwell(head_dim: usize) -> Self {
        Self { head_dim, shuffled: false }
    }

    /// The shape of a tile, which it exports.
    fn tile(self) -> [usize; 2] {
        export_constant("contract", crate::CONTRACT);
        export_constant("head_dim", self.head_dim);
        export_constant("tile_rows", TILE / self.head_dim);
        [TILE / self.head_dim, self.head_dim]
    }
}

/// The lines of 128 bytes that [`prepare`] zeroes.
#[derive(Clone, Copy, Parameter)]
struct Zeroed {
    zeroed: Ptr<f32>,
    zeroed_lines: I32,
}

/// `delta = sum(out * dout) - dlse` for each row. `dlse`, the gradient of the LSE, may be null.
#[tlx::kernel]
pub fn prepare<T: Half>(
    config: &RowsConfig,
    out: Desc<T>,
    dout: Desc<T>,
    dlse: Ptr<f32>,
    delta: Ptr<f32>,
    zeroed: Zeroed,
    heads: I32,
    rows: I32,
) {
    gdc_launch_dependents();
    let shape = config.tile();
    let at = locate(shape, from_last(), heads, rows);
    let ring = Ring::new((local_alloc::<T>(shape, 1), local_alloc::<T>(shape, 1)), 1);
    ring.producer().claim().load((out, dout), (at, at));
    zeroed.clear_share();
    let positions = at.2 + arange(shape[0]).expand_dims(1);
    let (index, inside) = ((at.0 * heads + at.1) * rows + positions, positions < rows);
    let dlse = (dlse + index).load_masked(inside & !dlse.is_null(), 0.0);
    let slot = ring.consumer().wait();
    let products = local_load(slot.0).to::<f32>() * local_load(slot.1).to::<f32>();
    (delta + index).store_masked(products.reduce_sum(1) - dlse, inside);
}

#[tlx::device]
impl Zeroed {
    fn clear_share(self) {
        const LINE: usize = 32;
        const LINES_AT_ONCE: usize = 32;
        export_constant("zeroes", true);
        let zeroes = local_alloc::<f32>([LINES_AT_ONCE * LINE], 1)[0];
        local_store(zeroes, zeros(zeroes.shape()));
        let share = self.zeroed_lines.div_ceil(num_programs(0));
        let first = from_last().to::<i64>() * share.to::<i64>();
        let count = (self.zeroed_lines.to::<i64>() - first).clamp(0, share.to::<i64>()).to::<i32>();
        for line in (0..count).step_by(LINES_AT_ONCE) {
            let to = self.zeroed + (first + line.to::<i64>()) * LINE;
            async_store(to, zeroes, (count - line).min(LINES_AT_ONCE) * (4 * LINE));
        }
    }
}

/// The sums of dQ, of which each batch of `dq` adds up `copies` batches.
#[derive(Clone, Copy, Parameter)]
struct Queries<T: Half> {
    dq_sums: Desc<f32>,
    dq: Desc<T>,
    heads: I32,
    rows: I32,
    copies: I32,
    scale: F32,
}

/// The parts of dK and dV, which have a whole batch for each split.
#[derive(Clone, Copy, Parameter)]
struct Keys<T: Half> {
    dk_parts: Desc<T>,
    dv_parts: Desc<T>,
    dk: Desc<T>,
    dv: Desc<T>,
    k_batches: I32,
    kv_heads: I32,
    k_rows: I32,
    tile_splits: I32,
}

/// `dq = scale * dq_sums`.
#[tlx::kernel]
pub fn finish<T: Half>(config: &RowsConfig, queries: Queries<T>) {
    await_pipeline();
    let sums = local_alloc(config.tile(), 1);
    queries.round(config, sums);
}

/// [`finish`], with further CTAs in front. Two for each `key_tile_rows` of each head add up the parts of
/// dK and of dV, in the order of the splits.
#[tlx::kernel]
pub fn finish_split<T: Half>(config: &RowsConfig, queries: Queries<T>, keys: Keys<T>) {
    await_pipeline();
    let [rows, columns] = config.tile();
    let (sums, shape) = (local_alloc([rows, columns], 1), [rows / 2, columns]);
    export_constant("key_tile_rows", shape[0]);
    let tiles = keys.k_batches * keys.kv_heads * keys.k_rows.div_ceil(shape[0]);
    let (index, parts) = (program_id(0) >> 1, Ring::new(sums.reuse(shape, 4), 1));
    if index >= tiles {
        queries.round(config, sums);
    } else {
        let at = locate(shape, tiles - 1 - index, keys.kv_heads, keys.k_rows);
        if (program_id(0) & 1) == 0 {
            keys.join(parts, (keys.dk_parts, keys.dk), at);
        } else {
            keys.join(parts, (keys.dv_parts, keys.dv), at);
        }
    }
}

#[tlx::device]
impl<T: Half> Queries<T> {
    fn round(self, config: &RowsConfig, buffer: Buffers<f32>) {
        let (shape, ring) = (config.tile(), Ring::new(buffer, 1));
        let at = locate(shape, from_last(), self.heads, self.rows);
        let (mut loads, mut sums) = (ring.producer(), ring.consumer());
        let mut total = zeros::<f32>(shape);
        for copy in 0..self.copies {
            loads.load(self.dq_sums, (at.0 * self.copies + copy, at.1, at.2, 0));
            total += sums.wait().read();
        }
        let total = if config.shuffled { shuffle_columns(total) } else { total };
        self.dq.store(at, (total * self.scale).to());
    }
}

#[tlx::device]
impl<T: Half> Keys<T> {
    fn join(self, ring: Ring<Buffers<T>>, (from, to): (Desc<T>, Desc<T>), at: Corner) {
        let (mut loads, mut parts) = (ring.producer(), ring.consumer());
        let of_split = |split: I32| (at.0 + split * self.k_batches, at.1, at.2, 0);
        for split in 0..self.tile_splits.min(ring.stages()) {
            loads.load(from, of_split(split));
        }
        let mut total = parts.wait().read().to::<f32>();
        for split in 1..self.tile_splits {
            let ahead = split + (ring.stages() - 1);
            if ahead < self.tile_splits {
                loads.load(from, of_split(ahead));
            }
            total += parts.wait().read().to::<f32>();
        }
        let staged = *loads.acquire();
        local_store(staged, total.to());
        async_descriptor_store(to, staged, at);
    }
}

fn await_pipeline() {
    export_constant("overlaps", true);
    gdc_wait();
}

/// A batch, a head, a row and a column.
type Corner = (I32, I32, I32, usize);

/// The CTAs go backwards, so that L2 holds the rows which the pipeline takes first, or has taken last.
fn from_last() -> I32 {
    num_programs(0) - 1 - program_id(0)
}

/// Where the tile at `index` lies. Heads go fastest, as they do in memory.
fn locate([tile_rows, _]: [usize; 2], index: I32, heads: I32, rows: I32) -> Corner {
    let (tile, tiles) = (index / heads, rows.div_ceil(tile_rows));
    (tile / tiles, index % heads, tile % tiles * tile_rows, 0)
}

/// Puts side by side the 8 of each 32 columns that a thread holds of a `wgmma`'s sums, so that it
/// can stage them without bank conflicts. Doing so twice restores the order.
pub(super) fn shuffle_columns(tile: Tile<f32>) -> Tile<f32> {
    let shape = tile.shape();
    tile.reshape([shape[0], shape[1] / 32, 4, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(shape)
}
