//! What the tests of repairs need.

pub use keelson_testbed::{
    api::POWERS,
    bmc::{Bmc, PASSWORD, RESET, SYSTEM},
    repair::{is_out_of_service, power_cycling},
};

pub use crate::support::*;

pub struct Controllers {
    pub reboot: Operator,
    pub power: Operator,
}

/// With a StatefulSet's pod on node-1, which alone has a NodePower. No controller runs yet.
pub async fn world_with_bmc(machines: usize, policy: Value) -> (World, Bmc) {
    let world = world(machines).await;
    world.policy("all", merged(power_cycling(json!({})), policy)).await;
    world.workload("StatefulSet", "db", 1, preferring("node-1")).await;
    let bmc = world.add_bmc(1).await;
    (world, bmc)
}

pub async fn start_controllers(world: &World) -> Controllers {
    let controllers = Controllers { reboot: world.start_operator().await, power: world.start_power_controller().await };
    world.api.power_reaches("node-1", "Matched").await;
    controllers
}

/// A leading power controller whose calls pass through a proxy.
pub async fn proxied_power_controller(world: &World) -> (Proxy, Operator) {
    let proxy = Proxy::start(world, &world.account("power").await).await;
    let operator = world.spawn_operator("power", &proxy.kubeconfig, &[]);
    world.api.power_reaches("node-1", "Matched").await;
    (proxy, operator)
}

pub async fn db(world: &World) -> Value {
    world.pods("db").await.pop().unwrap_or_default()
}

pub async fn until_db_serves_elsewhere(world: &World) {
    until("the pod to serve from another node", async || {
        let pod = db(world).await;
        is_ready(&pod) && pod["spec"]["nodeName"] != "node-1"
    })
    .await;
}

/// node-1 has its pod, and no taint.
pub async fn assert_not_fenced(world: &World, pod: &Value) {
    assert!(!is_out_of_service(&world.node(1).node().await));
    assert_eq!(db(world).await["metadata"]["uid"], pod["metadata"]["uid"]);
}

/// Waits for the turn to succeed, and to leave nothing behind.
pub async fn until_repaired(world: &World) {
    assert_eq!(world.reaches("node-1", "Succeeded").await["status"]["reason"], "PowerCycled");
    until_no_marks(world).await;
    assert!(!is_out_of_service(&world.node(1).node().await));
    until("the NodePower's finalizer to go", async || {
        world.api.get(&format!("{POWERS}/node-1")).await["metadata"]["finalizers"].is_null()
    })
    .await;
}

/// Waits until the power controller has read the machine a few times more, and so has had its chances to act.
pub async fn until_polled(bmc: &Bmc) {
    let before = bmc.state().calls;
    until("three more reads", async || bmc.state().calls >= before + 3).await;
}

pub async fn attach_volume(world: &World) {
    let spec = json!({"attacher": "csi.example", "nodeName": "node-1", "source": {"persistentVolumeName": "disk"}});
    world.api.try_create(ATTACHMENTS, json!({"metadata": {"name": "disk"}, "spec": spec})).await.unwrap();
}
