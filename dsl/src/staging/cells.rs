//! Finds what can change behind a shared reference, where device control flow would not see it.
//!
//! Such a type is not `Sync`, unless it is a lock or an atomic; and a lock that holds a device value
//! is not either, since those are not `Send`. Generic code cannot ask whether a type is `Sync`. It
//! goes by the type's name, and leaves the rest to the staged closures and functions that it calls,
//! which check their own captures and arguments.

use std::any::type_name;

use tlx_ir::{Error, Location};

use super::capture::Capture;
use crate::Differentiated;
use crate::trace::{if_tracing, refuse_at};

/// What is known of the type of a place.
#[derive(Clone, Copy)]
pub(super) struct Sharing {
    pub type_name: &'static str,
    /// Whether it is certainly not `Sync`.
    pub lacks_sync: bool,
}

impl Sharing {
    pub fn refusal(self, name: &str) -> Option<Error> {
        let mut paths = self.type_name.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        // These are not `Sync` for reasons of their own.
        let is_excused = ["dyn ", "::Rc<", type_name::<Differentiated>()]
            .iter()
            .any(|part| self.type_name.contains(part));
        let reason = if paths.any(is_cell) || self.type_name.contains("*mut ") {
            "it has a cell, a lock or a raw pointer, which can change behind a shared reference"
        } else if self.lacks_sync && !is_excused {
            "it is not `Sync`, so something in it may change behind a shared reference"
        } else {
            return None;
        };
        let help =
            "keep what changes in a `mut` variable; read what does not before the loop or branch";
        let error = Error::new(format!("`{name}` could hide a change from device control flow"));
        Some(error.note(reason).help(help))
    }
}

fn is_cell(path: &str) -> bool {
    let is_standard = path.starts_with("core::") || path.starts_with("std::");
    let has_cell = ["Cell", "::Mutex", "::RwLock"].iter().any(|end| path.ends_with(end));
    is_standard && (has_cell || path.contains("::atomic::Atomic") || path.contains("::mpsc::"))
}

/// A place in a function whose types are all known.
pub struct Concrete<'a, T: ?Sized>(pub &'a T);

/// A place whose type may be a parameter, or a closure.
pub struct Generic<'a, T: ?Sized>(pub &'a T);

impl<T: Sync + ?Sized> Concrete<'_, T> {
    #[track_caller]
    pub fn capture(self, name: &'static str) -> Capture<'static> {
        Generic(self.0).capture(name)
    }
}

impl<T: ?Sized> Generic<'_, T> {
    #[track_caller]
    pub fn capture(self, name: &'static str) -> Capture<'static> {
        Capture::sharing(name, Sharing { type_name: type_name::<T>(), lacks_sync: false })
    }
}

pub trait NotSync: Sized {
    #[track_caller]
    fn capture(self, name: &'static str) -> Capture<'static>;
}

impl<T: ?Sized> NotSync for Concrete<'_, T> {
    fn capture(self, name: &'static str) -> Capture<'static> {
        Capture::sharing(name, Sharing { type_name: type_name::<T>(), lacks_sync: true })
    }
}

/// Refuses a cell among `captures`, if any caller is under device control flow.
pub fn refuse_cells<const N: usize>(captures: [Capture; N]) {
    if let Some(Some(control)) = if_tracing(|trace| trace.control.last().copied()) {
        captures.iter().for_each(|capture| capture.check(control));
    }
}

/// Ends the trace with an error about a variable's use under the device control flow at `control`.
pub(super) fn refuse_use(error: Error, used: Location, control: Location) -> ! {
    refuse_at(error.note_at("the device control flow is here", control), used)
}
