//! The native half of the Python package `tlx_kernels`.
//!
//! It links to nothing of PyTorch's: the Python half allocates tensors and names streams, and this
//! reads the tensors through DLPack. `tlx_kernels/_native.pyi` gives the signatures.

mod attention;
mod block;
mod device;
mod dlpack;
mod error;
mod interrupt;
mod kernel;
mod options;
mod quantiser;
mod tensor;
mod variant;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::attention::{
        Plan, attention_backward, attention_forward, attention_plan, select_blocks,
    };
    #[pymodule_export]
    use crate::block::{block_backward, block_forward};
    #[pymodule_export]
    use crate::device::Device;
    #[pymodule_export]
    use crate::error::{KernelTimeout, SimulationError};
    #[pymodule_export]
    use crate::kernel::{Kernel, Shipped, shipped_kernels};
    #[pymodule_export]
    use crate::quantiser::{dequantise, quantise};
    #[pymodule_export]
    use crate::variant::Variant;

    #[pyo3::pyfunction]
    fn version() -> &'static str {
        env!("CARGO_PKG_VERSION")
    }
}
