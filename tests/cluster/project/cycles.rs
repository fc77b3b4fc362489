//! No files import each other in a circle, so that each can be read after those that it uses.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    imports::{self, Import},
    modules::{self, Modules, example},
};
use crate::support::assert_none;

/// For each file, the items that it takes from each other file.
type Graph<'a> = BTreeMap<&'a str, BTreeMap<&'a str, BTreeSet<String>>>;

/// Only within each top-level folder. A cycle across folders breaks the layers, and is reported there.
fn graph(modules: &Modules) -> Graph<'_> {
    let mut graph = Graph::new();
    for (path, importer) in modules {
        for import in imports::of(modules, path) {
            let Import::Item { module, name } = import else { continue };
            let file = &modules[&module].file;
            if module.first() == path.first() && *file != importer.file {
                graph.entry(&importer.file).or_default().entry(file).or_default().insert(name);
            }
        }
    }
    graph
}

fn reaches(graph: &Graph, from: &str, to: &str) -> bool {
    let (mut seen, mut pending) = (BTreeSet::new(), vec![from]);
    while let Some(file) = pending.pop() {
        pending.extend(graph.get(file).into_iter().flat_map(BTreeMap::keys).filter(|next| seen.insert(**next)));
    }
    seen.contains(to)
}

/// Every import that is part of a cycle.
fn violations(modules: &Modules) -> Vec<String> {
    let (graph, mut violations) = (graph(modules), Vec::new());
    for (file, imports) in &graph {
        for (other, names) in imports.iter().filter(|(other, _)| reaches(&graph, other, file)) {
            let names = Vec::from_iter(names.iter().cloned()).join(", ");
            violations.push(format!("src/{file} imports {names} from src/{other}, which leads back to it"));
        }
    }
    violations
}

#[test]
fn no_files_of_a_feature_import_each_other() {
    assert_none(violations(&modules::product()));
}

#[test]
fn a_cycle_is_found_through_parents_and_re_exports_but_not_through_mod_lines() {
    let cycles = |parent, one, two| {
        let files = [("main.rs", "mod a;"), ("a.rs", parent), ("a/one.rs", one), ("a/two.rs", two)];
        violations(&example(&files))
    };
    let re_exports = "mod one; mod two; pub use one::One; pub use two::Two;";
    assert_none(cycles("mod one; mod two; struct Parent;", "use super::Parent;", "use super::Parent;"));
    assert_none(cycles(re_exports, "pub struct One(super::Two);", "pub struct Two;"));
    assert_eq!(
        cycles(re_exports, "pub struct One(super::Two);", "use super::One; pub struct Two;"),
        [
            "src/a/one.rs imports Two from src/a/two.rs, which leads back to it",
            "src/a/two.rs imports One from src/a/one.rs, which leads back to it",
        ]
    );
    let parent = "mod one; mod two; struct Parent; fn run() { one::run() }";
    assert_eq!(cycles(parent, "fn run() { super::two::run() }", "use crate::a::Parent; fn run() {}").len(), 3);
}
