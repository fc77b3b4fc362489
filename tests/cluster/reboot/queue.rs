//! Which node goes next, and in what order its pods leave.

use super::plan::foretell;
use crate::support::*;

async fn planned_order(world: &World) -> Vec<String> {
    let plan: Value = serde_json::from_str(&keelson(world, &["plan", "-o", "json"]).await).unwrap();
    items(&plan["nodes"]).iter().map(|node| text(&node["name"]).into()).collect()
}

/// The pods of this world, as the API server saw their evictions succeed.
fn evictions(world: &World) -> Vec<String> {
    let is_eviction = |call: &&Value| {
        call["objectRef"]["subresource"] == "eviction"
            && call["responseStatus"]["code"] == 201
            && call["objectRef"]["namespace"] == world.namespace
    };
    world
        .audit()
        .iter()
        .filter(is_eviction)
        .map(|call| text(&call["objectRef"]["name"]).split('-').next().unwrap().into())
        .collect()
}

async fn in_turn(world: &World) -> Vec<String> {
    let mut nodes = slots(world).await;
    nodes.sort();
    nodes
}

#[tokio::test]
async fn the_longest_wait_goes_first_and_likely_blockers_the_leader_and_the_control_plane_last() {
    let world = world(5).await;
    let leader = json!({"metadata": {"name": "leader", "labels": {"app.kubernetes.io/name": "keelson-reboot"}}});
    world.pod("leader", "node-2", leader).await;
    let operator =
        world.spawn_with(&world.account("reboot").await, &["operator", "reboot"], &[("HOSTNAME", "leader".as_ref())]);
    operator.logged("leading").await;
    world.node(1).label("node-role.kubernetes.io/control-plane", Some("")).await;
    world.deploy("db", 1, on_node("node-3")).await;
    world.budget("db", "db", json!({"maxUnavailable": 0})).await;
    for number in [1, 2, 3, 5] {
        world.node(number).need_reboot();
        world.node(number).reported("Required").await;
    }
    // Waits are kept in whole seconds.
    let earlier = jiff::Timestamp::now().as_second();
    until("a later second", async || jiff::Timestamp::now().as_second() > earlier + 1).await;
    world.node(4).need_reboot();
    world.node(4).reported("Required").await;

    let expected = ["node-5", "node-4", "node-3", "node-2", "node-1"];
    assert_eq!(planned_order(&world).await, expected);
    world.policy("all", json!({})).await;
    world.reaches("node-1", "Succeeded").await;
    let mut starts = Vec::new();
    for node in expected {
        starts.extend(
            world
                .events("Node", node)
                .await
                .into_iter()
                .filter(|event| event["reason"] == "DrainStarted")
                .map(|event| text(&event["eventTime"]).to_owned()),
        );
    }
    assert!(starts.len() == 5 && starts.is_sorted(), "{starts:?}");
}

#[tokio::test]
async fn one_zone_goes_at_a_time_with_all_the_slots_that_it_can_use_across_policies() {
    let world = world(4).await;
    for (machine, zone) in world.machines.iter().zip(["a", "b", "a", "b"]) {
        machine.label("zone", Some(zone)).await;
        machine.boot_by_hand();
    }
    world.policy("all", json!({"maxConcurrent": 4, "topologyKey": "zone"})).await;
    world
        .policy("fourth", json!({"priority": 1, "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node-4"}}}))
        .await;
    let _operator = world.start_operator().await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.node(1).ordered(1).await;
    keelson(&world, &["reboot", "node-2", "node-3", "node-4"]).await;
    world.node(3).ordered(1).await;
    assert_says(message(&world.reaches("node-4", "Queued").await), &["another value of zone"]);
    assert_eq!(in_turn(&world).await, ["node-1", "node-3"]);
    for number in [1, 3] {
        world.node(number).boot(true).await;
    }
    for number in [2, 4] {
        world.node(number).ordered(1).await;
    }
}

