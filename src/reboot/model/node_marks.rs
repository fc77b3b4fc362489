//! The marks that a turn keeps on its node. Pure: the node and what it should carry in, one patch out.
//!
//! Some keys are other controllers'. The patch that sets one also records what was there, so that it can be put back.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Taint;
use keelson_api::{marks, peers::Interface, reboot_gates::HookStage};
use serde_json::{Map, Value, json};

use super::objects::Node;

const TRUE: &str = "true";

pub type Keys = BTreeMap<String, String>;
/// The earlier value of each key that the turn has taken over. A hook's `failOn` is there as `KEY=VALUE`.
type Restore = BTreeMap<String, Option<String>>;

/// A hook's annotation, and its `failOn`.
pub type HookAnswer<'a> = (&'a str, Option<&'a str>);

pub struct Marks<'a> {
    pub turn: &'a str,
    pub is_cordoned: bool,
    pub is_out_of_balancers: bool,
    /// The stage whose hooks are awaited, and the annotations that answer.
    pub hooks: Option<(HookStage, Vec<HookAnswer<'a>>)>,
    pub interfaces: &'a [Interface],
}

fn restore_of(node: &Node) -> Restore {
    let unrecorded = marks::BORROWED_LABELS.into_iter().zip(node.unrecorded.labels).filter(|(_, is_ours)| *is_ours);
    marks::annotation(&node.metadata, marks::RESTORE)
        .and_then(|text| serde_json::from_str(text).ok())
        .unwrap_or_else(|| unrecorded.map(|(key, _)| (key.into(), None)).collect())
}

/// Whether the exclusion from load balancers is the turn's doing.
pub fn has_our_exclusion(node: &Node) -> bool {
    restore_of(node).contains_key(marks::EXCLUDE_FROM_BALANCERS)
}

/// Whether the node had the exclusion label with a value that means "in" only to some controllers.
pub fn found_false_exclusion(node: &Node) -> bool {
    marks::has_false_exclusion(&node.metadata)
        || restore_of(node).get(marks::EXCLUDE_FROM_BALANCERS).is_some_and(Option::is_some)
}

fn borrow(keys: &mut Keys, restore: &mut Restore, key: &str) {
    let earlier = keys.insert(key.into(), TRUE.into());
    restore.entry(key.into()).or_insert(earlier);
}

/// A value that somebody has changed since is theirs.
fn give_back(keys: &mut Keys, restore: &mut Restore, key: &str) {
    let (name, ours) = key.split_once('=').unwrap_or((key, TRUE));
    if let Some(earlier) = restore.remove(key).filter(|_| keys.get(name).is_some_and(|value| value == ours)) {
        set(keys, name, earlier);
    }
}

fn set(keys: &mut Keys, key: &str, value: Option<String>) {
    match value {
        Some(value) => keys.insert(key.into(), value),
        None => keys.remove(key),
    };
}

/// `None` takes the turn's marks off. The patch is `None` if the node is already so.
pub fn patch(node: &Node, wanted: Option<&Marks>) -> Option<Value> {
    patch_with(node, wanted, node.failed_check())
}

/// Takes the turn's marks off, but keeps the node cordoned and out of its load balancers.
pub fn after_failed_check(node: &Node, check: &str) -> Option<Value> {
    patch_with(node, None, Some(check))
}

/// Takes every mark off a node that is in no turn.
pub fn release(node: &Node) -> Option<Value> {
    patch_with(node, None, None)
}

/// Whether the patch changes what a drain or a hook depends on, and not only Keelson's own records.
pub fn is_essential(patch: &Value) -> bool {
    patch["spec"].get("unschedulable").is_some()
        || [marks::EXCLUDE_FROM_BALANCERS, marks::STAGE]
            .iter()
            .any(|key| patch["metadata"]["labels"].get(key).is_some())
}

