//! Hooks: objects that belong to one moment of an operation. Keelson's annotations and Helm's are read alike. Pure.

use keelson_api::{marks, revision::SetOperation};
use serde_json::Value;

use crate::{
    json::text,
    readiness::{self, State, Verdict, group_and_kind, rules::Rules},
};

pub const HELM_HOOK: &str = "helm.sh/hook";
const HELM_WEIGHT: &str = "helm.sh/hook-weight";
const HELM_DELETE_POLICY: &str = "helm.sh/hook-delete-policy";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HookPhase {
    Pre,
    Post,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Hook {
    /// Empty for a test hook, which never runs.
    pub moments: Vec<(HookPhase, SetOperation)>,
    pub is_helms: bool,
    pub weight: i32,
    /// It is a Job or a Pod, whose end is awaited. Helm lets any object be a hook.
    pub runs: bool,
    pub delete_on_success: bool,
    pub delete_on_failure: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum HookError {
    #[error("{} must be pre-apply, post-apply or pre-delete, or a list of them", marks::HOOK)]
    UnknownMoment,
    #[error("only a Job or a Pod can have {}; other objects can be ordered with {}", marks::HOOK, marks::WAVE)]
    DoesNotRun,
    #[error("a Pod that is a hook must end; set its restartPolicy to Never or OnFailure")]
    NeverEnds,
    #[error("{HELM_HOOK} names an event that Helm does not have; correct it, or remove the object")]
    UnknownHelmEvent,
}

pub fn can_run(group: &str, kind: &str) -> bool {
    matches!((group, kind), ("batch", "Job") | ("", "Pod"))
}

impl Hook {
    pub fn of(object: &Value) -> Result<Option<Self>, HookError> {
        let annotations = &object["metadata"]["annotations"];
        let words = |key: &str| {
            Vec::from_iter(
                text(&annotations[key])
                    .split(',')
                    .map(|word| word.trim().to_lowercase())
                    .filter(|word| !word.is_empty()),
            )
        };
        let (own, helms, policy) = (words(marks::HOOK), words(HELM_HOOK), words(HELM_DELETE_POLICY));
        let ((group, kind), is_helms) = (group_and_kind(object), own.is_empty());
        if own.is_empty() && helms.is_empty() {
            return Ok(None);
        }
        let moments: Result<Vec<_>, _> = match is_helms {
            true => helms.iter().map(|event| helm_moments(event)).collect(),
            false => own.iter().map(|moment| own_moments(moment)).collect(),
        };
        let (mut moments, runs) = (moments?.concat(), can_run(group, kind));
        moments.sort_by_key(|(phase, _)| *phase);
        if !is_helms && !runs {
            return Err(HookError::DoesNotRun);
        }
        if kind == "Pod"
            && runs
            && !moments.is_empty()
            && matches!(text(&object["spec"]["restartPolicy"]), "" | "Always")
        {
            return Err(HookError::NeverEnds);
        }
        let has_policy = |name: &str| policy.iter().any(|word| word == name);
        Ok(Some(Self {
            moments,
            is_helms,
            // Helm takes a weight that is no number for 0.
            weight: text(&annotations[HELM_WEIGHT]).trim().parse().unwrap_or_default(),
            runs,
            delete_on_success: has_policy("hook-succeeded") || object["spec"]["ttlSecondsAfterFinished"] == 0,
            delete_on_failure: has_policy("hook-failed"),
        }))
    }

    pub fn phases(&self, operation: SetOperation) -> impl Iterator<Item = HookPhase> {
        self.moments.iter().filter(move |(_, of)| *of == operation).map(|(phase, _)| *phase)
    }
}

/// None is for a rollback: the migration of an old version often refuses a newer schema, and would block the rollback.
fn own_moments(name: &str) -> Result<Vec<(HookPhase, SetOperation)>, HookError> {
    let applies = |phase| Ok(vec![(phase, SetOperation::Install), (phase, SetOperation::Upgrade)]);
    match name {
        "pre-apply" => applies(HookPhase::Pre),
        "post-apply" => applies(HookPhase::Post),
        "pre-delete" => Ok(vec![(HookPhase::Pre, SetOperation::Delete)]),
        _ => Err(HookError::UnknownMoment),
    }
}

fn helm_moments(event: &str) -> Result<Vec<(HookPhase, SetOperation)>, HookError> {
    let (phase, operation) = match event.split_once('-') {
        // Helm 3 passes over Helm 2's crd-install.
        _ if ["test", "test-success", "test-failure", "crd-install"].contains(&event) => return Ok(Vec::new()),
        Some(("pre", operation)) => (HookPhase::Pre, operation),
        Some(("post", operation)) => (HookPhase::Post, operation),
        _ => return Err(HookError::UnknownHelmEvent),
    };
    let operation = match operation {
        "install" => SetOperation::Install,
        "upgrade" => SetOperation::Upgrade,
        "rollback" => SetOperation::Rollback,
        "delete" => SetOperation::Delete,
        _ => return Err(HookError::UnknownHelmEvent),
    };
    Ok(vec![(phase, operation)])
}

/// The value of [`marks::HOOK_RUN`].
pub fn run_id(progress_id: &str, phase: HookPhase) -> String {
    format!("{progress_id}-{}", if phase == HookPhase::Pre { "pre" } else { "post" })
}

/// Whether a Job or a Pod has succeeded, once it has ended.
pub fn outcome(object: &Value) -> Option<bool> {
    let has_ended_as = |condition: &str, phase: &str| {
        readiness::has_condition(object, condition) || object["status"]["phase"] == phase
    };
    if has_ended_as("Failed", "Failed") { Some(false) } else { has_ended_as("Complete", "Succeeded").then_some(true) }
}

/// For a Job or a Pod that was applied as a hook. Only its end decides, whatever a rule or an annotation says.
pub fn verdict(object: &Value) -> Option<Verdict> {
    let (group, kind) = group_and_kind(object);
    (can_run(group, kind) && object["metadata"]["annotations"][marks::HOOK_RUN].is_string()).then(|| {
        let state = outcome(object)
            .map_or(State::Progressing, |has_succeeded| if has_succeeded { State::Ready } else { State::Failed });
        Verdict::new(state, readiness::judge(object, &Rules::default()).message).by("hook")
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{HookPhase::*, SetOperation::*, *};

    fn read(kind: &str, annotations: Value) -> Result<Option<Hook>, HookError> {
        let api_version = if kind == "Job" { "batch/v1" } else { "v1" };
        Hook::of(&json!({"apiVersion": api_version, "kind": kind, "metadata": {"annotations": annotations}}))
    }

    #[test]
    fn helms_annotations_are_read_as_helm_reads_them() {
        let annotations = json!({HELM_HOOK: "post-Upgrade, pre-install", HELM_WEIGHT: "-5", HELM_DELETE_POLICY: "before-hook-creation, hook-succeeded"});
        let moments = vec![(Pre, Install), (Post, Upgrade)];
        let expected = Hook { moments, is_helms: true, weight: -5, delete_on_success: true, ..Hook::default() };
        assert_eq!(read("Secret", annotations).unwrap(), Some(expected));
        assert_eq!(read("Pod", json!({HELM_HOOK: "test"})).unwrap().unwrap().moments, []);
        assert_eq!(read("Job", json!({})).unwrap(), None);
    }

    #[test]
    fn a_hook_that_could_not_work_is_refused() {
        assert!(matches!(read("Job", json!({marks::HOOK: "pre-sync"})), Err(HookError::UnknownMoment)));
        assert!(matches!(read("Job", json!({HELM_HOOK: "pre-instal"})), Err(HookError::UnknownHelmEvent)));
        assert!(matches!(read("Secret", json!({marks::HOOK: "pre-apply"})), Err(HookError::DoesNotRun)));
        assert!(matches!(read("Pod", json!({marks::HOOK: "pre-apply"})), Err(HookError::NeverEnds)));
    }

    #[test]
    fn no_annotation_lets_an_unfinished_hook_pass() {
        let annotations = json!({marks::HOOK_RUN: "a-pre", marks::READINESS: "ignore", marks::SUSPENDED: "true"});
        let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"annotations": annotations}, "spec": {"suspend": true}});
        assert!(!verdict(&job).unwrap().is_as_asked());
    }
}
