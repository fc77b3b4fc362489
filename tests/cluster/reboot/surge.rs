//! A Deployment's replacement starts before its pod leaves, and nothing that happens meanwhile orphans a pod.

use std::time::Duration;

use super::plan::foretell;
use crate::support::*;

/// One replica on node-1, whose replacement will not become ready until the test lets it.
async fn surging(policy: Value) -> (World, Operator, String) {
    let (world, operator) = world_with_policy(2, policy).await;
    let deployment = world.deploy("web", 1, on_node("node-1")).await;
    let plan = foretell(&world, "node-1").await;
    world.stall_pods("web", true);
    keelson(&world, &["reboot", "node-1"]).await;
    world.reaches("node-1", "Surging").await;
    until("the replacement", async || world.pods("web").await.len() == 2).await;
    assert_eq!(plan.of("web"), ["Surged"]);
    plan.came_true(&world).await;
    (world, operator, deployment)
}

#[tokio::test]
async fn a_single_replica_stays_until_its_replacement_is_ready_and_its_deployment_is_never_written() {
    let (world, _operator, deployment) = surging(json!({"drain": {"unmanagedPods": "Block"}})).await;
    let old = world.pods("web").await.into_iter().find(is_ready).unwrap();
    assert_eq!(old["spec"]["nodeName"], "node-1");
    assert_says(&world.event("Pod", name(&old), "SurgeStarted").await, &["node-1"]);
    assert_says(&keelson(&world, &["why", "node/node-1"]).await, &["waiting for the replacement of", name(&old)]);

    world.stall_pods("web", false);
    world.reaches("node-1", "Succeeded").await;
    assert_rebooted_once(&world, [1]);
    until_pods_are_owned(&world, 1).await;
    assert_eq!(world.api.get(&deployment).await["metadata"]["generation"], 1);
}

#[tokio::test]
async fn a_budget_that_allows_nothing_is_passed_one_pod_at_a_time_and_never_broken() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(2).set_cordon(true).await;
    world.deploy("web", 3, json!({})).await;
    world.node(2).set_cordon(false).await;
    world.budget("web", "web", json!({"maxUnavailable": 0})).await;
    world.set_pod_start_time(Duration::from_millis(300));
    let plan = foretell(&world, "node-1").await;
    keelson(&world, &["reboot", "node-1"]).await;
    until("the turn", async || {
        let pods = world.pods("web").await;
        let is_detached = |pod: &&Value| is_ready(pod) && pod["metadata"]["labels"]["pod-template-hash"].is_null();
        assert!(pods.iter().filter(|pod| is_ready(pod)).count() >= 3 && pods.iter().filter(is_detached).count() <= 1);
        world.requests("node-1").await[0]["status"]["phase"] == "Succeeded"
    })
    .await;
    assert_eq!(plan.of("web"), ["Surged"; 3]);
    plan.came_true(&world).await;
    assert!(!reasons(&world, "Node", "node-1").await.contains(&"EvictionBlocked".into()));
    until_pods_are_owned(&world, 3).await;
}

#[tokio::test]
async fn a_detached_pod_belongs_to_its_deployment_so_kubectl_can_drain_and_argo_does_not_prune() {
    let (world, _operator, deployment) = surging(json!({})).await;
    let old = world.pods("web").await.into_iter().find(is_ready).unwrap();
    let owner = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "controller": true,
        "uid": world.api.get(&deployment).await["metadata"]["uid"]});
    assert_eq!(old["metadata"]["ownerReferences"], json!([owner]));
    assert_eq!(old["metadata"]["annotations"]["argocd.argoproj.io/sync-options"], "Prune=false");
    world.plane().kubectl(&["drain", "node-1", "--ignore-daemonsets", "--dry-run=client"]).unwrap();
}

#[tokio::test]
async fn an_ownerless_pod_that_the_first_release_detached_is_given_back_or_finished() {
    for is_replaced in [false, true] {
        let world = world(2).await;
        let deployment = world.deploy("web", 1, on_node("node-1")).await;
        let (old, deployment) = (world.pods("web").await.remove(0), world.api.get(&deployment).await);
        let (metadata, path) =
            (&old["metadata"], format!("/api/v1/namespaces/{}/pods/{}", world.namespace, name(&old)));
        let named = |it: &Value| json!({"name": it["name"], "uid": it["uid"]});
        let detachment = json!({"turn": "old", "hash": metadata["labels"]["pod-template-hash"], "ready": 1, "since": {"lease": "l", "millis": 0},
            "replicaSet": named(&metadata["ownerReferences"][0]), "deployment": named(&deployment["metadata"])});
        world.stall_pods("web", !is_replaced);
        let labels = json!({"pod-template-hash": null, "keelson.dev/surged": "old"});
        world.api.patch(&path, json!({"metadata": {"labels": labels, "annotations": {"keelson.dev/detachment": detachment.to_string()}}})).await;
        until("the ReplicaSet to let go", async || world.api.get(&path).await["metadata"]["ownerReferences"].is_null())
            .await;
        until("the replacement", async || {
            let pods = world.pods("web").await;
            pods.len() == 2 && pods.iter().all(is_ready) == is_replaced
        })
        .await;
        let _operator = world.start_operator().await;
        until_pods_are_owned(&world, 1).await;
        assert_eq!(name(&world.pods("web").await[0]) != name(&old), is_replaced);
    }
}

