//! The pipeline that converts tensors, 128 rows of one head at a time.
//!
//! | Role      | Warps         | Work                                      |
//! |-----------|---------------|-------------------------------------------|
//! | `load`    | 1             | TMA loads of the blocks                   |
//! | `look_up` | 1             | what the records say of each              |
//! | `convert` | head dim / 16 | what the kernel is for                    |
//! | `store`   | 1             | TMA stores of the results                 |
//!
//! It is persistent, and right on any grid of one axis. Blocks count from the start of each sequence,
//! so no scale serves two, and every slot for a scale is visited, also where it has no block.

use tlx::*;

use super::SCALED_ROWS;
use super::frame::{Contents, Frame, Frames, HELD};
use super::notes::{BlockNotes, Choices, Notes, Record, seal};
use crate::problem::{Side, Span};
use crate::schedule::{Grid, div_rem};

/// The sizes of a tensor and of its scales.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct Extents {
    pub batch: I32,
    pub heads: I32,
    /// The slots for blocks along the scales' last axis.
    pub blocks: I32,
}

/// The notes of a tensor, and of the keys that its rows are to be multiplied with.
#[derive(Clone, Copy, Parameter, State)]
pub(super) struct BothNotes {
    pub own: Notes,
    pub keys: Notes,
    /// The tensor's heads for each of the keys'.
    group: I32,
}

impl BothNotes {
    pub fn of_keys(self, sequence: I32, batch: I32, head: I32) -> Record {
        self.keys.record(sequence, batch, div_rem(head, self.group).0)
    }
}

/// One of the tensors that a launch converts.
#[derive(Clone, Copy, State)]
pub(super) struct Subject {
    pub side: Side,
    pub extents: Extents,
    pub notes: BothNotes,
}

/// A block, as the role `convert` gets it.
#[derive(Clone, Copy)]
pub(super) struct Block<T: Element> {
    data: Smem<T>,
    pub own: Frame,
    pub keys: Frame,
    /// What `find` gave, how many rows its sequence has from here on, its seal, and whether it is drowned.
    numbers: Smem<i32>,
    /// Those of its scale in the scales' `[batch, heads, blocks]`.
    pub indices: [I32; 3],
    /// Which of the tensors it belongs to.
    pub tensor: I32,
}

#[tlx::device]
impl<T: Element> Block<T> {
    pub fn rows(self, together: usize) -> Tile<T> {
        load_rows(self.data, together)
    }

    pub fn in_layout(self, layout: &Layout) -> Tile<T> {
        require_layout(local_load(self.data), layout)
    }

    pub fn found(self) -> F32 {
        self.number(0).bitcast()
    }

    pub fn length(self) -> I32 {
        self.number(1)
    }

    pub fn write_summary(self, notes: BlockNotes, choices: Choices) {
        notes.write_summary(choices, self.number(2), self.number(3) > 0);
    }

    fn number(self, at: usize) -> I32 {
        local_load(self.numbers.slice([at], [1])).item()
    }
}

/// With a part of one row in each thread: the same part of rows that lie `together`, and then their next.
pub(super) fn load_rows<T: Element>(block: Smem<T>, together: usize) -> Tile<T> {
    let layout = Layout::new().along(0, together, 1).along(1, block.shape()[1] / HELD, HELD);
    require_layout(local_load(block), &layout.along(0, SCALED_ROWS / together, together))
}

/// Those that hold a block so.
pub(super) fn warps(head_dim: usize) -> usize {
    SCALED_ROWS * head_dim / HELD / 32
}

