//! The outer variables that a branch or a loop names.
//!
//! The macros wrap each in a probe and call `capture`. Method lookup then picks by the variable's
//! type: an inherent method first, then a trait's on `self`, on `&self` and on `&mut self`. A type
//! that cannot be carried is thus no compile error, since the control flow may yet be build-time.

use std::any::type_name;

use tlx_ir::{Error, Location};

use super::cells::{Sharing, refuse_use};
use crate::{State, Visitor};

pub struct Capture<'a> {
    pub(super) name: &'static str,
    /// Where the variable is used.
    pub(super) location: Location,
    role: Role,
    /// The way to visit it, if it is carried or watched.
    visit: Option<Visit<'a>>,
}

type Visit<'a> = Box<dyn FnMut(&mut Visitor) + 'a>;

#[derive(Clone, Copy)]
enum Role {
    Carried,
    /// It may or may not be `mut`, so it cannot be carried, and must stay as it is.
    Watched,
    /// Nothing can change through it, except in a cell.
    Inert,
    /// It may have a cell.
    Sharing(Sharing),
    /// It may change, in ways that cannot be seen.
    Opaque,
    /// A closure that may change what it captures.
    Closure,
    /// It may hold a `&mut`.
    Suspect,
    /// A macro's body names it, and another variable has taken its name since.
    Shadowed,
}

impl<'a> Capture<'a> {
    #[track_caller]
    fn new(name: &'static str, role: Role) -> Self {
        Self { name, location: Location::caller(), role, visit: None }
    }

    #[track_caller]
    pub(super) fn sharing(name: &'static str, sharing: Sharing) -> Self {
        Self::new(name, Role::Sharing(sharing))
    }

    pub(super) fn reborrow(&mut self) -> Capture<'_> {
        let Self { name, location, role, .. } = *self;
        Capture { name, location, role, visit: self.visit.as_mut().map(|it| Box::new(it) as _) }
    }

    pub(super) fn visit(&mut self) -> Option<&mut dyn FnMut(&mut Visitor)> {
        self.visit.as_mut().map(|visit| visit as _)
    }

    pub(super) fn is_watched(&self) -> bool {
        matches!(self.role, Role::Watched)
    }

    /// Refuses it if a change could escape the device control flow at `control`.
    pub(super) fn check(&self, control: Location) {
        let name = self.name;
        let error = match self.role {
            Role::Carried | Role::Inert => return,
            Role::Watched if self.visit.is_some() => return,
            Role::Watched => declared_by_macro(name),
            Role::Sharing(sharing) => match sharing.refusal(name) {
                Some(error) => error,
                None => return,
            },
            Role::Opaque => Error::new(format!(
                "`{name}` may change under device control flow, but is not `State`"
            ))
            .help("derive `State` for its type; if it does not change, bind it without `mut`"),
            Role::Closure => Error::new(format!(
                "`{name}` may change what it captures, which device control flow cannot carry"
            ))
            .help("make it an `Fn`, bound without `mut`, and pass what it changes as a `&mut` argument"),
            Role::Suspect => Error::new(format!(
                "`{name}` could hide a change from device control flow"
            ))
            .note("it is not `Copy`, `State` or a shared reference")
            .help(format!(
                "first write `let {0} = &{name};`, or `let {0} = &mut *{name};` if it is a `&mut`",
                name.rsplit('.').next().unwrap_or(name)
            )),
            Role::Shadowed => Error::new(format!(
                "this macro uses a `{name}` that is shadowed, so device control flow cannot carry it"
            ))
            .help("rename one of the two"),
        };
        refuse_use(error, self.location, control)
    }
}

pub(super) fn declared_by_macro(name: &str) -> Error {
    Error::new(format!("`{name}` may change under device control flow, but a macro declared it"))
        .help(format!("first write `let mut {name} = {name};`, without `mut` if it stays as it is"))
}

#[track_caller]
pub fn shadowed(name: &'static str) -> Capture<'static> {
    Capture::new(name, Role::Shadowed)
}

/// A place that the code may change.
pub struct Changed<'a, T: ?Sized>(pub &'a mut T);

/// The same, of a variable that a macro may have declared.
pub struct Watched<'a, T: ?Sized>(pub &'a T);

/// A variable that the code uses, and could change only through a `&mut` within it.
pub struct Named<'a, T: ?Sized>(pub &'a T);

/// An immutable place that the code calls.
pub struct Called<'a, T: ?Sized>(pub &'a T);

impl<'a, T: State + ?Sized> Changed<'a, T> {
    #[track_caller]
    pub fn capture(self, name: &'static str) -> Capture<'a> {
        let visit = move |visitor: &mut Visitor| T::visit(self.0, visitor);
        Capture { visit: Some(Box::new(visit)), ..Capture::new(name, Role::Carried) }
    }
}

impl<'a, T: State + Copy> Watched<'a, T> {
    #[track_caller]
    pub fn capture(self, name: &'static str) -> Capture<'a> {
        // As one build-time part, even its device values must stay the same.
        let visit = move |visitor: &mut Visitor| {
            let parts = Visitor::parts_of(|visitor| { *self.0 }.visit(visitor));
            visitor.build_time(format_args!("{parts:?}"));
        };
        Capture { visit: Some(Box::new(visit)), ..Capture::new(name, Role::Watched) }
    }
}

impl<T: Copy> Named<'_, T> {
    #[track_caller]
    pub fn capture(self, name: &'static str) -> Capture<'static> {
        Capture::new(name, Role::Inert)
    }
}

/// `Why` only keeps the impls apart.
pub trait Inert<Why>: Sized {
    #[track_caller]
    fn capture(self, name: &'static str) -> Capture<'static> {
        Capture::new(name, Role::Inert)
    }
}

impl<T: State + ?Sized> Inert<()> for Named<'_, T> {}

/// What can be cloned holds no `&mut`.
impl<F: Clone> Inert<()> for &Called<'_, F> {}

macro_rules! functions {
    () => {
        impl<F: Fn() -> R + ?Sized, R> Inert<()> for Called<'_, F> {}
    };
    ($first:ident $($other:ident)*) => {
        impl<F: Fn($first, $($other),*) -> R + ?Sized, R, $first, $($other),*>
            Inert<($first, $($other,)*)> for Called<'_, F> {}
        functions!($($other)*);
    };
}

functions!(A0 A1 A2 A3 A4 A5 A6 A7 A8 A9 A10 A11);

pub trait Fallback {
    #[track_caller]
    fn capture(&mut self, name: &'static str) -> Capture<'static>;
}

impl<T: ?Sized> Fallback for Changed<'_, T> {
    fn capture(&mut self, name: &'static str) -> Capture<'static> {
        let ty = type_name::<T>();
        let is_closure = ty.ends_with("{{closure}}") || ty.contains("::FnMut(");
        Capture::new(name, if is_closure { Role::Closure } else { Role::Opaque })
    }
}

macro_rules! fallbacks {
    ($($probe:ident: $role:ident),*) => {$(
        impl<T: ?Sized> Fallback for $probe<'_, T> {
            fn capture(&mut self, name: &'static str) -> Capture<'static> {
                Capture::new(name, Role::$role)
            }
        }
    )*};
}

fallbacks!(Watched: Watched, Named: Suspect, Called: Closure);
