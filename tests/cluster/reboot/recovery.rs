//! Safety rule 5: success is proved by a new boot, a Ready node, and the workloads that are back.

use crate::support::*;

#[tokio::test]
async fn the_next_node_waits_for_a_new_boot_id_that_comes_with_ready() {
    let (world, _operator) = world_with_policy(2, json!({"maxUnavailable": 2})).await;
    world.workload("DaemonSet", "network", 2, json!({})).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;

    // The host is down while its Node still says Ready.
    world.node(1).power_off();
    world.node(1).set_ready(true).await;
    world.node(2).need_reboot();
    world.reaches("node-2", "Queued").await;
    world.reaches("node-1", "WaitingForBoot").await;

    world.stall_pods("network", true);
    world.node(1).boot(false).await;
    says(&world, "node-1", "node-1 is not Ready").await;
    until("the daemon to restart", async || {
        world.pods("network").await.iter().any(|pod| pod["status"].to_string().contains("False"))
    })
    .await;
    world.node(1).set_ready(true).await;
    says(&world, "node-1", "/network-").await;
    assert!(world.node(1).is_cordoned().await);
    assert_eq!(world.node(2).orders(), 0);

    world.stall_pods("network", false);
    world.reaches("node-2", "Succeeded").await;
}

#[tokio::test]
async fn the_next_node_waits_for_each_displaced_workload_and_the_soak() {
    let (world, _operator) =
        world_with_policy(2, json!({"drain": {"surge": "Never"}, "recovery": {"soak": "1h"}})).await;
    for (kind, app) in [("Deployment", "web"), ("StatefulSet", "db"), ("ReplicaSet", "cache")] {
        world.workload(kind, app, 1, json!({"nodeSelector": {"kubernetes.io/hostname": "node-1"}})).await;
        world.stall_pods(app, true);
    }
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    world.node(2).need_reboot();

    for (kind, app) in [("ReplicaSet", "cache"), ("StatefulSet", "db"), ("Deployment", "web")] {
        says(&world, "node-1", &format!("{kind} {}/{app} has 0 of 1 pods ready", world.namespace)).await;
        world.stall_pods(app, false);
    }
    world.reaches("node-1", "Soaking").await;
    assert_eq!((slots(&world).await, world.node(2).orders()), (vec!["node-1".to_owned()], 0));

    world.policy("all", json!({"recovery": {"soak": "1s"}})).await;
    world.reaches("node-2", "Succeeded").await;
}

#[tokio::test]
async fn what_is_scaled_down_deleted_excused_or_a_job_need_not_come_back() {
    let excusing = json!({"matchExpressions": [{"key": "scratch", "operator": "DoesNotExist"}]});
    let (mut world, _operator) =
        world_with_policy(2, json!({"drain": {"surge": "Never"}, "recovery": {"namespaceSelector": excusing}})).await;
    let here = json!({"nodeSelector": {"kubernetes.io/hostname": "node-1"}});
    let shrunk = world.workload("Deployment", "shrunk", 2, here.clone()).await;
    let deleted = world.workload("Deployment", "deleted", 1, here.clone()).await;
    let template = json!({"metadata": {"labels": {"app": "job"}}, "spec": {"nodeSelector": here["nodeSelector"], "restartPolicy": "Never", "containers": [{"name": "a", "image": "a"}]}});
    let metadata = json!({"name": "job", "namespace": world.namespace});
    world
        .api
        .apply(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template}}))
        .await;
    until("the Job's pod", async || world.pods("job").await.iter().any(|pod| pod["status"]["phase"] == "Running"))
        .await;
    world.namespace += "-scratch";
    world.add_namespace(&world.namespace).await;
    world
        .api
        .patch(&format!("/api/v1/namespaces/{}", world.namespace), json!({"metadata": {"labels": {"scratch": ""}}}))
        .await;
    world.workload("Deployment", "excused", 1, here).await;
    ["shrunk", "deleted", "job", "excused"].iter().for_each(|app| world.stall_pods(app, true));

    world.node(1).need_reboot();
    says(&world, "node-1", "shrunk has 0 of 2").await;
    world.api.patch(&shrunk, json!({"spec": {"replicas": 0}})).await;
    world.api.delete(&deleted).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn an_owner_that_cannot_be_read_is_judged_by_its_pods() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let owner =
        json!({"apiVersion": "example.com/v1", "kind": "Database", "name": "main", "uid": "0-1", "controller": true});
    let owned = json!({"metadata": {"ownerReferences": [owner]}});
    world.pod("main-1", "node-1", owned.clone()).await;
    world.node(1).need_reboot();
    says(&world, "node-1", "/main has 0 of 1 pods ready").await;
    world.pod("main-2", "node-2", owned).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_workload_that_stays_away_fails_the_turn_and_halts_the_roll() {
    let (world, _operator) =
        world_with_policy(2, json!({"drain": {"surge": "Never"}, "recovery": {"timeout": "4s"}})).await;
    world.workload("Deployment", "web", 1, preferring("node-1")).await;
    world.stall_pods("web", true);
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    world.node(2).need_reboot();

    assert_says(&world.event("Node", "node-1", "RebootFailed").await, &["web has 0 of 1", "keelson resume all"]);
    world.reaches("node-2", "Halted").await;
    until_no_marks(&world).await;
    assert_eq!(world.node(2).orders(), 0);
}

