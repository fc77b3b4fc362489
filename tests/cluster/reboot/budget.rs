//! Safety rule 1: no more nodes go than the budget allows, whoever believes that they lead.

use crate::support::*;

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

/// A second leader, with a Lease of its own in another namespace.
async fn rival(world: &World) -> (Proxy, Operator) {
    let metadata = json!({"name": "rival", "namespace": world.namespace});
    let rules = json!([{"apiGroups": ["coordination.k8s.io"], "resources": ["leases"], "verbs": ["*"]}]);
    let subjects = json!([{"kind": "ServiceAccount", "name": "keelson-reboot", "namespace": "keelson-system"}]);
    let rbac = "rbac.authorization.k8s.io/v1";
    world.api.apply(json!({"apiVersion": rbac, "kind": "Role", "metadata": metadata, "rules": rules})).await;
    let role = json!({"kind": "Role", "name": "rival"});
    world.api.apply(json!({"apiVersion": rbac, "kind": "RoleBinding", "metadata": metadata, "roleRef": role, "subjects": subjects})).await;
    proxied_operator(world, &["-n", &world.namespace]).await
}

#[tokio::test]
async fn two_leaders_roll_one_node_at_a_time() {
    let (world, first) = world_with_policy(4, json!({})).await;
    let (_proxy, second) = rival(&world).await;
    world.workload("Deployment", "web", 4, json!({})).await;
    world.machines.iter().for_each(|machine| machine.need_reboot());

    for machine in &world.machines {
        world.reaches(&machine.name, "Succeeded").await;
    }
    until_no_marks(&world).await;
    assert!(first.leads() && second.leads());
    assert_eq!(world.peak_cordoned(), 1);
    assert_rebooted_once(&world, 1..=4);
}

#[tokio::test]
async fn a_slot_given_from_an_old_ledger_is_refused() {
    let (world, operator) = world_with_policy(3, json!({})).await;
    keelson(&world, &["reboot", "node-3", "--wait"]).await;
    drop(operator);
    let (proxy, _stalled) = rival(&world).await;
    let grant = proxy.park(|call| call.is_write() && call.url.contains("/rebootledgers"));
    keelson(&world, &["reboot", "node-2"]).await;
    let grant = grant.await;

    world.node(2).label("keelson.dev/hold", Some("true")).await;
    world.vacate_lease("reboot").await;
    let _operator = world.start_operator().await;
    keelson(&world, &["drain", "node-1", "--wait"]).await;

    assert_eq!(grant.deliver().await, 409);
    assert_eq!(slots(&world).await, ["node-1"]);
}

#[tokio::test]
async fn a_slot_is_reclaimed_only_after_a_live_read() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let (proxy, _behind) = rival(&world).await;
    proxy.freeze_watches("/nodereboots");
    let looked = proxy.park(|call| call.url.contains("/nodereboots?&fieldSelector=spec.nodeName%3Dnode-1&limit=500"));

    // The rival sees a slot, a fence and a cordon, but no request that owns them.
    keelson(&world, &["drain", "node-1", "--wait"]).await;
    let looked_again =
        proxy.park(|call| call.url.contains("/nodereboots?&fieldSelector=spec.nodeName%3Dnode-1&limit=500"));
    looked.await.deliver().await;
    looked_again.await;

    assert_eq!(slots(&world).await, ["node-1"]);
    assert_eq!(reasons(&world, "Node", "node-1").await.iter().find(|reason| *reason == "DrainAborted"), None);
}

#[tokio::test]
async fn turns_run_side_by_side_up_to_max_concurrent() {
    let (world, _operator) = world_with_policy(4, json!({"maxConcurrent": "50%"})).await;
    for machine in &world.machines {
        machine.boot_by_hand();
        machine.need_reboot();
    }
    until("two orders", async || world.machines.iter().map(|machine| machine.orders()).sum::<usize>() == 2).await;
    for machine in world.machines.iter().filter(|machine| machine.orders() == 0) {
        world.reaches(&machine.name, "Queued").await;
    }
    assert_eq!((slots(&world).await.len(), world.peak_cordoned()), (2, 2));
}

#[tokio::test]
async fn a_node_that_is_down_for_any_reason_uses_up_the_budget() {
    let (world, _operator) = world_with_policy(3, json!({})).await;
    world.node(3).set_ready(false).await;
    world.node(1).need_reboot();

    assert_says(message(&world.reaches("node-1", "TooManyUnavailable").await), &["node-3", "maxUnavailable"]);
    assert_says(&world.event("RebootPolicy", "all", "RebootBlocked").await, &["node-3"]);
    assert_eq!(world.peak_cordoned(), 0);

    world.node(3).set_ready(true).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn the_control_plane_goes_singly_and_never_below_quorum() {
    let (world, _operator) = world_with_policy(3, json!({"maxConcurrent": 3})).await;
    for machine in &world.machines {
        machine.label(CONTROL_PLANE, Some("")).await;
    }
    world.node(3).set_ready(false).await;
    world.node(1).need_reboot();
    world.node(2).need_reboot();
    world.reaches("node-2", "ControlPlaneQuorum").await;
    assert_says(&world.event("Node", "node-1", "RebootBlocked").await, &["only 1 of 3", "quorum needs 2"]);
    assert_eq!(world.peak_cordoned(), 0);

    world.node(3).set_ready(true).await;
    world.reaches("node-1", "Succeeded").await;
    world.reaches("node-2", "Succeeded").await;
    assert_eq!(world.peak_cordoned(), 1);
}

#[tokio::test]
async fn a_node_that_is_scaled_away_mid_turn_frees_its_slot() {
    let (world, _operator) = world_with_policy(3, json!({})).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    world.node(2).need_reboot();
    world.reaches("node-2", "Queued").await;

    world.node(1).power_off();
    world.api.delete(&world.node(1).path()).await;

    assert_eq!(world.reaches("node-1", "Failed").await["status"]["reason"], "NodeDeleted");
    world.reaches("node-2", "Succeeded").await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn a_deleted_ledger_frees_no_node_that_is_still_down() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    world.api.delete(LEDGERS).await;
    world.node(2).need_reboot();
    world.reaches("node-2", "Queued").await;

    world.node(1).boot(true).await;
    world.reaches("node-2", "Succeeded").await;
    assert_eq!(world.peak_cordoned(), 1);
}
