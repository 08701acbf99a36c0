//! Python functions whose repeated calls cost only their allocations and their launches.
//!
//! The second call with a [`Signature`] runs the function, under a [`trace`] of what it enqueues and of
//! what it tells autograd. If all that involves only its arguments and tensors that it has allocated,
//! a later call repeats the trace instead.

mod cache;
mod enqueue;
mod signature;
mod template;
mod trace;

use std::cell::Cell;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

pub use cache::Cache;
use cache::Found;
use enqueue::Recorded;
pub use enqueue::{enqueue, operand};
use signature::Signature;
use template::Template;
use trace::{Note, Source};
pub use trace::{call_repeatably, forbid_repeats};

use crate::device::Site;
use crate::dlpack::Layout;
use crate::torch::{Allocator, Blank};

thread_local! {
    /// Whether this thread is within a call whose signature is new. Then so are those that it makes.
    static IS_NEW: Cell<bool> = const { Cell::new(false) };
}

/// `function(*args, **kwargs)`. Only a public function's result depends on autograd, autocast and the
/// tuning in force.
#[pyfunction]
#[pyo3(signature = (function, args, kwargs=None, is_public=false))]
pub fn call_prepared<'py>(
    function: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    kwargs: Option<&Bound<'py, PyDict>>,
    is_public: bool,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, call) = (function.py(), || function.call(args, kwargs));
    if IS_NEW.get() {
        return call();
    }
    let Some(mut signature) = Signature::of(function, args, kwargs, is_public)? else {
        return call();
    };
    let Some(site) = Site::at(py, signature.location)? else { return call() };
    let cache = &site.owner.get().prepared;
    match cache.find(&signature.key) {
        Found::Prepared(prepared) => match signature.addresses()? {
            Some(addresses) => prepared.run(py, &site, signature.tensors, addresses),
            None => call(),
        },
        Found::Seen => {
            let (result, notes) = trace::trace(call);
            if let (Ok(result), Some(notes)) = (&result, notes)
                && let Some(prepared) = Prepared::new(function, signature, &notes, result)?
            {
                cache.insert(prepared.into());
            }
            result
        }
        Found::New => {
            IS_NEW.set(true);
            let result = call();
            IS_NEW.set(false);
            result
        }
    }
}

/// What a function does. Its tensors are numbered: first its arguments, and then the blanks.
struct Prepared {
    key: Vec<u64>,
    /// It is kept, as the key holds its address.
    _function: Py<PyAny>,
    blanks: Vec<Blank>,
    steps: Vec<Step>,
    result: Template,
}

/// A [`Note`], for any tensors.
enum Step {
    /// With the tensor that each operand lies in, and how many bytes into that.
    Enqueue(Arc<Recorded>, Vec<(usize, u64)>),
    Call(Py<PyAny>, Template),
}

impl Prepared {
    /// `None` if the function has done more than `notes` tell.
    fn new<'py>(
        function: &Bound<'py, PyAny>,
        Signature { key, mut tensors, .. }: Signature<'py>,
        notes: &[Note],
        result: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Self>> {
        let (py, mut blanks) = (function.py(), Vec::new());
        let sources = || notes.iter().flat_map(Note::sources);
        // The function may have looked at the values of an argument that no kernel takes.
        if !tensors.iter().all(|tensor| sources().any(|source| source.owner.is(tensor))) {
            return Ok(None);
        }
        for Source { owner, is_fresh, .. } in sources() {
            if tensors.iter().all(|known| !owner.is(known)) {
                let (true, Some(layout)) = (is_fresh, Layout::of(owner.bind(py))?) else {
                    return Ok(None);
                };
                blanks.push(Blank::like(owner.bind(py), &layout)?);
                tensors.push(owner.bind(py).clone());
            }
        }
        let steps = notes.iter().map(|note| Step::of(py, note, &tensors));
        let steps = steps.collect::<PyResult<Option<_>>>()?;
        let _function = function.clone().unbind();
        let both = steps.zip(Template::of(result, &tensors)?);
        Ok(both.map(|(steps, result)| Self { key, _function, blanks, steps, result }))
    }

    /// `tensors` are the arguments, and `addresses` theirs.
    fn run<'py>(
        &self,
        py: Python<'py>,
        site: &Site,
        mut tensors: Vec<Bound<'py, PyAny>>,
        mut addresses: Vec<u64>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (allocator, arguments) = (Allocator::new(py, site.location)?, tensors.len());
        for blank in &self.blanks {
            let (tensor, address) = allocator.allocate(blank)?;
            tensors.push(tensor);
            addresses.push(address);
        }
        let source = |&(number, offset): &(usize, u64)| {
            let owner = Arc::new(tensors[number].clone().unbind());
            Source { owner, offset, is_fresh: number >= arguments }
        };
        for step in &self.steps {
            match step {
                Step::Enqueue(recorded, places) => {
                    let operands =
                        places.iter().map(|&(number, offset)| addresses[number] + offset);
                    // SAFETY: the signature holds the layout and the alignment of each argument. The
                    // kernels write only to blanks, which lie apart from all else.
                    unsafe { recorded.replay(py, site, Some(&allocator), operands) }?;
                    trace::note(|| {
                        Note::Enqueue(recorded.clone(), places.iter().map(source).collect())
                    });
                }
                Step::Call(function, args) => {
                    call_repeatably(function.bind(py), args.fill(py, &tensors)?.cast()?)?;
                }
            }
        }
        self.result.fill(py, &tensors)
    }
}

impl Step {
    /// `None` if `note` involves a tensor that is not among `tensors`.
    fn of(py: Python, note: &Note, tensors: &[Bound<PyAny>]) -> PyResult<Option<Self>> {
        let number = |source: &Source| tensors.iter().position(|known| source.owner.is(known));
        Ok(match note {
            Note::Enqueue(recorded, sources) => {
                let places = sources.iter().map(|source| Some((number(source)?, source.offset)));
                places.collect::<Option<_>>().map(|places| Self::Enqueue(recorded.clone(), places))
            }
            Note::Call(call) => {
                let args = Template::of(call.1.bind(py), tensors)?;
                args.map(|args| Self::Call(call.0.clone_ref(py), args))
            }
        })
    }
}
