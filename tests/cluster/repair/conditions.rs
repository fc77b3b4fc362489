//! Faults of nodes that are still there to be drained or rebooted.

use super::support::*;

fn repairing(kind: &str, status: &str, action: &str) -> Value {
    json!({"repair": {"maxUnhealthy": 2, "conditions": [{"type": kind, "status": status, "action": action}]}})
}

#[tokio::test]
async fn a_drain_lasts_until_its_condition_clears() {
    let (world, _operator) = world_with_policy(2, repairing("VMEventScheduled", "True", "Drain")).await;
    world.deploy("web", 1, on_node("node-1")).await;
    world.node(1).set_condition(&world.api, "VMEventScheduled", "True").await;
    assert_says(message(&world.reaches("node-1", "Drained").await), &["until it no longer has VMEventScheduled=True"]);
    assert_eq!(world.pods("web").await[0]["spec"]["nodeName"], "node-2");
    world.node(1).set_condition(&world.api, "VMEventScheduled", "False").await;
    world.reaches("node-1", "Released").await;
    until_no_marks(&world).await;

    world.node(1).set_condition(&world.api, "VMEventScheduled", "True").await;
    world.reaches("node-1", "Drained").await;
    keelson(&world, &["release", "node-1", "--wait"]).await;
    warning(&world, "Node", "node-1", "its repair was called off").await;
    assert_eq!(world.node(1).orders(), 0);
}

#[tokio::test]
async fn a_node_that_dies_during_the_drain_for_its_fault_is_power_cycled_at_once() {
    let rule = |kind, status, action| json!({"type": kind, "status": status, "action": action});
    let conditions = [rule("DiskBadBlock", "True", "Drain"), rule("Ready", "Unknown", "PowerCycle")];
    let (world, _bmc) = world_with_bmc(2, json!({"repair": {"conditions": conditions}})).await;
    world.budget("db", "db", json!({"maxUnavailable": 0})).await;
    let _controllers = start_controllers(&world).await;
    world.node(1).set_condition(&world.api, "DiskBadBlock", "True").await;
    world.reaches("node-1", "Draining").await;
    world.node(1).hang(&world.api).await;
    until_db_serves_elsewhere(&world).await;
    until_repaired(&world).await;
}

#[tokio::test]
async fn a_faulty_node_goes_first_is_drained_and_stays_cordoned_until_its_condition_has_cleared() {
    let (world, _operator) = world_with_policy(3, repairing("KernelReady", "False", "Reboot")).await;
    world.deploy("web", 1, on_node("node-1")).await;
    world.node(1).boot_by_hand();
    keelson(&world, &["pause", "all"]).await;
    keelson(&world, &["reboot", "node-2"]).await;
    world.node(1).set_condition(&world.api, "KernelReady", "False").await;
    world.reaches("node-1", "Paused").await;
    keelson(&world, &["resume", "all"]).await;
    world.node(1).ordered(1).await;
    assert_rebooted_once(&world, [1]);

    world.node(1).boot(false).await;
    world.node(1).set_condition(&world.api, "KernelReady", "False").await;
    world.node(1).set_condition(&world.api, "Ready", "True").await;
    says(&world, "node-1", "still has KernelReady=False").await;
    assert!(world.node(1).is_cordoned().await && world.node(2).orders() == 0);
    world.node(1).set_condition(&world.api, "KernelReady", "True").await;
    world.reaches("node-2", "Succeeded").await;
}

#[tokio::test]
async fn a_node_that_is_not_ready_is_rebooted_by_its_agent_with_no_drain_and_no_taint() {
    let (world, _operator) = world_with_policy(2, repairing("Ready", "False", "Reboot")).await;
    world.workload("StatefulSet", "db", 1, preferring("node-1")).await;
    let pod = db(&world).await;
    world.node(1).set_ready(false).await;
    world.reaches("node-1", "Rebooted").await;
    assert_eq!(world.node(1).reboot_snapshots()[0].pods, ["db-0"]);
    assert_not_fenced(&world, &pod).await;
}

#[tokio::test]
async fn a_rule_that_healthy_nodes_match_stalls_the_policy() {
    let (world, _operator) = world_with_policy(1, repairing("Ready", "True", "Reboot")).await;
    assert_says(
        text(&policy_reaches(&world, "all", "Stalled").await["message"]),
        &["spec.repair.conditions[0].status"],
    );
}
