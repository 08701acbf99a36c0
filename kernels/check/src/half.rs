//! The reference's precision for each element type of the inputs.

use tlx_reference::Precision;
use tlx_runtime::{Float, bf16, f16};

/// An element type of the tensor cores.
pub trait Half: Float {
    const PRECISION: Precision;
}

macro_rules! halves {
    ($($ty:ty: $precision:ident),*) => {$(
        impl Half for $ty {
            const PRECISION: Precision = Precision::$precision;
        }
    )*};
}

halves!(bf16: Bf16, f16: F16);
