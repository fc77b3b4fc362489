//! What a drain does with each pod: the filters of `kubectl drain`, and two more for pods that return to the cordoned node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use keelson_api::{
    marks,
    node_reboot::{BlockedPod, BudgetRef},
    node_upgrade::JOBS_NAMESPACE,
    peers::Peer,
    values::stored_time,
};
use kube::core::Selector;

use crate::{
    cluster::meta::{Meta, selects},
    disruption::{
        pdb::{Pdb, covering},
        pod::Pod,
        surge::Detachment,
        workload::Owner,
    },
    reboot::model::policy::Policy,
};

const BLOCKED_PODS_SHOWN: usize = 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PodAction {
    Stays,
    Evicted,
    /// The drain waits for it.
    Terminating,
    /// It has no controller, and the policy protects such pods.
    Protected,
    /// The policy lets it finish under the cordon.
    Awaited,
}

pub struct PodFilter<'a> {
    /// By the UID of the pod's controller.
    pub owners: &'a BTreeMap<String, Owner>,
    pub protect_unmanaged: bool,
    pub wait_for: Option<&'a Selector>,
    /// The operator's namespace, if its pods have no other node to go to.
    pub spare_operator_in: Option<&'a str>,
    /// The UIDs of the pods that were on the node at its cordon. `None` until they are on record.
    pub at_cordon: Option<&'a [String]>,
    pub arrivals: &'a Arrivals,
    /// The turn whose Jobs' pods stay, so that their logs do.
    pub turn: Option<&'a str>,
}

/// Shows that a controller puts pods on a cordoned node, when neither its kind nor its pods say so.
/// It knows only pods that came after the cordon, so it can excuse no other.
#[derive(Clone, Debug, Default)]
pub struct Arrivals {
    /// By pod UID: its controller's UID, and one more than the round of the pod that it replaced.
    rounds: BTreeMap<String, (String, u8)>,
}

impl Arrivals {
    /// One or two can be the scheduler's race with the cordon.
    const PROOF: u8 = 3;

    pub fn note(&mut self, pods: &[Arc<Pod>], at_cordon: &[String]) {
        let living: BTreeSet<_> = pods.iter().filter(|pod| !pod.is_terminating()).map(|pod| pod.uid()).collect();
        for pod in pods.iter().filter(|pod| at_cordon.iter().all(|uid| uid != pod.uid())) {
            if let Some(controller) = pod.controller().filter(|_| !self.rounds.contains_key(pod.uid())) {
                let gone = self
                    .rounds
                    .iter()
                    .filter(|(uid, (owner, _))| *owner == controller.uid && !living.contains(uid.as_str()));
                let round = gone.map(|(_, (_, round))| *round).max().unwrap_or(0).saturating_add(1);
                self.rounds.insert(pod.uid().into(), (controller.uid.clone(), round));
            }
        }
    }

    fn keeps_coming(&self, pod: &Pod) -> bool {
        self.rounds.get(pod.uid()).is_some_and(|(_, round)| *round >= Self::PROOF)
    }
}

