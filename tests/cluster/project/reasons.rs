//! The reasons of Events and NodeReboots in the code, against those in the manual.
//!
//! A reason is a variant of an enum whose name ends in `Reason`, or a string literal.

use std::collections::BTreeSet;

use keelson_testbed::repository;

use super::{
    layers::FEATURES,
    modules::{self, Modules, example},
    syntax::{SOME_WITH_FLAG, Summary},
};
use crate::support::assert_none;

/// A reason that is passed to one of these becomes an Event's.
const EVENT_SOURCES: [&str; 6] =
    ["PendingEvent::normal", "PendingEvent::warning", "CloudError::new", "ReapAction::Delete", "note", SOME_WITH_FLAG];

/// Every other `CloudReason` can be that of an error, and so of a Warning.
const CLOUD_CONDITIONS: [&str; 2] = ["SignedIn", "WithinQuota"];

type Reasons = BTreeSet<String>;

fn is_reason(word: &str) -> bool {
    word.starts_with(char::is_uppercase)
        && word.len() > 3
        && word.chars().all(char::is_alphabetic)
        && word.contains(char::is_lowercase)
}

fn in_backticks(text: &str) -> Reasons {
    text.split('`').filter(|word| is_reason(word)).map(String::from).collect()
}

fn page(name: &str) -> String {
    std::fs::read_to_string(repository().join("docs").join(name)).unwrap()
}

/// The first column of the table of Events.
fn listed_events() -> Reasons {
    let monitoring = page("monitoring.md");
    let section = monitoring.split("\n## ").find(|section| section.starts_with("Events")).unwrap();
    let rows = section.lines().filter(|line| line.starts_with("| `"));
    rows.flat_map(|row| in_backticks(row.split('|').nth(1).unwrap())).collect()
}

fn features(modules: &Modules) -> impl Iterator<Item = &Summary> {
    let is_feature = |path: &[String]| path.first().is_some_and(|folder| FEATURES.contains(&folder.as_str()));
    modules.iter().filter(move |(path, _)| is_feature(path)).map(|(_, module)| &module.summary)
}

fn reason_enums(modules: &Modules) -> impl Iterator<Item = &(String, Vec<String>)> {
    features(modules).flat_map(|summary| &summary.enums).filter(|(name, _)| name.ends_with("Reason"))
}

/// The reasons that are passed to [`EVENT_SOURCES`], and all of the enums that are meant for Events.
fn posted_events(modules: &Modules) -> Reasons {
    let enums = reason_enums(modules).filter(|(name, _)| name.ends_with("EventReason") || name == "CloudReason");
    let variants = enums.flat_map(|(_, variants)| variants).filter(|it| !CLOUD_CONDITIONS.contains(&it.as_str()));
    let calls = features(modules).flat_map(|summary| &summary.calls);
    let arguments =
        calls.filter(|call| EVENT_SOURCES.contains(&call.function.as_str())).flat_map(|call| &call.constants);
    variants.chain(arguments.filter(|word| is_reason(word))).cloned().collect()
}

fn event_violations(modules: &Modules, listed: &Reasons) -> Vec<String> {
    let variants = reason_enums(modules).flat_map(|(_, variants)| variants);
    let in_code = Reasons::from_iter(features(modules).flat_map(|summary| &summary.strings).chain(variants).cloned());
    let posted = posted_events(modules);
    let stale = listed.difference(&in_code).map(|it| format!("docs/monitoring.md lists {it}, which the code lacks"));
    stale.chain(posted.difference(listed).map(|it| format!("docs/monitoring.md lacks the Event {it}"))).collect()
}

#[test]
fn the_manual_lists_exactly_the_events_and_reasons_that_the_code_has() {
    let (modules, listed) = (modules::product(), listed_events());
    let mut violations = event_violations(&modules, &listed);
    if posted_events(&modules).len() <= 30 {
        violations.push("few Events were found in the code; bring EVENT_SOURCES up to date".into());
    }

    let module = modules.values().find(|module| module.file == "reboot/model/reasons.rs").unwrap();
    let (_, reasons) = module.summary.enums.iter().find(|(name, _)| name == "Reason").expect("enum Reason");
    let explained = in_backticks(&page("troubleshooting.md"));
    let unexplained = reasons.iter().filter(|reason| !explained.contains(*reason));
    violations.extend(unexplained.map(|reason| format!("docs/troubleshooting.md does not explain {reason}")));
    assert_none(violations);
}

#[test]
fn an_event_is_found_as_a_literal_and_as_a_variant() {
    let code = r#"
        enum EventReason { NamedEnum }
        enum CloudReason { Listed, OfCloud, SignedIn }
        enum ConditionReason { Passed, Progressing }
        /// "Removed"
        fn post() {
            PendingEvent::normal(about, "Literal", "a message");
            PendingEvent::warning(about, ConditionReason::Passed.as_str(), message);
            vec![events::PendingEvent::normal(about("Node"), "InMacro", message)];
            Some((true, "InTuple"));
        }
    "#;
    let modules = example(&[("main.rs", "mod cloud;"), ("cloud.rs", code)]);
    let violations = event_violations(&modules, &in_backticks("`Listed`, `Removed`"));
    assert_eq!(violations[0], "docs/monitoring.md lists Removed, which the code lacks");
    let unlisted = ["InMacro", "InTuple", "Literal", "NamedEnum", "OfCloud", "Passed"];
    assert_eq!(violations[1..], unlisted.map(|reason| format!("docs/monitoring.md lacks the Event {reason}")));
}
