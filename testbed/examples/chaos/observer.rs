//! Checks the run from its own watches, the hosts' snapshots, the cloud and the audit log.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures::StreamExt;
use jiff::Timestamp;
use keelson_testbed::{
    World,
    api::{AGENTS, LEDGERS, NODES, POWERS, REQUESTS, items, name, text},
    azure::children,
};
use serde_json::Value;
use tokio::task::JoinSet;

use crate::{
    SLOTS,
    hanging::{self, HangingMachine},
    work::Work,
};

/// A silent watch takes two minutes to notice, and then the queue must still empty.
const SETTLES_WITHIN: Duration = Duration::from_secs(420);

pub struct Observer<'a> {
    world: &'a World,
    hanging: &'a HangingMachine,
    /// Both without the node that hangs, whose repair has a slot of its own.
    most_slots: Arc<AtomicUsize>,
    most_cordoned: Arc<AtomicUsize>,
    _watches: JoinSet<()>,
}

fn slots(ledger: &Value) -> impl Iterator<Item = &Value> {
    ledger["spec"]["slots"].as_object().into_iter().flat_map(|slots| slots.values())
}

fn is_marked(object: &Value) -> bool {
    let marks = ["labels", "annotations", "finalizers"].map(|part| object["metadata"][part].to_string()).concat();
    ["keelson.dev/", "exclude-from", "scale-down", "do-not-disrupt"].iter().any(|mark| marks.contains(mark))
}

impl<'a> Observer<'a> {
    pub fn start(world: &'a World, hanging: &'a HangingMachine) -> Self {
        let (most_slots, mut watches) = (Arc::<AtomicUsize>::default(), JoinSet::new());
        let (most, ledgers) = (most_slots.clone(), world.api.watch("keelson.dev/v1alpha1", "rebootledgers"));
        watches.spawn(ledgers.for_each(move |(ledger, _)| {
            most.fetch_max(slots(&ledger).filter(|slot| slot["nodeName"] != hanging::NODE).count(), Relaxed);
            std::future::ready(())
        }));
        let (most_cordoned, mut cordoned) = (Arc::<AtomicUsize>::default(), BTreeSet::new());
        let others = format!("metadata.name!={}", hanging::NODE);
        let (most, nodes) = (most_cordoned.clone(), world.api.watch_where("v1", "nodes", &others));
        watches.spawn(nodes.for_each(move |(node, _)| {
            if node["spec"]["unschedulable"] == true {
                cordoned.insert(name(&node).to_owned());
            } else {
                cordoned.remove(name(&node));
            }
            most.fetch_max(cordoned.len(), Relaxed);
            std::future::ready(())
        }));
        Self { world, hanging, most_slots, most_cordoned, _watches: watches }
    }

    pub fn check(&self) {
        assert!(self.most_slots.load(Relaxed) <= SLOTS, "the ledger held too many slots");
        assert!(self.most_cordoned.load(Relaxed) <= SLOTS, "too many nodes were cordoned");
        self.hanging.check();
        for machine in &self.world.machines {
            let undrained =
                machine.reboot_snapshots().into_iter().find(|snapshot| !snapshot.cordoned || !snapshot.pods.is_empty());
            assert!(undrained.is_none(), "{} rebooted undrained: {undrained:?}", machine.name);
        }
    }

    async fn leftovers(&self, work: &Work<'_>) -> Vec<String> {
        let (api, apps) = (&self.world.api, format!("/api/v1/namespaces/{}", self.world.namespace));
        let mut left = Vec::new();
        let mut note = |what: &str, objects: Vec<Value>, is_left: &dyn Fn(&Value) -> bool| {
            left.extend(
                objects.iter().filter(|object| is_left(object)).map(|object| format!("{what} {}", name(object))),
            );
        };
        let is_closed =
            |node: &Value| node["spec"]["unschedulable"] == true || !items(&node["spec"]["taints"]).is_empty();
        note("marks on", api.list(NODES).await, &|node| is_marked(node) || is_closed(node));
        note("marks on", api.list(&format!("{apps}/pods")).await, &is_marked);
        note("Service", api.list(&format!("{apps}/services")).await, &|_| true);
        note("the fence of", api.list(AGENTS).await, &|agent| is_marked(agent) || agent["spec"]["turn"].is_string());
        note("slots in", api.list(LEDGERS).await, &|ledger| slots(ledger).count() > 0);
        note("marks on NodePower", api.list(POWERS).await, &is_marked);
        note("request", api.list(REQUESTS).await, &|it| {
            it["status"]["phase"] != "Succeeded" || !it["metadata"]["finalizers"].is_null()
        });
        let maps = api.list("/api/v1/namespaces/tenant/configmaps").await;
        note("ConfigMap", maps.clone(), &|map| work.dropped.contains_key(name(map)) || map["data"]["key"] == "drift");
        let cloud = work.azure.cloud();
        left.extend(
            ["publicIPAddresses", "loadBalancers"]
                .iter()
                .flat_map(|kind| cloud.all(kind))
                .map(|it| text(&it["id"]).into()),
        );
        let groups = cloud.all("networkSecurityGroups");
        left.extend(
            groups.iter().flat_map(|group| children(group, "securityRules")).map(|rule| text(&rule["name"]).into()),
        );
        let wanted = ["kept".into(), "bystander".into(), format!("passing-{}", work.dropped.len())];
        left.extend(
            wanted.into_iter().filter(|wanted| maps.iter().all(|map| name(map) != wanted)).map(|it| format!("no {it}")),
        );
        left.extend(
            self.world.machines.iter().filter(|it| it.sentinel().exists()).map(|it| format!("the need of {}", it.name)),
        );
        left.extend(self.hanging.is_down().then(|| format!("the hang of {}", hanging::NODE)));
        left
    }

    pub async fn conclude(&self, work: &Work<'_>) {
        let began = Instant::now();
        while let left @ [_, ..] = &self.leftovers(work).await[..] {
            assert!(began.elapsed() < SETTLES_WITHIN, "these are left: {left:?}");
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        self.check();
        let reboots: Vec<_> = self.world.machines.iter().map(|machine| machine.reboots()).collect();
        assert_eq!(reboots, work.needs, "each need must lead to one reboot");

        let (audit, mut pruned) = (self.world.audit(), 0);
        for call in audit.iter().filter(|call| call["verb"] == "delete" && call["responseStatus"]["code"] == 200) {
            let (object, at) = (&call["objectRef"], text(&call["stageTimestamp"]).parse::<Timestamp>().unwrap());
            assert!(
                object["resource"] != "pods" || self.hanging.excuses(call),
                "a pod was deleted past its budget: {call}"
            );
            if object["resource"] == "configmaps" {
                assert!(
                    work.dropped.get(text(&object["name"])).is_some_and(|dropped| *dropped < at),
                    "wrongly pruned: {call}"
                );
                pruned += 1;
            }
        }
        let cloud_writes = work.azure.calls(|call| call.is_write()).len();
        let done = [reboots.iter().sum(), self.hanging.power_cycles(), pruned, cloud_writes, work.admitted];
        println!(
            "Reboots, power cycles, prunings, cloud writes and admissions: {done:?}. Nothing was left after {:.0?}",
            began.elapsed()
        );
        assert!(!done.contains(&0), "the run did too little to prove anything");
    }
}