#[tokio::test]
async fn two_nodes_do_not_go_together_if_a_budget_cannot_bear_both() {
    let (world, _operator) = world_with_policy(4, json!({"maxConcurrent": 3})).await;
    world.node(3).set_cordon(true).await;
    world.node(4).set_cordon(true).await;
    let apart = json!([{"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "web"}}}]);
    world.workload("Deployment", "web", 2, json!({"topologySpreadConstraints": apart})).await;
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;
    for machine in &world.machines {
        machine.set_cordon(false).await;
        machine.boot_by_hand();
    }
    keelson(&world, &["reboot", "node-1"]).await;
    world.node(1).ordered(1).await;
    keelson(&world, &["reboot", "node-2"]).await;
    assert_says(message(&world.reaches("node-2", "Queued").await), &["/web", "does not allow draining both"]);
    world.node(1).boot(true).await;
    world.node(2).ordered(1).await;
}

#[tokio::test]
async fn waiting_nodes_repel_evicted_pods_only_while_the_roll_goes_on() {
    let (world, _operator) = world_with_policy(4, json!({})).await;
    world.workload("ReplicaSet", "web", 4, preferring("node-1")).await;
    world.node(1).boot_by_hand();
    keelson(&world, &["pause", "all"]).await;
    keelson(&world, &["reboot", "node-1", "node-2", "node-3"]).await;
    keelson(&world, &["resume", "all"]).await;
    world.node(1).ordered(1).await;
    until("the pods to land", async || {
        world.pods("web").await.iter().filter(|pod| pod["spec"]["nodeName"] == "node-4").count() == 4
    })
    .await;
    let is_tainted = async |number| {
        world.node(number).node().await["spec"]["taints"].to_string().contains("keelson.dev/reboot-pending")
    };
    assert_eq!([is_tainted(2).await, is_tainted(4).await], [true, false]);
    keelson(&world, &["pause", "all"]).await;
    until("the taints to go", async || !is_tainted(2).await && !is_tainted(3).await).await;
}

#[tokio::test]
async fn a_turn_that_would_outlast_the_window_waits_for_the_next() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    let (record, now) = (world.requests("node-1").await.remove(0), jiff::Timestamp::now());
    let hours = jiff::SignedDuration::from_hours;
    world
        .api
        .patch(
            &format!("{REQUESTS}/{}/status", name(&record)),
            json!({"status": {"startedAt": (now - hours(1)).strftime("%FT%TZ").to_string()}}),
        )
        .await;
    let window =
        json!({"start": (now - hours(2)).strftime("%H:%M").to_string(), "duration": "2h30m", "weeks": [1, 2, 3, 4, 5]});
    world.policy("all", json!({"windows": [window]})).await;
    world.node(2).need_reboot();
    assert_says(message(&world.reaches("node-2", "WindowTooShort").await), &["take about"]);
    keelson(&world, &["reboot", "node-2", "--ignore", "window", "--wait"]).await;
}

#[tokio::test]
async fn a_database_that_opens_its_budget_on_seeing_the_cordon_gets_its_turn() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.workload("StatefulSet", "db", 1, preferring("node-1")).await;
    world.budget("db", "db", json!({"minAvailable": 1})).await;
    keelson(&world, &["pause", "all"]).await;
    keelson(&world, &["reboot", "node-1"]).await;
    let plan = foretell(&world, "node-1").await;
    assert_eq!(plan.of("db"), ["Blocked"]);
    for command in [&["status"][..], &["why", "node/node-1"]] {
        assert_says(&keelson(&world, command).await, &["is paused", "db-0 would block", "/db allows 0"]);
    }
    keelson(&world, &["resume", "all"]).await;
    world.reaches("node-1", "EvictionBlocked").await;
    assert!(world.node(1).is_cordoned().await);
    world.budget("db", "db", json!({"minAvailable": 0})).await;
    world.reaches("node-1", "Succeeded").await;
    plan.came_true(&world).await;
}

#[tokio::test]
async fn long_jobs_finish_under_the_cordon_and_critical_pods_go_last() {
    let (world, _operator) =
        world_with_policy(2, json!({"drain": {"waitForPods": {"matchLabels": {"app": "job"}}}})).await;
    world.pod("job", "node-1", json!({})).await;
    world.pod("dns", "node-1", json!({"spec": {"priorityClassName": "system-cluster-critical"}})).await;
    world.pod("web", "node-1", json!({})).await;
    let plan = foretell(&world, "node-1").await;
    assert_eq!([plan.of("job"), plan.of("dns")], [["Awaited"], ["Evicted"]]);
    world.node(1).need_reboot();
    until("the ordinary pod to go", async || world.pods("web").await.is_empty()).await;
    assert_says(message(&world.reaches("node-1", "WaitingForPods").await), &["/job"]);
    assert!(world.node(1).is_cordoned().await && evictions(&world) == ["web"]);
    world.finish_pod("job", "Succeeded").await;
    world.reaches("node-1", "Succeeded").await;
    plan.came_true(&world).await;
}

#[tokio::test]
async fn force_goes_past_a_budget_only_in_its_namespaces_after_its_time_and_with_a_warning() {
    let drain = |namespaces| json!({"drain": {"timeout": "3s", "retryAfter": "1s", "force": {"after": "4s", "namespaceSelector": namespaces}}});
    let (world, _operator) = world_with_policy(2, drain(json!({"matchLabels": {"scratch": "yes"}}))).await;
    unevictable_pod(&world).await;
    let pod = name(&world.pods("web").await[0]).to_owned();
    world.node(1).need_reboot();
    until("two attempts", async || {
        world.requests("node-1").await.first().is_some_and(|request| request["status"]["setbacks"] == 2)
    })
    .await;
    assert_eq!(name(&world.pods("web").await[0]), pod);

    world
        .api
        .patch(&format!("/api/v1/namespaces/{}", world.namespace), json!({"metadata": {"labels": {"scratch": "yes"}}}))
        .await;
    let plan = foretell(&world, "node-1").await;
    assert_says(text(&plan.pods("web").next().unwrap()["message"]), &["drain.force"]);
    world.reaches("node-1", "Succeeded").await;
    for (kind, object) in [("Node", "node-1"), ("Pod", &pod), ("PodDisruptionBudget", "web")] {
        assert_says(text(&warning(&world, kind, object, "EvictionForced").await["message"]), &[&pod, "drain.force"]);
    }
    plan.came_true(&world).await;
}

/// A webhook that matches nothing, behind a Service that selects `injector`.
async fn register_injector(world: &World) {
    world.api.apply(merged(service("injector"), json!({"metadata": {"namespace": world.namespace}}))).await;
    let webhook = json!({"name": "inject.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
        "clientConfig": {"service": {"namespace": world.namespace, "name": "injector"}}});
    let metadata = json!({"name": world.namespace});
    world.api.apply(json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration", "metadata": metadata, "webhooks": [webhook]})).await;
}

#[tokio::test]
async fn a_lone_injector_that_cannot_be_surged_outlives_its_clients() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    register_injector(&world).await;
    world.workload("StatefulSet", "injector", 1, preferring("node-1")).await;
    world.workload("StatefulSet", "zclient", 1, preferring("node-1")).await;
    world.linger_pods("zclient", true);
    let plan = foretell(&world, "node-1").await;
    assert_says(text(&plan.pods("injector").next().unwrap()["message"]), &["goes last"]);
    world.node(1).need_reboot();
    until("the drain to wait", async || {
        world.requests("node-1").await.iter().any(|request| message(request).starts_with("waiting for"))
    })
    .await;
    assert_eq!(evictions(&world), ["zclient"]);
    world.linger_pods("zclient", false);
    world.reaches("node-1", "Succeeded").await;
    plan.came_true(&world).await;
}

#[tokio::test]
async fn the_last_ready_backend_of_a_webhook_stays_until_another_is_ready() {
    for (kind, surge) in [("ReplicaSet", "Auto"), ("Deployment", "Never")] {
        let (world, _operator) = world_with_policy(2, json!({"drain": {"surge": surge}})).await;
        register_injector(&world).await;
        world.node(2).set_cordon(true).await;
        world.workload(kind, "injector", 2, json!({})).await;
        world.node(2).set_cordon(false).await;
        world.stall_pods("injector", true);
        let plan = foretell(&world, "node-1").await;
        world.node(1).need_reboot();
        assert_says(message(&world.reaches("node-1", "EvictionBlocked").await), &["last ready backend", "/injector"]);
        assert_eq!(evictions(&world), ["injector"]);
        world.stall_pods("injector", false);
        world.reaches("node-1", "Succeeded").await;
        plan.came_true(&world).await;
    }
}

#[tokio::test]
async fn a_budget_that_waits_for_a_critical_pod_to_leave_does_not_keep_it_there() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.workload("StatefulSet", "engine", 1, preferring("node-1")).await;
    world.budget("engine", "engine", json!({"maxUnavailable": 0})).await;
    world.pod("user", "node-1", json!({"spec": {"priorityClassName": "system-cluster-critical"}})).await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.reaches("node-1", "EvictionBlocked").await;
    assert_eq!(evictions(&world), [""; 0]);
    until("the critical pod to go", async || world.pods("user").await.is_empty()).await;
    world.budget("engine", "engine", json!({"maxUnavailable": 1})).await;
    world.reaches("node-1", "Succeeded").await;
}
