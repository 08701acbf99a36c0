//! Tensors of any type as rows of 16-bit words, for the kernels that only rare calls need.

use tlx::*;

/// The columns of a tile.
pub(crate) const WORDS: usize = 64;
/// The rows that a CTA of [`change_sign`] takes.
const ROWS: usize = 32;

/// A tensor of `[batch, heads, rows, words]`.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct Strided {
    data: Ptr<u16>,
    /// The strides of the first three axes.
    strides: [I64; 3],
    pub heads: I32,
    pub words: I32,
}

#[tlx::device]
impl Strided {
    /// The tile of this `height` that starts at a place, and which of it lies within the words and
    /// before row `end`.
    pub fn tile(
        self,
        place: (I32, I32, I32, I32),
        height: usize,
        end: I32,
    ) -> (PtrTile<u16>, Tile<bool>) {
        self.part(place, [height, WORDS], end)
    }

    /// [`Strided::tile`], of any width.
    pub fn part(
        self,
        (batch, head, row, word): (I32, I32, I32, I32),
        [height, width]: [usize; 2],
        end: I32,
    ) -> (PtrTile<u16>, Tile<bool>) {
        let (rows, words) =
            (row + arange(height).expand_dims(1), word + arange(width).expand_dims(0));
        (self.at((batch, head), rows, words), (rows < end) & (words < self.words))
    }

    pub fn at(self, (batch, head): (I32, I32), rows: Tile<i32>, words: Tile<i32>) -> PtrTile<u16> {
        let start = batch.to::<i64>() * self.strides[0] + head.to::<i64>() * self.strides[1];
        self.data + start + rows.to::<i64>() * self.strides[2] + words
    }
}

/// Copies the first of `tensors` to the second, which may be the same, as `(word ^ flipped) & kept`.
/// That negates or zeroes floats. The grid has a CTA for each 32 of the `rows` of each head.
#[tlx::kernel]
pub fn change_sign(tensors: [Strided; 2], rows: I32, flipped: Val<u16>, kept: Val<u16>) {
    export_constant("tile_rows", ROWS);
    let ([from, to], tiles) = (tensors, rows.div_ceil(ROWS));
    let (head, row) = (program_id(0) / tiles, program_id(0) % tiles * ROWS);
    for word in (0..from.words).step_by(WORDS) {
        let place = (head / from.heads, head % from.heads, row, word);
        let (source, is_inside) = from.tile(place, ROWS, rows);
        let changed = (source.load_masked(is_inside, 0) ^ flipped) & kept;
        to.tile(place, ROWS, rows).0.store_masked(changed, is_inside);
    }
}
