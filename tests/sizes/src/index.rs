//! Reads source files into lists of functions and types, with the names that each one mentions.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use proc_macro2::{Spacing, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Attribute, Block, ImplItem, Item, Signature, TraitItem, UseTree};

/// Stands for the type in `Type::<T>::name` and `<Type>::name`, which may be any.
pub const ANY_TYPE: &str = "Any type";

/// A position in [`Index::files`].
pub type FileId = usize;

#[derive(Default)]
pub struct Index {
    pub files: Vec<File>,
    pub functions: Vec<Function>,
    pub definitions: Vec<Definition>,
    /// The names that a `type` or a `use .. as` gives to something else.
    pub aliases: BTreeSet<String>,
}

pub struct File {
    pub path: PathBuf,
    pub imports: Vec<Import>,
}

/// One leaf of a `use`. A glob has no `name`.
pub struct Import {
    pub modules: Vec<String>,
    /// The name where it is defined, and the name here.
    pub name: Option<(String, String)>,
}

/// A function, method or `macro_rules!` macro: whatever has lines that count.
pub struct Function {
    pub file: FileId,
    pub name: String,
    /// For a method, the type or trait that it belongs to.
    pub owner: Option<Owner>,
    pub kind: Kind,
    /// It is a type's own and takes no `self`, so only a path through that type calls it.
    pub needs_path: bool,
    pub lines: usize,
    pub mentions: Vec<Mention>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Kernel,
    Function,
    Macro,
}

#[derive(Clone)]
pub struct Owner {
    pub name: String,
    pub implements: Option<String>,
}

/// A type, trait or constant. Its own lines do not count, but it leads to some that do.
pub struct Definition {
    pub file: FileId,
    pub name: String,
    /// An associated type or constant, which is filed under its owner's name.
    pub is_associated: bool,
    pub mentions: Vec<Mention>,
}

pub enum Mention {
    /// `a::b::name`, or `name` alone.
    Path { modules: Vec<String>, name: String },
    /// `.name(..)`
    Method(String),
}

impl Index {
    pub fn add(&mut self, path: &Path, source: &str) -> syn::Result<()> {
        self.files.push(File { path: path.to_owned(), imports: Vec::new() });
        syn::parse_file(source)?.items.iter().for_each(|item| self.add_item(item));
        Ok(())
    }

    fn file(&self) -> FileId {
        self.files.len() - 1
    }

    fn add_item(&mut self, item: &Item) {
        match item {
            Item::Fn(f) => self.add_function(&f.attrs, &f.sig, &f.block, None),
            Item::Impl(block) => {
                let owner = Owner {
                    name: type_name(&block.self_ty),
                    implements: block.trait_.as_ref().map(|(path, _)| last_segment(path)),
                };
                for item in &block.items {
                    match item {
                        ImplItem::Fn(f) => {
                            self.add_function(&[], &f.sig, &f.block, Some(&owner));
                            self.functions.last_mut().expect("just added").needs_path =
                                block.trait_.is_none() && f.sig.receiver().is_none();
                        }
                        other => {
                            if let ImplItem::Type(alias) = other {
                                self.aliases.insert(alias.ident.to_string());
                            }
                            self.add_definition(&owner.name, other);
                            self.definitions.last_mut().expect("just added").is_associated = true;
                        }
                    }
                }
            }
            Item::Trait(definition) => {
                self.add_definition(&definition.ident, &definition.supertraits);
                let owner = Owner { name: definition.ident.to_string(), implements: None };
                for item in &definition.items {
                    if let TraitItem::Fn(f) = item
                        && let Some(body) = &f.default
                    {
                        self.add_function(&[], &f.sig, body, Some(&owner));
                    }
                }
            }
            Item::Macro(definition) => {
                if let Some(name) = &definition.ident {
                    self.add_code(
                        name.to_string(),
                        definition.mac.to_token_stream(),
                        None,
                        Kind::Macro,
                    );
                }
            }
            Item::Mod(module) if !module.attrs.iter().any(is_cfg_test) => {
                let items = module.content.iter().flat_map(|(_, items)| items);
                items.for_each(|item| self.add_item(item));
            }
            Item::Use(import) => self.add_imports(&import.tree, Vec::new()),
            Item::Struct(definition) => self.add_definition(&definition.ident, definition),
            Item::Enum(definition) => self.add_definition(&definition.ident, definition),
            Item::Type(definition) => {
                self.aliases.insert(definition.ident.to_string());
                self.add_definition(&definition.ident, definition);
            }
            Item::Const(definition) => self.add_definition(&definition.ident, definition),
            Item::Static(definition) => self.add_definition(&definition.ident, definition),
            _ => {}
        }
    }

