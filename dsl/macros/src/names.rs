//! The names under which a `let` or a field is evaluated. What is allocated meanwhile takes them.

use proc_macro2::TokenStream;
use quote::quote;
use syn::ext::IdentExt;
use syn::{Expr, Member, Pat};

use crate::locals::{bindings, is_capitalised};
use crate::tokens::name_of;

/// An expression that puts the names of `pattern` in force, until its result is dropped.
pub fn of_pattern(pattern: &Pat, value: &Expr) -> Option<TokenStream> {
    let parts = parts_of(pattern, "");
    let (keys, names): (Vec<&str>, Vec<&str>) =
        parts.iter().map(|(key, name)| (key.as_str(), name.as_str())).unzip();
    match (&*keys, &*names) {
        _ if matches!(value, Expr::Closure(_) | Expr::Lit(_) | Expr::Path(_)) => None,
        ([], _) => None,
        ([""], [name]) => Some(whole(name)),
        _ => {
            let by_call = maps_array(pattern, value);
            Some(quote!(::tlx::__private::name_parts(&[#((#keys, #names)),*], #by_call)))
        }
    }
}

/// The same for one name.
pub fn whole(name: &str) -> TokenStream {
    quote!(::tlx::__private::name(#name))
}

/// Whether this is `[a, b] = array.map(f)`, where each call gives the next element.
pub fn maps_array(pattern: &Pat, value: &Expr) -> bool {
    let (Pat::Slice(_), Expr::MethodCall(call)) = (pattern, value) else { return false };
    call.method == "map" && !may_call(&call.receiver)
}

/// Each variable of a pattern, after its path within the value.
fn parts_of(pattern: &Pat, path: &str) -> Vec<(String, String)> {
    let in_order = |elements: Vec<&Pat>| {
        let placed = elements.into_iter().take_while(|element| !matches!(element, Pat::Rest(_)));
        let parts = |(at, element): (usize, &Pat)| parts_of(element, &join(path, &at.to_string()));
        placed.enumerate().flat_map(parts).collect()
    };
    match pattern {
        Pat::Type(typed) => parts_of(&typed.pat, path),
        Pat::Tuple(tuple) => in_order(tuple.elems.iter().collect()),
        Pat::Slice(slice) => in_order(slice.elems.iter().collect()),
        Pat::TupleStruct(tuple) if tuple.elems.len() > 1 => in_order(tuple.elems.iter().collect()),
        Pat::Struct(all) => (all.fields.iter())
            .flat_map(|field| parts_of(&field.pat, &join(path, &member(&field.member))))
            .collect(),
        _ => Vec::from_iter(
            bindings(pattern).first().map(|it| (path.to_owned(), it.ident.unraw().to_string())),
        ),
    }
}

/// The fields or elements of a literal struct, tuple or array, by name.
pub fn parts_of_literal(expr: &mut Expr) -> Option<Vec<(String, &mut Expr)>> {
    let elements = match expr {
        Expr::Struct(all) => {
            let fields = all.fields.iter_mut().map(|it| (member(&it.member), &mut it.expr));
            let rest = all.rest.as_deref_mut().map(|rest| (String::new(), rest));
            return Some(fields.chain(rest).collect());
        }
        Expr::Tuple(tuple) => &mut tuple.elems,
        Expr::Array(array) => &mut array.elems,
        _ => return None,
    };
    Some(elements.iter_mut().enumerate().map(|(at, element)| (at.to_string(), element)).collect())
}

pub fn join(outer: &str, inner: &str) -> String {
    let dot = if outer.is_empty() || inner.is_empty() { "" } else { "." };
    format!("{outer}{dot}{inner}")
}

fn member(member: &Member) -> String {
    match member {
        Member::Named(name) => name.unraw().to_string(),
        Member::Unnamed(position) => position.index.to_string(),
    }
}

/// Whether `expr` is worth a name. One that has none takes no other's, so the rest can stay as it
/// is written, which constant promotion and the lifetimes of borrowed temporaries rely on.
pub fn may_call(expr: &Expr) -> bool {
    match expr {
        Expr::Call(call) => match &*call.func {
            Expr::Path(to)
                if to.path.segments.last().is_some_and(|it| is_capitalised(&it.ident)) =>
            {
                call.args.iter().any(may_call)
            }
            _ => true,
        },
        Expr::MethodCall(_) | Expr::Block(_) | Expr::If(_) | Expr::Match(_) => true,
        Expr::Macro(invocation) => {
            !["todo", "unimplemented", "unreachable", "panic", "format_args", "pin"]
                .iter()
                .any(|name| name_of(&invocation.mac) == name)
        }
        Expr::Struct(all) => {
            all.fields.iter().map(|field| &field.expr).chain(all.rest.as_deref()).any(may_call)
        }
        Expr::Tuple(tuple) => tuple.elems.iter().any(may_call),
        Expr::Array(array) => array.elems.iter().any(may_call),
        Expr::Repeat(repeat) => may_call(&repeat.expr),
        Expr::Index(index) => may_call(&index.expr),
        Expr::Field(field) => may_call(&field.base),
        Expr::Paren(inner) => may_call(&inner.expr),
        Expr::Group(inner) => may_call(&inner.expr),
        Expr::Try(inner) => may_call(&inner.expr),
        Expr::Unary(inner) => may_call(&inner.expr),
        _ => false,
    }
}
