//! Every version of the objects that are checked, as watches showed them.
//!
//! All kinds share one etcd, so their resource versions put everything in one order. Clocks only bound a race.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use futures::StreamExt;
use serde_json::Value;
use tokio::task::JoinSet;

use crate::{
    api::{Api, NODES, items, name, text},
    surge::{REQUESTED, WEBHOOK},
    wait::until,
};

/// The seconds that may pass between a read of Keelson's and the write that rests on it, on a loaded machine.
pub const SLACK: f64 = 3.0;

const WATCHED: [(&str, &str); 7] = [
    ("v1", "pods"),
    ("v1", "nodes"),
    ("keelson.dev/v1alpha1", "nodereboots"),
    ("apps/v1", "deployments"),
    ("apps/v1", "statefulsets"),
    ("apps/v1", "replicasets"),
    ("apps/v1", "daemonsets"),
];

#[derive(Clone, Copy, Debug)]
pub struct Moment {
    pub revision: u64,
    /// When it was seen, which is never before it happened. In seconds of Unix time.
    pub time: f64,
}

pub struct Version {
    pub at: Moment,
    /// Null once it is gone.
    pub object: Value,
}

/// One object's, oldest first.
#[derive(Default)]
pub struct Versions(pub Vec<Version>);

/// A drainer's call to evict a pod.
pub struct Attempt {
    pub uid: String,
    pub sent: f64,
    pub answered: f64,
    pub code: u16,
    pub message: String,
}

/// One of Keelson's calls that changes something, from the audit log.
pub struct Write {
    pub time: f64,
    /// The service account.
    pub by: String,
    /// Such as `create pods/eviction`.
    pub call: String,
    pub name: String,
    pub succeeded: bool,
}

pub struct Run {
    pub node: String,
    /// The revision at which its pod was made.
    pub start: Moment,
    /// Just before its pod ended.
    pub end: Option<Moment>,
    pub has_succeeded: bool,
}

/// A time in which a replica of the surge controller was not ready.
pub struct Outage {
    pub from: f64,
    pub to: f64,
    /// It was the one that the API server calls.
    pub answers: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Evictor {
    Turn,
    SurgeController,
    Drainer,
}

#[derive(Default)]
pub struct History {
    /// By plural and UID.
    objects: BTreeMap<(&'static str, String), Versions>,
    /// When hosts were told to reboot, by node.
    pub orders: Vec<(Moment, String)>,
    /// The run Jobs of the upgrade.
    pub runs: Vec<Run>,
    /// When `keelson release` was run, by node.
    pub releases: Vec<(Moment, String)>,
    /// What the generator did, in words.
    pub notes: Vec<(Moment, String)>,
    /// When the nodes began to need their reboots.
    pub began: f64,
    pub attempts: Vec<Attempt>,
    pub writes: Vec<Write>,
    pub outages: Vec<Outage>,
}

pub fn now() -> f64 {
    jiff::Timestamp::now().as_duration().as_secs_f64()
}

pub fn seconds(timestamp: &Value) -> Option<f64> {
    Some(text(timestamp).parse::<jiff::Timestamp>().ok()?.as_duration().as_secs_f64())
}

pub fn revision(object: &Value) -> u64 {
    text(&object["metadata"]["resourceVersion"]).parse().unwrap()
}

pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"]).iter().find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

/// For a node or a pod.
pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True" && object["metadata"]["deletionTimestamp"].is_null()
}

pub fn is_available(pod: &Value, min_ready_seconds: i64, time: f64) -> bool {
    let since = seconds(&condition(pod, "Ready")["lastTransitionTime"]).unwrap_or_default();
    is_ready(pod) && (min_ready_seconds == 0 || since + min_ready_seconds as f64 <= time)
}

pub fn is_cordoned(node: &Value) -> bool {
    node["spec"]["unschedulable"] == true
}

/// Whether its node's drain leaves it there.
pub fn belongs_to_node(pod: &Value) -> bool {
    matches!(text(&pod["metadata"]["ownerReferences"][0]["kind"]), "DaemonSet" | "Node")
}

pub fn was_evicted(pod: &Value) -> bool {
    condition(pod, "DisruptionTarget")["reason"] == "EvictionByEvictionAPI"
}

pub fn is_leaving(pod: &Value) -> bool {
    pod.is_null() || pod["metadata"]["deletionTimestamp"].is_string()
}

pub fn is_requested(pod: &Value) -> bool {
    pod["metadata"]["labels"][REQUESTED].is_string()
}

/// For a drawn pod.
pub fn is_detached(pod: &Value) -> bool {
    app(pod).starts_with("deployment") && pod["metadata"]["labels"]["pod-template-hash"].is_null()
}

/// Whether the scheduler would put an ordinary pod on this node.
pub fn is_open(node: &Value) -> bool {
    let is_soft = |taint: &Value| taint["effect"] == "PreferNoSchedule";
    is_ready(node) && !is_cordoned(node) && items(&node["spec"]["taints"]).iter().all(is_soft)
}

/// The workload that made a pod. No two share this label, whatever their selectors, and it outlasts a change of owner.
pub fn app(pod: &Value) -> &str {
    let labels = &pod["metadata"]["labels"];
    labels["app"].as_str().unwrap_or(text(&labels["app.kubernetes.io/name"]))
}

impl Attempt {
    /// By then the webhook answers without knowing, since the API server would soon go on without it.
    pub fn was_slow(&self) -> bool {
        self.answered - self.sent >= 1.5
    }

