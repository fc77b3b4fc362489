//! Other tools that write to nodes, look like reboot tools, or throttle some calls.

use futures::StreamExt;

use crate::support::*;

/// Puts every node back as a GitOps tool would, for as long as the result is kept.
fn keep_reverting(world: &World, revert: fn(&Value) -> Option<Value>) -> tokio::task::JoinSet<()> {
    let (api, mut task) = (world.api.clone(), tokio::task::JoinSet::new());
    task.spawn(async move {
        let mut nodes = api.watch("v1", "nodes");
        while let Some((node, _)) = nodes.next().await {
            if let Some(patch) = revert(&node) {
                let _ = api.try_patch(&format!("/api/v1/nodes/{}", name(&node)), patch).await;
            }
        }
    });
    task
}

fn without_annotations(node: &Value) -> Option<Value> {
    node["metadata"]["annotations"]
        .to_string()
        .contains("keelson.dev")
        .then(|| json!({"metadata": {"annotations": null}}))
}

fn node_patches(world: &World, node: &str) -> usize {
    let is_it = |call: &&Value| {
        let object = &call["objectRef"];
        // The conditions of a turn are written to the status, and are no mark.
        call["verb"] == "patch"
            && object["resource"] == "nodes"
            && object["name"] == node
            && object["subresource"].is_null()
    };
    controller_calls(world).iter().filter(is_it).filter(|call| call["responseStatus"]["code"] == 200).count()
}

#[tokio::test]
async fn a_steering_taint_that_keeps_being_removed_is_given_up_with_a_warning() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let _tool = keep_reverting(&world, |node| {
        node["spec"]["taints"].to_string().contains("keelson.dev").then(|| json!({"spec": {"taints": null}}))
    });
    world.node(1).boot_by_hand();
    keelson(&world, &["reboot", "node-1"]).await;
    world.node(1).ordered(1).await;
    keelson(&world, &["reboot", "node-2"]).await;
    assert_says(&world.event("Node", "node-2", "MarksUndone").await, &["steering taint", "GitOps"]);
    world.node(1).boot(true).await;
    world.reaches("node-2", "Succeeded").await;
    assert!(node_patches(&world, "node-2") <= 8, "{}", node_patches(&world, "node-2"));
}

