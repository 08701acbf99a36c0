//! The CUDA backend. Only this module calls the driver.

mod alarm;
mod capture;
mod context;
mod function;
mod memory;
mod stopwatch;
mod streams;
mod tensor_map;
mod watchdog;

pub(crate) use context::{Gpu, Stream};
pub(crate) use memory::Allocation;
