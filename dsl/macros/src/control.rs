//! What each staged construct expands to. Its parts have been rewritten already.
//!
//! User code is never put in a closure, so build-time `break`, `continue`, `return` and `?` keep
//! their meaning. Calls take the span of the user's token, which `#[track_caller]` then reports;
//! only the temporaries are hygienic.

use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote, quote_spanned};
use syn::spanned::Spanned;
use syn::{
    BinOp, Expr, ExprBinary, ExprForLoop, ExprIf, ExprReference, ExprWhile, Ident, RangeLimits,
};

use crate::captures::Captures;

pub fn temporary(name: &str) -> Ident {
    Ident::new(name, Span::mixed_site())
}

/// Parentheses that the user needed would draw a warning around an argument.
pub fn bare(expr: &Expr) -> &Expr {
    match expr {
        Expr::Paren(inner) => bare(&inner.expr),
        _ => expr,
    }
}

pub fn branch(expr: &ExprIf, captures: &Captures) -> TokenStream {
    let ExprIf { attrs, if_token, cond, then_branch, else_branch } = expr;
    let (condition, span) = (bare(cond), if_token.span);
    let start = quote_spanned!(span=> ::tlx::__private::branch(#condition, true));
    let arms = match else_branch {
        Some((_, otherwise)) => [then_branch.to_token_stream(), otherwise.to_token_stream()],
        // The ascription gives a type to an arm that diverges.
        None => [quote!({ let () = #then_branch; }), quote!({})],
    };
    let body = two_arms(
        start,
        arms,
        captures,
        |branch, then, otherwise| quote_spanned!(span=> #branch.arms(&#then, &#otherwise).join),
    );
    quote!(#(#attrs)* #body)
}

/// `a && b` is `if a { b } else { false }`, and `a || b` is `if !a { b } else { true }`.
pub fn short_circuit(expr: &ExprBinary, captures: &Captures) -> TokenStream {
    let (left, right, span) = (bare(&expr.left), bare(&expr.right), expr.op.span());
    let is_and = matches!(expr.op, BinOp::And(_));
    let start = quote_spanned!(span=> ::tlx::__private::branch(#left, #is_and));
    let arms = [right.to_token_stream(), (!is_and).to_token_stream()];
    two_arms(start, arms, captures, |branch, _, _| quote_spanned!(span=> #branch.join_conditions))
}

fn two_arms(
    start: TokenStream,
    [first, second]: [TokenStream; 2],
    captures: &Captures,
    join: impl Fn(&Ident, &Ident, &Ident) -> TokenStream,
) -> TokenStream {
    let [branch, then, otherwise] = ["branch", "then", "otherwise"].map(temporary);
    let (all, changed) = (captures.all(), captures.changed());
    let join = join(&branch, &then, &otherwise);
    let allow = quote!(#[allow(unreachable_code, unused_braces, clippy::diverging_sub_expression)]);
    let (some, none) = (quote!(::core::option::Option::Some), quote!(::core::option::Option::None));
    quote!({
        let mut #branch = #start;
        #allow
        let #then = if #branch.enter_then(#all) { #some(#first) } else { #none };
        #allow
        let #otherwise = if #branch.enter_else(#changed) { #some(#second) } else { #none };
        #join(#then, #otherwise, #changed)
    })
}

pub fn for_loop(expr: &ExprForLoop, captures: &Captures) -> TokenStream {
    let ExprForLoop { attrs, label, for_token, pat, expr, body, .. } = expr;
    let ([steps, item], all, source) =
        (["steps", "item"].map(temporary), captures.all(), bare(expr));
    let start = quote_spanned!(for_token.span=> ::tlx::__private::steps(#source));
    let step = quote_spanned!(for_token.span=> #steps.step(#all));
    // `match` keeps the temporaries of the source alive, as `for` does.
    quote! {
        #(#attrs)*
        match #start {
            mut #steps => #label while let ::core::option::Option::Some(#item) = #step {
                let #pat = #item;
                #body
            }
        }
    }
}

pub fn while_loop(expr: &ExprWhile, captures: &Captures) -> TokenStream {
    let ExprWhile { attrs, label, while_token, cond, body } = expr;
    let (state, condition) = (temporary("state"), bare(cond));
    let (all, changed) = (captures.all(), captures.changed());
    let start = quote_spanned!(while_token.span=> ::tlx::__private::While::start());
    quote! {
        #(#attrs)*
        {
            let mut #state = #start;
            #label while #state.enter_head(#all) && #state.enter_body(#condition, #changed) #body
        }
    }
}

pub fn range(start: &Expr, limits: RangeLimits, end: &Expr) -> TokenStream {
    let (start, end) = (bare(start), bare(end));
    match limits {
        RangeLimits::HalfOpen(dots) => {
            quote_spanned!(dots.span()=> ::tlx::__private::range(#start, #end))
        }
        RangeLimits::Closed(dots) => {
            quote_spanned!(dots.span()=> ::tlx::__private::range_inclusive(#start, #end))
        }
    }
}

/// `None` if the operator compares nothing.
pub fn comparison(ExprBinary { left, op, right, .. }: &ExprBinary) -> Option<TokenStream> {
    let method = match op {
        BinOp::Eq(_) => "equal",
        BinOp::Ne(_) => "unequal",
        BinOp::Lt(_) => "less",
        BinOp::Le(_) => "less_or_equal",
        BinOp::Gt(_) => "greater",
        BinOp::Ge(_) => "greater_or_equal",
        _ => return None,
    };
    let method = Ident::new(method, op.span());
    let [left, right] = [left, right].map(|operand| ExprReference {
        attrs: Vec::new(),
        and_token: syn::Token![&](operand.span()),
        mutability: None,
        expr: operand.clone(),
    });
    Some(quote_spanned!(op.span()=> ::tlx::__private::Left(#left).#method(#right)))
}
