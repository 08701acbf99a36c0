//! The language's operations on two integers. The tests of random programs use this file too.

use tlx_ir::Binary;

/// The result for integers of so many `bytes`, before it wraps.
pub fn exact(kind: Binary, a: i128, b: i128, bytes: usize) -> i128 {
    let (divisor, shift) = (if b == 0 { 1 } else { b }, b & (8 * bytes as i128 - 1));
    match kind {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul => a.wrapping_mul(b),
        Binary::Div => a / divisor,
        Binary::Rem => a % divisor,
        Binary::Min => a.min(b),
        Binary::Max => a.max(b),
        Binary::And => a & b,
        Binary::Or => a | b,
        Binary::Xor => a ^ b,
        Binary::Shl => a << shift,
        Binary::Shr => a >> shift,
    }
}
