//! Turns the uses of outer variables into probes, by which device control flow carries what may
//! change, and refuses what could hide a change.

use proc_macro2::TokenStream;
use quote::{ToTokens, format_ident, quote, quote_spanned};
use syn::{Block, Generics, Signature, TypeParam, TypeParamBound};

use crate::locals::{Access, Binding, Closure, Use};
use crate::place::Place;
use crate::tokens::words;

/// The language's bounds on type parameters, all of which imply `Sync`.
const SYNC_BOUNDS: [&str; 8] =
    ["Element", "Float", "Half", "Int", "Kind", "Memory", "Narrow", "Sync"];

const CELLS: [&str; 6] = ["Cell", "Mutex", "OnceCell", "RefCell", "RwLock", "UnsafeCell"];

/// How a function's places are searched for cells.
#[derive(Clone, Copy)]
pub struct Sharing {
    /// Whether a type may fail to be `Sync` only because a parameter's bounds do not say so.
    is_generic: bool,
    has_cells: bool,
    /// A field may be out of reach outside its `unsafe` block, or be configured away.
    by_whole_variables: bool,
}

impl Sharing {
    /// `is_generic` is that of the `impl` block or the trait around the function.
    pub fn of(signature: &Signature, body: &Block, is_generic: bool) -> Self {
        let has_word = |tokens: TokenStream, wanted: &[&str]| {
            words(tokens).iter().any(|word| wanted.iter().any(|wanted| word.name == wanted))
        };
        Self {
            is_generic: is_generic
                || has_open_parameter(&signature.generics)
                || has_word(signature.inputs.to_token_stream(), &["impl"]),
            has_cells: has_word(quote!(#signature #body), &CELLS),
            by_whole_variables: has_word(body.to_token_stream(), &["cfg", "unsafe"]),
        }
    }
}

pub fn has_open_parameter(generics: &Generics) -> bool {
    let implies_sync = |bound: &TypeParamBound| {
        let TypeParamBound::Trait(bound) = bound else { return false };
        SYNC_BOUNDS.iter().any(|name| bound.path.segments.last().is_some_and(|it| it.ident == name))
    };
    generics.type_params().any(|TypeParam { bounds, .. }| !bounds.iter().any(implies_sync))
}

/// The outer variables that a branch, a loop, a closure or a function names.
pub struct Captures {
    uses: Vec<Use>,
    /// Uses in the body of a macro, of variables that others have shadowed since.
    shadowed: Vec<Use>,
    sharing: Sharing,
}

impl Captures {
    pub fn new(uses: Vec<Use>, shadowed: Vec<Use>, sharing: Sharing) -> Self {
        Self { uses, shadowed, sharing }
    }

    /// An array of `tlx::__private::Capture`s, for entering the control flow.
    pub fn all(&self) -> TokenStream {
        let (cells, changed) = (self.cell_probes(&self.uses), self.changed_uses());
        let unchanged = self.uses.iter().filter(|used| !changed.iter().any(|c| c.contains(used)));
        let (called, named): (Vec<Use>, Vec<Use>) =
            unchanged.filter_map(Use::inspected).partition(|used| used.access == Access::Called);
        let called = widest(called).into_iter().map(|used| probe("Called", &used.place));
        let named = widest(named).into_iter().map(|used| probe("Named", &used.place));
        let shadowed = self.shadowed.iter().map(|Use { place, .. }| {
            let name = place.name();
            quote_spanned!(place.root.span()=> ::tlx::__private::shadowed(#name))
        });
        let changed = changed.iter().map(Use::change_probe);
        quote!([#(#cells,)* #(#shadowed,)* #(#called,)* #(#named,)* #(#changed,)*])
    }

    /// The same without what cannot change, which an arm may have moved.
    pub fn changed(&self) -> TokenStream {
        let changed = self.changed_uses();
        let changed = changed.iter().map(Use::change_probe);
        quote!([#(#changed),*])
    }

    /// The statement that starts a closure or a function, whose caller may be under device control
    /// flow and know its captures or arguments only by their bounds.
    pub fn entry_check(&self) -> Option<TokenStream> {
        let probes =
            self.cell_probes(self.uses.iter().filter(|used| used.access != Access::Formatted));
        (!probes.is_empty()).then(|| quote!(::tlx::__private::refuse_cells([#(#probes),*]);))
    }

    fn cell_probes<'a>(&self, uses: impl IntoIterator<Item = &'a Use>) -> Vec<TokenStream> {
        let of_variables = uses.into_iter().filter(|used| used.position.is_some());
        let places = of_variables.map(|used| match self.sharing.by_whole_variables {
            true => used.at(used.place.whole()),
            false => used.clone(),
        });
        // A type that rustc has yet to infer, such as a closure's, is taken to be `Sync`, and is an
        // error if it turns out not to be. In generic code that is likely, so little is asked there.
        let Sharing { is_generic, has_cells, .. } = self.sharing;
        let kind = |used: &Use| match used.closure {
            Closure::Is => "Generic",
            Closure::None
                if used.access == Access::Lent
                    && used.binding != Binding::Mutable
                    && is_generic =>
            {
                "Concrete"
            }
            _ if is_generic => "Generic",
            _ if has_cells => "NearCells",
            _ => "Concrete",
        };
        widest(places.collect()).iter().map(|used| probe(kind(used), &used.place)).collect()
    }

    fn changed_uses(&self) -> Vec<Use> {
        widest(self.uses.iter().filter_map(Use::changed).collect())
    }
}

/// Leaves out each use whose place lies within that of another.
fn widest(mut uses: Vec<Use>) -> Vec<Use> {
    uses.sort_by_key(|used| (used.place.depth(), used.access));
    let mut kept: Vec<Use> = Vec::new();
    for used in uses {
        if !kept.iter().any(|wider| wider.contains(&used)) {
            kept.retain(|narrower| !used.contains(narrower));
            kept.push(used);
        }
    }
    kept
}

impl Use {
    fn at(&self, place: Place) -> Self {
        Self { place, ..self.clone() }
    }

    fn contains(&self, other: &Self) -> bool {
        self.position == other.position
            && (self.position.is_some() || self.place.root == other.place.root)
            && self.place.contains(&other.place)
    }

    /// The use, at the place that it may change.
    fn changed(&self) -> Option<Self> {
        use Access::*;
        let place = &self.place;
        let whole = place.depth() == 0;
        Some(self.at(match (self.access, self.binding) {
            (Written, Binding::Immutable | Binding::Exclusive) if whole && place.indexed => {
                place.referent()
            }
            (Written, _) => place.clone(),
            (Lent | Formatted | Called, Binding::Mutable) => place.whole(),
            (Lent | Formatted, Binding::ByMacro) => place.whole(),
            (Lent | Formatted | Called, Binding::Exclusive) => place.referent(),
            (Read, Binding::Exclusive) if whole => place.referent(),
            _ => return None,
        }))
    }

    fn change_probe(&self) -> TokenStream {
        let Self { place, access, binding, .. } = self;
        // It may not be `mut`.
        if *binding == Binding::ByMacro && *access != Access::Written {
            return probe("Watched", place);
        }
        let name = place.name();
        quote_spanned!(place.root.span()=> ::tlx::__private::Changed(&mut #place).capture(#name))
    }

    /// The use, at the place whose type shows whether it could change something through a `&mut`.
    fn inspected(&self) -> Option<Self> {
        let place = &self.place;
        Some(match (self.access, self.binding) {
            (Access::Shared, _) => return None,
            (Access::Called, _) if !place.indexed => self.clone(),
            (_, Binding::Exclusive) => Self { access: Access::Read, ..self.at(place.referent()) },
            _ => Self { access: Access::Read, ..self.at(place.whole()) },
        })
    }
}

fn probe(kind: &str, place: &Place) -> TokenStream {
    let (kind, name) = (format_ident!("{kind}"), place.name());
    // If rustc objects to the borrow, it points at the use.
    quote_spanned!(place.root.span()=> ::tlx::__private::#kind(&#place).capture(#name))
}
