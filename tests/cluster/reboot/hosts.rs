//! What the host decides: its shutdown inhibitors, whether it can reboot at all, and what its systemd accepts.

use keelson_testbed::{bus::Bus, machine::Machine};

use crate::support::*;

const HOOK: &str = "example.com/go";

async fn with_logind(policy: Value) -> (World, Operator, Bus) {
    let (world, operator) = world_with_policy(2, policy).await;
    let bus = Bus::start(&world, world.node(1)).await;
    world.node(1).restart_agent_with(&["--sentinel=reboot-required"]).await;
    (world, operator, bus)
}

#[tokio::test]
async fn no_node_is_cordoned_under_a_block_inhibitor_however_it_reboots_and_whoever_asks() {
    let (world, _operator, bus) = with_logind(json!({})).await;
    let other_bus = Bus::start(&world, world.node(2)).await;
    for bus in [&bus, &other_bus] {
        bus.inhibit(&[("kubelet", "delay"), ("APT", "block")]);
    }
    world.node(1).need_reboot();
    keelson(&world, &["reboot", "node-2"]).await;
    for node in ["node-1", "node-2"] {
        assert_says(message(&world.reaches(node, "ShutdownInhibited").await), &["held by APT (PID 42: busy);"]);
        assert_says(&world.event("Node", node, "RebootBlocked").await, &["APT"]);
    }
    assert_eq!(world.peak_cordoned(), 0);

    for (bus, node) in [(&bus, "node-1"), (&other_bus, "node-2")] {
        bus.inhibit(&[("kubelet", "delay")]);
        world.reaches(node, "Succeeded").await;
    }
}

#[tokio::test]
async fn an_inhibitor_that_comes_just_before_the_order_is_waited_for_outside_the_reboot_timeout() {
    let world = world(2).await;
    world
        .policy("all", json!({"rebootTimeout": "10s", "hooks": [{"stage": "BeforeReboot", "annotation": HOOK}]}))
        .await;
    let bus = Bus::start(&world, world.node(1)).await;
    world.node(1).restart_agent_with(&["--sentinel=reboot-required"]).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "WaitingForHook").await;
    until("the stage", async || world.node(1).node().await["metadata"]["labels"]["keelson.dev/stage"].is_string())
        .await;
    let order = proxy.park(is_order);
    world.api.patch(&world.node(1).path(), json!({"metadata": {"annotations": {HOOK: "true"}}})).await;

    // The agent sees the order and the inhibitor together.
    let order = order.await;
    world.node(1).kill_agent();
    bus.inhibit(&[("APT", "block")]);
    assert_eq!(order.deliver().await, 200);
    world.node(1).start_agent().await;
    assert_eq!(world.reaches("node-1", "ShutdownInhibited").await["status"]["phase"], "Draining");
    let overdue = std::time::Instant::now() + std::time::Duration::from_secs(11);
    until("rebootTimeout to pass", async || std::time::Instant::now() > overdue).await;
    assert!(world.node(1).orders() == 0 && world.node(1).is_cordoned().await);

    bus.inhibit(&[]);
    world.reaches("node-1", "Succeeded").await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn an_order_that_logind_refuses_for_an_inhibitor_steps_back_with_no_failure() {
    let (world, _operator, bus) = with_logind(json!({"rebootTimeout": "20s"})).await;
    bus.inhibit_at_next_reboot("dnf");
    world.node(1).need_reboot();
    assert_says(&world.event("Node", "node-1", "DrainAborted").await, &["held by dnf"]);
    until_no_marks(&world).await;
    assert_eq!(world.node(1).orders(), 0);

    bus.inhibit(&[]);
    world.reaches("node-1", "Succeeded").await;
    assert!(!reasons(&world, "Node", "node-1").await.contains(&"RebootFailed".into()));
}

#[tokio::test]
async fn no_node_is_drained_for_a_host_that_cannot_reboot() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).restart_agent_with(&["--sentinel=reboot-required"]).await;
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(message(&world.reaches("node-1", "CannotReboot").await), &["cannot reach the system bus"]);
    world.node(1).kill_agent();
    let bus = Bus::start(&world, world.node(1)).await;
    bus.set_can_reboot(false);
    world.node(1).start_agent().await;
    says(&world, "node-1", "\"no\" to CanReboot").await;
    assert_eq!(world.peak_cordoned(), 0);

    bus.set_can_reboot(true);
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn the_recipe_for_rhel_works_with_an_old_systemd_that_takes_no_descriptor() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let _bus = Bus::start(&world, world.node(1)).await;
    let dnf =
        |script: &str| std::fs::write(world.node(1).sentinel().with_file_name("needs-restarting"), script).unwrap();
    dnf("echo 'Error: Failed to download metadata' >&2; exit 1");
    let check = "--sentinel-command=sh -c '! sh needs-restarting -r'";
    world
        .node(1)
        .restart_agent_with(&[
            "--on-host",
            "--check-interval=200ms",
            check,
            "--reboot-command",
            Machine::REBOOT_COMMAND,
        ])
        .await;
    assert_says(text(&world.node(1).reported("Unknown").await["message"]), &["exit status: 2"]);
    dnf("test -e reboot-required || exit 0; echo 'Reboot is required to fully utilize these updates.'; exit 1");
    world.node(1).reported("NotRequired").await;
    world.node(1).need_reboot();
    world.reaches("node-1", "Succeeded").await;
}
