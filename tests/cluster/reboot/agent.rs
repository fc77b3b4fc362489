//! Triggers and reboots, on a private D-Bus.

use keelson_testbed::{bus::Bus, machine::Machine};

use crate::support::*;

#[tokio::test]
async fn update_engine_asks_and_logind_reboots() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).restart_agent_with(&["--update-engine", "--check-interval=1h"]).await;
    assert_says(text(&world.node(1).reported("Unknown").await["message"]), &["cannot ask update_engine"]);
    let bus = Bus::start(&world, world.node(1)).await;
    world.node(1).reported("NotRequired").await;

    bus.stage_update("4230.2.1").await;
    assert_says(&world.event("Node", "node-1", "RebootRequired").await, &["4230.2.1"]);
    world.reaches("node-1", "Succeeded").await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn a_refusal_from_logind_fails_the_turn_in_its_words_and_resume_tries_again() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let bus = Bus::start(&world, world.node(1)).await;
    bus.refuse_reboots(Some("Operation inhibited by backup"));
    world.node(1).restart_agent_with(&["--sentinel=reboot-required"]).await;
    world.node(1).need_reboot();

    assert_says(&world.event("Node", "node-1", "RebootFailed").await, &["AccessDenied", "inhibited by backup"]);
    policy_reaches(&world, "all", "Halted").await;
    until_no_marks(&world).await;

    bus.refuse_reboots(None);
    keelson(&world, &["resume", "all"]).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_command_that_fails_is_a_refusal_but_one_that_is_killed_is_not() {
    let world = world(2).await;
    let _operator = world.start_operator().await;
    world.node(1).restart_agent_with(&["--reboot-command", "sh -c 'echo no reboots today >&2; exit 3'"]).await;
    let ran = world.keelson(&["reboot", "node-1", "--wait"]).await;
    assert_eq!(ran.code, 1);
    assert_says(&ran.stderr, &["exit status: 3", "no reboots today"]);
    until_no_marks(&world).await;

    world.policy("all", json!({"rebootTimeout": "5s"})).await;
    world.node(2).restart_agent_with(&["--reboot-command", "sh -c 'kill -TERM $$'"]).await;
    keelson(&world, &["reboot", "node-2"]).await;
    assert_eq!(world.reaches("node-2", "Failed").await["status"]["reason"], "RebootTimedOut");
    assert!(world.node(2).is_cordoned().await);

    // It was only slow.
    world.node(2).boot(true).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn a_trigger_that_fails_is_reported_and_reboots_nothing() {
    let (world, operator) = world_with_policy(3, json!({})).await;
    let with = async |number, trigger: &[&str]| {
        world
            .node(number)
            .restart_agent_with(&[trigger, &["--reboot-command", Machine::REBOOT_COMMAND]].concat())
            .await;
    };
    with(1, &["--sentinel-command", "sh -c '! keelson-no-such-tool'"]).await;
    with(2, &["--sentinel", "not-mounted/reboot-required"]).await;
    with(3, &["--sentinel-command", "test -e reboot-required", "--check-interval=100ms"]).await;

    assert_says(&world.event("Node", "node-1", "RebootCheckFailed").await, &["keelson-no-such-tool", "not found"]);
    assert_says(&world.event("Node", "node-2", "RebootCheckFailed").await, &["not-mounted does not exist"]);
    world.node(3).need_reboot();
    world.reaches("node-3", "Succeeded").await;
    assert_eq!(world.api.list(REQUESTS).await.len(), 1);
    assert_eq!(operator.metric("keelson_nodes_need_unknown"), Some(2.0));
    assert_eq!(keelson(&world, &["status"]).await.matches("cannot tell").count(), 2);
}

#[tokio::test]
async fn no_node_is_drained_for_a_dead_agent() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"timeout": "6s"}})).await;
    world.node(1).kill_agent();
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(&world.event("Node", "node-1", "RebootBlocked").await, &["no running agent"]);
    until_no_marks(&world).await;
    assert_eq!(world.peak_cordoned(), 0);

    world.policy("all", json!({})).await;
    world.node(1).start_agent().await;
    world.reaches("node-1", "Succeeded").await;
}
