//! A node leaves the load balancers before its pods do, and is back in them before its slot is free.

use crate::support::*;

const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const KEEP_OFF: [&str; 2] = ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];

async fn waits_to(world: &World, moves: &str) -> Value {
    until(&format!("node-1 to wait to {moves}"), async || {
        let is_it = |request: &Value| {
            request["status"]["reason"] == "WaitingForLoadBalancers" && message(request).contains(moves)
        };
        world.requests("node-1").await.into_iter().find(is_it)
    })
    .await
}

#[tokio::test]
async fn another_controllers_balancer_gets_its_delay_both_ways_and_earlier_marks_come_back() {
    let policy = |delay: &str, soak: &str| json!({"drain": {"loadBalancerDelay": delay}, "recovery": {"soak": soak}});
    let (world, _operator) = world_with_policy(2, policy("10m", "0s")).await;
    // With no address, it has no balancer to wait for.
    world
        .api
        .apply(merged(
            service("web"),
            json!({"metadata": {"namespace": world.namespace}, "spec": {"type": "LoadBalancer"}}),
        ))
        .await;
    keelson(&world, &["reboot", "node-2", "--wait"]).await;
    with_balancer(&world, "Cluster").await;
    let earlier = json!({"labels": {EXCLUDE: "false"}, "annotations": {KEEP_OFF[0]: "true"}});
    let before = world.api.patch(&world.node(1).path(), json!({"metadata": earlier})).await;
    world.pod("web", "node-1", json!({})).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();

    waits_to(&world, "leave").await;
    assert_eq!(
        (world.node(1).node().await["metadata"]["labels"][EXCLUDE].clone(), world.pods("web").await.len()),
        (json!("true"), 1)
    );
    world.policy("all", policy("1s", "0s")).await;
    world.node(1).ordered(1).await;
    world.policy("all", policy("10m", "0s")).await;
    world.node(1).boot(true).await;
    waits_to(&world, "rejoin").await;
    assert_eq!(
        (world.node(1).node().await["metadata"]["labels"][EXCLUDE].clone(), slots(&world).await.len()),
        (json!("false"), 1)
    );

    // An emptied node looks unneeded, so autoscalers are kept off it through the soak.
    world.policy("all", policy("0s", "10m")).await;
    world.reaches("node-1", "Soaking").await;
    let node = world.node(1).node().await;
    assert!(
        KEEP_OFF.iter().all(|key| node["metadata"]["annotations"][key] == "true")
            && node["spec"]["unschedulable"].is_null()
    );
    world.policy("all", policy("0s", "0s")).await;
    world.reaches("node-1", "Succeeded").await;
    let after = world.node(1).node().await;
    assert!(
        ["labels", "annotations"].iter().all(|part| after["metadata"][part] == before["metadata"][part]),
        "{after}"
    );
}

#[tokio::test]
async fn keelsons_own_cloud_controller_confirms_instead_of_the_delay() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"loadBalancerDelay": "10m"}})).await;
    let (azure, _cloud) = world.start_cloud(json!({})).await;
    let ip = plain_service(&world, "web").await;
    let hang = || azure.cloud().inject(|call| call.is("PUT", "backendAddressPools").then_some(Effect::Hang));
    world.pod("web", "node-1", json!({})).await;
    world.node(1).boot_by_hand();
    hang();
    world.node(1).need_reboot();
    assert_says(message(&waits_to(&world, "leave").await), &["azure"]);
    pool_becomes(&azure, &ip, &["10.0.0.2"]).await;
    assert_eq!(world.pods("web").await.len(), 1, "the cloud has accepted the change, but not confirmed it");

    azure.cloud().heal();
    world.node(1).ordered(1).await;
    hang();
    world.node(1).boot(true).await;
    waits_to(&world, "rejoin").await;
    azure.cloud().heal();
    world.reaches("node-1", "Succeeded").await;
    assert_eq!(azure.cloud().route_to(&ip, "Tcp", 80).unwrap().2.len(), 2);

    keelson(&world, &["drain", "node-1", "--wait"]).await;
    hang();
    cancel(&world, &world.reaches("node-1", "Drained").await).await;
    waits_to(&world, "rejoin").await;
    assert_eq!(slots(&world).await, ["node-1"], "a turn that is undone keeps its slot until the node is back in, too");
    azure.cloud().heal();
    until_no_marks(&world).await;
}

async fn with_balancer(world: &World, traffic_policy: &str) {
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": traffic_policy});
    let service = world
        .api
        .apply(merged(service("web"), json!({"metadata": {"namespace": world.namespace}, "spec": spec})))
        .await;
    world
        .api
        .patch(
            &format!("{}/status", path_of(&service)),
            json!({"status": {"loadBalancer": {"ingress": [{"ip": "203.0.113.1"}]}}}),
        )
        .await;
}