    pub fn is_refused_by_webhook(&self) -> bool {
        self.message.contains(WEBHOOK)
    }
}

impl Write {
    pub fn of(entry: &Value) -> Option<Self> {
        let by = text(&entry["user"]["username"]).strip_prefix("system:serviceaccount:keelson-system:")?;
        let (verb, object) = (text(&entry["verb"]), &entry["objectRef"]);
        let call = format!("{verb} {}/{}", text(&object["resource"]), text(&object["subresource"]));
        (!matches!(verb, "get" | "list" | "watch")).then(|| Self {
            time: seconds(&entry["stageTimestamp"]).unwrap(),
            by: by.into(),
            call: call.trim_end_matches('/').into(),
            name: text(&object["name"]).into(),
            succeeded: entry["responseStatus"]["code"].as_u64() < Some(300),
        })
    }
}

impl Versions {
    pub fn first(&self) -> &Value {
        &self.0[0].object
    }

    /// Null while it does not exist.
    pub fn at(&self, revision: u64) -> &Value {
        self.0.iter().rfind(|version| version.at.revision <= revision).map_or(&Value::Null, |version| &version.object)
    }

    /// Every state that it had from one revision to another.
    pub fn during(&self, from: u64, to: u64) -> impl Iterator<Item = &Value> {
        let later = self.0.iter().filter(move |version| from < version.at.revision && version.at.revision <= to);
        std::iter::once(self.at(from)).chain(later.map(|version| &version.object))
    }

    /// The versions with which something became true.
    pub fn onsets(&self, holds: impl Fn(&Value) -> bool) -> impl Iterator<Item = &Version> {
        let mut held = false;
        self.0.iter().filter(move |version| {
            let holds = holds(&version.object);
            !std::mem::replace(&mut held, holds) && holds
        })
    }
}

/// The revisions at which these objects were in a new state, from one revision to another.
pub fn revisions(objects: &[&Versions], from: u64, to: u64) -> Vec<u64> {
    let all = objects.iter().flat_map(|versions| &versions.0).map(|version| version.at.revision);
    all.filter(|revision| from < *revision && *revision <= to).chain([from]).collect()
}

impl History {
    pub fn all(&self, plural: &'static str) -> impl Iterator<Item = &Versions> {
        self.objects.iter().filter(move |((kind, _), _)| *kind == plural).map(|(_, versions)| versions)
    }

    pub fn node(&self, node: &str) -> &Versions {
        self.all("nodes").find(|versions| name(versions.first()) == node).expect("a watched node")
    }

    pub fn pods(&self, of: &str) -> Vec<&Versions> {
        self.all("pods").filter(|pod| app(pod.first()) == of).collect()
    }

    /// A Deployment, StatefulSet, ReplicaSet or DaemonSet.
    pub fn owner(&self, app: &str) -> Option<&Versions> {
        WATCHED[3..].iter().flat_map(|(_, plural)| self.all(plural)).find(|owner| name(owner.first()) == app)
    }

    /// The fewest replicas that it wanted from one revision to another. A deleted one wants none.
    pub fn least_wanted(&self, app: &str, from: u64, to: u64) -> usize {
        let states = self.owner(app).into_iter().flat_map(|owner| owner.during(from, to));
        states.map(|owner| owner["spec"]["replicas"].as_u64().unwrap_or(0) as usize).min().unwrap_or(0)
    }

