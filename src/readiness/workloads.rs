//! The built-in rules for Deployments, StatefulSets, DaemonSets and ReplicaSets.

use keelson_api::inventory::State;
use serde::Deserialize;
use serde_json::Value;

use super::{
    conditions::{find, find_true},
    conventions::suspension,
    section,
    verdict::Verdict,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Replicas {
    pub wanted: i64,
    pub ready: i64,
    /// The controller has seen the current spec. Until then the counts may describe an older one.
    pub observed: bool,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RolloutSpec {
    replicas: Option<i64>,
    update_strategy: Option<UpdateStrategy>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct UpdateStrategy {
    #[serde(rename = "type")]
    type_: Option<String>,
    rolling_update: Option<RollingUpdate>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RollingUpdate {
    partition: Option<i64>,
}

/// The fields of all four kinds. The API server leaves out a count of zero.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct RolloutStatus {
    observed_generation: Option<i64>,
    replicas: Option<i64>,
    ready_replicas: Option<i64>,
    updated_replicas: Option<i64>,
    available_replicas: Option<i64>,
    desired_number_scheduled: Option<i64>,
    updated_number_scheduled: Option<i64>,
    number_ready: Option<i64>,
    number_available: Option<i64>,
    current_revision: Option<String>,
    update_revision: Option<String>,
}

pub fn replicas(kind: &str, object: &Value) -> Option<Replicas> {
    let (spec, status): (RolloutSpec, RolloutStatus) =
        (section::read(&object["spec"]), section::read(&object["status"]));
    let (wanted, ready) = match kind {
        "Deployment" | "StatefulSet" | "ReplicaSet" => (spec.replicas.unwrap_or(1), status.ready_replicas),
        "DaemonSet" => (status.desired_number_scheduled.unwrap_or(0), status.number_ready),
        _ => return None,
    };
    let generation = object["metadata"]["generation"].as_i64().unwrap_or(1);
    let observed = status.observed_generation.unwrap_or(0) >= generation;
    Some(Replicas { wanted, ready: ready.unwrap_or(0), observed })
}

pub(super) fn judge(kind: &str, object: &Value) -> Option<Verdict> {
    let Replicas { wanted, ready, observed } = replicas(kind, object)?;
    let (spec, status): (RolloutSpec, RolloutStatus) =
        (section::read(&object["spec"]), section::read(&object["status"]));
    let waiting = |message: String| Some(Verdict::new(State::Progressing, message));
    // First, because a failure that is still on record may belong to the rollout before this one.
    if !observed {
        return waiting("its controller has not seen the current spec".into());
    }

    // Under OnDelete nobody but a person replaces old pods, so only their health counts.
    let strategy = spec.update_strategy.unwrap_or_default();
    let rolls = strategy.type_.as_deref() != Some("OnDelete");
    let partition = strategy.rolling_update.and_then(|update| update.partition).unwrap_or(0);
    let (updated, to_update, available, total) = match kind {
        "Deployment" => (status.updated_replicas, wanted, status.available_replicas, status.replicas),
        "ReplicaSet" => (None, 0, status.available_replicas, status.replicas),
        "DaemonSet" => (status.updated_number_scheduled, wanted, status.number_available, Some(wanted)),
        _ => {
            let finished = status.update_revision.is_some() && status.update_revision == status.current_revision;
            let updated = if finished { Some(wanted) } else { status.updated_replicas };
            (updated, wanted.saturating_sub(partition), status.available_replicas.or(Some(ready)), status.replicas)
        }
    };
    let [updated, available, total] = [updated, available, total].map(Option::unwrap_or_default);
    let lacking = match () {
        () if rolls && updated < to_update => format!("{updated} of {to_update} pods are updated"),
        () if ready.min(available) < wanted => format!("{} of {wanted} pods are available", ready.min(available)),
        () if total > wanted => format!("{total} pods are there, and {wanted} are wanted"),
        () => {
            return suspension(object)
                .or(Some(Verdict::new(State::Ready, format!("{ready} of {wanted} pods are available"))));
        }
    };
    let overdue = find(object, "Progressing").filter(|condition| condition.reason() == "ProgressDeadlineExceeded");
    let failure = find_true(object, "ReplicaFailure").or(overdue);
    let failed = failure.map(|condition| Verdict::new(State::Failed, format!("{lacking}; {}", condition.describe())));
    suspension(object).or(failed).or_else(|| waiting(lacking))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn counts_come_from_each_kinds_own_fields() {
        let object = json!({
            "metadata": {"generation": 2},
            "spec": {"replicas": 3},
            "status": {"observedGeneration": 2, "readyReplicas": 2, "desiredNumberScheduled": 5, "numberReady": 4},
        });
        for kind in ["Deployment", "StatefulSet", "ReplicaSet"] {
            assert_eq!(replicas(kind, &object), Some(Replicas { wanted: 3, ready: 2, observed: true }));
        }
        assert_eq!(replicas("DaemonSet", &object), Some(Replicas { wanted: 5, ready: 4, observed: true }));
        assert_eq!(replicas("Job", &object), None);
    }

    #[test]
    fn an_object_without_a_status_is_not_observed() {
        assert_eq!(replicas("Deployment", &json!({})), Some(Replicas { wanted: 1, ready: 0, observed: false }));
    }
}
