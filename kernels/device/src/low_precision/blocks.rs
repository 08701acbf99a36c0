//! The pipeline that converts a tensor, 128 rows of one head at a time.
//!
//! | Role      | Warps         | Work                                      |
//! |-----------|---------------|-------------------------------------------|
//! | `load`    | 1             | TMA loads of the blocks, with their notes |
//! | `convert` | head dim / 16 | what the kernel is for                    |
//! | `store`   | 1             | TMA stores of the results                 |
//!
//! It is persistent, and right on any grid of one axis. Blocks count from the start of each sequence,
//! so no scale serves two, and every slot for a scale is visited, also where it has no block.

use tlx::*;

use super::SCALED_ROWS;
use super::notes::Notes;
use crate::problem::{Side, Span};
use crate::schedule::{Grid, div_rem};

/// The neighbouring elements of a row that one thread holds.
const HELD: usize = 64;

/// The sizes of a tensor and of its scales.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Extents {
    pub batch: I32,
    pub heads: I32,
    /// The slots for blocks along the scales' last axis.
    blocks: I32,
}

/// A block, as the role `convert` gets it.
#[derive(Clone, Copy)]
pub(super) struct Block<T: Element> {
    data: Smem<T>,
    centre: Smem<bf16>,
    signs: Smem<bf16>,
    /// What `find` gave, how many rows its sequence has from here on, and whether it is rotated.
    numbers: Smem<f32>,
    place: Blocks,
}

#[tlx::device]
impl<T: Element> Block<T> {
    /// With a part of one row in each thread: the same part of `rows` rows, and then their next.
    pub fn rows(self, rows: usize) -> Tile<T> {
        let parts = self.data.shape()[1] / HELD;
        let layout = Layout::new().along(0, rows, 1).along(1, parts, HELD);
        self.in_layout(&layout.along(0, SCALED_ROWS / rows, rows))
    }

    pub fn in_layout(self, layout: &Layout) -> Tile<T> {
        require_layout(local_load(self.data), layout)
    }

    pub fn centre(self) -> Tile<bf16> {
        local_load(self.centre)
    }

    pub fn signs(self) -> Tile<bf16> {
        local_load(self.signs)
    }

    pub fn found(self) -> F32 {
        self.number(0)
    }

    pub fn is_rotated(self) -> Bool {
        self.number(2) > 0.0
    }

    fn number(self, at: usize) -> F32 {
        local_load(self.numbers.slice([at], [1])).item()
    }

    /// The index of its scales, if each head has `stride` of them.
    pub fn scales(self, stride: I32) -> I32 {
        let [batch, head, block] = self.place.indices();
        (batch * self.place.grid.heads + head) * stride + block
    }
}

#[tlx::device]
impl Block<bf16> {
    /// [`Self::rows`] less the centre. Those past the sequence's end stay zeros.
    pub fn centred_rows(self, rows: usize) -> Tile<bf16> {
        let exists = arange(SCALED_ROWS).expand_dims(1).to::<f32>() < self.number(1);
        let sign = select(exists, full([SCALED_ROWS, 1], -1.0), 0.0).to::<bf16>();
        self.centre().mul_add(sign, self.rows(rows))
    }
}

