//! Where the elements that one read takes lie in a table, and in its gradient.

use tlx::*;

use crate::reading::Reading;

/// The most that one load moves.
const WIDEST_BYTES: usize = 16;
/// Below this stride, the offsets within a block fit an `i32`.
const SHORT_STRIDE: i64 = 1 << 22;

/// An index along one axis, not yet clamped.
#[derive(Clone, Copy)]
pub enum Coordinate {
    Fixed(I32),
    Varying(Tile<i32>),
}

/// A coordinate for each axis, with the axis's extent.
pub struct Place(Vec<(Coordinate, I32)>);

/// An index that counts up.
#[derive(Clone, Copy)]
struct Run {
    index: Tile<i32>,
    first: I32,
    extent: I32,
}

impl Run {
    fn along((coordinate, extent): (Coordinate, I32)) -> Option<Self> {
        let index = coordinate.varying()?;
        Some(Self { index, first: index.counts_from()?, extent })
    }

    fn is_within(self) -> Bool {
        self.first.ge(0) & self.first.le(self.extent - self.index.shape().elements())
    }

    /// How far each index is from the first.
    fn steps(self) -> Tile<i32> {
        arange(self.index.shape().elements()).reshape(self.index.shape())
    }
}

impl Place {
    pub fn new(coordinates: Vec<Coordinate>, shape: &[I32]) -> Self {
        let axes = Vec::from_iter(coordinates.into_iter().zip(shape.iter().copied()));
        if let Reading::Checked(coverage) = Reading::current() {
            for &(coordinate, extent) in &axes {
                match coordinate {
                    Coordinate::Fixed(index) => coverage.check_scalar(index, extent),
                    Coordinate::Varying(index) if long_axes(index) == [true; 2] => {}
                    Coordinate::Varying(index) => coverage.check_tile(index, extent),
                }
            }
        }
        Self(axes)
    }

    /// Where the fixed coordinates lead.
    pub fn start<T: Element>(&self, data: Ptr<T>, strides: &[I64]) -> Ptr<T> {
        self.0.iter().zip(strides).fold(data, |start, (&(coordinate, extent), &stride)| {
            let Coordinate::Fixed(index) = coordinate else { return start };
            start + index.clamp(0, extent - 1).to::<i64>() * stride
        })
    }

    /// How far the varying coordinates of the axes before the last lead from there.
    fn outer_offsets(&self, strides: &[I64]) -> Option<Tile<i64>> {
        let outer = self.0.iter().zip(strides).take(self.0.len().saturating_sub(1));
        let steps = outer.filter_map(|(&(coordinate, extent), &stride)| {
            Some(coordinate.varying()?.clamp(0, extent - 1).to::<i64>() * stride)
        });
        steps.reduce(|all, step| all + step)
    }

    /// The address of each element, unless they are all at the [start](Self::start). The host sees to it
    /// that the last axis spans less than 2^31 elements.
    pub fn addresses<T: Element>(&self, data: Ptr<T>, strides: &[I64]) -> Option<PtrTile<T>> {
        let (start, (&(last, extent), stride)) =
            (self.start(data, strides), self.0.last().zip(strides.last())?);
        let inner = last.varying().map(|index| index.clamp(0, extent - 1) * stride.to::<i32>());
        match (self.outer_offsets(strides), inner) {
            (Some(outer), Some(inner)) => Some(start + outer + inner),
            (outer, inner) => outer.map(|it| start + it).or(inner.map(|it| start + it)),
        }
    }

    /// The indices that vary.
    fn varying(&self) -> impl Iterator<Item = Tile<i32>> {
        self.0.iter().filter_map(|(coordinate, _)| coordinate.varying())
    }

    /// The last index, if it counts up and just one other varies, along the scores' other axis.
    fn run(&self) -> Option<Run> {
        let &[other, last] = &*Vec::from_iter(self.varying()) else { return None };
        let crosses = last.shape().len() == 2 && long_axes(other) == long_axes(last).map(|it| !it);
        Run::along(*self.0.last()?).filter(|_| crosses)
    }
}

#[tlx::device]
impl Place {
    /// A run that lies within its axis, in order, needs no clamp and takes wide loads.
    pub fn read<T: Element>(&self, data: Ptr<T>, strides: &[I64]) -> Tile<T> {
        let each = || self.addresses(data, strides).expect("an index is a tile").load();
        let Some((run, outer)) = self.run().zip(self.outer_offsets(strides)) else { return each() };
        let (shape, start) = (run.index.shape(), self.start(data, strides) + run.first);
        let mut is_plain = (strides[strides.len() - 1] == 1) & run.is_within();
        let axis = self.0.iter().position(|it| it.0.varying().is_some()).expect("two vary");
        let (stride, mut starts) = (strides[axis], start + outer);
        let width = (WIDEST_BYTES / size_of::<T>()).min(1 << shape[1].trailing_zeros());
        if width > 1 {
            is_plain &= start.is_aligned_to(width * size_of::<T>()) & (stride % width == 0);
        } else if let Some(across) = Run::along(self.0[axis]) {
            // A thread has many columns, and no registers for an address of 64 bits for each.
            is_plain &= (stride == 0) | across.is_within() & (stride < SHORT_STRIDE);
            starts =
                start + across.first.to::<i64>() * stride + across.steps() * stride.to::<i32>();
        }
        if is_plain { (starts + run.steps()).contiguous(width).load() } else { each() }
    }

    /// Adds `terms`, which may repeat elements of this place, to the contiguous `gradient` of its table.
    pub fn add(&self, gradient: Ptr<f32>, terms: Tile<f32>) {
        if !gradient.is_null() {
            let strides = self.contiguous_strides();
            match self.addresses(gradient, &strides) {
                None => accumulate(self.start(gradient, &strides), terms),
                Some(each) if self.is_dense() => {
                    let _ =
                        atomic_add(each.ordered(MemoryOrder::Relaxed).masked(terms != 0.0), terms);
                }
                Some(each) => accumulate(each, terms),
            }
        }
    }
}

impl Place {
    fn contiguous_strides(&self) -> Vec<I64> {
        let inner = |axis: usize| self.0[axis + 1..].iter().map(|(_, extent)| extent.to::<i64>());
        (0..self.0.len()).map(|axis| inner(axis).fold(val(1i64), |all, it| all * it)).collect()
    }

    /// Whether one index follows the rows and another the columns, and either counts up. Few elements of
    /// a tile then share a place.
    fn is_dense(&self) -> bool {
        let follows = |axes: [bool; 2]| self.varying().any(|it| long_axes(it) == axes);
        follows([true, false])
            && follows([false, true])
            && self.varying().any(|it| it.counts_from().is_some())
    }
}

impl Coordinate {
    fn varying(self) -> Option<Tile<i32>> {
        match self {
            Self::Fixed(_) => None,
            Self::Varying(index) => Some(index),
        }
    }
}

/// Whether `index` varies from row to row, and from column to column.
fn long_axes(index: Tile<i32>) -> [bool; 2] {
    [0, 1].map(|axis| index.shape().get(axis).is_some_and(|&extent| extent > 1))
}
