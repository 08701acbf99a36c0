//! A variant's own tensors.

mod index;
mod place;

use tlx::*;

use self::index::{Addressing, Index};
use self::place::Place;
use crate::At;
use crate::cache::LINE_BYTES;
use crate::reading::Reading;

/// A tensor of `N` axes with any strides, which the host passes under the name of its field.
///
/// Each index is clamped to its axis, so no access is out of bounds, and an axis of extent 1 repeats.
/// Any other axis must reach the index of each head, sequence, query or key, or the call fails. Only
/// an index that varies with both the query and the key, such as a distance, may rely on the clamp.
#[derive(Clone, Copy, Parameter, State)]
pub struct Table<T: Element, const N: usize> {
    data: Ptr<T>,
    shape: [I32; N],
    stride: [I64; N],
}

/// A [`Table`] of floats that gets a gradient, if the backward pass is asked for it. With no axes it is
/// a scalar. Its elements are read as `f32`, and its gradient is contiguous `f32`.
#[derive(Clone, Copy, Parameter, State)]
pub struct Learned<const N: usize, T: Float = f32> {
    data: Ptr<T>,
    shape: [I32; N],
    stride: [I64; N],
    /// Zeroed, or null.
    gradient: Ptr<f32>,
}

impl<T: Element, const N: usize> Table<T, N> {
    /// The element at `index`: a tuple with an `I32` or a tile of them for each axis. It is a tile if
    /// any of those is.
    #[track_caller]
    pub fn at<I: Index<N>>(self, index: I) -> Value<T, I::Kind> {
        I::Kind::read(self.data, &self.place(index), &self.stride)
    }

    /// Makes a call fail and name this table, unless `is_met` holds for each query or for each key.
    /// Only a small kernel of its own runs the closure, so it costs the pipelines nothing.
    pub fn require(self, is_met: impl FnOnce() -> Tile<bool>) {
        const { assert!(N > 0, "a table of no axes has no element for each query or key") };
        if let Reading::Checked(coverage) = Reading::current() {
            coverage.require(is_met(), self.shape[0]);
        }
    }

    /// The extent of each axis, which is at least 1.
    pub fn shape(self) -> [I32; N] {
        self.shape
    }

    fn place(self, index: impl Index<N>) -> Place {
        Place::new(index.coordinates(), &self.shape)
    }
}

/// A table by batch, head, query and key.
impl<T: Element> Table<T, 4> {
    /// Whether it repeats from sequence to sequence, but not from head to head.
    pub(crate) fn ties_sequences(self) -> Bool {
        self.shape[0].eq(1) & self.shape[1].gt(1)
    }

    /// Brings the lines of a backward block to L2, if the keys are neighbours.
    pub(crate) fn prefetch(self, at: At) {
        let ([keys, queries], line) = (at.shape(), LINE_BYTES / size_of::<T>());
        let keys = at.first_key + arange(keys.div_ceil(line)).expand_dims(0) * line;
        let place =
            self.place((at.batch, at.head, at.first_query + arange(queries).expand_dims(1), keys));
        place
            .addresses(self.data, &self.stride)
            .expect("two indices vary")
            .prefetch(CacheLevel::L2);
    }
}

impl<const N: usize, T: Float> Learned<N, T> {
    /// As [`Table::at`]. Gradients come from its uses in all methods that change scores, queries, keys
    /// or outputs, and in [`sink`](crate::Variant::sink). It must not stand under a device `if`. It is
    /// refused in `unit`, `normalise` and `dropout`.
    #[track_caller]
    pub fn at<I: Index<N>>(self, index: I) -> Value<f32, I::Kind> {
        if let Reading::WithoutGradient(method) = Reading::current() {
            panic!(
                "a `Learned` gets no gradient from `{method}`; read it in `score`, or make it a `Table`"
            );
        }
        let place = self.table().place(index);
        let value = I::Kind::read(self.data, &place, &self.stride).to();
        on_gradient(value, move |terms| place.add(self.gradient, terms))
    }

    pub(crate) fn table(self) -> Table<T, N> {
        Table { data: self.data, shape: self.shape, stride: self.stride }
    }

    /// The extent of each axis, which is at least 1.
    pub fn shape(self) -> [I32; N] {
        self.shape
    }
}
