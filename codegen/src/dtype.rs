//! Element types as a bundle names them.

use tlx_ir::Dtype;

pub(crate) fn abi_dtype(dtype: Dtype) -> tlx_abi::Dtype {
    dtype.to_string().parse().expect("the IR and the bundle name their types alike")
}
