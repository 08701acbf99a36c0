//! Runs generated PTX on a Hopper card and on the simulator, and compares what they write.
//!
//! | Variable | Effect |
//! |---|---|
//! | `TLX_DIFFERENTIAL_SAVE=DIR` | appends the card's outputs to `DIR/card.bin` |
//! | `TLX_DIFFERENTIAL_REPLAY=DIR` | takes them from there, and needs no GPU |

mod case;
mod compare;
pub mod forms;
mod lanes;
mod record;
mod values;

pub use case::Case;
pub use compare::{compare_with_card, simulator};
