//! A surge makes room in a budget, and never passes one.

use super::support::*;

#[tokio::test]
async fn two_pods_under_a_budget_of_none_go_one_at_a_time_though_each_replica_was_asked_for_one() {
    let world = surge_world(2).await;
    world.node(2).set_cordon(true).await;
    world.deploy("web", 2, json!({})).await;
    world.node(2).set_cordon(false).await;
    world.node(1).set_cordon(true).await;
    world.budget("web", "web", json!({"maxUnavailable": 0})).await;
    world.stall_pods("web", true);
    let (observer, pair) = (Observer::start(&world, "web", 2).await, Pair::start(&world, &[]).await);

    let old = world.pods("web").await;
    for answer in futures::future::join_all([pair.review(0, &old[0]), pair.review(1, &old[1])]).await {
        assert_eq!(json!([answer["allowed"], answer["status"]["code"]]), json!([false, 429]), "{answer}");
        // With this, client-go would retry ten times within one call.
        assert!(answer["status"]["details"]["retryAfterSeconds"].is_null(), "{answer}");
    }
    until("a replacement, and both pods to wait", async || {
        world.pods("web").await.len() == 3 && pair.leader.metric("keelson_surge_pods_waiting") == Some(2.0)
    })
    .await;
    world.stall_pods("web", false);
    observer.assert_surged(&world, &[&old[0], &old[1]]).await;
}

#[tokio::test]
async fn without_a_budget_two_pods_on_one_node_are_no_stand_ins_for_each_other() {
    let world = surge_world(2).await;
    world.node(2).set_cordon(true).await;
    world.deploy("web", 2, json!({})).await;
    world.node(2).set_cordon(false).await;
    world.node(1).set_cordon(true).await;
    world.stall_pods("web", true);
    let (observer, _pair) = (Observer::start(&world, "web", 2).await, Pair::start(&world, &[]).await);

    let old = world.pods("web").await;
    assert_held(evict(&world, &old[0]).await);
    until_surging(&world, &old[0]).await;
    assert_held(evict(&world, &old[1]).await);
    observer.assert_kept_serving();
    world.stall_pods("web", false);
    observer.until_replaced(&[&old[0], &old[1]]).await;
    assert!(observer.fewest_serving() >= 1);
}

#[tokio::test]
async fn a_budget_that_still_refuses_after_the_surge_is_never_passed() {
    let world = surge_world(2).await;
    let old = lone_pod(&world).await;
    world.budget("web", "web", json!({"minAvailable": 1})).await;
    let _pair = Pair::start(&world, &["--timeout=10s"]).await;
    assert_held(evict(&world, &old).await);
    until_surging(&world, &old).await;

    world.budget("web", "web", json!({"minAvailable": 2})).await;
    world.stall_pods("web", false);
    world.event("Pod", name(&old), "SurgeAborted").await;
    let answers = own_evictions(&world, &old);
    assert!(!answers.is_empty() && answers.iter().all(|code| code == 429), "{answers:?}");

    // The ReplicaSet has two ready pods again, and keeps either.
    let kept = until("one attached pod", async || {
        let mut pods = world.pods("web").await;
        pods.pop().filter(|pod| pods.is_empty() && !is_detached(pod))
    })
    .await;
    assert_eq!(evict(&world, &kept).await.unwrap_err().code, 429);
    assert!(surge_calls(&world).iter().all(|call| call["verb"] != "delete"));
}
