//! Reads what decides how a node's pods may leave: their Deployments' other pods, webhooks' backends, and neighbours.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::{
    api::{
        core::v1::{PersistentVolumeClaim, Service},
        networking::v1::NetworkPolicy,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::core::Selector;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    exits::Backends,
    objects::{Budget, Node, Pod, Webhooks},
    owners::Found,
    pods::{Fate, covering},
    surge::{Detachment, Family, Neighbours},
    turn::{Tenants, View},
    workload_reader::{self, RETRY, Since, Watch, WorkloadReader},
};
use crate::{
    api::node_reboot::Turn,
    cluster::{
        ApiError, Cluster, Target,
        cache::Bell,
        stored::{Stored, selects, version},
    },
};

const BACKENDS_GOOD_FOR: Duration = Duration::from_secs(1);
/// For what rarely changes, or only goes into a message.
const GOOD_FOR: Duration = Duration::from_secs(8);

type Pods = Vec<Arc<Pod>>;

/// Something that was read, and when.
struct Memo<T> {
    value: T,
    read: Instant,
}

impl<T> Memo<T> {
    fn new(value: T) -> Self {
        Self { value, read: Instant::now() }
    }
}

/// What the caller knows of the rest of the cluster.
pub struct Cached<'a> {
    pub webhooks: &'a [Arc<Webhooks>],
    pub nodes: &'a dyn Fn() -> Vec<Arc<Node>>,
    /// Every detached pod, with this process's own writes.
    pub surged: &'a [Arc<Pod>],
}

pub struct Kin<'a> {
    cluster: &'a Cluster,
    /// Rung when something that a drain waits for has changed. Without it nothing is watched.
    bell: Option<Bell>,
    /// The selector of each webhook's Service, by namespace and name.
    selectors: BTreeMap<(String, String), Option<Selector>>,
    backends: BTreeMap<String, (Memo<Pods>, Option<Watch<Pod>>)>,
    /// By namespace, and without claims.
    neighbours: BTreeMap<String, Memo<Neighbours>>,
    /// By pod UID.
    vetoes: BTreeMap<String, Memo<Result<Option<String>, ApiError>>>,
    /// By budget UID, with the budget's version.
    covered: BTreeMap<String, Memo<(u64, Pods)>>,
    forcible: BTreeMap<String, bool>,
}

fn pods_matching(namespace: &str, selector: &Selector) -> Target {
    Target::all::<Pod>().within(namespace).labelled(&selector.to_string())
}

/// Replaces each pod by a later state of it, where `later` has one.
pub fn update(pods: &mut [Arc<Pod>], later: &[Arc<Pod>]) {
    for pod in pods {
        let is_later = |other: &&Arc<Pod>| other.id() == pod.id() && version(&other.metadata) > version(&pod.metadata);
        if let Some(later) = later.iter().find(is_later) {
            *pod = later.clone();
        }
    }
}

impl<'a> Kin<'a> {
    pub fn new(cluster: &'a Cluster, bell: Option<&Bell>) -> Self {
        let (selectors, backends, neighbours, vetoes, covered, forcible) = Default::default();
        Self { cluster, bell: bell.cloned(), selectors, backends, neighbours, vetoes, covered, forcible }
    }

    /// Makes the next look read again what allows an eviction.
    pub fn doubt(&mut self) {
        let long_ago = Instant::now() - 2 * BACKENDS_GOOD_FOR;
        self.backends.values_mut().for_each(|(memo, _)| memo.read = long_ago);
        self.forcible.clear();
    }

