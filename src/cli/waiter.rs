//! Waits for objects to be ready, for `keelson wait` and `keelson apply --wait`: by watch, and failing early.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use keelson_api::{
    inventory::Key,
    values::{parse_duration, show_duration},
};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    error::CliError,
    output::{ProgressTable, print, row},
};
use crate::{
    bundle::watches::WatchedObject,
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, ChangeSignal},
        discovery::{Discovery, Kind},
        readiness_check::ReadinessCheck,
        root_cause::{Link, Tracer},
    },
    readiness::{self, State, Verdict, rules::Rules},
    text::{counted, one_line},
};

/// A controller may report a failure that its very next attempt clears.
const FAILURE_LASTS: Duration = Duration::from_secs(2);
const EXPLAINED: usize = 5;

#[derive(clap::Args)]
pub struct WaitTimeout {
    /// How long to wait
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

pub struct AwaitedObject {
    pub key: Key,
    pub kind: Kind,
    /// A collection that holds it.
    pub watch: ResourceRef,
    /// As last seen.
    pub object: Option<Value>,
}

pub struct Waiter<'a> {
    pub cluster: &'a Cluster,
    pub rules: &'a Rules,
    /// Whether an object whose own manifest suspends it counts as done.
    pub accepts_suspended: bool,
}

/// A subject's verdict, and what would change it.
struct Checked {
    verdict: Verdict,
    seen: Option<Arc<WatchedObject>>,
    again: Option<Instant>,
    failed_since: Option<Instant>,
}

impl Waiter<'_> {
    fn is_done(&self, verdict: &Verdict) -> bool {
        if self.accepts_suspended { verdict.is_as_asked() } else { verdict.state == State::Ready }
    }

    /// Leaves each subject that it followed as it last saw it.
    pub async fn wait(&self, subjects: &mut Vec<AwaitedObject>, limit: &WaitTimeout) -> Result<(), CliError> {
        let (began, signal, check) = (Instant::now(), ChangeSignal::default(), ReadinessCheck::default());
        let (mut changes, mut progress) = (signal.subscribe(), ProgressTable::new(row(["OBJECT", "STATE", "DETAIL"])));
        let has_no_status = |subject: &AwaitedObject| {
            readiness::never_has_status(&subject.key.group, &subject.key.kind)
                && !self.rules.covers(&subject.key.group, &subject.key.kind)
        };
        let is_being_deleted = |subject: &AwaitedObject| {
            subject.object.as_ref().is_some_and(|object| object["metadata"]["deletionTimestamp"].is_string())
        };
        let total = subjects.len();
        subjects.retain(|subject| !(self.accepts_suspended && has_no_status(subject) && !is_being_deleted(subject)));
        let mut caches = BTreeMap::<ResourceRef, Cache<WatchedObject>>::new();
        let mut checked: Vec<Option<Checked>> = subjects.iter().map(|_| None).collect();
        loop {
            changes.mark_unchanged();
            for (subject, checked) in subjects.iter_mut().zip(&mut checked) {
                self.update(subject, caches.get(&subject.watch), checked, &check, began).await;
            }
            let all = || subjects.iter().zip(checked.iter().flatten());
            progress.show(
                all()
                    .map(|(subject, checked)| {
                        row([
                            &short_name(&subject.key),
                            &format!("{:?}", checked.verdict.state),
                            &checked.verdict.message,
                        ])
                    })
                    .collect(),
            );

            let unready: Vec<_> = all().filter(|(_, checked)| !self.is_done(&checked.verdict)).collect();
            if unready.is_empty() {
                let suspended = all().filter(|(_, checked)| checked.verdict.state != State::Ready).count();
                let note = if suspended > 0 { format!(", {suspended} suspended as asked") } else { String::new() };
                print(format!("{} ready{note}", counted(total - suspended, "object")));
                return Ok(());
            }
            let has_failed =
                |checked: &Checked| checked.failed_since.is_some_and(|since| since.elapsed() >= FAILURE_LASTS);
            let failed: Vec<_> = unready.iter().filter(|(_, checked)| has_failed(checked)).copied().collect();
            if !failed.is_empty() {
                return Err(self.explain(format!("{} failed", counted(failed.len(), "object")), &failed, &check).await);
            }
            if began.elapsed() >= limit.timeout {
                let summary = format!(
                    "timed out after {} with {} not ready",
                    show_duration(limit.timeout),
                    counted(unready.len(), "object")
                );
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
            let _ =
                tokio::time::timeout_at(wakeups.flatten().fold(began + limit.timeout, Instant::min), changes.changed())
                    .await;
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
        let expires_at_once =
            subject.object.as_ref().is_some_and(|object| object["spec"]["ttlSecondsAfterFinished"] == 0);
        if let Some(cache) = cache.filter(|cache| cache.is_current()) {
            let now_seen = cache.get_in(&subject.key.namespace, &subject.key.name);
            if now_seen.as_ref().map(Arc::as_ptr) != seen.as_ref().map(Arc::as_ptr)
                || (now_seen.is_none() && subject.object.is_some())
            {
                subject.object = now_seen.as_ref().map(|seen| subject.kind.typed(seen.object()));
                (seen, changed) = (now_seen, true);
            }
        }
        if !changed {
            return;
        }
        let (verdict, again) = match &subject.object {
            Some(object) => check.verdict(self.cluster, &subject.kind, object, self.rules, began.elapsed()).await,
            // It went between the apply and the start of the watch.
            None if expires_at_once => (Verdict::expired(), None),
            None => (Verdict::new(State::Failed, "it was deleted"), None),
        };
        let verdict = if seen.as_ref().is_some_and(|seen| seen.is_gone) { verdict.after_deletion() } else { verdict };
        let failed_since = (verdict.state == State::Failed)
            .then(|| checked.as_ref().and_then(|checked| checked.failed_since).unwrap_or_else(Instant::now));
        *checked = Some(Checked { verdict, seen, again: again.map(|again| Instant::now() + again), failed_since });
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
            match subject.object.clone() {
                Some(object) => lines
                    .extend(cause_lines(&tracer.trace(&subject.kind, object).await).iter().map(|line| one_line(line))),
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

/// One line for each object from the top down to the root cause, each indented further.
pub fn cause_lines(chain: &[Link]) -> Vec<String> {
    let link = |(depth, Link { object, verdict, notes }): (usize, &Link)| {
        let indent = "  ".repeat(depth);
        let head = format!("{indent}{object} is {:?}: {}", verdict.state, verdict.message);
        [head].into_iter().chain(notes.iter().map(|note| format!("{indent}  ! {note}"))).collect::<Vec<_>>()
    };
    chain.iter().enumerate().flat_map(link).collect()
}
