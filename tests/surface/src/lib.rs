//! Lists a crate's public items from its source, without those that are `#[doc(hidden)]`.
//!
//! It goes by names, and shows a macro's invocation in place of the items that it makes.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use quote::{ToTokens, quote};
use syn::{
    Attribute, Fields, ImplItem, Item, ItemImpl, ItemMacro, Macro, TraitItem, UseTree, Visibility,
};

/// A line for each item, field, variant, method and trait implementation, in sorted order.
pub fn surface(source: &Path) -> String {
    let mut found = Crate::default();
    found.read(&source.join("lib.rs"), source, Some(""));
    let items = found.items.iter().flat_map(|item| found.describe(item));
    let own = BTreeSet::from_iter(found.items.iter().filter_map(public_name));
    let paths = found.paths.difference(&own).map(|path| format!("use {path}"));
    let lines = BTreeSet::from_iter(items.chain(paths).map(tidy));
    Vec::from_iter(lines).join("\n")
}

#[derive(Default)]
struct Crate {
    items: Vec<Item>,
    /// Those under which users reach an item, and their last parts.
    paths: BTreeSet<String>,
    names: BTreeSet<String>,
}

impl Crate {
    /// A module that users can name has a `prefix`.
    fn read(&mut self, file: &Path, folder: &Path, prefix: Option<&str>) {
        let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{file:?}: {error}"));
        for item in syn::parse_file(&text).expect("it compiles").items {
            match &item {
                Item::Mod(module) if module.content.is_none() => {
                    let name = module.ident.to_string();
                    let inner = prefix.filter(|_| is_public(&module.vis, &module.attrs));
                    let inner = inner.map(|outer| format!("{outer}{name}::"));
                    let (folder, flat) = (folder.join(&name), folder.join(name + ".rs"));
                    let file = if flat.exists() { flat } else { folder.join("mod.rs") };
                    self.read(&file, &folder, inner.as_deref());
                }
                Item::Use(import) if prefix.is_some() && is_public(&import.vis, &import.attrs) => {
                    leaves(&import.tree).iter().for_each(|name| self.export(prefix, name));
                }
                _ => public_name(&item).iter().for_each(|name| self.export(prefix, name)),
            }
            self.items.push(item);
        }
    }

    fn export(&mut self, prefix: Option<&str>, name: &str) {
        if let Some(prefix) = prefix {
            self.paths.insert(format!("{prefix}{name}"));
            self.names.insert(name.to_owned());
        }
    }

    fn defines(&self, call: &Macro) -> bool {
        let is_called = |it: &ItemMacro| it.ident.as_ref().is_some_and(|it| call.path.is_ident(it));
        self.items.iter().any(|item| matches!(item, Item::Macro(it) if is_called(it)))
    }

    fn describe(&self, item: &Item) -> Vec<String> {
        let name = match item {
            Item::Impl(block) => return self.describe_impl(block),
            Item::Macro(call) if self.defines(&call.mac) => return vec![text(&call.mac)],
            _ => public_name(item).filter(|name| self.names.contains(name)),
        };
        let Some(name) = name else { return Vec::new() };
        let (head, members) = match item {
            Item::Fn(it) => (text(&it.sig), vec![]),
            Item::Const(it) => (format!("const {name}: {}", text(&it.ty)), vec![]),
            Item::Type(it) => {
                (format!("type {name}{} = {}", text(&it.generics), text(&it.ty)), vec![])
            }
            Item::Struct(it) => {
                let (fields, generics) = (public_fields(&it.fields), text(&it.generics));
                let rest = if fields.len() < it.fields.len() { " { .. }" } else { "" };
                (format!("struct {name}{generics}{rest} {}", promises(&it.attrs)), fields)
            }
            Item::Enum(it) => {
                let variants = it.variants.iter().filter(|it| !is_hidden(&it.attrs)).map(|it| {
                    let fields = Vec::from_iter(it.fields.iter().map(field));
                    format!("{}({})", it.ident, fields.join(", ")).replace("()", "")
                });
                let head = format!("enum {name}{} {}", text(&it.generics), promises(&it.attrs));
                (head, variants.collect())
            }
            Item::Trait(it) => {
                let members = it.items.iter().filter_map(|member| match member {
                    TraitItem::Fn(it) if !is_hidden(&it.attrs) => {
                        Some(text(&it.sig) + if it.default.is_some() { " { .. }" } else { "" })
                    }
                    TraitItem::Type(it) if !is_hidden(&it.attrs) => {
                        Some(format!("type {}", it.ident))
                    }
                    TraitItem::Const(it) if !is_hidden(&it.attrs) => {
                        Some(format!("const {}: {}", it.ident, text(&it.ty)))
                    }
                    _ => None,
                });
                let head = format!("trait {name}{}: {}", text(&it.generics), text(&it.supertraits));
                (head, members.collect())
            }
            _ => return Vec::new(),
        };
        members.iter().map(|member| format!("{name}::{member}")).chain([head]).collect()
    }

