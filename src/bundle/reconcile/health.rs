//! Gives a Bundle's objects their verdicts, from its watches.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use keelson_api::inventory::Entry;
use tokio::time::Instant;

use super::{
    session::{EarlyExit, Reconciler},
    subscriptions::{applied_watch, kind_of, observed_watch},
};
use crate::{
    bundle::{
        concurrency::{ParseBudget, QUICK_BYTES, offload, on_another_thread},
        hook,
        reason::BundleReason,
        status::{self, BundleState},
        watches::WatchedObject,
    },
    cluster::{
        Cluster,
        discovery::{Discovery, Kind},
        root_cause::Tracer,
    },
    readiness::{
        State, Verdict,
        rules::{CompiledRule, Rules},
    },
};

const OBSERVED_SHOWN: usize = 200;
/// After this much time in users' rules, a Bundle gives up its place. It goes on from there in its next reconcile.
const RULE_TIME: Duration = Duration::from_secs(2);

/// The search for a cause lists pods, and gives up in a namespace that has more than this of them.
const TRACED_BYTES: usize = 4 << 20;

/// Apart from the engine's, since an object stays parsed while it waits for a rule.
static JUDGING: ParseBudget = ParseBudget::new();

/// One pass over a Bundle's objects.
struct VerdictPass<'a> {
    cluster: &'a Cluster,
    discovery: Arc<Discovery>,
    time_spent: Duration,
    uids: BTreeSet<String>,
}

