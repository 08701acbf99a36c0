//! Follows the variables in scope, and how the code uses each.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::ext::IdentExt;
use syn::visit_mut::VisitMut;
use syn::{Expr, Ident, Macro, Pat, PatIdent, Type};

use crate::captures::{Captures, Sharing};
use crate::place::Place;
use crate::tokens::{Word, declares_an_argument, leading_variable, name_of, only_formats, words};

/// What the declaration of a variable shows.
#[derive(Clone, Copy, PartialEq)]
pub enum Binding {
    Immutable,
    Mutable,
    /// Certainly a `&mut` reference.
    Exclusive,
    /// A name that was given to a macro, which may have declared it.
    ByMacro,
}

/// How code uses a place, the surest sign of change first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Access {
    /// Assigned or mutably borrowed.
    Written,
    /// Given to a method or a macro, which may borrow it mutably.
    Lent,
    /// The same, within a macro such as `assert!`.
    Formatted,
    Called,
    Read,
    /// Borrowed as shared, or captured by a task's `Fn` body. Only a cell can change then.
    Shared,
}

/// What a variable's value has to do with the closures of its function.
#[derive(Clone, Copy, PartialEq)]
pub enum Closure {
    None,
    MayHold,
    Is,
}

struct Variable {
    name: Ident,
    binding: Binding,
    closure: Closure,
    in_macros: InMacros,
}

/// Whether a name stands for a variable among a macro's arguments. One that is only known from
/// there may as well be a type, or a word of some macro's own syntax.
enum InMacros {
    Always,
    /// In all but the macro that seemed to declare it.
    Except(Ident),
    Never,
}

/// A macro that the function defines, and whose body may therefore name its variables.
struct LocalMacro {
    name: Ident,
    body: TokenStream,
    /// So many variables are in scope at its definition.
    depth: usize,
}

#[derive(Clone)]
pub struct Use {
    pub place: Place,
    pub access: Access,
    /// The variable's position in scope; `None` for a static, or a variable of a procedural macro.
    pub position: Option<usize>,
    pub binding: Binding,
    pub closure: Closure,
}

/// A point in the code; what is declared after it is local to the code that follows.
#[derive(Clone, Copy)]
pub struct Checkpoint {
    variables: usize,
    macros: usize,
    uses: usize,
}

/// The variables in scope, and each use of one so far.
pub struct Locals {
    scope: Vec<Variable>,
    macros: Vec<LocalMacro>,
    uses: Vec<Use>,
    sharing: Sharing,
    /// So many variables are captured by the current task, whose `Fn` body cannot change them.
    pub frozen: usize,
}

impl Locals {
    pub fn new(sharing: Sharing) -> Self {
        Self { scope: Vec::new(), macros: Vec::new(), uses: Vec::new(), sharing, frozen: 0 }
    }

    pub fn depth(&self) -> usize {
        self.scope.len()
    }

    pub fn leave(&mut self, depth: usize) {
        self.scope.truncate(depth);
    }

    /// Ends the block that began at `start`.
    pub fn leave_block(&mut self, start: Checkpoint) {
        self.leave(start.variables);
        self.macros.truncate(start.macros);
    }

    pub fn declare(&mut self, name: Ident, binding: Binding) {
        self.scope.push(Variable {
            name,
            binding,
            closure: Closure::None,
            in_macros: InMacros::Always,
        });
    }

