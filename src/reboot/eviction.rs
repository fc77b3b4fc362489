//! The Eviction API: what each of its answers means, and when to ask again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    objects::{Budget, Pod},
    pods::covering,
    surge::surged_by,
};
use crate::cluster::{ApiError, stored::Stored};

const AT_ONCE: usize = 16;
/// A budget is watched, so this only guards against a change that it does not show.
const RECHECK: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub enum Answer {
    /// Accepted, or the pod is gone or replaced.
    Leaving,
    Budget,
    /// The server is busy or silent, which says nothing about the pod.
    Later(Duration),
    Refused(String),
}

/// What a budget's answer depends on. While it stays the same, asking again is pointless.
#[derive(Clone, Debug, PartialEq)]
pub struct Circumstances {
    pod_ready: bool,
    budgets: Vec<Option<String>>,
}

impl Circumstances {
    pub fn of(pod: &Pod, budgets: &[Arc<Budget>]) -> Self {
        let versions = covering(pod, budgets).map(|budget| budget.metadata.resource_version.clone());
        Self { pod_ready: pod.status.ready, budgets: versions.collect() }
    }
}

#[derive(Clone, Debug)]
struct Attempt {
    answer: Answer,
    circumstances: Circumstances,
    count: u32,
    again_at: i64,
    first_refused_at: Option<i64>,
    /// Whether the pod was detached, and since when it has been tried so.
    as_is_since: (bool, i64),
}

/// A write to a pod, other than its eviction, that failed.
#[derive(Clone, Debug)]
struct FailedWrite {
    error: String,
    count: u32,
    again_at: i64,
}

/// The latest attempt for each pod, by UID. Losing it costs one more request per pod.
#[derive(Clone, Debug, Default)]
pub struct Attempts {
    evictions: BTreeMap<String, Attempt>,
    /// Pods that the API server would not let a surge detach.
    pub undetachable: BTreeSet<String>,
    /// Pods that an eviction did not find, although a cache may still hold them.
    pub gone: BTreeSet<String>,
    /// Each waits by itself, so that one pod's errors hold up nothing else.
    failed_writes: BTreeMap<String, FailedWrite>,
    /// Something keeps taking the turn's marks off the node, so only those that safety needs are put back.
    pub marks_are_contested: bool,
    /// The failed check that was last written to the node.
    pub marked_failure: Option<String>,
}

fn growing_wait(failures: u32) -> Duration {
    Duration::from_millis(250 << failures.min(7)).min(RECHECK)
}

fn until(then_millis: i64, now_millis: i64) -> Duration {
    Duration::from_millis((then_millis - now_millis).max(0) as u64)
}

pub fn interpret(result: &Result<(), ApiError>) -> Answer {
    let Err(error) = result else { return Answer::Leaving };
    let details = error.status().and_then(|status| status.details.as_ref());
    let has_cause = |reason| details.is_some_and(|details| details.causes.iter().any(|cause| cause.reason == reason));
    let hinted = Duration::from_secs(details.map_or(0, |details| details.retry_after_seconds).into());
    let message = error.status().map_or("", |status| &status.message);
    match error.code() {
        404 if error.is_absent() => Answer::Leaving,
        409 if message.contains("UID") => Answer::Leaving,
        403 if has_cause("NamespaceTerminating") => Answer::Leaving,
        429 if has_cause("DisruptionBudget") => Answer::Budget,
        // Operators such as KubeVirt's refuse through a webhook, with a 429 and a reason worth showing.
        429 if message.contains("admission webhook") => Answer::Refused(error.to_string()),
        0 | 409 | 429 | 502..=504 => Answer::Later(hinted),
        _ => Answer::Refused(error.to_string()),
    }
}

impl Attempts {
    pub fn note(&mut self, pod: &Pod, circumstances: Circumstances, answer: Answer, now_millis: i64) {
        let earlier = self.evictions.get(pod.id());
        let count = earlier.map_or(0, |attempt| attempt.count);
        let first_refused_at =
            (answer != Answer::Leaving).then(|| earlier.and_then(|it| it.first_refused_at).unwrap_or(now_millis));
        let is_detached = surged_by(pod).is_some();
        let as_is_since = earlier
            .map(|it| it.as_is_since)
            .filter(|(was, _)| *was == is_detached)
            .unwrap_or((is_detached, now_millis));
        let wait = match answer {
            Answer::Leaving | Answer::Budget => RECHECK,
            Answer::Later(hinted) => hinted.max(growing_wait(count)).min(RECHECK),
            Answer::Refused(_) => growing_wait(count),
        };
        let again_at = now_millis + wait.as_millis() as i64;
        self.evictions.insert(
            pod.id().into(),
            Attempt { answer, circumstances, count: count + 1, again_at, first_refused_at, as_is_since },
        );
    }

    /// Returns whether it is the pod's first.
    pub fn note_failed_write(&mut self, pod: &Pod, error: &ApiError, now_millis: i64) -> bool {
        let count = self.failed_writes.get(pod.id()).map_or(0, |write| write.count);
        let again_at = now_millis + growing_wait(count).as_millis() as i64;
        self.failed_writes
            .insert(pod.id().into(), FailedWrite { error: error.to_string(), count: count + 1, again_at });
        count == 0
    }

