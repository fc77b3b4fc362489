//! Safety rule 4: no order until the node is empty, by a live look; and what happens when it will not empty.

use keelson_testbed::api::ATTACHMENTS;

use super::plan::foretell;
use crate::support::*;

#[tokio::test]
async fn a_blocked_eviction_is_explained_and_retried_when_its_budget_changes() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    unevictable_pod(&world).await;
    let pod = name(&world.pods("web").await[0]).to_owned();
    let plan = foretell(&world, "node-1").await;
    assert_eq!(plan.of("web"), ["Blocked"]);
    world.node(1).need_reboot();

    let request = world.reaches("node-1", "EvictionBlocked").await;
    let blocked = &request["status"]["blockedPods"][0];
    assert_eq!((text(&blocked["name"]), text(&blocked["budgets"][0]["name"])), (&*pod, "web"));
    assert!(blocked["since"].is_string());
    for (kind, object) in
        [("Node", "node-1"), ("NodeReboot", name(&request)), ("Pod", &pod), ("PodDisruptionBudget", "web")]
    {
        assert_says(
            &world.event(kind, object, "EvictionBlocked").await,
            &[&pod, "/web allows 0", "1 healthy, 1 required"],
        );
    }
    assert_says(&keelson(&world, &["status"]).await, &[&pod, "1 healthy, 1 required"]);

    world.budget("web", "web", json!({"maxUnavailable": 1})).await;
    world.reaches("node-1", "Succeeded").await;
    assert_rebooted_once(&world, [1]);
    plan.came_true(&world).await;
    let evictions = world.audit().iter().filter(|call| call["objectRef"]["name"] == pod).count();
    assert!(evictions <= 4, "{evictions} evictions for one change of the budget");
    assert_eq!(reasons(&world, "Pod", &pod).await, ["EvictionBlocked"]);
}

#[tokio::test]
async fn a_budget_that_never_opens_makes_the_node_step_back_for_others() {
    let (world, operator) = world_with_policy(3, json!({"drain": {"timeout": "4s"}})).await;
    unevictable_pod(&world).await;
    world.node(1).need_reboot();

    let request = world.reaches("node-1", "DrainTimedOut").await;
    // The short timeout has done its work, and must not catch a drain that is only slow.
    world.policy("all", json!({})).await;
    world.node(2).need_reboot();
    assert_eq!((text(&request["status"]["phase"]), &request["status"]["setbacks"]), ("Pending", &json!(1)));
    assert!(!world.node(1).is_cordoned().await, "the cordon must not wait for the retry");
    assert_says(&world.event("Node", "node-1", "DrainAborted").await, &["4s", "/web allows 0", "tries again at"]);
    world.reaches("node-2", "Succeeded").await;
    assert_eq!((world.node(1).orders(), operator.metric("keelson_policy_halted{policy=\"all\"}")), (0, Some(0.0)));

    // A person who has dealt with the cause need not wait out the hour.
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    assert_eq!(world.requests("node-1").await.len(), 1);
}

#[tokio::test]
async fn a_node_that_stepped_back_tries_again_by_itself() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"timeout": "3s", "retryAfter": "1s"}})).await;
    unevictable_pod(&world).await;
    world.node(1).need_reboot();
    world.event("Node", "node-1", "DrainAborted").await;
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_pod_that_the_cache_has_not_seen_stops_the_order() {
    let world = world(2).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    world.pod("first", "node-1", json!({})).await;
    let attachment = attach(&world, "data").await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.reaches("node-1", "WaitingForVolumes").await;

    proxy.freeze_watches("/pods");
    proxy.freeze_watches("/nodes");
    world.node(1).set_cordon(false).await;
    world.pod("late", "node-1", json!({})).await;
    world.api.delete(&attachment).await;

    world.node(1).ordered(1).await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn a_pause_that_the_cache_has_not_seen_stops_the_order() {
    let world = world(2).await;
    world.policy("all", json!({})).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    unevictable_pod(&world).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "EvictionBlocked").await;

    proxy.freeze_watches("/rebootpolicies");
    keelson(&world, &["pause", "all"]).await;
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;

    assert_says(&world.event("Node", "node-1", "DrainAborted").await, &["paused"]);
    assert_eq!(world.node(1).orders(), 0);
}

#[tokio::test]
async fn a_lifted_cordon_is_put_back() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    unevictable_pod(&world).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "EvictionBlocked").await;
    world.node(1).set_cordon(false).await;
    until("the cordon", async || world.node(1).is_cordoned().await).await;
}

