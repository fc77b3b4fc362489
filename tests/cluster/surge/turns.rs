//! Beside the reboot controller, a Deployment still has one surge at a time.

use super::support::*;

/// Two pods under a budget that allows no disruption, on node-1 and node-2, and both controllers.
async fn both_controllers() -> (World, [Operator; 2], Observer, [Value; 2]) {
    let (mut world, reboots) = world_with_policy(4, json!({})).await;
    world.add_surge_component().await;
    world.deploy("web", 2, apart("web", &["node-1", "node-2"])).await;
    world.budget("web", "web", json!({"maxUnavailable": 0})).await;
    world.stall_pods("web", true);
    let old = [pod_on(&world, "web", "node-1").await, pod_on(&world, "web", "node-2").await];
    let (surges, observer) = (world.start_surge_controller(&[]).await, Observer::start(&world, "web", 2).await);
    (world, [reboots, surges], observer, old)
}

#[tokio::test]
async fn a_turn_waits_for_a_drainers_surge_and_does_not_undo_it() {
    let (world, _operators, observer, old) = both_controllers().await;
    assert_held(evict(&world, &old[0]).await);
    let detached = until_surging(&world, &old[0]).await;

    keelson(&world, &["reboot", "node-2"]).await;
    says(&world, "node-2", "web").await;
    assert_untouched(&world, &detached).await;
    world.stall_pods("web", false);
    world.reaches("node-2", "Succeeded").await;
    observer.assert_surged(&world, &[&old[0], &old[1]]).await;
    world.event("Pod", name(&old[0]), "SurgeSucceeded").await;
    assert_rebooted_once(&world, [2]);
}

#[tokio::test]
async fn a_drainer_waits_for_a_turns_surge_and_does_not_undo_it() {
    let (world, [_reboots, surges], observer, old) = both_controllers().await;
    keelson(&world, &["reboot", "node-1"]).await;
    let detached = until_surging(&world, &old[0]).await;

    for pod in &old {
        assert_held(evict(&world, pod).await);
    }
    until("the leader to see the requests", async || surges.metric("keelson_surge_pods_waiting") == Some(2.0)).await;
    let detachment = |pod: &Value| pod["metadata"]["annotations"]["keelson.dev/detachment"].clone();
    assert_eq!(detachment(&world.api.get(&pod_path(&old[0])).await), detachment(&detached));
    world.stall_pods("web", false);
    world.reaches("node-1", "Succeeded").await;
    observer.assert_surged(&world, &[&old[0], &old[1]]).await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn a_turn_that_does_not_surge_still_waits_for_a_drainers_surge_on_its_own_node() {
    let (world, _operators, observer, old) = both_controllers().await;
    world.policy("all", json!({"drain": {"surge": "Never"}})).await;
    assert_held(evict(&world, &old[0]).await);
    let detached = until_surging(&world, &old[0]).await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.reaches("node-1", "Surging").await;
    assert_untouched(&world, &detached).await;
    world.stall_pods("web", false);
    world.reaches("node-1", "Succeeded").await;
    observer.assert_surged(&world, &[&old[0]]).await;
    assert!(!reasons(&world, "Pod", name(&old[0])).await.contains(&"SurgeAborted".into()));
}
