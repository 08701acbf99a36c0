//! Code of the author's own that runs on the elements of tiles: closures and PTX.

use tlx_ir::{self as ir, Block, Dtype, Error, InlinePtx, Location, Op, Type};

use crate::trace::{build, record, refuse, with};
use crate::{Element, Kind, Scalar, Tiled, Value, Values};

/// Runs `body` on the elements at each place of a tile, or of a tuple of tiles. TLX's
/// `map_elementwise`.
///
/// `body` computes scalars, and each element takes its own way through its branches and loops.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn collatz(data: Ptr<i32>) {
///     let at = data + arange(128);
///     at.store(map_elementwise(at.load(), |n| if n % 2 == 0 { n / 2 } else { n * 3 + 1 }));
/// }
/// # collatz().unwrap();
/// ```
#[track_caller]
pub fn map_elementwise<V: Values<Tiled>, R: Values<Scalar>>(
    tiles: V,
    body: impl Fn(V::As<Scalar>) -> R,
) -> R::As<Tiled> {
    let body = closure(&V::dtypes(), |params| body(Values::take(params)).list());
    Values::take(&mut &*record(Op::Map { tiles: tiles.list(), body }))
}

/// Combines the elements of a tile, or of a tuple of tiles, along `axis`, which stays with extent
/// 1. TLX's `reduce`; `shfl.sync.bfly` within a warp, and shared memory between warps.
///
/// The order is the compiler's, so `combine` must be associative and commutative.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn argmax(data: Ptr<f32>, out: Ptr<i32>) {
///     let i = arange(256);
///     let (_, best) = reduce(((data + i).load(), i), 0, |(a, i), (b, j)| {
///         if a > b || (a == b && i < j) { (a, i) } else { (b, j) }
///     });
///     out.store(best.item());
/// }
/// # argmax().unwrap();
/// ```
#[track_caller]
pub fn reduce<V: Values<Tiled>>(
    tiles: V,
    axis: usize,
    combine: impl Fn(V::As<Scalar>, V::As<Scalar>) -> V::As<Scalar>,
) -> V {
    let combine = closure(&V::dtypes().repeat(2), |params| {
        combine(Values::take(params), Values::take(params)).list()
    });
    V::take(&mut &*record(Op::Fold { tiles: tiles.list(), axis, parts: 1, combine }))
}

#[track_caller]
fn closure(params: &[Dtype], body: impl Fn(&mut &[ir::Value]) -> Vec<ir::Value>) -> Block {
    let types = Vec::from_iter(params.iter().copied().map(Type::Scalar));
    let params = build(Location::caller(), |builder| Ok(builder.open(&types)));
    // Like a loop's body, it runs once here and many times on the device.
    let location = Location::caller();
    with(|trace| trace.control.push(location));
    let yields = body(&mut &*params);
    with(|trace| trace.control.pop());
    build(Location::caller(), |builder| builder.close(yields))
}

/// PTX for [`inline_asm_elementwise`], with its options.
#[derive(Clone, Debug)]
#[must_use]
pub struct Asm(InlinePtx);

impl Asm {
    /// PTX that takes one element of each input, and only computes its results.
    pub fn new(text: impl Into<String>) -> Self {
        Self(InlinePtx { text: text.into(), results: vec![], pack: 1, is_pure: true })
    }

    /// Takes and gives `count` elements of each operand at once, a power of two. Which elements
    /// come together depends on the layout, and some may come twice.
    pub fn pack(self, count: usize) -> Self {
        Self(InlinePtx { pack: count, ..self.0 })
    }

    /// Keeps the PTX in its place, even if its results are unused. TLX's `is_pure=False`. Every
    /// thread runs it, those that hold copies of an element too.
    pub fn with_effects(self) -> Self {
        Self(InlinePtx { is_pure: false, ..self.0 })
    }
}

/// Runs PTX on the elements of `inputs`, which are all tiles or all scalars. TLX's
/// `inline_asm_elementwise`.
///
/// `$0`, `$1`, .. are the registers of the results and then of the inputs; their types follow from
/// the element types. Elements of 32 or 64 bits take a register each. Smaller ones share 32-bit
/// registers, first element lowest, or a 16-bit one if they fill no more. The text is a scope of
/// its own, so it may declare registers. What ptxas refuses is reported at this call.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn relu(data: Ptr<f16>) {
///     let at = data + arange(256);
///     let asm = Asm::new(".reg .b32 zero; mov.b32 zero, 0; max.f16x2 $0, $1, zero;").pack(2);
///     let positive: Tile<f16> = inline_asm_elementwise(asm, at.load());
///     at.store(positive);
/// }
/// # relu().unwrap();
/// ```
#[track_caller]
pub fn inline_asm_elementwise<K: Kind, R: Values<K>>(asm: Asm, inputs: impl Values<K>) -> R {
    let (ptx, inputs) = (InlinePtx { results: R::dtypes(), ..asm.0 }, inputs.list());
    if K::IS_TILED && inputs.is_empty() {
        refuse(Error::new("PTX that gives tiles takes their shape from an input, but has none"));
    }
    if ptx.is_pure && ptx.results.is_empty() {
        refuse(
            Error::new("this PTX gives nothing, so it would be dropped")
                .help("add `.with_effects()`"),
        );
    }
    R::take(&mut &*record(Op::InlinePtx(ptx, inputs)))
}

/// The same value, which LLVM takes for a new one. So it is computed before this point, and nothing
/// that comes from it is lifted out of a loop; either spares registers. Its elements have 32 bits, or
/// 16 in a tile. TLX has nothing like it, and it takes no instruction.
///
/// ```
/// # use tlx::*;
/// #[tlx::kernel]
/// fn fill(data: Ptr<i32>, first: I32, n: I32) {
///     for i in 0..n {
///         (data + i * 512 + arange(512)).store(opaque(first) + arange(512));
///     }
/// }
/// # fill().unwrap();
/// ```
#[track_caller]
pub fn opaque<T: Element, K: Kind>(value: Value<T, K>) -> Value<T, K> {
    let bytes = T::DTYPE.bytes();
    if bytes != 4 && !(bytes == 2 && K::IS_TILED) {
        refuse(Error::new(format!("this value of {} cannot be made opaque", T::DTYPE)));
    }
    inline_asm_elementwise(Asm::new("mov.b32 $0, $1;").pack(4 / bytes).with_effects(), value)
}