#[tokio::test]
async fn a_need_that_survives_its_reboot_is_a_failure_and_not_another_reboot() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).keep_sentinel();
    world.node(1).need_reboot();
    assert_eq!(world.reaches("node-1", "Failed").await["status"]["reason"], "NeedSurvived");

    // Neither a resume nor the loss of the record starts the loop again.
    world.api.delete(REQUESTS).await;
    keelson(&world, &["resume", "all"]).await;
    world.node(2).need_reboot();
    world.reaches("node-2", "Succeeded").await;
    assert_eq!((world.node(1).orders(), world.requests("node-1").await.len()), (1, 0));
    assert_says(&keelson(&world, &["status"]).await, &["still asks for a reboot after its last one"]);

    std::fs::remove_file(world.node(1).sentinel()).unwrap();
    until("the quarantine to lift", async || world.node(1).node_agent().await["spec"]["quarantinedBootID"].is_null())
        .await;
}

#[tokio::test]
async fn the_operators_downtime_counts_against_no_timeout() {
    let (world, operator) = world_with_policy(2, json!({"rebootTimeout": "8s"})).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.reaches("node-1", "Rebooting").await;
    drop(operator);
    let overdue = std::time::Instant::now() + std::time::Duration::from_secs(8);
    until("the timeout to pass with no operator", async || std::time::Instant::now() > overdue).await;

    world.vacate_lease("reboot").await;
    let _operator = world.start_operator().await;
    world.node(2).need_reboot();
    world.reaches("node-2", "Queued").await;
    world.node(1).boot(true).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn the_uncordon_follows_the_boot_by_watch() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.event("Node", "node-1", "RebootStarted").await;

    // Nothing asks after the node while it is away, so only the watch can end this turn before its 15 minutes.
    let renewals = |calls: &[Value]| calls.iter().filter(|call| call["objectRef"]["resource"] == "leases").count();
    let mark = world.plane().audit_mark();
    let calls =
        until("three renewals", async || Some(world.plane().audit_since(mark)).filter(|calls| renewals(calls) >= 3))
            .await;
    assert_eq!(calls.iter().find(|call| call["objectRef"]["resource"] == "nodes" && call["verb"] != "watch"), None);
    world.node(1).boot(true).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn a_pod_status_from_before_the_reboot_proves_nothing() {
    let (world, _operator) = world_with_policy(1, json!({})).await;
    let pod = world.pod("stays", "node-1", json!({})).await;
    let started = async |at: jiff::Timestamp| {
        let id = format!("containerd://{}", "0".repeat(64));
        let container =
            json!({"name": "app", "image": "app", "containerID": id, "state": {"running": {"startedAt": at}}});
        world.api.patch(&format!("{pod}/status"), json!({"status": {"containerStatuses": [container]}})).await;
    };
    started(jiff::Timestamp::UNIX_EPOCH + std::time::Duration::from_secs(1)).await;
    world.node(1).need_reboot();
    says(&world, "node-1", "/stays is from before the reboot").await;
    started(jiff::Timestamp::now()).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_custom_owner_that_may_be_read_must_say_ready_and_have_its_pods() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let kind = keelson_testbed::tenant::CustomKind::new(json!({}));
    world.api.apply(kind.definition.clone()).await;
    let metadata = json!({"name": kind.group(), "labels": {"keelson.dev/aggregate-to-reboot": "true"}});
    let rules = json!([{"apiGroups": [kind.group()], "resources": ["octopodes"], "verbs": ["get", "list", "watch"]}]);
    world.api.apply(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": metadata, "rules": rules})).await;
    world
        .await_right(
            "keelson-system:keelson-reboot",
            json!({"group": kind.group(), "resource": "octopodes", "verb": "watch"}),
        )
        .await;
    let healthy = merged(kind.object("paul"), json!({"status": {"phase": "Healthy"}}));
    let owner =
        until("the kind", async || world.api.try_create(&kind.path(&world.namespace, ""), healthy.clone()).await.ok())
            .await;
    let owner = json!({"apiVersion": kind.api_version, "kind": "Octopus", "name": "paul", "uid": owner["metadata"]["uid"], "controller": true});
    let owned = json!({"metadata": {"ownerReferences": [owner]}});
    world.pod("arm", "node-1", owned.clone()).await;

    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    world.api.patch(&kind.path(&world.namespace, "paul"), json!({"status": {"phase": "Rebuilding"}})).await;
    world.node(1).boot(true).await;
    says(&world, "node-1", "/paul is Progressing: status.phase is Rebuilding").await;
    world.api.patch(&kind.path(&world.namespace, "paul"), json!({"status": {"phase": "Healthy"}})).await;
    says(&world, "node-1", "/paul has 0 of 1 pods ready").await;
    world.pod("new-arm", "node-2", owned).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn with_the_controller_manager_hung_no_status_proves_that_a_workload_is_back() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"surge": "Never"}})).await;
    for (kind, app) in [("Deployment", "web"), ("StatefulSet", "db")] {
        world.workload(kind, app, 1, preferring("node-1")).await;
    }
    world.workload("DaemonSet", "network", 2, json!({})).await;
    world.node(1).boot_by_hand();
    world.plane().set_frozen("kube-controller-manager", true);
    // Their budgets may have been frozen before they counted these pods, and would then block the drain.
    for pod in world.api.list("/api/v1/namespaces/keelson-system/pods").await {
        world.api.delete(&format!("/api/v1/namespaces/keelson-system/pods/{}", name(&pod))).await;
    }
    keelson(&world, &["reboot", "node-1"]).await;
    world.node(1).ordered(1).await;
    let mut daemon = world.pods("network").await.into_iter().find(|pod| pod["spec"]["nodeName"] == "node-1").unwrap();
    let pods = format!("/api/v1/namespaces/{}/pods", world.namespace);
    world.api.delete(&format!("{pods}/{}", name(&daemon))).await;
    world.node(1).boot(true).await;
    says(&world, "node-1", "/network has no pod on the node").await;

    daemon["metadata"]["resourceVersion"].take();
    world.api.try_create(&pods, daemon).await.unwrap();
    assert_says(message(&says(&world, "node-1", "/web has 0 of 1").await), &["/db has 0 of 1"]);
    world.plane().set_frozen("kube-controller-manager", false);
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_displaced_pod_counts_after_min_ready_seconds_which_are_no_part_of_the_timeout() {
    let (world, _operator) =
        world_with_policy(2, json!({"drain": {"surge": "Never"}, "recovery": {"timeout": "10s"}})).await;
    world.deploy("web", 1, merged(on_node("node-1"), json!({"spec": {"minReadySeconds": 15}}))).await;
    keelson(&world, &["reboot", "node-1"]).await;
    says(&world, "node-1", "minReadySeconds").await;
    world.reaches("node-1", "Succeeded").await;
}
