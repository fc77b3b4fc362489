//! What a Bundle watches, and whether those watches have seen a change.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use keelson_api::{
    bundle::{Drift, Observed},
    inventory::{Entry, Key},
    marks,
};
use kube::core::{ParseExpressionError, Selector};

use super::session::{EarlyExit, Reconciler};
use crate::{
    bundle::{
        concurrency::offload,
        dirty_set::key_of,
        engine::{ObjectAction, ObjectResult, Waiting},
        hook,
        reason::BundleReason,
        set_id::SetId,
        set_state::SetState,
        sources,
        status::BundleState,
        watches::{Subscription, WatchedObject},
    },
    cluster::{
        Cluster, ResourceRef,
        answer::TOO_LARGE,
        discovery::{Discovery, DiscoveryError, Kind},
    },
    readiness::State,
};

/// Everything that any set has applied of this kind, in this namespace.
pub fn applied_watch(kind: &Kind, namespace: &str) -> ResourceRef {
    kind.within(namespace).labelled(marks::SET)
}

pub fn kind_of<'a>(discovery: &'a Discovery, entry: &Entry) -> Option<&'a Kind> {
    discovery
        .find(&entry.api_version, &entry.kind)
        .ok()
        .or_else(|| discovery.any_version(&entry.key().group, &entry.kind).ok()?)
}

/// Why an entry of `spec.observe` cannot be watched.
#[derive(Debug, thiserror::Error)]
pub enum ObserveError {
    #[error(transparent)]
    Kind(#[from] DiscoveryError),
    #[error(transparent)]
    Selector(#[from] ParseExpressionError),
}

pub fn observed_watch<'a>(
    discovery: &'a Discovery,
    observed: &Observed,
    namespace: &str,
) -> Result<(&'a Kind, ResourceRef), ObserveError> {
    let kind = discovery.find(&observed.api_version, &observed.kind)?;
    let all = kind.within(observed.namespace.as_deref().unwrap_or(namespace));
    let selector = Selector::try_from(observed.selector.clone().unwrap_or_default())?;
    Ok((
        kind,
        observed
            .name
            .as_ref()
            .map_or_else(|| all.clone().labelled(&selector.to_string()), |name| all.clone().named(name)),
    ))
}

impl Reconciler<'_> {
    /// Starts the watches that are needed now, and stops the others.
    pub(super) async fn subscribe(&mut self, cluster: &Cluster) -> Result<(), EarlyExit> {
        let (spec, namespace) = (&self.bundle.spec, self.namespace());
        let kinds = spec.observe.iter().map(|observed| (observed.api_version.as_str(), observed.kind.as_str()));
        let discovery = self.shared.discovery_cache.ensure_kinds(kinds).await?;
        let mut wanted: BTreeMap<ResourceRef, BTreeSet<Option<String>>> = BTreeMap::new();
        let observed =
            spec.observe.iter().filter_map(|observed| Some(observed_watch(&discovery, observed, &namespace).ok()?.1));
        for target in spec.sources.iter().map(|source| sources::target(source, &namespace)).chain(observed) {
            wanted.entry(target).or_default().insert(None);
        }
        for entry in &self.status.inventory {
            if let Some(kind) = kind_of(&discovery, entry) {
                wanted.entry(applied_watch(kind, &entry.namespace)).or_default().insert(Some(entry.name.clone()));
            }
        }
        let session = &mut *self.session;
        session.subscriptions.retain(|target, _| wanted.contains_key(target));
        for (target, names) in wanted {
            let start = |target: &ResourceRef| {
                self.shared.watches.subscribe(cluster, &key_of(&self.bundle), &session.account, target)
            };
            session.subscriptions.entry(target).or_insert_with_key(start).follow(names);
        }
        Ok(())
    }

    pub(super) fn watch(&self, target: &ResourceRef) -> Result<&Subscription, EarlyExit> {
        let subscription = self.session.subscriptions.get(target).ok_or(EarlyExit::Loading)?;
        match subscription.cache().error() {
            Some(error) if error.code() == TOO_LARGE => {
                Err(EarlyExit::Report(BundleState::Stalled(BundleReason::TooLarge, error.to_string())))
            }
            Some(error) if matches!(error.code(), 400..=404) => {
                Err(EarlyExit::Report(BundleState::Stalled(BundleReason::CannotWatch, error.to_string())))
            }
            _ if subscription.cache().is_current() => Ok(subscription),
            _ => Err(EarlyExit::Loading),
        }
    }

    pub(super) fn sources(&self) -> Result<Vec<Arc<WatchedObject>>, EarlyExit> {
        let read = |source| {
            let missing = || {
                BundleState::Stalled(
                    BundleReason::SourceNotFound,
                    format!("{} does not exist; nothing is applied or pruned until it does", sources::label(source)),
                )
            };
            self.watch(&sources::target(source, &self.namespace()))?
                .cache()
                .all()
                .pop()
                .ok_or_else(|| EarlyExit::Report(missing()))
        };
        self.bundle.spec.sources.iter().map(read).collect()
    }

