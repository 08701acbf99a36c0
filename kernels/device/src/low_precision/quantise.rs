//! The kernels that quantise `bf16` to FP8 and to MXFP8.
//!
//! | Role       | Warps        | Work                                        |
//! |------------|--------------|---------------------------------------------|
//! | `load`     | 1            | TMA loads of 128 rows of one head           |
//! | `quantise` | head dim / 16 | writes their scales, and rounds them       |
//! | `store`    | 1            | TMA stores of the bytes                     |
//!
//! They are persistent, and right on any grid of one axis. Blocks count from the start of each
//! sequence, so no scale serves two, and every scale is written, also where a slot has no block.

use tlx::*;

use super::scales::LEAST_SCALE;
use super::{SCALED_ROWS, packed};
use crate::problem::Side;
use crate::schedule::{Grid, div_rem};

/// The neighbouring elements of a row that one thread holds.
const HELD: usize = 64;

/// The tensors' ragged maps, and their sizes beside those of their [`Side`].
#[derive(Clone, Copy, Parameter, State)]
struct Tensors {
    x: Desc<bf16>,
    data: Desc<u8>,
    batch: I32,
    heads: I32,
    /// The extent of the scales' axis of blocks.
    blocks: I32,
}

/// FP8 with an `f32` scale for each block, contiguous `[batch, heads, blocks]`, which takes the
/// block's largest magnitude to the type's. The type is `e4m3`, or `e5m2` if `is_e5m2`.
///
/// If `rotates`, each row is first multiplied by signs that `seed` chooses, and then by the
/// orthonormal Hadamard matrix.
#[tlx::kernel]
pub fn quantise_fp8(
    head_dim: &usize,
    tensors: Tensors,
    side: Side,
    scales: Ptr<f32>,
    is_e5m2: Bool,
    rotates: Bool,
    seed: U32,
) {
    let head_dim = *head_dim;
    let signs = local_alloc::<bf16>([1, head_dim], replicas(head_dim));
    let largest_code = select(is_e5m2, val(e5m2::MAX), e4m3::MAX);
    let norm = select(rotates, val((head_dim as f32).sqrt().recip()), 1.0);
    let prepare = |id: usize| local_store(signs[id], random_signs(head_dim, seed).to());
    for_each_block(head_dim, tensors, side, prepare, |id, from, to, index| {
        let rows = load_rows(from, 8);
        let x = if rotates { hadamard((rows * local_load(signs[id])).to()) } else { rows.to() };
        let largest = x.abs().reshape([SCALED_ROWS * head_dim]).reduce_max(0).item();
        let scale = (largest * norm / largest_code).max(LEAST_SCALE);
        (scales + index).store(scale);
        let x = x * (norm / scale);
        if is_e5m2 {
            local_store(to, x.to::<e5m2>().bitcast());
        } else {
            local_store(to, x.to::<e4m3>().bitcast());
        }
    });
}

/// MXFP8 with packed scales along the head dim, along the sequence, or both; the others are null.
/// For both, each square of 32 by 32 has one scale, so that the data serves either way.
#[tlx::kernel]
pub fn quantise_mxfp8(
    tensors: Tensors,
    side: Side,
    head_dim_scales: Ptr<e8m0>,
    sequence_scales: Ptr<e8m0>,
) {
    let runs = packed::HEAD_DIM / packed::RUN;
    for_each_block(
        packed::HEAD_DIM,
        tensors,
        side,
        |_| (),
        |_, from, to, index| {
            let start = index.to::<i64>() * packed::BYTES;
            let (places, turned) =
                (packed::places(val(0), runs), packed::transposed_places(val(0), runs));
            if head_dim_scales.is_null() {
                let by_columns =
                    Layout::new().along(1, packed::HEAD_DIM / 2, 2).along(0, runs, packed::RUN);
                let x = require_layout(local_load(from), &by_columns).to::<f32>();
                let (data, scales) = to_mxfp8_block::<e4m3>(x.trans());
                local_store(to, data.trans().bitcast());
                (sequence_scales + start + places).store(scales);
            } else if sequence_scales.is_null() {
                let (data, scales) = to_mxfp8_block::<e4m3>(load_rows(from, packed::RUN).to());
                local_store(to, data.bitcast());
                (head_dim_scales + start + places).store(scales);
            } else {
                let (data, scales) =
                    to_mxfp8_32x32_block::<e4m3>(load_rows(from, packed::RUN).to());
                local_store(to, data.bitcast());
                (head_dim_scales + start + places).store(scales);
                (sequence_scales + start + turned).store(scales);
            }
        },
    );
}

/// The copies of the role `quantise`, which take turns. Fewer than 8 warps would not hide latencies.
fn replicas(head_dim: usize) -> usize {
    (2 * HELD / head_dim).max(1)
}

