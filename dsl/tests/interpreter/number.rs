//! The IR's arithmetic on integers of any width and on `f32`.

use std::fmt;

use Number::{Float, Int};
use tlx_ir::{Binary, Compare, Dtype, Unary};

use super::integers::exact;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Number {
    /// Also a `bool`. It is exact until it is `wrapped`.
    Int(i128),
    Float(f32),
}

/// The least and the greatest value of an integer type.
fn limits(dtype: Dtype) -> (i128, i128) {
    let count = if dtype == Dtype::Bool { 2 } else { 1 << (8 * dtype.bytes()) };
    let least = if dtype.is_signed_integer() { -count / 2 } else { 0 };
    (least, least + count - 1)
}

impl Number {
    pub fn int(self) -> i128 {
        let Int(number) = self else { panic!("{self} is no integer") };
        number
    }

    pub fn wrapped(self, dtype: Dtype) -> Self {
        let Int(number) = self else { return self };
        let (least, greatest) = limits(dtype);
        Int(least + (number.wrapping_sub(least) & (greatest - least)))
    }

    pub fn cast(self, to: Dtype) -> Self {
        match (self, to) {
            (_, Dtype::Bool) => Int((self != Int(0) && self != Float(0.0)).into()),
            (Int(number), Dtype::F32) => Float(number as f32),
            (Float(number), _) => Int((number as i128).clamp(limits(to).0, limits(to).1)),
            _ => self,
        }
    }

    pub fn unary(self, kind: Unary) -> Self {
        match (kind, self) {
            (Unary::Neg, Int(a)) => Int(-a),
            (Unary::Abs, Int(a)) => Int(a.abs()),
            (Unary::Not, Int(a)) => Int(!a),
            (Unary::Neg, Float(a)) => Float(-a),
            (Unary::Abs, Float(a)) => Float(a.abs()),
            _ => panic!("cannot interpret {kind:?}"),
        }
    }

    pub fn binary(self, kind: Binary, other: Self, dtype: Dtype) -> Self {
        if let (Float(a), Float(b)) = (self, other) {
            return Float(match kind {
                Binary::Add => a + b,
                Binary::Sub => a - b,
                Binary::Mul => a * b,
                Binary::Div => a / b,
                Binary::Min => a.min(b),
                Binary::Max => a.max(b),
                _ => panic!("floats have no {kind:?}"),
            });
        }
        Int(exact(kind, self.int(), other.int(), dtype.bytes()))
    }

    pub fn compare(self, kind: Compare, other: Self) -> bool {
        match kind {
            Compare::Eq => self == other,
            Compare::Ne => self != other,
            Compare::Lt => self < other,
            Compare::Le => self <= other,
            Compare::Gt => self > other,
            Compare::Ge => self >= other,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Int(number) => number.fmt(f),
            Float(number) => number.fmt(f),
        }
    }
}
