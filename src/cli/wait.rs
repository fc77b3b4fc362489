//! `keelson wait`, and the waiting of `keelson apply --wait`: by watch, with a live table, failing early.

use std::{collections::BTreeMap, str::FromStr, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

use super::{
    Access, Failure,
    apply::short_name,
    inputs::{RuleFiles, with_cluster_rules},
    output::{Progress, row},
    why,
};
use crate::{
    api::{
        inventory::Key,
        values::{parse_duration, show_duration},
    },
    bundle::watches::Seen,
    cluster::{
        Cluster, Target,
        cache::{Bell, Cache},
        cause::Inquiry,
        discovery::{Discovery, Kind},
        judge::Judge,
    },
    readiness::{self, State, Verdict, rules::Rules},
    text::{counted, one_line},
};

/// A controller may report a failure that its very next attempt clears.
const FAILURE_LASTS: Duration = Duration::from_secs(2);
const EXPLAINED: usize = 5;

#[derive(Clone)]
pub struct Reference {
    kind: String,
    name: String,
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts =
            text.split_once('/').filter(|(kind, name)| !kind.is_empty() && !name.is_empty() && !name.contains('/'));
        parts
            .map(|(kind, name)| Self { kind: kind.into(), name: name.into() })
            .ok_or("write it as KIND/NAME, such as deploy/web")
    }
}

#[derive(clap::Args)]
pub struct Patience {
    /// How long to wait
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
}

#[derive(clap::Args)]
pub struct Options {
    /// The objects, such as deploy/web or certificates.cert-manager.io/shop
    #[arg(value_name = "KIND/NAME", required = true)]
    objects: Vec<Reference>,
    #[command(flatten)]
    patience: Patience,
    #[command(flatten)]
    rules: RuleFiles,
}

pub struct Subject {
    pub key: Key,
    pub kind: Kind,
    /// A collection that holds it.
    pub watch: Target,
    /// As last seen.
    pub object: Option<Value>,
}

pub async fn find(
    cluster: &Cluster,
    discovery: &Discovery,
    namespace: &str,
    reference: &Reference,
) -> Result<Subject, Failure> {
    let kind = discovery.by_nickname(&reference.kind).map_err(Failure::Failed)?;
    let watch = kind.within(namespace).named(&reference.name);
    let key = Key {
        group: kind.all.group.clone(),
        kind: kind.name.clone(),
        namespace: watch.namespace.clone().unwrap_or_default(),
        name: reference.name.clone(),
    };
    let object = cluster
        .get(&watch)
        .await?
        .ok_or_else(|| Failure::Failed(format!("{key} was not found; check the name and -n")))?;
    Ok(Subject { key, kind: kind.clone(), watch, object: Some(object) })
}

pub async fn run(access: &Access, options: Options) -> Result<(), Failure> {
    let (rules, cluster) = (options.rules.read()?, access.connect().await?);
    let (discovery, rules) = (Discovery::read(&cluster).await?, with_cluster_rules(rules, &cluster).await?);
    let mut subjects = Vec::new();
    for reference in &options.objects {
        subjects.push(find(&cluster, &discovery, access.namespace(&cluster), reference).await?);
    }
    Waiter { cluster: &cluster, rules: &rules, accepts_suspended: false }.wait(&mut subjects, &options.patience).await
}

pub struct Waiter<'a> {
    pub cluster: &'a Cluster,
    pub rules: &'a Rules,
    /// Whether an object whose own manifest suspends it counts as done.
    pub accepts_suspended: bool,
}

/// A subject's verdict, and what would change it.
struct Judged {
    verdict: Verdict,
    seen: Option<Arc<Seen>>,
    again: Option<Instant>,
    failed_since: Option<Instant>,
}

