//! Waits for objects to be ready, for `keelson wait` and `keelson apply --wait`: by watch, and failing early.

mod pods;

use std::{cell::OnceCell, collections::BTreeMap, sync::Arc, time::Duration};

use keelson_api::{
    inventory::Key,
    values::{parse_duration, show_duration},
};
use serde_json::Value;
use tokio::time::Instant;

use self::pods::{PodSelector, PodWatches};
use super::{
    cause,
    error::CliError,
    output::{ProgressTable, row},
};
use crate::{
    bundle::{hook, sources, watches::WatchedObject},
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, ChangeSignal},
        discovery::{Discovery, Kind},
        readiness_check::ReadinessCheck,
        root_cause::Tracer,
    },
    json::JsonText,
    readiness::{self, FAILURE_LASTS, State, Verdict, rules::Rules},
    text::counted,
};

const EXPLAINED: usize = 5;

#[derive(clap::Args)]
pub struct WaitTimeout {
    /// How long to wait
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    pub timeout: Duration,
    /// From the first wait, and for all those of one command together.
    #[arg(skip)]
    deadline: OnceCell<Instant>,
}

impl WaitTimeout {
    pub fn deadline(&self) -> Instant {
        *self.deadline.get_or_init(|| Instant::now() + self.timeout)
    }

    pub fn restart(&mut self) {
        self.deadline.take();
    }

    fn timed_out_with(&self, what: &str) -> String {
        format!("timed out after {} with {what}", show_duration(self.timeout))
    }
}

pub struct AwaitedObject {
    pub key: Key,
    pub kind: Kind,
    /// A collection that holds it.
    pub watch: ResourceRef,
    /// As last seen.
    pub object: Option<JsonText>,
}

impl AwaitedObject {
    pub fn parsed(&self) -> Option<Value> {
        Some(self.kind.typed(self.object.as_ref()?.parsed()))
    }
}

#[derive(Clone, Copy)]
pub struct Waiter<'a> {
    pub cluster: &'a Cluster,
    pub rules: &'a Rules,
    /// Whether an object whose own manifest suspends it counts as done.
    pub accepts_suspended: bool,
    /// Standard output is for something else.
    pub uses_stderr: bool,
}

/// A subject's verdict, and what would change it.
struct Checked {
    verdict: Verdict,
    seen: Option<Arc<WatchedObject>>,
    again: Option<Instant>,
    failed_since: Option<Instant>,
    pods: Option<PodSelector>,
}

/// A cache leaves out what it cannot read, which would otherwise pass for a deletion.
fn require_readable(key: &Key, cache: &Cache<WatchedObject>) -> Result<(), CliError> {
    match cache.unreadable().into_iter().find(|it| it.object.metadata.name.as_ref() == Some(&key.name)) {
        Some(it) => Err(CliError::Failed(format!("{key} cannot be watched: {}", it.error))),
        None => Ok(()),
    }
}

