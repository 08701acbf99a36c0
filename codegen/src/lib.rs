//! Compiles tlx kernels to PTX and cubins.
//!
//! A build script uses [`Build`], which also generates a typed launcher for each kernel. Tests and
//! tuning programs use [`Compiler`].

#![warn(missing_docs)]

mod annotate;
mod backends;
mod build;
mod comments;
mod compile;
mod dtype;
mod layout;
mod llvm;
mod lower;
mod passes;
mod plan;
mod program;
mod target;
mod unfuse;

pub use build::{Build, Compiled, Compiler, Report, inspect};
pub use tlx_abi::{Arch, Bundle};
pub use tlx_ir::{Error, Kernel};
