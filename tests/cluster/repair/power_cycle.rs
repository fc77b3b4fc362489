//! From a dead node to its return.

use keelson_testbed::bus::Bus;

use super::support::*;

#[tokio::test]
async fn a_dead_node_is_off_before_it_is_out_of_service_and_on_only_after_its_volumes_have_gone() {
    let (world, bmc) = world_with_bmc(2, json!({})).await;
    let controllers = start_controllers(&world).await;
    world.budget("db", "db", json!({"maxUnavailable": 0})).await;
    attach_volume(&world).await;
    let pod = db(&world).await;
    bmc.state().is_deaf = true;
    world.node(1).hang(&world.api).await;

    until("the reset", async || bmc.resets() == ["ForceOff"]).await;
    bmc.state().system = json!({"PowerState": "PoweringOff"});
    until_polled(&bmc).await;
    assert_not_fenced(&world, &pod).await;
    assert!(world.node(1).is_cordoned().await && world.node(1).node_agent().await["spec"]["order"].is_null());
    assert_says(
        &keelson(&world, &["plan", "node-1"]).await,
        &["repair: PowerCycle for Ready=Unknown", "db-0", "deleted"],
    );

    bmc.set_power(false).await;
    bmc.state().system = json!({});
    bmc.state().is_deaf = false;
    until_db_serves_elsewhere(&world).await;
    says(&world, "node-1", "until these volumes detach: disk").await;
    until_polled(&bmc).await;
    assert!(bmc.state().is_off && is_out_of_service(&world.node(1).node().await));
    assert_eq!(controllers.reboot.metric("keelson_machines_off"), Some(1.0));
    assert_says(&keelson(&world, &["why", "node/node-1"]).await, &["volumes detach"]);
    assert_says(&world.keelson(&["release", "node-1"]).await.stderr, &["power-cycled", "--abandon"]);

    world.api.delete(&format!("{ATTACHMENTS}/disk")).await;
    until_repaired(&world).await;
    assert_eq!((bmc.resets(), world.node(1).orders()), (vec!["ForceOff".into(), "On".into()], 0));
    assert_says(&keelson(&world, &["history"]).await, &["power-cycle for Ready=Unknown", "Succeeded"]);
    for reason in ["RepairRequired", "RebootStarted", "PoweredOff", "OutOfService", "PoweredOn", "RebootSucceeded"] {
        world.event("Node", "node-1", reason).await;
    }
}

#[tokio::test]
async fn a_machine_that_never_goes_off_keeps_its_pods_and_is_left_to_a_person_after_its_attempts() {
    let (world, bmc) = world_with_bmc(2, json!({"rebootTimeout": "8s"})).await;
    let (controllers, pod) = (start_controllers(&world).await, db(&world).await);
    bmc.state().is_deaf = true;
    world.node(1).hang(&world.api).await;
    assert_says(&warning(&world, "Node", "node-1", "would get a PowerCycle").await.to_string(), &["keelson release"]);
    let requests = world.requests("node-1").await;
    assert!(
        requests.len() == 2 && requests.iter().all(|it| it["status"]["reason"] == "PowerCycleFailed"),
        "{requests:?}"
    );
    assert_eq!(bmc.resets(), ["ForceOff"; 2]);
    assert_not_fenced(&world, &pod).await;
    assert!(world.node(1).is_cordoned().await);
    assert_eq!(controllers.reboot.metric("keelson_nodes_repairs_exhausted"), Some(1.0));
}

#[tokio::test]
async fn volumes_that_stay_keep_the_machine_off_and_fenced_until_a_person_gives_up() {
    let (world, bmc) = world_with_bmc(2, json!({"rebootTimeout": "8s"})).await;
    let controllers = start_controllers(&world).await;
    attach_volume(&world).await;
    world.node(1).hang(&world.api).await;
    warning(&world, "Node", "node-1", "PowerCycleStalled: node-1 stays off").await;
    assert_says(message(&world.reaches("node-1", "Failed").await), &["disk", "may be off"]);
    assert!(bmc.state().is_off && is_out_of_service(&world.node(1).node().await));
    assert_says(&world.keelson(&["doctor"]).await.stdout, &["PROBLEM  repair: NodePower node-1", "disk"]);
    assert_eq!(world.keelson(&["cleanup", "--dry-run"]).await.stdout.matches("taint").count(), 0);

    keelson(&world, &["release", "node-1", "--abandon"]).await;
    assert_says(&world.api.power_reaches("node-1", "LeftOff").await, &["switch it on"]);
    assert!(!is_out_of_service(&world.node(1).node().await) && bmc.resets() == ["ForceOff"]);
    until("the alert", async || controllers.reboot.metric("keelson_machines_off") == Some(1.0)).await;
    bmc.set_power(true).await;
    until("the alert to end", async || controllers.reboot.metric("keelson_machines_off") == Some(0.0)).await;
}

