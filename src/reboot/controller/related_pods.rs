//! Reads what decides how a node's pods may leave: their Deployments' other pods, webhooks' backends, and what forbids a surge.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Service;
use keelson_api::node_reboot::Turn;
use kube::core::Selector;
use tokio::time::Instant;

use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        cache::ChangeSignal,
        meta::{Meta, selects, version},
    },
    disruption::{
        constraint_reader,
        constraints::SurgeConstraints,
        deployment::DeploymentPods,
        owner_kind::OwnerKind,
        pdb::{Pdb, covering},
        pod::Pod,
        surge::Detachment,
        workload::OwnerLookup,
        workload_reader::{self, FlaggedWatch, RETRY, Since, WorkloadReader},
    },
    reboot::{
        drain::{filter::PodAction, workloads::WebhookBackends},
        model::objects::{Node, Webhooks},
        turn::{NodeView, NodeWorkloads},
    },
};

const BACKENDS_GOOD_FOR: Duration = Duration::from_secs(1);
/// For what rarely changes, or only goes into a message.
const GOOD_FOR: Duration = Duration::from_secs(8);

type Pods = Vec<Arc<Pod>>;

/// Something that was read, and when.
struct Fetched<T> {
    value: T,
    read: Instant,
}

impl<T> Fetched<T> {
    fn new(value: T) -> Self {
        Self { value, read: Instant::now() }
    }
}

/// What the caller knows of the rest of the cluster.
pub struct CachedObjects<'a> {
    pub webhooks: &'a [Arc<Webhooks>],
    pub nodes: &'a dyn Fn() -> Vec<Arc<Node>>,
    /// Every detached pod, with this process's own writes.
    pub surged: &'a [Arc<Pod>],
}

pub struct RelatedPods<'a> {
    cluster: &'a Cluster,
    /// Sent when something that a drain waits for has changed. Without it nothing is watched.
    signal: Option<ChangeSignal>,
    /// The selector of each webhook's Service, by namespace and name.
    selectors: BTreeMap<(String, String), Option<Selector>>,
    backends: BTreeMap<String, (Fetched<Pods>, Option<FlaggedWatch<Pod>>)>,
    /// By namespace, and without claims.
    constraints: BTreeMap<String, Fetched<SurgeConstraints>>,
    /// By pod UID.
    vetoes: BTreeMap<String, Fetched<Result<Option<String>, ApiError>>>,
    /// By budget UID, with the budget's version.
    covered: BTreeMap<String, Fetched<(u64, Pods)>>,
    forcible: BTreeMap<String, bool>,
}

fn pods_matching(namespace: &str, selector: &Selector) -> ResourceRef {
    ResourceRef::all::<Pod>().within(namespace).labelled(&selector.to_string())
}

/// Replaces each pod by a later state of it, where `later` has one.
pub fn update(pods: &mut [Arc<Pod>], later: &[Arc<Pod>]) {
    for pod in pods {
        let is_later =
            |other: &&Arc<Pod>| other.uid() == pod.uid() && version(&other.metadata) > version(&pod.metadata);
        if let Some(later) = later.iter().find(is_later) {
            *pod = later.clone();
        }
    }
}

impl<'a> RelatedPods<'a> {
    pub fn new(cluster: &'a Cluster, signal: Option<&ChangeSignal>) -> Self {
        let (selectors, backends, constraints, vetoes, covered, forcible) = Default::default();
        Self { cluster, signal: signal.cloned(), selectors, backends, constraints, vetoes, covered, forcible }
    }

    /// Makes the next pass read again what allows an eviction.
    pub fn invalidate(&mut self) {
        let long_ago = Instant::now() - 2 * BACKENDS_GOOD_FOR;
        self.backends.values_mut().for_each(|(fetched, _)| fetched.read = long_ago);
        self.forcible.clear();
    }