    fn add_function(
        &mut self,
        attributes: &[Attribute],
        signature: &Signature,
        body: &Block,
        owner: Option<&Owner>,
    ) {
        let is_kernel = attributes.iter().any(|a| last_segment(a.path()) == "kernel");
        let kind = if is_kernel { Kind::Kernel } else { Kind::Function };
        let tokens = quote::quote!(#signature #body);
        self.add_code(signature.ident.to_string(), tokens, owner.cloned(), kind);
    }

    fn add_code(&mut self, name: String, code: TokenStream, owner: Option<Owner>, kind: Kind) {
        let (lines, mentions) = (lines(code.clone()).len(), mentions(code));
        let (file, needs_path) = (self.file(), false);
        self.functions.push(Function { file, name, owner, kind, needs_path, lines, mentions });
    }

    fn add_definition(&mut self, name: &impl ToString, tokens: &impl ToTokens) {
        let (name, mentions) = (name.to_string(), mentions(tokens.to_token_stream()));
        self.definitions.push(Definition {
            file: self.file(),
            name,
            is_associated: false,
            mentions,
        });
    }

    fn add_imports(&mut self, tree: &UseTree, mut modules: Vec<String>) {
        let name = match tree {
            UseTree::Path(path) => {
                let name = path.ident.to_string();
                if modules.is_empty() && ["self", "super"].contains(&&*name) {
                    let own = self.files[self.file()].path.with_extension("");
                    let parts = own.iter().map(|part| part.to_string_lossy().into_owned());
                    modules.extend(parts.filter(|part| part != "mod"));
                }
                match &*name {
                    "self" => {}
                    "super" => _ = modules.pop(),
                    _ => modules.push(name),
                }
                return self.add_imports(&path.tree, modules);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.add_imports(tree, modules.clone()));
            }
            UseTree::Name(name) => Some((name.ident.to_string(), name.ident.to_string())),
            UseTree::Rename(name) => {
                self.aliases.insert(name.rename.to_string());
                Some((name.ident.to_string(), name.rename.to_string()))
            }
            UseTree::Glob(_) => None,
        };
        let file = self.file();
        self.files[file].imports.push(Import { modules, name });
    }
}

fn is_cfg_test(attribute: &Attribute) -> bool {
    attribute.meta.to_token_stream().to_string().replace(' ', "") == "cfg(test)"
}

fn last_segment(path: &syn::Path) -> String {
    path.segments.last().map(|segment| segment.ident.to_string()).unwrap_or_default()
}

fn type_name(ty: &syn::Type) -> String {
    match ty {
        syn::Type::Path(ty) => last_segment(&ty.path),
        syn::Type::Reference(reference) => type_name(&reference.elem),
        other => other.to_token_stream().to_string(),
    }
}

/// The lines that hold a token, which leaves out blank lines and comments.
fn lines(code: TokenStream) -> BTreeSet<usize> {
    let mut all = BTreeSet::new();
    let mut tokens = code.into_iter().peekable();
    while let Some(token) = tokens.next() {
        let (first, last) = (token.span().start().line, token.span().end().line);
        match token {
            // An attribute or a doc comment.
            TokenTree::Punct(mark) if mark.as_char() == '#' => drop(tokens.next()),
            TokenTree::Group(group) => {
                all.extend([first, last].into_iter().chain(lines(group.stream())));
            }
            _ => all.extend(first..=last),
        }
    }
    all
}

/// Works on tokens, not syntax, to see into the arguments of macros too.
fn mentions(code: TokenStream) -> Vec<Mention> {
    let tokens: Vec<_> = code.into_iter().collect();
    let punct = |at: Option<usize>, wanted: char| match tokens.get(at?)? {
        TokenTree::Punct(mark) if mark.as_char() == wanted => Some(mark.spacing()),
        _ => None,
    };
    let colons = |at: Option<usize>| punct(at, ':') == Some(Spacing::Joint);
    let (mut all, mut modules) = (Vec::new(), Vec::new());
    for (at, token) in tokens.iter().enumerate() {
        let name = match token {
            TokenTree::Group(group) => {
                all.extend(mentions(group.stream()));
                continue;
            }
            TokenTree::Ident(name) => name.to_string(),
            _ => continue,
        };
        let after_dot =
            punct(at.checked_sub(1), '.').is_some() && punct(at.checked_sub(2), '.').is_none();
        let is_called =
            colons(Some(at + 1)) || matches!(tokens.get(at + 1), Some(TokenTree::Group(_)));
        if after_dot {
            all.extend(is_called.then_some(Mention::Method(name)));
            continue;
        }
        if !colons(at.checked_sub(2)) {
            modules.clear();
        } else if punct(at.checked_sub(3), '>').is_some() {
            modules = vec![ANY_TYPE.to_owned()];
        }
        all.push(Mention::Path { modules: modules.clone(), name: name.clone() });
        modules.push(name);
    }
    all
}
