//! Finds the functions that a kernel reaches.
//!
//! There are no types to go by, so doubt counts against the kernel: a method is reached once its
//! type is mentioned and a method of its name is called on anything. For another crate's type, its
//! trait must be in scope instead. A type's own function without `self` needs a path through the type.

use std::collections::{BTreeSet, HashMap};
use std::ptr;

use crate::index::{ANY_TYPE, FileId, Function, Index, Kind, Mention, Owner};

/// Every function that `kernel` reaches when it is given `types`, itself first.
pub fn from<'a>(index: &'a Index, kernel: &'a Function, types: &[String]) -> Vec<&'a Function> {
    let mut search = Search::new(index);
    for definition in index.definitions.iter().filter(|d| types.contains(&d.name)) {
        search.reach(definition.file, &definition.name);
    }
    let mut reached: Vec<&Function> = Vec::new();
    let mut next = Some(kernel);
    while let Some(function) = next {
        reached.push(function);
        let owner = function.owner.as_ref().map_or(ANY_TYPE, |it| &it.name);
        search.follow(function.file, owner, &function.mentions);
        let is_new = |function: &&Function| !reached.iter().any(|&old| ptr::eq(old, *function));
        next = index.functions.iter().filter(is_new).find(|function| search.reaches(function));
    }
    reached
}

struct Search<'a> {
    index: &'a Index,
    /// The files that define each free function and definition.
    homes: HashMap<&'a str, BTreeSet<FileId>>,
    /// The files of all that is reached so far.
    files: BTreeSet<FileId>,
    /// The free functions and definitions seen so far.
    items: BTreeSet<(FileId, &'a str)>,
    /// The names that were called after `.` or `::`.
    methods: BTreeSet<&'a str>,
    /// Those after `::` again, each with the name before it.
    paths: BTreeSet<(&'a str, &'a str)>,
}

impl<'a> Search<'a> {
    fn new(index: &'a Index) -> Self {
        let functions = index.functions.iter().filter(|it| it.owner.is_none());
        let definitions = index.definitions.iter().filter(|it| !it.is_associated);
        let functions = functions.map(|it| (it.file, &it.name));
        let mut homes = HashMap::<&str, BTreeSet<_>>::new();
        for (file, name) in functions.chain(definitions.map(|it| (it.file, &it.name))) {
            homes.entry(name).or_default().insert(file);
        }
        let (files, items, methods, paths) = Default::default();
        Self { index, homes, files, items, methods, paths }
    }

    /// `owner` is what `Self` means.
    fn follow(&mut self, file: FileId, owner: &'a str, mentions: &'a [Mention]) {
        self.files.insert(file);
        for mention in mentions {
            match mention {
                Mention::Method(name) => drop(self.methods.insert(name)),
                Mention::Path { modules, name } => {
                    if let Some(before) = modules.last() {
                        let before = if before == "Self" { owner } else { before };
                        let is_alias = self.index.aliases.contains(before);
                        self.paths.insert((if is_alias { ANY_TYPE } else { before }, name));
                        self.methods.insert(name);
                    }
                    for (file, name) in self.resolve(file, modules, name) {
                        self.reach(file, name);
                    }
                }
            }
        }
    }

    fn reach(&mut self, file: FileId, name: &'a str) {
        if self.items.insert((file, name)) {
            let index = self.index;
            for definition in index.definitions.iter().filter(|d| d.name == name) {
                if self.resolve(definition.file, &[], name).contains(&(file, name)) {
                    self.follow(definition.file, ANY_TYPE, &definition.mentions);
                }
            }
        }
    }