    /// Adds to `workloads`, which must have its pods, budgets and owners.
    pub async fn load(
        &mut self,
        view: &NodeView<'_>,
        turn: Option<&Turn>,
        workloads: &mut NodeWorkloads,
        reader: &mut WorkloadReader<'_>,
        cached: &CachedObjects<'_>,
        is_refused: impl Fn(&Pod, &NodeWorkloads) -> bool,
    ) -> Result<(), ApiError> {
        let filter = view.filter(workloads, turn);
        let going: Vec<Arc<Pod>> = workloads
            .pods
            .iter()
            .filter(|pod| filter.action(pod) == PodAction::Evicted && !pod.is_finished())
            .cloned()
            .collect();
        self.load_deployments(&going, workloads, reader, cached.surged).await;
        workloads.webhooks = self.load_backends(cached.webhooks, &going).await?;

        for pod in &going {
            let (picker, is_refused) = (view.picker(workloads, turn), is_refused(pod, workloads));
            if picker.needs_surge(pod, is_refused) && picker.own_veto(pod).is_none() {
                match self.veto(pod, &(cached.nodes)()).await {
                    Ok(veto) => workloads.vetoes.extend(veto.map(|veto| (pod.uid().into(), veto))),
                    Err(error) => drop(workloads.unread.insert(pod.uid().into(), error)),
                }
            }
            if let Some(pdb) = covering(pod, &workloads.pdbs).next().filter(|_| is_refused && turn.is_some()) {
                self.load_covered(pdb).await;
            }
            if let Some((_, namespaces)) =
                view.policy().force.as_ref().filter(|_| !self.forcible.contains_key(pod.namespace()))
            {
                let applies = workload_reader::namespace_matches(self.cluster, pod.namespace(), namespaces).await?;
                self.forcible.insert(pod.namespace().into(), applies);
            }
        }
        workloads.covered = self.covered.iter().map(|(uid, fetched)| (uid.clone(), fetched.value.1.clone())).collect();
        workloads.forcible =
            self.forcible.iter().filter(|(_, is)| **is).map(|(namespace, _)| namespace.clone()).collect();
        Ok(())
    }

    async fn load_deployments(
        &self,
        going: &[Arc<Pod>],
        workloads: &mut NodeWorkloads,
        reader: &mut WorkloadReader<'_>,
        surged: &[Arc<Pod>],
    ) {
        let members: Vec<_> = going
            .iter()
            .filter_map(|pod| {
                Some((workloads.deployment(pod)?.as_workload(OwnerKind::Deployment, pod.namespace()), pod))
            })
            .collect();
        reader.read(members.iter().map(|(deployment, _)| deployment), Since::Ever).await;
        for (deployment, pod) in &members {
            workloads.unread.extend(reader.failure(&deployment.uid).map(|error| (pod.uid().into(), error.clone())));
            let Some(state) =
                reader.state(&deployment.uid).filter(|_| !workloads.deployments.contains_key(&deployment.uid))
            else {
                continue;
            };
            if state.found == OwnerLookup::Unreadable {
                continue;
            }
            let mut pods = state.pods.clone();
            let is_unlisted = |it: &&Arc<Pod>| {
                Detachment::of(it).is_some_and(|it| it.deployment.uid == deployment.uid)
                    && state.pods.iter().all(|listed| listed.uid() != it.uid())
            };
            pods.extend(surged.iter().filter(is_unlisted).cloned());
            [surged, &workloads.pods].into_iter().for_each(|later| update(&mut pods, later));
            workloads.deployments.insert(deployment.uid.clone(), DeploymentPods::of(state.found.object(), pods));
        }
        if let Some(signal) = &self.signal {
            reader.watch_only(
                |uid| {
                    workloads.deployments.get(uid).is_some_and(|deployment_pods| deployment_pods.detached().is_some())
                },
                signal,
            );
        }
    }

