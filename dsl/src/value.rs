//! Scalars and tiles.

use std::fmt;
use std::marker::PhantomData;

use half::f16;
use tlx_ir::{Binary, Compare, Dtype, Error, MAX_RANK, Op, Reduction, Shape, Unary};

use crate::narrow::{pack_fp4, unpack_fp4};
use crate::operand::{Alternative, Joint, Joint3, Source, operand};
use crate::trace::{Handle, compute, refuse};
use crate::{Element, Float, Input, Int, Kind, Operand, Scalar, State, Tiled, Visitor};

/// A value on the device: a [`Val`] or a [`Tile`].
///
/// Operations work element by element. A scalar or a number repeats to the shape of a tile, and so
/// does an axis of extent 1. Integers wrap, and divide towards zero; a divisor that is 0 at run
/// time counts as 1.
///
/// TLX's `tensor`. An operator becomes PTX's instruction of that name, for each element that a
/// thread holds.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn softmax(data: Ptr<f32>) {
///     let at = data + arange(64).expand_dims(1) * 64 + arange(64).expand_dims(0);
///     let x = at.load().clamp(-100.0, 100.0);
///     let powers = (x - x.reduce_max(1)).mul_add(std::f32::consts::LOG2_E, 0.0).exp2();
///     at.store(powers * powers.reduce_sum(1).recip());
/// }
/// # softmax().unwrap();
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct Value<T, K> {
    pub(crate) handle: Handle,
    marker: PhantomData<(T, K)>,
}

/// One value, the same in every thread of a task.
pub type Val<T> = Value<T, Scalar>;
/// An array, spread over the registers of a task's threads.
pub type Tile<T> = Value<T, Tiled>;
/// A `bool` on the device.
pub type Bool = Val<bool>;
/// An `i32` on the device.
pub type I32 = Val<i32>;
/// A `u32` on the device.
pub type U32 = Val<u32>;
/// An `i64` on the device.
pub type I64 = Val<i64>;
/// A `u64` on the device.
pub type U64 = Val<u64>;
/// An `f32` on the device.
pub type F32 = Val<f32>;

/// A build-time number as a device value, which device control flow may then change. A `usize`
/// becomes an [`I32`].
///
/// TLX makes a number a device value by itself; an immediate in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn triangle(out: Ptr<i32>, n: I32) {
///     let mut sum = val(0);
///     for i in 0..n {
///         sum += i;
///     }
///     out.store(sum);
/// }
/// # triangle().unwrap();
/// ```
#[track_caller]
pub fn val<T: Element>(number: impl Input<Element = T, Kind = Scalar>) -> Val<T> {
    Value::new(number.source().handle(T::DTYPE))
}

/// The tile `[0, 1, .., length - 1]`.
///
/// TLX's `arange(0, length)`; arithmetic on `%tid.x` in PTX.
///
/// ```
/// use tlx::*;
///
/// #[tlx::kernel]
/// fn lower_triangle(out: Ptr<f32>) {
///     let (row, column) = (arange(64).expand_dims(1), arange(64).expand_dims(0));
///     let tile = select(column <= row, full([64, 64], 1.0), zeros::<f32>([64, 64]));
///     (out + row * 64 + column).store(tile);
/// }
/// # lower_triangle().unwrap();
/// ```
#[track_caller]
pub fn arange(length: usize) -> Tile<i32> {
    Value::of(Op::Arange(length))
}

/// A tile of zeros.
///
/// TLX's `zeros`; immediates in PTX. [`arange`] has an example.
#[track_caller]
pub fn zeros<T: Element>(shape: impl Into<Shape>) -> Tile<T> {
    zero().broadcast_to(shape)
}

#[track_caller]
pub(crate) fn zero<T: Element>() -> Val<T> {
    let float = T::DTYPE.is_float() || T::DTYPE.is_narrow();
    let zero = if float { Source::Float(0.0) } else { Source::Int(0) };
    Val::new(zero.handle(T::DTYPE))
}

/// A tile that holds one number or scalar everywhere.
///
/// TLX's `full`; nothing in PTX. [`arange`] has an example.
#[track_caller]
pub fn full<T: Element>(
    shape: impl Into<Shape>,
    value: impl Input<Element = T, Kind = Scalar>,
) -> Tile<T> {
    val(value).broadcast_to(shape)
}

/// `if_true` where `condition` holds, and `if_false` elsewhere. It is a tile if any operand is.
///
/// TLX's `where`; `selp` in PTX. [`arange`] has an example.
#[track_caller]
pub fn select<C: Operand<bool>, A: Alternative<B>, B: Input>(
    condition: C,
    if_true: A,
    if_false: B,
) -> Value<A::Common, Joint3<C::Kind, A, B>> {
    let (a, b) = (operand::<A::Common>(if_true), operand::<A::Common>(if_false));
    Value::of(Op::Select(operand::<bool>(condition), a, b))
}

