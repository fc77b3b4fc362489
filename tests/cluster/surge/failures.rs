//! Whatever fails, a drain is not held for long, and no pod stays detached.

use super::support::*;

#[tokio::test]
async fn at_the_timeout_the_surge_is_undone_nothing_is_evicted_and_both_replicas_let_the_pod_go() {
    let world = surge_world(2).await;
    let old = lone_pod(&world).await;
    let (observer, pair) = (Observer::start(&world, "web", 1).await, Pair::start(&world, &["--timeout=5s"]).await);
    assert_held(evict(&world, &old).await);
    until_given_back(&world, &old).await;
    observer.assert_kept_serving();
    assert_eq!(own_evictions(&world, &old), Vec::<Value>::new());
    warning(&world, "Pod", name(&old), "SurgeAborted").await;
    warning(&world, "Deployment", "web", "SurgeAborted").await;
    assert_eq!(pair.leader.metric(r#"keelson_surges_total{outcome="aborted"}"#), Some(1.0));

    for replica in 0..2 {
        assert_eq!(pair.review(replica, &old).await["allowed"], true);
    }
    evict(&world, &old).await.unwrap();
}

#[tokio::test]
async fn a_quota_that_refuses_the_replacement_ends_the_surge_before_the_timeout() {
    let world = surge_world(2).await;
    let old = lone_pod(&world).await;
    let metadata = json!({"name": "pods", "namespace": world.namespace});
    let quota =
        json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": {"pods": "1"}}});
    let path = path_of(&world.api.apply(quota).await);
    until("the quota to be used up", async || world.api.get(&path).await["status"]["used"]["pods"] == "1").await;
    let _pair = Pair::start(&world, &["--timeout=1h"]).await;

    assert_held(evict(&world, &old).await);
    assert_says(&world.event("Pod", name(&old), "SurgeAborted").await, &["quota"]);
    until_given_back(&world, &old).await;
    evict(&world, &old).await.unwrap();
}

#[tokio::test]
async fn the_standby_finishes_the_surge_of_a_leader_that_was_killed() {
    let world = surge_world(2).await;
    let old = lone_pod(&world).await;
    let (observer, pair) =
        (Observer::start(&world, "web", 1).await, Pair::start(&world, &["--lease-duration=6s"]).await);
    assert_held(evict(&world, &old).await);
    until_surging(&world, &old).await;

    pair.leader.process.signal(Signal::KILL);
    pair.leader.process.exited().await;
    assert_held(evict(&world, &old).await);
    world.stall_pods("web", false);
    observer.assert_surged(&world, &[&old]).await;
    assert!(pair.standby.leads());
}

#[tokio::test]
async fn a_controller_that_hangs_or_is_gone_holds_no_eviction() {
    let world = surge_world(2).await;
    let operator = world.start_surge_controller(&[]).await;
    let webhook = world.api.get(SURGE_REGISTRATION).await["webhooks"][0].take();
    assert_eq!(json!([webhook["failurePolicy"], webhook["timeoutSeconds"]]), json!(["Ignore", 2]));
    for (app, signal) in [("hung", Signal::STOP), ("gone", Signal::KILL)] {
        world.deploy(app, 1, json!({})).await;
        operator.process.signal(signal);
        evict(&world, &world.pods(app).await[0]).await.unwrap();
    }
}
