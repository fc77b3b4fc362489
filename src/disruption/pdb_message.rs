//! Why a PodDisruptionBudget refuses an eviction, and what would open it. Pure.

use std::sync::Arc;

use super::{pdb::Pdb, pod::Pod};
use crate::cluster::meta::Meta;

/// The budget's controller has yet to count a pod that is ready, so its refusal says nothing lasting.
pub fn is_behind(pdb: &Pdb, covered: &[Arc<Pod>]) -> bool {
    let ready = covered.iter().filter(|pod| pod.is_serving()).count() as i64;
    pdb.status.disruptions_allowed > 0 || (ready > pdb.status.current_healthy && ready > pdb.status.desired_healthy)
}

/// Nothing is wrong but that some of its pods are still starting, as after any eviction.
pub fn is_refilling(pdb: &Pdb, covered: &[Arc<Pod>]) -> bool {
    pdb.status.desired_healthy < pdb.status.expected_pods
        && covered.iter().filter(|pod| pod.is_active()).all(|pod| pod.status.problem.is_none())
}

/// `covered` are the pods that the budget selects. It is empty if they could not be read.
pub fn explain(pdb: &Pdb, covered: &[Arc<Pod>]) -> String {
    let counts = &pdb.status;
    let active = || covered.iter().filter(|pod| pod.is_active());
    let unready = active().filter(|pod| !pod.is_serving()).max_by_key(|pod| pod.status.problem.is_some());
    let needs_every_pod = counts.desired_healthy >= counts.expected_pods;
    let cause = match unready {
        _ if pdb.metadata.generation.is_some_and(|generation| generation > counts.observed_generation) => {
            "Its controller has not seen its latest change; check kube-controller-manager".into()
        }
        _ if counts.disruptions_allowed == 0 && is_behind(pdb, covered) => {
            "More of its pods are ready than its controller has counted; check kube-controller-manager".into()
        }
        Some(pod) if !needs_every_pod || counts.current_healthy < counts.desired_healthy => {
            let always_allow = match pdb.is_short() && pdb.spec.unhealthy_pods != "AlwaysAllow" {
                true => ". With unhealthyPodEvictionPolicy: AlwaysAllow, unready pods could leave meanwhile",
                false => "",
            };
            format!(
                "Its {}. Fix that pod: `keelson why pod/{} -n {}`{always_allow}",
                pod.why_unready(),
                pod.name(),
                pod.namespace()
            )
        }
        _ if counts.expected_pods == 0 => {
            "Its controller cannot tell how many pods there should be; see its Events".into()
        }
        _ if needs_every_pod && pdb.spec.has_max_unavailable => {
            "It lets no pod go, however many there are; raise its maxUnavailable".into()
        }
        _ if needs_every_pod => "It needs every one of its pods; add a replica, or lower its minAvailable".into(),
        _ if !covered.is_empty() && (active().count() as i64) < counts.expected_pods => format!(
            "Only {} of its {} pods exist; if no other is made soon, see the Events of their controller",
            active().count(),
            counts.expected_pods
        ),
        _ => "It allows one once all its pods are ready".into(),
    };
    format!(
        "PodDisruptionBudget {}/{} allows {} disruptions ({} healthy, {} required). {cause}",
        pdb.namespace(),
        pdb.name(),
        counts.disruptions_allowed,
        counts.current_healthy,
        counts.desired_healthy,
    )
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn each_cause_has_its_own_way_out() {
        let pod = |status: Value| {
            serde_json::from_value(json!({"metadata": {"name": "p", "namespace": "n"}, "status": status})).unwrap()
        };
        let ready = || pod(json!({"conditions": [{"type": "Ready", "status": "True"}]}));
        let pulling =
            pod(json!({"containerStatuses": [{"name": "c", "state": {"waiting": {"reason": "ErrImagePull"}}}]}));
        for (spec, [expected, healthy, required], pods, says) in [
            (
                json!({"maxUnavailable": 1}),
                [2, 1, 1],
                vec![ready(), pulling],
                "pod n/p is not ready: container c is in ErrImagePull",
            ),
            (json!({"maxUnavailable": 0}), [1, 1, 1], vec![ready()], "raise its maxUnavailable"),
            (json!({"minAvailable": 1}), [1, 1, 1], vec![ready()], "add a replica"),
            (json!({"maxUnavailable": 1}), [2, 1, 1], vec![ready()], "Only 1 of its 2 pods exist"),
        ] {
            let status = json!({"expectedPods": expected, "currentHealthy": healthy, "desiredHealthy": required});
            let message = explain(&serde_json::from_value(json!({"spec": spec, "status": status})).unwrap(), &pods);
            assert!(message.contains(says), "{message}");
        }
    }
}
