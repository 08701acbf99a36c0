//! Tiles in registers.

use std::fmt;

use tlx_ir::Shape;

use super::{Digit, Layout, WARP};

/// How a task's threads share out tiles: the layout of the thread index, in prime radices.
///
/// It fits every shape. A digit that does not divide its axis holds copies, and registers cover
/// what threads do not. So a tile, its row sums and its column slices have one distribution.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Distribution(Layout);

impl Distribution {
    pub fn new(digits: impl IntoIterator<Item = Digit>) -> Self {
        let split = |Digit { radix, axis, mut stride }: Digit| {
            prime_factors(radix).map(move |prime| {
                let digit = Digit::new(prime, axis, stride);
                stride *= prime;
                digit
            })
        };
        Self(digits.into_iter().flat_map(split).collect())
    }

    /// Neighbouring threads take neighbouring runs of up to `longest_run` elements.
    pub fn blocked(shape: Shape, warps: usize, longest_run: usize) -> Self {
        let last = shape.len() - 1;
        let per_thread = shape.elements() / (warps * WARP);
        let run = (longest_run.min(per_thread.max(1)).ilog2()).min(shape[last].trailing_zeros());
        let mut covered = shape.origin();
        covered.fill(1);
        covered[last] = 1 << run;
        Self::new(prime_factors(warps * WARP).map(|radix| {
            let fits = |&axis: &usize| shape[axis].is_multiple_of(covered[axis] * radix);
            let Some(axis) = (0..=last).rev().find(fits) else { return Digit::copies(radix) };
            let digit = Digit::new(radix, axis, covered[axis]);
            covered[axis] *= radix;
            digit
        }))
    }

    /// The fragments of the warp-level matrix instructions: 16 rows to a warp, and each row spread
    /// in pairs over 4 lanes.
    pub fn fragments(warps: usize) -> Self {
        Self::fragments_of(warps, Cell::ELEMENT)
    }

    /// The same, with a `cell` in place of each element.
    pub fn fragments_of(warps: usize, Cell([rows, columns]): Cell) -> Self {
        let lanes = [Digit::new(4, 1, 2 * columns), Digit::new(8, 0, rows)];
        Self::new(lanes.into_iter().chain([Digit::new(warps, 0, 16 * rows)]))
    }

    /// The distribution that keeps every element in its thread through a reshape, unless a digit
    /// would straddle two axes. The registers then keep their order too.
    pub fn reshaped(&self, from: Shape, to: Shape) -> Option<Self> {
        self.try_map(from, |Digit { radix, axis, stride }| {
            let step = stride * from.stride(axis);
            let holds = |&axis: &usize| {
                step.is_multiple_of(to.stride(axis))
                    && (to[axis] * to.stride(axis)).is_multiple_of(step * radix)
            };
            let axis = (0..to.len()).find(holds)?;
            Some(Digit::new(radix, axis, step / to.stride(axis)))
        })
    }

    /// The same when each axis `i` becomes axis `places[i]`.
    pub fn moved(&self, places: Shape) -> Self {
        Self(self.0.map(|d| if d.moves() { Digit { axis: places[d.axis], ..d } } else { d }))
    }

    /// The same when each element along `axis` becomes a pair.
    pub fn doubled(&self, axis: usize) -> Self {
        Self(self.0.map(|d| if d.axis == axis { Digit { stride: 2 * d.stride, ..d } } else { d }))
    }

    /// The same when each pair along the last axis becomes an element, unless threads share a pair.
    pub fn halved(&self, from: Shape) -> Option<Self> {
        self.try_map(from, |d| match d.axis == from.len() - 1 {
            true => d.stride.is_multiple_of(2).then_some(Digit { stride: d.stride / 2, ..d }),
            false => Some(d),
        })
    }

    /// Changes the digits that move in `shape`.
    fn try_map(&self, shape: Shape, change: impl Fn(Digit) -> Option<Digit>) -> Option<Self> {
        let thread = self.of(shape).thread;
        let digits = thread.places().map(|(_, d)| if d.moves() { change(d) } else { Some(d) });
        digits.collect::<Option<_>>().map(Self)
    }

    pub fn of(&self, shape: Shape) -> RegisterLayout {
        let divides =
            |digit: Digit| digit.moves() && shape[digit.axis].is_multiple_of(digit.span());
        let thread = self.0.map(|d| if divides(d) { d } else { Digit::copies(d.radix) });
        RegisterLayout { shape, register: thread.complement(shape), thread }
    }
}

/// The rows and columns of a tile that the matrix instructions move as one element of 16 bits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Cell(pub [usize; 2]);

impl Cell {
    pub const ELEMENT: Self = Self([1, 1]);
    pub const BYTES_OF_A_ROW: Self = Self([1, 2]);
    pub const BYTES_OF_A_COLUMN: Self = Self([2, 1]);
}

/// Which thread and register hold each element of one shape. Their coordinates add up.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RegisterLayout {
    pub shape: Shape,
    pub thread: Layout,
    pub register: Layout,
}

