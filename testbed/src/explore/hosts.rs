//! What a drawn host does when it is told to reboot.

use std::time::Duration;

use http::Method;
use serde_json::json;
use tokio::time::sleep;

use super::{
    history::Recorder,
    manifests::HOOK,
    scenario::{Node, Return},
};
use crate::{
    World,
    api::{name, text},
    machine::Machine,
};

/// Never returns.
pub async fn run(world: &World, machine: &Machine, node: &Node, recorder: &Recorder) {
    futures::join!(reboot(world, machine, node, recorder), answer_hook(world, machine, node));
}

async fn reboot(world: &World, machine: &Machine, node: &Node, recorder: &Recorder) {
    for order in 1.. {
        while machine.reboot_snapshots().len() < order {
            sleep(Duration::from_millis(10)).await;
        }
        go_down_and_up(world, machine, node, recorder, async {}).await;
    }
}

/// `on_boot` is what its kubelet reports once it is back.
pub async fn go_down_and_up(
    world: &World,
    machine: &Machine,
    node: &Node,
    recorder: &Recorder,
    on_boot: impl Future<Output = ()>,
) {
    machine.power_off();
    let at = recorder.moment().await;
    recorder.amend(|history| history.orders.push((at, node.name.clone())));
    mark_pods_unready(world, node).await;
    sleep(Duration::from_millis(node.boot_time)).await;
    futures::join!(on_boot, machine.boot(node.ready == Return::After(0)));
    if let Return::After(delay @ 1..) = node.ready {
        sleep(Duration::from_millis(delay)).await;
        machine.set_ready(true).await;
    }
}

/// As the node controller does in a reboot of real length. Readiness after the boot is then that of the new boot.
async fn mark_pods_unready(world: &World, node: &Node) {
    let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
    let patch = json!({"status": {"conditions": [{"type": "Ready", "status": "False", "lastTransitionTime": now}]}});
    for pod in world.api.list(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", node.name)).await {
        let path = format!("/api/v1/namespaces/{}/pods/{}/status", text(&pod["metadata"]["namespace"]), name(&pod));
        let _ = world.api.send(Method::PATCH, &path, "application/strategic-merge-patch+json", &patch).await;
    }
}

async fn answer_hook(world: &World, machine: &Machine, node: &Node) {
    let Return::After(delay) = node.hook else { return };
    let mut changes = world.api.watch_where("v1", "nodes", &format!("metadata.name={}", node.name));
    while let Some((seen, _)) = futures::StreamExt::next(&mut changes).await {
        if seen["metadata"]["labels"]["keelson.dev/stage"] == "AfterReboot" {
            sleep(Duration::from_millis(delay)).await;
            world.api.patch(&machine.path(), json!({"metadata": {"annotations": {HOOK: "true"}}})).await;
            return;
        }
    }
}