    fn describe_impl(&self, block: &ItemImpl) -> Vec<String> {
        let ItemImpl { generics, self_ty, .. } = block;
        let is_ours = |path: &dyn ToTokens| {
            let text = text(&path);
            let head = text.split('<').next().unwrap_or_default();
            head.split_whitespace().next_back().is_some_and(|name| self.names.contains(name))
        };
        if is_hidden(&block.attrs) {
            return Vec::new();
        }
        if let Some((implemented, _)) = &block.trait_ {
            let header = text(&quote!(impl #generics #implemented for #self_ty));
            return Vec::from_iter((is_ours(self_ty) || is_ours(implemented)).then_some(header));
        }
        let members = block.items.iter().filter_map(|member| match member {
            ImplItem::Fn(it) if is_public(&it.vis, &it.attrs) => Some(text(&it.sig)),
            ImplItem::Const(it) if is_public(&it.vis, &it.attrs) => {
                Some(format!("const {}: {}", it.ident, text(&it.ty)))
            }
            _ => None,
        });
        let owner = text(self_ty);
        members.filter(|_| is_ours(self_ty)).map(|member| format!("{owner}::{member}")).collect()
    }
}

fn public_name(item: &Item) -> Option<String> {
    let (visibility, attributes, name) = match item {
        Item::Const(it) => (&it.vis, &it.attrs, &it.ident),
        Item::Enum(it) => (&it.vis, &it.attrs, &it.ident),
        Item::Fn(it) => (&it.vis, &it.attrs, &it.sig.ident),
        Item::Static(it) => (&it.vis, &it.attrs, &it.ident),
        Item::Struct(it) => (&it.vis, &it.attrs, &it.ident),
        Item::Trait(it) => (&it.vis, &it.attrs, &it.ident),
        Item::Type(it) => (&it.vis, &it.attrs, &it.ident),
        _ => return None,
    };
    is_public(visibility, attributes).then(|| name.to_string())
}

fn leaves(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => leaves(&path.tree),
        UseTree::Name(name) => vec![name.ident.to_string()],
        UseTree::Rename(renamed) => vec![renamed.rename.to_string()],
        UseTree::Group(group) => group.items.iter().flat_map(leaves).collect(),
        UseTree::Glob(_) => panic!("name what a `pub use` exports"),
    }
}

fn public_fields(fields: &Fields) -> Vec<String> {
    fields.iter().filter(|it| is_public(&it.vis, &it.attrs)).map(field).collect()
}

fn field(field: &syn::Field) -> String {
    field.ident.iter().map(|name| format!("{name}: ")).collect::<String>() + &text(&field.ty)
}

/// The attributes that users may rely on.
fn promises(attributes: &[Attribute]) -> String {
    let counts =
        |it: &&Attribute| ["derive", "non_exhaustive"].iter().any(|n| it.path().is_ident(n));
    attributes.iter().filter(counts).map(|it| text(it) + " ").collect()
}

fn is_public(visibility: &Visibility, attributes: &[Attribute]) -> bool {
    matches!(visibility, Visibility::Public(_)) && !is_hidden(attributes)
}

fn is_hidden(attributes: &[Attribute]) -> bool {
    attributes.iter().any(|it| text(&it.meta) == "doc (hidden)")
}

fn text(tokens: &impl ToTokens) -> String {
    tokens.to_token_stream().to_string()
}

/// Drops most of the spaces that printed tokens have.
fn tidy(line: String) -> String {
    let line = Vec::from_iter(line.split_whitespace()).join(" ");
    let before = [",", ":", "(", "<", ">", "!", ";"].map(|it| (format!(" {it}"), it));
    let after = ["&", "<", "::", "#"].map(|it| (format!("{it} "), it));
    before.iter().chain(&after).fold(line, |line, (loose, tight)| line.replace(loose, tight))
}
