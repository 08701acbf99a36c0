//! Keys and values in a cache: where each lies, how blocks of them are loaded, and how new ones are added.
//!
//! A cache is a pool of *pages*, each with a *cell* for so many tokens. A sequence has a *row* of the
//! table, which lists its pages. Without a table the row is itself the one page, so dense and jagged
//! tensors are caches too.

mod append;
mod lengths;
mod pages;
mod served;
mod vectors;

use tlx::*;

pub use append::append;
pub(crate) use lengths::{Bounds, Fault, Lengths, complaint};
use pages::Cells;
pub(crate) use pages::Pages;
pub(crate) use served::Served;
pub(crate) use vectors::{LINE_BYTES, NO_VECTOR, Vectors, by_lane};

/// The keys that a warp looks up at once.
const LANES: usize = 32;

/// The launch arguments of a cache whose elements are `C`.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct Cache<C: Element> {
    /// Both pools are `[pages, cells, heads, width]`.
    pub k: Vectors<C>,
    pub v: Vectors<C>,
    pub pages: Pages,
    /// What the elements of K, and those of V, are multiplied by.
    descales: [Descales; 2],
}

/// `[batch, kv_heads]`, or null for 1.
#[derive(Clone, Copy, Parameter, State)]
struct Descales {
    data: Ptr<f32>,
    strides: [I64; 2],
}

/// The keys of one head of a sequence.
#[derive(Clone, Copy, State)]
pub(crate) struct Stream {
    pub row: I32,
    pub head: I32,
    /// The cell of key 0, counted through the row's pages.
    pub first_cell: I32,
}

/// A block of keys that has been looked up.
#[derive(State)]
pub(crate) struct Block {
    head: I32,
    runs: Vec<Cells>,
    /// Whether none of its keys is left out.
    is_whole: Bool,
    /// Whether a page of it is not one of the pool's.
    pub is_lost: Bool,
}

impl Block {
    /// Where some of its `cells` start in a `pool`, or -1.
    fn starts<C: Element>(&self, pool: Vectors<C>, cells: Cells) -> Tile<i64> {
        select(
            cells.is_found,
            pool.starts(cells.page, cells.cell, full([1, 1], self.head)),
            NO_VECTOR,
        )
    }

    /// Where TMA finds it, if all its keys lie in one page. It is clipped after the last that was found.
    pub fn in_page(&self) -> Ragged {
        let [Cells { page, cell, is_found, .. }] = self.runs[..] else {
            panic!("a box has at most {LANES} keys");
        };
        let keys = arange(cell.shape()[0]).expand_dims(1);
        let [page, end, len] =
            [page, cell + 1, keys + 1].map(|it| select(is_found, it, 0).reduce_max(0).item());
        Ragged::new((page, self.head), end, len)
    }
}

#[tlx::device]
impl<C: Element> Cache<C> {
    /// Those of K and of V, for a sequence of the batch.
    pub fn descales<K: Kind<With<Scalar> = K> + Kind<With<K> = K>>(
        self,
        sequence: I32,
        head: Value<i32, K>,
    ) -> [Value<f32, K>; 2]
    where
        Scalar: Kind<With<K> = K>,
    {
        self.descales.map(|Descales { data, strides }| {
            let at = data + sequence.to::<i64>() * strides[0] + head.to::<i64>() * strides[1];
            at.load_masked(!data.is_null(), 1.0)
        })
    }

    /// One warp finds the `count` keys from `first` on, and complains of a page that the pool lacks.
    /// It leaves out those outside `start..end`, whose pages a server may have given away.
    pub fn look_up(
        self,
        stream: Stream,
        (first, count): (I32, usize),
        [start, end]: [I32; 2],
    ) -> Block {
        let runs = Vec::from_iter((0..count).step_by(LANES).map(|run| {
            let keys = by_lane(first + run + arange(count.min(LANES)).expand_dims(1));
            self.pages.locate(stream.row, stream.first_cell + keys, (keys >= start) & (keys < end))
        }));
        let lost = runs.iter().map(|run| run.is_lost).reduce(|a, b| a | b).expect("it has keys");
        let is_whole = (first >= start) & (first + count <= end);
        Block { head: stream.head, runs, is_whole, is_lost: self.pages.complain(lost, stream.row) }
    }

    /// Starts copying a `block` to rows that each have a value, and then a key.
    pub fn copy_rows(self, block: &Block, to: Smem<C>, value_dim: usize) {
        self.copy(self.k, block, subslice(to, value_dim, to.shape()[1] - value_dim));
        self.copy(self.v, block, subslice(to, 0, value_dim));
    }

    /// Starts copying a `block` of one of the pools. Keys that were left out are zeros, and a block
    /// with a lost page is NaN.
    pub fn copy(self, pool: Vectors<C>, block: &Block, to: Smem<C>) {
        let [count, width] = [0, 1].map(|axis| to.shape()[axis]);
        if block.is_lost {
            local_store(to, val::<f32>(f32::NAN).to::<C>().broadcast_to([count, width]));
        } else {
            for (run, cells) in block.runs.iter().enumerate() {
                let view = to.slice([run * LANES, 0], [count.min(LANES), width]);
                let starts = (block.starts(pool, *cells), block.is_whole);
                pool.copy(starts, view, EvictionPolicy::EvictFirst);
            }
        }
    }
}
