//! What a policy grants the owners of workloads: notice, and a bounded do-not-disrupt.

use crate::support::*;

fn undisturbed() -> Value {
    json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}})
}

fn started(request: &Value) -> jiff::Timestamp {
    text(&request["status"]["startedAt"]).parse().unwrap()
}

#[tokio::test]
async fn a_workload_hears_of_the_turn_in_its_own_namespace_and_in_time() {
    let (world, _operator) = world_with_policy(2, json!({"notice": "4s"})).await;
    world.deploy("web", 2, on_node("node-1")).await;
    world.pod("bare", "node-1", json!({})).await;
    world.pod("elsewhere", "node-2", json!({})).await;
    keelson(&world, &["reboot", "node-1", "--reason=firmware"]).await;
    for (kind, object) in [("Deployment", "web"), ("Pod", "bare")] {
        assert_says(&world.event(kind, object, "MaintenanceNotice").await, &["node-1", "not before", "firmware"]);
    }
    let (request, notice) = (world.reaches("node-1", "Succeeded").await, world.events("Pod", "bare").await.remove(0));
    let told: jiff::Timestamp = text(&notice["eventTime"]).parse().unwrap();
    assert!(started(&request).as_second() - told.as_second() >= 4);
    assert_eq!(notice["metadata"]["namespace"], world.namespace);
    assert!(world.events("Pod", "elsewhere").await.is_empty());

    world.policy("all", json!({"notice": "1h"})).await;
    keelson(&world, &["reboot", "node-2", "--ignore=notice", "--wait"]).await;
}

#[tokio::test]
async fn a_node_with_such_a_pod_holds_no_slot_and_goes_at_the_bound() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"maxDeferral": "1h"}})).await;
    world.pod("training", "node-1", undisturbed()).await;
    world.node(1).need_reboot();
    says(&world, "node-1", "do-not-disrupt").await;
    world.node(2).need_reboot();
    world.reaches("node-2", "Succeeded").await;
    assert!(!world.node(1).is_cordoned().await && world.pods("training").await.len() == 1);

    world.policy("all", json!({"drain": {"maxDeferral": "15s"}})).await;
    let request = world.reaches("node-1", "Succeeded").await;
    let since: jiff::Timestamp = text(&request["status"]["deferredSince"]).parse().unwrap();
    assert!(started(&request).duration_since(since).as_secs() >= 15);
    assert_rebooted_once(&world, [1, 2]);
}

#[tokio::test]
async fn the_node_goes_once_the_pod_is_done_and_by_default_does_not_wait() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"maxDeferral": "1h"}})).await;
    world.pod("training", "node-1", undisturbed()).await;
    world.node(1).need_reboot();
    says(&world, "node-1", "do-not-disrupt").await;
    world.finish_pod("training", "Succeeded").await;
    world.reaches("node-1", "Succeeded").await;

    world.policy("all", json!({})).await;
    world.pod("other", "node-2", undisturbed()).await;
    keelson(&world, &["reboot", "node-2", "--wait"]).await;
}