/// Starts the roles. `quantise` gets its replica's number, a block, room for its bytes, and the index of its scales.
#[tlx::device]
fn for_each_block(
    head_dim: usize,
    Tensors { x, data, batch, heads, blocks }: Tensors,
    side: Side,
    prepare: impl Fn(usize),
    quantise: impl Fn(usize, Smem<bf16>, Smem<u8>, I32),
) {
    export_constant("head_dim", head_dim);
    export_constant("tile_rows", SCALED_ROWS);
    let shape = [SCALED_ROWS, head_dim];
    let inputs = Ring::new(local_alloc(shape, 512 / head_dim), 1);
    let outputs = Ring::new(local_alloc(shape, 512 / head_dim), 1);
    let grid = Grid { side, batch, heads, rows: SCALED_ROWS, costs_rise: false };
    let every = |nth: usize, first: usize| {
        let (index, stride) = (program_id(0) + num_programs(0) * first, num_programs(0) * nth);
        Blocks { grid, blocks, index, stride }.each()
    };
    async_tasks(|| {
        async_task("load").warps(1).registers(40).run(|| {
            let mut inputs = inputs.producer();
            for block in every(1, 0) {
                inputs.load(x, block.at());
            }
        });
        let (warps, replicas) = (SCALED_ROWS * head_dim / HELD / 32, replicas(head_dim));
        async_task("quantise").warps(warps).replicate(replicas, |id| {
            let (mut inputs, mut outputs) = (inputs.consumer(), outputs.producer());
            prepare(id);
            (0..id).for_each(|_| _ = (inputs.claim(), outputs.claim()));
            for block in every(replicas, id) {
                let (from, to) = (inputs.wait(), outputs.acquire());
                quantise(id, *from, *to, block.scales());
                from.release();
                to.publish();
                (1..replicas).for_each(|_| _ = (inputs.claim(), outputs.claim()));
            }
        });
        async_task("store").warps(1).registers(40).run(|| {
            let mut outputs = outputs.consumer();
            for block in every(1, 0) {
                let at = block.at();
                outputs.wait().store(data, at);
            }
        });
    });
}

/// A CTA's blocks, from the one at `index` on. Heads go fastest, as they do in memory.
#[derive(Clone, Copy, State)]
struct Blocks {
    grid: Grid,
    blocks: I32,
    index: I32,
    stride: I32,
}

#[tlx::device]
impl Blocks {
    /// The place in the scales' `[batch, heads, blocks]`.
    fn place(self) -> [I32; 3] {
        let (outer, head) = div_rem(self.index, self.grid.heads);
        let (batch, block) = div_rem(outer, self.blocks);
        [batch, head, block]
    }

    fn scales(self) -> I32 {
        let [batch, head, block] = self.place();
        (batch * self.grid.heads + head) * self.blocks + block
    }

    fn at(self) -> Ragged {
        let (grid, [mut sequence, head, mut block]) = (self.grid, self.place());
        if grid.side.is_jagged() {
            sequence = grid.sequence_of(block);
            block -= grid.first_slot(sequence);
        }
        grid.side.span(sequence, grid.batch, head).at(block * SCALED_ROWS, 0)
    }
}

#[tlx::device]
impl DeviceIterator for Blocks {
    type Item = Self;

    fn has_item(&self) -> Bool {
        let Grid { side, batch, heads, .. } = self.grid;
        self.index < select(side.is_jagged(), 1, batch) * heads * self.blocks
    }

    fn item(&self) -> Self {
        *self
    }

    fn advance(&mut self) {
        self.index += self.stride;
    }
}

/// With a part of one row in each thread: the same part of `rows` rows, and then their next.
fn load_rows(block: Smem<bf16>, rows: usize) -> Tile<bf16> {
    let parts = block.shape()[1] / HELD;
    let layout =
        Layout::new().along(0, rows, 1).along(1, parts, HELD).along(0, SCALED_ROWS / rows, rows);
    require_layout(local_load(block), &layout)
}

/// 1 or -1 for each column, by the top bit of a hash.
fn random_signs(columns: usize, seed: U32) -> Tile<f32> {
    let mix = |x: Tile<u32>| (x ^ (x >> 16)) * 0x045d_9f3b;
    let hash = mix(mix(mix(arange(columns).to::<u32>() + seed * 256)));
    1.0 - (hash >> 31).to::<f32>().expand_dims(0) * 2.0
}

/// Multiplies each row by Sylvester's matrix of ones and minus ones.
fn hadamard(x: Tile<f32>) -> Tile<f32> {
    let (rows, columns) = (x.shape()[0], x.shape()[1]);
    (0..columns.ilog2()).map(|bit| 1 << bit).fold(x, |x, apart: usize| {
        let pairs = x.reshape([rows, columns / (2 * apart), 2, apart]);
        let mixed = if apart < HELD {
            let [a, b] = [0, 1].map(|at| pairs.slice([0, 0, at, 0], pairs.shape().with(2, 1)));
            concat(&[a + b, a - b], 2)
        } else {
            // The two lie in different threads, where a - b is their sum less twice b.
            pairs.mul_add(arange(2).to::<f32>().reshape([1, 1, 2, 1]) * -2.0, pairs.reduce_sum(2))
        };
        mixed.reshape([rows, columns])
    })
}