fn patch_with(node: &Node, wanted: Option<&Marks>, failed_check: Option<&str>) -> Option<Value> {
    let mut spec = Map::new();
    let patch = amend(node, |labels, annotations| {
        set(annotations, marks::FAILED, failed_check.map(Into::into));
        spec = place(node, wanted, labels, annotations);
    });
    if spec.is_empty() {
        return patch;
    }
    let mut patch = patch.unwrap_or_default();
    patch["spec"] = spec.into();
    Some(patch)
}

/// The patch that gives the node the labels and annotations that `change` leaves. `None` if it has them.
pub fn amend(node: &Node, change: impl FnOnce(&mut Keys, &mut Keys)) -> Option<Value> {
    let [old_labels, old_annotations] =
        [&node.metadata.labels, &node.metadata.annotations].map(|keys| keys.clone().unwrap_or_default());
    let (mut labels, mut annotations) = (old_labels.clone(), old_annotations.clone());
    change(&mut labels, &mut annotations);
    let (labels, annotations) = (difference(&old_labels, &labels), difference(&old_annotations, &annotations));
    (!labels.is_empty() || !annotations.is_empty())
        .then(|| json!({"metadata": {"labels": labels, "annotations": annotations}}))
}

/// Returns what changes in the spec.
fn place(node: &Node, wanted: Option<&Marks>, labels: &mut Keys, annotations: &mut Keys) -> Map<String, Value> {
    let (mut spec, mut restore) = (Map::new(), restore_of(node));
    let has_failed = annotations.contains_key(marks::FAILED);
    if node.unrecorded.cordon {
        annotations.insert(marks::CORDONED.into(), TRUE.into());
    }
    match (has_failed || wanted.is_some_and(|wanted| wanted.is_cordoned), node.spec.unschedulable) {
        (true, false) => {
            spec.insert("unschedulable".into(), json!(true));
            annotations.insert(marks::CORDONED.into(), TRUE.into());
        }
        (false, _) if annotations.remove(marks::CORDONED).is_some() => {
            drop(spec.insert("unschedulable".into(), Value::Null))
        }
        _ => {}
    }
    if !has_failed && !wanted.is_some_and(|wanted| wanted.is_out_of_balancers) {
        give_back(labels, &mut restore, marks::EXCLUDE_FROM_BALANCERS);
    } else if !marks::is_excluded_from_balancers(&node.metadata) {
        borrow(labels, &mut restore, marks::EXCLUDE_FROM_BALANCERS);
    }
    let mut keep_off = |keys: &mut Keys, key: &str| match wanted {
        None => give_back(keys, &mut restore, key),
        Some(_) if keys.get(key).is_none_or(|value| value != TRUE) => borrow(keys, &mut restore, key),
        Some(_) => {}
    };
    keep_off(labels, marks::EXCLUDE_FROM_REMEDIATION);
    marks::AUTOSCALERS_KEEP_OFF.into_iter().for_each(|key| keep_off(annotations, key));

    let hooks = wanted.and_then(|wanted| wanted.hooks.as_ref());
    let stage = hooks.map(|(stage, _)| format!("{stage:?}"));
    let is_new_stage =
        labels.get(marks::STAGE) != stage.as_ref() || node.marked_by() != wanted.map(|wanted| wanted.turn);
    if is_new_stage {
        let is_answer =
            |key: &str| !marks::BORROWED_LABELS.contains(&key) && !marks::AUTOSCALERS_KEEP_OFF.contains(&key);
        let past: Vec<_> = restore.keys().filter(|key| is_answer(key)).cloned().collect();
        past.iter().for_each(|key| give_back(annotations, &mut restore, key));
        // An answer from an earlier turn must not pass for this one's.
        for (key, fail_on) in hooks.iter().flat_map(|(_, answers)| answers) {
            annotations.retain(|held, value| held != key || (value != TRUE && Some(value.as_str()) != *fail_on));
            restore.insert((*key).into(), None);
            restore.extend(fail_on.map(|value| (format!("{key}={value}"), None)));
        }
        for (interface, (at, key)) in Interface::ALL.into_iter().flat_map(|it| hook_labels(it).map(|label| (it, label)))
        {
            if hooks.is_some_and(|(stage, _)| *stage == at)
                && wanted.is_some_and(|it| it.interfaces.contains(&interface))
            {
                labels.insert(key, TRUE.into());
            } else if labels.get(marks::STAGE) == Some(&format!("{at:?}")) {
                labels.remove(&key);
            }
        }
        set(labels, marks::STAGE, stage);
    }
    set(annotations, marks::TURN, wanted.map(|wanted| wanted.turn.into()));
    set(annotations, marks::RESTORE, (!restore.is_empty()).then(|| json!(restore).to_string()));
    if has_soft_taint(node) {
        spec.insert("taints".into(), json!(taints(node, false)));
    }
    spec
}