    /// Adds to `tenants`, which must have its pods, budgets and owners.
    pub async fn learn(
        &mut self,
        view: &View<'_>,
        turn: Option<&Turn>,
        tenants: &mut Tenants,
        workloads: &mut WorkloadReader<'_>,
        cached: &Cached<'_>,
        is_refused: impl Fn(&Pod, &Tenants) -> bool,
    ) -> Result<(), ApiError> {
        let sorter = view.sorter(tenants, turn);
        let going: Vec<Arc<Pod>> = tenants
            .pods
            .iter()
            .filter(|pod| sorter.fate(pod) == Fate::Evicted && !pod.is_finished())
            .cloned()
            .collect();
        self.learn_families(&going, tenants, workloads, cached.surged).await;
        tenants.webhooks = self.learn_backends(cached.webhooks, &going).await?;

        for pod in &going {
            let (exits, is_refused) = (view.exits(tenants, turn), is_refused(pod, tenants));
            if exits.needs_surge(pod, is_refused) && exits.own_veto(pod).is_none() {
                match self.veto(pod, &(cached.nodes)()).await {
                    Ok(veto) => tenants.vetoes.extend(veto.map(|veto| (pod.id().into(), veto))),
                    Err(error) => drop(tenants.unread.insert(pod.id().into(), error)),
                }
            }
            if let Some(budget) = covering(pod, &tenants.budgets).next().filter(|_| is_refused && turn.is_some()) {
                self.learn_covered(budget).await;
            }
            if let Some((_, namespaces)) =
                view.policy().force.as_ref().filter(|_| !self.forcible.contains_key(pod.home()))
            {
                let applies = workload_reader::namespace_matches(self.cluster, pod.home(), namespaces).await?;
                self.forcible.insert(pod.home().into(), applies);
            }
        }
        tenants.covered = self.covered.iter().map(|(uid, memo)| (uid.clone(), memo.value.1.clone())).collect();
        tenants.forcible =
            self.forcible.iter().filter(|(_, is)| **is).map(|(namespace, _)| namespace.clone()).collect();
        Ok(())
    }

    async fn learn_families(
        &self,
        going: &[Arc<Pod>],
        tenants: &mut Tenants,
        workloads: &mut WorkloadReader<'_>,
        surged: &[Arc<Pod>],
    ) {
        let members: Vec<_> =
            going.iter().filter_map(|pod| Some((tenants.deployment(pod)?.as_deployment_in(pod.home()), pod))).collect();
        workloads.read(members.iter().map(|(deployment, _)| deployment), Since::Ever).await;
        for (deployment, pod) in &members {
            tenants.unread.extend(workloads.failure(&deployment.uid).map(|error| (pod.id().into(), error.clone())));
            let Some(state) =
                workloads.state(&deployment.uid).filter(|_| !tenants.families.contains_key(&deployment.uid))
            else {
                continue;
            };
            if state.found == Found::Unreadable {
                continue;
            }
            let mut pods = state.pods.clone();
            let is_unlisted = |it: &&Arc<Pod>| {
                Detachment::of(it).is_some_and(|it| it.deployment.uid == deployment.uid)
                    && state.pods.iter().all(|listed| listed.id() != it.id())
            };
            pods.extend(surged.iter().filter(is_unlisted).cloned());
            [surged, &tenants.pods].into_iter().for_each(|later| update(&mut pods, later));
            tenants.families.insert(deployment.uid.clone(), Family::of(state.found.object(), pods));
        }
        if let Some(bell) = &self.bell {
            workloads
                .watch_only(|uid| tenants.families.get(uid).is_some_and(|family| family.detached().is_some()), bell);
        }
    }

    async fn veto(&mut self, pod: &Pod, nodes: &[Arc<Node>]) -> Result<Option<String>, ApiError> {
        // A node that is in its own turn takes pods again soon.
        let could_take_it = |node: &Arc<Node>| {
            node.title() != pod.spec.node_name
                && (node.is_available() || node.marked_by().is_some())
                && pod.spec.placement.admits(&node.metadata, &node.spec.taints)
        };
        if !nodes.iter().any(could_take_it) {
            return Ok(Some("its node selector, affinity and tolerations fit no other available node".into()));
        }
        if self.vetoes.get(pod.id()).is_none_or(|memo| memo.value.is_err() && memo.read.elapsed() >= RETRY) {
            let veto = self.read_neighbours(pod).await.map(|neighbours| neighbours.veto(pod));
            self.vetoes.insert(pod.id().into(), Memo::new(veto));
        }
        self.vetoes[pod.id()].value.clone()
    }

