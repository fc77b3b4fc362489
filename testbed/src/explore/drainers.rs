//! Drains a node as other tools do, with their marks, API versions and retries. Their pauses are cut to a fifth.

use std::time::Duration;

use futures::future::join_all;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    history::{Attempt, Recorder, belongs_to_node, is_leaving, now},
    scenario::{Drain, Drainer, Foreign},
};
use crate::{
    World,
    api::{NODES, items, name, text},
    surge::evict,
    wait::until,
};

/// How long after the surge's timeout a drainer that would never give up is stopped, if the webhook still holds it.
const PATIENCE: Duration = Duration::from_secs(20);
/// And after how many refusals in a row by something else, such as a budget.
const OTHER_REFUSALS: usize = 3;

struct Run<'a> {
    world: &'a World,
    recorder: &'a Recorder,
    drain: &'a Drain,
    timeout: Duration,
}

/// Returns once every drain has ended, and has taken its marks off its node.
pub async fn run(world: &World, foreign: &Foreign, recorder: &Recorder) {
    let timeout = Duration::from_secs(foreign.timeout_seconds);
    join_all(foreign.drains.iter().map(|drain| Run { world, recorder, drain, timeout }.drain())).await;
}

impl Run<'_> {
    async fn drain(self) {
        let Drain { at, node, drainer } = self.drain;
        sleep(Duration::from_millis(*at)).await;
        self.recorder.note(format!("{drainer:?} drains {node}")).await;
        self.set_marks(true).await;
        if *drainer == Drainer::ClusterAutoscaler {
            sleep(Duration::from_secs(1)).await;
        }
        // These list again. Without a limit, a pod that is pinned to the node would keep them going for ever.
        let passes = if matches!(drainer, Drainer::Karpenter | Drainer::ClusterApi) { 2 } else { 1 };
        let path = format!("/api/v1/namespaces/{}/pods?fieldSelector=spec.nodeName%3D{node}", self.world.namespace);
        for _ in 0..passes {
            let mut pods = self.world.api.list(&path).await;
            pods.retain(|pod| !belongs_to_node(pod) && !is_leaving(pod));
            if join_all(pods.iter().map(|pod| self.evict(pod))).await.contains(&false) {
                break;
            }
        }
        self.set_marks(false).await;
        self.recorder.note(format!("{drainer:?} leaves {node}")).await;
    }

    async fn set_marks(&self, is_marked: bool) {
        let (api, path) = (&self.world.api, format!("{NODES}/{}", self.drain.node));
        let key = match self.drain.drainer {
            Drainer::Karpenter => Some("karpenter.sh/disrupted"),
            Drainer::ClusterAutoscaler => Some("ToBeDeletedByClusterAutoscaler"),
            _ => None,
        };
        if let Some(key) = key {
            until("the drainer's taint", async || {
                let node = api.get(&path).await;
                let others = items(&node["spec"]["taints"]).iter().filter(|taint| taint["key"] != key).cloned();
                let taints = others.chain(is_marked.then(|| json!({"key": key, "effect": "NoSchedule"})));
                let seen = json!({"resourceVersion": node["metadata"]["resourceVersion"]});
                let patch = json!({"metadata": seen, "spec": {"taints": Vec::from_iter(taints)}});
                api.try_patch(&path, patch).await.is_ok()
            })
            .await;
        }
        if self.drain.drainer.cordons() {
            api.patch(&path, json!({"spec": {"unschedulable": is_marked}})).await;
        }
    }

    /// Returns false if the drainer gave up.
    async fn evict(&self, pod: &Value) -> bool {
        let (drainer, uid) = (self.drain.drainer, text(&pod["metadata"]["uid"]));
        let version = if drainer == Drainer::ClusterAutoscaler { "v1beta1" } else { "v1" };
        let options = if drainer == Drainer::Karpenter { json!({"preconditions": {"uid": uid}}) } else { json!({}) };
        let (began, mut backoff, mut other_refusals) = (Instant::now(), 100, 0);
        loop {
            let sent = now();
            let answer = evict(&self.world.api, pod, version, options.clone()).await;
            let (code, message) = answer.map_or_else(|it| (it.code, it.message), |_| (201, String::new()));
            let words = format!("{drainer:?} gives up on {}: {code} {message:.200}", name(pod));
            let attempt = Attempt { uid: uid.into(), sent, answered: now(), code, message };
            other_refusals = if attempt.is_refused_by_webhook() { 0 } else { other_refusals + 1 };
            self.recorder.amend(|history| history.attempts.push(attempt));
            if matches!(code, 201 | 404 | 409) {
                return true;
            }
            let (pause, patience) = match drainer {
                Drainer::Kubectl => (1000, self.timeout + PATIENCE),
                Drainer::Karpenter => (backoff, self.timeout + PATIENCE),
                // Its two minutes, against the surge's three.
                Drainer::ClusterAutoscaler => (2000, self.timeout * 2 / 3),
                Drainer::ClusterApi => (4000, self.timeout + PATIENCE),
                Drainer::Descheduler => (0, Duration::ZERO),
            };
            if began.elapsed() >= patience || (other_refusals >= OTHER_REFUSALS && began.elapsed() >= self.timeout) {
                self.recorder.note(words).await;
                return false;
            }
            backoff = (2 * backoff).min(2000);
            sleep(Duration::from_millis(pause)).await;
        }
    }
}
