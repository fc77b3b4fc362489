//! The drainers that people use: kubectl itself, and the others imitated by how they mark, ask and give up.

use std::time::Duration;

use futures::future::join_all;
use keelson_testbed::process::{Process, ProcessGroup};

use super::support::*;

/// The imitations' pauses are this many times shorter than the real ones.
const SPEEDUP: u32 = 100;
/// The webhook fails open if no examination ends in 1.5 s, which nine at once can cause on a starved machine.
static ONE_EVICTION_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

#[derive(Clone, Copy, PartialEq)]
enum GivesUp {
    Never,
    /// After this many refusals, and leaves the node as it is.
    Stops(u32),
    /// The same, and takes its marks off the node.
    Unmarks(u32),
    /// The same, and deletes the pod.
    Deletes(u32),
}

#[derive(Clone)]
struct Drainer {
    name: &'static str,
    cordons: bool,
    taint: Option<&'static str>,
    label: Option<&'static str>,
    api_version: &'static str,
    sends_uid: bool,
    /// Whether it looks for the node's pods before each attempt, rather than once.
    lists_again: bool,
    /// The first and the longest pause after a refusal, in milliseconds. Each is twice the one before.
    pauses: (u64, u64),
    gives_up: GivesUp,
}

/// The managed upgrades give up after 15 to 60 minutes. A few refusals stand for that here, and where a provider does not
/// say how often it asks, it asks as kubectl does.
fn drainers() -> Vec<Drainer> {
    let kured = Drainer {
        name: "kured",
        cordons: true,
        taint: None,
        label: None,
        api_version: "policy/v1",
        sends_uid: false,
        lists_again: false,
        pauses: (0, 0),
        gives_up: GivesUp::Never,
    };
    let like_kubectl = Drainer { pauses: (5_000, 5_000), ..kured.clone() };
    let asks_once = Drainer { cordons: false, gives_up: GivesUp::Stops(1), ..kured.clone() };
    vec![
        Drainer {
            name: "karpenter",
            cordons: false,
            taint: Some("karpenter.sh/disrupted"),
            sends_uid: true,
            lists_again: true,
            pauses: (100, 10_000),
            ..kured.clone()
        },
        Drainer {
            name: "cluster-autoscaler",
            taint: Some("ToBeDeletedByClusterAutoscaler"),
            api_version: "policy/v1beta1",
            pauses: (10_000, 10_000),
            gives_up: GivesUp::Unmarks(12),
            ..kured.clone()
        },
        Drainer { name: "cluster-api", lists_again: true, pauses: (20_000, 20_000), ..kured.clone() },
        Drainer { name: "descheduler", ..asks_once.clone() },
        Drainer { name: "vpa", ..asks_once },
        Drainer {
            name: "eks",
            label: Some("node.kubernetes.io/exclude-from-external-load-balancers"),
            gives_up: GivesUp::Stops(5),
            ..like_kubectl.clone()
        },
        Drainer { name: "aks", gives_up: GivesUp::Stops(5), ..like_kubectl.clone() },
        Drainer { name: "gke", gives_up: GivesUp::Deletes(5), ..like_kubectl },
        kured,
    ]
}

impl Drainer {
    async fn mark(&self, world: &World, node: usize, is_marked: bool) {
        let taints =
            Vec::from_iter(self.taint.filter(|_| is_marked).map(|key| json!({"key": key, "effect": "NoSchedule"})));
        let spec = json!({"unschedulable": self.cordons && is_marked, "taints": taints});
        world.api.patch(&world.node(node).path(), json!({"spec": spec})).await;
        if let Some(label) = self.label {
            world.node(node).label(label, is_marked.then_some("true")).await;
        }
    }

