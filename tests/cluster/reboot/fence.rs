//! Safety rule 2: an operator that stalled cannot order a reboot once its turn is over.

use crate::support::*;

#[tokio::test]
async fn the_order_of_a_leader_frozen_past_its_lease_is_refused() {
    let world = world(2).await;
    let (proxy, frozen) = proxied_operator(&world, &["--lease-duration=4s"]).await;
    let order = proxy.park(is_order);
    keelson(&world, &["reboot", "node-1"]).await;
    let order = order.await;
    frozen.process.signal(Signal::STOP);

    cancel(&world, &world.requests("node-1").await[0]).await;
    let successor = world.start_operator().await;
    until_no_marks(&world).await;
    world.pod("newcomer", "node-1", json!({})).await;

    assert_eq!(order.deliver().await, 409);
    frozen.process.signal(Signal::CONT);
    frozen.process.logged("stopped acting").await;
    assert!(successor.leads() && !frozen.leads());
    assert_eq!(world.node(1).node_agent().await["spec"]["order"], Value::Null);
    assert_eq!(world.node(1).orders(), 0);
}

#[tokio::test]
async fn the_fence_goes_up_first_and_comes_down_first() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).reported("NotRequired").await;
    let mark = world.plane().audit_mark();
    keelson(&world, &["reboot", "node-1", "--wait"]).await;

    let expected = [
        "rebootledgers", // slot
        "nodereboots",   // finalizer
        "nodeagents",    // fence
        "nodes",         // cordon
        "nodeagents",    // order
        "nodes",         // uncordon, once the node has booted
        "nodeagents",    // clear the fence
        "nodes",         // take off the other marks
        "rebootledgers", // free the slot
        "nodereboots",   // drop the finalizer
    ];
    assert_eq!(writes_since(&world, mark, expected.len()).await, expected);

    keelson(&world, &["drain", "node-1", "--wait"]).await;
    let mark = world.plane().audit_mark();
    cancel(&world, &world.reaches("node-1", "Drained").await).await;
    assert_eq!(writes_since(&world, mark, 4).await, ["nodeagents", "nodes", "rebootledgers", "nodereboots"]);
}

/// The operator's writes to anything but a status, an Event or the Lease, once there are enough of them.
async fn writes_since(world: &World, mark: u64, count: usize) -> Vec<String> {
    until("the writes to be audited", async || {
        let mut calls = world.plane().audit_since(mark);
        calls.retain(|call| {
            matches!(text(&call["verb"]), "create" | "patch") && call["responseStatus"]["code"].as_u64() < Some(300)
        });
        calls.retain(|call| {
            call["objectRef"]["subresource"].is_null()
                && !matches!(text(&call["objectRef"]["resource"]), "events" | "leases")
        });
        calls.sort_by(|a, b| text(&a["requestReceivedTimestamp"]).cmp(text(&b["requestReceivedTimestamp"])));
        (calls.len() >= count).then(|| calls.iter().map(|call| text(&call["objectRef"]["resource"]).into()).collect())
    })
    .await
}

#[tokio::test]
async fn a_cordon_from_a_stalled_leader_is_swept() {
    let world = world(2).await;
    let (proxy, stalled) = proxied_operator(&world, &[]).await;
    let cordon = proxy.park(|call| call.is_write() && call.url.contains("/nodes/"));
    keelson(&world, &["reboot", "node-1"]).await;
    let cordon = cordon.await;
    drop(stalled);
    cancel(&world, &world.requests("node-1").await[0]).await;
    world.vacate_lease("reboot").await;
    let _successor = world.start_operator().await;
    until_no_marks(&world).await;

    assert_eq!(cordon.deliver().await, 200);
    until_no_marks(&world).await;
    assert_eq!(world.node(1).orders(), 0);
}
