//! Reads workloads and their own pods, and remembers them for one turn, so that calls grow in line with pods.
//!
//! One workload's error is kept beside it, and holds up no other.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
use k8s_openapi::{
    api::core::v1::Namespace,
    apimachinery::pkg::apis::meta::v1::{LabelSelector, OwnerReference},
};
use keelson_api::workload::Workload;
use kube::{api::DynamicObject, core::Selector};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    owner_kind::OwnerKind,
    pod::Pod,
    surge::{Detachment, NameAndUid},
    workload::{self, Owner, OwnerLookup, WorkloadSnapshot},
};
use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        cache::{Cache, Cached, ChangeSignal},
        discovery::DiscoveryCache,
        meta::{Meta, selects},
    },
    readiness::{self, State, rules::Rules},
};

const AT_ONCE: usize = 8;
/// How soon a read that failed is tried again.
pub const RETRY: Duration = Duration::from_secs(1);

/// A watch that also says whether it has seen a change.
pub struct FlaggedWatch<K> {
    pub cache: Cache<K>,
    changed: Arc<AtomicBool>,
}

impl<K: Cached> FlaggedWatch<K> {
    pub fn start(cluster: &Cluster, target: &ResourceRef, signal: &ChangeSignal) -> Self {
        let (changed, signal) = (Arc::<AtomicBool>::default(), signal.clone());
        let flag = changed.clone();
        let listener = move |_: Option<(&str, &str)>| {
            flag.store(true, Ordering::Relaxed);
            signal.send_replace(());
        };
        Self { cache: Cache::watch_with(cluster, target, Arc::new(listener)), changed }
    }

    pub fn take_change(&self) -> bool {
        self.changed.swap(false, Ordering::Relaxed)
    }
}

/// On a workload's object and on its pods, where it has them.
type WorkloadWatches = (Option<FlaggedWatch<DynamicObject>>, Option<FlaggedWatch<Pod>>);

struct WorkloadEntry {
    workload: Workload,
    /// Where its object is, if that may be read.
    target: Option<ResourceRef>,
    state: WorkloadSnapshot,
    /// When the last reads of the object and of its pods began.
    object_read: Instant,
    pods_read: Instant,
    watches: Option<WorkloadWatches>,
}

/// What of a workload must have been read since some moment.
#[derive(Clone, Copy)]
pub enum Since {
    Ever,
    Pods(Instant),
    All(Instant),
}

pub struct WorkloadReader<'a> {
    cluster: &'a Cluster,
    discovery_cache: &'a DiscoveryCache,
    /// By workload UID.
    entries: BTreeMap<String, WorkloadEntry>,
    /// By the UID of a pod's controller.
    pub owners: BTreeMap<String, Owner>,
    /// By ReplicaSet UID: its own controller's.
    parents: RefCell<BTreeMap<String, Option<String>>>,
    /// By the UID of a workload or of a pod's controller.
    failures: BTreeMap<String, (Instant, ApiError)>,
}

fn workload(namespace: &str, owner: &OwnerReference) -> Workload {
    let OwnerReference { api_version, kind, name, uid, .. } = owner.clone();
    Workload { api_version, kind, namespace: namespace.into(), name, uid, ..Workload::default() }
}

fn controller_of(object: &Value) -> Option<OwnerReference> {
    let owners = Vec::<OwnerReference>::deserialize(&object["metadata"]["ownerReferences"]).ok()?;
    owners.into_iter().find(|owner| owner.controller == Some(true))
}

fn has_replica_sets(workload: &Workload) -> bool {
    OwnerKind::named(&workload.api_version, &workload.kind).is_some()
}

/// Where its pods are among others, if it can have any.
fn pods_target(workload: &Workload, found: &OwnerLookup) -> Option<ResourceRef> {
    let beside = ResourceRef::all::<Pod>().within(&workload.namespace);
    let selector = found.object().filter(|_| workload::is_built_in(workload) || has_replica_sets(workload));
    let selector = selector.map(|object| &object["spec"]["selector"]);
    let selector = selector.and_then(|it| Selector::try_from(LabelSelector::deserialize(it).ok()?).ok());
    let has_pods = *found != OwnerLookup::Gone && !workload::is_daemon_set(workload);
    has_pods.then(|| selector.map_or(beside.clone(), |selector| beside.labelled(&selector.to_string())))
}