    pub fn closure_in(&self, value: &Expr) -> Closure {
        struct Search<'a>(&'a Locals, Closure);
        impl VisitMut for Search<'_> {
            fn visit_expr_mut(&mut self, expr: &mut Expr) {
                let holds = self.0.named_by(expr).is_some_and(|it| it.closure != Closure::None);
                match holds || matches!(expr, Expr::Closure(_)) {
                    true => self.1 = Closure::MayHold,
                    false => syn::visit_mut::visit_expr_mut(self, expr),
                }
            }
        }
        match value {
            Expr::Reference(borrow) => self.closure_in(&borrow.expr),
            Expr::Closure(_) => Closure::Is,
            _ => {
                let mut search = Search(self, Closure::None);
                search.visit_expr_mut(&mut value.clone());
                search.1
            }
        }
    }

    /// Notes it of the variables from position `first` on.
    pub fn set_closure(&mut self, first: usize, closure: Closure) {
        self.scope[first..].iter_mut().for_each(|variable| variable.closure = closure);
    }

    /// Declares the variables of a pattern that cannot fail; `exclusive` says that it matches a
    /// `&mut`.
    pub fn declare_pattern(&mut self, pattern: &Pat, exclusive: bool) {
        let exclusive = match pattern {
            Pat::Type(typed) => {
                matches!(&*typed.ty, Type::Reference(to) if to.mutability.is_some())
            }
            Pat::Reference(_) => false,
            _ => exclusive,
        };
        self.declare_bindings(pattern, |_| exclusive);
    }

    /// The same where a name may also be a constant or a variant, which cannot be dereferenced. If
    /// a capitalised one is a `&mut` after all, it is carried where it is assigned, or else refused.
    pub fn declare_refutable(&mut self, pattern: &Pat, exclusive: bool) {
        let exclusive = exclusive && !matches!(pattern, Pat::Reference(_));
        self.declare_bindings(pattern, |name| exclusive && !is_capitalised(name));
    }

    fn declare_bindings(&mut self, pattern: &Pat, is_exclusive: impl Fn(&Ident) -> bool) {
        for PatIdent { ident, by_ref, mutability, .. } in bindings(pattern) {
            let binding = match (by_ref, mutability) {
                (Some(_), Some(_)) => Binding::Exclusive,
                (None, _) if is_exclusive(&ident) => Binding::Exclusive,
                (None, Some(_)) => Binding::Mutable,
                (_, None) => Binding::Immutable,
            };
            self.declare(ident, binding);
        }
    }

    pub fn define_macro(&mut self, name: Ident, body: TokenStream) {
        self.macros.push(LocalMacro { name, body, depth: self.depth() });
    }

    /// A macro in the place of a statement may declare any name that it is given, as a variable or
    /// as another macro.
    pub fn declare_arguments(&mut self, invocation: &Macro) {
        if only_formats(invocation) {
            return;
        }
        let defined = self.macros.iter().rfind(|defined| defined.name == *name_of(invocation));
        let is_likely = defined.is_some_and(|defined| declares_an_argument(defined.body.clone()));
        let is_name = |word: &Word| {
            !word.is_applied && syn::parse2::<Ident>(word.name.to_token_stream()).is_ok()
        };
        for word in words(invocation.tokens.clone()).into_iter().filter(is_name) {
            let known = self.find(&word.name, self.depth()).map(|at| self.scope[at].binding);
            if known.is_none() {
                self.define_macro(word.name.clone(), invocation.tokens.clone());
            }
            if known.is_none() || (is_likely && known == Some(Binding::Immutable)) {
                let in_macros = match leading_variable(invocation) {
                    _ if is_likely => InMacros::Always,
                    Some(first) if first == word.name => {
                        InMacros::Except(name_of(invocation).clone())
                    }
                    _ => InMacros::Never,
                };
                let (name, binding) = (word.name, Binding::ByMacro);
                self.scope.push(Variable { name, binding, closure: Closure::None, in_macros });
            }
        }
    }

    /// Whether `expr` is certainly a `&mut` reference.
    pub fn is_exclusive(&self, expr: &Expr) -> bool {
        match expr {
            Expr::Reference(reference) => reference.mutability.is_some(),
            _ => self.named_by(expr).is_some_and(|it| it.binding == Binding::Exclusive),
        }
    }

    /// Whether `expr` is the path of a static, a constant or a variant.
    pub fn is_item(&self, expr: &Expr) -> bool {
        let Expr::Path(path) = expr else { return false };
        let last = &path.path.segments.last().expect("a path has a segment").ident;
        self.named_by(expr).is_none() && Place::variable(last).is_some()
    }

    fn named_by(&self, expr: &Expr) -> Option<&Variable> {
        let Expr::Path(path) = expr else { return None };
        Some(&self.scope[self.find(path.path.get_ident()?, self.depth())?])
    }

    /// The position of what `name` means among the first `depth` variables.
    fn find(&self, name: &Ident, depth: usize) -> Option<usize> {
        let spelling = name.unraw();
        let alike = (0..depth).rev().filter(|&at| self.scope[at].name.unraw() == spelling);
        alike.min_by_key(|&at| hygiene(&self.scope[at].name) != hygiene(name))
    }

    pub fn record(&mut self, place: Place, access: Access) {
        self.record_among(self.depth(), place, access);
    }

    fn record_among(&mut self, depth: usize, place: Place, mut access: Access) {
        let position = self.find(&place.root, depth);
        let (binding, closure) = match position {
            Some(at) => (self.scope[at].binding, self.scope[at].closure),
            None if access == Access::Written => (Binding::Mutable, Closure::None),
            None => return,
        };
        if position.is_some_and(|at| at < self.frozen) {
            if access == Access::Formatted {
                return;
            }
            access = Access::Shared;
        }
        self.uses.push(Use { place, access, position, binding, closure });
    }

    /// A macro may do anything with the variables that it is given, and with those that its body
    /// names.
    pub fn record_macro(&mut self, invocation: &Macro) {
        let access = if only_formats(invocation) { Access::Formatted } else { Access::Lent };
        let mut pending = vec![(invocation.tokens.clone(), self.depth())];
        let (mut invoked, mut followed) = (vec![name_of(invocation).clone()], Vec::new());
        while let Some((tokens, depth)) = pending.pop() {
            for word in words(tokens) {
                let is_value = self.find(&word.name, depth).is_some_and(|at| {
                    match &self.scope[at].in_macros {
                        InMacros::Always => true,
                        InMacros::Except(declarer) => declarer != name_of(invocation),
                        InMacros::Never => false,
                    }
                });
                if let Some(place) = Place::variable(&word.name).filter(|_| is_value) {
                    self.record_among(depth, place, access);
                }
                invoked.extend(word.is_applied.then_some(word.name));
            }
            for defined in self.macros.iter().rev() {
                if invoked.contains(&defined.name) && !followed.contains(&defined.name) {
                    followed.push(defined.name.clone());
                    pending.push((defined.body.clone(), defined.depth));
                }
            }
        }
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint { variables: self.scope.len(), macros: self.macros.len(), uses: self.uses.len() }
    }

    /// What the code since `start` does with the variables declared before it.
    pub fn captures(&self, start: Checkpoint) -> Captures {
        let is_outer = |used: &&Use| used.position.is_none_or(|at| at < start.variables);
        let outer = self.uses[start.uses..].iter().filter(is_outer).cloned();
        let (visible, shadowed) =
            outer.partition(|used| self.find(&used.place.root, start.variables) == used.position);
        Captures::new(visible, shadowed, self.sharing)
    }
}

/// Tells a name that a `macro_rules!` body wrote from the same name in its arguments. Stable Rust
/// shows that only in a span's debug text.
fn hygiene(name: &Ident) -> String {
    format!("{:?}", Span::call_site().resolved_at(name.span()))
}

pub fn is_capitalised(name: &Ident) -> bool {
    name.unraw().to_string().starts_with(char::is_uppercase)
}

/// The names that a pattern may declare, in order.
pub fn bindings(pattern: &Pat) -> Vec<PatIdent> {
    struct Collector(Vec<PatIdent>);
    impl VisitMut for Collector {
        fn visit_pat_ident_mut(&mut self, binding: &mut PatIdent) {
            if Place::variable(&binding.ident).is_some() {
                self.0.push(binding.clone());
            }
            syn::visit_mut::visit_pat_ident_mut(self, binding);
        }

        fn visit_expr_mut(&mut self, _guard: &mut Expr) {}
    }
    let mut collector = Collector(Vec::new());
    collector.visit_pat_mut(&mut pattern.clone());
    collector.0
}
