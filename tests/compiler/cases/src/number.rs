//! The element types, on the host.

use std::fmt::Debug;

use tlx::{Element, Input, Operand, Scalar, bf16, f16};
use tlx_abi::Dtype;

/// An element type, with Rust's own conversions.
pub trait Number:
    Element + Input<Element = Self, Kind = Scalar> + Operand<Self> + PartialOrd + Debug
{
    const TYPE: Dtype;
    const IS_FLOAT: bool = matches!(Self::TYPE, Dtype::F16 | Dtype::Bf16 | Dtype::F32);

    fn bits(self) -> u64;
    fn of_bits(bits: u64) -> Self;
    fn int(self) -> i128;
    fn of_int(number: i128) -> Self;
    fn float(self) -> f64;
    fn of_float(number: f64) -> Self;

    /// `self as U`.
    fn cast<U: Number>(self) -> U {
        if Self::IS_FLOAT { U::of_float(self.float()) } else { U::of_int(self.int()) }
    }

    /// The sum, which wraps or is rounded.
    fn plus(self, other: Self) -> Self {
        match Self::IS_FLOAT {
            true => Self::of_float(self.float() + other.float()),
            false => Self::of_int(self.int() + other.int()),
        }
    }
}

macro_rules! numbers {
    ($($ty:ty: $dtype:ident, $bits:expr, $of_bits:expr, $of_int:expr, $of_float:expr, $float:expr;)*) => {$(
        impl Number for $ty {
            const TYPE: Dtype = Dtype::$dtype;

            fn bits(self) -> u64 {
                $bits(self) as u64
            }

            fn of_bits(bits: u64) -> Self {
                $of_bits(bits as _)
            }

            fn int(self) -> i128 {
                match Self::TYPE {
                    _ if Self::IS_FLOAT => self.float() as i128,
                    Dtype::U64 => self.bits().into(),
                    _ => (self.bits() as i64).into(),
                }
            }

            fn of_int(number: i128) -> Self {
                $of_int(number)
            }

            fn float(self) -> f64 {
                $float(self)
            }

            fn of_float(number: f64) -> Self {
                $of_float(number)
            }
        }
    )*};
}

macro_rules! integers {
    ($($ty:ty: $dtype:ident),*) => {
        numbers!($($ty: $dtype, |x| x, |x| x, |x| x as $ty, |x| x as $ty, |x| x as f64;)*);
    };
}

macro_rules! halves {
    ($($ty:ident: $dtype:ident),*) => {
        numbers!($($ty: $dtype, $ty::to_bits, $ty::from_bits,
            |x| $ty::from_f32(to_odd(x as f32, (x as f32 as i128).abs().cmp(&i128::abs(x)) as i32)),
            |x| $ty::from_f32(to_odd(x as f32, f64::from(x as f32).abs().total_cmp(&f64::abs(x)) as i32)),
            f64::from;
        )*);
    };
}

integers!(u8: U8, i32: I32, u32: U32, i64: I64, u64: U64);
halves!(f16: F16, bf16: Bf16);
numbers! {
    f32: F32, f32::to_bits, f32::from_bits, |x| x as f32, |x| x as f32, f64::from;
    bool: Bool, u8::from, |x: u8| x & 1 != 0, |x| x != 0, |x| x != 0.0, |x| f64::from(u8::from(x));
}

/// Turns a number that was rounded to nearest into one rounded to odd, so that rounding it again to
/// a half is as good as rounding once. `excess` is the sign of what its magnitude gained.
fn to_odd(nearest: f32, excess: i32) -> f32 {
    let is_settled = !nearest.is_finite() || nearest.to_bits() & 1 == 1;
    if is_settled {
        nearest
    } else {
        f32::from_bits(nearest.to_bits().wrapping_add_signed(-excess))
    }
}