impl<'a> WorkloadReader<'a> {
    pub fn new(cluster: &'a Cluster, discovery_cache: &'a DiscoveryCache) -> Self {
        let (entries, owners, parents, failures) = Default::default();
        Self { cluster, discovery_cache, entries, owners, parents, failures }
    }

    pub fn state(&self, uid: &str) -> Option<&WorkloadSnapshot> {
        self.entries.get(uid).map(|entry| &entry.state)
    }

    pub fn failure(&self, uid: &str) -> Option<&ApiError> {
        self.failures.get(uid).map(|(_, error)| error)
    }

    pub fn result(&self, uid: &str) -> Result<Option<&WorkloadSnapshot>, ApiError> {
        self.failure(uid).map_or(Ok(self.state(uid)), |error| Err(error.clone()))
    }

    pub fn is_watched(&self, uid: &str) -> bool {
        self.entries.get(uid).is_some_and(|entry| entry.watches.is_some())
    }

    fn failed_just_now(&self, uid: &str) -> bool {
        self.failures.get(uid).is_some_and(|(at, _)| at.elapsed() < RETRY)
    }

    fn keep<T>(&mut self, uid: &str, result: Result<T, ApiError>) -> Option<T> {
        self.failures.remove(uid);
        result.map_err(|error| self.failures.insert(uid.into(), (Instant::now(), error))).ok()
    }

    async fn look_up(&self, workload: &Workload) -> Result<(Option<ResourceRef>, OwnerLookup), ApiError> {
        let kind = if workload::is_built_in(workload) {
            Some(ResourceRef::new(&workload.api_version, &format!("{}s", workload.kind.to_lowercase())))
        } else {
            let discovery = self
                .discovery_cache
                .ensure_kinds([(workload.api_version.as_str(), workload.kind.as_str())].into_iter())
                .await?;
            let kind = discovery
                .any_version(&ResourceRef::new(&workload.api_version, "").group, &workload.kind)
                .ok()
                .flatten();
            kind.map(|kind| kind.within(&workload.namespace))
        };
        let Some(target) = kind.map(|kind| kind.within(&workload.namespace).named(&workload.name)) else {
            return Ok((None, OwnerLookup::Unreadable));
        };
        // Without these, a Deployment's last pod would be evicted with no surge.
        let is_required = workload::is_built_in(workload) && ["Deployment", "ReplicaSet"].contains(&&*workload.kind);
        let mut object = match self.cluster.get::<Value>(&target).await {
            Err(error) if !is_required && (error.lacks_right() || error.code() == 404) => {
                return Ok((None, OwnerLookup::Unreadable));
            }
            object => object?,
        };
        object.iter_mut().for_each(|object| object["metadata"]["managedFields"] = Value::Null);
        let found = OwnerLookup::of(&workload.uid, object);
        if workload.kind == "ReplicaSet" {
            self.parents
                .borrow_mut()
                .insert(workload.uid.clone(), found.object().and_then(controller_of).map(|it| it.uid));
        }
        Ok((Some(target), found))
    }

    /// A selector proves nothing: another workload's pods may match it too.
    async fn own_pods(&self, of: &Workload, selected: Vec<Arc<Pod>>) -> Result<Vec<Arc<Pod>>, ApiError> {
        let mut own = Vec::new();
        for pod in selected {
            let replica_set = pod.controller().filter(|it| it.kind == "ReplicaSet" && has_replica_sets(of));
            if let Some(unknown) = replica_set.filter(|it| !self.parents.borrow().contains_key(&it.uid)) {
                self.look_up(&workload(pod.namespace(), unknown)).await?;
            }
            let parent = replica_set.and_then(|it| self.parents.borrow().get(&it.uid).cloned()).flatten();
            let owner = parent
                .or_else(|| Some(pod.controller()?.uid.clone()))
                .or_else(|| Some(Detachment::of(&pod)?.deployment.uid));
            own.extend((owner.as_ref() == Some(&of.uid)).then_some(pod));
        }
        Ok(own)
    }