impl Waiter<'_> {
    fn is_done(&self, verdict: &Verdict) -> bool {
        if self.accepts_suspended { verdict.is_as_asked() } else { verdict.state == State::Ready }
    }

    /// Leaves each subject that it followed as it last saw it.
    pub async fn wait(&self, subjects: &mut Vec<Subject>, patience: &Patience) -> Result<(), Failure> {
        let (began, bell, judge) = (Instant::now(), Bell::default(), Judge::default());
        let (mut changes, mut progress) = (bell.subscribe(), Progress::new(row(["OBJECT", "STATE", "DETAIL"])));
        let is_inert = |subject: &Subject| {
            readiness::never_has_status(&subject.key.group, &subject.key.kind)
                && !self.rules.covers(&subject.key.group, &subject.key.kind)
        };
        let is_going = |subject: &Subject| {
            subject.object.as_ref().is_some_and(|object| object["metadata"]["deletionTimestamp"].is_string())
        };
        let total = subjects.len();
        subjects.retain(|subject| !(self.accepts_suspended && is_inert(subject) && !is_going(subject)));
        let mut caches = BTreeMap::<Target, Cache<Seen>>::new();
        let mut judged: Vec<Option<Judged>> = subjects.iter().map(|_| None).collect();
        loop {
            changes.mark_unchanged();
            for (subject, judged) in subjects.iter_mut().zip(&mut judged) {
                self.update(subject, caches.get(&subject.watch), judged, &judge, began).await;
            }
            let all = || subjects.iter().zip(judged.iter().flatten());
            progress.show(
                all()
                    .map(|(subject, judged)| {
                        row([
                            &short_name(&subject.key),
                            &format!("{:?}", judged.verdict.state),
                            &judged.verdict.message,
                        ])
                    })
                    .collect(),
            );

            let unready: Vec<_> = all().filter(|(_, judged)| !self.is_done(&judged.verdict)).collect();
            if unready.is_empty() {
                let suspended = all().filter(|(_, judged)| judged.verdict.state != State::Ready).count();
                let note = if suspended > 0 { format!(", {suspended} suspended as asked") } else { String::new() };
                super::output::say(format!("{} ready{note}", counted(total - suspended, "object")));
                return Ok(());
            }
            let has_failed =
                |judged: &Judged| judged.failed_since.is_some_and(|since| since.elapsed() >= FAILURE_LASTS);
            let failed: Vec<_> = unready.iter().filter(|(_, judged)| has_failed(judged)).copied().collect();
            if !failed.is_empty() {
                return Err(self.explain(format!("{} failed", counted(failed.len(), "object")), &failed, &judge).await);
            }
            if began.elapsed() >= patience.timeout {
                let summary = format!(
                    "timed out after {} with {} not ready",
                    show_duration(patience.timeout),
                    counted(unready.len(), "object")
                );
                return Err(self.explain(summary, &unready, &judge).await);
            }

            // All of them, since what is ready now can fail while the others are awaited.
            for subject in subjects.iter() {
                let cache = caches
                    .entry(subject.watch.clone())
                    .or_insert_with(|| Cache::watch(self.cluster, &subject.watch, &bell));
                if let Some(fault) = cache.fault().filter(|fault| matches!(fault.code(), 401 | 403)) {
                    return Err(fault.into());
                }
            }
            let alarms = judged
                .iter()
                .flatten()
                .flat_map(|judged| [judged.again, judged.failed_since.map(|since| since + FAILURE_LASTS)]);
            let _ = tokio::time::timeout_at(
                alarms.flatten().fold(began + patience.timeout, Instant::min),
                changes.changed(),
            )
            .await;
        }
    }

    async fn update(
        &self,
        subject: &mut Subject,
        cache: Option<&Cache<Seen>>,
        judged: &mut Option<Judged>,
        judge: &Judge,
        began: Instant,
    ) {
        let mut seen = judged.as_ref().and_then(|judged| judged.seen.clone());
        let mut changed =
            judged.as_ref().is_none_or(|judged| judged.again.is_some_and(|again| again <= Instant::now()));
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
            Some(object) => judge.verdict(self.cluster, &subject.kind, object, self.rules, began.elapsed()).await,
            // It went between the apply and the start of the watch.
            None if expires_at_once => (Verdict::expired(), None),
            None => (Verdict::new(State::Failed, "it was deleted"), None),
        };
        let verdict = if seen.as_ref().is_some_and(|seen| seen.is_gone) { verdict.after_deletion() } else { verdict };
        let failed_since = (verdict.state == State::Failed)
            .then(|| judged.as_ref().and_then(|judged| judged.failed_since).unwrap_or_else(Instant::now));
        *judged = Some(Judged { verdict, seen, again: again.map(|again| Instant::now() + again), failed_since });
    }

    async fn explain(&self, summary: String, unready: &[(&Subject, &Judged)], judge: &Judge) -> Failure {
        let discovery = Discovery::read(self.cluster).await.unwrap_or_default();
        let inquiry = Inquiry { cluster: self.cluster, discovery: &discovery, judge, rules: self.rules };
        let mut lines = vec![format!("{summary}:")];
        for (subject, judged) in unready.iter().take(EXPLAINED) {
            match subject.object.clone() {
                Some(object) => lines
                    .extend(why::lines(&inquiry.trace(&subject.kind, object).await).iter().map(|line| one_line(line))),
                None => lines.push(format!("{}: {}", subject.key, judged.verdict.message)),
            }
        }
        Failure::Failed(lines.join("\n"))
    }
}
