//! What can be told from the tokens of a macro, which are not parsed.

use proc_macro2::{TokenStream, TokenTree};
use syn::{Ident, Macro};

/// The standard macros that only read their arguments, or pass them to a formatter.
const FORMATTING_MACROS: [&str; 15] = [
    "assert",
    "assert_eq",
    "assert_ne",
    "debug_assert",
    "debug_assert_eq",
    "debug_assert_ne",
    "eprint",
    "eprintln",
    "format",
    "panic",
    "print",
    "println",
    "todo",
    "unimplemented",
    "unreachable",
];

pub fn name_of(invocation: &Macro) -> &Ident {
    &invocation.path.segments.last().expect("a path has a segment").ident
}

pub fn only_formats(invocation: &Macro) -> bool {
    FORMATTING_MACROS.iter().any(|known| name_of(invocation) == known)
}

/// The tokens in order, each group followed by what it holds.
fn flatten(tokens: TokenStream) -> Vec<TokenTree> {
    let with_contents = |token: TokenTree| match &token {
        TokenTree::Group(group) => [vec![token.clone()], flatten(group.stream())].concat(),
        _ => vec![token],
    };
    tokens.into_iter().flat_map(with_contents).collect()
}

fn is_punct(token: Option<&TokenTree>, symbol: char) -> bool {
    matches!(token, Some(TokenTree::Punct(punct)) if punct.as_char() == symbol)
}

/// An identifier that is no field, method, lifetime or metavariable.
pub struct Word {
    pub name: Ident,
    /// Whether a group or `!` follows, as in a call.
    pub is_applied: bool,
}

pub fn words(tokens: TokenStream) -> Vec<Word> {
    let all = flatten(tokens);
    let word = |at: usize| {
        let TokenTree::Ident(name) = &all[at] else { return None };
        let before = |count: usize| all.get(at.checked_sub(count)?);
        let is_member = is_punct(before(1), '.') && !is_punct(before(2), '.');
        let next = all.get(at + 1);
        let is_applied = is_punct(next, '!') || matches!(next, Some(TokenTree::Group(_)));
        let is_free = !is_member && !is_punct(before(1), '$') && !is_punct(before(1), '\'');
        is_free.then(|| Word { name: name.clone(), is_applied })
    };
    (0..all.len()).filter_map(word).collect()
}

/// Whether a `macro_rules!` body has `let $name` or `let mut $name`.
pub fn declares_an_argument(body: TokenStream) -> bool {
    flatten(body).windows(2).any(|pair| {
        matches!(&pair[0], TokenTree::Ident(word) if word == "let" || word == "mut")
            && is_punct(pair.last(), '$')
    })
}
