//! Deployments, StatefulSets, DaemonSets and ReplicaSets.

use serde_json::Value;

use super::{
    State, Verdict,
    conditions::{find, holding},
    conventions::suspension,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Replicas {
    pub wanted: i64,
    pub ready: i64,
    /// The controller has seen the current spec. Until then the counts may describe an older one.
    pub observed: bool,
}

pub fn replicas(kind: &str, object: &Value) -> Option<Replicas> {
    let status = &object["status"];
    let count = |field: &str| status[field].as_i64().unwrap_or(0);
    let (wanted, ready) = match kind {
        "Deployment" | "StatefulSet" | "ReplicaSet" => {
            (object["spec"]["replicas"].as_i64().unwrap_or(1), count("readyReplicas"))
        }
        "DaemonSet" => (count("desiredNumberScheduled"), count("numberReady")),
        _ => return None,
    };
    let generation = object["metadata"]["generation"].as_i64().unwrap_or(1);
    Some(Replicas { wanted, ready, observed: count("observedGeneration") >= generation })
}

pub(super) fn judge(kind: &str, object: &Value) -> Option<Verdict> {
    let Replicas { wanted, ready, observed } = replicas(kind, object)?;
    let (spec, status) = (&object["spec"], &object["status"]);
    let count = |field: &str| status[field].as_i64().unwrap_or(0);
    let waiting = |message: String| Some(Verdict::new(State::Progressing, message));
    // First, because a failure that is still on record may belong to the rollout before this one.
    if !observed {
        return waiting("its controller has not seen the current spec".into());
    }

    // Under OnDelete nobody but a person replaces old pods, so only their health counts.
    let rolls = spec["updateStrategy"]["type"] != "OnDelete";
    let partition = spec["updateStrategy"]["rollingUpdate"]["partition"].as_i64().unwrap_or(0);
    let (updated, to_update, available, total) = match kind {
        "Deployment" => (count("updatedReplicas"), wanted, count("availableReplicas"), count("replicas")),
        "ReplicaSet" => (0, 0, count("availableReplicas"), count("replicas")),
        "DaemonSet" => (count("updatedNumberScheduled"), wanted, count("numberAvailable"), wanted),
        _ => {
            let finished =
                status["updateRevision"].is_string() && status["updateRevision"] == status["currentRevision"];
            let updated = if finished { wanted } else { count("updatedReplicas") };
            (
                updated,
                wanted.saturating_sub(partition),
                status["availableReplicas"].as_i64().unwrap_or(ready),
                count("replicas"),
            )
        }
    };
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
    let failure = holding(object, "ReplicaFailure").or(overdue);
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
