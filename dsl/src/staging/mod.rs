//! The other half of the macros: each construct runs as plain Rust or is recorded, by its types.

pub mod branch;
pub mod capture;
pub mod cells;
pub mod compare;
pub mod loops;
mod region;
