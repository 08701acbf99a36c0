//! The simulated card.
//!
//! The [`scheduler`] gives turns to each [`warp`], each of whose instructions is one [`step`]. An
//! asynchronous instruction only queues an [`event`], which the scheduler fires later. Steps and
//! events reach memory through the [`bus`] alone.

mod barrier;
mod block_scaling;
mod bounds;
mod bulk_copy;
mod bus;
mod cluster;
mod collective;
mod divergence;
mod event;
mod launch;
mod launch_control;
mod livelock;
mod load_store;
mod lull;
mod matrix;
mod mbarrier;
mod mma;
mod register_budget;
mod registers;
mod report;
mod scheduler;
mod step;
mod tcgen05;
mod tensor_copy;
mod tensor_map;
mod tensor_memory;
mod tensor_product;
mod tensor_transfer;
mod thread_copy;
mod timing;
mod undefined;
mod warp;
mod wgmma;
mod wgmma_registers;

pub use bus::SharedAddress;
pub use event::{Origin, Unit};
pub use launch::Launch;
pub use scheduler::run;
pub use tensor_memory::TensorLanes;
pub use warp::WarpId;
