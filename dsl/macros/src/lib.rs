//! The attributes that stage Rust control flow for tlx kernels. Use them through the `tlx` crate.
//!
//! The macros see no types. They turn control flow into calls whose meaning rustc then picks by
//! type: plain Rust for build-time values, and recording for device values.

mod captures;
mod control;
mod derive;
mod item;
mod locals;
mod names;
mod place;
mod rewrite;
mod tokens;

use proc_macro::TokenStream;

/// Makes a function a kernel.
///
/// Reference parameters are build-time settings and stay in the signature. By-value parameters
/// (`Val`, `Ptr`, `Desc` or structs of them) are the launch arguments and leave it. Calling the
/// function runs its body once and returns `Result<tlx::Kernel, tlx::Error>`.
#[proc_macro_attribute]
pub fn kernel(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(arguments, item, item::kernel)
}

/// Lets a function, or each function of an `impl` block or a trait, use device values in `if`,
/// `for`, `while`, ranges, comparisons, `&&` and `||`. Signatures do not change.
#[proc_macro_attribute]
pub fn device(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(arguments, item, item::device)
}

/// Lets device control flow carry a struct or an enum whose fields are all `State`.
#[proc_macro_derive(State)]
pub fn state(item: TokenStream) -> TokenStream {
    syn::parse(item).and_then(derive::state).unwrap_or_else(syn::Error::into_compile_error).into()
}

/// Lets a kernel take a struct of launch arguments.
#[proc_macro_derive(Parameter)]
pub fn parameter(item: TokenStream) -> TokenStream {
    let derived = syn::parse(item).and_then(derive::parameter);
    derived.unwrap_or_else(syn::Error::into_compile_error).into()
}

/// On failure the item is kept, so that its users cause no further errors.
fn expand(
    arguments: TokenStream,
    item: TokenStream,
    rewrite: fn(proc_macro2::TokenStream) -> syn::Result<proc_macro2::TokenStream>,
) -> TokenStream {
    let rewritten = match arguments.into_iter().next() {
        Some(first) => Err(syn::Error::new(first.span().into(), "this attribute has no arguments")),
        None => rewrite(item.clone().into()),
    };
    match rewritten {
        Ok(tokens) => tokens.into(),
        Err(error) => [error.into_compile_error().into(), item].into_iter().collect(),
    }
}