impl<T, K> Value<T, K> {
    pub(crate) fn new(handle: Handle) -> Self {
        Self { handle, marker: PhantomData }
    }

    #[track_caller]
    pub(crate) fn of(op: Op) -> Self {
        Self::new(compute(op))
    }

    pub(crate) fn get(self) -> tlx_ir::Value {
        self.handle.get()
    }
}

macro_rules! comparisons {
    ($($name:ident: $kind:ident, $symbol:literal;)*) => {$(
        #[doc = concat!("`self ", $symbol, " other`, for code that has no tlx attribute.")]
        #[track_caller]
        pub fn $name<R: Operand<T>>(self, other: R) -> Value<bool, Joint<K, R>> {
            Value::of(Op::Compare(Compare::$kind, self.get(), operand::<T>(other)))
        }
    )*};
}

impl<T: Element, K: Kind> Value<T, K> {
    comparisons! {
        eq: Eq, "==";
        ne: Ne, "!=";
        lt: Lt, "<";
        le: Le, "<=";
        gt: Gt, ">";
        ge: Ge, ">=";
    }

    /// Whether the two are copies of one value, which is known at build time. Values that were
    /// computed apart are not, even if they are equal.
    pub fn is(self, other: Self) -> bool {
        self.get() == other.get()
    }

    /// The smaller of the two. A NaN is ignored.
    ///
    /// TLX's `minimum`; `min` in PTX.
    #[track_caller]
    pub fn min<R: Operand<T>>(self, other: R) -> Value<T, Joint<K, R>> {
        binary(Binary::Min, self, other)
    }

    /// The larger of the two. A NaN is ignored.
    ///
    /// TLX's `maximum`; `max` in PTX.
    #[track_caller]
    pub fn max<R: Operand<T>>(self, other: R) -> Value<T, Joint<K, R>> {
        binary(Binary::Max, self, other)
    }

    /// The nearest value from `low` to `high`. A NaN stays a NaN. Build-time bounds must be in
    /// order; device ones that are not give `high`.
    ///
    /// TLX's `clamp`; `max` and `min` in PTX, or `selp` for floats. [`Value`] has an example.
    #[track_caller]
    pub fn clamp<L: Operand<T>, H: Operand<T>>(self, low: L, high: H) -> Value<T, Joint3<K, L, H>> {
        let is_ordered = match (low.source(), high.source()) {
            (Source::Int(low), Source::Int(high)) => low <= high,
            (Source::Float(low), Source::Float(high)) => low <= high,
            _ => true,
        };
        if !is_ordered {
            refuse(Error::new("the bounds of `clamp` are out of order, or one is NaN"));
        }
        if !T::DTYPE.is_float() {
            return self.max(low).min(high);
        }
        let (low, high) = (operand::<T>(low), operand::<T>(high));
        let below = compute(Op::Compare(Compare::Lt, self.get(), low)).get();
        let raised = compute(Op::Select(below, low, self.get())).get();
        let above = compute(Op::Compare(Compare::Gt, raised, high)).get();
        Value::of(Op::Select(above, high, raised))
    }

    /// The magnitude of a float or a signed integer.
    ///
    /// TLX's `abs`; `abs` in PTX.
    #[track_caller]
    pub fn abs(self) -> Self {
        Self::of(Op::Unary(Unary::Abs, self.get()))
    }

    /// Converts as Rust's `as` does. Conversion to `bool` gives `self != 0`.
    ///
    /// Conversion to a [`Narrow`](crate::Narrow) float saturates, and rounds to nearest even, or up
    /// for [`e8m0`](crate::e8m0), two elements at a time (`cvt.rn.satfinite.e4m3x2.f32` and its
    /// kin). A tile of [`e2m1x2`](crate::e2m1x2) has half the columns of the numbers that it holds.
    /// sm_90a converts only FP8.
    ///
    /// TLX's `.to(dtype)`; `cvt` in PTX.
    ///
    /// ```
    /// # use tlx::*;
    /// #[tlx::kernel]
    /// fn to_fp4(x: Ptr<f32>, out: Ptr<e2m1x2>) {
    ///     (out + arange(128)).store((x + arange(256)).load().to());
    /// }
    /// # to_fp4().unwrap();
    /// ```
    #[track_caller]
    pub fn to<U: Element>(self) -> Value<U, K> {
        if T::DTYPE == U::DTYPE {
            return Value::new(self.handle);
        }
        match (T::DTYPE, U::DTYPE) {
            (Dtype::E2m1x2, _) => Value::<f16, K>::new(unpack_fp4(self.handle)).to(),
            (_, Dtype::E2m1x2) => Value::new(pack_fp4(self.to::<f32>().handle)),
            _ => Value::of(Op::Cast(self.get(), U::DTYPE)),
        }
    }