#[tokio::test]
async fn another_deployments_pods_that_match_the_selector_are_no_stand_in() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.deploy("web", 1, on_node("node-1")).await;
    let labels = json!({"app": "web", "part": "worker"});
    let shared = json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}});
    world.deploy("worker", 2, merged(on_node("node-2"), shared)).await;
    world.stall_pods("web", true);
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(message(&world.reaches("node-1", "Surging").await), &["/web-"]);
    world.stall_pods("web", false);
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_sibling_that_has_gone_since_it_was_read_is_no_stand_in() {
    let (world, _operator) =
        world_with_policy(2, json!({"drain": {"waitForPods": {"matchLabels": {"app": "job"}}}})).await;
    let apart = json!([{"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule", "nodeTaintsPolicy": "Honor", "labelSelector": {"matchLabels": {"app": "web"}}}]);
    world
        .workload(
            "Deployment",
            "web",
            2,
            json!({"topologySpreadConstraints": apart, "priorityClassName": "system-cluster-critical"}),
        )
        .await;
    world.pod("job", "node-1", json!({})).await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.reaches("node-1", "WaitingForPods").await;

    world.stall_pods("web", true);
    let sibling = world.pods("web").await.into_iter().find(|pod| pod["spec"]["nodeName"] == "node-2").unwrap();
    world.api.delete(&format!("/api/v1/namespaces/{}/pods/{}", world.namespace, name(&sibling))).await;
    world.finish_pod("job", "Succeeded").await;
    world.reaches("node-1", "Surging").await;
    assert!(world.pods("web").await.iter().any(is_ready));
}

#[tokio::test]
async fn the_old_pod_stays_through_min_ready_seconds_even_past_the_surge_timeout() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"surgeTimeout": "6s"}})).await;
    world.deploy("web", 1, merged(on_node("node-1"), json!({"spec": {"minReadySeconds": 8}}))).await;
    let old = name(&world.pods("web").await[0]).to_owned();
    keelson(&world, &["reboot", "node-1", "--wait"]).await;

    let time = |value: &Value| text(value).parse::<jiff::Timestamp>().unwrap();
    let new = world.pods("web").await.remove(0);
    let ready = items(&new["status"]["conditions"]).iter().find(|it| it["type"] == "Ready").unwrap();
    let calls = controller_calls(&world);
    let eviction = calls.iter().find(|call| call["objectRef"]["name"] == old && call["verb"] == "create").unwrap();
    assert!(time(&eviction["stageTimestamp"]).duration_since(time(&ready["lastTransitionTime"])).as_secs() >= 8);
}

#[tokio::test]
async fn cancelling_gives_the_pod_back_and_so_does_cleanup_with_no_operator() {
    for by_cleanup in [false, true] {
        let (world, operator, _) = surging(json!({})).await;
        let old = world.pods("web").await.into_iter().find(is_ready).unwrap();
        if by_cleanup {
            drop(operator);
            assert_says(&keelson(&world, &["cleanup"]).await, &["its surges"]);
        } else {
            cancel(&world, &world.requests("node-1").await[0]).await;
        }
        until_pods_are_owned(&world, 1).await;
        assert_eq!(name(&world.pods("web").await[0]), name(&old));
        until_no_marks(&world).await;
    }
}

#[tokio::test]
async fn a_rollout_an_autoscaler_or_a_deletion_during_a_surge_ends_it_well() {
    let rollout = json!({"spec": {"template": {"metadata": {"annotations": {"restarted": "now"}}}}});
    for (change, replicas) in
        [(rollout, 1), (json!({"spec": {"replicas": 3}}), 3), (json!({"spec": {"replicas": 0}}), 0), (Value::Null, 0)]
    {
        let (world, _operator, deployment) = surging(json!({})).await;
        world.budget("web", "web", json!({"minAvailable": usize::from(change.is_null())})).await;
        if change.is_null() {
            world.api.delete(&deployment).await;
        } else {
            world.api.patch(&deployment, change).await;
        }
        world.stall_pods("web", replicas == 0);
        world.reaches("node-1", "Succeeded").await;
        assert_rebooted_once(&world, [1]);
        until_pods_are_owned(&world, replicas).await;
    }
}

