//! The run of a tile's blocks that one CTA takes, and the mailbox through which its roles learn of it.

use tlx::*;

use crate::Problem;
use crate::cache::{Lengths, Stream, Vectors};
use crate::packing::Packing;
use crate::work::Work;

const MAILBOX_SLOTS: usize = 8;

#[derive(Clone, Copy, State)]
pub(super) struct Piece {
    /// Its entries go up from `lowest` to `last`, and may be none. `k.batch` is its row of the cache.
    pub work: Work,
    /// Those of its tile that get an output.
    pub rows: I32,
    pub first_cell: I32,
    pub descales: [F32; 2],
    /// The keys that the window shows any row, from the first to the end.
    pub seen: [I32; 2],
    /// Unless it is 0, the rows get NaN.
    pub fault: I32,
    pub part: Part,
}

/// Which of the pieces of its tile one is.
#[derive(Clone, Copy, State)]
pub(super) struct Part {
    pub index: I32,
    pub count: I32,
    /// Where the tile's partial results start, and its counters.
    pub first_partial: I32,
    pub first_counter: I32,
}

/// A piece whose blocks are known only as fractions of its tile's.
#[derive(Clone, Copy, State)]
pub(super) struct Draft {
    pub piece: Piece,
    /// The numerators of its start and of its end, and their denominator.
    pub bounds: [I32; 3],
}

/// Where some rows of a tile lie.
#[derive(Clone, Copy, State)]
pub(super) struct Place {
    pub outer: Tile<i32>,
    pub token: Tile<i32>,
    pub head: Tile<i32>,
    /// Whether the row is that of a query in use.
    pub attends: Tile<bool>,
}

#[tlx::device]
impl Piece {
    /// What follows the last piece.
    pub fn end(problem: Problem, packing: Packing) -> Self {
        let (mut work, zero) = (Work::end(problem), val(0));
        work.packed = Some(packing.by_query(zero).1);
        let part = Part { index: zero, count: zero, first_partial: zero, first_counter: zero };
        Self {
            work,
            rows: zero,
            first_cell: zero,
            descales: [val(1.0); 2],
            seen: [zero; 2],
            fault: zero,
            part,
        }
    }

    /// The first tile of a `run` of packed heads, before its lengths are known.
    pub fn of_heads(
        problem: Problem,
        packing: Packing,
        sequence: I32,
        [run, kv_head]: [I32; 2],
    ) -> Self {
        let mut piece = Self::end(problem, packing);
        let Work { out, k, .. } = &mut piece.work;
        (out.batch, out.head) =
            (select(problem.q.is_jagged(), 0, sequence.max(0)), run * packing.heads);
        k.head = kv_head;
        (piece.work.sequence, piece.work.first) = (sequence, val(0));
        piece
    }

    /// `lengths` are those of its sequence alone.
    pub fn with_lengths(mut self, lengths: Lengths) -> Self {
        let Lengths { query_offset, queries, row, key_offset, first_cell, keys, fault, .. } =
            lengths;
        let Work { out, k, .. } = &mut self.work;
        [out.end, out.len] = [query_offset + queries, queries].map(Tile::item);
        [k.batch, k.end, k.len] = [row, key_offset + keys, keys].map(Tile::item);
        Self { first_cell: first_cell.item(), fault: fault.item(), ..self }
    }

    pub fn entries(self) -> DeviceRange {
        self.work.lowest..self.work.last + 1
    }

    /// Its sequence, or the nearest one if it is padding.
    pub fn batch(self, problem: Problem) -> I32 {
        self.work.sequence.min(problem.batch - 1).max(0)
    }

    pub fn stream(self) -> Stream {
        Stream { row: self.work.k.batch, head: self.work.k.head, first_cell: self.first_cell }
    }

    /// Where these `rows` of its tile lie.
    pub fn locate(self, rows: Tile<i32>) -> Place {
        let (out, (member, query)) = (self.work.out, self.work.locate(rows));
        let query = self.work.first + query;
        let (outer, token) = (full([1, 1], out.batch), out.end - out.len + query);
        Place { outer, token, head: out.head + member, attends: query < out.len }
    }

