//! Replica counts of Deployments, StatefulSets, DaemonSets and ReplicaSets.

use serde_json::Value;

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
