//! Input that is too much, too large or too restless.

use crate::support::*;

#[tokio::test]
async fn a_flapping_node_and_a_storm_of_edits_flood_no_events() {
    let world = world(2).await;
    let _operator = world.start_operator().await;
    world.policy("all", json!({"maxUnavailable": 2})).await;
    world.node(1).label("keelson.dev/hold", Some("true")).await;
    for _ in 0..15 {
        world.node(1).need_reboot();
        world.reaches("node-1", "NodeHeld").await;
        std::fs::remove_file(world.node(1).sentinel()).unwrap();
        until("the request to go", async || world.requests("node-1").await.is_empty()).await;
        for (command, state) in [("pause", "Paused"), ("resume", "Idle")] {
            world.keelson(&[command, "all"]).await;
            until(state, async || world.api.get(&format!("{POLICIES}/all")).await["status"]["state"] == state).await;
        }
    }
    // Events are posted in order, so this one shows that the others are in.
    world.node(2).need_reboot();
    world.event("Node", "node-2", "RebootSucceeded").await;
    for (kind, name) in [("Node", "node-1"), ("RebootPolicy", "all")] {
        let blocked = world.events(kind, name).await.iter().filter(|event| event["reason"] == "RebootBlocked").count();
        assert!((5..=7).contains(&blocked), "{blocked} on {name}");
    }
}

#[tokio::test]
async fn a_huge_node_with_250_pods_costs_a_few_calls_per_pod() {
    let world = world(3).await;
    let _operator = world.start_operator().await;
    for other in [2, 3] {
        world.node(other).set_cordon(true).await;
    }
    let images = json!({"images": [{"names": ["x".repeat(1 << 20)]}], "allocatable": {"pods": "300"}});
    world.api.patch(&format!("{}/status", world.node(1).path()), json!({"status": images})).await;
    futures::future::join_all((0..5).map(async |app| world.deploy(&format!("app{app}"), 50, json!({})).await)).await;
    for other in [2, 3] {
        world.node(other).set_cordon(false).await;
    }
    world.policy("all", json!({"drain": {"surge": "Never"}})).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "Succeeded").await;

    assert_eq!(world.node(1).reboot_snapshots()[0].pods, [""; 0]);
    let calls = world.audit().iter().filter(|call| text(&call["user"]["username"]).ends_with("keelson-reboot")).count();
    assert!((250..1500).contains(&calls), "{calls}");
}

#[tokio::test]
async fn a_turn_lists_neither_all_requests_nor_thousands_of_attachments() {
    let world = world(2).await;
    for nth in 0..101 {
        let spec = json!({"attacher": "csi.example", "nodeName": "node-2", "source": {"persistentVolumeName": format!("disk-{nth}")}});
        world
            .api
            .try_create(ATTACHMENTS, json!({"metadata": {"name": format!("disk-{nth}")}, "spec": spec}))
            .await
            .unwrap();
    }
    let (_operator, status) = (world.start_operator().await, format!("{}/status", world.node(1).path()));
    // The Node knows of a volume that the cache of attachments does not.
    world
        .api
        .patch(
            &status,
            json!({"status": {"volumesAttached": [{"name": "kubernetes.io/csi/csi.example^a", "devicePath": ""}]}}),
        )
        .await;
    world.keelson(&["reboot", "node-1"]).await;
    let mark = world.plane().audit_mark();
    world.reaches("node-1", "CannotObserve").await;
    world.api.patch(&status, json!({"status": {"volumesAttached": null}})).await;
    world.reaches("node-1", "Succeeded").await;

    let is_costly = |call: &Value| {
        call["verb"] == "list" && ["nodereboots", "volumeattachments"].contains(&text(&call["objectRef"]["resource"]))
    };
    assert_eq!(world.plane().audit_since(mark).into_iter().find(is_costly), None);
}

#[tokio::test]
async fn thirty_lone_replicas_in_namespaces_of_their_own_cost_at_most_25_calls_each() {
    let mut world = world(2).await;
    for nth in 0..30 {
        world.namespace = format!("{}-{nth}", &world.namespace[..11]);
        world.add_namespace(&world.namespace).await;
        world.deploy("web", 1, on_node("node-1")).await;
    }
    let operator = world.start_operator().await;
    world.set_pod_start_time(std::time::Duration::from_secs(1));
    let before = controller_calls(&world).len();
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    // A watch is in the audit log twice once it has ended.
    let calls = controller_calls(&world)[before..].iter().filter(|call| call["stage"] == "ResponseComplete").count();
    assert!(operator.leads() && (300..=750).contains(&calls), "{calls}");
}
