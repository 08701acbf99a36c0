//! Finds what can change behind a shared reference, where device control flow would not see it.
//!
//! A type's name shows a cell that is no field of a struct. Auto traits show the others: a type that
//! owns one is `UnwindSafe` but not `RefUnwindSafe`. One that refers to a cell is neither, nor is it
//! `Sync`; but the same holds of a harmless `dyn`, so that counts only in a function that has cells.
//!
//! A type parameter shows no auto traits. That is left to the staged closures and functions that its
//! code calls, which check their own captures and arguments.

use std::any::type_name;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::rc::Rc;

use tlx_ir::{Error, Location};

use super::capture::Capture;
use crate::trace::{if_tracing, refuse_at};

/// What is known of the type of a place.
#[derive(Clone, Copy)]
pub(super) struct Sharing {
    type_name: &'static str,
    evidence: Evidence,
}

/// What auto traits show.
#[derive(Clone, Copy, PartialEq)]
enum Evidence {
    None,
    NotSync,
    OwnsCell,
}

impl Sharing {
    pub fn refusal(self, name: &str) -> Option<Error> {
        let Self { type_name, evidence } = self;
        let mut paths = type_name.split(|c: char| !c.is_alphanumeric() && !"_:".contains(c));
        let has_cell = paths.any(is_cell) || type_name.contains("*mut ");
        let reason = if has_cell || evidence == Evidence::OwnsCell {
            "it has a cell, a lock or a raw pointer, which can change behind a shared reference"
        } else if evidence == Evidence::NotSync && !type_name.contains("dyn ") {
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

#[track_caller]
fn capture<T: ?Sized>(name: &'static str, evidence: Evidence) -> Capture<'static> {
    Capture::sharing(name, Sharing { type_name: type_name::<T>(), evidence })
}

/// A place whose type is known only by its name.
pub struct Generic<'a, T: ?Sized>(pub &'a T);

/// A place whose auto traits can be asked for.
pub struct Concrete<'a, T: ?Sized>(pub &'a T);

/// The same in a function that has cells, and no type parameters.
pub struct NearCells<'a, T: ?Sized>(pub &'a T);

macro_rules! without_evidence {
    ($($probe:ident $(: $bound:ident)?),*) => {$(
        impl<T: ?Sized $(+ $bound)?> $probe<'_, T> {
            #[track_caller]
            pub fn capture(self, name: &'static str) -> Capture<'static> {
                capture::<T>(name, Evidence::None)
            }
        }
    )*};
}

without_evidence!(Generic, Concrete: Sync, NearCells: Sync);

/// What is not `Sync`. `Why` only keeps the impls apart.
pub trait Unshared<Why>: Sized {
    #[track_caller]
    fn capture(self, name: &'static str) -> Capture<'static>;
}

macro_rules! unshared {
    ($($probe:ty, as $why:ty $(, if T: $bound:ident)? => $evidence:ident;)*) => {$(
        impl<T: ?Sized $(+ $bound)?> Unshared<$why> for $probe {
            fn capture(self, name: &'static str) -> Capture<'static> {
                capture::<T>(name, Evidence::$evidence)
            }
        }
    )*};
}

// Method lookup tries a probe itself, then `&` and then `&mut` of it.
unshared! {
    NearCells<'_, T>, as () => NotSync;
    Concrete<'_, T>, as (), if T: RefUnwindSafe => None;
    &Concrete<'_, T>, as (), if T: UnwindSafe => OwnsCell;
    &Concrete<'_, &T>, as [(); 1], if T: UnwindSafe => OwnsCell;
    &Concrete<'_, &mut T>, as [(); 2], if T: UnwindSafe => OwnsCell;
    &Concrete<'_, Rc<T>>, as [(); 3], if T: UnwindSafe => OwnsCell;
    &mut Concrete<'_, T>, as () => None;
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