#[tokio::test]
async fn an_eviction_cannot_hit_a_replacement_of_the_same_name() {
    let world = world(2).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    let pod = world.pod("db-0", "node-1", json!({})).await;
    let eviction = proxy.park(|call| call.url.contains("/eviction"));
    keelson(&world, &["reboot", "node-1"]).await;
    let eviction = eviction.await;

    world.api.delete(&pod).await;
    world.pod("db-0", "node-2", json!({})).await;
    assert_eq!(eviction.deliver().await, 409);
    world.reaches("node-1", "Succeeded").await;
    assert_eq!(world.api.get(&pod).await["spec"]["nodeName"], "node-2");
}

#[tokio::test]
async fn a_terminating_pod_is_awaited_and_daemons_and_mirrors_stay() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.workload("DaemonSet", "logs", 2, json!({})).await;
    let mirror =
        world.pod("static", "node-1", json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}}})).await;
    let slow = world.pod("slow", "node-1", json!({"spec": {"volumes": [{"name": "scratch", "emptyDir": {}}]}})).await;
    let daemons = world.pods("logs").await;
    let plan = foretell(&world, "node-1").await;
    assert_eq!([plan.of("logs"), plan.of("static"), plan.of("slow")], [["Left"], ["Left"], ["Evicted"]]);
    world.linger_pods("slow", true);
    world.node(1).need_reboot();

    until("the eviction", async || world.api.get(&slow).await["metadata"]["deletionTimestamp"].is_string()).await;
    until("the wait", async || message(&world.requests("node-1").await[0]).contains("waiting for 1 pod to go")).await;
    assert_says(&world.event("Node", "node-1", "DrainStarted").await, &["1 with no controller"]);
    world.linger_pods("slow", false);

    world.reaches("node-1", "Succeeded").await;
    assert_eq!(world.node(1).reboot_snapshots()[0].pods, ["static"]);
    plan.came_true(&world).await;
    assert!(!world.api.get(&mirror).await.is_null());
    assert!(world.pods("logs").await.iter().map(name).eq(daemons.iter().map(name)));
}

async fn attach(world: &World, volume: &str) -> String {
    let spec =
        json!({"attacher": "disks.example.com", "nodeName": "node-1", "source": {"persistentVolumeName": volume}});
    world.api.try_create(ATTACHMENTS, json!({"metadata": {"name": volume}, "spec": spec})).await.unwrap();
    format!("{ATTACHMENTS}/{volume}")
}

