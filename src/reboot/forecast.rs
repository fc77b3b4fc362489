//! What a turn would do to each pod, by the turn's own decisions. It changes nothing.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use serde::Serialize;
use serde_json::Value;

use super::{
    census::{self, Census},
    eviction::Attempts,
    exits::{Exit, Exits},
    fleet::Fleet,
    kin::{Cached, Kin},
    objects::{Budget, Pod, Webhooks},
    pods::{Fate, covering},
    policy::Policy,
    room::{Room, Taken},
    turn::{Clock, Records, Tenants, View},
    workload_reader::WorkloadReader,
};
use crate::{
    api::{NodeReboot, values::show_duration},
    cluster::{ApiError, Cluster, Target, discovery::Directory, judge::cluster_rules, stored::Stored},
    json::text,
    readiness::rules::Rules,
};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Outcome {
    Left,
    Evicted,
    Surged,
    /// It finishes under the cordon.
    Awaited,
    Blocked,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PodForecast {
    pub namespace: String,
    pub name: String,
    pub outcome: Outcome,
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

/// What every node's forecast reads.
pub struct Forecaster<'a> {
    cluster: &'a Cluster,
    directory: Directory,
    rules: Rules,
    budgets: Vec<Arc<Budget>>,
    webhooks: Vec<Arc<Webhooks>>,
    operator_namespace: &'a str,
}

impl<'a> Forecaster<'a> {
    pub async fn read(cluster: &'a Cluster, operator_namespace: &'a str) -> Result<Self, ApiError> {
        let (budgets, [mutating, validating]) = (Target::all::<Budget>(), Webhooks::targets());
        let (budgets, mutating, validating, rules) = futures::try_join!(
            cluster.list(&budgets),
            cluster.list(&mutating),
            cluster.list(&validating),
            cluster_rules(cluster)
        )?;
        Ok(Self {
            cluster,
            directory: Directory::new(cluster),
            rules,
            budgets,
            webhooks: [mutating, validating].concat(),
            operator_namespace,
        })
    }

    fn budgets_beside(&self, pods: &[Arc<Pod>]) -> Vec<Arc<Budget>> {
        census::budgets_beside(pods, |namespace| {
            self.budgets.iter().filter(|budget| budget.home() == namespace).cloned().collect()
        })
    }

    pub fn census(&self, pods: &[Arc<Pod>], leader: Option<&str>) -> Arc<Census> {
        Arc::new(Census::of(pods, &self.budgets_beside(pods), leader))
    }

    /// `pods` are those of the request's node, sorted. Nothing is known of room elsewhere yet.
    pub async fn foresee(
        &self,
        fleet: &Fleet,
        request: &NodeReboot,
        pods: Vec<Arc<Pod>>,
    ) -> Result<Vec<PodForecast>, ApiError> {
        let name = &request.spec.node_name;
        let records = Records { name: name.clone(), node: fleet.nodes.get(name).cloned(), ..Records::default() };
        let (attempts, clock) =
            (Attempts::default(), Clock { now: Timestamp::now(), served: Default::default(), stage_seen: 0 });
        let nodes = Vec::from_iter(fleet.nodes.values().cloned());
        let view = View::new(
            records,
            fleet.policies.clone(),
            &nodes,
            &fleet.static_pods,
            self.operator_namespace,
            &attempts,
            clock,
        );

        let mut tenants = Tenants { budgets: self.budgets_beside(&pods), pods, ..Tenants::default() };
        let mut workloads = WorkloadReader::new(self.cluster, &self.directory);
        workloads.resolve_new(&tenants.pods, &view.policy().recovery_namespaces, &self.rules).await;
        tenants
            .pods
            .iter()
            .filter_map(|pod| pod.controller())
            .try_for_each(|owner| workloads.result(&owner.uid).map(drop))?;
        tenants.owners = workloads.owners.clone();
        let cached = Cached { webhooks: &self.webhooks, nodes: &|| nodes.clone(), surged: &[] };
        let may_be_refused = |pod: &Pod, tenants: &Tenants| covering(pod, &tenants.budgets).next().is_some();
        Kin::new(self.cluster, None).learn(&view, None, &mut tenants, &mut workloads, &cached, may_be_refused).await?;
        if let Some((_, error)) = tenants.unread.pop_first() {
            return Err(error);
        }
        Ok(foresee(&view.exits(&tenants, None), view.policy(), view.evicts_for(request)))
    }
}

fn foresee(exits: &Exits, policy: &Policy, evicts: bool) -> Vec<PodForecast> {
    let tenants = exits.tenants;
    // By budget UID, and by Deployment UID.
    let (mut evicted, mut surged): (BTreeMap<&str, i64>, Vec<String>) = Default::default();
    let mut forecast = |pod: &Arc<Pod>| -> (Outcome, String) {
        if let Some(objection) = super::pods::objection(pod, policy) {
            return (Outcome::Blocked, objection);
        }
        match exits.sorter.fate(pod) {
            _ if !evicts => return (Outcome::Left, "this turn evicts nothing, so it goes down with the node".into()),
            Fate::Stays => return (Outcome::Left, String::new()),
            Fate::Awaited => return (Outcome::Awaited, "drain.waitForPods lets it finish".into()),
            Fate::Leaving => return (Outcome::Evicted, "it is already terminating".into()),
            Fate::Evicted | Fate::Protected => {}
        }
        if let Some(obstacle) = exits.sorter.obstacle(pod, &tenants.budgets) {
            return (Outcome::Blocked, obstacle);
        }
        let budget = tenants.budgets.iter().find(|budget| budget.guards(pod));
        let refuser =
            budget.filter(|budget| evicted.get(budget.id()).unwrap_or(&0) >= &budget.status.disruptions_allowed);
        let deployment = tenants.deployment(pod).map(|deployment| deployment.uid).unwrap_or_default();
        let exit = exits.exit(pod, refuser.is_some());
        // One surge leaves its Deployment a ready pod elsewhere, so the rest go as usual.
        if matches!(exit, Exit::Surge | Exit::AwaitSibling | Exit::AwaitReplacement)
            && (refuser.is_some() || !surged.contains(&deployment))
        {
            surged.push(deployment);
            if let Some(budget) = refuser.filter(|budget| budget.is_short()) {
                return (
                    Outcome::Blocked,
                    format!("{} is already short of pods, so a surge will not open it", named(budget)),
                );
            }
            let why = refuser.map_or("its Deployment has no ready pod elsewhere".into(), |budget| {
                format!("{} would refuse it", named(budget))
            });
            return (Outcome::Surged, why);
        }
        budget.into_iter().for_each(|budget| *evicted.entry(budget.id()).or_default() += 1);
        let unsurged = exits
            .veto(pod)
            .filter(|_| exits.needs_surge(pod, refuser.is_some()))
            .map(|veto| format!("it is not surged, because {veto}"));
        let forced = policy.force.as_ref().filter(|_| tenants.forcible.contains(pod.home()));
        let (outcome, why) = match refuser {
            Some(budget) if budget.status.disruptions_allowed > 0 => {
                (Outcome::Evicted, Some(format!("it waits its turn under {}", named(budget))))
            }
            Some(budget) => {
                let end = forced.map_or("unless that opens under the cordon".into(), |(after, _)| {
                    format!("until drain.force deletes it after {}", show_duration(*after))
                });
                (Outcome::Blocked, Some(format!("{} allows 0 disruptions, {end}", named(budget))))
            }
            None => (Outcome::Evicted, None),
        };
        let remarks = [
            why,
            unsurged,
            exits
                .last_backend_of(pod)
                .map(|backends| format!("it goes last, as the last backend of webhook {}", backends.service)),
            (pod.controller().is_none() && !pod.is_finished()).then(|| "it has no controller to bring it back".into()),
            exits.sorter.returns(pod).then(|| "its replacement may land on this node again".into()),
        ];
        (outcome, remarks.into_iter().flatten().collect::<Vec<_>>().join("; "))
    };
    let entry = |pod: &Arc<Pod>| {
        let (outcome, message) = forecast(pod);
        let is_at_zero =
            tenants.budgets.iter().any(|budget| budget.guards(pod) && budget.status.disruptions_allowed <= 0);
        let needs_room = (outcome == Outcome::Surged && is_at_zero)
            || (outcome == Outcome::Evicted && exits.awaited_webhook(pod).is_some());
        let has_scratch = !pod.is_finished() && pod.spec.volumes.iter().any(|volume| volume.empty_dir.is_some());
        let loses_empty_dir = has_scratch && !matches!(outcome, Outcome::Left | Outcome::Awaited);
        let only_here = exits.sorter.owner(pod).and_then(|owner| owner.only_here.clone()).filter(|_| pod.is_serving());
        let is_protected = tenants.budgets.iter().any(|budget| budget.guards(pod) && budget.status.desired_healthy > 0);
        let is_surged = || exits.needs_surge(pod, false) && exits.veto(pod).is_none();
        let is_lost =
            !evicts || (outcome == Outcome::Evicted && !is_surged() && (!is_protected || exits.sorter.returns(pod)));
        PodForecast {
            takes_down: only_here.clone().filter(|_| is_lost),
            takes_down_without_room: only_here.filter(|_| !is_protected),
            namespace: pod.home().into(),
            name: pod.title().into(),
            outcome,
            message,
            loses_empty_dir,
            no_room_elsewhere: false,
            needs_room,
        }
    };
    tenants.pods.iter().map(entry).collect()
}

fn named(budget: &Budget) -> String {
    format!("PodDisruptionBudget {}/{}", budget.home(), budget.title())
}

/// The whole cluster's pods and nodes.
pub struct Inventory {
    nodes: Vec<Value>,
    pods: Vec<Value>,
}

impl Inventory {
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let (nodes, pods) = (Target::all::<super::objects::Node>(), Target::all::<Pod>());
        futures::try_join!(cluster.list(&nodes), cluster.list(&pods)).map(|(nodes, pods)| Self { nodes, pods })
    }

    /// Each node's pods, sorted.
    pub fn by_node(&self) -> BTreeMap<String, Vec<Arc<Pod>>> {
        let mut by_node: BTreeMap<String, Vec<Arc<Pod>>> = BTreeMap::new();
        for pod in self.pods.iter().filter_map(|pod| <Pod as serde::Deserialize>::deserialize(pod).ok()) {
            by_node.entry(pod.spec.node_name.clone()).or_default().push(Arc::new(pod));
        }
        by_node.values_mut().for_each(|pods| census::sort(pods));
        by_node
    }

    /// Marks the pods whose replacements no other node could take. Each node is judged as if it went alone.
    pub fn find_room<'f>(&self, drains: impl Iterator<Item = &'f mut Vec<PodForecast>>) {
        let room = Room::new(&self.nodes, &self.pods);
        let replaced = self
            .pods
            .iter()
            .filter(|pod| pod["metadata"]["ownerReferences"].is_array() && pod["status"]["phase"] == "Running");
        let by_name: BTreeMap<_, _> =
            replaced.map(|pod| ((text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"])), pod)).collect();
        for forecasts in drains {
            let mut taken = Taken::default();
            for forecast in
                forecasts.iter_mut().filter(|forecast| !matches!(forecast.outcome, Outcome::Left | Outcome::Awaited))
            {
                let pod = by_name.get(&(forecast.namespace.as_str(), forecast.name.as_str()));
                forecast.no_room_elsewhere = pod.is_some_and(|pod| !room.place(pod, &mut taken));
                if forecast.no_room_elsewhere && forecast.needs_room {
                    forecast.outcome = Outcome::Blocked;
                } else if forecast.no_room_elsewhere && forecast.outcome == Outcome::Surged {
                    forecast.takes_down = forecast.takes_down_without_room.take();
                }
            }
        }
    }
}

/// When this many turns would be over, `at_once` at a time and within the policy's calendar.
pub fn finish(policy: &Policy, turns: usize, at_once: usize, each: Duration, mut time: Timestamp) -> Option<Timestamp> {
    for _ in 0..turns.div_ceil(at_once.max(1)) {
        time = policy.calendar.next_open(time)?;
        if let Some(closes) = policy.calendar.closes_too_soon(time, each) {
            time = policy.calendar.next_open(closes)?;
        }
        time = time.checked_add(each).ok()?;
    }
    Some(time)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::reboot::fixtures::policy;

    #[test]
    fn turns_that_do_not_fit_tonight_finish_tomorrow() {
        let nightly = Policy::parse(policy("p", json!({"windows": [{"start": "22:00", "duration": "1h"}]})));
        let at = |text: &str| text.parse::<Timestamp>().unwrap();
        let end = |turns| finish(&nightly, turns, 2, Duration::from_secs(25 * 60), at("2027-01-01T12:00:00Z"));
        assert_eq!([end(4), end(5)], [Some(at("2027-01-01T22:50:00Z")), Some(at("2027-01-02T22:25:00Z"))]);
    }
}