    pub fn attempts<'a>(&'a self, pod: &'a Versions) -> impl Iterator<Item = &'a Attempt> {
        self.attempts.iter().filter(move |attempt| pod.first()["metadata"]["uid"] == attempt.uid.as_str())
    }

    pub fn holds<'a>(&'a self, pod: &'a Versions) -> impl Iterator<Item = &'a Attempt> {
        self.attempts(pod).filter(|attempt| attempt.is_refused_by_webhook())
    }

    /// Whose eviction succeeded first. Later ones succeed too, while the pod terminates.
    pub fn evictor(&self, pod: &Versions) -> Option<Evictor> {
        pod.onsets(was_evicted).next()?;
        let created = seconds(&pod.first()["metadata"]["creationTimestamp"])?;
        let is_eviction = |write: &&Write| {
            write.succeeded
                && write.call == "create pods/eviction"
                && write.name == name(pod.first())
                && write.time >= created
        };
        let evictor = |by| if by == "keelson-surge" { Evictor::SurgeController } else { Evictor::Turn };
        let keelsons = self.writes.iter().filter(is_eviction).map(|write| (write.time, evictor(write.by.as_str())));
        let drainers = self.attempts(pod).filter(|it| it.code == 201).map(|it| (it.answered, Evictor::Drainer));
        keelsons.chain(drainers).min_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, evictor)| evictor)
    }

    /// Whether it was evicted for somebody else's drain.
    pub fn is_foreign_loss(&self, pod: &Versions) -> bool {
        self.evictor(pod).is_some_and(|evictor| evictor != Evictor::Turn)
    }

    /// A revision that had surely been reached by this time.
    pub fn revision_by(&self, time: f64) -> u64 {
        let moments = self.objects.values().flat_map(|versions| &versions.0).map(|version| version.at);
        moments.filter(|moment| moment.time <= time).map(|moment| moment.revision).max().unwrap_or(0)
    }
}

pub struct Recorder {
    api: Api,
    namespace: String,
    history: Arc<Mutex<History>>,
    _watches: JoinSet<()>,
}

/// An earlier seed's namespace may still be emptying.
fn is_checked(object: &Value, namespace: &str) -> bool {
    ["", "kube-system", "keelson-system", namespace].contains(&text(&object["metadata"]["namespace"]))
}

impl Recorder {
    pub fn start(api: &Api, namespace: &str) -> Self {
        let (history, mut watches) = (Arc::<Mutex<History>>::default(), JoinSet::new());
        for (api_version, plural) in WATCHED {
            let (mut changes, history) = (api.watch(api_version, plural), history.clone());
            let namespace = namespace.to_owned();
            watches.spawn(async move {
                while let Some((mut object, gone)) = changes.next().await {
                    let at = Moment { revision: revision(&object), time: now() };
                    let key = (plural, text(&object["metadata"]["uid"]).to_owned());
                    if is_checked(&object, &namespace) {
                        object["metadata"]["managedFields"].take();
                        let version = Version { at, object: if gone { Value::Null } else { object } };
                        history.lock().unwrap().objects.entry(key).or_default().0.push(version);
                    }
                }
            });
        }
        Self { api: api.clone(), namespace: namespace.into(), history, _watches: watches }
    }

    pub async fn moment(&self) -> Moment {
        Moment { revision: revision(&self.api.get(&format!("{NODES}?limit=1")).await), time: now() }
    }

    pub fn amend(&self, amend: impl FnOnce(&mut History)) {
        amend(&mut self.history.lock().unwrap());
    }

    pub async fn note(&self, what: String) {
        let at = self.moment().await;
        self.amend(|history| history.notes.push((at, what)));
    }

    /// Waits until the watches have shown all that a list shows now.
    pub async fn catch_up(&self) {
        for (api_version, plural) in WATCHED {
            let root = if api_version == "v1" { "api" } else { "apis" };
            for object in self.api.list(&format!("/{root}/{api_version}/{plural}")).await {
                let key = (plural, text(&object["metadata"]["uid"]).to_owned());
                let is_seen = |versions: &Versions| versions.0.iter().any(|it| it.at.revision >= revision(&object));
                if is_checked(&object, &self.namespace) {
                    until("the watches", async || self.history.lock().unwrap().objects.get(&key).is_some_and(is_seen))
                        .await;
                }
            }
        }
    }

    pub async fn finish(self) -> History {
        self.catch_up().await;
        std::mem::take(&mut self.history.lock().unwrap())
    }
}