    async fn veto(&mut self, pod: &Pod, nodes: &[Arc<Node>]) -> Result<Option<String>, ApiError> {
        // A node that is in its own turn takes pods again soon.
        let could_take_it = |node: &Arc<Node>| {
            node.name() != pod.spec.node_name
                && (node.is_available() || node.marked_by().is_some())
                && pod.spec.placement.admits(&node.metadata, &node.spec.taints)
        };
        if !nodes.iter().any(could_take_it) {
            return Ok(Some("its node selector, affinity and tolerations fit no other available node".into()));
        }
        if self.vetoes.get(pod.uid()).is_none_or(|fetched| fetched.value.is_err() && fetched.read.elapsed() >= RETRY) {
            let constraints = self.read_constraints(pod).await;
            let veto = constraints.map(|it| it.veto(pod, OwnerKind::Deployment).map(|veto| veto.to_string()));
            self.vetoes.insert(pod.uid().into(), Fetched::new(veto));
        }
        self.vetoes[pod.uid()].value.clone()
    }

    /// They only explain a refusal, so a list that fails counts as empty.
    async fn load_covered(&mut self, pdb: &Pdb) {
        let seen = version(&pdb.metadata);
        let is_stale = self
            .covered
            .get(pdb.uid())
            .is_none_or(|fetched| fetched.value.0 != seen || fetched.read.elapsed() > GOOD_FOR);
        if let Some(selector) = pdb.spec.selector.as_ref().filter(|_| is_stale) {
            let pods = self.cluster.list(&pods_matching(pdb.namespace(), selector)).await.unwrap_or_default();
            self.covered.insert(pdb.uid().into(), Fetched::new((seen, pods)));
        }
    }

    async fn load_backends(
        &mut self,
        webhooks: &[Arc<Webhooks>],
        going: &[Arc<Pod>],
    ) -> Result<Vec<WebhookBackends>, ApiError> {
        let mut services: Vec<_> = webhooks.iter().flat_map(|configuration| configuration.services()).collect();
        services.retain(|(namespace, _)| going.iter().any(|pod| pod.namespace() == namespace));
        services.sort();
        services.dedup();
        let mut all = Vec::new();
        for key @ (namespace, name) in &services {
            if !self.selectors.contains_key(key) {
                let service =
                    self.cluster.get::<Service>(&ResourceRef::all::<Service>().within(namespace).named(name)).await?;
                let labels = service.and_then(|service| service.spec?.selector);
                let selector = labels.map(Selector::from_iter).filter(|selector| !selector.selects_all());
                self.selectors.insert(key.clone(), selector);
            }
            let is_here = |selector: &&Selector| {
                going.iter().any(|pod| pod.namespace() == namespace && selects(selector, &pod.metadata))
            };
            let Some(selector) = self.selectors[key].as_ref().filter(is_here) else { continue };
            let (service, target) = (format!("{namespace}/{name}"), pods_matching(namespace, selector));
            let is_stale = |(fetched, watch): &(Fetched<_>, Option<FlaggedWatch<Pod>>)| {
                watch.as_ref().is_some_and(FlaggedWatch::take_change) || fetched.read.elapsed() > BACKENDS_GOOD_FOR
            };
            if self.backends.get(&service).is_none_or(is_stale) {
                let mut pods: Vec<Arc<Pod>> = self.cluster.list(&target).await?;
                pods.sort_by(|a, b| a.name().cmp(b.name()));
                let earlier = self.backends.remove(&service).and_then(|(_, watch)| watch);
                let watch = earlier.or_else(|| Some(FlaggedWatch::start(self.cluster, &target, self.signal.as_ref()?)));
                self.backends.insert(service.clone(), (Fetched::new(pods), watch));
            }
            all.push(WebhookBackends { pods: self.backends[&service].0.value.clone(), service });
        }
        self.backends.retain(|service, _| all.iter().any(|backends| backends.service == *service));
        Ok(all)
    }

    async fn read_constraints(&mut self, pod: &Pod) -> Result<SurgeConstraints, ApiError> {
        if self.constraints.get(pod.namespace()).is_none_or(|fetched| fetched.read.elapsed() > GOOD_FOR) {
            let constraints = constraint_reader::of_namespace(self.cluster, pod.namespace()).await?;
            self.constraints.insert(pod.namespace().into(), Fetched::new(constraints));
        }
        let claims = constraint_reader::claims(self.cluster, pod).await?;
        Ok(SurgeConstraints { claims, ..self.constraints[pod.namespace()].value.clone() })
    }
}