impl Reconciler<'_> {
    async fn update_rules(&mut self) -> Result<(), EarlyExit> {
        let (bundle, session) = (self.bundle.clone(), &mut *self.session);
        if session.own_rules.0 != bundle.metadata.generation {
            let (generation, has_rules) = (bundle.metadata.generation, !bundle.spec.readiness_rules.is_empty());
            let compile = move || {
                let specs = bundle.spec.readiness_rules.iter().enumerate();
                Rules(
                    specs
                        .map(|(index, spec)| {
                            CompiledRule::compile(&format!("spec.readinessRules[{index}]"), spec).into()
                        })
                        .collect(),
                )
            };
            session.own_rules =
                (generation, if has_rules { on_another_thread(compile).await } else { Rules::default() });
        }
        let rules = session.own_rules.1.clone().then(&self.shared.context.caches.rules.compiled());
        if !rules.0.iter().map(Arc::as_ptr).eq(session.rules.0.iter().map(Arc::as_ptr)) {
            (session.rules, session.remembered_verdicts) = (rules, Default::default());
        }
        let error = session.own_rules.1.0.iter().find_map(|rule| rule.error());
        error.map_or(Ok(()), |error| {
            Err(EarlyExit::Report(BundleState::Stalled(BundleReason::InvalidRule, error.to_string())))
        })
    }

    /// Gives every applied and observed object its verdict.
    pub(super) async fn check_readiness(&mut self, cluster: &Cluster) -> Result<(), EarlyExit> {
        self.update_rules().await?;
        let discovery = self.shared.discovery_cache.cached().unwrap_or_default();
        let mut pass = VerdictPass { cluster, discovery, time_spent: Duration::ZERO, uids: BTreeSet::new() };
        let mut inventory = Vec::new();
        for entry in self.status.inventory.clone() {
            inventory.push(self.judge_applied(&mut pass, entry).await?);
        }
        let (mut observed, unknown) = self.judge_observed(&mut pass).await?;
        observed.sort_by_key(|entry| (entry.state == Some(State::Ready), entry.state != Some(State::Failed)));
        observed.truncate(OBSERVED_SHOWN);
        observed.shrink_to_fit();
        (self.status.inventory, self.status.observed) = (inventory, observed);
        self.session.remembered_verdicts.retain(|uid, _| pass.uids.contains(uid));
        let Some(why) = unknown else { return Ok(()) };
        self.requeue_after(Duration::from_secs(10));
        Err(EarlyExit::Report(BundleState::Stalled(BundleReason::CannotWatch, why)))
    }

    async fn judge_applied(&mut self, pass: &mut VerdictPass<'_>, entry: Entry) -> Result<Entry, EarlyExit> {
        if entry.obsolete || (entry.hook && !self.awaits(&entry.key())) {
            return Ok(Entry { state: None, rule: String::new(), message: String::new(), ..entry });
        }
        let discovery = pass.discovery.clone();
        let Some(kind) = kind_of(&discovery, &entry) else {
            return Ok(absent("its kind is not served").recorded_in(entry));
        };
        let watch = self.watch(&applied_watch(kind, &entry.namespace))?;
        let (seen, since) = (watch.cache().get_in(&entry.namespace, &entry.name), watch.since);
        let has_expired = entry.expires_from.is_some() && entry.drift.is_empty() && !entry.hook;
        // An earlier run of a hook says nothing of this one.
        let is_it = |seen: &Arc<WatchedObject>| {
            if entry.hook { seen.metadata.uid.as_ref() == Some(&entry.uid) } else { has_expired || !seen.is_gone }
        };
        Ok(match seen.filter(is_it) {
            Some(seen) if seen.is_gone && !entry.hook => {
                self.verdict(pass, kind, &seen, since).await?.after_deletion().recorded_in(entry)
            }
            Some(seen) => self.verdict(pass, kind, &seen, since).await?.recorded_in(entry),
            None if has_expired && entry.state == Some(State::Failed) => entry,
            None if has_expired => Verdict::expired().recorded_in(entry),
            None => absent("it does not exist").recorded_in(entry),
        })
    }

    /// Also returns why an entry of `spec.observe` cannot be watched.
    async fn judge_observed(&mut self, pass: &mut VerdictPass<'_>) -> Result<(Vec<Entry>, Option<String>), EarlyExit> {
        let (bundle, discovery, mut observed, mut unknown) =
            (self.bundle.clone(), pass.discovery.clone(), Vec::new(), None);
        for (index, wanted) in bundle.spec.observe.iter().enumerate() {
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
            let since = watch.since;
            for seen in &present {
                observed
                    .push(self.verdict(pass, kind, seen, since).await?.recorded_in(entry(seen.metadata.name.as_ref())));
            }
            if present.is_empty() {
                let why = if wanted.name.is_some() { "it does not exist" } else { "nothing matches the selector" };
                observed.push(absent(why).recorded_in(entry(wanted.name.as_ref())));
            }
        }
        Ok((observed, unknown))
    }

    async fn verdict(
        &mut self,
        pass: &mut VerdictPass<'_>,
        kind: &Kind,
        seen: &WatchedObject,
        watched_since: Instant,
    ) -> Result<Verdict, EarlyExit> {
        let (uid, size) = (seen.metadata.uid.clone().unwrap_or_default(), seen.text().as_str().len());
        // A verdict on a large object is remembered, as one by a user's rule is.
        let is_slow = size > QUICK_BYTES || self.session.rules.covers(&kind.all.group, &kind.name);
        pass.uids.extend(is_slow.then(|| uid.clone()));
        let verdict = match self.session.remembered_verdicts.get(&uid) {
            Some((version, verdict)) if *version == seen.metadata.resource_version => verdict.clone(),
            _ if pass.time_spent > RULE_TIME => {
                self.requeue_after(Duration::ZERO);
                return Err(EarlyExit::Loading);
            }
            _ => {
                let (began, _permit, text) = (Instant::now(), JUDGING.reserve(size).await, seen.text().clone());
                let object = kind.typed(offload([size], move || text.parsed()).await);
                let (verdict, again) = match hook::verdict(&object) {
                    Some(verdict) => (verdict, None),
                    None => {
                        self.shared
                            .readiness
                            .verdict(pass.cluster, kind, &object, &self.session.rules, watched_since.elapsed())
                            .await
                    }
                };
                match again {
                    Some(wait) => self.requeue_after(wait),
                    None if is_slow => {
                        pass.time_spent += began.elapsed();
                        self.session
                            .remembered_verdicts
                            .insert(uid, (seen.metadata.resource_version.clone(), verdict.clone()));
                    }
                    None => {}
                }
                // The Lease is renewed on this thread.
                tokio::task::yield_now().await;
                verdict
            }
        };
        if !verdict.is_too_costly() {
            return Ok(verdict);
        }
        let message = format!(
            "{} {}: {}: {}",
            kind.name,
            seen.metadata.name.as_deref().unwrap_or_default(),
            verdict.rule,
            verdict.message
        );
        Err(EarlyExit::Report(BundleState::Stalled(BundleReason::InvalidRule, message)))
    }

    /// The root cause of the failure, as the end of a message.
    pub(super) async fn root_cause(&self) -> Option<String> {
        let (rules, discovery) = (self.session.rules.clone(), self.shared.discovery_cache.cached()?);
        let (entry, cluster) = (
            status::failed_entry(self.status.inventory.iter().chain(&self.status.observed))?,
            &self.session.cluster.as_ref()?.reading_at_most(TRACED_BYTES),
        );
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
