//! Which folder may import which, and which folders are pure.

use super::{
    imports::{self, Import},
    modules::{self, Modules, example},
};
use crate::support::assert_none;

pub const FEATURES: [&str; 8] = ["reboot", "surge", "power", "agent", "bundle", "cloud", "admission", "migrate"];
/// With what they import, these are all the shared layers.
const SHARED: &[&str] = &["disruption", "manifest"];
const FOR_ALL: [&str; 2] = ["text", "json"];

/// Each folder, and what it imports. It may also use whatever those may use.
const LAYERS: &[(&str, &[&str])] = &[
    ("text", &[]),
    ("json", &[]),
    ("readiness", &[]),
    ("manifest", &[]),
    ("http", &[]),
    ("cluster", &["readiness", "http"]),
    ("disruption", &["cluster"]),
    ("reboot/model", &["disruption"]),
    ("reboot/compat", &["reboot/model"]),
    ("reboot/schedule", &["reboot/compat"]),
    ("reboot/drain", &["reboot/model"]),
    ("reboot/turn", &["reboot/schedule", "reboot/drain"]),
    ("reboot/controller", &["reboot/turn", "manifest"]),
    ("reboot/commands", &["reboot/controller"]),
    ("reboot", &["reboot/commands"]),
    ("surge", SHARED),
    ("power", SHARED),
    ("agent", SHARED),
    ("bundle", SHARED),
    ("cloud", SHARED),
    ("admission", SHARED),
    ("migrate", SHARED),
    ("operator", &FEATURES),
    ("cli", &["operator"]),
    ("main", &["cli"]),
];

/// These decide and never call, so that the controller, `keelson plan` and the simulator can share them.
const PURE: [&str; 5] = ["reboot/model", "reboot/compat", "reboot/schedule", "reboot/drain", "reboot/turn"];

/// All that `disruption` may take from `keelson_api`. It knows no custom resource, so any controller can use it.
const API_FOR_DISRUPTION: [&str; 7] = ["marks", "values", "inventory", "peers", "workload", "GROUP", "NAMESPACE"];

fn layer_of(module: &[String]) -> String {
    match module {
        [] => "main".into(),
        [feature, folder, ..] if feature == "reboot" => format!("reboot/{folder}"),
        [folder, ..] => folder.clone(),
    }
}

fn direct_imports(layer: &str) -> Option<&'static [&'static str]> {
    LAYERS.iter().find(|(name, _)| *name == layer).map(|(_, imports)| *imports)
}

fn may_import(layer: &str, other: &str) -> bool {
    let mut below = direct_imports(layer).unwrap_or_default().iter();
    layer == other || FOR_ALL.contains(&other) || below.any(|below| may_import(below, other))
}

fn violations(modules: &Modules) -> Vec<String> {
    let mut violations = Vec::new();
    for (path, module) in modules {
        let layer = layer_of(path);
        let mut report = |what: String| violations.push(format!("src/{}: {what}", module.file));
        if direct_imports(&layer).is_none() {
            report(format!("{layer} is not in the table of layers"));
            continue;
        }
        for code in module.summary.async_code.iter().filter(|_| PURE.contains(&layer.as_str())) {
            report(format!("{layer} is pure, but has {code}"));
        }
        for import in imports::of(modules, path) {
            match import {
                Import::Item { module, .. } | Import::Module(module) if !may_import(&layer, &layer_of(&module)) => {
                    report(format!("{layer} may not import {}", layer_of(&module)))
                }
                Import::Api(item) if layer == "disruption" => {
                    if let Some(name) = item.first().filter(|name| !API_FOR_DISRUPTION.contains(&name.as_str())) {
                        report(format!("disruption may not use keelson_api::{name}"));
                    }
                }
                _ => {}
            }
        }
    }
    violations.sort();
    violations.dedup();
    violations
}

#[test]
fn imports_point_down_only_and_decisions_are_pure() {
    let modules = modules::product();
    let is_empty = |layer: &&str| modules.keys().all(|path| layer_of(path) != *layer);
    let empty = LAYERS.iter().map(|(layer, _)| *layer).filter(is_empty).map(|layer| format!("{layer} has no file"));
    assert_none(empty.chain(violations(&modules)));
}

#[test]
fn every_violation_of_the_layers_is_listed() {
    let modules = example(&[
        ("main.rs", "mod agent; mod cluster; mod disruption; mod http; mod reboot; mod text; mod utils;"),
        ("agent.rs", "pub use crate::http::Client; use crate::reboot::model::Node; async fn run() {}"),
        ("cluster.rs", "use crate::agent::Client; pub use keelson_api::Bundle;"),
        ("disruption.rs", "use keelson_api::{NodeReboot, marks, values::Amount}; use crate::cluster::Bundle;"),
        ("http.rs", "pub struct Client; use crate::text::clip;"),
        ("reboot.rs", "mod drain; mod model; mod schedule; mod turn; #[cfg(test)] mod sim;"),
        ("reboot/drain.rs", "use super::{model::Node, schedule::Queue};"),
        ("reboot/model.rs", "pub struct Node; impl Node { async fn read() {} }"),
        ("reboot/schedule.rs", "pub struct Queue; #[cfg(test)] mod tests { async fn test() { crate::agent::run() } }"),
        ("reboot/turn.rs", "use crate::{http::Client, reboot::schedule::Queue}; fn next() { async {}; }"),
        ("text.rs", "pub fn clip() {}"),
        ("utils.rs", ""),
    ]);
    let expected = [
        "src/agent.rs: agent may not import reboot/model",
        "src/cluster.rs: cluster may not import agent",
        "src/disruption.rs: disruption may not use keelson_api::Bundle",
        "src/disruption.rs: disruption may not use keelson_api::NodeReboot",
        "src/reboot/drain.rs: reboot/drain may not import reboot/schedule",
        "src/reboot/model.rs: reboot/model is pure, but has async fn read",
        "src/reboot/turn.rs: reboot/turn is pure, but has an async block",
        "src/utils.rs: utils is not in the table of layers",
    ];
    assert_eq!(violations(&modules), expected);
}
