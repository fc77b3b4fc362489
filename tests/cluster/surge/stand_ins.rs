//! Which siblings make a surge needless.

use super::support::*;

/// Each app has a pod on node-1 and a sibling on a node of its own.
#[tokio::test]
async fn a_sibling_stands_in_unless_its_node_is_being_drained_or_it_is_not_available_yet() {
    let world = surge_world(6).await;
    let apps = [("cordoned", 2), ("karpenter", 3), ("autoscaler", 4), ("young", 5), ("healthy", 5)];
    for (app, node) in apps {
        let min_ready = json!({"spec": {"minReadySeconds": if app == "young" { 3600 } else { 0 }, "progressDeadlineSeconds": 7200}});
        world.deploy(app, 2, merged(apart(app, &["node-1", &world.node(node).name]), min_ready)).await;
        pod_on(&world, app, &world.node(node).name).await;
        world.stall_pods(app, true);
    }
    world.node(2).set_cordon(true).await;
    for (node, key) in [(3, "karpenter.sh/disrupted"), (4, "ToBeDeletedByClusterAutoscaler")] {
        world
            .api
            .patch(&world.node(node).path(), json!({"spec": {"taints": [{"key": key, "effect": "NoSchedule"}]}}))
            .await;
    }
    let mut available = pod_on(&world, "young", "node-1").await;
    for condition in available["status"]["conditions"].as_array_mut().unwrap() {
        condition["lastTransitionTime"] = json!("2020-01-01T00:00:00Z");
    }
    world.api.patch(&format!("{}/status", pod_path(&available)), json!({"status": available["status"]})).await;
    // A pod whose minReadySeconds outlast the timeout is not surged.
    let _pair = Pair::start(&world, &["--timeout=2h"]).await;

    for (app, _) in apps {
        let answer = evict(&world, &pod_on(&world, app, "node-1").await).await;
        assert_eq!(answer.err().map(|refusal| refusal.code), (app != "healthy").then_some(429), "{app}");
    }
}

#[tokio::test]
async fn the_old_pod_stays_until_its_replacement_has_been_ready_for_min_ready_seconds() {
    let world = surge_world(2).await;
    let path = world.deploy("web", 1, merged(on_node("node-1"), json!({"spec": {"minReadySeconds": 3}}))).await;
    until("the pod to be available", async || world.api.get(&path).await["status"]["availableReplicas"] == 1).await;
    let old = world.pods("web").await.remove(0);
    let (observer, _operator) = (Observer::start(&world, "web", 1).await, world.start_surge_controller(&[]).await);
    assert_held(evict(&world, &old).await);
    observer.assert_surged(&world, &[&old]).await;

    let time = |value: &Value| text(value).parse::<jiff::Timestamp>().unwrap();
    let new = world.pods("web").await.remove(0);
    let ready = items(&new["status"]["conditions"]).iter().find(|it| it["type"] == "Ready").unwrap();
    let evicted = until("the eviction in the audit log", async || {
        surge_calls(&world)
            .into_iter()
            .find(|call| call["objectRef"]["subresource"] == "eviction" && call["objectRef"]["name"] == name(&old))
    })
    .await;
    let waited = time(&evicted["requestReceivedTimestamp"]).duration_since(time(&ready["lastTransitionTime"]));
    assert!(waited.as_secs() >= 3, "{waited:?}");
}
