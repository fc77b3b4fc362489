//! A failed surge is evidence: with no room the pod is evicted, and with a replacement that does not work it stays.

use super::plan::foretell;
use crate::support::*;

async fn lone_replica(policy: Value) -> (World, Operator, String) {
    let (world, operator) = world_with_policy(2, policy).await;
    world.deploy("web", 1, on_node("node-1")).await;
    let pod = name(&world.pods("web").await[0]).to_owned();
    (world, operator, pod)
}

#[tokio::test]
async fn the_last_working_pod_stays_if_its_replacement_crashes_starts_too_slowly_or_is_never_made() {
    for (fault, timeout, cause) in [
        ("crash", "10m", "CrashLoopBackOff"),
        ("stall", "3s", "was not replaced in 3s"),
        ("hang", "3s", "no new pod has been created"),
    ] {
        let (world, _operator, pod) = lone_replica(json!({"drain": {"surgeTimeout": timeout}})).await;
        world.crash_pods("web", fault == "crash");
        // A controller manager that thaws may still make the replacement, and could keep that one if it were ready.
        world.stall_pods("web", fault != "crash");
        world.plane().set_frozen("kube-controller-manager", fault == "hang");
        keelson(&world, &["reboot", "node-1"]).await;

        assert_eq!(world.reaches("node-1", "SurgeFailed").await["status"]["phase"], "Pending");
        assert_says(&world.event("Deployment", "web", "SurgeAborted").await, &[&pod, "stays on node-1", cause]);
        world.plane().set_frozen("kube-controller-manager", false);
        until_pods_are_owned(&world, 1).await;
        until("the old pod alone", async || world.pods("web").await.iter().map(name).eq([&*pod])).await;
        assert_eq!(world.node(1).orders(), 0);
        keelson(&world, &["reboot", "node-2", "--wait"]).await;
    }
}

#[tokio::test]
async fn force_goes_past_a_replacement_that_crashes() {
    let (world, _operator, pod) = lone_replica(json!({"drain": {"force": {"after": "2s"}}})).await;
    world.crash_pods("web", true);
    keelson(&world, &["reboot", "node-1"]).await;
    world.node(1).ordered(1).await;
    assert_says(&world.event("Pod", &pod, "SurgeAborted").await, &["drain.force"]);
}

#[tokio::test]
async fn a_pod_that_fits_no_other_node_is_evicted_at_once_and_plan_says_that_it_will_be_down() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"surgeTimeout": "10m"}})).await;
    let pinned =
        json!({"nodeSelector": {"kubernetes.io/hostname": "node-1"}, "volumes": [{"name": "scratch", "emptyDir": {}}]});
    world.workload("Deployment", "web", 1, pinned).await;
    world.workload("StatefulSet", "db", 1, preferring("node-1")).await;
    world.deploy("free", 1, on_node("node-1")).await;
    let plan = foretell(&world, "node-1").await;
    assert_eq!(
        ["web", "db", "free"].map(|app| plan.pods(app).all(|pod| pod["takesDown"].is_string())),
        [true, true, false]
    );
    assert_says(
        &keelson(&world, &["plan", "node-1"]).await,
        &["/web will be down", "fit no other", "loses its emptyDir", "no room elsewhere", "Estimated finish"],
    );
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    plan.came_true(&world).await;
    until_pods_are_owned(&world, 1).await;
}

#[tokio::test]
async fn a_replacement_that_finds_no_node_is_given_up_inside_the_drains_own_timeout() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"surgeTimeout": "1h", "timeout": "24s"}})).await;
    world
        .api
        .patch(
            &format!("{}/status", world.node(1).path()),
            json!({"status": {"allocatable": {"example.com/gpu": "1"}, "capacity": {"example.com/gpu": "1"}}}),
        )
        .await;
    world.node(1).boot_by_hand();
    let container = json!({"name": "app", "image": "app", "resources": {"limits": {"example.com/gpu": "1"}}});
    world.workload("Deployment", "web", 1, json!({"containers": [container]})).await;
    assert!(foretell(&world, "node-1").await.pods("web").all(|pod| pod["takesDown"].is_string()));
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(&world.event("Node", "node-1", "SurgeAborted").await, &["evicted as usual", "found no node"]);
    world.node(1).ordered(1).await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn a_replacement_that_a_quota_refuses_is_not_waited_for() {
    let (world, _operator, _) = lone_replica(json!({"drain": {"surgeTimeout": "10m"}})).await;
    let metadata = json!({"name": "one", "namespace": world.namespace});
    let quota = world
        .api
        .apply(
            json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": metadata, "spec": {"hard": {"pods": "1"}}}),
        )
        .await;
    until("the quota", async || world.api.get(&path_of(&quota)).await["status"]["used"]["pods"] == "1").await;
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(&world.event("Node", "node-1", "SurgeAborted").await, &["evicted as usual", "exceeded quota"]);
    world.node(1).ordered(1).await;
}

#[tokio::test]
async fn a_surge_that_may_not_be_undone_holds_neither_cordon_nor_slot() {
    let world = world(2).await;
    world.deploy("web", 1, on_node("node-1")).await;
    let old = name(&world.pods("web").await[0]).to_owned();
    world.stall_pods("web", true);
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    keelson(&world, &["reboot", "node-1"]).await;
    let request = world.reaches("node-1", "Surging").await;
    proxy.refuse(
        |call| call.body.contains("\"keelson.dev/surged\":null"),
        json!({"code": 403, "message": "a policy says no"}),
    );
    cancel(&world, &request).await;
    until_no_marks(&world).await;
    assert_says(&world.event("Pod", &old, "SurgeAborted").await, &["a policy says no", "tries again"]);

    world.stall_pods("web", false);
    until_pods_are_owned(&world, 1).await;
}