#[tokio::test]
async fn the_order_waits_for_the_volumes_of_evicted_pods_only() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    for volume in ["data", "static"] {
        let claim = json!({"volumeName": volume, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
        let metadata = json!({"name": volume, "namespace": world.namespace});
        world
            .api
            .apply(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": claim}))
            .await;
        attach(&world, volume).await;
    }
    let mounting = |claim| json!({"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": claim}}]});
    world.pod("db", "node-1", json!({"spec": mounting("data")})).await;
    let mirror = json!({"annotations": {"kubernetes.io/config.mirror": "x"}});
    world.pod("stays", "node-1", json!({"metadata": mirror, "spec": mounting("static")})).await;
    world.node(1).need_reboot();

    assert_says(message(&world.reaches("node-1", "WaitingForVolumes").await), &["detach: data;"]);
    assert_eq!(world.node(1).orders(), 0);
    world.api.delete(&format!("{ATTACHMENTS}/data")).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_protected_bare_pod_is_named_before_any_cordon() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"unmanagedPods": "Block"}})).await;
    let pod = world.pod("by-hand", "node-1", json!({})).await;
    let plan = foretell(&world, "node-1").await;
    world.node(1).need_reboot();
    plan.came_true(&world).await;
    assert_says(&world.event("Node", "node-1", "RebootBlocked").await, &["by-hand", "unmanagedPods"]);
    assert_eq!(world.peak_cordoned(), 0);

    world.node(2).need_reboot();
    world.reaches("node-2", "Succeeded").await;
    world.api.delete(&pod).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn overlapping_budgets_are_both_named_before_any_cordon() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.workload("Deployment", "web", 1, preferring("node-1")).await;
    world.budget("by-team", "web", json!({"maxUnavailable": 1})).await;
    world.budget("by-chart", "web", json!({"maxUnavailable": 1})).await;
    let plan = foretell(&world, "node-1").await;
    world.node(1).need_reboot();
    plan.came_true(&world).await;
    assert_says(&world.event("Node", "node-1", "RebootBlocked").await, &["by-chart, by-team"]);
    world.event("PodDisruptionBudget", "by-team", "EvictionBlocked").await;
    assert_eq!(world.peak_cordoned(), 0);

    world.api.delete(&format!("/apis/policy/v1/namespaces/{}/poddisruptionbudgets/by-team", world.namespace)).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn no_error_counts_as_drained() {
    let world = world(2).await;
    let (proxy, operator) = proxied_operator(&world, &[]).await;
    world.pod("app", "node-1", json!({})).await;
    let forbidden = json!({"code": 403, "message": "pods \"app\" is forbidden: User \"x\" cannot create resource"});
    proxy.refuse(|call| call.url.contains("/app/eviction"), forbidden);
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(
        &world.event("Node", "node-1", "EvictionBlocked").await,
        &["resources: [pods/eviction], verbs: [create]"],
    );

    // The pod goes, but the operator can no longer see whether the node is empty.
    proxy.refuse(|call| call.url.contains("/pods?"), json!({"code": 500, "message": "storage is away"}));
    world.api.delete(&format!("/api/v1/namespaces/{}/pods/app", world.namespace)).await;
    assert_says(message(&world.reaches("node-1", "CannotObserve").await), &["cannot list pods", "storage is away"]);
    assert_eq!(world.node(1).orders(), 0);
    assert!(operator.metric("keelson_reconcile_errors_total{cause=\"forbidden\"}") >= Some(1.0));

    proxy.heal();
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_one_node_cluster_reboots_with_its_pods_in_place() {
    let (world, _operator) = world_with_policy(1, json!({})).await;
    world.workload("Deployment", "web", 1, json!({})).await;
    world.budget("web", "web", json!({"maxUnavailable": 0})).await;
    let plan = foretell(&world, "node-1").await;
    world.node(1).need_reboot();
    world.reaches("node-1", "Succeeded").await;
    plan.came_true(&world).await;
    assert_says(&world.event("Node", "node-1", "DrainStarted").await, &["it is the only node"]);
    assert_eq!(world.node(1).reboot_snapshots()[0].pods.len(), 1);
    until_no_marks(&world).await;
}

/// The names of the operator's pods, once both replicas are ready, and their nodes.
async fn operator_pods(world: &World) -> (Vec<String>, Vec<String>) {
    until("both replicas", async || {
        let pods = world
            .api
            .list("/api/v1/namespaces/keelson-system/pods?labelSelector=app.kubernetes.io/name%3Dkeelson-reboot")
            .await;
        let placed = pods.iter().map(|pod| (name(pod).to_owned(), text(&pod["spec"]["nodeName"]).to_owned()));
        (pods.len() == 2 && pods.iter().all(|pod| pod["status"]["phase"] == "Running")).then(|| placed.unzip())
    })
    .await
}

#[tokio::test]
async fn the_operator_spares_itself_on_a_one_node_cluster_and_can_start_under_its_cordon() {
    let (world, _operator) = world_with_policy(1, json!({"drain": {"mode": "Evict"}})).await;
    world.workload("Deployment", "web", 1, json!({})).await;
    let before = operator_pods(&world).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    assert_eq!(operator_pods(&world).await, before);

    world.api.delete(&format!("/api/v1/namespaces/keelson-system/pods/{}", before.0[0])).await;
    operator_pods(&world).await;
    world.node(1).boot(true).await;
    world.reaches("node-1", "Succeeded").await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn the_operator_drains_its_own_node_and_pods_that_come_back_are_not_chased() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.workload("Deployment", "pinned", 1, json!({"nodeName": "node-1"})).await;
    let (before, nodes) = operator_pods(&world).await;
    let pinned = name(&world.pods("pinned").await[0]).to_owned();
    keelson(&world, &["reboot", "node-1", "node-2", "--wait"]).await;

    let (after, _) = operator_pods(&world).await;
    assert!(after.iter().all(|pod| !before.contains(pod)), "{before:?} on {nodes:?} became {after:?}");
    assert!(!world.node(1).reboot_snapshots()[0].pods.contains(&pinned));
    let evicts_pinned = |call: &&Value| {
        call["objectRef"]["subresource"] == "eviction" && text(&call["objectRef"]["name"]).starts_with("pinned")
    };
    assert_eq!(world.audit().iter().filter(evicts_pinned).count(), 1);
}

#[tokio::test]
async fn pods_that_come_back_do_not_go_down_past_their_budget() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let tolerant =
        json!({"tolerations": [{"operator": "Exists"}], "nodeSelector": {"kubernetes.io/hostname": "node-1"}});
    world.workload("Deployment", "web", 2, tolerant).await;
    world.budget("web", "web", json!({"minAvailable": 1})).await;
    world.node(1).need_reboot();
    until("the overdraft", async || {
        world.requests("node-1").await.iter().any(|request| message(request).contains("allows too few disruptions"))
    })
    .await;
    assert_eq!(world.node(1).orders(), 0);

    world.budget("web", "web", json!({"minAvailable": 0})).await;
    assert_says(&world.event("Node", "node-1", "RebootStarted").await, &["came back despite the cordon", "/web-"]);
}