#[tokio::test]
async fn an_operator_killed_after_any_write_of_a_surge_is_carried_on_with_no_gap() {
    let world = world(2).await;
    world.policy("all", json!({})).await;
    world.deploy("web", 1, on_node("node-1")).await;
    let (mut proxy, mut operator) = proxied_operator(&world, &[]).await;
    let is_turns_write = |call: &Call| {
        call.is_write() && ["/pods/", "/nodes/", "/nodereboots/"].iter().any(|part| call.url.contains(part))
    };
    let mut next_write = Box::pin(proxy.park(is_turns_write));
    keelson(&world, &["reboot", "node-1"]).await;
    while world.node(1).orders() == 0 {
        let parked = next_write.await;
        drop(operator);
        parked.deliver().await;
        assert!(world.pods("web").await.iter().any(is_ready));
        world.vacate_lease("reboot").await;
        proxy = Proxy::start(&world, &world.account("reboot").await).await;
        next_write = Box::pin(proxy.park(is_turns_write));
        operator = world.spawn_operator("reboot", &proxy.kubeconfig, &[]);
    }
    next_write.await.deliver().await;
    world.reaches("node-1", "Succeeded").await;
    assert_rebooted_once(&world, [1]);
    until_pods_are_owned(&world, 1).await;
}

#[tokio::test]
async fn a_pod_that_a_stalled_leader_detaches_after_its_turn_is_given_back() {
    let world = world(2).await;
    world.deploy("web", 1, on_node("node-1")).await;
    world.stall_pods("web", true);
    let (proxy, stalled) = proxied_operator(&world, &[]).await;
    let detach = proxy.park(|call| call.body.contains("keelson.dev/detachment"));
    keelson(&world, &["reboot", "node-1"]).await;
    let detach = detach.await;
    drop(stalled);
    cancel(&world, &world.requests("node-1").await[0]).await;
    world.vacate_lease("reboot").await;
    let _operator = world.start_operator().await;
    until_no_marks(&world).await;
    assert_eq!(detach.deliver().await, 200);
    until_pods_are_owned(&world, 1).await;
}

#[tokio::test]
async fn what_a_second_copy_or_a_missing_hash_would_harm_is_evicted_instead() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let here = |object: Value| merged(object, json!({"metadata": {"namespace": world.namespace}}));
    let storage = json!({"accessModes": ["ReadWriteOnce"], "storageClassName": "", "volumeName": world.namespace, "resources": {"requests": {"storage": "1Gi"}}});
    let volume =
        json!({"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/data"}});
    world.api.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": world.namespace}, "spec": volume})).await;
    world
        .api
        .apply(here(
            json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": storage}),
        ))
        .await;
    for (app, extra) in [
        (
            "disk",
            json!({"template": {"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}}}),
        ),
        ("recreate", json!({"strategy": {"type": "Recreate"}})),
        ("tight", json!({"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}})),
        ("opted-out", json!({"template": {"metadata": {"annotations": {"keelson.dev/surge": "false"}}}})),
        ("canary", json!({})),
    ] {
        world.deploy(app, 1, merged(on_node("node-1"), json!({"spec": extra}))).await;
    }
    let labels = world.pods("canary").await[0]["metadata"]["labels"].clone();
    world.api.apply(here(merged(service("canary"), json!({"spec": {"selector": labels}})))).await;
    let plan = foretell(&world, "node-1").await;
    for (app, why) in [
        ("disk", "ReadWriteOnce"),
        ("recreate", "strategy"),
        ("tight", "strategy"),
        ("opted-out", "keelson.dev/surge=false"),
        ("canary", "Service canary"),
    ] {
        assert_eq!(plan.of(app), ["Evicted"]);
        assert_says(text(&plan.pods(app).next().unwrap()["message"]), &[why]);
    }
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    plan.came_true(&world).await;
}

#[tokio::test]
async fn a_pod_that_may_not_be_patched_is_evicted_as_usual() {
    let world = world(2).await;
    world.deploy("web", 1, on_node("node-1")).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    proxy.refuse(
        |call| call.body.contains("keelson.dev/detachment"),
        json!({"code": 403, "message": "a policy says no"}),
    );
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn plan_foresees_the_budgets_that_no_surge_opens() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world
        .deploy(
            "cramped",
            1,
            json!({"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/hostname": "node-1"}}}}}),
        )
        .await;
    world.budget("cramped", "cramped", json!({"minAvailable": 1})).await;
    world.deploy("short", 1, on_node("node-1")).await;
    world.budget("short", "short", json!({"minAvailable": 2})).await;
    world.stall_pods("crashing", true);
    world.pod("crashing", "node-1", json!({})).await;
    world.budget("crashing", "crashing", json!({"minAvailable": 1})).await;
    let plan = foretell(&world, "node-1").await;
    assert_eq!(["cramped", "short", "crashing"].map(|app| plan.of(app)), [["Blocked"]; 3]);
    keelson(&world, &["reboot", "node-1"]).await;
    plan.came_true(&world).await;
}