fn difference(old: &Keys, new: &Keys) -> Map<String, Value> {
    let changed = old.keys().chain(new.keys()).filter(|key| old.get(*key) != new.get(*key));
    changed.map(|key| (key.clone(), json!(new.get(key)))).collect()
}

pub fn has_soft_taint(node: &Node) -> bool {
    node.spec.taints.iter().any(|taint| taint.key == marks::WAITING_TAINT)
}

/// The node's taints, with or without the one that steers pods away.
pub fn taints(node: &Node, tainted: bool) -> Vec<Taint> {
    let ours = tainted.then(|| Taint {
        key: marks::WAITING_TAINT.into(),
        effect: "PreferNoSchedule".into(),
        ..Taint::default()
    });
    node.spec.taints.iter().filter(|taint| taint.key != marks::WAITING_TAINT).cloned().chain(ours).collect()
}

/// The labels that hook DaemonSets select. Those before a reboot run before the cordon.
pub fn hook_labels(interface: Interface) -> [(HookStage, String); 2] {
    [(HookStage::BeforeDrain, interface.key("before-reboot")), (HookStage::AfterReboot, interface.key("after-reboot"))]
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, option, prelude::*, sample::select};

    use super::*;
    use crate::reboot::fixtures::node;

    fn apply(node: &mut Node, wanted: Option<&Marks>) {
        let Some(patch) = patch(node, wanted) else { return };
        for (keys, part) in [(&mut node.metadata.labels, "labels"), (&mut node.metadata.annotations, "annotations")] {
            for (key, value) in patch["metadata"][part].as_object().into_iter().flatten() {
                set(keys.get_or_insert_default(), key, value.as_str().map(Into::into));
            }
        }
        node.spec.unschedulable =
            patch["spec"].get("unschedulable").map_or(node.spec.unschedulable, |value| value == true);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_marks_settle_in_one_patch_and_leave_the_node_as_it_was(
            cordoned: bool,
            earlier in vec(option::of(select(vec!["true", "false", ""])), 2),
            steps in vec((any::<bool>(), any::<bool>(), option::of(select(vec![HookStage::BeforeDrain, HookStage::AfterReboot]))), 0..5),
        ) {
            let mut before = node("n");
            before.spec.unschedulable = cordoned;
            set(before.metadata.labels.get_or_insert_default(), marks::EXCLUDE_FROM_BALANCERS, earlier[0].map(Into::into));
            set(before.metadata.annotations.get_or_insert_default(), marks::AUTOSCALERS_KEEP_OFF[0], earlier[1].map(Into::into));
            let mut node = before.clone();
            for (is_cordoned, is_out_of_balancers, stage) in steps {
                let wanted = Marks { turn: "t", is_cordoned, is_out_of_balancers, hooks: stage.map(|stage| (stage, vec![("a/done", Some("no"))])), interfaces: &[Interface::Flatcar] };
                apply(&mut node, Some(&wanted));
                prop_assert_eq!(node.spec.unschedulable, is_cordoned || cordoned);
                prop_assert!(!is_out_of_balancers || marks::is_excluded_from_balancers(&node.metadata));
                if stage.is_some() {
                    node.metadata.annotations.get_or_insert_default().insert("a/done".into(), if is_cordoned { TRUE } else { "no" }.into());
                }
                prop_assert_eq!(patch(&node, Some(&wanted)), None);
            }
            apply(&mut node, None);
            prop_assert_eq!(node, before);
        }
    }
}