    /// All that differs between pieces, but for the descales.
    fn words(&mut self) -> Vec<&mut I32> {
        let Self { work, rows, first_cell, descales: _, seen: [first_seen, end_seen], fault, part } =
            self;
        let Part { index, count, first_partial, first_counter } = part;
        let mut words = vec![
            rows,
            first_cell,
            first_seen,
            end_seen,
            fault,
            index,
            count,
            first_partial,
            first_counter,
        ];
        words.extend([&mut work.first, &mut work.lowest, &mut work.last, &mut work.sequence]);
        words.extend(work.out.words().into_iter().chain(work.k.words()));
        words.extend(work.packed.as_mut().map(|packed| &mut packed.member));
        words
    }
}

#[tlx::device]
impl Draft {
    /// The piece, if its tile visits the entries from `start` to `end`. Neighbours round their common bound alike.
    pub fn narrowed(self, (start, end): (I32, I32)) -> Piece {
        let (Self { mut piece, bounds: [from, to, whole] }, all) = (self, end - start);
        let ratio = all.to::<f32>() * whole.to::<f32>().recip();
        let [from, to] = [from, to].map(|bound| {
            let rounded = bound.to::<f32>().mul_add(ratio, 0.5).to::<i32>();
            start + select(bound < whole, rounded.min(all), all)
        });
        (piece.work.lowest, piece.work.last) = (from, to - 1);
        piece
    }
}

impl Place {
    /// Where the rows' vectors start in `tensor`.
    pub fn of<T: Element>(self, tensor: Vectors<T>) -> Tile<i64> {
        tensor.starts(self.outer, self.token, self.head)
    }
}

#[derive(Clone, Copy, State)]
pub(super) struct Mailbox {
    ring: Ring<Buffers<i32>>,
    problem: Problem,
    packing: Packing,
}

#[derive(State)]
pub(super) struct Sender {
    mailbox: Mailbox,
    slots: Producer<Buffers<i32>>,
}

#[derive(State)]
pub(super) struct Reader {
    mailbox: Mailbox,
    slots: Consumer<Buffers<i32>>,
}

/// The pieces that a role has yet to do.
#[derive(State)]
pub(super) struct Remaining {
    reader: Reader,
    piece: Piece,
}

#[tlx::device]
impl Mailbox {
    pub fn new(problem: Problem, packing: Packing, readers: usize) -> Self {
        let words = dry_run(|| Piece::end(problem, packing).words().len()) + 2;
        let slots = local_alloc([words.next_power_of_two()], MAILBOX_SLOTS);
        Self { ring: Ring::new(slots, readers), problem, packing }
    }

    pub fn sender(self) -> Sender {
        Sender { mailbox: self, slots: self.ring.producer() }
    }

    pub fn reader(self) -> Reader {
        Reader { mailbox: self, slots: self.ring.consumer() }
    }

    pub fn each(self) -> DeviceIter<Remaining> {
        let mut reader = self.reader();
        Remaining { piece: reader.next(), reader }.each()
    }

    /// Words that the role never uses are not read.
    fn receive(self, slot: Smem<i32>) -> Piece {
        let mut piece = Piece::end(self.problem, self.packing);
        let read = |at: usize| local_load(slot.slice([at], [1])).item();
        piece.descales = [0, 1].map(|at| read(at).bitcast());
        piece.words().into_iter().zip(2..).for_each(|(word, at)| *word = read(at));
        piece
    }
}

#[tlx::device]
impl Reader {
    /// The next piece, which stays the next.
    pub fn peek(&self) -> Piece {
        self.mailbox.receive(*self.slots.peek())
    }

    pub fn next(&mut self) -> Piece {
        let slot = self.slots.wait();
        let piece = self.mailbox.receive(*slot);
        slot.release();
        piece
    }
}

#[tlx::device]
impl Sender {
    pub fn send(&mut self, mut piece: Piece) {
        let (slot, descales) = (self.slots.acquire(), piece.descales.map(Val::bitcast::<i32>));
        let words = descales.into_iter().chain(piece.words().into_iter().map(|word| *word));
        words
            .enumerate()
            .for_each(|(at, word)| local_store(slot.slice([at], [1]), full([1], word)));
        slot.publish();
    }

    pub fn close(&mut self) {
        self.send(Piece::end(self.mailbox.problem, self.mailbox.packing));
    }
}

#[tlx::device]
impl DeviceIterator for Remaining {
    type Item = Piece;

    fn has_item(&self) -> Bool {
        self.piece.work.is_tile()
    }

    fn item(&self) -> Piece {
        self.piece
    }

    fn advance(&mut self) {
        self.piece = self.reader.next();
    }
}
