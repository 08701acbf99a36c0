//! Tests of the simulator's checks: known faults, mutants and damaged PTX.

#![warn(missing_docs)]

mod attention;
mod block;
mod mutants;

pub use attention::{Case, HEAD_DIM, Outputs, named, shipped};
pub use block::run_block;
pub use mutants::{Mutant, Verdict, mutants};
