//! Resolves the paths in a module to the modules that define their items. A `mod` line imports nothing.

use std::collections::BTreeSet;

use super::modules::{ModulePath, Modules, example};

/// A `use` can seem to name itself, since macros, values and types may share a name.
const MAX_USES_FOLLOWED: usize = 8;

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Import {
    Item {
        module: ModulePath,
        name: String,
    },
    /// A module that is named as a whole, or whose re-export is used.
    Module(ModulePath),
    /// A path within `keelson_api`.
    Api(Vec<String>),
}

/// What the module takes from other modules, and from `keelson_api`.
pub fn of(modules: &Modules, from: &[String]) -> BTreeSet<Import> {
    let summary = &modules[from].summary;
    let paths = summary.uses.iter().map(|it| &it.path).chain(&summary.paths);
    let is_own =
        |import: &Import| matches!(import, Import::Item { module, .. } | Import::Module(module) if module == from);
    paths.flat_map(|path| resolve(modules, from, path, MAX_USES_FOLLOWED)).filter(|import| !is_own(import)).collect()
}

/// A name that is found nowhere, such as another crate's, counts as an item of the module where the search ended.
fn resolve(modules: &Modules, at: &[String], path: &[String], uses_left: usize) -> Vec<Import> {
    let Some((name, rest)) = path.split_first() else { return vec![Import::Module(at.into())] };
    let child = [at, std::slice::from_ref(name)].concat();
    match name.as_str() {
        "crate" => return resolve(modules, &[], rest, uses_left),
        "super" => return resolve(modules, &at[..at.len() - 1], rest, uses_left),
        "self" => return resolve(modules, at, rest, uses_left),
        "keelson_api" => return vec![Import::Api(rest.into())],
        _ if modules.contains_key(&child) && !rest.is_empty() => return resolve(modules, &child, rest, uses_left),
        _ => {}
    }
    let mut found = Vec::from_iter(modules.contains_key(&child).then_some(Import::Module(child)));
    let summary = &modules[at].summary;
    let is_defined = summary.defined.contains(name);
    for used in summary.uses.iter().filter(|_| uses_left > 0 && name != "*") {
        let prefix = match used.path.split_last() {
            _ if used.name == *name => used.path.clone(),
            Some((last, glob)) if last == "*" && !is_defined && exports(modules, at, glob, name) => {
                [glob, std::slice::from_ref(name)].concat()
            }
            _ => continue,
        };
        found.push(Import::Module(at.into()));
        found.extend(resolve(modules, at, &[&prefix[..], rest].concat(), uses_left - 1));
    }
    if is_defined || found.is_empty() {
        found.push(Import::Item { module: at.into(), name: name.clone() });
    }
    found
}

/// Whether `use glob::*` brings this name.
fn exports(modules: &Modules, at: &[String], glob: &[String], name: &str) -> bool {
    resolve(modules, at, glob, 0).iter().any(|import| {
        let Import::Module(module) = import else { return false };
        let summary = &modules[module].summary;
        summary.defined.contains(name) || summary.uses.iter().any(|used| used.name == name)
    })
}

#[test]
fn every_way_to_name_an_item_leads_to_its_definition() {
    let items_of = |source: &str| {
        let modules = example(&[
            ("main.rs", "mod a; mod b;"),
            ("a.rs", "mod inner; mod all; pub use inner::{Deep, Deep as Alias}; pub use all::*; pub struct Top;"),
            ("a/inner.rs", "pub struct Deep;"),
            ("a/all.rs", "pub fn any() {}"),
            ("b.rs", source),
        ]);
        let describe = |import| match import {
            Import::Item { module, name } => Some(format!("{}::{name}", module.join("::"))),
            Import::Api(path) => Some(format!("api::{}", path.join("::"))),
            Import::Module(_) => None,
        };
        Vec::from_iter(of(&modules, &["b".into()]).into_iter().filter_map(describe)).join(" ")
    };
    for (source, items) in [
        ("use crate::a::Top;", "a::Top"),
        ("use super::{a::{Top, inner::Deep}};", "a::Top a::inner::Deep"),
        ("use crate::a::Alias as Other;", "a::inner::Deep"),
        ("use crate::a::any;", "a::all::any"),
        ("use crate::a::*;", "a::*"),
        ("use crate::a::{self as x}; fn f() { x::Deep::new(); }", "a::inner::Deep"),
        ("fn f(_: Vec<super::a::Top>) {}", "a::Top"),
        ("fn f() { use crate::a::Top; }", "a::Top"),
        (r#"fn f() { json!({"key": [crate::a::any()]}); }"#, "a::all::any"),
        ("use keelson_api::marks::TURN;", "api::marks::TURN"),
        ("use other::other; use std::fmt; fn f() { a::Top; fmt::format(); }", ""),
        ("/// [`crate::a::Top`]\npub(in crate::a) const S: &str = \"crate::a::Top\";", ""),
        ("#[cfg(test)] use crate::a::Top; #[cfg(test)] mod sim; impl B { #[cfg(test)] fn f(_: crate::a::Top) {} }", ""),
    ] {
        assert_eq!(items_of(source), items, "{source}");
    }
}
