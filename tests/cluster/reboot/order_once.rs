//! Safety rule 3: an order ends one boot of one Node, and a claimed one keeps its cordon and its slot.

use crate::support::*;

async fn with_claimed_order(policy: Value) -> (World, Operator) {
    let (world, operator) = world_with_policy(2, policy).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    world.reaches("node-1", "Rebooting").await;
    (world, operator)
}

#[tokio::test]
async fn a_restarted_agent_repeats_its_order_only_while_the_boot_lasts() {
    let (world, operator) = with_claimed_order(json!({})).await;
    world.node(1).start_agent().await;
    world.node(1).ordered(2).await;
    assert_eq!(world.requests("node-1").await[0]["status"]["phase"], "Rebooting");

    // With no operator, the order is still there for the agent of the next boot to find.
    drop(operator);
    world.node(1).boot(true).await;
    assert_eq!(world.node(1).reported("NotRequired").await["claim"]["attempts"], 2);

    world.vacate_lease("reboot").await;
    let _operator = world.start_operator().await;
    world.reaches("node-1", "Succeeded").await;
    assert_eq!(world.node(1).orders(), 2);
}

#[tokio::test]
async fn deleting_a_request_cannot_take_back_a_claimed_order() {
    let (world, _operator) = with_claimed_order(json!({})).await;
    cancel(&world, &world.requests("node-1").await[0]).await;
    world.api.delete(&format!("{AGENTS}/node-1")).await;
    until("the late cancel", async || message(&world.requests("node-1").await[0]).contains("cancelled too late")).await;
    assert!(world.node(1).is_cordoned().await);
    assert_eq!(slots(&world).await, ["node-1"]);

    world.node(1).boot(true).await;
    until_no_marks(&world).await;
    assert_eq!(world.requests("node-1").await.len(), 0);
}

#[tokio::test]
async fn a_node_that_never_returns_halts_the_policy_until_a_person_decides() {
    let (world, operator) = with_claimed_order(json!({"rebootTimeout": "5s"})).await;
    world.node(2).need_reboot();

    assert_says(message(&world.reaches("node-1", "Failed").await), &["no new boot id in 5s", "--abandon"]);
    assert_says(&world.event("RebootPolicy", "all", "Halted").await, &["node-1", "keelson resume all"]);
    assert_eq!(operator.metric("keelson_policy_halted{policy=\"all\"}"), Some(1.0));
    world.reaches("node-2", "Halted").await;

    world.policy("all", json!({})).await;
    keelson(&world, &["resume", "all"]).await;
    world.reaches("node-2", "Queued").await;
    assert_eq!(world.keelson(&["release", "node-1"]).await.code, 1);
    assert_eq!(
        world
            .keelson(&["cleanup", "--dry-run"])
            .await
            .stderr
            .matches("may be rebooting, and stay cordoned: node-1")
            .count(),
        1
    );
    assert!(world.node(1).is_cordoned().await);

    keelson(&world, &["release", "node-1", "--abandon"]).await;
    world.reaches("node-2", "Succeeded").await;
    until_no_marks(&world).await;
    assert_eq!(reasons(&world, "RebootPolicy", "all").await, ["Halted", "Resumed"]);
    assert_eq!((world.node(1).orders(), world.requests("node-1").await.len()), (1, 1));
}

#[tokio::test]
async fn an_order_that_nobody_claims_is_taken_back() {
    let world = world(2).await;
    world.policy("all", json!({"rebootTimeout": "3s"})).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    let order = proxy.park(is_order);
    world.node(1).need_reboot();
    let order = order.await;
    world.node(1).kill_agent();
    order.deliver().await;

    assert_says(&world.event("Node", "node-1", "DrainAborted").await, &["does not answer"]);
    until_no_marks(&world).await;

    world.policy("all", json!({})).await;
    world.node(1).start_agent().await;
    world.reaches("node-1", "Succeeded").await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn an_agent_leaves_an_expired_order_alone() {
    let world = world(2).await;
    world.policy("all", json!({"rebootTimeout": "1s"})).await;
    let (proxy, operator) = proxied_operator(&world, &[]).await;
    let order = proxy.park(is_order);
    world.node(1).need_reboot();
    let order = order.await;
    world.node(1).kill_agent();
    drop(operator);
    order.deliver().await;

    let spec = world.node(1).node_agent().await["spec"].clone();
    let expiry: jiff::Timestamp = text(&spec["order"]["expiresAt"]).parse().unwrap();
    until("the order to expire", async || jiff::Timestamp::now() > expiry).await;
    world.node(1).start_agent().await;
    until("the agent to see the order", async || world.node(1).node_agent().await["status"]["pong"] == spec["ping"])
        .await;
    assert_eq!(world.node(1).node_agent().await["status"]["claim"], Value::Null);
}

#[tokio::test]
async fn a_node_made_again_under_its_name_inherits_nothing() {
    let world = world(2).await;
    let operator = world.start_operator().await;
    unevictable_pod(&world).await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.reaches("node-1", "EvictionBlocked").await;

    // The operator is away, so that it finds the name in place and only the UID changed.
    drop(operator);
    world.api.delete(&world.node(1).path()).await;
    world.node(1).register().await;
    world.node(1).start_agent().await;
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;
    world.vacate_lease("reboot").await;
    let _operator = world.start_operator().await;

    assert_eq!(world.reaches("node-1", "Failed").await["status"]["reason"], "NodeDeleted");
    until_no_marks(&world).await;
    assert_eq!(world.node(1).orders(), 0);
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn a_refused_repeat_does_not_uncordon_a_node_whose_first_attempt_was_accepted() {
    let (world, _operator) = with_claimed_order(json!({})).await;
    world.node(1).restart_agent_with(&["--reboot-command", "false"]).await;
    until("the repeat", async || world.node(1).with_agent(|agent| agent.log().contains("the repeat was refused")))
        .await;
    world.node(1).boot(true).await;
    world.reaches("node-1", "Succeeded").await;
}
