//! Two sets with names in common, each applied by two pipelines at once with the product's engine, over calls that are late, lost or cut short.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::{Method, Request, Response};
use keelson_api::marks;
use serde_json::{Value, json};

use super::{
    engine::{Engine, RunOptions, WriteGuard},
    inventory_store::ConfigMapStore,
    set_id::SetId,
};
use crate::{
    cluster::{
        Cluster, ResourceRef,
        cache::lock,
        discovery::DiscoveryCache,
        write::{Verb, Write},
    },
    json::text,
    manifest::Manifests,
    testing::{seeds::explore, setting, store::Store},
};

const SETS: [&str; 2] = ["a", "b"];
const NAMES: usize = 5;
const ROUNDS: u64 = 10;
const MAPS: &str = "configmaps";

struct FakeApiServer {
    store: Store,
    rng: fastrand::Rng,
    is_faulty: bool,
    trace: Vec<String>,
    violation: Option<String>,
}

fn set_id(set: usize) -> SetId {
    SetId { is_bundle: false, namespace: "ns".into(), name: SETS[set].into() }
}

fn owner(object: &Value) -> Option<usize> {
    (0..SETS.len()).find(|set| object["metadata"]["annotations"][marks::OWNER] == set_id(*set).to_string())
}

impl FakeApiServer {
    fn fail(&mut self, why: String) {
        self.violation
            .get_or_insert(format!("{}\n{why}", self.trace[self.trace.len().saturating_sub(30)..].join("\n")));
    }

    fn write(&mut self, verb: Verb, name: &str, body: Value) -> Result<Value, u16> {
        let target = ResourceRef { name: (verb != Verb::Create).then(|| name.into()), ..ResourceRef::new("v1", MAPS) };
        self.store.apply(Write { verb, target, body }, jiff::Timestamp::UNIX_EPOCH).map(|it| it.object.into_owned())
    }

    /// `wanted` is what the manifests of the calling run hold.
    fn serve(
        &mut self,
        set: usize,
        wanted: &BTreeSet<String>,
        method: &Method,
        url: &str,
        mut body: Value,
    ) -> Result<Value, u16> {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let name = path.rsplit('/').next().unwrap();
        let live = self.store.get(MAPS, name).cloned();
        let answer = match *method {
            Method::GET if path == "/apis" => Ok(json!({})),
            Method::GET if path == "/api" => {
                let maps = json!({"resource": MAPS, "responseKind": {"kind": "ConfigMap"}, "scope": "Namespaced"});
                Ok(json!({"items": [{"versions": [{"version": "v1", "resources": [maps]}]}]}))
            }
            _ if !path.contains(MAPS) => return Err(403),
            Method::GET => return live.ok_or(404),
            Method::POST => self.write(Verb::Create, name, body),
            Method::DELETE => {
                let answer = self.write(Verb::Delete, name, body["preconditions"].take());
                let is_protected = |live: &Value| live["metadata"]["annotations"][marks::PRUNE] == "false";
                if answer.is_ok() && live.as_ref().is_some_and(|live| owner(live) != Some(set) || is_protected(live)) {
                    self.fail(format!("{} pruned {name}, which was not its to prune", SETS[set]));
                } else if answer.is_ok() && wanted.contains(name) {
                    self.fail(format!("{} pruned {name}, which it wants", SETS[set]));
                }
                answer
            }
            _ if body["kind"].is_null() => self.write(Verb::Merge, name, body),
            _ => {
                let fields =
                    json!([{"manager": set_id(set).manager(), "operation": "Apply", "fieldsV1": {"f:data": {}}}]);
                body["metadata"]["managedFields"] = fields;
                match &live {
                    Some(live) if owner(live) != Some(set) && !query.contains("force=true") => Err(409),
                    None if body["metadata"]["uid"].is_string() => Err(409),
                    _ if query.contains("dryRun") => return Ok(body),
                    Some(_) => self.write(Verb::Merge, name, body),
                    None => self.write(Verb::Create, name, body),
                }
            }
        };
        if *method != Method::GET {
            self.trace.push(format!("{} {method} {name}: {:?}", SETS[set], answer.as_ref().map(owner)));
        }
        self.check_inventories();
        answer
    }

    fn check_inventories(&mut self) {
        for object in Vec::from_iter(self.store.list(MAPS).cloned()) {
            let (Some(set), name) = (owner(&object), text(&object["metadata"]["name"])) else { continue };
            let inventory = self.store.get(MAPS, &format!("keelson-set-{}", SETS[set]));
            if !inventory.is_some_and(|it| text(&it["data"]["objects"]).contains(&format!("\"{name}\""))) {
                self.fail(format!("{name} is {}'s, and not in its inventory", SETS[set]));
            }
        }
    }