    /// The same bits, as another type of the same size.
    ///
    /// TLX's `.to(dtype, bitcast=True)`; nothing in PTX.
    #[track_caller]
    pub fn bitcast<U: Element>(self) -> Value<U, K> {
        let (from, to) = (T::DTYPE, U::DTYPE);
        if from.bytes() != to.bytes() || [from, to].contains(&Dtype::Bool) {
            let error = Error::new(format!("{from} and {to} do not have the same number of bits"));
            refuse(error.help(format!("`.to::<{to}>()` converts the value")));
        }
        Value::of(Op::Bitcast(self.get(), to))
    }

    /// Repeats a scalar, or a tile along its axes of extent 1.
    ///
    /// TLX's `broadcast_to`; nothing in PTX.
    #[track_caller]
    pub fn broadcast_to(self, shape: impl Into<Shape>) -> Tile<T> {
        Value::of(Op::Broadcast(self.get(), shape.into()))
    }
}

#[track_caller]
pub(crate) fn binary<T: Element, K>(kind: Binary, a: impl Input, b: impl Input) -> Value<T, K> {
    if let (Binary::Div | Binary::Rem, Source::Int(0)) = (kind, b.source()) {
        refuse(Error::new("this divides by zero"));
    }
    Value::of(Op::Binary(kind, operand::<T>(a), operand::<T>(b)))
}

impl<T: Int, K: Kind> Value<T, K> {
    /// The quotient, rounded towards positive infinity.
    ///
    /// TLX's `cdiv`; `div` or a shift in PTX, and a few additions.
    #[track_caller]
    pub fn div_ceil<R: Operand<T>>(self, divisor: R) -> Value<T, Joint<K, R>> {
        if let Source::Int(known @ 1..) = divisor.source()
            && known.count_ones() == 1
            && known < 1 << (8 * T::DTYPE.bytes() - 1)
        {
            // A shift rounds down, and any rest carries 1.
            let (mask, shift) = ((known - 1) as u64, known.ilog2());
            let carry: Self = binary(Binary::Add, self & mask, mask);
            return binary(Binary::Add, self >> shift, carry >> shift);
        }
        // Division already rounds a negative quotient up. For a positive one, `self` takes a step
        // towards 0, which cannot overflow, and the quotient gains 1.
        let sign: Self = match divisor.source() {
            _ if !T::DTYPE.is_signed_integer() => binary(Binary::Min, self, 1),
            Source::Int(0..) => binary(Binary::Min, self.max(0), 1),
            _ => {
                let is_negative = Op::Compare(Compare::Lt, operand::<T>(divisor), operand::<T>(0));
                let (down, up) = (self.clamp(-1, 0).get(), self.clamp(0, 1).get());
                Value::of(Op::Select(compute(is_negative).get(), down, up))
            }
        };
        let quotient: Self = binary(Binary::Div, self - sign, divisor);
        binary(Binary::Add, quotient, sign & 1)
    }
}

impl<T: Float, K: Kind> Value<T, K> {
    /// `self * factor + addend`, rounded once.
    ///
    /// TLX's `fma`; `fma.rn` in PTX. [`Value`] has an example.
    #[track_caller]
    pub fn mul_add<A: Operand<T>, B: Operand<T>>(
        self,
        factor: A,
        addend: B,
    ) -> Value<T, Joint3<K, A, B>> {
        Value::of(Op::MulAdd(self.get(), operand::<T>(factor), operand::<T>(addend)))
    }
}

macro_rules! approximations {
    ($($name:ident: $kind:ident, $what:literal, $tlx:literal, $ptx:literal;)*) => {$(
        #[doc = concat!($what, ", by the hardware's approximation, which flushes subnormals.")]
        ///
        #[doc = concat!("TLX's ", $tlx, "; `", $ptx, "` in PTX. [`Value`] has an example.")]
        #[track_caller]
        pub fn $name(self) -> Self {
            Self::of(Op::Unary(Unary::$kind, self.get()))
        }
    )*};
}

impl<K: Kind> Value<f32, K> {
    approximations! {
        exp2: Exp2, "2 to this power", "`exp2`", "ex2.approx";
        log2: Log2, "The logarithm to base 2", "`log2`", "lg2.approx";
        recip: Recip, "The reciprocal", "`1 / x`", "rcp.approx";
        sqrt: Sqrt, "The square root", "`sqrt`", "sqrt.approx";
        rsqrt: Rsqrt, "The reciprocal of the square root", "`rsqrt`", "rsqrt.approx";
        tanh: Tanh, "The hyperbolic tangent", "`libdevice.tanh`", "tanh.approx";
    }
}

impl<T: Element> Tile<T> {
    /// The extent of each axis, outermost first.
    pub fn shape(self) -> Shape {
        self.handle.ty().shape().expect("a tile has a shape")
    }

