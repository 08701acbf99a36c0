//! What the Python function that this thread is running has done so far.

use std::cell::RefCell;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use super::Recorded;

/// The torch tensor that an operand lies in.
#[derive(Clone)]
pub struct Source {
    /// It is held so that no later tensor can be taken for it.
    pub owner: Arc<Py<PyAny>>,
    pub offset: u64,
    /// Whether it had just been allocated, for the kernels to write.
    pub is_fresh: bool,
}

#[derive(Clone)]
pub enum Note {
    /// With the source of each operand.
    Enqueue(Arc<Recorded>, Vec<Source>),
    /// A function, and its arguments.
    Call(Arc<(Py<PyAny>, Py<PyTuple>)>),
}

impl Note {
    pub fn sources(&self) -> &[Source] {
        match self {
            Self::Enqueue(_, sources) => sources,
            Self::Call(_) => &[],
        }
    }
}

thread_local! {
    /// `None` outside a trace, and once the function has done what cannot be repeated.
    static NOTES: RefCell<Option<Vec<Note>>> = const { RefCell::new(None) };
}

/// Runs `call`, and gives its notes unless it cannot be repeated. An enclosing trace gets them too.
pub fn trace<R>(call: impl FnOnce() -> R) -> (R, Option<Vec<Note>>) {
    let outer = NOTES.replace(Some(Vec::new()));
    let result = call();
    let own = NOTES.take();
    NOTES.set(outer.zip(own.as_ref()).map(|(mut outer, own)| {
        outer.extend_from_slice(own);
        outer
    }));
    (result, own)
}

pub fn note(make: impl FnOnce() -> Note) {
    NOTES.with_borrow_mut(|notes| notes.as_mut().map(|notes| notes.push(make())));
}

/// `function(*args)`, which a prepared call repeats with its own tensors, and whose result it ignores.
#[pyfunction]
#[pyo3(signature = (function, *args))]
pub fn call_repeatably<'py>(
    function: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    // Autograd's hooks may make calls of their own, which are no part of the trace.
    let suspended = NOTES.take();
    let result = function.call1(args);
    NOTES.set(suspended);
    note(|| Note::Call(Arc::new((function.clone().unbind(), args.clone().unbind()))));
    result
}

/// Keeps the running functions from being prepared, as they do more than allocate and launch.
#[pyfunction]
pub fn forbid_repeats() {
    drop(NOTES.take());
}