/// Starts the roles. `find` looks a number up for each block, and `convert` fills the room for its
/// result.
#[tlx::device]
pub(super) fn for_each_block<T: Element, U: Element>(
    head_dim: usize,
    (from, to): (Desc<T>, Desc<U>),
    (side, extents, notes): (Side, Extents, Notes),
    find: impl Fn(Place) -> F32,
    convert: impl Fn(Block<T>, Smem<U>),
) {
    export_constant("head_dim", head_dim);
    export_constant("tile_rows", SCALED_ROWS);
    let (shape, stages) = ([SCALED_ROWS, head_dim], 512 / head_dim);
    let inputs = Ring::new(local_alloc(shape, stages), 1);
    let outputs = Ring::new(local_alloc(shape, stages), 1);
    let centres = local_alloc::<bf16>([1, head_dim], stages);
    let signs = local_alloc::<bf16>([1, head_dim], stages);
    let numbers = local_alloc::<f32>([4], stages);
    let every = |nth: usize, first: usize| Blocks::new(side, extents, nth, first).each();
    async_tasks(|| {
        async_task("load").warps(1).registers(56).run(|| {
            let (mut inputs, columns) = (inputs.producer(), arange(head_dim).expand_dims(0));
            for place in every(1, 0) {
                let place @ Place { sequence, span, row } = place.locate();
                let record = notes.of(sequence, extents.batch, span.head);
                let vectors = [record.centre(columns), record.signs(columns)];
                let rest = select(arange(4).eq(1), span.len - row, record.is_rotated().to::<i32>());
                let found = select(arange(4).eq(0), find(place), rest.to::<f32>());
                let slot = inputs.acquire();
                local_store(centres[slot.index()], vectors[0].to());
                local_store(signs[slot.index()], vectors[1].to());
                local_store(numbers[slot.index()], found);
                slot.load(from, span.at(row, 0));
            }
        });
        // Fewer than 8 warps would not hide latencies, so copies of the role take turns.
        let (warps, replicas) = (SCALED_ROWS * head_dim / HELD / 32, (2 * HELD / head_dim).max(1));
        async_task("convert").warps(warps).replicate(replicas, |id| {
            let (mut inputs, mut outputs) = (inputs.consumer(), outputs.producer());
            (0..id).for_each(|_| _ = (inputs.claim(), outputs.claim()));
            for place in every(replicas, id) {
                let (from, to) = (inputs.wait(), outputs.acquire());
                let (centre, signs) = (centres[from.index()], signs[from.index()]);
                let numbers = numbers[from.index()];
                convert(Block { data: *from, centre, signs, numbers, place }, *to);
                from.release();
                to.publish();
                (1..replicas).for_each(|_| _ = (inputs.claim(), outputs.claim()));
            }
        });
        async_task("store").warps(1).registers(56).run(|| {
            let mut outputs = outputs.consumer();
            for place in every(1, 0) {
                let Place { span, row, .. } = place.locate();
                outputs.wait().store(to, span.at(row, 0));
            }
        });
    });
}

/// Where a block lies.
#[derive(Clone, Copy, State)]
pub(super) struct Place {
    pub sequence: I32,
    pub span: Span,
    pub row: I32,
}

/// A CTA's blocks, from the one at `index` on. Heads go fastest, as they do in memory.
#[derive(Clone, Copy, State)]
pub(super) struct Blocks {
    grid: Grid,
    blocks: I32,
    index: I32,
    stride: I32,
}

#[tlx::device]
impl Blocks {
    /// Every `nth` of this CTA's, from its `first` on.
    pub fn new(side: Side, extents: Extents, nth: usize, first: usize) -> Self {
        let Extents { batch, heads, blocks } = extents;
        let grid = Grid { side, batch, heads, rows: SCALED_ROWS, costs_rise: false };
        let (index, stride) = (program_id(0) + num_programs(0) * first, num_programs(0) * nth);
        Self { grid, blocks, index, stride }
    }

    pub fn locate(self) -> Place {
        let (grid, [mut sequence, head, mut block]) = (self.grid, self.indices());
        if grid.side.is_jagged() {
            sequence = grid.sequence_of(block);
            block -= grid.first_slot(sequence);
        }
        let span = grid.side.span(sequence, grid.batch, head);
        Place { sequence, span, row: block * SCALED_ROWS }
    }

    /// The indices of its scale in the scales' `[batch, heads, blocks]`.
    fn indices(self) -> [I32; 3] {
        let (outer, head) = div_rem(self.index, self.grid.heads);
        let (batch, block) = div_rem(outer, self.blocks);
        [batch, head, block]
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

/// Multiplies each row by Sylvester's matrix of ones and minus ones.
pub(super) fn hadamard(x: Tile<f32>) -> Tile<f32> {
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
