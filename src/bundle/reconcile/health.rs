//! What a Bundle watches, and what those watches say.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use keelson_api::{
    bundle::{Drift, Observed},
    inventory::Entry,
    marks,
};
use kube::core::{ParseExpressionError, Selector};

use super::session::{EarlyExit, Reconciler};
use crate::{
    bundle::{
        dirty_set::key_of,
        engine::{ObjectAction, ObjectResult},
        reason::BundleReason,
        set_id::SetId,
        sources,
        status::{self, BundleState},
        watches::{Subscription, WatchedObject},
    },
    cluster::{
        Cluster, ResourceRef,
        discovery::{Discovery, DiscoveryError, Kind},
        root_cause::Tracer,
    },
    readiness::{
        self, State, Verdict,
        rules::{CompiledRule, Rules},
    },
};

const OBSERVED_SHOWN: usize = 200;

/// Everything that any set has applied of this kind, in this namespace.
fn applied_watch(kind: &Kind, namespace: &str) -> ResourceRef {
    kind.within(namespace).labelled(marks::SET)
}

fn kind_of<'a>(discovery: &'a Discovery, entry: &Entry) -> Option<&'a Kind> {
    discovery
        .find(&entry.api_version, &entry.kind)
        .ok()
        .or_else(|| discovery.any_version(&entry.key().group, &entry.kind).ok()?)
}

