//! Tiles, on the host.

use tlx::Shape;

use super::Number;

/// A row-major array. With no axes, it is a scalar.
#[derive(Clone, Debug)]
pub struct Array<T> {
    pub shape: Shape,
    pub elements: Vec<T>,
}

pub fn shape(extents: &[usize]) -> Shape {
    Shape::new(extents).expect("there are at most five axes")
}

/// The coordinates of element number `index`.
pub fn coordinates(shape: Shape, mut index: usize) -> Shape {
    let mut at = shape;
    for axis in (0..shape.len()).rev() {
        (at[axis], index) = (index % shape[axis], index / shape[axis]);
    }
    at
}

impl<T: Number> Array<T> {
    pub fn from_fn(extents: &[usize], element: impl FnMut(Shape) -> T) -> Self {
        let shape = shape(extents);
        let places = (0..shape.elements()).map(|index| coordinates(shape, index));
        Self { shape, elements: places.map(element).collect() }
    }

    /// An axis of extent 1 takes any coordinate.
    pub fn at(&self, at: &[usize]) -> T {
        let step = |index: usize, (&extent, &i): (&usize, &usize)| match extent {
            1 => index,
            _ => index * extent + i,
        };
        self.elements[self.shape.iter().zip(at).fold(0, step)]
    }

    pub fn map<U>(&self, f: impl Fn(T) -> U) -> Array<U> {
        Array { shape: self.shape, elements: self.elements.iter().copied().map(f).collect() }
    }

    /// Axes of extent 1 repeat.
    pub fn zip<U: Number, R: Number>(&self, other: &Array<U>, f: impl Fn(T, U) -> R) -> Array<R> {
        let extents = Vec::from_iter(self.shape.iter().zip(&*other.shape).map(|(&a, &b)| a.max(b)));
        Array::from_fn(&extents, |at| f(self.at(&at), other.at(&at)))
    }

    pub fn plus(&self, other: &Self) -> Self {
        self.zip(other, T::plus)
    }

    pub fn reshaped(&self, extents: &[usize]) -> Self {
        Self { shape: shape(extents), elements: self.elements.clone() }
    }

    pub fn transposed(&self) -> Self {
        Self::from_fn(&self.shape.reversed(), |at| self.at(&at.reversed()))
    }

    pub fn slice(&self, origin: &[usize], extents: &[usize]) -> Self {
        Self::from_fn(extents, |at| self.at(&at.plus(shape(origin))))
    }

    /// This array with `part` laid over it at `origin`, and cut off at its edges.
    pub fn patched(&self, origin: &[isize], part: &Self) -> Self {
        Self::from_fn(&self.shape, |at| {
            let within = Vec::from_iter(
                at.iter().zip(origin).map(|(i, &start)| i.wrapping_sub(start as usize)),
            );
            let covered = within.iter().zip(&*part.shape).all(|(i, extent)| i < extent);
            if covered { part.at(&within) } else { self.at(&at) }
        })
    }

    pub fn reduce(&self, axis: usize, f: impl Fn(T, T) -> T) -> Self {
        Self::from_fn(&self.shape.with(axis, 1), |at| {
            (0..self.shape[axis]).map(|i| self.at(&at.with(axis, i))).reduce(&f).unwrap()
        })
    }

    /// The matrix product, in `f32`.
    pub fn dot(&self, right: &Self) -> Array<f32> {
        let rows = |matrix: &Self| Vec::from_iter(matrix.elements.iter().map(|x| x.cast::<f32>()));
        let (k, a, b) = (self.shape[1], rows(self), rows(&right.transposed()));
        Array::from_fn(&[self.shape[0], right.shape[1]], |at| {
            let (row, column) = (&a[at[0] * k..][..k], &b[at[1] * k..][..k]);
            row.iter().zip(column).fold(0.0, |sum, (a, b)| sum + a * b)
        })
    }
}
