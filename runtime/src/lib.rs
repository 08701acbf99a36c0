//! Runs tlx kernels on a CUDA device or on the simulator.
//!
//! A [`Device`] is either, and the same host code drives both. A [`Buffer`] owns memory on it, a
//! [`Tensor`] is a strided view of that memory, and [`Kernel::launch`] takes views and scalars by
//! parameter name.
//!
//! ```
//! use tlx_runtime::{Arch, Buffer, Device};
//!
//! let device = Device::cuda(0).unwrap_or_else(|_| Device::simulator(Arch::Sm100a));
//! let buffer = Buffer::from_slice(&device, &[1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?;
//! let transposed = buffer.view(&[2, 3])?.permute(&[1, 0])?;
//! assert_eq!((transposed.shape(), transposed.strides()), (&[3, 2][..], &[1, 3][..]));
//! # Ok::<(), tlx_runtime::Error>(())
//! ```

#![warn(missing_docs)]

mod alarm;
mod arguments;
mod buffer;
mod cache;
mod cuda;
mod device;
mod element;
mod error;
mod fenced;
mod interrupt;
mod kernel;
mod lock;
mod log;
mod narrow;
mod recording;
mod schedules;
mod simulator;
mod tensor;
mod timeline;
mod transfer;
mod tuning;

#[doc(hidden)]
pub use alarm::Complaint;
pub use arguments::Arg;
pub use buffer::Buffer;
pub use device::Device;
pub use element::Element;
pub use error::{Error, Result, StalledWait};
#[doc(hidden)]
pub use fenced::{Fenced, Float};
pub use half::{bf16, f16};
pub use kernel::Kernel;
#[doc(hidden)]
pub use kernel::Order;
pub use log::capture_prints;
pub use narrow::{e2m1x2, e2m3, e3m2, e4m3, e5m2, e8m0};
#[doc(hidden)]
pub use recording::{Operand, Recording};
pub use schedules::Schedules;
pub use tensor::{Tensor, Untyped};
pub use timeline::capture_timelines;
pub use tlx_abi::timeline::Timeline;
pub use tlx_abi::{self as abi, Arch, Bundle, Dtype};
pub use tlx_sim::{
    Error as SimulationError, ErrorKind as SimulationErrorKind, Options as SimulatorOptions, Rule,
    Stop,
};
pub use tuning::{Candidate, Tuning, tune};
