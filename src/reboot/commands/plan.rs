//! What a turn would do to each pod, by the turn's own decisions. It changes nothing.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use keelson_api::{NodeReboot, node_reboot::Action, values::show_duration};
use serde::Serialize;

use super::{
    capacity,
    capacity::{Capacity, Reserved},
};
use crate::{
    cluster::{ApiError, Cluster, ResourceRef, discovery::DiscoveryCache, meta::Meta, readiness_check::cluster_rules},
    disruption::{
        eviction::Attempts,
        out_of_service,
        pdb::{Pdb, covering},
        pod::Pod,
        workload_reader::WorkloadReader,
    },
    readiness::rules::Rules,
    reboot::{
        controller::related_pods::{CachedObjects, RelatedPods},
        drain::{
            deferral::Deferral,
            filter,
            strategy::{PodDecision, Strategy, StrategyPicker},
        },
        model::{
            objects::{Node, Webhooks},
            policy::Policy,
        },
        schedule::{
            fleet::Fleet,
            pdb_usage::{self, PdbUsage},
        },
        turn::{Clock, NodeObjects, NodeView, NodeWorkloads},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum PodOutcome {
    Left,
    Evicted,
    Surged,
    /// It finishes under the cordon.
    Awaited,
    Blocked,
    /// From a node that is not Ready.
    Deleted,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodPlan {
    pub namespace: String,
    pub name: String,
    pub outcome: PodOutcome,
    /// Why, or by what.
    pub message: String,
    pub loses_empty_dir: bool,
    pub no_room_elsewhere: bool,
    /// The workload that has no ready pod from when this one goes until its replacement is ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub takes_down: Option<String>,
    /// The same, if its surge finds no room.
    #[serde(skip)]
    takes_down_without_room: Option<String>,
    /// It cannot leave until another pod is ready elsewhere.
    #[serde(skip)]
    needs_room: bool,
}

/// What every node's plan reads.
pub struct Planner<'a> {
    cluster: &'a Cluster,
    discovery_cache: DiscoveryCache,
    rules: Rules,
    pdbs: Vec<Arc<Pdb>>,
    webhooks: Vec<Arc<Webhooks>>,
    operator_namespace: &'a str,
}

impl<'a> Planner<'a> {
    pub async fn read(cluster: &'a Cluster, operator_namespace: &'a str) -> Result<Self, ApiError> {
        let (pdbs, [mutating, validating]) = (ResourceRef::all::<Pdb>(), Webhooks::targets());
        let (pdbs, mutating, validating, rules) = futures::try_join!(
            cluster.list(&pdbs),
            cluster.list(&mutating),
            cluster.list(&validating),
            cluster_rules(cluster)
        )?;
        Ok(Self {
            cluster,
            discovery_cache: DiscoveryCache::new(cluster),
            rules,
            pdbs,
            webhooks: [mutating, validating].concat(),
            operator_namespace,
        })
    }

    fn pdbs_in_namespaces_of(&self, pods: &[Arc<Pod>]) -> Vec<Arc<Pdb>> {
        pdb_usage::pdbs_in_namespaces_of(pods, |namespace| {
            self.pdbs.iter().filter(|pdb| pdb.namespace() == namespace).cloned().collect()
        })
    }

    pub fn usage(&self, pods: &[Arc<Pod>], leader: Option<&str>) -> Arc<PdbUsage> {
        Arc::new(PdbUsage::of(pods, &self.pdbs_in_namespaces_of(pods), leader))
    }

    /// `pods` are those of the request's node, sorted. Nothing is known of room elsewhere yet.
    pub async fn plan(
        &self,
        fleet: &Fleet,
        request: &NodeReboot,
        pods: Vec<Arc<Pod>>,
    ) -> Result<Vec<PodPlan>, ApiError> {
        let name = &request.spec.node_name;
        let objects =
            NodeObjects { name: name.clone(), node: fleet.nodes.get(name).cloned(), ..NodeObjects::default() };
        let (attempts, clock) =
            (Attempts::default(), Clock { now: Timestamp::now(), served: Default::default(), stage_seen: 0 });
        let nodes = Vec::from_iter(fleet.nodes.values().cloned());
        let view = NodeView::new(
            objects,
            fleet.policies.clone(),
            &nodes,
            &fleet.static_pods,
            self.operator_namespace,
            &attempts,
            clock,
        );

        let mut workloads = NodeWorkloads { pdbs: self.pdbs_in_namespaces_of(&pods), pods, ..NodeWorkloads::default() };
        let mut reader = WorkloadReader::new(self.cluster, &self.discovery_cache);
        reader.resolve_new(&workloads.pods, &view.policy().recovery_namespaces, &self.rules).await;
        workloads
            .pods
            .iter()
            .filter_map(|pod| pod.controller())
            .try_for_each(|owner| reader.result(&owner.uid).map(drop))?;
        workloads.owners = reader.owners.clone();
        let cached = CachedObjects { webhooks: &self.webhooks, nodes: &|| nodes.clone(), surged: &[] };
        let may_be_refused = |pod: &Pod, workloads: &NodeWorkloads| covering(pod, &workloads.pdbs).next().is_some();
        RelatedPods::new(self.cluster, None)
            .load(&view, None, &mut workloads, &mut reader, &cached, may_be_refused)
            .await?;
        if let Some((_, error)) = workloads.unread.pop_first() {
            return Err(error);
        }
        if view.is_undrained(request) {
            return Ok(workloads.pods.iter().map(|pod| plan_undrained(pod, request.spec.action)).collect());
        }
        Ok(plan(
            &view.picker(&workloads, None),
            view.policy(),
            view.evicts_for(request),
            Deferral::of(request, view.policy(), view.clock.now),
        ))
    }
}

fn plan_undrained(pod: &Pod, action: Action) -> PodPlan {
    let is_deleted = action == Action::PowerCycle && out_of_service::deletes(pod);
    let (outcome, message) = match is_deleted {
        true => (PodOutcome::Deleted, "once the machine has reported Off, whatever its budget"),
        false => (PodOutcome::Left, ""),
    };
    PodPlan {
        namespace: pod.namespace().into(),
        name: pod.name().into(),
        outcome,
        message: message.into(),
        loses_empty_dir: is_deleted && pod.spec.volumes.iter().any(|volume| volume.empty_dir.is_some()),
        no_room_elsewhere: false,
        takes_down: None,
        takes_down_without_room: None,
        needs_room: false,
    }
}

fn plan(picker: &StrategyPicker, policy: &Policy, evicts: bool, deferral: Option<Deferral>) -> Vec<PodPlan> {
    let workloads = picker.workloads;
    // By budget UID, and by Deployment UID.
    let (mut evicted, mut surged): (BTreeMap<&str, i64>, Vec<String>) = Default::default();
    let mut outcome_of = |pod: &Arc<Pod>| -> (PodOutcome, String) {
        if let Some(blocker) = filter::blocker(pod, policy).or_else(|| deferral.as_ref()?.blocker(pod)) {
            return (PodOutcome::Blocked, blocker);
        }
        if !evicts {
            return (PodOutcome::Left, "this turn evicts nothing, so it goes down with the node".into());
        }
        let pdb = workloads.pdbs.iter().find(|pdb| pdb.guards(pod));
        let refusing_pdb = pdb.filter(|pdb| evicted.get(pdb.uid()).unwrap_or(&0) >= &pdb.status.disruptions_allowed);
        let strategy = match picker.decide(pod, refusing_pdb.is_some()) {
            PodDecision::Stays => return (PodOutcome::Left, String::new()),
            PodDecision::Awaited => return (PodOutcome::Awaited, "drain.waitForPods lets it finish".into()),
            PodDecision::Terminating => return (PodOutcome::Evicted, "it is already terminating".into()),
            PodDecision::Blocked(obstacle) => return (PodOutcome::Blocked, obstacle),
            PodDecision::Leaves(strategy) => strategy,
        };
        let deployment = workloads.deployment(pod).map(|deployment| deployment.uid).unwrap_or_default();
        // One surge leaves its Deployment a ready pod elsewhere, so the rest go as usual.
        if matches!(strategy, Strategy::Surge | Strategy::AwaitSibling | Strategy::AwaitReplacement)
            && (refusing_pdb.is_some() || !surged.contains(&deployment))
        {
            surged.push(deployment);
            if let Some(pdb) = refusing_pdb.filter(|pdb| pdb.is_short()) {
                return (
                    PodOutcome::Blocked,
                    format!("{} is already short of pods, so a surge will not open it", named(pdb)),
                );
            }
            let why = refusing_pdb.map_or("its Deployment has no ready pod elsewhere".into(), |pdb| {
                format!("{} would refuse it", named(pdb))
            });
            return (PodOutcome::Surged, why);
        }
        pdb.into_iter().for_each(|pdb| *evicted.entry(pdb.uid()).or_default() += 1);
        let why_not_surged = picker
            .veto(pod)
            .filter(|_| picker.needs_surge(pod, refusing_pdb.is_some()))
            .map(|veto| format!("it is not surged, because {veto}"));
        let forced = policy.force.as_ref().filter(|_| workloads.forcible.contains(pod.namespace()));
        let (outcome, why) = match refusing_pdb {
            Some(pdb) if pdb.status.disruptions_allowed > 0 => {
                (PodOutcome::Evicted, Some(format!("it waits for other evictions under {}", named(pdb))))
            }
            Some(pdb) => {
                let end = forced.map_or("unless its operator relaxes it after the cordon".into(), |(after, _)| {
                    format!("until drain.force deletes it after {}", show_duration(*after))
                });
                (PodOutcome::Blocked, Some(format!("{} allows 0 disruptions, {end}", named(pdb))))
            }
            None => (PodOutcome::Evicted, None),
        };
        let notes = [
            why,
            why_not_surged,
            picker
                .last_backend_of(pod)
                .map(|backends| format!("it goes last, as the last backend of webhook {}", backends.service)),
            (pod.controller().is_none() && !pod.is_finished()).then(|| "it has no controller to bring it back".into()),
            picker.filter.returns(pod).then(|| "its replacement may land on this node again".into()),
        ];
        (outcome, notes.into_iter().flatten().collect::<Vec<_>>().join("; "))
    };
    let entry = |pod: &Arc<Pod>| {
        let (outcome, message) = outcome_of(pod);
        let is_at_zero = workloads.pdbs.iter().any(|pdb| pdb.guards(pod) && pdb.status.disruptions_allowed <= 0);
        let needs_room = (outcome == PodOutcome::Surged && is_at_zero)
            || (outcome == PodOutcome::Evicted && picker.awaited_webhook(pod).is_some());
        let has_scratch = !pod.is_finished() && pod.spec.volumes.iter().any(|volume| volume.empty_dir.is_some());
        let loses_empty_dir = has_scratch && !matches!(outcome, PodOutcome::Left | PodOutcome::Awaited);
        let only_here = picker.filter.owner(pod).and_then(|owner| owner.only_here.clone()).filter(|_| pod.is_serving());
        let is_protected = workloads.pdbs.iter().any(|pdb| pdb.guards(pod) && pdb.status.desired_healthy > 0);
        let is_surged = || picker.needs_surge(pod, false) && picker.veto(pod).is_none();
        let is_lost = !evicts
            || (outcome == PodOutcome::Evicted && !is_surged() && (!is_protected || picker.filter.returns(pod)));
        PodPlan {
            takes_down: only_here.clone().filter(|_| is_lost),
            takes_down_without_room: only_here.filter(|_| !is_protected),
            namespace: pod.namespace().into(),
            name: pod.name().into(),
            outcome,
            message,
            loses_empty_dir,
            no_room_elsewhere: false,
            needs_room,
        }
    };
    workloads.pods.iter().map(entry).collect()
}

fn named(pdb: &Pdb) -> String {
    format!("PodDisruptionBudget {}/{}", pdb.namespace(), pdb.name())
}

/// The whole cluster's pods and nodes.
pub struct ClusterPods {
    nodes: Vec<core::Node>,
    pods: Vec<core::Pod>,
}

impl ClusterPods {
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let (nodes, pods) = (ResourceRef::all::<Node>(), ResourceRef::all::<Pod>());
        futures::try_join!(cluster.list(&nodes), cluster.list(&pods)).map(|(nodes, pods)| Self { nodes, pods })
    }

    /// Each node's pods, sorted.
    pub fn by_node(&self) -> BTreeMap<String, Vec<Arc<Pod>>> {
        let mut by_node: BTreeMap<String, Vec<Arc<Pod>>> = BTreeMap::new();
        for pod in
            self.pods.iter().filter_map(|pod| <Pod as serde::Deserialize>::deserialize(serde_json::json!(pod)).ok())
        {
            by_node.entry(pod.spec.node_name.clone()).or_default().push(Arc::new(pod));
        }
        by_node.values_mut().for_each(|pods| pdb_usage::sort(pods));
        by_node
    }

    /// Marks the pods whose replacements no other node could take. Each node is judged as if it went alone.
    pub fn find_room<'f>(&self, drains: impl Iterator<Item = &'f mut Vec<PodPlan>>) {
        let room = Capacity::new(&self.nodes, &self.pods);
        let replaced =
            self.pods.iter().filter(|pod| pod.metadata.owner_references.is_some() && capacity::phase(pod) == "Running");
        let by_name: BTreeMap<_, _> = replaced.map(|pod| ((pod.namespace(), pod.name()), pod)).collect();
        for pod_plans in drains {
            let mut taken = Reserved::default();
            for pod_plan in pod_plans
                .iter_mut()
                .filter(|pod_plan| !matches!(pod_plan.outcome, PodOutcome::Left | PodOutcome::Awaited))
            {
                let pod = by_name.get(&(pod_plan.namespace.as_str(), pod_plan.name.as_str()));
                pod_plan.no_room_elsewhere = pod.is_some_and(|pod| !room.place(pod, &mut taken));
                if pod_plan.no_room_elsewhere && pod_plan.needs_room {
                    pod_plan.outcome = PodOutcome::Blocked;
                } else if pod_plan.no_room_elsewhere && pod_plan.outcome == PodOutcome::Surged {
                    pod_plan.takes_down = pod_plan.takes_down_without_room.take();
                }
            }
        }
    }
}
