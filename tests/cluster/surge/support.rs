//! Evictions, a pair of replicas, and a watch that judges a workload from outside.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
pub use keelson_testbed::api::{Refusal, SURGE_REGISTRATION};
use keelson_testbed::process::free_port;
use tokio::task::JoinSet;

pub use crate::support::*;

pub async fn surge_world(machines: usize) -> World {
    World::with_surge_alone(KEELSON, machines).await
}

/// The one pod of `web`, on node-1, whose replacement will not become ready until the test lets it.
pub async fn lone_pod(world: &World) -> Value {
    world.deploy("web", 1, on_node("node-1")).await;
    world.stall_pods("web", true);
    world.pods("web").await.remove(0)
}

/// The part of a Deployment that gives each pod a node of its own, and these nodes whenever it can.
pub fn apart(app: &str, nodes: &[&str]) -> Value {
    let key = "kubernetes.io/hostname";
    let preference = json!({"matchExpressions": [{"key": key, "operator": "In", "values": nodes}]});
    let others = json!({"topologyKey": key, "labelSelector": {"matchLabels": {"app": app}}});
    json!({"spec": {"template": {"spec": {"affinity": {
        "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]},
        "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [others]},
    }}}}})
}

pub async fn pod_on(world: &World, app: &str, node: &str) -> Value {
    let pod = world.pods(app).await.into_iter().find(|pod| pod["spec"]["nodeName"] == node);
    pod.unwrap_or_else(|| panic!("{app} has no pod on {node}"))
}

pub fn pod_path(pod: &Value) -> String {
    format!("/api/v1/namespaces/{}/pods/{}", text(&pod["metadata"]["namespace"]), name(pod))
}

pub fn eviction(pod: &Value) -> Value {
    let metadata = json!({"name": name(pod), "namespace": pod["metadata"]["namespace"]});
    json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata})
}

pub async fn evict_with(api: &Api, pod: &Value, extra: Value) -> Result<Value, Refusal> {
    api.try_create(&format!("{}/eviction", pod_path(pod)), merged(eviction(pod), extra)).await
}

pub async fn evict(world: &World, pod: &Value) -> Result<Value, Refusal> {
    evict_with(&world.api, pod, json!({})).await
}

/// The webhook, not a budget, has asked the caller to try again.
#[track_caller]
pub fn assert_held(answer: Result<Value, Refusal>) {
    let refusal = answer.expect_err("the eviction was let through");
    assert!(refusal.code == 429 && refusal.message.contains("evictions.surge.keelson.dev"), "{refusal:?}");
}

pub fn is_detached(pod: &Value) -> bool {
    pod["metadata"]["deletionTimestamp"].is_null() && pod["metadata"]["ownerReferences"][0]["kind"] != "ReplicaSet"
}

/// Waits until the pod is detached and its ReplicaSet has made another, and returns it as it is then.
pub async fn until_surging(world: &World, pod: &Value) -> Value {
    let app = text(&pod["metadata"]["labels"]["app"]);
    until(&format!("the replacement of {}", name(pod)), async || {
        let pods = world.pods(app).await;
        let detached = pods.iter().find(|it| name(it) == name(pod) && is_detached(it));
        detached.filter(|_| pods.iter().any(|it| !is_ready(it))).cloned()
    })
    .await
}

/// Nothing has written the pod since it was read.
pub async fn assert_untouched(world: &World, pod: &Value) {
    assert_eq!(world.api.get(&pod_path(pod)).await["metadata"], pod["metadata"]);
}

/// The API server calls the standby, so every test with a pair has one replica answer and the other act.
pub struct Pair {
    pub leader: Operator,
    pub standby: Operator,
    /// Clients of the leader's and the standby's webhook port.
    pub webhooks: [Api; 2],
    /// The registered path, with its token.
    pub path: String,
}

impl Pair {
    pub async fn start(world: &World, flags: &[&str]) -> Self {
        let ports = [free_port(), free_port()];
        let leader = world.spawn_surge_replica(ports[0], ports[1], flags).await;
        until("a leader", async || leader.leads()).await;
        let standby = world.spawn_surge_replica(ports[1], ports[1], flags).await;
        until("both replicas", async || leader.is_ready() && standby.is_ready() && leader.has_reached_surge_webhook())
            .await;

        let config = world.api.get(SURGE_REGISTRATION).await["webhooks"][0]["clientConfig"].take();
        let client = async |port: u16| {
            let cluster = json!({"server": format!("https://127.0.0.1:{port}"), "certificate-authority-data": config["caBundle"]});
            let kubeconfig = json!({
                "current-context": "webhook",
                "clusters": [{"name": "webhook", "cluster": cluster}],
                "contexts": [{"name": "webhook", "context": {"cluster": "webhook"}}],
            });
            let file = world.folder().join(format!("webhook-{port}.kubeconfig"));
            std::fs::write(&file, kubeconfig.to_string()).unwrap();
            Api::connect(&file).await
        };
        let path = format!("/{}", text(&config["url"]).rsplit('/').next().unwrap());
        Self { leader, standby, webhooks: [client(ports[0]).await, client(ports[1]).await], path }
    }

