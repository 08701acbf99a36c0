//! The native half of the Python package `tlx_kernels`.
//!
//! It links to nothing of PyTorch's: it reads tensors through DLPack, and calls Python for the rest.
//! `tlx_kernels/_native.pyi` gives the signatures.

mod attention;
mod block;
mod cache;
mod device;
mod dlpack;
mod error;
mod interrupt;
mod kernel;
mod merge;
mod options;
mod prepared;
mod quantiser;
mod tensor;
mod torch;
mod tuning;
mod variant;
mod written;

#[pyo3::pymodule]
mod _native {
    use pyo3::prelude::*;
    use pyo3::types::IntoPyDict;

    #[pymodule_export]
    use crate::attention::{
        Plan, attention_backward, attention_forward, attention_plan, select_blocks,
    };
    #[pymodule_export]
    use crate::block::{block_backward, block_forward};
    #[pymodule_export]
    use crate::cache::attention_on_cache;
    #[pymodule_export]
    use crate::device::{Device, current_simulator, explain_traps, synchronize};
    #[pymodule_export]
    use crate::error::{KernelTimeout, SimulationError};
    #[pymodule_export]
    use crate::kernel::{Kernel, Shipped, shipped_kernels};
    #[pymodule_export]
    use crate::merge::{merge_backward, merge_forward, merge_takes};
    #[pymodule_export]
    use crate::prepared::{call_prepared, call_repeatably, forbid_repeats};
    #[pymodule_export]
    use crate::quantiser::{dequantise, quantise, quantise_inputs};
    #[pymodule_export]
    use crate::tensor::readable_gradient;
    #[pymodule_export]
    use crate::torch::new_empty;
    #[pymodule_export]
    use crate::tuning::{Tuning, close_blocks_of_lost_threads, tuning_file};
    #[pymodule_export]
    use crate::variant::read_variant;

    #[pyfunction]
    fn version() -> &'static str {
        env!("CARGO_PKG_VERSION")
    }

    #[pymodule_init]
    fn init(module: &Bound<PyModule>) -> PyResult<()> {
        let (py, name) = (module.py(), module.name()?.to_string());
        if let Some((package, _)) = name.rsplit_once('.') {
            crate::torch::PACKAGE.get_or_init(|| package.to_owned());
        }
        py.import("atexit")?.call_method1("register", (module.getattr("explain_traps")?,))?;
        let hook = [("after_in_child", module.getattr("close_blocks_of_lost_threads")?)];
        py.import("os")?
            .call_method("register_at_fork", (), Some(&hook.into_py_dict(py)?))
            .map(drop)
    }
}
