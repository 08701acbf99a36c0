//! What the tests of the compiler and of attention share.

mod target;

pub use target::Target;

/// The debug builds that `tlx_build_harness::debug_build` made under a name, as one kernel.
#[macro_export]
macro_rules! debug_kernel {
    ($name:literal) => {
        ::tlx_runtime::Kernel::embedded(&[
            include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".sm_90a.tlx")),
            include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".sm_100a.tlx")),
        ])
    };
}
