//! The compiler's top-level modules form layers: none imports itself by way of others.

use std::fs;
use std::path::Path;

use petgraph::algo::tarjan_scc;
use petgraph::graph::DiGraph;
use proc_macro2::{Spacing, TokenStream, TokenTree};

/// The names at the crate's root with which paths start, in code that is `depth` modules below it.
fn imports(code: TokenStream, depth: usize) -> Vec<String> {
    let tokens = Vec::from_iter(code);
    let is_word = |token: &TokenTree, word| matches!(token, TokenTree::Ident(it) if it == word);
    let mut names = Vec::new();
    for (at, token) in tokens.iter().enumerate() {
        if let TokenTree::Group(group) = token {
            let is_module = at >= 2 && is_word(&tokens[at - 2], "mod");
            names.extend(imports(group.stream(), depth + usize::from(is_module)));
        }
        // A path's segments are three tokens apart, as `::` is two.
        let segments = tokens[..=at].iter().rev().step_by(3);
        let supers = segments.take_while(|it| is_word(it, "super")).count();
        if let [TokenTree::Punct(colon), _, next, ..] = &tokens[at + 1..]
            && (colon.as_char(), colon.spacing()) == (':', Spacing::Joint)
            && (is_word(token, "crate") || supers == depth)
        {
            names.extend(first_segments(next));
        }
    }
    names
}

/// The one name, or that with which each path in a pair of braces starts.
fn first_segments(token: &TokenTree) -> Vec<String> {
    let TokenTree::Group(braces) = token else { return vec![token.to_string()] };
    let tokens = Vec::from_iter(braces.stream());
    let paths = tokens.split(|it| matches!(it, TokenTree::Punct(it) if it.as_char() == ','));
    paths.filter_map(<[_]>::first).flat_map(first_segments).collect()
}

/// The imports of a module's file, or of all the files in its folder.
fn imports_of(path: &Path, depth: usize) -> Vec<String> {
    if path.is_dir() {
        let entries = fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path());
        entries
            .flat_map(|it| imports_of(&it, depth + usize::from(!it.ends_with("mod.rs"))))
            .collect()
    } else if path.extension().is_some_and(|extension| extension == "rs") {
        imports(fs::read_to_string(path).unwrap().parse().unwrap(), depth)
    } else {
        vec![]
    }
}

#[test]
fn the_compilers_modules_have_no_cycle() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../codegen/src");
    let paths = fs::read_dir(source).unwrap().map(|entry| entry.unwrap().path());
    let mut graph = DiGraph::new();
    let modules = Vec::from_iter(paths.filter(|path| !path.ends_with("lib.rs")).map(|path| {
        (graph.add_node(path.file_stem().unwrap().to_str().unwrap().to_owned()), path)
    }));
    for (module, path) in modules {
        for name in imports_of(&path, 1) {
            let Some(imported) = graph.node_indices().find(|&it| graph[it] == name) else {
                panic!("`{}` must import `{name}` from the module that defines it", graph[module]);
            };
            graph.add_edge(module, imported, ());
        }
    }
    assert!(graph.edge_count() > 0);
    for component in tarjan_scc(&graph) {
        let names = Vec::from_iter(component.iter().map(|&it| &graph[it]));
        assert!(names.len() == 1, "these modules import each other: {names:?}");
    }
}

#[test]
fn every_way_to_the_root_counts() {
    let code = "use crate::{a::{X, Y}, b}; use super::sibling; use super::super::c::Z;
        pub(crate) fn f() { crate::d::g() }
        mod tests { use super::super::sibling; use super::super::super::e; }";
    assert_eq!(imports(code.parse().unwrap(), 2), ["a", "b", "c", "d", "e"]);
}