    fn reaches(&self, function: &'a Function) -> bool {
        let Some(Owner { name, implements }) = &function.owner else {
            return self.items.contains(&(function.file, &function.name));
        };
        let is_ours = |name: &'a str| !self.resolve(function.file, &[], name).is_empty();
        let is_seen = |name: &'a str| {
            self.resolve(function.file, &[], name).iter().any(|item| self.items.contains(item))
        };
        let is_in_scope = |name: &'a str| {
            let own = self.resolve(function.file, &[], name);
            self.files
                .iter()
                .flat_map(|&file| self.resolve(file, &[], name))
                .any(|it| own.contains(&it))
        };
        let is_called = match function.needs_path {
            true => [name, ANY_TYPE].iter().any(|&it| self.paths.contains(&(it, &function.name))),
            false => self.methods.contains(&*function.name),
        };
        match implements {
            // Operators, iterators and the like are called without being named.
            Some(foreign) if !is_ours(foreign) => is_seen(name),
            Some(ours) if !is_ours(name) => is_called && (is_seen(ours) || is_in_scope(ours)),
            _ => is_called && (is_seen(name) || self.is_trait_of_seen_type(name)),
        }
    }

    fn is_trait_of_seen_type(&self, name: &str) -> bool {
        let owners = self.index.functions.iter().filter_map(|function| function.owner.as_ref());
        let mut implementers = owners.filter(|owner| owner.implements.as_deref() == Some(name));
        implementers.any(|owner| self.items.iter().any(|(_, seen)| *seen == owner.name))
    }

    /// What `modules::name` may mean in `file`.
    fn resolve(&self, file: FileId, modules: &[String], name: &'a str) -> Vec<(FileId, &'a str)> {
        if !modules.is_empty() {
            return self.defined_under(modules, name);
        }
        if self.defines(file, name) {
            return vec![(file, name)];
        }
        let imported =
            self.index.files[file].imports.iter().flat_map(|import| match &import.name {
                Some((original, here)) if here == name => {
                    self.defined_under(&import.modules, original)
                }
                Some(_) => Vec::new(),
                None => self.defined_under(&import.modules, name),
            });
        let imported: Vec<_> = imported.collect();
        // Macros need no import.
        let is_macro = |&(file, _): &(FileId, &str)| self.is_macro(file, name);
        if imported.is_empty() {
            self.defined_under(&[], name).into_iter().filter(is_macro).collect()
        } else {
            imported
        }
    }

    /// The definitions of `name` whose file is named most like `modules`.
    fn defined_under(&self, modules: &[String], name: &'a str) -> Vec<(FileId, &'a str)> {
        let is_type = |module: &String| module.starts_with(char::is_uppercase);
        let is_foreign = |root: &String| ["tlx", "std", "core"].contains(&root.as_str());
        if modules.first().is_some_and(is_foreign) || modules.last().is_some_and(is_type) {
            return Vec::new();
        }
        let likeness = |&file: &FileId| {
            let path = self.index.files[file].path.with_extension("");
            modules.iter().filter(|module| path.iter().any(|part| part == module.as_str())).count()
        };
        let files = self.homes.get(name).into_iter().flatten().copied();
        let best = files.clone().map(|file| likeness(&file)).max();
        files.filter(|file| Some(likeness(file)) == best).map(|file| (file, name)).collect()
    }

    fn defines(&self, file: FileId, name: &str) -> bool {
        self.homes.get(name).is_some_and(|files| files.contains(&file))
    }

    fn is_macro(&self, file: FileId, name: &str) -> bool {
        self.index
            .functions
            .iter()
            .any(|f| f.file == file && f.name == name && f.kind == Kind::Macro)
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    /// The name and size of each function that the first kernel reaches.
    fn reached(files: &[(&str, &str)], types: &[String]) -> Vec<String> {
        let mut index = Index::default();
        files.iter().for_each(|(path, source)| index.add(Path::new(path), source).unwrap());
        let kernel = index.functions.iter().find(|function| function.kind == Kind::Kernel).unwrap();
        let mut all: Vec<_> =
            from(&index, kernel, types).iter().map(|f| format!("{} {}", f.name, f.lines)).collect();
        all.sort();
        all
    }

    #[test]
    fn only_lines_of_code_count() {
        let source = "/// Doc.
            #[tlx::kernel]
            pub fn k(
                n: I32,
            ) {
                // Comment.

                /* Another. */
                #[allow(unused)]
                let s = \"two
                    lines\"; // Trailing.
            }";
        assert_eq!(reached(&[("a.rs", source)], &[]), ["k 6"]);
    }

    #[test]
    fn calls_are_followed_through_imports_macros_and_recursion() {
        let kernel = "use tlx::*; use crate::b::far as renamed;
            #[tlx::kernel] fn k() { near(); assert!(renamed()); let unimported = twice!(); }
            fn near() { near(); (0..c::bound()).map(passed) }
            fn passed() {}
            fn unused() {}";
        let b = "pub fn far() {} fn near() {\n} fn bound() {\n} fn unimported() {}
            macro_rules! twice { () => {} }";
        assert_eq!(
            reached(&[("a.rs", kernel), ("b.rs", b), ("c/mod.rs", "fn bound() {}")], &[]),
            ["bound 1", "far 1", "k 1", "near 1", "passed 1", "twice 1"]
        );
    }

    #[test]
    fn a_relative_import_is_of_the_nearest_module() {
        let kernel = "use super::helper; #[tlx::kernel] fn k() { helper(); }";
        let files =
            [("a/k.rs", kernel), ("a/mod.rs", "fn helper() {}"), ("b.rs", "fn helper() {\n}")];
        assert_eq!(reached(&files, &[]), ["helper 1", "k 1"]);
    }

    #[test]
    fn a_method_counts_if_its_type_and_its_name_are_reached() {
        let kernel = "#[tlx::kernel] fn k() { Outer::<f32>::new().inner.step(); s.field; }
            struct Outer<T> { inner: Inner }
            impl<T> Outer<T> { fn new() {} fn idle(self) {} fn field(self) {} }
            struct Inner;
            impl Inner { fn step(self) {} }
            impl Add for Inner { fn add() {} }
            struct Stranger;
            impl Stranger { fn step(self) {\n} }";
        let twin = "struct Inner; impl Inner { fn step(self) {\n\n} }";
        assert_eq!(
            reached(&[("a.rs", kernel), ("twin.rs", twin)], &[]),
            ["add 1", "k 1", "new 1", "step 1"]
        );
    }

    #[test]
    fn a_function_without_self_needs_a_path_through_its_type() {
        let kernel =
            "#[tlx::kernel] fn k(config: Config) { Part::new(); Alias::other(); x.idle(); }
            struct Config;
            impl Config { fn new() {\n} fn inner() {\n} fn other() {} fn idle() {} }
            type Alias = Config;
            struct Part;
            impl Part { fn new() { Self::inner() } fn inner() {} }";
        assert_eq!(reached(&[("a.rs", kernel)], &[]), ["inner 1", "k 1", "new 1", "other 1"]);
    }

    #[test]
    fn a_method_of_another_crates_type_counts_if_its_trait_is_in_scope() {
        let kernel = "use crate::b::Read; #[tlx::kernel] fn k() { x.read(); }";
        let b = "pub trait Read {} impl Read for I32 { fn read() {} }";
        let c = "pub trait Other {} impl Other for I32 { fn read() {\n} }";
        assert_eq!(reached(&[("a.rs", kernel), ("b.rs", b), ("c.rs", c)], &[]), ["k 1", "read 1"]);
    }

    #[test]
    fn a_generic_kernel_reaches_the_types_that_it_is_given() {
        let source = "#[tlx::kernel] fn k<M: Mask>(m: &M) { m.apply(); m.bounds(); }
            trait Mask { fn apply(); fn bounds() {} }
            struct Causal;
            impl Mask for Causal { fn apply() {} }";
        assert_eq!(reached(&[("a.rs", source)], &[]), ["bounds 1", "k 1"]);
        assert_eq!(
            reached(&[("a.rs", source)], &["Causal".into()]),
            ["apply 1", "bounds 1", "k 1"]
        );
    }
}
