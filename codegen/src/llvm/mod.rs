//! Everything that touches LLVM.

mod emitter;
mod failures;
pub(crate) mod loader;
mod machine;
mod values;

pub(crate) use emitter::Emitter;
pub(crate) use machine::Machine;
pub(crate) use values::{Arithmetic, Memory, Ty, V};