/// Why an entry of `spec.observe` cannot be watched.
#[derive(Debug, thiserror::Error)]
enum ObserveError {
    #[error(transparent)]
    Kind(#[from] DiscoveryError),
    #[error(transparent)]
    Selector(#[from] ParseExpressionError),
}

fn observed_watch<'a>(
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

    fn watch(&self, target: &ResourceRef) -> Result<&Subscription, EarlyExit> {
        let subscription = self.session.subscriptions.get(target).ok_or(EarlyExit::Loading)?;
        match subscription.cache().error() {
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
            let (key, seen) = (entry.key(), cache.get_in(&entry.namespace, &entry.name).filter(|seen| !seen.is_gone));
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

    /// The inventory, with the Jobs marked that the watch saw deleted before they ended.
    pub(super) fn inventory_for_run(&self) -> Vec<Entry> {
        let was_deleted_unfinished = |entry: &Entry| {
            let seen =
                self.subscription_of(entry).and_then(|watch| watch.cache().get_in(&entry.namespace, &entry.name));
            let is_final = |seen: &WatchedObject| {
                ["Complete", "Failed"].iter().any(|end| readiness::has_condition(&seen.object(), end))
            };
            seen.is_some_and(|seen| seen.is_gone && seen.metadata.uid.as_ref() == Some(&entry.uid) && !is_final(&seen))
        };
        let with_state = |entry: &Entry| Entry {
            state: if was_deleted_unfinished(entry) { Some(State::Terminating) } else { entry.state },
            ..entry.clone()
        };
        self.status.inventory.iter().map(with_state).collect()
    }

    /// Shows the run's result to the cache at once, so that no verdict is given on the object as it was before.
    pub(super) fn note_examined(&mut self, ObjectResult { key, kind, action, after, .. }: ObjectResult) {
        if matches!(action, ObjectAction::Pruned | ObjectAction::Kept(_)) {
            return;
        }
        // One that has lost its label is as good as absent to the watch.
        let after = after.filter(|after| after["metadata"]["labels"][marks::SET].is_string()).map(WatchedObject::of);
        let subscription = self.session.subscriptions.get(&applied_watch(&kind, &key.namespace));
        self.session.examined.insert(key, after.as_ref().and_then(|after| after.metadata.resource_version.clone()));
        if let Some((subscription, after)) = subscription.zip(after) {
            subscription.cache().remember(after);
        }
    }

    fn rules(&mut self) -> Rules {
        if self.session.rules.0 != self.bundle.metadata.generation {
            let own = self
                .bundle
                .spec
                .readiness_rules
                .iter()
                .enumerate()
                .map(|(index, spec)| CompiledRule::compile(&format!("spec.readinessRules[{index}]"), spec).into());
            self.session.rules = (self.bundle.metadata.generation, Rules(own.collect()));
        }
        self.session.rules.1.clone().then(&self.shared.context.caches.rules.compiled())
    }

    /// Gives every applied and observed object its verdict.
    pub(super) async fn check_readiness(&mut self, cluster: &Cluster) -> Result<(), EarlyExit> {
        let (rules, discovery) = (self.rules(), self.shared.discovery_cache.cached().unwrap_or_default());
        if let Some(error) = self.session.rules.1.0.iter().find_map(|rule| rule.error()) {
            return Err(EarlyExit::Report(BundleState::Stalled(BundleReason::InvalidRule, error.to_string())));
        }
        let mut rechecks = Vec::new();
        let mut verdict = async |kind: &Kind, seen: &WatchedObject, watch: &Subscription| {
            let object = kind.typed(seen.object());
            let (verdict, again) =
                self.shared.readiness.verdict(cluster, kind, &object, &rules, watch.since.elapsed()).await;
            rechecks.extend(again);
            // A user's expression can take a moment, and the Lease is renewed on this thread.
            tokio::task::yield_now().await;
            verdict
        };

        let mut inventory = Vec::new();
        for entry in &self.status.inventory {
            let Some(kind) = kind_of(&discovery, entry) else {
                inventory.push(absent("its kind is not served").recorded_in(entry.clone()));
                continue;
            };
            let watch = self.watch(&applied_watch(kind, &entry.namespace))?;
            let has_expired = entry.expires_from.is_some() && entry.drift.is_empty();
            inventory.push(
                match watch.cache().get_in(&entry.namespace, &entry.name).filter(|seen| has_expired || !seen.is_gone) {
                    Some(seen) if seen.is_gone => {
                        verdict(kind, &seen, watch).await.after_deletion().recorded_in(entry.clone())
                    }
                    Some(seen) => verdict(kind, &seen, watch).await.recorded_in(entry.clone()),
                    None if has_expired && entry.state == Some(State::Failed) => entry.clone(),
                    None if has_expired => Verdict::expired().recorded_in(entry.clone()),
                    None => absent("it does not exist").recorded_in(entry.clone()),
                },
            );
        }

        let (mut observed, mut unknown) = (Vec::new(), None);
        for (index, wanted) in self.bundle.spec.observe.iter().enumerate() {
            let (kind, target) = match observed_watch(&discovery, wanted, &self.namespace()) {
                Ok(watch) => watch,
                Err(why) => {
                    unknown = Some(format!("spec.observe[{index}]: {why}"));
                    continue;
                }
            };
            let entry = |name: Option<&String>| Entry {
                api_version: wanted.api_version.clone(),
                kind: wanted.kind.clone(),
                namespace: target.namespace.clone().unwrap_or_default(),
                name: name.cloned().unwrap_or_default(),
                ..Entry::default()
            };
            let watch = self.watch(&target)?;
            let present: Vec<_> = watch.cache().all().into_iter().filter(|seen| !seen.is_gone).collect();
            for seen in &present {
                observed.push(verdict(kind, seen, watch).await.recorded_in(entry(seen.metadata.name.as_ref())));
            }
            if present.is_empty() {
                let why = if wanted.name.is_some() { "it does not exist" } else { "nothing matches the selector" };
                observed.push(absent(why).recorded_in(entry(wanted.name.as_ref())));
            }
        }
        observed.sort_by_key(|entry| (entry.state == Some(State::Ready), entry.state != Some(State::Failed)));
        observed.truncate(OBSERVED_SHOWN);
        (self.status.inventory, self.status.observed) = (inventory, observed);
        rechecks
            .into_iter()
            .chain(unknown.as_ref().map(|_| Duration::from_secs(10)))
            .for_each(|wait| self.requeue_after(wait));
        unknown.map_or(Ok(()), |why| Err(EarlyExit::Report(BundleState::Stalled(BundleReason::CannotWatch, why))))
    }

    /// The root cause of the failure, as the end of a message.
    pub(super) async fn root_cause(&mut self) -> Option<String> {
        let (rules, discovery) = (self.rules(), self.shared.discovery_cache.cached()?);
        let (entry, cluster) = (status::failed_entry(&self.status)?, self.session.cluster.as_ref()?);
        let kind = kind_of(&discovery, entry)?;
        let object = cluster.get(&kind.within(&entry.namespace).named(&entry.name)).await.ok()??;
        let chain = Tracer { cluster, discovery: &discovery, readiness: &self.shared.readiness, rules: &rules }
            .trace(kind, object)
            .await;
        let deepest =
            chain.last().filter(|deepest| !entry.message.contains(&deepest.verdict.message) && chain.len() > 1)?;
        Some(format!(". Below it, {}: {}", deepest.object, deepest.verdict.message))
    }
}

fn absent(why: &str) -> Verdict {
    Verdict::new(State::Progressing, why).by("absent")
}
