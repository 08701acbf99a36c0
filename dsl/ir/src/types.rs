//! Element types, shapes and the types of SSA values.

use std::fmt;
use std::ops::{Deref, DerefMut};

/// An element type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Dtype {
    Bool,
    I8,
    U8,
    I16,
    U16,
    I32,
    U32,
    I64,
    U64,
    F16,
    Bf16,
    F32,
    E4m3,
    E5m2,
    E8m0,
    /// This and the next lie in the low six bits of a byte.
    E2m3,
    E3m2,
    /// Two FP4 numbers, the first in the low four bits.
    E2m1x2,
}

impl Dtype {
    /// The size in memory.
    pub fn bytes(self) -> usize {
        match self {
            Dtype::Bool | Dtype::I8 | Dtype::U8 => 1,
            Dtype::E4m3 | Dtype::E5m2 | Dtype::E8m0 => 1,
            Dtype::E2m3 | Dtype::E3m2 | Dtype::E2m1x2 => 1,
            Dtype::I16 | Dtype::U16 | Dtype::F16 | Dtype::Bf16 => 2,
            Dtype::I32 | Dtype::U32 | Dtype::F32 => 4,
            Dtype::I64 | Dtype::U64 => 8,
        }
    }

    /// Whether it is a float that has arithmetic, which a narrow one has not.
    pub fn is_float(self) -> bool {
        self.is_half() || self == Dtype::F32
    }

    pub fn is_half(self) -> bool {
        matches!(self, Dtype::F16 | Dtype::Bf16)
    }

    /// Whether it is a float of at most a byte, which is only stored and converted.
    pub fn is_narrow(self) -> bool {
        use Dtype::*;
        matches!(self, E4m3 | E5m2 | E8m0 | E2m3 | E3m2 | E2m1x2)
    }

    /// The byte that holds exactly `number` in a narrow type; in both halves, for FP4.
    pub fn encode(self, number: f64) -> Option<u8> {
        let (exponent_bits, fraction_bits, largest) = match self {
            Dtype::E4m3 => (4, 3, 0x7e),
            Dtype::E5m2 => (5, 2, 0x7b),
            Dtype::E2m3 => (2, 3, 0x1f),
            Dtype::E3m2 => (3, 2, 0x1f),
            Dtype::E2m1x2 => (2, 1, 0x7),
            Dtype::E8m0 => return (0..255).find(|&e| 2f64.powi(i32::from(e) - 127) == number),
            _ => return None,
        };
        let magnitude = |code: u8| {
            let (exponent, fraction) = (code >> fraction_bits, code % (1 << fraction_bits));
            let significand = fraction + (exponent.min(1) << fraction_bits);
            let bias = (1 << (exponent_bits - 1)) - 1;
            f64::from(significand) * 2f64.powi(i32::from(exponent.max(1)) - bias - fraction_bits)
        };
        let sign = u8::from(number.is_sign_negative()) << (exponent_bits + fraction_bits);
        let code = sign | (0..=largest).find(|&code| magnitude(code) == number.abs())?;
        Some(if self == Dtype::E2m1x2 { code * 0x11 } else { code })
    }

    pub fn is_integer(self) -> bool {
        !self.is_float() && !self.is_narrow() && self != Dtype::Bool
    }

    pub fn is_signed_integer(self) -> bool {
        matches!(self, Dtype::I8 | Dtype::I16 | Dtype::I32 | Dtype::I64)
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// The most axes that a tile or a tensor may have.
pub const MAX_RANK: usize = 5;

/// One number for each axis, outermost first: extents, or the coordinates of an element.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Shape {
    axes: [usize; MAX_RANK],
    rank: usize,
}

impl Shape {
    /// `None` if there are more than [`MAX_RANK`] axes.
    pub fn new(extents: &[usize]) -> Option<Self> {
        let mut axes = [0; MAX_RANK];
        axes.get_mut(..extents.len())?.copy_from_slice(extents);
        Some(Self { axes, rank: extents.len() })
    }

    /// The coordinates of the first element of this shape.
    #[doc(hidden)]
    pub fn origin(self) -> Self {
        Self { axes: [0; MAX_RANK], rank: self.rank }
    }

    pub fn elements(&self) -> usize {
        self.iter().fold(1, |product, &extent| product.saturating_mul(extent))
    }

    pub fn with(mut self, axis: usize, extent: usize) -> Self {
        self[axis] = extent;
        self
    }

    #[doc(hidden)]
    pub fn reversed(mut self) -> Self {
        self.reverse();
        self
    }

    /// The shape whose axis `i` is axis `order[i]` of this one.
    #[doc(hidden)]
    pub fn permuted(self, mut order: Shape) -> Self {
        order.iter_mut().for_each(|axis| *axis = self[*axis]);
        order
    }

    /// The product of the extents inside `axis`: its stride in row-major order.
    #[doc(hidden)]
    pub fn stride(self, axis: usize) -> usize {
        self[axis + 1..].iter().product()
    }

    /// The sum of two coordinates.
    #[doc(hidden)]
    pub fn plus(mut self, other: Shape) -> Self {
        self.iter_mut().zip(other.iter()).for_each(|(a, b)| *a += b);
        self
    }
}

impl<const N: usize> From<[usize; N]> for Shape {
    fn from(extents: [usize; N]) -> Self {
        const { assert!(N <= MAX_RANK, "a shape has at most five axes") };
        Self::new(&extents).expect("the rank was checked")
    }
}

impl Deref for Shape {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.axes[..self.rank]
    }
}

impl DerefMut for Shape {
    fn deref_mut(&mut self) -> &mut [usize] {
        &mut self.axes[..self.rank]
    }
}

impl fmt::Debug for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", &**self)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The type of an SSA value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Type {
    /// One value, the same in every thread of a task.
    Scalar(Dtype),
    /// An array in the registers of a task.
    Tile(Dtype, Shape),
    /// An `f32` tile that the tensor cores may still be writing.
    InFlight(Shape),
    /// An address in global memory.
    Pointer(Dtype),
    /// A tensor in global memory, for TMA.
    Descriptor(Dtype),
}

impl Type {
    pub fn dtype(self) -> Dtype {
        match self {
            Type::InFlight(_) => Dtype::F32,
            Type::Scalar(dtype)
            | Type::Tile(dtype, _)
            | Type::Pointer(dtype)
            | Type::Descriptor(dtype) => dtype,
        }
    }

    /// The shape of a value that is spread over threads.
    pub fn shape(self) -> Option<Shape> {
        match self {
            Type::Tile(_, shape) | Type::InFlight(shape) => Some(shape),
            Type::Scalar(_) | Type::Pointer(_) | Type::Descriptor(_) => None,
        }
    }

    /// A tile of `shape`, or a scalar if there is none.
    pub fn of(dtype: Dtype, shape: Option<Shape>) -> Self {
        shape.map_or(Type::Scalar(dtype), |shape| Type::Tile(dtype, shape))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Type::Scalar(dtype) => write!(f, "{dtype}"),
            Type::Tile(dtype, shape) => write!(f, "{dtype}{shape}"),
            Type::InFlight(shape) => write!(f, "in_flight{shape}"),
            Type::Pointer(dtype) => write!(f, "ptr<{dtype}>"),
            Type::Descriptor(dtype) => write!(f, "desc<{dtype}>"),
        }
    }
}
