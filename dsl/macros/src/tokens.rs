//! What can be told from the tokens of a macro, which are not parsed.

use proc_macro2::{TokenStream, TokenTree};
use syn::{Ident, Macro};

use crate::locals::is_capitalised;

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

const LOWER_CASE_TYPES: &str = "bool char str i8 i16 i32 i64 i128 isize u8 u16 u32 u64 u128 usize \
    f16 bf16 f32 f64 e4m3 e5m2 e8m0 e2m3 e3m2 e2m1x2";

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

/// The first argument, if it is written as a new variable would be.
pub fn leading_variable(invocation: &Macro) -> Option<Ident> {
    let is_keyword = |token: &TokenTree| ["let", "mut"].contains(&&*token.to_string());
    let mut rest = invocation.tokens.clone().into_iter().skip_while(is_keyword);
    let (TokenTree::Ident(name), next) = (rest.next()?, rest.next()) else { return None };
    let may_be_type = is_capitalised(&name) || LOWER_CASE_TYPES.split(' ').any(|ty| name == ty);
    let stands_alone = next.is_none() || is_punct(next.as_ref(), ',');
    (is_punct(next.as_ref(), '=') || (stands_alone && !may_be_type)).then_some(name)
}

/// Whether a `macro_rules!` body has `let $name` or `let mut $name`.
pub fn declares_an_argument(body: TokenStream) -> bool {
    flatten(body).windows(2).any(|pair| {
        matches!(&pair[0], TokenTree::Ident(word) if word == "let" || word == "mut")
            && is_punct(pair.last(), '$')
    })
}
