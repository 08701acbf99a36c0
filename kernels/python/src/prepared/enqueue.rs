//! The one way in which calls of the library reach a device: they are recorded, and then replayed.
//! So their scratch is known in time to come from PyTorch's allocator.

use std::cell::RefCell;
use std::sync::Arc;

use pyo3::prelude::*;
use tlx_runtime::{Device, Dtype, Recording, Result, Tensor};

use super::trace::{self, Note, Source};
use crate::device::Site;
use crate::error::exception_on;
use crate::tensor::RawTensor;
use crate::torch::{Allocator, Blank};

pub struct Recorded {
    recording: Recording,
    scratch: Option<Blank>,
}

thread_local! {
    /// That of each operand, while this thread records.
    static SOURCES: RefCell<Option<Vec<Source>>> = const { RefCell::new(None) };
}

/// Enqueues what `call` does, without the interpreter's lock. All its tensors must outlive this.
pub fn enqueue(
    py: Python,
    site: &Site,
    call: impl Send + FnOnce(&Device) -> Result<()>,
) -> PyResult<()> {
    SOURCES.set(Some(Vec::with_capacity(8)));
    let recording = py.detach(|| Recording::of(&site.device, || call(&site.device)));
    let sources = SOURCES.take().unwrap_or_default();
    let recording = recording.map_err(|error| exception_on(&site.device, error))?;
    let bytes = recording.scratch_bytes();
    let scratch = (bytes > 0).then(|| Blank::bytes(py, bytes)).transpose()?;
    let recorded = Arc::new(Recorded { recording, scratch });
    let addresses = recorded.recording.operands().iter().map(|it| it.tensor.address());
    // SAFETY: these are the very tensors that were recorded.
    unsafe { recorded.replay(py, site, None, addresses) }?;
    match recorded.recording.obstacle() {
        Some(_) => trace::forbid_repeats(),
        None => trace::note(|| Note::Enqueue(recorded, sources)),
    }
    Ok(())
}

/// Within [`enqueue`], makes `view`, which is of `raw`, an operand of the call.
pub fn operand<'a>(raw: &RawTensor, view: Tensor<'a>) -> Tensor<'a> {
    let source = || Source { owner: raw.owner.clone(), offset: raw.offset, is_fresh: raw.is_fresh };
    SOURCES.with_borrow_mut(|all| all.as_mut().map(|all| all.push(source())));
    Recording::operand(view)
}

impl Recorded {
    /// # Safety
    ///
    /// As for [`Recording::replay`], with operands at these `addresses`.
    pub unsafe fn replay<'py>(
        &self,
        py: Python<'py>,
        site: &Site,
        allocator: Option<&Allocator<'py>>,
        addresses: impl Iterator<Item = u64>,
    ) -> PyResult<()> {
        let device = &site.device;
        let allocate = |blank| match allocator {
            Some(allocator) => allocator.allocate(blank),
            None => Allocator::new(py, site.location)?.allocate(blank),
        };
        // PyTorch reuses its memory only in stream order, so it may be dropped once it is in use.
        let scratch = self.scratch.as_ref().map(allocate).transpose()?;
        // SAFETY: an empty view reaches no memory. The replay takes only its address.
        let start =
            |address| unsafe { Tensor::from_raw_parts(device, Dtype::U8, address, &[0], &[1]) };
        let start = |address| start(address).expect("an empty view overflows nothing");
        let (operands, lent) =
            (Vec::from_iter(addresses.map(start)), scratch.as_ref().map(|(_, it)| start(*it)));
        // SAFETY: the caller vouches for the operands, and the scratch has the recorded size.
        let outcome = py.detach(|| unsafe { self.recording.replay(device, &operands, lent) });
        outcome.map_err(|error| exception_on(device, error))
    }
}
