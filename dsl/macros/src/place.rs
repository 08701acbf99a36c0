//! A variable, or a part of one, as the source names it.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Expr, Ident, Member, UnOp};

/// A variable and a path into it, up to the first index.
#[derive(Clone)]
pub struct Place {
    pub root: Ident,
    steps: Vec<Step>,
    pub indexed: bool,
}

#[derive(Clone)]
enum Step {
    Deref,
    Field(Member),
}

impl Place {
    pub fn of(expr: &Expr) -> Option<Self> {
        match expr {
            Expr::Path(path) => path.path.get_ident().and_then(Self::variable),
            Expr::Paren(inner) => Self::of(&inner.expr),
            Expr::Group(inner) => Self::of(&inner.expr),
            Expr::Field(field) => {
                Some(Self::of(&field.base)?.then(Step::Field(field.member.clone())))
            }
            Expr::Unary(unary) if matches!(unary.op, UnOp::Deref(_)) => {
                Some(Self::of(&unary.expr)?.then(Step::Deref))
            }
            Expr::Index(index) => Some(Self { indexed: true, ..Self::of(&index.expr)? }),
            _ => None,
        }
    }

    /// Any name may be a variable, whatever its case. Looking at a constant does no harm, except
    /// that a lone `None` has no type.
    pub fn variable(name: &Ident) -> Option<Self> {
        (name != "None").then(|| Self { root: name.clone(), steps: Vec::new(), indexed: false })
    }

    fn then(mut self, step: Step) -> Self {
        if !self.indexed {
            self.steps.push(step);
        }
        self
    }

    fn fields(&self) -> impl Iterator<Item = &Member> {
        self.steps.iter().filter_map(|step| match step {
            Step::Field(member) => Some(member),
            Step::Deref => None,
        })
    }

    pub fn depth(&self) -> usize {
        self.steps.len()
    }

    pub fn whole(&self) -> Self {
        Self { root: self.root.clone(), steps: Vec::new(), indexed: false }
    }

    /// Behind a `&mut`: one field, so that the others can stay borrowed, or else all of it. A
    /// longer path might pass through a shared reference.
    pub fn referent(&self) -> Self {
        self.whole().then(self.fields().next().cloned().map_or(Step::Deref, Step::Field))
    }

    /// Whether `other`, which is in the same variable, is this place or lies within it.
    pub fn contains(&self, other: &Self) -> bool {
        let mut inner = other.fields();
        self.fields().all(|field| inner.next() == Some(field))
    }

    pub fn name(&self) -> String {
        let fields = self.fields().map(|field| format!(".{}", field.to_token_stream()));
        self.root.to_string() + &fields.collect::<String>()
    }
}

impl ToTokens for Place {
    fn to_tokens(&self, tokens: &mut TokenStream) {
        let whole = self.root.to_token_stream();
        tokens.extend(self.steps.iter().fold(whole, |base, step| match step {
            Step::Deref => quote!((*#base)),
            Step::Field(member) => quote!(#base.#member),
        }));
    }
}