    async fn entry(
        &self,
        workload: &Workload,
        known: Option<(Option<ResourceRef>, OwnerLookup, Instant)>,
    ) -> Result<WorkloadEntry, ApiError> {
        let pods_read = Instant::now();
        let (target, found, object_read) = match known {
            Some(known) => known,
            None => self.look_up(workload).await.map(|(target, found)| (target, found, pods_read))?,
        };
        let pods = match pods_target(workload, &found) {
            Some(target) => self.own_pods(workload, self.cluster.list(&target).await?).await?,
            None => Vec::new(),
        };
        let state = WorkloadSnapshot { found, pods };
        Ok(WorkloadEntry { workload: workload.clone(), target, state, object_read, pods_read, watches: None })
    }

    fn store(&mut self, mut entry: WorkloadEntry) {
        entry.watches = self.entries.remove(&entry.workload.uid).and_then(|earlier| earlier.watches);
        self.entries.insert(entry.workload.uid.clone(), entry);
    }

    /// Returns whether any of them had to be read.
    pub async fn read(&mut self, workloads: impl IntoIterator<Item = &Workload>, since: Since) -> bool {
        let is_due = |workload: &&Workload| match (self.entries.get(&workload.uid), since) {
            _ if self.failure(&workload.uid).is_some() => !self.failed_just_now(&workload.uid),
            (None, _) => true,
            (Some(_), Since::Ever) => false,
            (Some(entry), Since::Pods(moment)) => entry.pods_read < moment,
            (Some(entry), Since::All(moment)) => entry.object_read.min(entry.pods_read) < moment,
        };
        let due = BTreeMap::from_iter(workloads.into_iter().filter(is_due).map(|workload| (&workload.uid, workload)));
        for batch in Vec::from_iter(due.values()).chunks(AT_ONCE) {
            let known = |workload: &Workload| {
                let entry = self.entries.get(&workload.uid).filter(|_| matches!(since, Since::Pods(_)))?;
                Some((entry.target.clone(), entry.state.found.clone(), entry.object_read))
            };
            let entries = join_all(batch.iter().map(|workload| self.entry(workload, known(workload)))).await;
            for (workload, entry) in batch.iter().zip(entries) {
                self.keep(&workload.uid, entry).into_iter().for_each(|entry| self.store(entry));
            }
        }
        !due.is_empty()
    }

    /// Each watch takes a connection, so only the workloads that a turn waits for have any.
    pub fn watch_only(&mut self, is_awaited: impl Fn(&str) -> bool, signal: &ChangeSignal) {
        for (uid, entry) in &mut self.entries {
            if !is_awaited(uid) {
                entry.watches = None;
            } else if entry.watches.is_none() {
                let pods = pods_target(&entry.workload, &entry.state.found);
                entry.watches = Some((
                    entry.target.as_ref().map(|target| FlaggedWatch::start(self.cluster, target, signal)),
                    pods.map(|target| FlaggedWatch::start(self.cluster, &target, signal)),
                ));
            }
        }
    }

    /// Takes in what the watches have seen. While one is broken, each of its retries becomes a read.
    pub async fn follow_watches(&mut self) {
        let (mut selected, mut broken) = (Vec::new(), Vec::new());
        for entry in self.entries.values_mut() {
            let Some((object, pods)) = &entry.watches else { continue };
            let (object, pods) =
                (object.as_ref().filter(|it| it.take_change()), pods.as_ref().filter(|it| it.take_change()));
            if object.is_some_and(|it| !it.cache.is_current()) || pods.is_some_and(|it| !it.cache.is_current()) {
                broken.push(entry.workload.clone());
                continue;
            }
            if let Some(object) = object {
                entry.state.found =
                    OwnerLookup::of(&entry.workload.uid, object.cache.all().pop().map(|object| json!(object)));
            }
            selected.extend(pods.map(|pods| (entry.workload.clone(), pods.cache.all())));
        }
        for (workload, selected) in selected {
            let pods = self.own_pods(&workload, selected).await;
            if let Some((pods, entry)) = self.keep(&workload.uid, pods).zip(self.entries.get_mut(&workload.uid)) {
                entry.state.pods = pods;
            }
        }
        self.read(&broken, Since::All(Instant::now())).await;
    }

