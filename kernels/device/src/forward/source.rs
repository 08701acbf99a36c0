//! Where a forward pipeline's keys and values come from: a tensor, or the pages of a cache.

use tlx::*;

use crate::Problem;
use crate::cache::{Pages, by_lane};
use crate::pair::{is_pair, rank};
use crate::work::Work;

/// The rows of the two boxes in which pages are copied. A page is a multiple of the smaller.
const SMALL_BOX: usize = 16;
const LARGE_BOX: usize = 64;

/// The launch arguments of a pipeline that reads a cache. Its maps of K and V are those of the pools.
#[derive(Clone, Copy, Parameter, State)]
pub(crate) struct Paged<T: Half> {
    pages: Pages,
    /// `[batch]`: each sequence's row, or null; and how many rows there are.
    page_rows: Ptr<i32>,
    page_row_count: I32,
    /// Both pools again, for pages that are no multiple of the large box.
    small_boxes: [Desc<T>; 2],
    has_small_pages: Bool,
    /// A sequence with no more queries is left to another kernel.
    pub fewest_queries: I32,
}

#[derive(Clone, Copy, State)]
pub(super) struct Source<T: Half> {
    pub problem: Problem,
    /// K and V.
    pub maps: [Desc<T>; 2],
    pub paged: Option<Paged<T>>,
}

#[tlx::device]
impl<T: Half> Source<T> {
    /// Fills the first `columns` of the next slot of `ring` with a `block` of K, or of V if `side` is 1.
    /// A CTA of a pair takes half of K's rows, or half of V's columns.
    pub fn load(
        self,
        (side, ring): (usize, &mut Producer<Buffers<T>>),
        (work, block): (Work, I32),
        [keys, columns]: [usize; 2],
    ) {
        let Some(paged) = self.paged else {
            let first = block * keys;
            let at = match (is_pair(), side) {
                (false, _) => work.k.at(first, 0),
                (true, 0) => work.k.at(first + rank() * (keys / 2), 0),
                (true, _) => work.k.at(first, rank() * (columns / 2)),
            };
            let slot = ring.acquire();
            let view = match is_pair() && side == 1 {
                true => local_reinterpret(*slot, [keys, columns / 2]),
                false => subslice(*slot, 0, columns),
            };
            let barrier = slot.expect_bytes(view.bytes());
            return async_descriptor_load(self.maps[side], view, at, barrier);
        };
        let in_boxes = |ring: &mut Producer<Buffers<T>>, map, rows| {
            paged.load((map, rows), ring, (self.problem, work, block * keys), [keys, columns])
        };
        let ring = &mut *ring;
        if paged.has_small_pages {
            in_boxes(ring, paged.small_boxes[side], SMALL_BOX);
        } else {
            in_boxes(ring, self.maps[side], LARGE_BOX.min(1 << keys.trailing_zeros()));
        }
    }
}

#[tlx::device]
impl<T: Half> Paged<T> {
    /// Copies the `keys` from `first` on in boxes of `rows`, each of which a lane looks up. TMA clips a box
    /// at the sequence's end, as the cells behind it may hold NaN.
    fn load(
        self,
        (map, rows): (Desc<T>, usize),
        ring: &mut Producer<Buffers<T>>,
        (problem, work, first): (Problem, Work, I32),
        [keys, columns]: [usize; 2],
    ) {
        let (sequence, boxes) = (work.k.batch, keys / rows);
        let has_row = !self.page_rows.is_null() & (work.k.len > 0);
        let row = (self.page_rows + sequence).load_masked(has_row, sequence);
        // Only a whole warp's maximum takes one instruction.
        let lane = by_lane(arange(32).expand_dims(1));
        let (key, shift) =
            (first + lane * rows, select(problem.top_left, 0, work.k.len - work.out.len));
        let is_seen =
            (lane < boxes) & (key < work.k.len) & (key + rows > shift - problem.window_left);
        let row = row.clamp(0, self.page_row_count - 1);
        let cells = self.pages.locate(row, key, is_seen);
        let (is_lost, slot) = (self.pages.complain(cells.is_lost, row), ring.acquire());
        let view = subslice(*slot, 0, columns);
        if is_lost {
            for part in val(0)..keys / SMALL_BOX {
                let nan = full([SMALL_BOX, columns], f32::NAN).to();
                local_store(view.part(0, keys / SMALL_BOX, part), nan);
            }
            slot.publish();
        } else {
            let barrier = slot.expect_bytes(view.bytes());
            let [page, cell] = [cells.page, cells.cell].map(|it| select(is_seen, it, 0));
            let len = select(is_seen, (work.k.len - key).min(rows), 0);
            for index in 0..boxes {
                let [page, cell, len] =
                    [page, cell, len].map(|it| select(lane == index, it, 0).reduce_max(0).item());
                let at = Ragged::new((page, work.k.head), cell + len, len);
                async_descriptor_load(
                    map,
                    view.slice([index * rows, 0], [rows, columns]),
                    at,
                    barrier,
                );
            }
        }
    }
}
