//! The items that the two attributes apply to.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{
    Block, Error, FnArg, ImplItem, Item, ItemFn, Pat, PatType, PathSegment, Result, ReturnType,
    Signature, TraitItem, Type, parse_quote,
};

use crate::captures::has_open_parameter;
use crate::rewrite::{enter_frame, rewrite_body};

pub fn kernel(item: TokenStream) -> Result<TokenStream> {
    let ItemFn { attrs, vis, mut sig, mut block, .. } = syn::parse2(item)?;
    if let ReturnType::Type(_, ty) = &sig.output {
        let message = "a kernel returns nothing; store its results through a `Ptr` or a `Desc`";
        return Err(Error::new_spanned(ty, message));
    }
    rewrite_body(&sig, &mut block, false);

    let mut launch_arguments = Vec::new();
    for input in std::mem::take(&mut sig.inputs) {
        match input {
            FnArg::Typed(typed) if !is_reference(&typed.ty) => {
                launch_arguments.push(launch_argument(&typed)?);
            }
            FnArg::Typed(typed) if refers_to_device_value(&typed.ty) => {
                let message =
                    "a reference is a build-time setting; take a launch argument by value";
                return Err(Error::new_spanned(typed.ty, message));
            }
            setting => sig.inputs.push(setting),
        }
    }
    sig.output = parse_quote!(-> ::core::result::Result<::tlx::Kernel, ::tlx::Error>);
    let (name, statements) = (sig.ident.unraw().to_string(), &block.stmts);
    let body = quote!(|| { #(#launch_arguments)* #(#statements)* });
    let trace = quote_spanned!(sig.ident.span()=> ::tlx::__private::trace(#name, #body));
    Ok(quote!(#(#attrs)* #vis #sig { #trace }))
}

fn launch_argument(PatType { attrs, pat, ty, .. }: &PatType) -> Result<TokenStream> {
    let Pat::Ident(binding) = &**pat else {
        return Err(Error::new_spanned(pat, "a launch argument needs a plain name"));
    };
    let name = binding.ident.unraw().to_string();
    let declare = quote_spanned!(pat.span()=> ::tlx::__private::parameter::<#ty>(#name));
    Ok(quote!(#(#attrs)* let #pat = #declare;))
}

fn is_reference(ty: &Type) -> bool {
    match ty {
        Type::Group(group) => is_reference(&group.elem),
        _ => matches!(ty, Type::Reference(_)),
    }
}

/// No caller could have such a value to pass. The macro sees no types, so it goes by their names.
fn refers_to_device_value(ty: &Type) -> bool {
    let Type::Reference(reference) = ty else { return false };
    let Type::Path(named) = &*reference.elem else { return false };
    let is_ours = |last: &PathSegment| {
        !last.arguments.is_none() && ["Ptr", "Desc", "Val"].iter().any(|name| last.ident == name)
    };
    named.path.segments.last().is_some_and(is_ours)
}

pub fn device(item: TokenStream) -> Result<TokenStream> {
    let mut item: Item = syn::parse2(item)?;
    match &mut item {
        Item::Fn(function) => device_function(&function.sig, &mut function.block, false),
        Item::Impl(block) => {
            let is_generic = has_open_parameter(&block.generics);
            for item in &mut block.items {
                if let ImplItem::Fn(method) = item {
                    device_function(&method.sig, &mut method.block, is_generic);
                }
            }
        }
        Item::Trait(definition) => {
            for item in &mut definition.items {
                if let TraitItem::Fn(method) = item
                    && let Some(body) = &mut method.default
                {
                    device_function(&method.sig, body, true);
                }
            }
        }
        _ => {
            let message = "`#[tlx::device]` goes on a function with a body, an `impl` or a trait";
            return Err(Error::new(item.span(), message));
        }
    }
    Ok(item.into_token_stream())
}

fn device_function(signature: &Signature, body: &mut Block, is_generic: bool) {
    // A `const fn` can hold no device value, and could not call the staging functions.
    if signature.constness.is_none() {
        rewrite_body(signature, body, is_generic);
        body.stmts.insert(0, enter_frame());
    }
}
