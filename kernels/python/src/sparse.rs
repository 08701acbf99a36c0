//! Sparse attention on the Python half's tensors.

use pyo3::prelude::*;
use tlx_kernels::{Attention, Blocks, Selection};
use tlx_runtime::{Device, Result};

use crate::attention::{Call, view, with_scratch};
use crate::tensor::RawTensor;

/// A mask, or the counts and the indices of each list; the number of key blocks; and their size.
#[derive(FromPyObject)]
pub struct RawBlocks(Vec<RawTensor>, usize, [usize; 2]);

impl Call {
    /// As [`Call::with`], on any `blocks`.
    pub fn with_blocks(
        &self,
        blocks: Option<RawBlocks>,
        run: impl FnOnce(&Device, Attention) -> PyResult<Result<()>>,
    ) -> PyResult<()> {
        self.with(|device, attention| {
            let Some(RawBlocks(raw, key_blocks, [queries, keys])) = &blocks else {
                return run(device, attention);
            };
            let views = raw.iter().map(|tensor| view(device, "blocks", tensor));
            let tensors = match views.collect::<Result<Vec<_>>>() {
                Ok(tensors) => tensors,
                Err(error) => return Ok(Err(error)),
            };
            let blocks = match tensors[..] {
                [mask] => Blocks::mask(mask),
                _ => Blocks::lists(tensors.as_chunks().0, *key_blocks),
            };
            run(device, attention.blocks(blocks.size(*queries, *keys)))
        })
    }
}

/// Enqueues the selection of blocks, given the ratio, the size of a query block and whether the
/// diagonal is kept.
#[pyfunction]
pub fn select_blocks(
    call: Call,
    selection: (f32, usize, bool),
    mask: RawTensor,
    allocate: &Bound<PyAny>,
) -> PyResult<()> {
    let (ratio, query_block, keep_diagonal) = selection;
    let selection = Selection::new(ratio).query_block(query_block).keep_diagonal(keep_diagonal);
    call.with(|device, attention| {
        let mask = || view(device, "mask", &mask);
        let bytes = mask().and_then(|it| attention.select_scratch_bytes(selection, it.shape()));
        with_scratch(allocate, device, attention, bytes, |it| it.select(device, selection, mask()?))
    })
}