    /// They only explain a refusal, so a list that fails counts as empty.
    async fn learn_covered(&mut self, budget: &Budget) {
        let seen = version(&budget.metadata);
        let is_stale =
            self.covered.get(budget.id()).is_none_or(|memo| memo.value.0 != seen || memo.read.elapsed() > GOOD_FOR);
        if let Some(selector) = budget.spec.selector.as_ref().filter(|_| is_stale) {
            let pods = self.cluster.list(&pods_matching(budget.home(), selector)).await.unwrap_or_default();
            self.covered.insert(budget.id().into(), Memo::new((seen, pods)));
        }
    }

    async fn learn_backends(
        &mut self,
        webhooks: &[Arc<Webhooks>],
        going: &[Arc<Pod>],
    ) -> Result<Vec<Backends>, ApiError> {
        let mut services: Vec<_> = webhooks.iter().flat_map(|configuration| configuration.services()).collect();
        services.retain(|(namespace, _)| going.iter().any(|pod| pod.home() == namespace));
        services.sort();
        services.dedup();
        let mut all = Vec::new();
        for key @ (namespace, name) in &services {
            if !self.selectors.contains_key(key) {
                let found = self
                    .cluster
                    .get::<Value>(&Target::all::<Service>().within(namespace).named(name))
                    .await?
                    .unwrap_or_default();
                let labels =
                    serde_json::from_value::<LabelSelector>(json!({"matchLabels": found["spec"]["selector"]})).ok();
                let selector = labels
                    .and_then(|labels| Selector::try_from(labels).ok())
                    .filter(|selector| !selector.selects_all());
                self.selectors.insert(key.clone(), selector);
            }
            let is_here = |selector: &&Selector| {
                going.iter().any(|pod| pod.home() == namespace && selects(selector, &pod.metadata))
            };
            let Some(selector) = self.selectors[key].as_ref().filter(is_here) else { continue };
            let (service, target) = (format!("{namespace}/{name}"), pods_matching(namespace, selector));
            let is_stale = |(memo, watch): &(Memo<_>, Option<Watch<Pod>>)| {
                watch.as_ref().is_some_and(Watch::take_change) || memo.read.elapsed() > BACKENDS_GOOD_FOR
            };
            if self.backends.get(&service).is_none_or(is_stale) {
                let mut pods: Vec<Arc<Pod>> = self.cluster.list(&target).await?;
                pods.sort_by(|a, b| a.title().cmp(b.title()));
                let earlier = self.backends.remove(&service).and_then(|(_, watch)| watch);
                let watch = earlier.or_else(|| Some(Watch::start(self.cluster, &target, self.bell.as_ref()?)));
                self.backends.insert(service.clone(), (Memo::new(pods), watch));
            }
            all.push(Backends { pods: self.backends[&service].0.value.clone(), service });
        }
        self.backends.retain(|service, _| all.iter().any(|backends| backends.service == *service));
        Ok(all)
    }

    async fn read_neighbours(&mut self, pod: &Pod) -> Result<Neighbours, ApiError> {
        if self.neighbours.get(pod.home()).is_none_or(|memo| memo.read.elapsed() > GOOD_FOR) {
            let (services, policies) =
                (Target::all::<Service>().within(pod.home()), Target::all::<NetworkPolicy>().within(pod.home()));
            let (services, network_policies) =
                futures::try_join!(self.cluster.list(&services), self.cluster.list(&policies))?;
            self.neighbours
                .insert(pod.home().into(), Memo::new(Neighbours { services, network_policies, claims: Vec::new() }));
        }
        let mut claims: Vec<Value> = Vec::new();
        for claim in pod.spec.volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref()) {
            claims.extend(
                self.cluster
                    .get(&Target::all::<PersistentVolumeClaim>().within(pod.home()).named(&claim.claim_name))
                    .await?,
            );
        }
        Ok(Neighbours { claims, ..self.neighbours[pod.home()].value.clone() })
    }
}