    fn subscription_of(&self, entry: &Entry) -> Option<&Subscription> {
        let discovery = self.shared.discovery_cache.cached()?;
        self.session.subscriptions.get(&applied_watch(kind_of(&discovery, entry)?, &entry.namespace))
    }

    /// Whether an applied object differs from how the last run left it, in a way that no run has seen.
    pub(super) fn has_changed_object(&self) -> bool {
        let owner = SetId::of_bundle(&self.bundle).to_string();
        self.status.inventory.iter().any(|entry| {
            let Some(cache) = self.subscription_of(entry).map(Subscription::cache).filter(|cache| cache.is_current())
            else {
                return false;
            };
            let (key, seen) = (entry.key(), cache.get_in(&entry.namespace, &entry.name));
            // A hook is only made again, and only if it goes while it is awaited.
            let has_served = |seen: &Arc<WatchedObject>| !seen.is_gone || has_ended(seen);
            if entry.obsolete || (entry.hook && (!self.awaits(&key) || seen.as_ref().is_some_and(has_served))) {
                return false;
            }
            let seen = seen.filter(|seen| !seen.is_gone);
            let is_intact = |seen: &Arc<WatchedObject>| {
                seen.metadata.uid.as_ref() == Some(&entry.uid)
                    && seen.fingerprint == entry.fields
                    && seen.owner.as_ref() == Some(&owner)
            };
            let may_repair =
                self.bundle.spec.drift == Drift::Repair && !self.session.repair_backoff.is_backing_off(&key);
            match seen.as_ref().is_some_and(is_intact) {
                true => !entry.drift.is_empty(),
                false if !entry.drift.is_empty() && may_repair => true,
                false => {
                    self.session.examined.get(&key)
                        != Some(&seen.and_then(|seen| seen.metadata.resource_version.clone()))
                }
            }
        })
    }

    pub(super) fn awaits(&self, key: &Key) -> bool {
        matches!(&self.session.waiting, Some(Waiting::Step(step)) if step.objects.contains(key))
    }

    fn seen(&self, entry: &Entry) -> Option<Arc<WatchedObject>> {
        self.subscription_of(entry)?.cache().get_in(&entry.namespace, &entry.name)
    }

    pub(super) fn is_in_watches(&self, key: &Key) -> bool {
        let entry = self.status.inventory.iter().find(|entry| entry.name == key.name && entry.key() == *key);
        entry.and_then(|entry| self.seen(entry)).is_some_and(|seen| !seen.is_gone)
    }

    /// Taken before a run, which then has dealt with these versions even where it leaves an object to a later wave.
    pub(super) fn versions_in_watches(&self) -> BTreeMap<Key, Option<String>> {
        let version = |entry: &Entry| {
            self.seen(entry).filter(|seen| !seen.is_gone).and_then(|seen| seen.metadata.resource_version.clone())
        };
        self.status.inventory.iter().map(|entry| (entry.key(), version(entry))).collect()
    }

    /// With the Jobs marked that the watch saw deleted before they ended.
    pub(super) fn state_for_run(&self) -> SetState {
        let mut state = self.set_state();
        for entry in &mut state.inventory {
            if self
                .seen(entry)
                .is_some_and(|seen| seen.is_gone && seen.metadata.uid.as_ref() == Some(&entry.uid) && !has_ended(&seen))
            {
                entry.state = Some(State::Terminating);
            }
        }
        state
    }

    /// Shows the run's result to the cache at once, so that no verdict is given on the object as it was before.
    pub(super) async fn note_examined(&mut self, ObjectResult { key, kind, action, after, .. }: ObjectResult) {
        if matches!(action, ObjectAction::Pruned | ObjectAction::HookDeleted | ObjectAction::Kept(_)) {
            return;
        }
        let size = after.iter().map(|after| after.as_str().len()).next();
        let after = offload(size, move || WatchedObject::of_text(after?.as_str()).ok()).await;
        // One that has lost its label is as good as absent to the watch.
        let after = after.filter(|after| after.has_set_label);
        let subscription = self.session.subscriptions.get(&applied_watch(&kind, &key.namespace));
        self.session.examined.insert(key, after.as_ref().and_then(|after| after.metadata.resource_version.clone()));
        if let Some((subscription, after)) = subscription.zip(after) {
            subscription.cache().remember(after);
        }
        tokio::task::yield_now().await;
    }
}

fn has_ended(job: &WatchedObject) -> bool {
    hook::outcome(&job.object()).is_some()
}