/// Starts the roles, which take the blocks of one tensor after those of the last. `find` looks a number
/// up for each block, and `convert` fills the room for its result.
#[tlx::device]
pub(super) fn for_each_block<T: Element, U: Element>(
    head_dim: usize,
    maps: &[(Desc<T>, Desc<U>)],
    subjects: &[Subject],
    find: impl Fn(Place) -> F32,
    convert: impl Fn(Block<T>, Smem<U>),
) {
    export_constant("head_dim", head_dim);
    export_constant("tile_rows", SCALED_ROWS);
    let (shape, stages) = ([SCALED_ROWS, head_dim], 512 / head_dim);
    let inputs = Ring::with_producers(local_alloc(shape, stages), 2, 1);
    let outputs = Ring::new(local_alloc(shape, stages), 1);
    let frames = Frames::new(head_dim, stages);
    let numbers = local_alloc::<i32>([4], stages);
    let every = |stride: usize, first: usize| {
        gdc_wait();
        let slots = subjects.iter().fold(val(0), |sum, it| sum + it.slots());
        (program_id(0) + num_programs(0) * first..slots).step_by(num_programs(0) * stride)
    };
    async_tasks(|| {
        async_task("load").warps(1).registers(56).run(|| {
            let mut inputs = inputs.producer();
            for index in every(1, 0) {
                let (tensor, slot) = Slot::among(subjects, index);
                let Place { span, row, .. } = slot.locate();
                for (number, &(from, _)) in maps.iter().enumerate() {
                    if tensor == number {
                        inputs.load(from, span.at(row, 0));
                    }
                }
            }
            gdc_launch_dependents();
        });
        async_task("look_up").warps(1).registers(56).run(|| {
            let mut inputs = inputs.producer();
            for index in every(1, 0) {
                let (tensor, slot) = Slot::among(subjects, index);
                let Subject { extents, notes, .. } = nth(subjects, tensor);
                let place @ Place { sequence, span, row } = slot.locate();
                let own = notes.own.record(sequence, extents.batch, span.head);
                let keys = notes.of_keys(sequence, extents.batch, span.head);
                let (block, at) = (row / SCALED_ROWS, arange(4));
                let rest =
                    [span.len - row, seal(span, keys.fingerprint()), own.is_drowned_at(block).to()];
                let put = |all, (index, word): (usize, I32)| select(at.eq(index), word, all);
                let found = (1..).zip(rest).fold(full([4], find(place).bitcast::<i32>()), put);
                let contents = [Contents::of(own, block), Contents::of_all(keys)];
                let slot = inputs.acquire();
                frames.at(slot.index()).into_iter().zip(contents).for_each(|(to, it)| to.fill(it));
                local_store(numbers[slot.index()], found);
                slot.publish();
            }
        });
        // Fewer than 8 warps would not hide latencies, so copies of the role take turns.
        let replicas = (2 * HELD / head_dim).max(1);
        async_task("convert").warps(warps(head_dim)).replicate(replicas, |id| {
            let (mut inputs, mut outputs) = (inputs.consumer(), outputs.producer());
            (0..id).for_each(|_| _ = (inputs.claim(), outputs.claim()));
            for index in every(replicas, id) {
                let (tensor, slot) = Slot::among(subjects, index);
                let (from, to) = (inputs.wait(), outputs.acquire());
                let [own, keys] = frames.at(from.index());
                let (numbers, indices) = (numbers[from.index()], slot.indices());
                convert(Block { data: *from, own, keys, numbers, indices, tensor }, *to);
                from.release();
                to.publish();
                (1..replicas).for_each(|_| _ = (inputs.claim(), outputs.claim()));
            }
        });
        async_task("store").warps(1).registers(56).run(|| {
            let mut outputs = outputs.consumer();
            for index in every(1, 0) {
                let (tensor, slot) = Slot::among(subjects, index);
                let Place { span, row, .. } = slot.locate();
                for (number, &(_, to)) in maps.iter().enumerate() {
                    if tensor == number {
                        outputs.wait().store(to, span.at(row, 0));
                    }
                }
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

/// The slot for a block's scale, by its `index` in a tensor. Heads go fastest, as they do in memory.
#[derive(Clone, Copy, State)]
pub(super) struct Slot {
    pub side: Side,
    pub extents: Extents,
    pub index: I32,
}

#[tlx::device]
impl Slot {
    /// Which tensor has the slot with this `index` among all of theirs, and that slot.
    fn among(subjects: &[Subject], mut index: I32) -> (I32, Self) {
        let mut tensor = val(0);
        for (number, subject) in subjects[..subjects.len() - 1].iter().enumerate() {
            if (tensor == number) & (index >= subject.slots()) {
                (tensor, index) = (tensor + 1, index - subject.slots());
            }
        }
        let Subject { side, extents, .. } = nth(subjects, tensor);
        (tensor, Self { side, extents, index })
    }

    pub fn locate(self) -> Place {
        let (Self { side, extents, .. }, [mut sequence, head, mut block]) = (self, self.indices());
        let Extents { batch, heads, .. } = extents;
        let grid = Grid { side, batch, heads, rows: SCALED_ROWS, costs_rise: false };
        if side.is_jagged() {
            sequence = grid.sequence_of(block);
            block -= grid.first_slot(sequence);
        }
        Place { sequence, span: side.span(sequence, batch, head), row: block * SCALED_ROWS }
    }

    /// Its indices in the scales' `[batch, heads, blocks]`.
    fn indices(self) -> [I32; 3] {
        let (outer, head) = div_rem(self.index, self.extents.heads);
        let (batch, block) = div_rem(outer, self.extents.blocks);
        [batch, head, block]
    }
}

impl Subject {
    fn slots(self) -> I32 {
        let Extents { batch, heads, blocks } = self.extents;
        select(self.side.is_jagged(), 1, batch) * heads * blocks
    }
}

/// `all[index]`, for an index that only the device knows.
#[tlx::device]
pub(super) fn nth<S: State + Copy>(all: &[S], index: I32) -> S {
    let mut chosen = all[0];
    for (number, &other) in all.iter().enumerate().skip(1) {
        if index == number {
            chosen = other;
        }
    }
    chosen
}
