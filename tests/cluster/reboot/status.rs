//! What a person sees and does during a roll.

use crate::support::*;

#[tokio::test]
async fn a_watch_follows_the_roll_and_names_what_blocks_it() {
    let (world, _operator) = world_with_policy(3, json!({})).await;
    unevictable_pod(&world).await;
    let watch = world.spawn(&world.plane().kubeconfig(), &["status", "--watch"]);
    watch.logged("Idle").await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.reaches("node-1", "EvictionBlocked").await;
    keelson(&world, &["reboot", "node-2"]).await;
    assert_says(text(&policy_reaches(&world, "all", "Blocked").await["message"]), &["node-1", "EvictionBlocked"]);
    watch.logged("Roll: 0 done, 1 in turn, 1 left").await;
    watch.logged("Blocked: node-1").await;
    let report: Value = serde_json::from_str(&keelson(&world, &["status", "-o", "json"]).await).unwrap();
    assert!(report["nodes"][0]["phaseSince"].is_string(), "{report}");

    world.node(2).boot_by_hand();
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;
    watch.logged("Roll: 1 done, 1 in turn, 0 left; it should end at").await;
    assert!(watch.exit_status().is_none());
}

#[tokio::test]
async fn a_drained_node_that_frees_its_slot_counts_only_as_unavailable() {
    let (world, _operator) = world_with_policy(3, json!({"maxUnavailable": 1})).await;
    keelson(&world, &["drain", "node-1", "--free-slot", "--wait"]).await;
    world.node(2).need_reboot();
    world.reaches("node-2", "TooManyUnavailable").await;
    world.policy("all", json!({"maxUnavailable": 2})).await;
    world.reaches("node-2", "Succeeded").await;
    assert!(world.node(1).is_cordoned().await);
    keelson(&world, &["release", "node-1"]).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn a_drain_of_a_node_whose_kubelet_is_dead_says_what_to_do() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.pod("db", "node-1", json!({})).await;
    world.node(1).power_off();
    world.node(1).set_ready(false).await;
    let advice = ["not Ready", "switch the machine off", "out-of-service"];
    assert_says(&world.keelson(&["drain", "node-1"]).await.stderr, &advice);
    assert_says(message(&says(&world, "node-1", "cannot finish terminating").await), &advice);
}