impl PodFilter<'_> {
    pub fn action(&self, pod: &Pod) -> PodAction {
        let orphaned_daemon = pod.daemon_set().is_some() && self.owner(pod).is_some_and(|owner| owner.gone);
        if pod.is_mirror() || self.came_back(pod) || self.is_of_own_job(pod) {
            PodAction::Stays
        } else if pod.is_finished() {
            // Nothing runs in it, so a finalizer that keeps its record around is not worth waiting for.
            if pod.is_terminating() { PodAction::Stays } else { PodAction::Evicted }
        } else if (pod.daemon_set().is_some() && !orphaned_daemon) || self.is_spared(pod) {
            PodAction::Stays
        } else if pod.is_terminating() {
            PodAction::Terminating
        } else if Detachment::of(pod).is_some() {
            PodAction::Evicted
        } else if self.wait_for.is_some_and(|selector| selects(selector, &pod.metadata)) {
            PodAction::Awaited
        } else if self.protect_unmanaged && (pod.controller().is_none() || orphaned_daemon) {
            PodAction::Protected
        } else {
            PodAction::Evicted
        }
    }

    /// Only who may run Jobs on any node can make a pod in that namespace.
    fn is_of_own_job(&self, pod: &Pod) -> bool {
        pod.namespace() == JOBS_NAMESPACE
            && self.turn.is_some_and(|turn| marks::label(&pod.metadata, marks::TURN) == Some(turn))
    }

    fn is_spared(&self, pod: &Pod) -> bool {
        let (key, value) = marks::REBOOT_CONTROLLER_POD;
        self.spare_operator_in == Some(pod.namespace()) && marks::label(&pod.metadata, key) == Some(value)
    }

    /// A replacement that landed on the cordoned node. Evicting it would only bring the next.
    pub fn came_back(&self, pod: &Pod) -> bool {
        let would_return = self.returns(pod) || self.arrivals.keeps_coming(pod);
        would_return
            && !self.was_at_cordon(pod)
            && pod.daemon_set().is_none()
            && !self.is_spared(pod)
            && !self.is_of_own_job(pod)
    }

    /// Without a record, every pod may have been.
    fn was_at_cordon(&self, pod: &Pod) -> bool {
        self.at_cordon.is_none_or(|uids| uids.iter().any(|uid| uid == pod.uid()))
    }

    /// The last check before an order. It rests on the pod and the stored record alone.
    pub fn forbids_reboot(&self, pod: &Pod) -> bool {
        let is_excused = pod.daemon_set().is_some() || pod.is_mirror() || pod.is_finished() || self.is_spared(pod);
        self.was_at_cordon(pod) && !is_excused
    }

    /// Pods that came back go down with the node, so their budget must bear losing them all.
    pub fn pdb_shortfall(&self, pod: &Pod, pods: &[Arc<Pod>], pdbs: &[Arc<Pdb>]) -> Option<String> {
        let is_exposed = |pod: &Pod| pod.is_serving() && self.came_back(pod);
        let exposed = |pdb: &Pdb| pods.iter().filter(|pod| is_exposed(pod) && pdb.covers(pod)).count() as i64;
        let pdb = covering(pod, pdbs).find(|pdb| is_exposed(pod) && exposed(pdb) > pdb.status.disruptions_allowed)?;
        Some(format!(
            "it came back to the cordoned node, and PodDisruptionBudget {}/{} allows too few disruptions for the {} of its pods that the reboot would stop. \
             Narrow the pod's tolerations, or do not pin it to the node",
            pdb.namespace(),
            pdb.name(),
            exposed(pdb),
        ))
    }

    pub fn owner(&self, pod: &Pod) -> Option<&Owner> {
        self.owners.get(&pod.controller()?.uid)
    }

    /// Whether its controller can put a replacement on a cordoned node.
    pub fn returns(&self, pod: &Pod) -> bool {
        self.owner(pod).is_some_and(|owner| !owner.gone && (owner.pinned || pod.spec.placement.tolerates_cordon()))
    }

    /// Why no amount of waiting would get this pod off the node.
    pub fn obstacle(&self, pod: &Pod, pdbs: &[Arc<Pdb>]) -> Option<String> {
        match self.action(pod) {
            PodAction::Protected => Some(
                "it has no controller to replace it, and drain.unmanagedPods is Block. \
                 Delete the pod, or set that field to Evict"
                    .into(),
            ),
            PodAction::Evicted if pod.status.phase != "Pending" && !pod.is_finished() => {
                let names: Vec<_> = covering(pod, pdbs).map(Pdb::name).collect();
                (names.len() > 1).then(|| {
                    format!(
                        "PodDisruptionBudgets {} all cover it, and the API server evicts no pod that has more than one. \
                         Narrow their selectors",
                        names.join(", ")
                    )
                })
            }
            _ => None,
        }
    }
}