    fn edit_by_hand(&mut self) {
        let (name, edit) = (format!("m{}", self.rng.usize(..NAMES)), self.rng.u8(..4));
        let done = match edit {
            0 => self.write(Verb::Delete, &name, json!({})),
            1 => self.write(Verb::Create, &name, json!({"metadata": {"name": name}})),
            2 => {
                self.write(Verb::Merge, &name, json!({"metadata": {"managedFields": null}, "data": {"key": "edited"}}))
            }
            _ => self.write(Verb::Merge, &name, json!({"metadata": {"annotations": {marks::PRUNE: "false"}}})),
        };
        self.trace.extend(
            done.map(|_| format!("a person {} {name}", ["deletes", "creates", "edits", "protects"][edit as usize])),
        );
    }
}

fn client(server: &Arc<Mutex<FakeApiServer>>, set: usize, wanted: BTreeSet<String>) -> Cluster {
    let server = server.clone();
    let service = tower::service_fn(move |request: Request<kube::client::Body>| {
        let (server, wanted) = (server.clone(), wanted.clone());
        async move {
            let (head, body) = request.into_parts();
            let body = serde_json::from_slice(&body.collect_bytes().await.unwrap()).unwrap_or_default();
            let lag = lock(&server).rng.u64(1..20);
            tokio::time::sleep(Duration::from_millis(lag)).await;
            let server = &mut *lock(&server);
            let fault = if server.is_faulty { server.rng.u8(..40) } else { u8::MAX };
            if fault < 6 {
                server.edit_by_hand();
            }
            let answer = if fault == 6 {
                Err(500)
            } else {
                server.serve(set, &wanted, &head.method, &head.uri.to_string(), body)
            };
            let (code, body) = match answer.and_then(|answer| if fault == 7 { Err(504) } else { Ok(answer) }) {
                Ok(answer) => (200, answer),
                Err(code) => (code, json!({"kind": "Status", "code": code, "details": {"name": "it"}})),
            };
            Ok::<_, Infallible>(
                Response::builder().status(code).body(kube::client::Body::from(body.to_string().into_bytes())).unwrap(),
            )
        }
    });
    Cluster::new(kube::Client::new(service, "ns"))
}

/// Returns whether the run met no problem.
async fn apply(
    server: &Arc<Mutex<FakeApiServer>>,
    set: usize,
    names: BTreeSet<String>,
    value: u64,
    killed_after: Duration,
) -> bool {
    let (cluster, id, mut manifests) = (client(server, set, names.clone()), set_id(set), Manifests::default());
    for name in &names {
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"key": value.to_string()}});
        manifests.add(Default::default(), map, &[]);
    }
    lock(server).trace.push(format!("{} applies {names:?}", SETS[set]));
    let Ok(store) = ConfigMapStore::read_unlocked(&cluster, &id, |_| ()).await else { return false };
    let (guard, discovery_cache) =
        (WriteGuard::new(&store, tokio::sync::watch::channel(false).1), DiscoveryCache::new(&cluster));
    let engine =
        Engine { cluster: &cluster, discovery_cache: &discovery_cache, set: &id, dry_run: false, guard: Some(&guard) };
    let options = RunOptions {
        take_over: value.is_multiple_of(2),
        follows_dead_writer: store.writer().await.is_some(),
        ..RunOptions::default()
    };
    let run = async {
        let result = engine.run(manifests, store.state.clone(), &options, &mut &store).await;
        result.is_recorded && store.close(&result.state).await.is_ok() && result.problems.is_empty()
    };
    tokio::time::timeout(killed_after, run).await.unwrap_or_default()
}

async fn rounds(server: &Arc<Mutex<FakeApiServer>>, set: usize) {
    for _ in 0..ROUNDS {
        let mut rng = lock(server).rng.fork();
        let names = (0..NAMES).filter(|_| rng.bool()).map(|nth| format!("m{nth}")).collect();
        let killed_after = Duration::from_millis(rng.u64(..400));
        apply(server, set, names, rng.u64(..4), killed_after).await;
    }
}

/// Returns how many runs there were.
pub fn run(seed: u64) -> Result<u64, String> {
    fastrand::seed(seed);
    let (store, trace, violation) = Default::default();
    let server = FakeApiServer { store, rng: fastrand::Rng::with_seed(seed), is_faulty: true, trace, violation };
    let server = Arc::new(Mutex::new(server));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        futures::future::join_all([0, 0, 1, 1].map(|set| rounds(&server, set))).await;
        lock(&server).is_faulty = false;
        for (set, name) in [(0, "m0"), (1, "m1")] {
            let is_done = apply(&server, set, [name.into()].into(), 8, Duration::from_secs(60)).await;
            let server = &mut *lock(&server);
            let owned = server.store.list(MAPS).filter(|object| owner(object) == Some(set));
            let owned: Vec<_> = owned.map(|it| (text(&it["metadata"]["name"]), text(&it["data"]["key"]))).collect();
            if !is_done || owned != [(name, "8")] {
                server.fail(format!("once the faults had stopped, {} had {owned:?}", SETS[set]));
            }
            if server.violation.is_some() {
                break;
            }
        }
    });
    let server = lock(&server);
    server.violation.clone().map_or(Ok(4 * ROUNDS), Err)
}

#[test]
fn sets_lose_track_of_nothing_and_prune_only_their_own() {
    explore("runs of a set", setting("KEELSON_SETS").unwrap_or(300), run);
}
