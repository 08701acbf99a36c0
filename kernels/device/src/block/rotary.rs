//! Rotary position embedding.

use tlx::*;

/// The launch arguments that say what is rotated, and how.
#[derive(Clone, Copy, Parameter)]
pub(super) struct Rotary<T: Half> {
    /// A row for each token, of sines and then cosines. Any map serves if nothing is rotated.
    pub sinu_pos: Desc<T>,
    /// Whether Q and K are rotated.
    pub rotates: Bool,
    /// Whether V is too.
    pub rotates_v: Bool,
    /// Whether a pair is two neighbours, and not one element of each half.
    interleaved: Bool,
}

/// The pairs of all rows that are rotated at once, which bounds the registers that it takes.
pub(super) const PAIRS: usize = 2048;

/// Gives the part of a tile that starts at a column and has a shape.
pub(super) trait Read: Fn(usize, [usize; 2]) -> Tile<f32> + Copy {}

impl<F: Fn(usize, [usize; 2]) -> Tile<f32> + Copy> Read for F {}

#[tlx::device]
impl<T: Half> Rotary<T> {
    /// Writes an input's gradient, given that of the input as it was used. It is rounded once.
    pub fn turn_back(self, gradient: impl Read, table: Smem<T>, to: Smem<T>, was_rotated: Bool) {
        if was_rotated {
            self.turn(&[(gradient, to)], table, PAIRS, true);
        } else {
            round(gradient, to);
        }
    }

    /// Writes each tile to its buffer, rotated forwards or back. All share one reading of the table,
    /// for so many pairs `at_once`.
    pub fn turn(self, tiles: &[(impl Read, Smem<T>)], table: Smem<T>, at_once: usize, back: bool) {
        let (rows, half) = (table.shape()[0], table.shape()[1] / 2);
        let pairs = at_once / rows;
        // A load cannot pass a store to shared memory, so all of a turn's come first.
        let turn = |pair: usize, read: Vec<(Tile<f32>, Tile<f32>)>| {
            let columns = [pair, half + pair].map(|at| table.slice([0, at], [rows, pairs]));
            let [sin, cos] = columns.map(|view| local_load(view).to::<f32>());
            let sin = if back { -sin } else { sin };
            let turned = read
                .into_iter()
                .map(move |(a, b)| (a.mul_add(cos, -(b * sin)), b.mul_add(cos, a * sin)));
            turned.zip(tiles.iter().map(|&(_, to)| to))
        };
        let write = |to: Smem<T>, column, tile: Tile<f32>| {
            local_store(to.slice([0, column], tile.shape()), tile.to())
        };
        if self.interleaved {
            for pair in (0..half).step_by(pairs) {
                let read =
                    tiles.iter().map(|(read, _)| read(2 * pair, [rows, 2 * pairs]).deinterleave());
                turn(pair, read.collect())
                    .for_each(|((a, b), to)| write(to, 2 * pair, interleave(a, b)));
            }
        } else {
            for pair in (0..half).step_by(pairs) {
                let read = tiles
                    .iter()
                    .map(|(read, _)| (read(pair, [rows, pairs]), read(half + pair, [rows, pairs])));
                turn(pair, read.collect()).for_each(|((a, b), to)| {
                    write(to, pair, a);
                    write(to, half + pair, b);
                });
            }
        }
    }
}

/// Writes a tile as it is.
pub(super) fn round<T: Half>(read: impl Read, to: Smem<T>) {
    let shape = [to.shape()[0], 2 * PAIRS / to.shape()[0]];
    for column in (0..to.shape()[1]).step_by(shape[1]) {
        local_store(to.slice([0, column], shape), read(column, shape).to());
    }
}
