//! Reads what decides how a node's pods may leave: their Deployments' other pods, webhooks' backends, and neighbours.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, ReplicaSet},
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
    objects::{Pod, Webhooks},
    owners,
    pods::Fate,
    surge::{Detachment, Family, Named, Neighbours},
    turn::{Tenants, View},
};
use crate::{
    api::node_reboot::Turn,
    cluster::{
        ApiError, Cluster, Target,
        cache::{Bell, Cache},
        stored::{Stored, selects},
    },
};

const GOOD_FOR: Duration = Duration::from_secs(1);
const AT_ONCE: usize = 8;

/// Something that was read, and a watch on the pods that would change it.
struct Memo<T> {
    value: T,
    read: Instant,
    watch: Option<(Cache<Pod>, Arc<AtomicBool>)>,
}

impl<T> Memo<T> {
    fn is_stale(&self) -> bool {
        self.read.elapsed() > GOOD_FOR
            || self.watch.as_ref().is_some_and(|(_, changed)| changed.swap(false, Ordering::Relaxed))
    }
}

pub struct Kin<'a> {
    cluster: &'a Cluster,
    /// Rung when something that a drain waits for has changed. Without it nothing is watched.
    bell: Option<Bell>,
    families: BTreeMap<String, Memo<Family>>,
    /// The selector of each webhook's Service, by namespace and name.
    selectors: BTreeMap<(String, String), Option<Selector>>,
    backends: BTreeMap<String, Memo<Vec<Arc<Pod>>>>,
    vetoes: BTreeMap<String, Option<String>>,
    forcible: BTreeMap<String, bool>,
}

fn pods_matching(namespace: &str, selector: &Selector) -> Target {
    Target::all::<Pod>().within(namespace).labelled(&selector.to_string())
}

fn is_alive(object: &Value, named: &Named) -> bool {
    object["metadata"]["uid"] == named.uid && object["metadata"]["deletionTimestamp"].is_null()
}

/// The pod's family, and where its pods are listed.
pub async fn read_family(
    cluster: &Cluster,
    pod: &Pod,
    deployment: &Named,
) -> Result<(Family, Option<Target>), ApiError> {
    let read = async |kind: Target, named: &Named| {
        let object = cluster.get::<Value>(&kind.within(pod.home()).named(&named.name)).await?;
        Ok::<_, ApiError>(object.filter(|object| is_alive(object, named)))
    };
    let object = read(Target::all::<Deployment>(), deployment).await?.unwrap_or_default();
    let selector = serde_json::from_value::<LabelSelector>(object["spec"]["selector"].clone()).ok();
    let target = selector
        .and_then(|selector| Selector::try_from(selector).ok())
        .map(|selector| pods_matching(pod.home(), &selector));
    let mut family = match &target {
        Some(target) => Family::of(&object, cluster.list(target).await?),
        None => Family::default(),
    };
    if let Some(detachment) = Detachment::of(pod) {
        family.replica_set_is_gone = read(Target::all::<ReplicaSet>(), &detachment.replica_set).await?.is_none();
    }
    Ok((family, target))
}

impl<'a> Kin<'a> {
    pub fn new(cluster: &'a Cluster, bell: Option<&Bell>) -> Self {
        let (families, selectors, backends, vetoes, forcible) = Default::default();
        Self { cluster, bell: bell.cloned(), families, selectors, backends, vetoes, forcible }
    }

    /// Makes the next look read everything again.
    pub fn doubt(&mut self) {
        let long_ago = Instant::now() - 2 * GOOD_FOR;
        self.families.values_mut().for_each(|memo| memo.read = long_ago);
        self.backends.values_mut().for_each(|memo| memo.read = long_ago);
        self.forcible.clear();
    }

    fn memo<T>(&self, value: T, earlier: Option<Memo<T>>, watched: Option<&Target>) -> Memo<T> {
        let start = |(target, bell): (&Target, &Bell)| {
            let (changed, bell) = (Arc::<AtomicBool>::default(), bell.clone());
            let flag = changed.clone();
            let listener = move |_: Option<(&str, &str)>| {
                flag.store(true, Ordering::Relaxed);
                bell.send_replace(());
            };
            (Cache::watch_with(self.cluster, target, Arc::new(listener)), changed)
        };
        let watch = watched
            .zip(self.bell.as_ref())
            .map(|to_watch| earlier.and_then(|memo| memo.watch).unwrap_or_else(|| start(to_watch)));
        Memo { value, read: Instant::now(), watch }
    }

