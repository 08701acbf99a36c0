//! A block's arithmetic a few columns at a time, for a variant that needs the registers.

use std::array;

use tlx::*;

use super::probs::Probs;
use crate::Variant;
use crate::mask::Mask;
use crate::registers::Thrift;

/// The columns of a slice, and of the narrowest. Dropout draws for whole slices.
const COLUMNS: [usize; 2] = [16, 8];

/// One of `count` equal runs of a block's columns.
#[derive(Clone, Copy)]
pub(super) struct Slice {
    index: I32,
    /// The same, if the build knows it.
    known: Option<usize>,
    count: usize,
}

#[tlx::device]
impl<V: Variant> Mask<V> {
    /// Weighs a `block` of `width` columns a slice at a time, and joins what `finish` makes of each.
    /// `read` gives a slice's products and shifts.
    ///
    /// The leanest way is a loop, in which ptxas can neither overlap the slices nor keep what they share.
    pub(super) fn in_slices<T: Half, const N: usize>(
        self,
        (block, width, thrift): (I32, usize, Thrift),
        read: impl Fn(Slice) -> (Tile<f32>, Tile<f32>),
        finish: impl Fn(Slice, Probs<T>) -> [Tile<T>; N],
    ) -> [Tile<T>; N] {
        let columns = COLUMNS[usize::from(thrift == Thrift::Leanest && !self.rules.features.drops)];
        let count = width / columns;
        let weigh = |mask: Self, index: I32, known: Option<usize>| {
            let slice = Slice { index, known, count };
            let (products, shifts) = read(slice);
            // Otherwise this arithmetic would sink below the later slices, and keep its operands.
            finish(slice, mask.weigh(products, block * count + index, || shifts, 0)).map(opaque)
        };
        if thrift < Thrift::Leanest || count == 1 {
            let all = Vec::from_iter((0..count).map(|index| weigh(self, val(index), Some(index))));
            return array::from_fn(|i| concat(&Vec::from_iter(all.iter().map(|it| it[i])), 1));
        }
        let mut all = [zeros([self.rows, width]); N];
        for index in val(0)..opaque(val(count)) {
            let last = weigh(self.without_invariants(), index, None);
            // Registers have no run-time index, so the earlier slices move up.
            let earlier = |i: usize| (1..count).map(move |at| part(all[i], at, count));
            all = array::from_fn(|i| concat(&Vec::from_iter(earlier(i).chain([last[i]])), 1));
        }
        all
    }
}

#[tlx::device]
impl Slice {
    pub fn of(self, tile: Tile<f32>) -> Tile<f32> {
        self.branch(0, &|at| part(tile, at, self.count))
    }

    /// Its part of a `block` that has a row for each column.
    pub fn rows<T: Half>(self, block: Smem<T>) -> Smem<T> {
        block.part(0, self.count, self.index)
    }

    pub fn load<M: Memory>(self, view: View<f32, M>) -> Tile<f32> {
        let columns = view.shape()[1] / self.count;
        let load = |at: usize| local_load(subslice(view, at * columns, columns));
        // LLVM would join the branches' loads, and keep a register for each one's address.
        self.known.map_or_else(|| self.branch(0, &|at| opaque(load(at))), load)
    }

    pub fn store<T: Half>(self, view: Smem<T>, tile: Tile<T>) {
        let columns = view.shape()[1] / self.count;
        self.branch(0, &|at| local_store(subslice(view, at * columns, columns), tile));
    }

    /// Calls `with` on its index, which is `least` or more.
    fn branch<R: State>(self, least: usize, with: &impl Fn(usize) -> R) -> R {
        if let Some(index) = self.known.or((least + 1 == self.count).then_some(least)) {
            return with(index);
        }
        if self.index == least { with(least) } else { self.branch(least + 1, with) }
    }
}

fn part<T: Element>(tile: Tile<T>, index: usize, count: usize) -> Tile<T> {
    let columns = tile.shape()[1] / count;
    tile.slice([0, index * columns], tile.shape().with(1, columns))
}
