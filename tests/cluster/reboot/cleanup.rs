//! Safety rule 6: Keelson removes its own marks, all of them, and nobody else's.

use crate::support::*;

async fn draining() -> (World, Operator) {
    let (world, operator) = world_with_policy(3, json!({})).await;
    unevictable_pod(&world).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "EvictionBlocked").await;
    (world, operator)
}

#[tokio::test]
async fn an_admins_cordon_stays() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).set_cordon(true).await;
    world.node(1).need_reboot();
    assert_says(message(&world.reaches("node-1", "Succeeded").await), &["the cordon that it had before stays"]);
    assert!(world.node(1).is_cordoned().await);

    world.node(1).set_cordon(false).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn a_cordon_is_swept_when_every_other_record_of_its_turn_is_lost() {
    let (world, operator) = draining().await;
    drop(operator);
    std::fs::remove_file(world.node(1).sentinel()).unwrap();
    for path in [format!("{REQUESTS}/{}", name(&world.requests("node-1").await[0])), format!("{AGENTS}/node-1")] {
        world.api.patch(&path, json!({"metadata": {"finalizers": null}})).await;
        world.api.delete(&path).await;
    }
    world.api.delete(LEDGERS).await;
    assert!(world.node(1).is_cordoned().await);

    world.vacate_lease("reboot").await;
    let _operator = world.start_operator().await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn deleting_a_request_undoes_its_turn_and_the_need_does_not_bring_it_straight_back() {
    let (world, _operator) = draining().await;
    cancel(&world, &world.requests("node-1").await[0]).await;
    until_no_marks(&world).await;
    world.event("Node", "node-1", "DrainAborted").await;

    keelson(&world, &["reboot", "node-3", "--wait"]).await;
    assert_eq!(world.requests("node-1").await.len(), 0);
    assert_says(&keelson(&world, &["status"]).await, &["its turn was cancelled; it joins the queue again at"]);
}

#[tokio::test]
async fn deleting_the_policy_undoes_the_turns_that_it_asked_for() {
    let (world, _operator) = draining().await;
    world.api.delete(POLICIES).await;
    until_no_marks(&world).await;
    until("the request to be withdrawn", async || world.requests("node-1").await.is_empty()).await;
    assert_eq!(world.node(1).orders(), 0);
}

#[tokio::test]
async fn cleanup_needs_no_operator_and_spares_an_admins_cordon() {
    let (world, operator) = draining().await;
    world.node(3).set_cordon(true).await;
    operator.process.signal(Signal::TERM);
    operator.process.exited().await;

    assert_says(&keelson(&world, &["cleanup", "--dry-run"]).await, &["node-1: would remove", "Keelson's cordon"]);
    assert!(world.node(1).is_cordoned().await);
    keelson(&world, &["cleanup"]).await;
    assert!(!world.node(1).is_cordoned().await && world.node(3).is_cordoned().await);

    world.node(3).set_cordon(false).await;
    until_no_marks(&world).await;
    assert_says(&keelson(&world, &["cleanup"]).await, &["Keelson has left nothing on any node"]);
}

#[tokio::test]
async fn cleanup_keeps_a_running_operator_from_starting_over() {
    let (world, _operator) = draining().await;
    world.node(2).need_reboot();
    world.reaches("node-2", "Queued").await;
    assert_says(&keelson(&world, &["cleanup"]).await, &["paused rebootpolicy/all"]);
    world.reaches("node-2", "Paused").await;
    until_no_marks(&world).await;
    assert_eq!(world.node(2).orders(), 0);
}