    /// What one replica answers when it is asked as the API server asks.
    pub async fn review(&self, replica: usize, pod: &Value) -> Value {
        self.webhooks[replica].try_create(&self.path, review_of(pod)).await.unwrap()["response"].take()
    }
}

pub fn review_of(pod: &Value) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1",
        "kind": {"group": "policy", "version": "v1", "kind": "Eviction"},
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "subResource": "eviction",
        "operation": "CREATE",
        "namespace": pod["metadata"]["namespace"],
        "name": name(pod),
        "userInfo": {"username": "drainer"},
        "object": eviction(pod),
        "dryRun": false,
    }})
}

/// Sees every state of an app's pods, so that not even a moment without enough of them is missed.
pub struct Observer {
    app: String,
    replicas: usize,
    seen: Arc<Mutex<Seen>>,
    _task: JoinSet<()>,
}

#[derive(Default)]
struct Seen {
    pods: BTreeMap<String, Value>,
    /// `None` until all the replicas have been seen.
    fewest_serving: Option<usize>,
    most_detached: usize,
}

impl Observer {
    pub async fn start(world: &World, app: &str, replicas: usize) -> Self {
        let (seen, mut task) = (Arc::<Mutex<Seen>>::default(), JoinSet::new());
        let mut changes = world.api.watch_where("v1", "pods", &format!("metadata.namespace={}", world.namespace));
        let (shared, label) = (seen.clone(), json!(app));
        task.spawn(async move {
            while let Some((pod, is_gone)) = changes.next().await {
                let mut seen = shared.lock().unwrap();
                seen.pods.remove(name(&pod));
                if !is_gone && pod["metadata"]["labels"]["app"] == label {
                    seen.pods.insert(name(&pod).into(), pod);
                }
                let serving = seen.pods.values().filter(|pod| is_ready(pod)).count();
                seen.fewest_serving =
                    seen.fewest_serving.map(|fewest| fewest.min(serving)).or((serving == replicas).then_some(serving));
                seen.most_detached = seen.most_detached.max(seen.pods.values().filter(|pod| is_detached(pod)).count());
            }
        });
        until("the watch", async || seen.lock().unwrap().fewest_serving.is_some()).await;
        Self { app: app.into(), replicas, seen, _task: task }
    }

    /// Waits until these pods are gone, and the app has just its replicas: ready, attached and unmarked.
    pub async fn until_replaced(&self, old: &[&Value]) {
        until(&format!("the old pods of {} to be replaced", self.app), async || {
            let is_new = |pod: &Value| {
                let marks = json!([pod["metadata"]["labels"], pod["metadata"]["annotations"]]).to_string();
                is_ready(pod)
                    && !is_detached(pod)
                    && !marks.contains("keelson.dev")
                    && old.iter().all(|old| name(old) != name(pod))
            };
            let seen = self.seen.lock().unwrap();
            seen.pods.len() == self.replicas && seen.pods.values().all(is_new)
        })
        .await;
    }

    pub fn fewest_serving(&self) -> usize {
        self.seen.lock().unwrap().fewest_serving.unwrap()
    }

    /// The app was never below its replicas, and had one surge at a time.
    #[track_caller]
    pub fn assert_kept_serving(&self) {
        let seen = self.seen.lock().unwrap();
        assert_eq!((seen.fewest_serving, seen.most_detached), (Some(self.replicas), 1), "{}", self.app);
    }

    /// Both of the above, and nothing has written the Deployment's spec.
    pub async fn assert_surged(&self, world: &World, old: &[&Value]) {
        self.until_replaced(old).await;
        self.assert_kept_serving();
        assert_eq!(live(world, &deployment(&self.app, 0)).await["metadata"]["generation"], 1, "{}", self.app);
    }
}

/// Waits until the app has only this pod, as it was before its surge but for the label that lets evictions through.
pub async fn until_given_back(world: &World, pod: &Value) {
    let app = text(&pod["metadata"]["labels"]["app"]);
    let mut back = until("the surge to be undone", async || {
        let mut pods = world.pods(app).await;
        pods.pop().filter(|last| pods.is_empty() && last["metadata"]["labels"]["keelson.dev/surge-aborted"].is_string())
    })
    .await;
    back["metadata"]["labels"].as_object_mut().unwrap().remove("keelson.dev/surge-aborted");
    let identity = |pod: &Value| {
        let metadata = &pod["metadata"];
        json!([
            metadata["uid"],
            metadata["labels"],
            metadata["annotations"],
            metadata["ownerReferences"][0]["uid"],
            is_ready(pod)
        ])
    };
    assert_eq!(identity(&back), identity(pod));
}

/// The surge controller's calls in this world.
pub fn surge_calls(world: &World) -> Vec<Value> {
    let mut calls = world.audit();
    calls.retain(|call| text(&call["user"]["username"]).ends_with(":keelson-surge"));
    calls
}

/// The status codes of the surge controller's own evictions of this pod.
pub fn own_evictions(world: &World, pod: &Value) -> Vec<Value> {
    let is_eviction =
        |call: &Value| call["objectRef"]["subresource"] == "eviction" && call["objectRef"]["name"] == name(pod);
    surge_calls(world).into_iter().filter(is_eviction).map(|call| call["responseStatus"]["code"].clone()).collect()
}