#[tokio::test]
async fn with_local_traffic_the_replacement_comes_first_then_the_exclusion_and_then_the_eviction() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"loadBalancerDelay": "10m"}})).await;
    with_balancer(&world, "Local").await;
    world.deploy("web", 1, on_node("node-1")).await;
    world.stall_pods("web", true);
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(message(&world.reaches("node-1", "Surging").await), &["stays in its load balancers"]);
    assert!(world.node(1).is_cordoned().await && world.node(1).node().await["metadata"]["labels"][EXCLUDE].is_null());

    world.stall_pods("web", false);
    waits_to(&world, "leave").await;
    assert_eq!(world.node(1).node().await["metadata"]["labels"][EXCLUDE], "true");
    assert_eq!(world.pods("web").await.iter().filter(|pod| is_ready(pod)).count(), 2);
    world.policy("all", json!({"drain": {"loadBalancerDelay": "0s"}})).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn with_local_traffic_a_pod_that_is_still_starting_goes_before_the_exclusion() {
    let (world, _operator) = world_with_policy(2, json!({"drain": {"loadBalancerDelay": "10m"}})).await;
    with_balancer(&world, "Local").await;
    world.stall_pods("web", true);
    let mut web = merged(deployment("web", 1), json!({"spec": {"template": {"spec": preferring("node-1")}}}));
    web["metadata"]["namespace"] = json!(world.namespace);
    world.api.apply(web).await;
    let is_on_node = async || world.pods("web").await.iter().any(|pod| pod["spec"]["nodeName"] == "node-1");
    until("the pod to be scheduled", is_on_node).await;

    keelson(&world, &["reboot", "node-1"]).await;
    waits_to(&world, "leave").await;
    until("the pod to go while the balancer still has its delay", async || !is_on_node().await).await;
    world.policy("all", json!({"drain": {"loadBalancerDelay": "0s"}})).await;
    world.stall_pods("web", false);
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn with_local_traffic_a_rollouts_new_pod_on_the_same_node_is_no_replacement() {
    let world = world(2).await;
    world.policy("all", json!({"drain": {"loadBalancerDelay": "10m"}})).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    with_balancer(&world, "Local").await;
    // The simulated kubelets stall pods by `app`, so the two versions differ in it and are selected by `tier`.
    let selector = json!({"app": null, "tier": "web"});
    world.api.patch(&path_in(&world, &service("web")), json!({"spec": {"selector": selector}})).await;
    let template =
        |app| merged(pod_template(app), json!({"metadata": {"labels": {"tier": "web"}}, "spec": preferring("node-1")}));
    let mut web = merged(deployment("web", 1), json!({"metadata": {"namespace": world.namespace}}));
    (web["spec"]["selector"], web["spec"]["template"]) = (json!({"matchLabels": {"tier": "web"}}), template("old"));
    let path = path_of(&world.api.apply(web).await);
    until("the old pod", async || world.api.get(&path).await["status"]["readyReplicas"] == 1).await;
    ["old", "new"].into_iter().for_each(|app| world.stall_pods(app, true));
    world.api.patch(&path, json!({"spec": {"template": template("new")}})).await;
    until("the new pod", async || world.pods("new").await.iter().any(|pod| pod["spec"]["nodeName"] == "node-1")).await;
    keelson(&world, &["reboot", "node-1"]).await;
    until("the old pod's surge", async || world.pods("old").await.len() == 2).await;

    // The Deployment's watch shows the new pod ready before the node's own watch does.
    proxy.freeze_watches("spec.nodeName%3Dnode-1");
    world.stall_pods("new", false);
    until("the rollout to drop the old pod's replacement", async || world.pods("old").await.len() == 1).await;
    proxy.heal();
    waits_to(&world, "leave").await;
    let serves_elsewhere = |pod: &Value| is_ready(pod) && pod["spec"]["nodeName"] == "node-2";
    assert!(world.pods("new").await.iter().any(serves_elsewhere), "the Service has no node left");
    world.policy("all", json!({"drain": {"loadBalancerDelay": "0s"}})).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn a_delay_longer_than_the_timeouts_around_it_is_cut_to_fit() {
    let policy = json!({"drain": {"loadBalancerDelay": "1h", "timeout": "40s"}, "recovery": {"timeout": "12s"}});
    let (world, _operator) = world_with_policy(2, policy).await;
    with_balancer(&world, "Cluster").await;
    world.node(1).label(EXCLUDE, Some("false")).await;
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    assert_says(&world.event("Node", "node-1", "DrainStarted").await, &["even when that is false"]);
}
