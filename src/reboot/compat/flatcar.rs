//! The labels and annotations of Flatcar's and Container Linux's update operators, for policies that keep them. Pure.

use keelson_api::{
    marks,
    node_agent::{Need, NodeAgentStatus},
    peers::Interface,
};
use serde_json::Value;

use crate::reboot::model::{
    node_marks::{self, Keys},
    objects::Node,
    policy::Policy,
};

const NEEDED: &str = "reboot-needed";
const BY_AGENT: &str = "agent";
const BY_NOBODY: &str = "nobody";

fn switched_on(node: &Node, policy: &Policy, name: &str) -> Option<String> {
    let mut keys = policy.spec().interfaces.iter().map(|interface| interface.key(name));
    keys.find(|key| marks::annotation(&node.metadata, key) == Some("true"))
}

/// The annotation with which a person has paused the node.
pub fn pause(node: &Node, policy: &Policy) -> Option<String> {
    switched_on(node, policy, "reboot-paused")
}

/// A person has set `reboot-needed`, during this boot.
pub fn is_asked_for(node: &Node, policy: &Policy) -> bool {
    marks::annotation(&node.metadata, marks::MIRRORED) == Some(node.boot_id())
        && switched_on(node, policy, NEEDED).is_some()
}

/// At most 63 letters, digits, dashes, dots and underscores, with a letter or digit at each end.
fn label_value(text: &str) -> String {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let joined = Vec::from_iter(text.split(|c| !is_allowed(c)).filter(|word| !word.is_empty())).join("_");
    let is_edge = |c: char| !c.is_ascii_alphanumeric();
    joined.trim_start_matches(is_edge).chars().take(63).collect::<String>().trim_end_matches(is_edge).into()
}

/// `None` if the node is as it should be, or its agent has not spoken in this boot.
pub fn patch(node: &Node, policy: &Policy, report: Option<&NodeAgentStatus>) -> Option<Value> {
    let (interfaces, mark) = (&policy.spec().interfaces, marks::annotation(&node.metadata, marks::MIRRORED));
    if interfaces.is_empty() {
        return removal(node);
    }
    // `keelson cleanup` pauses the policy, and what it removes must stay removed.
    let report = report.filter(|_| mark.is_some() || !policy.is_paused())?;
    let is_newly_asked = mark.is_none_or(|mark| mark == BY_NOBODY) && switched_on(node, policy, NEEDED).is_some();
    let by = match report.need {
        _ if is_asked_for(node, policy) => node.boot_id(),
        Need::Required => BY_AGENT,
        _ if is_newly_asked => node.boot_id(),
        _ => BY_NOBODY,
    };
    node_marks::amend(node, |labels, annotations| {
        annotations.insert(marks::MIRRORED.into(), by.into());
        for interface in interfaces {
            for keys in [&mut *labels, &mut *annotations] {
                keys.insert(interface.key(NEEDED), (by != BY_NOBODY).to_string());
            }
            let facts =
                report.os.iter().flat_map(|os| [("id", &os.id), ("version", &os.version), ("group", &os.group)]);
            labels.extend(
                facts.filter(|(_, fact)| !fact.is_empty()).map(|(name, fact)| (interface.key(name), label_value(fact))),
            );
        }
    })
}

/// Takes off all that [`patch`] has put on.
pub fn removal(node: &Node) -> Option<Value> {
    marks::annotation(&node.metadata, marks::MIRRORED)?;
    let clear = |keys: &mut Keys, names: &[&str]| {
        Interface::ALL
            .iter()
            .for_each(|interface| names.iter().for_each(|name| drop(keys.remove(&interface.key(name)))));
    };
    node_marks::amend(node, |labels, annotations| {
        annotations.remove(marks::MIRRORED);
        clear(labels, &[NEEDED, "id", "version", "group"]);
        clear(annotations, &[NEEDED]);
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_version_keeps_its_words() {
        assert_eq!(
            ["12 (bookworm)", "4081.2.0+nightly", "()"].map(label_value),
            ["12_bookworm", "4081.2.0_nightly", ""]
        );
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_text_makes_a_valid_label_value(text in "[-_. (aZ9é]{0,90}") {
            let value = label_value(&text);
            let mut ends = value.chars().take(1).chain(value.chars().last());
            prop_assert!(value.len() <= 63 && !value.contains([' ', '(', 'é']) && ends.all(|c| c.is_ascii_alphanumeric()));
        }
    }
}