    /// The largest element along `axis`, which stays with extent 1.
    ///
    /// TLX's `max` with `keep_dims=True`. It reduces within a thread, then through `shfl.sync.bfly`
    /// or `redux.sync` in PTX, then through shared memory between warps. [`Value`] has an example.
    #[track_caller]
    pub fn reduce_max(self, axis: usize) -> Self {
        Self::of(Op::Reduce { kind: Reduction::Max, tile: self.get(), axis })
    }

    /// The smallest element along `axis`, which stays with extent 1.
    ///
    /// TLX's `min` with `keep_dims=True`. It works as [`reduce_max`](Self::reduce_max) does.
    #[track_caller]
    pub fn reduce_min(self, axis: usize) -> Self {
        Self::of(Op::Reduce { kind: Reduction::Min, tile: self.get(), axis })
    }

    /// The sum along `axis`, which stays with extent 1.
    ///
    /// TLX's `sum` with `keep_dims=True`. It works as [`reduce_max`](Self::reduce_max) does.
    #[track_caller]
    pub fn reduce_sum(self, axis: usize) -> Self {
        Self::of(Op::Reduce { kind: Reduction::Sum, tile: self.get(), axis })
    }

    /// Inserts an axis of extent 1, which becomes number `axis`.
    ///
    /// TLX's `expand_dims`, or an index of `None`; nothing in PTX. [`arange`] has an example.
    #[track_caller]
    pub fn expand_dims(self, axis: usize) -> Self {
        let shape = self.shape();
        let halves = shape.split_at_checked(axis);
        match halves.and_then(|(outer, inner)| Shape::new(&[outer, &[1], inner].concat())) {
            Some(expanded) => Self::of(Op::Reshape(self.get(), expanded)),
            None => refuse(
                Error::new(format!("a tile of shape {shape} cannot gain an axis {axis}"))
                    .note(format!("axes count from 0, and there are at most {MAX_RANK}")),
            ),
        }
    }

    /// Drops `axis`, whose extent must be 1.
    ///
    /// A case of TLX's `reshape`; nothing in PTX.
    #[track_caller]
    pub fn squeeze(self, axis: usize) -> Self {
        let shape = self.shape();
        if shape.get(axis) != Some(&1) {
            let error = Error::new(format!("the shape {shape} has no axis {axis} of extent 1"));
            refuse(error.help("reduce or `slice` that axis first"));
        }
        let squeezed = Shape::new(&[&shape[..axis], &shape[axis + 1..]].concat());
        Self::of(Op::Reshape(self.get(), squeezed.expect("it has fewer axes")))
    }

    /// The part of this `shape` that starts at `origin`.
    ///
    /// TLX does this with `reshape` and `split`. It is nothing in PTX if each element stays in its
    /// thread, and otherwise goes through shared memory.
    ///
    /// ```
    /// use tlx::*;
    ///
    /// #[tlx::kernel]
    /// fn upper_half(data: Ptr<f32>) {
    ///     let tile = (data + arange(256)).load().expand_dims(0);
    ///     (data + arange(128)).store(tile.slice([0, 128], [1, 128]).squeeze(0));
    /// }
    /// # upper_half().unwrap();
    /// ```
    #[track_caller]
    pub fn slice(self, origin: impl Into<Shape>, shape: impl Into<Shape>) -> Self {
        Self::of(Op::Slice { tile: self.get(), origin: origin.into(), shape: shape.into() })
    }
}

impl Tile<bool> {
    /// Whether the running warp holds a true element (`vote.sync.any`).
    ///
    /// Unlike other scalars, it may differ between the warps of a task. So use it only to skip
    /// work that would change nothing, and put no barrier, dot or TMA copy under it.
    ///
    /// TLX does this with `vote_ballot_sync`.
    ///
    /// ```
    /// use tlx::*;
    ///
    /// #[tlx::kernel]
    /// fn clip(data: Ptr<f32>) {
    ///     let mut tile = (data + arange(128)).load();
    ///     if (tile > 1.0).any_in_warp() {
    ///         tile = tile.min(1.0);
    ///     }
    ///     (data + arange(128)).store(tile);
    /// }
    /// # clip().unwrap();
    /// ```
    #[track_caller]
    pub fn any_in_warp(self) -> Bool {
        Value::of(Op::AnyInWarp(self.get()))
    }
}

impl<T: Element, K: Kind> Input for Value<T, K> {
    type Element = T;
    type Kind = K;

    fn source(self) -> Source {
        Source::Device(self.handle)
    }
}

impl<T, K> State for Value<T, K> {
    fn visit(&mut self, visitor: &mut Visitor) {
        self.handle.visit(visitor);
    }
}

impl<T, K> fmt::Debug for Value<T, K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.handle.fmt(f)
    }
}