    /// Returns whether the pod is gone or going. `on_refusal` gets the number of refusals so far.
    async fn drain(&self, world: &World, old: &Value, on_refusal: impl Fn(u32)) -> bool {
        let (mut refusals, mut pause) = (0, self.pauses.0);
        loop {
            let is_on_node = |pod: &Value| pod["spec"]["nodeName"] == old["spec"]["nodeName"];
            let pod = match self.lists_again {
                true => world.pods(text(&old["metadata"]["labels"]["app"])).await.into_iter().find(is_on_node),
                false => Some(old.clone()),
            };
            let Some(pod) = pod else { return true };
            let options = self.sends_uid.then(|| json!({"preconditions": {"uid": pod["metadata"]["uid"]}}));
            let eviction = json!({"apiVersion": self.api_version, "deleteOptions": options});
            let alone = ONE_EVICTION_AT_A_TIME.lock().await;
            let answer = evict_with(&world.api, &pod, eviction).await;
            drop(alone);
            match answer {
                Ok(_) | Err(Refusal { code: 404, .. }) => return true,
                // Any other code ends a managed upgrade.
                Err(refusal) => assert_eq!(refusal.code, 429, "{}: {refusal:?}", self.name),
            }
            refusals += 1;
            if matches!(self.gives_up, GivesUp::Stops(n) | GivesUp::Unmarks(n) | GivesUp::Deletes(n) if n == refusals) {
                return false;
            }
            on_refusal(refusals);
            tokio::time::sleep(Duration::from_millis(pause) / SPEEDUP).await;
            pause = (pause * 2).min(self.pauses.1);
        }
    }
}

/// Each drainer has a node and an app of its own. A replacement stays unready for ten refusals of one that never gives
/// up, and until any other has given up.
#[tokio::test]
async fn under_each_drainer_a_lone_replica_keeps_serving_and_nothing_is_left_behind() {
    let drainers = drainers();
    let world = surge_world(drainers.len() + 1).await;
    let mut apps = Vec::new();
    for (drainer, node) in drainers.iter().zip(1..) {
        world.deploy(drainer.name, 1, on_node(&world.node(node).name)).await;
        world.stall_pods(drainer.name, true);
        let old = pod_on(&world, drainer.name, &world.node(node).name).await;
        drainer.mark(&world, node, true).await;
        apps.push((drainer, node, old, Observer::start(&world, drainer.name, 1).await));
    }
    let _pair = Pair::start(&world, &[]).await;
    for (_, _, old, _) in &apps {
        assert_untouched(&world, old).await;
    }

    let world = &world;
    join_all(apps.iter().map(async |(drainer, node, old, observer)| {
        let is_patient = drainer.gives_up == GivesUp::Never;
        let on_refusal = |refusals| world.stall_pods(drainer.name, !is_patient || refusals < 10);
        assert_eq!(drainer.drain(world, old, on_refusal).await, is_patient, "{}", drainer.name);
        if !is_patient {
            until_surging(world, old).await;
        }
        match drainer.gives_up {
            GivesUp::Never | GivesUp::Stops(_) => {}
            GivesUp::Unmarks(_) => drainer.mark(world, *node, false).await,
            GivesUp::Deletes(_) => world.api.delete(&pod_path(old)).await,
        }
        world.stall_pods(drainer.name, false);
        match drainer.gives_up {
            // No webhook on evictions can stop a deletion.
            GivesUp::Deletes(_) => observer.until_replaced(&[old]).await,
            _ => observer.assert_surged(world, &[old]).await,
        }
    }))
    .await;
}

/// `kubectl drain node-1`, in the background so that the simulated kubelets go on.
fn drain(world: &World, processes: &ProcessGroup, flags: &[&str]) -> Process {
    processes.spawn("kubectl", world.plane().kubectl_command().args(["drain", "node-1"]).args(flags)).unwrap()
}

#[tokio::test]
async fn kubectl_changes_nothing_in_a_dry_run_and_needs_no_force_when_it_is_started_again() {
    let (world, processes) = (surge_world(2).await, ProcessGroup::new().unwrap());
    let old = lone_pod(&world).await;
    let (observer, _pair) = (Observer::start(&world, "web", 1).await, Pair::start(&world, &[]).await);

    let dry_run = drain(&world, &processes, &["--dry-run=server"]);
    assert!(dry_run.exited().await.success(), "{}", dry_run.log());
    world.api.try_create(&format!("{}/eviction?dryRun=All", pod_path(&old)), eviction(&old)).await.unwrap();
    assert_untouched(&world, &old).await;

    let first = drain(&world, &processes, &[]);
    first.logged("evictions.surge.keelson.dev").await;
    until_surging(&world, &old).await;
    drop(first);

    let second = drain(&world, &processes, &[]);
    second.logged("evictions.surge.keelson.dev").await;
    world.stall_pods("web", false);
    assert!(second.exited().await.success(), "{}", second.log());
    observer.assert_surged(&world, &[&old]).await;
    pod_on(&world, "web", "node-2").await;
}