impl Waiter<'_> {
    fn is_done(&self, verdict: &Verdict) -> bool {
        if self.accepts_suspended { verdict.is_as_asked() } else { verdict.state == State::Ready }
    }

    /// Leaves each subject that it followed as it last saw it.
    pub async fn wait(&self, subjects: &mut Vec<AwaitedObject>, limit: &WaitTimeout) -> Result<(), CliError> {
        let (began, signal, check) = (Instant::now(), ChangeSignal::default(), ReadinessCheck::default());
        let (mut changes, deadline, mut pods) = (signal.subscribe(), limit.deadline(), PodWatches::default());
        let mut progress = ProgressTable::new(row(["OBJECT", "STATE", "DETAIL"])).on_stderr(self.uses_stderr);
        let has_no_status = |subject: &AwaitedObject| {
            readiness::never_has_status(&subject.key.group, &subject.key.kind)
                && !self.rules.covers(&subject.key.group, &subject.key.kind)
        };
        let is_being_deleted = |subject: &AwaitedObject| {
            subject.parsed().is_none_or(|object| object["metadata"]["deletionTimestamp"].is_string())
        };
        let total = subjects.len();
        subjects.retain(|subject| !(self.accepts_suspended && has_no_status(subject) && !is_being_deleted(subject)));
        let mut caches = BTreeMap::<ResourceRef, Cache<WatchedObject>>::new();
        let mut checked: Vec<Option<Checked>> = subjects.iter().map(|_| None).collect();
        loop {
            changes.mark_unchanged();
            for (subject, checked) in subjects.iter_mut().zip(&mut checked) {
                caches.get(&subject.watch).map_or(Ok(()), |cache| require_readable(&subject.key, cache))?;
                self.update(subject, caches.get(&subject.watch), checked, &check, began).await;
            }
            let all = || subjects.iter().zip(checked.iter().flatten());
            let shown = |(subject, Checked { verdict, pods: selector, .. }): (&AwaitedObject, &Checked)| {
                let trouble = selector
                    .as_ref()
                    .filter(|_| !self.is_done(verdict))
                    .and_then(|selector| pods.trouble(self.cluster, &signal, selector));
                let detail = trouble
                    .map_or_else(|| verdict.message.clone(), |trouble| format!("{trouble}; {}", verdict.message));
                row([&short_name(&subject.key), &format!("{:?}", verdict.state), &detail])
            };
            progress.show(all().map(shown).collect());

            let unready: Vec<_> = all().filter(|(_, checked)| !self.is_done(&checked.verdict)).collect();
            if unready.is_empty() {
                let suspended = all().filter(|(_, checked)| checked.verdict.state != State::Ready).count();
                let note = if suspended > 0 { format!(", {suspended} suspended as asked") } else { String::new() };
                progress.print(&format!("{} ready{note}", counted(total - suspended, "object")));
                return Ok(());
            }
            let has_failed =
                |checked: &Checked| checked.failed_since.is_some_and(|since| since.elapsed() >= FAILURE_LASTS);
            let failed: Vec<_> = unready.iter().filter(|(_, checked)| has_failed(checked)).copied().collect();
            if !failed.is_empty() {
                return Err(self.explain(format!("{} failed", counted(failed.len(), "object")), &failed, &check).await);
            }
            if Instant::now() >= deadline {
                let summary = limit.timed_out_with(&format!("{} not ready", counted(unready.len(), "object")));
                return Err(self.explain(summary, &unready, &check).await);
            }

            // All of them, since what is ready now can fail while the others are awaited.
            for subject in subjects.iter() {
                let cache = caches
                    .entry(subject.watch.clone())
                    .or_insert_with(|| Cache::watch(self.cluster, &subject.watch, &signal));
                if let Some(error) = cache.error().filter(|error| matches!(error.code(), 401 | 403)) {
                    return Err(error.into());
                }
            }
            let wakeups = checked
                .iter()
                .flatten()
                .flat_map(|checked| [checked.again, checked.failed_since.map(|since| since + FAILURE_LASTS)]);
            let _ = tokio::time::timeout_at(wakeups.flatten().fold(deadline, Instant::min), changes.changed()).await;
        }
    }

    async fn update(
        &self,
        subject: &mut AwaitedObject,
        cache: Option<&Cache<WatchedObject>>,
        checked: &mut Option<Checked>,
        check: &ReadinessCheck,
        began: Instant,
    ) {
        let mut seen = checked.as_ref().and_then(|checked| checked.seen.clone());
        let mut changed =
            checked.as_ref().is_none_or(|checked| checked.again.is_some_and(|again| again <= Instant::now()));
        let before = subject.object.clone();
        if let Some(cache) = cache.filter(|cache| cache.is_current()) {
            let now_seen = cache.get_in(&subject.key.namespace, &subject.key.name);
            if now_seen.as_ref().map(Arc::as_ptr) != seen.as_ref().map(Arc::as_ptr)
                || (now_seen.is_none() && subject.object.is_some())
            {
                subject.object = now_seen.as_ref().map(|seen| seen.text().clone());
                (seen, changed) = (now_seen, true);
            }
        }
        if !changed {
            return;
        }
        let object = subject.parsed();
        let (verdict, again) = match &object {
            Some(object) if let Some(verdict) = hook::verdict(object) => (verdict, None),
            Some(object) => {
                let (verdict, again) =
                    check.verdict(self.cluster, &subject.kind, object, self.rules, began.elapsed()).await;
                (unapplied_source(self.cluster, object, &verdict).await.unwrap_or(verdict), again)
            }
            // It went between the apply and the start of the watch.
            None if before.is_some_and(|before| before.parsed()["spec"]["ttlSecondsAfterFinished"] == 0) => {
                (Verdict::expired(), None)
            }
            None => (Verdict::new(State::Failed, "it was deleted"), None),
        };
        let verdict = if seen.as_ref().is_some_and(|seen| seen.is_gone) { verdict.after_deletion() } else { verdict };
        let failed_since = (verdict.state == State::Failed)
            .then(|| checked.as_ref().and_then(|checked| checked.failed_since).unwrap_or_else(Instant::now));
        let (again, pods) = (again.map(|again| Instant::now() + again), object.as_ref().and_then(PodSelector::of));
        *checked = Some(Checked { verdict, seen, again, failed_since, pods });
    }

    /// For objects that have been deleted. One that somebody creates again has gone, too.
    pub async fn wait_until_gone(&self, objects: &[(Key, ResourceRef)], limit: &WaitTimeout) -> Result<(), CliError> {
        for (index, (key, target)) in objects.iter().enumerate() {
            let signal = ChangeSignal::default();
            let (mut changes, mut cache) = (signal.subscribe(), None);
            while let Some(object) =
                self.cluster.get::<Value>(target).await?.filter(|it| it["metadata"]["deletionTimestamp"].is_string())
            {
                if Instant::now() >= limit.deadline() {
                    let summary =
                        limit.timed_out_with(&format!("up to {} not gone", counted(objects.len() - index, "object")));
                    return Err(CliError::Failed(format!(
                        "{summary}:\n{key}: {}",
                        readiness::judge(&object, self.rules).message
                    )));
                }
                // A watch that is refused still signals at each retry.
                cache.get_or_insert_with(|| Cache::<WatchedObject>::watch(self.cluster, target, &signal));
                let _ = tokio::time::timeout_at(limit.deadline(), changes.changed()).await;
            }
        }
        Ok(())
    }

    async fn explain(
        &self,
        summary: String,
        unready: &[(&AwaitedObject, &Checked)],
        check: &ReadinessCheck,
    ) -> CliError {
        let discovery = Discovery::read(self.cluster).await.unwrap_or_default();
        let tracer = Tracer { cluster: self.cluster, discovery: &discovery, readiness: check, rules: self.rules };
        let mut lines = vec![format!("{summary}:")];
        for (subject, checked) in unready.iter().take(EXPLAINED) {
            match subject.parsed() {
                Some(object) => lines.extend(explained(&tracer, &subject.kind, object).await),
                None => lines.push(format!("{}: {}", subject.key, checked.verdict.message)),
            }
        }
        CliError::Failed(lines.join("\n"))
    }
}