#[tokio::test]
async fn a_ready_node_is_drained_first_and_its_inhibitor_is_waited_for() {
    let (world, bmc) =
        world_with_bmc(2, json!({"hooks": [{"stage": "BeforeReboot", "annotation": "example.com/go"}]})).await;
    let bus = Bus::start(&world, world.node(1)).await;
    let _controllers = start_controllers(&world).await;
    keelson(&world, &["reboot", "node-1", "--power-cycle"]).await;
    until("the stage", async || world.node(1).node().await["metadata"]["labels"]["keelson.dev/stage"].is_string())
        .await;
    bus.inhibit(&[("APT", "block")]);
    world.api.patch(&world.node(1).path(), json!({"metadata": {"annotations": {"example.com/go": "true"}}})).await;
    world.reaches("node-1", "ShutdownInhibited").await;
    assert_eq!(bmc.resets(), [""; 0]);
    until_db_serves_elsewhere(&world).await;

    bus.inhibit(&[]);
    until_repaired(&world).await;
    assert!(!reasons(&world, "Node", "node-1").await.contains(&"OutOfService".into()));
}

#[tokio::test]
async fn a_reboot_that_hangs_becomes_a_power_cycle_only_if_the_node_is_not_ready() {
    for is_ready in [false, true] {
        let (world, bmc) = world_with_bmc(2, json!({"rebootTimeout": "10s"})).await;
        let _controllers = start_controllers(&world).await;
        world.node(1).boot_by_hand();
        world.node(1).need_reboot();
        world.node(1).ordered(1).await;
        if is_ready {
            world.reaches("node-1", "RebootTimedOut").await;
            assert_eq!(bmc.resets(), [""; 0]);
            continue;
        }
        world.node(1).hang(&world.api).await;
        until_repaired(&world).await;
        // It was in a turn of its own, and so no fault.
        let requests = world.requests("node-1").await;
        assert!(requests.len() == 1 && requests[0]["spec"]["action"] == "Reboot", "{requests:?}");
        assert_says(&keelson(&world, &["history"]).await, &["reboot, power-cycle"]);
    }
}

#[tokio::test]
async fn a_persons_taint_stays_and_keelsons_goes_even_without_its_node_power() {
    let (world, _bmc) = world_with_bmc(2, json!({})).await;
    let taint = json!({"key": "node.kubernetes.io/out-of-service", "value": "nodeshutdown", "effect": "NoExecute"});
    let fenced = json!({"spec": {"taints": [taint]}});
    world.api.patch(&world.node(1).path(), fenced.clone()).await;
    let ours = merged(fenced, json!({"metadata": {"annotations": {"keelson.dev/out-of-service": "t"}}}));
    world.api.patch(&world.node(2).path(), ours.clone()).await;
    assert_says(&keelson(&world, &["cleanup"]).await, &["node-2: removed the out-of-service taint"]);

    world.api.patch(&world.node(2).path(), ours).await;
    let _controllers = start_controllers(&world).await;
    until("the taint to go", async || !is_out_of_service(&world.node(2).node().await)).await;
    keelson(&world, &["reboot", "node-1", "--power-cycle", "--wait"]).await;
    assert!(is_out_of_service(&world.node(1).node().await));
}

#[tokio::test]
async fn a_second_attempt_that_succeeds_hands_the_node_back() {
    let (world, bmc) = world_with_bmc(2, json!({"rebootTimeout": "16s"})).await;
    let _controllers = start_controllers(&world).await;
    bmc.state().is_deaf = true;
    world.node(1).hang(&world.api).await;
    until("the reset", async || !bmc.resets().is_empty()).await;
    bmc.state().is_deaf = false;
    world.reaches("node-1", "PowerCycleFailed").await;
    until_repaired(&world).await;
}