impl RegisterLayout {
    /// The coordinates of each register of the first thread.
    pub fn registers(&self) -> impl Iterator<Item = Shape> {
        (0..self.register.size()).map(|index| self.register.apply(index, self.shape.origin()))
    }

    /// In [`Distribution::fragments_of`], the registers of the 16 x 16 cells at `corner`, in the
    /// order in which matrix instructions take them.
    pub fn fragment(&self, corner: Shape, Cell([rows, columns]): Cell) -> Vec<usize> {
        let word = [Digit::new(rows, 0, 1), Digit::new(2 * columns, 1, 1)];
        let words = [Digit::new(2, 0, 8 * rows), Digit::new(2, 1, 8 * columns)];
        self.select(corner, [word, words].concat())
    }

    /// The registers that `order` walks through from `corner`.
    pub fn select(&self, corner: Shape, order: impl IntoIterator<Item = Digit>) -> Vec<usize> {
        let order = Layout::from_iter(order);
        (0..order.size()).map(|index| self.register.invert(order.apply(index, corner))).collect()
    }

    /// The largest power of two of registers in a row that always hold an aligned run along the last axis.
    pub fn run(&self) -> usize {
        let is_along_row = |d: &Digit| d.axis == self.shape.len() - 1 && d.stride == 1;
        let lowest = self.register.places().next().map(|(_, digit)| digit).filter(is_along_row);
        lowest.map_or(1, |digit| 1 << digit.radix.trailing_zeros())
    }

    pub fn has_copies(&self) -> bool {
        self.thread.places().any(|(_, digit)| !digit.moves())
    }

    /// Whether each thread's part of a slice is in that thread already.
    pub fn keeps_slice(&self, origin: Shape, slice: &RegisterLayout) -> bool {
        let aligned = |d: Digit| !d.moves() || origin[d.axis].is_multiple_of(d.span());
        self.thread == slice.thread && self.thread.places().all(|(_, digit)| aligned(digit))
    }

    /// Over how many warps `axis` is spread, and the distribution of a tile that has one element
    /// along the axis for each.
    pub fn warp_parts(&self, axis: usize) -> (usize, Distribution) {
        let mut parts = 1;
        let digits = Vec::from_iter(self.thread.places().map(|(place, digit)| {
            if digit.axis != axis || !digit.moves() {
                digit
            } else if place < WARP {
                Digit::copies(digit.radix)
            } else {
                parts *= digit.radix;
                Digit::new(digit.radix, axis, parts / digit.radix)
            }
        }));
        (parts, Distribution::new(digits))
    }

    /// The distribution in which every thread holds the whole of `axis`.
    pub fn gathering(&self, axis: usize) -> Distribution {
        Distribution(self.thread.map(|d| if d.axis == axis { Digit::copies(d.radix) } else { d }))
    }
}

/// As the source would state it.
impl fmt::Display for RegisterLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Layout::new()")?;
        self.thread.merged().places().try_for_each(
            |(_, Digit { radix, axis, stride })| match stride {
                0 => write!(f, ".copies({radix})"),
                _ => write!(f, ".along({axis}, {radix}, {stride})"),
            },
        )
    }
}

fn prime_factors(mut number: usize) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let prime = (2..=number).find(|&factor| number.is_multiple_of(factor))?;
        number /= prime;
        Some(prime)
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    fn holders(layout: &RegisterLayout) -> HashMap<Shape, usize> {
        let mut holders = HashMap::new();
        for thread in 0..layout.thread.size() {
            for register in layout.registers() {
                *holders.entry(layout.thread.apply(thread, register)).or_default() += 1;
            }
        }
        holders
    }

    #[test]
    fn every_element_is_held_equally_often() {
        for shape in [[64, 176], [128, 80], [192, 96], [64, 1], [1, 24], [7, 5]].map(Shape::from) {
            for warps in [1, 3, 4, 12] {
                for spread in
                    [Distribution::fragments(warps), Distribution::blocked(shape, warps, 8)]
                {
                    let layout = spread.of(shape);
                    let holders = holders(&layout);
                    let copies = warps * WARP * layout.register.size() / shape.elements();
                    assert_eq!(holders.len(), shape.elements());
                    assert!(holders.keys().all(|at| at[0] < shape[0] && at[1] < shape[1]));
                    assert!(holders.values().all(|&count| count == copies));
                    assert_eq!(layout.has_copies(), copies > 1);
                }
            }
        }
    }

    #[test]
    fn fragments_follow_the_manual() {
        let layout = Distribution::fragments(4).of([64, 176].into());
        assert_eq!(layout.register.size(), 88);
        assert_eq!(layout.thread.apply(32 + 4 * 3 + 2, [8, 17].into()), [27, 21].into());
    }

    #[test]
    fn column_slices_of_fragments_stay_in_their_threads() {
        let spread = Distribution::fragments(4);
        let keeps = |origin: [usize; 2], shape: [usize; 2]| {
            spread.of([64, 176].into()).keeps_slice(origin.into(), &spread.of(shape.into()))
        };
        assert!(keeps([0, 88], [64, 88]));
        assert!(!keeps([0, 4], [64, 8]) && !keeps([32, 0], [32, 176]));
    }
}