/// As kubectl names an object.
pub fn short_name(key: &Key) -> String {
    format!("{}{}{}/{}", key.kind.to_lowercase(), if key.group.is_empty() { "" } else { "." }, key.group, key.name)
}

/// In place of a Bundle's verdict that speaks of older sources.
async fn unapplied_source(cluster: &Cluster, object: &Value, verdict: &Verdict) -> Option<Verdict> {
    let is_final = readiness::group_and_kind(object) == (keelson_api::GROUP, "Bundle")
        && matches!(verdict.state, State::Ready | State::Failed);
    let bundle = is_final.then(|| serde::Deserialize::deserialize(object).ok())??;
    let message = "a source has changed, and its controller has yet to report on that";
    sources::are_newer_than_status(cluster, &bundle)
        .await
        .then(|| Verdict::new(State::Progressing, message).by("builtin/Bundle"))
}

/// Why an object is in its state, down to the cause.
pub async fn explained<'a>(tracer: &Tracer<'a>, kind: &'a Kind, object: Value) -> Vec<String> {
    let mut chain = tracer.trace(kind, object.clone()).await;
    if let Some(verdict) = unapplied_source(tracer.cluster, &object, &chain[0].verdict).await {
        chain.truncate(1);
        chain[0].verdict = verdict;
    }
    cause::lines(tracer.cluster, &chain).await
}
