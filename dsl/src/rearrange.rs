//! Moving the elements of tiles about.

use tlx_ir::{Error, Op, Shape};

use crate::trace::{record, refuse};
use crate::{Element, Smem, Tile, Tiled, Val, Value, Values};

impl<T: Element> Tile<T> {
    /// The same elements in row-major order, in another shape. TLX's `reshape`.
    ///
    /// Like every rearrangement, it takes no instruction where each element can stay in its thread.
    /// Otherwise the tile goes through shared memory, and the kernel's report says so.
    ///
    /// ```
    /// # use tlx::*;
    /// #[tlx::kernel]
    /// fn transpose(from: Ptr<f32>, to: Ptr<f32>) {
    ///     let matrix = (from + arange(32 * 48)).load().reshape([32, 48]);
    ///     (to + arange(48 * 32).reshape([48, 32])).store(matrix.trans());
    /// }
    /// # transpose().unwrap();
    /// ```
    #[track_caller]
    pub fn reshape(self, shape: impl Into<Shape>) -> Self {
        Self::of(Op::Reshape(self.get(), shape.into()))
    }

    /// The tile whose axis `i` is axis `order[i]` of this one. TLX's `permute`.
    ///
    /// ```
    /// # use tlx::*;
    /// # #[tlx::kernel] fn example() {
    /// assert_eq!(zeros::<f32>([2, 4, 8]).permute([2, 0, 1]).shape(), [8, 2, 4].into());
    /// # }
    /// # example().unwrap();
    /// ```
    #[track_caller]
    pub fn permute(self, order: impl Into<Shape>) -> Self {
        Self::of(Op::Permute(self.get(), order.into()))
    }

    /// Swaps the last two axes. TLX's `trans`; see [`reshape`](Self::reshape) for an example.
    #[track_caller]
    pub fn trans(self) -> Self {
        let (shape, axes) = (self.shape(), self.shape().len());
        if axes < 2 {
            let error = Error::new(format!("a tile of shape {shape} has no two axes to swap"));
            refuse(error.help("`expand_dims` adds an axis"));
        }
        let mut order = (0..axes).fold(shape, |order, axis| order.with(axis, axis));
        order.swap(axes - 2, axes - 1);
        self.permute(order)
    }

    /// The two tiles along the last axis, whose extent is 2, without that axis. TLX's `split`, which
    /// undoes [`join`].
    ///
    /// ```
    /// # use tlx::*;
    /// # #[tlx::kernel] fn example() {
    /// let (left, right) = zeros::<f32>([64, 32]).reshape([64, 2, 16]).permute([0, 2, 1]).split();
    /// assert_eq!(left.shape(), [64, 16].into());
    /// assert_eq!(join(left, right).shape(), [64, 16, 2].into());
    /// # }
    /// # example().unwrap();
    /// ```
    #[track_caller]
    pub fn split(self) -> (Self, Self) {
        let (shape, last) = (self.shape(), self.shape().len() - 1);
        if shape[last] != 2 {
            let error =
                Error::new(format!("`split` takes a last axis of 2, but the shape is {shape}"));
            refuse(error.help("`deinterleave` takes any even extent, and `slice` any part"));
        }
        let (first, second) = self.deinterleave();
        if last == 0 { (first, second) } else { (first.squeeze(last), second.squeeze(last)) }
    }

    /// The even and the odd elements along the last axis. It undoes [`interleave`].
    #[track_caller]
    pub fn deinterleave(self) -> (Self, Self) {
        Values::<Tiled>::take(&mut &*record(Op::Deinterleave(self.get())))
    }

    /// The only element of a tile, as a scalar.
    ///
    /// ```
    /// # use tlx::*;
    /// #[tlx::kernel]
    /// fn sum(data: Ptr<f32>, out: Ptr<f32>) {
    ///     out.store((data + arange(512)).load().reduce_sum(0).item());
    /// }
    /// # sum().unwrap();
    /// ```
    #[track_caller]
    pub fn item(self) -> Val<T> {
        Value::of(Op::Item(self.get()))
    }
}

/// Two tiles of one shape, side by side along a new last axis. TLX's `join`; see [`Tile::split`].
#[track_caller]
pub fn join<T: Element>(first: Tile<T>, second: Tile<T>) -> Tile<T> {
    if first.shape() != second.shape() {
        let (a, b) = (first.shape(), second.shape());
        refuse(Error::new(format!("`join` takes tiles of one shape, not {a} and {b}")));
    }
    interleave(first.expand_dims(first.shape().len()), second.expand_dims(second.shape().len()))
}

/// The elements of two tiles in turn along the last axis. TLX's `interleave`.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn times_i(complex: Ptr<f32>) {
///     let at = complex + arange(512);
///     let (real, imaginary) = at.load().deinterleave();
///     at.store(interleave(-imaginary, real));
/// }
/// # times_i().unwrap();
/// ```
#[track_caller]
pub fn interleave<T: Element>(even: Tile<T>, odd: Tile<T>) -> Tile<T> {
    Value::of(Op::Interleave(even.get(), odd.get()))
}

/// Tiles one after another along `axis`, in which alone their shapes may differ. TLX's `cat`, but
/// in order.
///
/// ```
/// # use tlx::*;
/// # #[tlx::kernel] fn example() {
/// let wide = concat(&[zeros::<f32>([64, 128]), zeros([64, 48])], 1);
/// assert_eq!(wide.shape(), [64, 176].into());
/// # }
/// # example().unwrap();
/// ```
#[track_caller]
pub fn concat<T: Element>(tiles: &[Tile<T>], axis: usize) -> Tile<T> {
    Value::of(Op::Concat { tiles: tiles.iter().map(|tile| tile.get()).collect(), axis })
}

/// Reads `view` with `indices` in place of the coordinates along `axis`. TLX's `local_gather`; one
/// `ld.shared` for each element.
///
/// The other extents of `indices` are the view's. An index outside the view is a fault, which the
/// simulator reports. A GPU stays within the view, and takes its last element.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn reverse_twice(data: Ptr<f32>) {
///     let (i, buffer) = (arange(128), local_alloc([128], 1));
///     local_scatter(buffer[0], (data + i).load(), 127 - i, 0);
///     (data + i).store(local_gather(buffer[0], 127 - i, 0));
/// }
/// # reverse_twice().unwrap();
/// ```
#[track_caller]
pub fn local_gather<T: Element>(view: Smem<T>, indices: Tile<i32>, axis: usize) -> Tile<T> {
    Value::of(Op::LocalGather { view: view.get(), indices: indices.get(), axis })
}

/// Writes `tile` where [`local_gather`] would read it. TLX's `local_scatter`; one `st.shared` for
/// each element. Two elements with one place are a race.
#[track_caller]
pub fn local_scatter<T: Element>(view: Smem<T>, tile: Tile<T>, indices: Tile<i32>, axis: usize) {
    record(Op::LocalScatter { view: view.get(), tile: tile.get(), indices: indices.get(), axis });
}