/// Why a pod keeps its node from being cordoned, whether or not it would be evicted.
pub fn blocker(pod: &Pod, policy: &Policy) -> Option<String> {
    let is_named = || policy.blocking_pods.iter().any(|selector| selects(selector, &pod.metadata));
    match other_tool(pod) {
        Some(peer) => Some(format!("it is {peer}, which reboots nodes too. Delete {}", peer.parts())),
        None => (!pod.is_finished() && is_named())
            .then(|| format!("it matches blockingPods of {}, so Keelson waits for it to finish", policy.label())),
    }
}

pub fn other_tool(pod: &Pod) -> Option<Peer> {
    pod.spec.peer.filter(|_| pod.daemon_set().is_some() && !pod.is_finished())
}

/// The status entries for the pods that `why` speaks against. A pod that was blocked before keeps its time.
pub fn blocked<'a>(
    pods: impl Iterator<Item = &'a Pod>,
    why: impl Fn(&Pod) -> Option<String>,
    pdbs: &[Arc<Pdb>],
    before: &[BlockedPod],
    now: Timestamp,
) -> Vec<BlockedPod> {
    let entry = |pod: &Pod| {
        Some(BlockedPod {
            message: why(pod)?,
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            uid: pod.uid().into(),
            budgets: covering(pod, pdbs)
                .map(|pdb| BudgetRef { name: pdb.name().into(), uid: pdb.uid().into() })
                .collect(),
            since: before
                .iter()
                .find(|old| old.uid == pod.uid())
                .map_or_else(|| stored_time(now), |old| old.since.clone()),
        })
    };
    pods.filter_map(entry).take(BLOCKED_PODS_SHOWN).collect()
}

