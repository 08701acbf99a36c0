//! The two kernels that pass once over the queries' rows, before and after the pipeline.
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
    /// The pipeline's head dim.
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
}

/// `delta = sum(out * dout) - dlse` for each row. `dlse`, the gradient of the LSE, may be null.
#[tlx::kernel]
pub fn prepare<T: Half>(
    config: &RowsConfig,
    out: Desc<T>,
    dout: Desc<T>,
    dlse: Ptr<f32>,
    delta: Ptr<f32>,
    heads: I32,
    rows: I32,
) {
    let (shape, at) = locate(config, heads, rows);
    let ring = Ring::new((local_alloc::<T>(shape, 1), local_alloc::<T>(shape, 1)), 1);
    ring.producer().claim().load((out, dout), (at, at));
    let positions = at.2 + arange(shape[0]).expand_dims(1);
    let (index, inside) = ((at.0 * heads + at.1) * rows + positions, positions < rows);
    let dlse = (dlse + index).load_masked(inside & !dlse.is_null(), 0.0);
    let slot = ring.consumer().wait();
    let products = local_load(slot.0).to::<f32>() * local_load(slot.1).to::<f32>();
    (delta + index).store_masked(products.reduce_sum(1) - dlse, inside);
}

/// `dq = scale * dq_sums`, where each batch of `dq` adds up `copies` batches of the sums.
#[tlx::kernel]
pub fn finish<T: Half>(
    config: &RowsConfig,
    dq_sums: Desc<f32>,
    dq: Desc<T>,
    heads: I32,
    rows: I32,
    copies: I32,
    scale: F32,
) {
    let (shape, at) = locate(config, heads, rows);
    let ring = Ring::new(local_alloc::<f32>(shape, 1), 1);
    let (mut loads, mut sums) = (ring.producer(), ring.consumer());
    let mut total = zeros::<f32>(shape);
    for copy in 0..copies {
        loads.load(dq_sums, (at.0 * copies + copy, at.1, at.2, 0));
        total += sums.wait().read();
    }
    let total = if config.shuffled { shuffle_columns(total) } else { total };
    dq.store(at, (total * scale).to());
}

/// The shape of a tile, and where this CTA's lies. Heads go fastest, as they do in memory. The
/// CTAs go backwards, so that L2 holds the rows which the pipeline takes first, or has taken last.
#[tlx::device]
fn locate(config: &RowsConfig, heads: I32, rows: I32) -> ([usize; 2], (I32, I32, I32, usize)) {
    let tile_rows = TILE / config.head_dim;
    export_constant("contract", crate::CONTRACT);
    export_constant("head_dim", config.head_dim);
    export_constant("tile_rows", tile_rows);
    let index = num_programs(0) - 1 - program_id(0);
    let (tile, tiles) = (index / heads, rows.div_ceil(tile_rows));
    ([tile_rows, config.head_dim], (tile / tiles, index % heads, tile % tiles * tile_rows, 0))
}

/// Puts side by side the 8 of each 32 columns that a thread holds of a `wgmma`'s sums, so that it
/// can stage them without bank conflicts. Doing so twice restores the order.
pub(super) fn shuffle_columns(tile: Tile<f32>) -> Tile<f32> {
    let shape = tile.shape();
    tile.reshape([shape[0], shape[1] / 32, 4, 4, 2]).permute([0, 1, 3, 2, 4]).reshape(shape)
}
