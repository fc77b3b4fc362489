//! One more machine, which hangs again whenever it has been repaired. It knows when it was really off.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{FutureExt, StreamExt};
use keelson_testbed::{
    World,
    api::{AGENTS, name, text},
    bmc::Bmc,
    machine::Machine,
    repair::is_out_of_service,
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub const NODE: &str = "hanging";
/// Long enough for a taint that does not wait for `Off` to be seen before it.
const RESET_TAKES: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Record {
    hangs: usize,
    offs: usize,
    ons: usize,
    is_tainted: bool,
    was_tainted_before_off: bool,
    /// Every pod that was ever bound to the node.
    pods: BTreeSet<String>,
}

impl Record {
    fn see_node(&mut self, node: &Value) {
        let was_tainted = std::mem::replace(&mut self.is_tainted, is_out_of_service(node));
        self.was_tainted_before_off |= self.is_tainted && !was_tainted && self.offs < self.hangs;
    }
}

pub struct HangingMachine {
    machine: Arc<Machine>,
    record: Arc<Mutex<Record>>,
    _bmc: Bmc,
    _watches: JoinSet<()>,
}

impl HangingMachine {
    pub async fn add(world: &mut World) -> Self {
        let (machine, record) = (world.add_machine(NODE).await, Arc::<Mutex<Record>>::default());
        let (switched, noted) = (machine.clone(), record.clone());
        let switch = move |is_on: bool| {
            let (machine, record) = (switched.clone(), noted.clone());
            async move {
                if is_on {
                    machine.boot(true).await;
                    record.lock().unwrap().ons += 1;
                } else {
                    machine.power_off();
                    record.lock().unwrap().offs += 1;
                }
            }
            .boxed()
        };
        let bmc = Bmc::start("127.0.0.1", None, &machine.uuid(), Arc::new(switch)).await;
        bmc.state().delay = RESET_TAKES;
        world.api.node_power(NODE, json!({"url": bmc.url})).await;

        let mut watches = JoinSet::new();
        let (noted, nodes) = (record.clone(), world.api.watch_where("v1", "nodes", &format!("metadata.name={NODE}")));
        watches.spawn(nodes.map(move |(node, _)| noted.lock().unwrap().see_node(&node)).collect());
        let (noted, pods) = (record.clone(), world.api.watch_where("v1", "pods", &format!("spec.nodeName={NODE}")));
        watches.spawn(pods.map(move |(pod, _)| _ = noted.lock().unwrap().pods.insert(name(&pod).into())).collect());
        Self { machine, record, _bmc: bmc, _watches: watches }
    }

    /// Kubernetes notices by itself, from the missing heartbeats.
    pub async fn hang_if_repaired(&self, world: &World) {
        let is_on = self.record.lock().is_ok_and(|record| record.ons == record.hangs);
        let agent = world.api.try_get(&format!("{AGENTS}/{NODE}")).await;
        if is_on && agent.is_ok_and(|agent| agent["spec"]["turn"].is_null()) {
            self.record.lock().unwrap().hangs += 1;
            self.machine.power_off();
        }
    }

    pub fn check(&self) {
        assert!(!self.record.lock().unwrap().was_tainted_before_off, "{NODE} was tainted before it was off");
    }

    pub fn is_down(&self) -> bool {
        let record = self.record.lock().unwrap();
        record.ons < record.hangs
    }

    /// Whether this call of the audit log is the power controller's, on a pod of this node.
    pub fn excuses(&self, call: &Value) -> bool {
        text(&call["user"]["username"]).ends_with(":keelson-power")
            && self.record.lock().unwrap().pods.contains(text(&call["objectRef"]["name"]))
    }

    pub fn power_cycles(&self) -> usize {
        let Record { hangs, offs, ons, .. } = *self.record.lock().unwrap();
        assert_eq!([offs, ons], [hangs; 2], "each hang must lead to one power cycle");
        hangs
    }
}