/// The first blocked pod in full, and how many more there are.
pub fn describe(blocked: &[BlockedPod]) -> Option<String> {
    let first = blocked.first()?;
    let more =
        if blocked.len() > 1 { format!(" ({} more in status.blockedPods)", blocked.len() - 1) } else { String::new() };
    Some(format!("pod {}/{} cannot leave: {}{more}", first.namespace, first.name, first.message))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn owned_by(api_version: &str, kind: &str, uid: &str) -> Value {
        json!({"ownerReferences": [{"apiVersion": api_version, "kind": kind, "name": "o", "uid": uid, "controller": true}]})
    }

    fn action(mut pod: Value) -> PodAction {
        let owner = |gone, pinned| Owner { gone, pinned, ..Owner::default() };
        let owners = [("live", owner(false, false)), ("gone", owner(true, false)), ("pinned", owner(false, true))];
        let owners = owners.map(|(uid, owner)| (uid.to_owned(), owner)).into();
        pod["metadata"]["namespace"] = json!("ours");
        let first = ["resident".to_owned()];
        let filter = PodFilter {
            owners: &owners,
            protect_unmanaged: true,
            wait_for: None,
            spare_operator_in: Some("ours"),
            at_cordon: Some(&first),
            arrivals: &Arrivals::default(),
            turn: None,
        };
        filter.action(&serde_json::from_value(pod).unwrap())
    }

    #[test]
    fn pods_are_sorted_as_kubectl_drain_sorts_them() {
        let daemon = owned_by("apps/v1", "DaemonSet", "live");
        let replica = owned_by("apps/v1", "ReplicaSet", "live");
        assert_eq!(action(json!({"metadata": daemon})), PodAction::Stays);
        assert_eq!(action(json!({"metadata": daemon, "status": {"phase": "Failed"}})), PodAction::Evicted);
        assert_eq!(action(json!({"metadata": owned_by("apps/v1", "DaemonSet", "gone")})), PodAction::Protected);
        assert_eq!(action(json!({"metadata": owned_by("example.com/v1", "DaemonSet", "live")})), PodAction::Evicted);
        assert_eq!(action(json!({"metadata": {"annotations": {marks::MIRROR_POD: "x"}}})), PodAction::Stays);
        assert_eq!(
            action(json!({"metadata": replica, "spec": {"volumes": [{"name": "v", "emptyDir": {}}]}})),
            PodAction::Evicted
        );
        assert_eq!(action(json!({})), PodAction::Protected);
        assert_eq!(action(json!({"status": {"phase": "Succeeded"}})), PodAction::Evicted);
        assert_eq!(action(json!({"metadata": {"deletionTimestamp": "2027-01-01T00:00:00Z"}})), PodAction::Terminating);
    }

    #[test]
    fn a_pod_that_would_only_come_back_is_evicted_once() {
        let tolerant = json!({"tolerations": [{"operator": "Exists"}]});
        let mut metadata = owned_by("apps/v1", "ReplicaSet", "live");
        assert_eq!(action(json!({"metadata": metadata, "spec": tolerant})), PodAction::Stays);
        assert_eq!(action(json!({"metadata": owned_by("apps/v1", "ReplicaSet", "pinned")})), PodAction::Stays);
        assert_eq!(action(json!({"spec": tolerant})), PodAction::Protected);
        metadata["uid"] = json!("resident");
        assert_eq!(action(json!({"metadata": metadata, "spec": tolerant})), PodAction::Evicted);
    }

    #[test]
    fn only_a_third_pod_in_a_row_after_the_cordon_shows_that_a_controller_ignores_the_cordon() {
        let pod = |uid: &str| {
            let mut metadata = owned_by("v1", "ReplicationController", "owner");
            metadata["uid"] = json!(uid);
            Arc::new(serde_json::from_value::<Pod>(json!({"metadata": metadata})).unwrap())
        };
        let mut arrivals = Arrivals::default();
        for (uids, proved) in
            [(["a", "b", "c"], false), (["d", "e", "f"], false), (["e", "f", "g"], false), (["e", "f", "h"], true)]
        {
            arrivals.note(&uids.map(pod), &["a", "b", "c"].map(Into::into));
            assert_eq!(uids.map(|uid| arrivals.keeps_coming(&pod(uid))), [false, false, proved]);
        }
    }

    proptest::proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn nothing_that_a_leader_has_seen_excuses_a_pod_that_was_there_at_the_cordon(
            looks in proptest::collection::vec(proptest::collection::vec((0..8u8, proptest::bool::ANY), 0..6), 0..8),
            pinned: bool,
        ) {
            let pod = |(uid, is_terminating): &(u8, bool)| {
                let mut metadata = owned_by("apps/v1", "ReplicaSet", "owner");
                (metadata["uid"], metadata["deletionTimestamp"]) = (json!(uid.to_string()), json!(is_terminating.then_some("2027-01-01T00:00:00Z")));
                Arc::new(serde_json::from_value::<Pod>(json!({"metadata": metadata})).unwrap())
            };
            let (at_cordon, mut arrivals) = (["0", "1", "2"].map(String::from), Arrivals::default());
            looks.iter().for_each(|look| arrivals.note(&Vec::from_iter(look.iter().map(pod)), &at_cordon));
            let owners = [("owner".into(), Owner { pinned, ..Owner::default() })].into();
            let filter = PodFilter { owners: &owners, protect_unmanaged: false, wait_for: None, spare_operator_in: None, at_cordon: Some(&at_cordon), arrivals: &arrivals, turn: None };
            for pod in [(0, false), (1, true), (2, false)].iter().map(pod) {
                proptest::prop_assert!(filter.action(&pod) != PodAction::Stays && filter.forbids_reboot(&pod));
            }
        }
    }

    #[test]
    fn the_operator_spares_itself_when_it_has_nowhere_to_go() {
        let (key, value) = marks::REBOOT_CONTROLLER_POD;
        assert_eq!(action(json!({"metadata": {"labels": {key: value}}})), PodAction::Stays);
    }
}
