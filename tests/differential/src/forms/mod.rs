//! The forms that are compared, by family.

mod built_map;
mod convert;
mod float;
mod integer;
mod memory;
mod mma;
mod sync;
mod tma;
mod wgmma;

pub use convert::conversions;
pub use float::floats;
pub use integer::integers;
pub use memory::memory;
pub use mma::mma;
pub use sync::{barriers, trap, warps};
pub use tma::{built_maps, bulk_copies, misaligned_box, negative_store, tile_reductions, tiles};
pub use wgmma::wgmma;

use crate::Case;

/// Every case of every family.
pub fn all() -> Vec<Case> {
    let scalar = [integers, floats, conversions, memory, warps, barriers, mma];
    let asynchronous = [tiles, built_maps, tile_reductions, bulk_copies, wgmma];
    let faulting = [trap, misaligned_box, negative_store];
    scalar.iter().chain(&asynchronous).chain(&faulting).flat_map(|family| family()).collect()
}