#[tokio::test]
async fn a_controller_of_any_kind_that_ignores_the_cordon_is_not_chased() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let mut template = keelson_testbed::workloads::pod_template("old");
    template["spec"]["nodeName"] = json!("node-1");
    let metadata = json!({"name": "old", "namespace": world.namespace});
    world.api.apply(json!({"apiVersion": "v1", "kind": "ReplicationController", "metadata": metadata, "spec": {"template": template}})).await;
    until("its pod", async || !world.pods("old").await.is_empty()).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn siblings_that_are_still_terminating_excuse_no_pod() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let path =
        world.workload("ReplicaSet", "web", 4, json!({"nodeSelector": {"kubernetes.io/hostname": "node-1"}})).await;
    world.linger_pods("web", true);
    world.api.patch(&path, json!({"spec": {"replicas": 2}})).await;
    until("the scale-down", async || world.pods("web").await.iter().filter(|pod| is_ready(pod)).count() == 2).await;
    keelson(&world, &["reboot", "node-1"]).await;
    until("the evictions", async || !world.pods("web").await.iter().any(is_ready)).await;
    world.linger_pods("web", false);
    world.reaches("node-1", "Succeeded").await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn a_pod_that_tolerates_the_cordon_is_evicted_although_the_cache_missed_it() {
    let world = world(2).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    let cordon = proxy.park(|call| call.body.contains("\"unschedulable\":true"));
    keelson(&world, &["reboot", "node-1"]).await;
    let cordon = cordon.await;
    proxy.freeze_watches("/pods");
    world.workload("ReplicaSet", "pinned", 1, json!({"nodeName": "node-1"})).await;
    let pod = name(&world.pods("pinned").await[0]).to_owned();
    cordon.deliver().await;
    world.reaches("node-1", "Draining").await;
    proxy.heal();
    world.node(1).ordered(1).await;
    assert!(!world.node(1).reboot_snapshots()[0].pods.contains(&pod));
}

#[tokio::test]
async fn a_blocked_pod_names_the_unready_pod_that_keeps_its_budget_shut() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let path = world.workload("StatefulSet", "db", 1, preferring("node-1")).await;
    world.crash_pods("db", true);
    world.node(1).set_cordon(true).await;
    world.api.patch(&path, json!({"spec": {"replicas": 2}})).await;
    until("the crash", async || json!(world.pods("db").await).to_string().contains("CrashLoopBackOff")).await;
    world.budget("db", "db", json!({"maxUnavailable": 1})).await;
    keelson(&world, &["reboot", "node-1"]).await;
    let message = world.event("Pod", "db-0", "EvictionBlocked").await;
    assert_says(&message, &["/db-1 is not ready", "CrashLoopBackOff", "keelson why pod/db-1"]);
    assert!(!message.contains("add a replica"), "{message}");
}

#[tokio::test]
async fn a_drain_that_waits_for_a_window_is_not_sent_to_the_command_that_reboots() {
    let start = (jiff::Timestamp::now() + jiff::SignedDuration::from_hours(6)).strftime("%H:%M").to_string();
    let (world, _operator) = world_with_policy(2, json!({"windows": [{"start": start, "duration": "1h"}]})).await;
    let warning = world.keelson(&["drain", "node-1"]).await.stderr;
    for hint in [&warning, message(&world.reaches("node-1", "OutsideWindow").await)] {
        assert!(hint.contains("`keelson drain NODE --ignore window`") && !hint.contains("keelson reboot"), "{hint}");
    }
}
