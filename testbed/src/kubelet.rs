//! What kubelets do to pods: start those that are bound to a running node, and finish those that are deleted.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Mutex,
    time::{Duration, Instant},
};

use futures::StreamExt;
use http::Method;
use serde_json::{Value, json};
use tokio::sync::Notify;

use crate::api::{Api, items, name, text};

#[derive(Default)]
pub struct Rules {
    /// When each running node booted.
    pub running: BTreeMap<String, Instant>,
    /// Pods with these `app` labels do not become ready when they start.
    pub stalled: BTreeSet<String>,
    /// Pods with these `app` labels crash when they start.
    pub crashing: BTreeSet<String>,
    /// Pods with these `app` labels do not finish terminating.
    pub lingering: BTreeSet<String>,
    pub start_time: Duration,
    /// How long pods with these `app` labels take to start, in place of `start_time`, and to stop.
    pub times: BTreeMap<String, (Duration, Duration)>,
}

#[derive(Default)]
pub struct Kubelets {
    rules: Mutex<Rules>,
    changed: Notify,
}

struct TrackedPod {
    pod: Value,
    bound: Instant,
    /// The boot of its node in which it became ready.
    started_in: Option<Instant>,
    stopping_since: Option<Instant>,
    is_deleted: bool,
}

impl Kubelets {
    pub fn amend(&self, amend: impl FnOnce(&mut Rules)) {
        amend(&mut self.rules.lock().unwrap());
        self.changed.notify_one();
    }

    pub async fn run(&self, api: Api) {
        let (mut changes, mut pods) =
            (api.watch("v1", "pods").ready_chunks(256), BTreeMap::<String, TrackedPod>::new());
        let mut unsettled = false;
        loop {
            tokio::select! {
                Some(changes) = changes.next() => for (pod, gone) in changes {
                    let uid = text(&pod["metadata"]["uid"]).to_owned();
                    let earlier = pods.remove(&uid);
                    if !gone && pod["spec"]["nodeName"].is_string() {
                        let (bound, started_in, stopping_since) = earlier
                            .map_or((Instant::now(), None, None), |tracked| (tracked.bound, tracked.started_in, tracked.stopping_since));
                        pods.insert(uid, TrackedPod { pod, bound, started_in, stopping_since, is_deleted: false });
                    }
                },
                () = self.changed.notified() => {}
                () = tokio::time::sleep(Duration::from_millis(25)), if unsettled => {}
            }
            unsettled = false;
            // Each call takes a connection.
            for batch in Vec::from_iter(pods.values_mut()).chunks_mut(16) {
                unsettled |= futures::future::join_all(batch.iter_mut().map(|tracked| self.sync_pod(&api, tracked)))
                    .await
                    .contains(&false);
            }
        }
    }

    /// Returns whether the pod needs nothing more until something changes.
    async fn sync_pod(&self, api: &Api, tracked: &mut TrackedPod) -> bool {
        let pod = &tracked.pod;
        let app = text(&pod["metadata"]["labels"]["app"]);
        let (boot, stalled, crashing, lingering, (start_time, stop_time)) = {
            let rules = self.rules.lock().unwrap();
            let Some(boot) = rules.running.get(text(&pod["spec"]["nodeName"])) else { return true };
            let [stalled, crashing, lingering] =
                [&rules.stalled, &rules.crashing, &rules.lingering].map(|apps| apps.contains(app));
            let times = rules.times.get(app).copied().unwrap_or((rules.start_time, Duration::ZERO));
            (*boot, stalled, crashing, lingering, times)
        };
        let path = format!("/api/v1/namespaces/{}/pods/{}", text(&pod["metadata"]["namespace"]), name(pod));
        let uid = &pod["metadata"]["uid"];
        if pod["metadata"]["deletionTimestamp"].is_string() {
            if lingering || tracked.is_deleted || pod["metadata"]["deletionGracePeriodSeconds"] == 0 {
                return true;
            }
            if tracked.stopping_since.get_or_insert_with(Instant::now).elapsed() < stop_time {
                return false;
            }
            let options = json!({"gracePeriodSeconds": 0, "preconditions": {"uid": uid}});
            let answer = api.send(Method::DELETE, &path, "application/json", &options).await;
            tracked.is_deleted = !answer.is_err_and(|refusal| !matches!(refusal.code, 404 | 409));
            return tracked.is_deleted;
        }
        if matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed") {
            return true;
        }

        let starting = tracked.bound.max(boot).elapsed() < start_time;
        if !stalled && !crashing && !starting {
            tracked.started_in = Some(boot);
        }
        let ready = if tracked.started_in == Some(boot) { "True" } else { "False" };
        let crashed = crashing && !starting && ready == "False";
        let shows_crash = pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"] == "CrashLoopBackOff";
        let shows_readiness = items(&pod["status"]["conditions"])
            .iter()
            .any(|condition| condition["type"] == "Ready" && condition["status"] == ready);
        // A test may write a crash of its own into the status of a stalled pod.
        if shows_readiness && (shows_crash || !crashed) {
            return !starting;
        }
        let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        let conditions =
            ["Ready", "ContainersReady"].map(|kind| json!({"type": kind, "status": ready, "lastTransitionTime": now}));
        let seen = json!({"uid": uid, "resourceVersion": pod["metadata"]["resourceVersion"]});
        let container = |spec| container_status(spec, ready == "True", crashed, &now);
        let containers: Vec<_> = items(&pod["spec"]["containers"]).iter().map(container).collect();
        let patch = json!({"metadata": seen, "status": {"phase": "Running", "conditions": conditions, "containerStatuses": containers}});
        match api.send(Method::PATCH, &format!("{path}/status"), "application/strategic-merge-patch+json", &patch).await
        {
            Ok(patched) => tracked.pod = patched,
            Err(refusal) => return matches!(refusal.code, 404 | 409 | 422),
        }
        !starting
    }
}

pub fn container_status(spec: &Value, ready: bool, crashed: bool, now: &str) -> Value {
    let mut status = json!({"name": spec["name"], "image": spec["image"], "ready": ready});
    if crashed {
        let message = format!("back-off 40s restarting failed container={}", text(&spec["name"]));
        status["state"] = json!({"waiting": {"reason": "CrashLoopBackOff", "message": message}});
        status["lastState"] =
            json!({"terminated": {"exitCode": 1, "reason": "Error", "startedAt": now, "finishedAt": now}});
        (status["restartCount"], status["started"]) = (json!(3), json!(false));
    } else {
        status["state"] = json!({"running": {"startedAt": now}});
    }
    status
}
