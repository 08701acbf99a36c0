//! Executes and checks Hopper and Blackwell PTX on a CPU.
//!
//! [`Module::parse`] reads PTX text, and [`Module::launch`] runs one of its kernels on a
//! [`Memory`], which stands for a card's global memory.

#![warn(missing_docs)]

mod check;
mod decode;
mod error;
mod machine;
mod memory;
mod module;
mod numeric;
mod options;
mod program;
mod ptx;
mod tensor_map;

pub use check::Rule;
pub use error::{Error, ErrorKind};
pub use memory::Memory;
pub use module::{Module, Stats};
pub use options::{Options, Stop};
pub use tensor_map::encode_tensor_map;
