//! The types that device values are made of.

use half::{bf16, f16};
use tlx_ir::Dtype;

/// Keeps a trait to the types of this crate.
pub trait Sealed: Sync {}

/// A type that scalars, tiles and buffers can hold: `bool`, an [`Int`], a [`Float`] or a
/// [`Narrow`] float.
#[diagnostic::on_unimplemented(
    message = "the device has no element type `{Self}`",
    note = "it has bool, integers of 8 to 64 bits, f16, bf16, f32, and narrow floats such as e4m3"
)]
pub trait Element: Copy + Sealed + 'static {
    #[doc(hidden)]
    const DTYPE: Dtype;
}

/// A signed or unsigned integer of 8, 16, 32 or 64 bits.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an integer type of the device")]
pub trait Int: Element {}

/// [`f16`](struct@f16), [`bf16`] or `f32`.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a float type of the device")]
pub trait Float: Element {}

/// [`f16`](struct@f16) or [`bf16`], which the tensor cores multiply.
#[diagnostic::on_unimplemented(message = "the tensor cores take f16 or bf16, not `{Self}`")]
pub trait Half: Float {}

/// A float of at most a byte. It is stored, converted and multiplied by the tensor cores, and has
/// no arithmetic. An `f32` number stands for one where it is exact.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an FP8, FP6 or FP4 type")]
pub trait Narrow: Element {}

macro_rules! narrow_floats {
    ($($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        #[allow(non_camel_case_types, dead_code)]
        // No value is ever made. The byte is for `size_of`.
        pub struct $name(u8);

        impl crate::Operand<$name> for f32 {}
    )*};
}

narrow_floats! {
    /// FP8 up to 448, with a NaN and no infinity. TLX's `float8e4nv`.
    e4m3,
    /// FP8 up to 57344, with NaNs and infinities. TLX's `float8e5`.
    e5m2,
    /// The scale of a block, `2^(byte - 127)`, where 255 is NaN. PTX's `ue8m0`.
    e8m0,
    /// FP6 up to 7.5, in the low six bits of a byte.
    e2m3,
    /// FP6 up to 28, in the low six bits of a byte.
    e3m2,
    /// Two FP4 numbers up to 6, the first in the low four bits of the byte.
    e2m1x2,
}

macro_rules! elements {
    ($($ty:ty: $dtype:ident $(+ $class:ident)*;)*) => {$(
        impl Sealed for $ty {}
        impl Element for $ty {
            const DTYPE: Dtype = Dtype::$dtype;
        }
        $(impl $class for $ty {})*
    )*};
}

elements! {
    bool: Bool;
    i8: I8 + Int;
    u8: U8 + Int;
    i16: I16 + Int;
    u16: U16 + Int;
    i32: I32 + Int;
    u32: U32 + Int;
    i64: I64 + Int;
    u64: U64 + Int;
    f16: F16 + Float + Half;
    bf16: Bf16 + Float + Half;
    f32: F32 + Float;
    e4m3: E4m3 + Narrow;
    e5m2: E5m2 + Narrow;
    e8m0: E8m0 + Narrow;
    e2m3: E2m3 + Narrow;
    e3m2: E3m2 + Narrow;
    e2m1x2: E2m1x2 + Narrow;
}
