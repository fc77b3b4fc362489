//! Whether a pod may be surged for another drainer. Pure, and shared by the webhook, the leader and `keelson plan`.

use std::{sync::Arc, time::Duration};

use kube::api::ObjectMeta;

use crate::{
    cluster::meta::Meta,
    disruption::{
        constraints::SurgeConstraints,
        deployment::DeploymentPods,
        owner_kind::OwnerKind,
        pdb::{Pdb, covering},
        pod::Pod,
        surge::has_opted_out,
        veto::Veto,
    },
};

/// All that is read of a pod's namespace.
#[derive(Default)]
pub struct Surroundings {
    pub namespace: ObjectMeta,
    pub pdbs: Vec<Arc<Pdb>>,
    pub constraints: SurgeConstraints,
}

/// Besides what forbids any surge, this refuses one that could only end at the timeout.
pub fn veto(pod: &Pod, pods: &DeploymentPods, surroundings: &Surroundings, timeout: Duration) -> Option<Veto> {
    (has_opted_out(&surroundings.namespace).then_some(Veto::NamespaceOptedOut))
        .or_else(|| pods.veto(pod, &surroundings.pdbs))
        .or_else(|| returns_to_node(pod, pods).then_some(Veto::ReturnsToNode))
        .or_else(|| surroundings.constraints.veto(pod, pods.kind))
        .or_else(|| pdb_veto(pod, pods, &surroundings.pdbs))
        .or_else(|| (pods.min_ready >= timeout).then_some(Veto::MinReadyTooLong(timeout)))
}

/// A drainer that has listed the node's pods would not see a replacement that lands there.
fn returns_to_node(pod: &Pod, pods: &DeploymentPods) -> bool {
    pods.is_pinned || pod.spec.placement.tolerates_cordon()
}

fn pdb_veto(pod: &Pod, pods: &DeploymentPods, pdbs: &[Arc<Pdb>]) -> Option<Veto> {
    let pdb = match Vec::from_iter(covering(pod, pdbs))[..] {
        [] => return None,
        [pdb] => pdb,
        _ => return Some(Veto::SeveralPdbs),
    };
    match pdb.fixed_minimum() {
        // It counts pods that are there, and the Deployment may be about to make more.
        Some(least) if pdb.status.expected_pods > 0 && least > pdb.status.expected_pods.max(pods.wanted) => {
            Some(Veto::PdbWantsMore(pdb.name().into()))
        }
        // Kubernetes adds the scale of a detached pod's Rollout to that of the Rollout's ReplicaSet.
        None if pods.kind == OwnerKind::Rollout && pdb.status.disruptions_allowed < pods.wanted => {
            Some(Veto::PdbCountsTwice(pdb.name().into()))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::surge::fixtures::{self, TIMEOUT};

    #[test]
    fn a_surge_that_cannot_open_the_budget_is_not_started() {
        let pod = fixtures::pod("a", "n1", Some(9));
        let pdb = |spec, allowed| {
            let mut pdb = Arc::unwrap_or_clone(fixtures::pdb(spec, allowed));
            pdb.status.expected_pods = 1;
            Arc::new(pdb)
        };
        let (none_may_go, one_may_go) = (pdb(json!({"maxUnavailable": 0}), 0), pdb(json!({"maxUnavailable": 1}), 1));
        for (kind, pdbs, expected) in [
            (OwnerKind::Deployment, vec![none_may_go.clone()], None),
            (OwnerKind::Deployment, vec![pdb(json!({"minAvailable": 1}), 0)], None),
            (OwnerKind::Deployment, vec![pdb(json!({"minAvailable": 2}), 0)], Some(Veto::PdbWantsMore("web".into()))),
            (OwnerKind::Deployment, vec![one_may_go.clone(); 2], Some(Veto::SeveralPdbs)),
            (OwnerKind::Rollout, vec![one_may_go], None),
            (OwnerKind::Rollout, vec![pdb(json!({"minAvailable": 1}), 0)], None),
            (OwnerKind::Rollout, vec![none_may_go], Some(Veto::PdbCountsTwice("web".into()))),
        ] {
            let pods = DeploymentPods { kind, ..fixtures::deployment(1, &[]) };
            assert_eq!(veto(&pod, &pods, &Surroundings { pdbs, ..Surroundings::default() }, TIMEOUT), expected);
        }
    }

    #[test]
    fn a_pod_whose_replacement_could_land_on_its_node_is_not_surged() {
        for (spec, template) in
            [(json!({"tolerations": [{"operator": "Exists"}]}), json!({})), (json!({}), json!({"nodeName": "n1"}))]
        {
            let pod = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
            let spec = json!({"strategy": {"type": "RollingUpdate"}, "template": {"spec": template}});
            let deployment = json!({"kind": "Deployment", "spec": spec});
            let pods = DeploymentPods::of(Some(&deployment), Vec::new());
            assert_eq!(veto(&pod, &pods, &Surroundings::default(), TIMEOUT), Some(Veto::ReturnsToNode));
        }
    }

    #[test]
    fn only_a_canary_without_traffic_routing_is_surged() {
        let veto = |strategy| {
            let rollout = json!({"kind": "Rollout", "spec": {"strategy": strategy}});
            DeploymentPods::of(Some(&rollout), Vec::new()).veto(&Pod::default(), &[])
        };
        assert_eq!(veto(json!({"canary": {}})), None);
        assert_eq!(veto(json!({"canary": {"maxSurge": 0}})), Some(Veto::NoExtraPod(OwnerKind::Rollout)));
        assert_eq!(veto(json!({"canary": {"trafficRouting": {"istio": {}}}})), Some(Veto::RoutedByHash));
        assert_eq!(veto(json!({"blueGreen": {"activeService": "web"}})), Some(Veto::RoutedByHash));
    }
}