    async fn resolve(
        &self,
        pod: &Pod,
        controller: &OwnerReference,
        counted: &Selector,
        rules: &Rules,
    ) -> Result<(Owner, Option<WorkloadEntry>), ApiError> {
        // Work that runs to completion is not expected back, whatever its kind.
        if matches!(pod.spec.restart_policy.as_str(), "Never" | "OnFailure") || controller.kind == "Node" {
            return Ok(Default::default());
        }
        let (mut subject, mut pinned, mut entry) = (workload(pod.namespace(), controller), false, None);
        // A detached pod's controller is a Deployment that is known already.
        if self.state(&subject.uid).is_none() {
            let (began, mut seen) = (Instant::now(), self.look_up(&subject).await?);
            pinned = seen.1.object().is_some_and(|object| object["spec"]["template"]["spec"]["nodeName"].is_string());
            if let Some(parent) = seen.1.object().and_then(controller_of).filter(|parent| parent.kind == "Deployment") {
                let parent = workload(pod.namespace(), &parent);
                if let readable @ (Some(_), _) = self.look_up(&parent).await? {
                    (subject, seen) = (parent, readable);
                }
            }
            entry = Some(self.entry(&subject, Some((seen.0, seen.1, began))).await?);
        }
        let state = &entry.as_ref().unwrap_or_else(|| &self.entries[&subject.uid]).state;
        let serving = || state.pods.iter().filter(|pod| pod.is_serving());
        let (gone, is_built_in) = (state.found == OwnerLookup::Gone, workload::is_built_in(&subject));
        subject.ready = if workload::is_daemon_set(&subject) { 1 } else { serving().count() as i64 };
        subject.was_ready =
            !is_built_in && state.found.object().is_some_and(|it| readiness::judge(it, rules).state == State::Ready);
        subject.min_ready_seconds = state.min_ready_seconds();
        let is_deployment = !gone && is_built_in && subject.kind == "Deployment";
        let is_only_here = serving().map(|other| other.spec.node_name == pod.spec.node_name).reduce(|a, b| a && b);
        let counts = !gone && namespace_matches(self.cluster, pod.namespace(), counted).await?;
        let owner = Owner {
            deployment: is_deployment.then(|| NameAndUid { name: subject.name.clone(), uid: subject.uid.clone() }),
            only_here: (is_only_here == Some(true)).then(|| subject.to_string()),
            workload: counts.then_some(subject),
            gone,
            pinned,
        };
        Ok((owner, entry))
    }

    /// Adds to `owners` the controllers of these pods that are not known yet.
    pub async fn resolve_new(&mut self, pods: &[Arc<Pod>], counted: &Selector, rules: &Rules) {
        let controllers =
            pods.iter().filter_map(|pod| pod.controller().map(|controller| (&controller.uid, (pod, controller))));
        let new: BTreeMap<_, _> =
            controllers.filter(|(uid, _)| !self.owners.contains_key(*uid) && !self.failed_just_now(uid)).collect();
        for batch in Vec::from_iter(new).chunks(AT_ONCE) {
            let resolved =
                join_all(batch.iter().map(|(_, (pod, controller))| self.resolve(pod, controller, counted, rules)))
                    .await;
            for ((uid, _), resolved) in batch.iter().zip(resolved) {
                let Some((owner, entry)) = self.keep(uid, resolved) else { continue };
                self.owners.insert((*uid).clone(), owner);
                entry.into_iter().for_each(|entry| self.store(entry));
            }
        }
    }
}

pub async fn namespace_matches(cluster: &Cluster, namespace: &str, counted: &Selector) -> Result<bool, ApiError> {
    if counted.selects_all() {
        return Ok(true);
    }
    let namespace = cluster.get::<DynamicObject>(&ResourceRef::all::<Namespace>().named(namespace)).await?;
    Ok(namespace.is_some_and(|namespace| selects(counted, &namespace.metadata)))
}
