//! The Eviction API: what each of its answers means, and when to ask again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use super::{
    pdb::{Pdb, covering},
    pod::Pod,
    surge::surged_by,
};
use crate::cluster::{ApiError, meta::Meta};

const AT_ONCE: usize = 16;
/// A budget is watched, so this only guards against a change that it does not show.
const RECHECK: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq)]
pub enum EvictionResult {
    /// Accepted, or the pod is gone or replaced.
    Leaving,
    Pdb,
    /// The server is busy or silent, which says nothing about the pod.
    Later {
        after: Duration,
        error: String,
    },
    Refused(String),
}

/// What a budget's answer depends on. While it stays the same, asking again is pointless.
#[derive(Clone, Debug, PartialEq)]
pub struct PdbState {
    pod_ready: bool,
    pdbs: Vec<Option<String>>,
}

impl PdbState {
    pub fn of(pod: &Pod, pdbs: &[Arc<Pdb>]) -> Self {
        let versions = covering(pod, pdbs).map(|pdb| pdb.metadata.resource_version.clone());
        Self { pod_ready: pod.status.ready, pdbs: versions.collect() }
    }
}

#[derive(Clone, Debug)]
struct Attempt {
    answer: EvictionResult,
    pdb_state: PdbState,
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
}

fn growing_wait(failures: u32) -> Duration {
    Duration::from_millis(250 << failures.min(7)).min(RECHECK)
}

fn until(then_millis: i64, now_millis: i64) -> Duration {
    Duration::from_millis((then_millis - now_millis).max(0) as u64)
}

pub fn interpret(result: &Result<(), ApiError>) -> EvictionResult {
    let Err(error) = result else { return EvictionResult::Leaving };
    let details = error.status().and_then(|status| status.details.as_ref());
    let has_cause = |reason| details.is_some_and(|details| details.causes.iter().any(|cause| cause.reason == reason));
    let hinted = Duration::from_secs(details.map_or(0, |details| details.retry_after_seconds).into());
    let message = error.status().map_or("", |status| &status.message);
    match error.code() {
        404 if error.is_absent() => EvictionResult::Leaving,
        409 if message.contains("UID") => EvictionResult::Leaving,
        403 if has_cause("NamespaceTerminating") => EvictionResult::Leaving,
        429 if has_cause("DisruptionBudget") => EvictionResult::Pdb,
        // Operators such as KubeVirt's refuse through a webhook, with a 429 and a reason worth showing.
        429 if message.contains("admission webhook") => EvictionResult::Refused(error.to_string()),
        0 | 409 | 429 | 502..=504 => EvictionResult::Later { after: hinted, error: error.to_string() },
        _ => EvictionResult::Refused(error.to_string()),
    }
}

impl Attempts {
    pub fn note(&mut self, pod: &Pod, pdb_state: PdbState, answer: EvictionResult, now_millis: i64) {
        let earlier = self.evictions.get(pod.uid());
        let count = earlier.map_or(0, |attempt| attempt.count);
        let first_refused_at = (answer != EvictionResult::Leaving)
            .then(|| earlier.and_then(|it| it.first_refused_at).unwrap_or(now_millis));
        let is_detached = surged_by(pod).is_some();
        let as_is_since = earlier
            .map(|it| it.as_is_since)
            .filter(|(was, _)| *was == is_detached)
            .unwrap_or((is_detached, now_millis));
        let wait = match answer {
            EvictionResult::Leaving | EvictionResult::Pdb => RECHECK,
            EvictionResult::Later { after, .. } => after.max(growing_wait(count)).min(RECHECK),
            EvictionResult::Refused(_) => growing_wait(count),
        };
        let again_at = now_millis + wait.as_millis() as i64;
        self.evictions.insert(
            pod.uid().into(),
            Attempt { answer, pdb_state, count: count + 1, again_at, first_refused_at, as_is_since },
        );
    }

    /// Returns whether it is the pod's first.
    pub fn note_failed_write(&mut self, pod: &Pod, error: &ApiError, now_millis: i64) -> bool {
        let count = self.failed_writes.get(pod.uid()).map_or(0, |write| write.count);
        let again_at = now_millis + growing_wait(count).as_millis() as i64;
        self.failed_writes
            .insert(pod.uid().into(), FailedWrite { error: error.to_string(), count: count + 1, again_at });
        count == 0
    }

    /// The error of the pod's last write, while it is too soon for the next.
    pub fn write_error(&self, pod: &Pod, now_millis: i64) -> Option<&str> {
        self.failed_writes.get(pod.uid()).filter(|write| write.again_at > now_millis).map(|write| write.error.as_str())
    }

    pub fn next_write_retry(&self, now_millis: i64) -> Option<Duration> {
        self.failed_writes.values().map(|write| until(write.again_at, now_millis)).filter(|wait| !wait.is_zero()).min()
    }