    /// Adds to `tenants`, which must have its pods, budgets and owners.
    pub async fn learn(
        &mut self,
        view: &View<'_>,
        turn: Option<&Turn>,
        tenants: &mut Tenants,
        webhooks: &[Arc<Webhooks>],
        is_refused: impl Fn(&Pod, &Tenants) -> bool,
    ) -> Result<(), ApiError> {
        let exits = view.exits(tenants, turn);
        let going: Vec<Arc<Pod>> = tenants
            .pods
            .iter()
            .filter(|pod| exits.sorter.fate(pod) == Fate::Evicted && !pod.is_finished())
            .cloned()
            .collect();
        let mut members: Vec<_> = going.iter().filter_map(|pod| Some((exits.deployment(pod)?, pod))).collect();
        // A detached pod stands for its family, since its ReplicaSet must be read too.
        members.sort_by_key(|(deployment, pod)| (deployment.uid.clone(), Detachment::of(pod).is_none()));
        members.dedup_by(|a, b| a.0 == b.0);
        self.learn_families(&members).await?;
        tenants.families = self.families.iter().map(|(uid, memo)| (uid.clone(), memo.value.clone())).collect();
        tenants.webhooks = self.learn_backends(webhooks, &going).await?;

        let exits = view.exits(tenants, turn);
        for pod in &going {
            let is_candidate = exits.needs_surge(pod, is_refused(pod, tenants)) && exits.own_veto(pod).is_none();
            if is_candidate && !self.vetoes.contains_key(pod.id()) {
                self.vetoes.insert(pod.id().into(), self.read_neighbours(pod).await?.veto(pod));
            }
            if let Some((_, namespaces)) =
                view.policy().force.as_ref().filter(|_| !self.forcible.contains_key(pod.home()))
            {
                self.forcible
                    .insert(pod.home().into(), owners::namespace_matches(self.cluster, pod.home(), namespaces).await?);
            }
        }
        tenants.vetoes = self.vetoes.clone();
        tenants.forcible =
            self.forcible.iter().filter(|(_, is)| **is).map(|(namespace, _)| namespace.clone()).collect();
        Ok(())
    }

    async fn learn_families(&mut self, members: &[(Named, &Arc<Pod>)]) -> Result<(), ApiError> {
        self.families.retain(|uid, _| members.iter().any(|(deployment, _)| deployment.uid == *uid));
        let is_stale = |(deployment, pod): &&(Named, &Arc<Pod>)| {
            self.families
                .get(&deployment.uid)
                .is_none_or(|memo| memo.is_stale() || (memo.watch.is_none() && Detachment::of(pod).is_some()))
        };
        for batch in Vec::from_iter(members.iter().filter(is_stale)).chunks(AT_ONCE) {
            let read = batch.iter().map(|(deployment, pod)| read_family(self.cluster, pod, deployment));
            for ((deployment, _), (family, target)) in batch.iter().zip(futures::future::try_join_all(read).await?) {
                let (earlier, watched) =
                    (self.families.remove(&deployment.uid), target.filter(|_| family.detached().is_some()));
                self.families.insert(deployment.uid.clone(), self.memo(family, earlier, watched.as_ref()));
            }
        }
        Ok(())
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
            if self.backends.get(&service).is_none_or(Memo::is_stale) {
                let mut pods: Vec<Arc<Pod>> = self.cluster.list(&target).await?;
                pods.sort_by(|a, b| a.title().cmp(b.title()));
                let earlier = self.backends.remove(&service);
                self.backends.insert(service.clone(), self.memo(pods, earlier, Some(&target)));
            }
            all.push(Backends { pods: self.backends[&service].value.clone(), service });
        }
        self.backends.retain(|service, _| all.iter().any(|backends| backends.service == *service));
        Ok(all)
    }

    async fn read_neighbours(&self, pod: &Pod) -> Result<Neighbours, ApiError> {
        let (services, policies) =
            (Target::all::<Service>().within(pod.home()), Target::all::<NetworkPolicy>().within(pod.home()));
        let (services, network_policies) =
            futures::try_join!(self.cluster.list(&services), self.cluster.list(&policies))?;
        let mut claims: Vec<Value> = Vec::new();
        for claim in pod.spec.volumes.iter().filter_map(|volume| volume.persistent_volume_claim.as_ref()) {
            claims.extend(
                self.cluster
                    .get(&Target::all::<PersistentVolumeClaim>().within(pod.home()).named(&claim.claim_name))
                    .await?,
            );
        }
        Ok(Neighbours { services, network_policies, claims })
    }
}
