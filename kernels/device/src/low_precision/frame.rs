//! A head's centres and rotation in shared memory, and what they do to a block of rows.

use tlx::*;

use super::SCALED_ROWS;
use super::notes::{BlockNotes, CENTRES, Choices, Record, mix};

/// The neighbouring elements of a row that one thread holds.
pub(super) const HELD: usize = 64;

/// A row takes a centre unless that leaves its square so many times what it could be. So the rows of a
/// block mostly choose alike, which the passes take faster.
const LENIENCE: f32 = 2.0;

/// What a frame is filled with. Its words are loaded at once, before there is room for it.
#[derive(Clone, Copy, State)]
pub(super) struct Contents {
    record: Record,
    pub centres: I32,
    is_rotated: Bool,
    seed: U32,
}

impl Contents {
    /// With the centres that serve this `block` of the sequence.
    pub fn of(record: Record, block: I32) -> Self {
        Self { centres: record.centres_at(block), ..Self::of_all(record) }
    }

    pub fn of_all(record: Record) -> Self {
        Self {
            record,
            centres: record.centres(),
            is_rotated: record.is_rotated(),
            seed: record.seed(),
        }
    }
}

/// Room for two frames in each stage: a tensor's own, and that of its keys.
#[derive(Clone, Copy)]
pub(super) struct Frames {
    /// The random signs that go ahead of the Hadamard matrix, and then the centres.
    vectors: Buffers<bf16>,
    /// How many centres there are, and whether the head is rotated.
    numbers: Buffers<i32>,
}

#[derive(Clone, Copy)]
pub(super) struct Frame {
    all: Frames,
    index: I32,
}

#[tlx::device]
impl Frames {
    pub fn new(head_dim: usize, stages: usize) -> Self {
        let vectors = local_alloc([1, head_dim], 2 * stages * (CENTRES + 1));
        Self { vectors, numbers: local_alloc([2], 2 * stages) }
    }

    pub fn at(self, stage: I32) -> [Frame; 2] {
        [stage * 2, stage * 2 + 1].map(|index| Frame { all: self, index })
    }
}

#[tlx::device]
impl Frame {
    pub fn fill(self, Contents { record, centres, is_rotated, seed }: Contents) {
        let columns = arange(self.all.vectors.shape()[1]).expand_dims(0);
        local_store(
            self.all.numbers[self.index],
            select(arange(2).eq(0), centres, is_rotated.to::<i32>()),
        );
        if is_rotated {
            let hashes = mix(mix(mix(columns.to::<u32>() + seed * 256)));
            local_store(self.vector(val(0)), (1.0 - (hashes >> 31).to::<f32>() * 2.0).to());
        }
        for choice in 1..=centres {
            local_store(self.vector(choice), record.centre(choice, columns).to());
        }
    }

    /// This one if it `applies`, and else the `other`.
    pub fn or(self, other: Self, applies: Bool) -> Self {
        Self { index: select(applies, self.index, other.index), ..self }
    }

    pub fn centres(self) -> I32 {
        self.number(0)
    }

    pub fn is_rotated(self) -> Bool {
        self.number(1) > 0
    }

    /// The orthonormal rotation is this times what [`Self::rotate`] and [`Self::rotate_back`] do.
    pub fn norm(self) -> F32 {
        let head_dim = self.all.vectors.shape()[1];
        select(self.is_rotated(), val((head_dim as f32).sqrt().recip()), 1.0)
    }

    pub fn rotate<T: Float>(self, x: Tile<T>) -> Tile<f32> {
        if self.is_rotated() { hadamard((x * self.load(val(0)).to::<T>()).to()) } else { x.to() }
    }

    pub fn rotate_back(self, x: Tile<f32>) -> Tile<f32> {
        if self.is_rotated() { hadamard(x) * self.load(val(0)).to::<f32>() } else { x }
    }

    /// Takes off each row of `x` the centre that suits it, if one does, and notes the choices. The
    /// sequence has `length` rows from the first on.
    pub fn centre(
        self,
        mut x: Tile<bf16>,
        length: I32,
        notes: BlockNotes,
    ) -> (Tile<bf16>, Choices) {
        let mut made = Choices::uncentred();
        if self.centres() > 0 {
            let square = |x: Tile<bf16>| (x * x).reduce_sum(1).to::<f32>();
            let (mut least, mut choices) = (square(x), zeros::<i32>([SCALED_ROWS, 1]));
            for choice in 1..=self.centres() {
                let left = square(x - self.load(choice));
                (choices, least) =
                    (select(left < least * LENIENCE, choice, choices), least.min(left));
            }
            x = self.add_centres(x, choices, val(-1.0));
            notes.write_choices(Some(choices));
            let bits = select(rows() < length, full([1, 1], 1) << choices, 0);
            made = Choices(reduce(bits, 0, |a: I32, b: I32| a | b).item());
        } else {
            notes.write_choices(None);
        }
        (x, made)
    }

    /// Adds to each row the centre that it has chosen, times a `sign`.
    pub fn add_centres<T: Float>(self, mut x: Tile<T>, choices: Tile<i32>, sign: F32) -> Tile<T> {
        for choice in 1..=self.centres() {
            x = self
                .load(choice)
                .to::<T>()
                .mul_add(select(choices.eq(choice), sign, 0.0).to::<T>(), x);
        }
        x
    }

    /// Notes the product of each row that `x` gives with each centre.
    pub fn write_shifts(self, x: impl Fn() -> Tile<f32>, notes: BlockNotes) {
        for choice in 1..=self.centres() {
            let products = x() * self.load(choice).to::<f32>();
            notes.shifts(full([1, 1], choice), rows()).store(products.reduce_sum(1).bitcast());
        }
    }

    fn load(self, index: I32) -> Tile<bf16> {
        local_load(self.vector(index))
    }

    fn vector(self, index: I32) -> Smem<bf16> {
        self.all.vectors[self.index * (CENTRES + 1) + index]
    }

    fn number(self, at: usize) -> I32 {
        local_load(self.all.numbers[self.index].slice([at], [1])).item()
    }
}

/// The numbers of a block's rows, as a column.
pub(super) fn rows() -> Tile<i32> {
    arange(SCALED_ROWS).expand_dims(1)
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