    /// For how long every attempt to evict the pod has failed.
    pub fn refused_for(&self, pod: &Pod, now_millis: i64) -> Option<Duration> {
        Some(until(now_millis, self.evictions.get(pod.uid())?.first_refused_at?))
    }

    /// The same, but without the refusals that led to its surge.
    pub fn refused_as_is_for(&self, pod: &Pod, now_millis: i64) -> Option<Duration> {
        Some(until(now_millis, self.evictions.get(pod.uid())?.as_is_since.1))
    }

    /// The pods to ask for now: one per budget, since the server handles a budget's evictions one by one anyway.
    pub fn due(&self, pods: &[&Arc<Pod>], pdbs: &[Arc<Pdb>], now_millis: i64) -> Vec<(Arc<Pod>, PdbState)> {
        let mut asked = BTreeSet::new();
        let due = pods.iter().filter_map(|pod| {
            let pdb_state = PdbState::of(pod, pdbs);
            let is_due = self.evictions.get(pod.uid()).is_none_or(|attempt| {
                let refused = matches!(attempt.answer, EvictionResult::Pdb | EvictionResult::Refused(_));
                attempt.again_at <= now_millis || (refused && attempt.pdb_state != pdb_state)
            });
            (is_due && covering(pod, pdbs).all(|pdb| asked.insert(pdb.uid()))).then(|| (Arc::clone(pod), pdb_state))
        });
        due.take(AT_ONCE).collect()
    }

    pub fn next_due(&self, pods: &[&Arc<Pod>], now_millis: i64) -> Option<Duration> {
        let soonest =
            pods.iter().filter_map(|pod| self.evictions.get(pod.uid())).map(|attempt| attempt.again_at).min()?;
        Some(until(soonest, now_millis))
    }

    /// Whether its budget has said no, and has not changed since.
    pub fn is_refused_by_pdb(&self, pod: &Pod, pdbs: &[Arc<Pdb>]) -> bool {
        self.evictions.get(pod.uid()).is_some_and(|attempt| {
            attempt.answer == EvictionResult::Pdb && attempt.pdb_state == PdbState::of(pod, pdbs)
        })
    }

    pub fn last_answer(&self, pod: &Pod) -> Option<&EvictionResult> {
        self.evictions.get(pod.uid()).map(|attempt| &attempt.answer)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::cluster::{ResourceRef, error::ErrorKind};

    fn answer(status: Value) -> EvictionResult {
        let cause = ErrorKind::Refused(serde_json::from_value(status).unwrap());
        interpret(&Err(ApiError::new("create", &ResourceRef::all::<Pod>().subresource("eviction"), cause)))
    }

    #[test]
    fn every_answer_has_a_meaning() {
        let caused = |code, reason| json!({"code": code, "details": {"causes": [{"reason": reason}]}});
        assert_eq!(interpret(&Ok(())), EvictionResult::Leaving);
        assert_eq!(answer(json!({"code": 404, "details": {"name": "web"}})), EvictionResult::Leaving);
        assert_eq!(
            answer(json!({"code": 409, "message": "Precondition failed: UID in precondition"})),
            EvictionResult::Leaving
        );
        assert_eq!(answer(caused(403, "NamespaceTerminating")), EvictionResult::Leaving);
        assert_eq!(answer(caused(429, "DisruptionBudget")), EvictionResult::Pdb);
        assert!(
            matches!(answer(json!({"code": 429, "details": {"retryAfterSeconds": 3}})), EvictionResult::Later { after, .. } if after == Duration::from_secs(3))
        );
        assert!(matches!(answer(json!({"code": 504})), EvictionResult::Later { after, .. } if after == Duration::ZERO));
        for (code, message) in
            [(500, "more than one"), (403, "pdb disruption budget is negative"), (429, "admission webhook x")]
        {
            assert!(
                matches!(answer(json!({"code": code, "message": message})), EvictionResult::Refused(text) if text.contains(message))
            );
        }
    }

    #[test]
    fn a_refused_pod_is_due_when_its_budget_changes() {
        let pod = |uid| Arc::new(serde_json::from_value::<Pod>(json!({"metadata": {"uid": uid}})).unwrap());
        let pdb = |version| {
            let pdb = json!({"metadata": {"uid": "b", "resourceVersion": version}, "spec": {"selector": {}}});
            [Arc::new(serde_json::from_value::<Pdb>(pdb).unwrap())]
        };
        let (first, second, mut attempts) = (pod("1"), pod("2"), Attempts::default());
        assert_eq!(attempts.due(&[&first, &second], &pdb("1"), 0).len(), 1);

        attempts.note(&first, PdbState::of(&first, &pdb("1")), EvictionResult::Pdb, 0);
        assert!(attempts.due(&[&first], &pdb("1"), 29_000).is_empty());
        assert_eq!(attempts.due(&[&first], &pdb("2"), 1).len(), 1);
        assert_eq!(attempts.due(&[&first], &pdb("1"), 30_000).len(), 1);
    }
}
