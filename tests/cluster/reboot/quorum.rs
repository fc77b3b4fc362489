//! The datastore keeps a majority and one API server stays up, whatever the distribution calls its nodes.

use crate::support::*;

const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";

#[tokio::test]
async fn every_distributions_members_go_singly_and_never_below_quorum() {
    for role in [
        "node-role.kubernetes.io/etcd",
        "node-role.kubernetes.io/controlplane",
        "node.kubernetes.io/microk8s-controlplane",
    ] {
        let (world, _operator) = world_with_policy(3, json!({"maxConcurrent": 3})).await;
        for machine in &world.machines {
            machine.label(role, Some("true")).await;
        }
        world.node(3).set_ready(false).await;
        keelson(&world, &["reboot", "node-1", "node-2"]).await;
        assert_says(
            message(&world.reaches("node-2", "ControlPlaneQuorum").await),
            &["only 1 of 3", "node-3 is not Ready"],
        );

        world.node(3).set_ready(true).await;
        world.reaches("node-1", "Succeeded").await;
        world.reaches("node-2", "Succeeded").await;
        assert_eq!(world.peak_cordoned(), 1, "{role}");
    }
}

#[tokio::test]
async fn api_servers_beside_a_datastore_of_its_own_need_only_one_another() {
    let (world, _operator) = world_with_policy(3, json!({"maxUnavailable": 3})).await;
    for (machine, role) in world.machines.iter().zip([CONTROL_PLANE, CONTROL_PLANE, "node-role.kubernetes.io/etcd"]) {
        machine.label(role, Some("true")).await;
    }
    world.node(2).set_ready(false).await;
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(message(&world.reaches("node-1", "ControlPlaneQuorum").await), &["0 of 2 API servers"]);
    world.node(2).set_ready(true).await;
    world.reaches("node-1", "Succeeded").await;
}

async fn kubeadm(world: &World) {
    for machine in &world.machines {
        machine.label(CONTROL_PLANE, Some("")).await;
        world.static_pod("etcd", &machine.name).await;
    }
}

#[tokio::test]
async fn a_member_is_back_only_when_its_static_pods_are() {
    let (world, _operator) =
        world_with_policy(3, json!({"maxUnavailable": 3, "maxFailures": 5, "recovery": {"timeout": "8s"}})).await;
    kubeadm(&world).await;
    world.crash_pods("etcd-node-1", true);
    keelson(&world, &["reboot", "node-1"]).await;
    assert_says(
        message(&world.reaches("node-1", "Failed").await),
        &["static pod kube-system/etcd-node-1", "CrashLoopBackOff"],
    );
    assert!(world.node(1).is_cordoned().await);

    keelson(&world, &["reboot", "node-2"]).await;
    assert_says(
        message(&world.reaches("node-2", "ControlPlaneQuorum").await),
        &["kube-system/etcd-node-1 is not ready"],
    );
    world.policy("all", json!({"maxUnavailable": 3, "maxFailures": 5})).await;
    world.crash_pods("etcd-node-1", false);
    world.node(2).ordered(1).await;
}

#[tokio::test]
async fn a_member_that_the_caches_have_not_seen_fail_stops_the_order() {
    let world = world(3).await;
    kubeadm(&world).await;
    unevictable_pod(&world).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.reaches("node-1", "EvictionBlocked").await;

    proxy.freeze_watches("/kube-system/pods");
    world.api.delete("/api/v1/namespaces/kube-system/pods/etcd-node-3").await;
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;
    assert_says(&world.event("Node", "node-1", "DrainAborted").await, &["node-3 has no etcd pod"]);
    assert_eq!(world.node(1).orders(), 0);
}
