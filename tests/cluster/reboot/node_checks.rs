//! A node that fails its own checks takes no pods, whichever way its turn ends.

use crate::support::*;

const ANSWER: &str = "example.com/checked";

/// Waits until the turn is over, and requires that it has left the node cordoned.
async fn stays_cordoned(world: &World) {
    until("the turn to end", async || {
        slots(world).await.is_empty()
            && world.node(1).node().await["metadata"]["annotations"]["keelson.dev/turn"].is_null()
    })
    .await;
    assert!(world.node(1).is_cordoned().await);
}

/// node-1 has its order, and its DaemonSet will not come back.
async fn with_broken_daemon(policy: Value) -> (World, Operator) {
    let (world, operator) = world_with_policy(2, merged(json!({"recovery": {"timeout": "6s"}}), policy)).await;
    world.workload("DaemonSet", "network", 2, json!({})).await;
    world.node(1).boot_by_hand();
    keelson(&world, &["reboot", "node-1"]).await;
    world.node(1).ordered(1).await;
    (world, operator)
}

/// As a real kubelet does, it reports the pod before the node is Ready.
async fn boot_broken(world: &World) {
    world.crash_pods("network", true);
    world.node(1).boot(false).await;
    until("the crash", async || !world.pods("network").await.iter().all(is_ready)).await;
    world.node(1).set_ready(true).await;
}

#[tokio::test]
async fn it_counts_as_unavailable_and_outlasts_resume_and_later_turns_until_it_is_released() {
    let (world, _operator) = with_broken_daemon(json!({"historyLimit": 0})).await;
    boot_broken(&world).await;
    assert_says(&world.event("Node", "node-1", "RebootFailed").await, &["/network-", "`keelson release node-1`"]);
    stays_cordoned(&world).await;

    world.policy("all", json!({})).await;
    keelson(&world, &["resume", "all"]).await;
    keelson(&world, &["reboot", "node-2"]).await;
    world.reaches("node-2", "TooManyUnavailable").await;
    assert_says(&keelson(&world, &["status"]).await, &["keelson release node-1"]);
    keelson(&world, &["reboot", "node-1"]).await;
    world.node(1).ordered(2).await;
    world.node(1).boot(true).await;
    assert_says(message(&world.reaches("node-1", "Succeeded").await), &["stays cordoned"]);
    stays_cordoned(&world).await;

    world.crash_pods("network", false);
    keelson(&world, &["release", "node-1"]).await;
    world.reaches("node-2", "Succeeded").await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn a_node_that_returns_after_its_turn_has_failed_is_checked_all_the_same() {
    let (world, _operator) = with_broken_daemon(json!({"rebootTimeout": "5s"})).await;
    world.reaches("node-1", "RebootTimedOut").await;
    boot_broken(&world).await;
    assert_says(message(&world.reaches("node-1", "RecoveryTimedOut").await), &["/network-"]);
    stays_cordoned(&world).await;
    assert_eq!(world.api.get(&format!("{POLICIES}/all")).await["status"]["failures"], 1);

    world.node(1).set_cordon(false).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn deleting_the_request_skips_no_check() {
    let (world, _operator) = with_broken_daemon(json!({})).await;
    cancel(&world, &world.requests("node-1").await[0]).await;
    boot_broken(&world).await;
    stays_cordoned(&world).await;
    keelson(&world, &["cleanup"]).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn deleting_a_drain_waits_for_the_node_as_a_release_does() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    keelson(&world, &["drain", "node-1", "--wait"]).await;
    world.node(1).boot(false).await;
    cancel(&world, &world.requests("node-1").await[0]).await;
    says(&world, "node-1", "node-1 is not Ready").await;
    assert!(world.node(1).is_cordoned().await);
    world.node(1).set_ready(true).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn a_hooks_fail_on_ends_the_wait_at_once_and_is_cleared_like_any_answer() {
    for (stage, phase) in [("BeforeReboot", "Pending"), ("AfterReboot", "Failed")] {
        let (world, _operator) =
            world_with_policy(2, json!({"hooks": [{"stage": stage, "annotation": ANSWER, "failOn": "disk bad"}]}))
                .await;
        let answer = async |value: &str| {
            world.api.patch(&world.node(1).path(), json!({"metadata": {"annotations": {ANSWER: value}}})).await
        };
        answer("disk bad").await;
        keelson(&world, &["reboot", "node-1"]).await;
        let node = until(stage, async || {
            Some(world.node(1).node().await).filter(|it| it["metadata"]["labels"]["keelson.dev/stage"] == stage)
        })
        .await;
        assert!(node["metadata"]["annotations"][ANSWER].is_null(), "an old answer must not count");

        answer("disk bad").await;
        assert_eq!(world.reaches("node-1", "HookFailed").await["status"]["phase"], phase);
        let node = world.node(1).node().await;
        assert!(node["metadata"]["annotations"][ANSWER].is_null());
        assert_eq!(node["spec"]["unschedulable"] == true, phase == "Failed");
    }
}

#[tokio::test]
async fn the_only_node_is_uncordoned_before_its_daemon_sets_are_awaited() {
    let (world, _operator) = world_with_policy(1, json!({})).await;
    world.workload("DaemonSet", "network", 1, json!({})).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    boot_broken(&world).await;
    says(&world, "node-1", "/network-").await;
    assert!(!world.node(1).is_cordoned().await);
    world.crash_pods("network", false);
    world.reaches("node-1", "Succeeded").await;
}