    /// The error of the pod's last write, while it is too soon for the next.
    pub fn write_error(&self, pod: &Pod, now_millis: i64) -> Option<&str> {
        self.failed_writes.get(pod.id()).filter(|write| write.again_at > now_millis).map(|write| write.error.as_str())
    }

    pub fn next_write_retry(&self, now_millis: i64) -> Option<Duration> {
        self.failed_writes.values().map(|write| until(write.again_at, now_millis)).filter(|wait| !wait.is_zero()).min()
    }

    /// For how long every attempt to evict the pod has failed.
    pub fn refused_for(&self, pod: &Pod, now_millis: i64) -> Option<Duration> {
        Some(until(now_millis, self.evictions.get(pod.id())?.first_refused_at?))
    }

    /// The same, but without the refusals that led to its surge.
    pub fn refused_as_is_for(&self, pod: &Pod, now_millis: i64) -> Option<Duration> {
        Some(until(now_millis, self.evictions.get(pod.id())?.as_is_since.1))
    }

    /// The pods to ask for now: one per budget, since the server handles a budget's evictions one by one anyway.
    pub fn due(&self, pods: &[&Arc<Pod>], budgets: &[Arc<Budget>], now_millis: i64) -> Vec<(Arc<Pod>, Circumstances)> {
        let mut asked = BTreeSet::new();
        let due = pods.iter().filter_map(|pod| {
            let circumstances = Circumstances::of(pod, budgets);
            let is_due = self.evictions.get(pod.id()).is_none_or(|attempt| {
                let refused = matches!(attempt.answer, Answer::Budget | Answer::Refused(_));
                attempt.again_at <= now_millis || (refused && attempt.circumstances != circumstances)
            });
            (is_due && covering(pod, budgets).all(|budget| asked.insert(budget.id())))
                .then(|| (Arc::clone(pod), circumstances))
        });
        due.take(AT_ONCE).collect()
    }

    pub fn next_due(&self, pods: &[&Arc<Pod>], now_millis: i64) -> Option<Duration> {
        let soonest =
            pods.iter().filter_map(|pod| self.evictions.get(pod.id())).map(|attempt| attempt.again_at).min()?;
        Some(until(soonest, now_millis))
    }

    /// Whether its budget has said no, and has not changed since.
    pub fn is_refused_by_budget(&self, pod: &Pod, budgets: &[Arc<Budget>]) -> bool {
        self.evictions.get(pod.id()).is_some_and(|attempt| {
            attempt.answer == Answer::Budget && attempt.circumstances == Circumstances::of(pod, budgets)
        })
    }

    pub fn last_answer(&self, pod: &Pod) -> Option<&Answer> {
        self.evictions.get(pod.id()).map(|attempt| &attempt.answer)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::{Target, error::Cause};

    fn answer(status: Value) -> Answer {
        let cause = Cause::Refused(serde_json::from_value(status).unwrap());
        interpret(&Err(ApiError::new("create", &Target::all::<Pod>().subresource("eviction"), cause)))
    }

    #[test]
    fn every_answer_has_a_meaning() {
        let caused = |code, reason| json!({"code": code, "details": {"causes": [{"reason": reason}]}});
        assert_eq!(interpret(&Ok(())), Answer::Leaving);
        assert_eq!(answer(json!({"code": 404, "details": {"name": "web"}})), Answer::Leaving);
        assert_eq!(
            answer(json!({"code": 409, "message": "Precondition failed: UID in precondition"})),
            Answer::Leaving
        );
        assert_eq!(answer(caused(403, "NamespaceTerminating")), Answer::Leaving);
        assert_eq!(answer(caused(429, "DisruptionBudget")), Answer::Budget);
        assert_eq!(
            answer(json!({"code": 429, "details": {"retryAfterSeconds": 3}})),
            Answer::Later(Duration::from_secs(3))
        );
        assert_eq!(answer(json!({"code": 504})), Answer::Later(Duration::ZERO));
        for (code, message) in
            [(500, "more than one"), (403, "pdb disruption budget is negative"), (429, "admission webhook x")]
        {
            assert!(
                matches!(answer(json!({"code": code, "message": message})), Answer::Refused(text) if text.contains(message))
            );
        }
    }

    #[test]
    fn a_refused_pod_is_due_when_its_budget_changes() {
        let pod = |uid| Arc::new(serde_json::from_value::<Pod>(json!({"metadata": {"uid": uid}})).unwrap());
        let budget = |version| {
            let budget = json!({"metadata": {"uid": "b", "resourceVersion": version}, "spec": {"selector": {}}});
            [Arc::new(serde_json::from_value::<Budget>(budget).unwrap())]
        };
        let (first, second, mut attempts) = (pod("1"), pod("2"), Attempts::default());
        assert_eq!(attempts.due(&[&first, &second], &budget("1"), 0).len(), 1);

        attempts.note(&first, Circumstances::of(&first, &budget("1")), Answer::Budget, 0);
        assert!(attempts.due(&[&first], &budget("1"), 29_000).is_empty());
        assert_eq!(attempts.due(&[&first], &budget("2"), 1).len(), 1);
        assert_eq!(attempts.due(&[&first], &budget("1"), 30_000).len(), 1);
    }
}
