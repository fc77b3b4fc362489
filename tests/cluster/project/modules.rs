//! Parses a crate's modules, without the code that is only for tests. That leaves out the simulators too.

use std::collections::BTreeMap;

use keelson_testbed::repository;
use syn::{Attribute, Ident, ImplItem, Item};

use super::syntax::Summary;

/// `["reboot", "turn"]` is `crate::reboot::turn`.
pub type ModulePath = Vec<String>;
pub type Modules = BTreeMap<ModulePath, Module>;

pub struct Module {
    /// Below `src/`. An inline module has its parent's.
    pub file: String,
    pub summary: Summary,
}

pub fn product() -> Modules {
    parse(&|file| std::fs::read_to_string(repository().join("src").join(file)).ok())
}

/// A crate from the names and texts of its files, for the tests of these checks.
pub fn example(files: &[(&str, &str)]) -> Modules {
    parse(&|file| files.iter().find(|(name, _)| *name == file).map(|(_, text)| text.to_string()))
}

type Read<'a> = &'a dyn Fn(&str) -> Option<String>;

fn parse(read: Read) -> Modules {
    let mut modules = Modules::new();
    add_file(&mut modules, Vec::new(), "main.rs", read);
    modules
}

fn add_file(modules: &mut Modules, path: ModulePath, file: &str, read: Read) {
    let text = read(file).unwrap_or_else(|| panic!("src/{file} cannot be read"));
    let parsed = syn::parse_file(&text).unwrap_or_else(|error| panic!("src/{file}: {error}"));
    if !is_for_tests(&parsed.attrs) {
        add_items(modules, path, file, parsed.items, read);
    }
}

fn add_items(modules: &mut Modules, path: ModulePath, file: &str, items: Vec<Item>, read: Read) {
    let mut own = Vec::new();
    for item in items.into_iter().filter(|item| !is_for_tests(attributes(item))) {
        match item {
            Item::Mod(module) => {
                let child = [&path[..], &[module.ident.to_string()]].concat();
                let child_file = child.join("/") + ".rs";
                match module.content {
                    Some((_, items)) => add_items(modules, child, file, items, read),
                    None => add_file(modules, child, &child_file, read),
                }
            }
            Item::Impl(mut block) => {
                block.items.retain(|item| !matches!(item, ImplItem::Fn(method) if is_for_tests(&method.attrs)));
                own.push(Item::Impl(block));
            }
            item => own.push(item),
        }
    }
    modules.insert(path, Module { file: file.into(), summary: Summary::of(&own) });
}

fn is_for_tests(attributes: &[Attribute]) -> bool {
    let mut conditions = attributes.iter().filter(|attribute| attribute.path().is_ident("cfg"));
    conditions.any(|condition| condition.parse_args::<Ident>().is_ok_and(|name| name == "test"))
}

fn attributes(item: &Item) -> &[Attribute] {
    match item {
        Item::Const(item) => &item.attrs,
        Item::Enum(item) => &item.attrs,
        Item::Fn(item) => &item.attrs,
        Item::Impl(item) => &item.attrs,
        Item::Macro(item) => &item.attrs,
        Item::Mod(item) => &item.attrs,
        Item::Static(item) => &item.attrs,
        Item::Struct(item) => &item.attrs,
        Item::Trait(item) => &item.attrs,
        Item::Type(item) => &item.attrs,
        Item::Use(item) => &item.attrs,
        _ => &[],
    }
}
