//! What holds the repair of a dead node back, and what does not.

use super::support::*;

#[tokio::test]
async fn nothing_is_repaired_while_too_many_are_unhealthy_and_a_node_in_its_own_turn_is_not() {
    let (world, bmc) = world_with_bmc(3, json!({})).await;
    let controllers = start_controllers(&world).await;
    world.node(2).set_ready(false).await;
    until("the count", async || controllers.reboot.metric("keelson_nodes_unhealthy{policy=\"all\"}") == Some(1.0))
        .await;
    world.node(1).hang(&world.api).await;
    let status = policy_reaches(&world, "all", "TooManyUnhealthy").await;
    assert_eq!((&status["unhealthy"], world.api.list(REQUESTS).await, bmc.resets()), (&json!(2), vec![], vec![]));
    warning(&world, "RebootPolicy", "all", "repair.maxUnhealthy").await;
    assert_says(
        &keelson(&world, &["status"]).await,
        &["node-1 has Ready=Unknown and would get a PowerCycle, but too many"],
    );

    world.policy("all", merged(power_cycling(json!({})), json!({"maxUnavailable": 2}))).await;
    keelson(&world, &["drain", "node-2"]).await;
    until_db_serves_elsewhere(&world).await;
}

#[tokio::test]
async fn a_node_that_keeps_dying_stays_cordoned_after_max_attempts() {
    let (world, bmc) = world_with_bmc(2, json!({"repair": {"maxAttempts": 1}})).await;
    let _controllers = start_controllers(&world).await;
    world.node(1).hang(&world.api).await;
    until_repaired(&world).await;
    world.node(1).hang(&world.api).await;
    assert_says(
        &world.event("Node", "node-1", "RepairsExhausted").await,
        &["after 1 repair", "keelson release node-1"],
    );
    assert!(world.node(1).is_cordoned().await && bmc.resets().len() == 2);

    keelson(&world, &["reboot", "node-1", "--power-cycle", "--wait"]).await;
    keelson(&world, &["release", "node-1"]).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn observe_a_pause_a_hold_a_freeze_and_quorum_each_hold_a_dead_node() {
    let (world, bmc) = world_with_bmc(2, json!({"mode": "Observe"})).await;
    let (_controllers, policy) = (start_controllers(&world).await, format!("{POLICIES}/all"));
    for machine in &world.machines {
        machine.label("node-role.kubernetes.io/control-plane", Some("")).await;
    }
    world.node(1).label("keelson.dev/hold", Some("true")).await;
    keelson(&world, &["pause", "all"]).await;
    world.node(1).hang(&world.api).await;
    assert_says(&world.event("Node", "node-1", "RepairRequired").await, &["would get a PowerCycle", "only observes"]);
    assert_says(&keelson(&world, &["plan"]).await, &["held: node-1 has Ready=Unknown", "only observes"]);
    assert_eq!(world.api.list(REQUESTS).await.len(), 0);

    let freezes = [json!({"from": "2020-01-01T00:00:00Z", "until": "2999-01-01T00:00:00Z"})];
    world.api.patch(&policy, json!({"spec": {"mode": "Reboot", "freezes": freezes}})).await;
    world.reaches("node-1", "NodeHeld").await;
    world.node(1).label("keelson.dev/hold", None).await;
    world.reaches("node-1", "Paused").await;
    keelson(&world, &["resume", "all"]).await;
    world.reaches("node-1", "Frozen").await;
    world.api.patch(&policy, json!({"spec": {"repair": {"ignore": ["window", "freeze"]}}})).await;
    world.reaches("node-1", "ControlPlaneQuorum").await;
    assert_eq!((world.peak_cordoned(), bmc.resets()), (0, vec![]));

    world.node(1).label("node-role.kubernetes.io/control-plane", None).await;
    until_repaired(&world).await;
}

#[tokio::test]
async fn a_dead_node_passes_every_limit_that_is_there_to_protect_its_pods() {
    let (world, _bmc) = world_with_bmc(3, json!({})).await;
    let _controllers = start_controllers(&world).await;
    keelson(&world, &["drain", "node-2", "--wait"]).await;
    let limits = json!({
        "gates": [{"name": "closed", "prometheus": {"url": "http://127.0.0.1:1", "blockIf": "up"}}],
        "hooks": [{"stage": "BeforeDrain", "annotation": "example.com/go"}],
        "notice": "1h", "canary": {"soak": "1h"}, "blockingPods": [{"matchLabels": {"app": "db"}}],
    });
    let policy = world.api.patch(&format!("{POLICIES}/all"), json!({"spec": limits})).await;
    let failure = json!({"nodeName": "x", "nodeUID": "x", "policyUID": policy["metadata"]["uid"], "reason": "X", "at": policy["metadata"]["creationTimestamp"]});
    world.api.patch(&format!("{LEDGERS}/cluster"), json!({"spec": {"failures": {"t": failure}}})).await;
    policy_reaches(&world, "all", "Halted").await;
    world.node(1).hang(&world.api).await;
    world.reaches("node-1", "PowerCycled").await;
}

#[tokio::test]
async fn without_a_node_power_nothing_is_fenced_and_the_event_says_what_to_do() {
    let (world, _operator) = world_with_policy(2, power_cycling(json!({}))).await;
    assert_says(&world.keelson(&["doctor"]).await.stdout, &["2 nodes with a PowerCycle rule and no NodePower"]);
    world.node(1).hang(&world.api).await;
    assert_says(&world.event("Node", "node-1", "RebootBlocked").await, &["no NodePower", "only then", "kubectl taint"]);
    assert_eq!(world.peak_cordoned(), 0);
    world.node(1).resume().await;
    until("the request to go", async || world.api.list(REQUESTS).await.is_empty()).await;
}

#[tokio::test]
async fn after_losing_the_api_server_the_operator_waits_before_it_believes_a_condition() {
    let (world, bmc) = world_with_bmc(2, json!({})).await;
    let ((proxy, operator), _power) =
        (proxied_operator(&world, &["--lease-duration=4s"]).await, world.start_power_controller().await);
    proxy.freeze_watches("/");
    proxy.refuse(|_| true, json!({"code": 503, "message": "down"}));
    until("the operator to stand down", async || !operator.leads()).await;
    world.node(1).hang(&world.api).await;
    let healed = std::time::Instant::now();
    proxy.heal();
    until("the operator to see the node", async || {
        world.api.get(&format!("{POLICIES}/all")).await["status"]["unhealthy"] == 1
    })
    .await;
    until("the reset", async || !bmc.resets().is_empty()).await;
    assert!(healed.elapsed().as_secs() >= 30, "three rounds of heartbeats must have had their time");
}