#[tokio::test]
async fn a_cordon_whose_annotations_are_stripped_is_still_lifted_and_a_persons_is_not() {
    let (world, _operator) = world_with_policy(3, json!({"maxUnavailable": 3})).await;
    let _tool = keep_reverting(&world, without_annotations);
    world.node(2).set_cordon(true).await;
    keelson(&world, &["reboot", "node-1", "node-2", "--wait"]).await;
    assert_rebooted_once(&world, [1, 2]);
    assert!(!world.node(1).is_cordoned().await && world.node(2).is_cordoned().await);
    assert!(node_patches(&world, "node-1") <= 15, "{}", node_patches(&world, "node-1"));
    world.node(2).set_cordon(false).await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn annotations_that_are_stripped_while_no_operator_runs_strand_no_node() {
    let (world, operator) = world_with_policy(2, json!({})).await;
    unevictable_pod(&world).await;
    keelson(&world, &["reboot", "node-1"]).await;
    let request = world.reaches("node-1", "EvictionBlocked").await;
    assert_eq!(
        world.node(1).node().await["metadata"]["labels"]["remediation.medik8s.io/exclude-from-remediation"],
        "true"
    );
    drop(operator);
    world.api.patch(&world.node(1).path(), without_annotations(&world.node(1).node().await).unwrap()).await;
    cancel(&world, &request).await;
    world.vacate_lease("reboot").await;
    let _operator = world.start_operator().await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn calls_that_are_throttled_for_some_pods_hold_up_no_other() {
    let world = world(2).await;
    for app in ["unpatched", "unlisted", "unevicted", "free"] {
        world.deploy(app, 1, on_node("node-1")).await;
    }
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    let is_throttled = |call: &Call| {
        ["/pods/unpatched-", "app%3Dunlisted"].iter().any(|part| call.url.contains(part))
            || (call.url.contains("/pods/unevicted-") && call.url.contains("/eviction"))
    };
    proxy.refuse(is_throttled, json!({"code": 429, "message": "too many requests"}));
    keelson(&world, &["reboot", "node-1"]).await;
    let nodes_of = async |app| Vec::from_iter(world.pods(app).await.iter().map(|pod| pod["spec"]["nodeName"].clone()));
    until("the other pod to move", async || nodes_of("free").await == ["node-2"]).await;
    says(&world, "node-1", "too many requests").await;
    assert!(nodes_of("unpatched").await == ["node-1"] && nodes_of("unlisted").await == ["node-1"]);
    proxy.heal();
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_last_pod_stays_while_its_owner_may_not_be_read() {
    let world = world(2).await;
    world.deploy("web", 1, on_node("node-1")).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    let pod = name(&world.pods("web").await[0]).to_owned();
    let forbidden = json!({"code": 403, "message": "User \"keelson-reboot\" cannot get resource"});
    proxy.refuse(|call| call.url.contains("/deployments/web"), forbidden);
    keelson(&world, &["reboot", "node-1"]).await;
    says(&world, "node-1", "resources: [deployments], verbs: [get]").await;
    assert_eq!((name(&world.pods("web").await[0]), world.node(1).orders()), (&*pod, 0));
    proxy.heal();
    world.event("Node", "node-1", "SurgeStarted").await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn an_eviction_that_keeps_failing_is_reported_with_its_error() {
    let world = world(2).await;
    world.deploy("web", 1, on_node("node-1")).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    let is_its_eviction = |call: &Call| call.url.contains("/pods/web-") && call.url.contains("/eviction");
    proxy.refuse(is_its_eviction, json!({"code": 503, "message": "the server is overloaded"}));
    keelson(&world, &["reboot", "node-1"]).await;
    says(&world, "node-1", "the server is overloaded").await;
    proxy.heal();
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn only_what_could_reboot_its_host_counts_as_another_tool() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world
        .workload(
            "DaemonSet",
            "sync",
            2,
            json!({"containers": [{"name": "c", "image": "kured", "command": ["/app/update-agent"]}]}),
        )
        .await;
    for (app, has_host_pid) in [("lookalike", false), ("upgrade", true)] {
        let metadata = json!({"namespace": world.namespace, "labels": {"upgrade.cattle.io/node": "node-1"}});
        let spec = json!({"template": {"spec": {"hostPID": has_host_pid, "nodeName": "node-2"}}});
        let job = world.api.apply(merged(job(app, 600), json!({"metadata": metadata, "spec": spec}))).await;
        until("the Job's pod", async || world.api.get(&path_of(&job)).await["status"]["active"] == 1).await;
    }
    world.node(1).need_reboot();
    assert_says(message(&world.reaches("node-1", "RivalTool").await), &["/upgrade of system-upgrade-controller"]);
    assert_eq!(world.peak_cordoned(), 0);
    world.finish_pod("upgrade", "Succeeded").await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_node_that_fails_its_checks_is_marked_although_its_annotations_were_stripped() {
    let (world, _operator) = world_with_policy(2, json!({"recovery": {"timeout": "5s"}})).await;
    world.node(1).boot_by_hand();
    keelson(&world, &["reboot", "node-1"]).await;
    world.node(1).ordered(1).await;
    world.node(1).boot(false).await;
    world.reaches("node-1", "Recovering").await;
    world.api.patch(&world.node(1).path(), json!({"metadata": {"annotations": null}})).await;
    world.reaches("node-1", "Failed").await;
    assert_says(text(&world.node(1).node().await["metadata"]["annotations"]["keelson.dev/failed"]), &["not Ready"]);
    world.node(1).set_ready(true).await;
    keelson(&world, &["release", "node-1"]).await;
    until_no_marks(&world).await;
}
