//! The main job, and that it survives the loss of any process.

use crate::support::*;

#[tokio::test]
async fn three_nodes_reboot_one_at_a_time_and_say_so() {
    let (world, operator) = world_with_policy(3, json!({})).await;
    world.workload("Deployment", "web", 3, json!({})).await;
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;
    world.machines.iter().for_each(|machine| machine.need_reboot());

    for machine in &world.machines {
        let request = world.reaches(&machine.name, "Succeeded").await;
        world.event("NodeReboot", name(&request), "RebootSucceeded").await;
        // The operator's own pods tolerate the cordon.
        assert!(!world.event("Node", &machine.name, "RebootStarted").await.contains("came back"));
        for (kind, object) in [("Node", machine.name.as_str()), ("NodeReboot", name(&request))] {
            let mut told = reasons(&world, kind, object).await;
            // Where two of the pods meet on one node, the second is surged unless its budget opens at once.
            told.retain(|reason| reason != "SurgeStarted");
            assert_eq!(told, ["RebootRequired", "DrainStarted", "RebootStarted", "RebootSucceeded"], "{kind} {object}");
        }
    }
    until_no_marks(&world).await;
    assert_rebooted_once(&world, 1..=3);
    assert_eq!(world.peak_cordoned(), 1);
    assert_eq!(operator.metric("keelson_turns_ended_total{outcome=\"succeeded\"}"), Some(3.0));
    let records = ["get", "nodereboots,nodeagents,rebootledgers", "--show-managed-fields", "--output=json"];
    assert!(world.plane().kubectl(&records).unwrap().contains("managedFields"));
    assert_says(&world.plane().kubectl(&["events", "--for", "node/node-2"]).unwrap(), &["RebootSucceeded"]);
    assert_says(&world.plane().kubectl(&["describe", "node", "node-2"]).unwrap(), &["RebootSucceeded"]);
    assert_eq!(world.audit().into_iter().find(|call| call["responseStatus"]["code"] == 403), None);
}

#[tokio::test]
async fn at_rest_there_is_nothing_but_watches_and_the_lease() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).need_reboot();
    let request = world.reaches("node-1", "Succeeded").await;
    world.event("NodeReboot", name(&request), "RebootSucceeded").await;
    until_no_marks(&world).await;
    policy_reaches(&world, "all", "Idle").await;

    let is_renewal = |call: &&Value| call["objectRef"]["resource"] == "leases" && call["verb"] == "patch";
    let renewals = async |count| {
        let mark = world.plane().audit_mark();
        until("the Lease to be renewed", async || {
            // A kubelet's heartbeat must wake nothing either.
            world.node(2).set_ready(true).await;
            Some(world.plane().audit_since(mark)).filter(|calls| calls.iter().filter(is_renewal).count() >= count)
        })
        .await
    };
    renewals(2).await;
    let calls = renewals(4).await;
    assert_eq!(calls.iter().find(|call| call["verb"] != "watch" && !is_renewal(call)), None);
}

fn changes_state(call: &Call) -> bool {
    call.is_write() && !["/leases", "/events", "/selfsubject"].iter().any(|part| call.url.contains(part))
}

/// Every operator is killed as soon as it has sent one write, so the turn is handed over in every state there is.
#[tokio::test]
async fn a_turn_survives_a_kill_after_every_write() {
    let world = world(2).await;
    world.policy("all", json!({})).await;
    world.workload("Deployment", "web", 1, preferring("node-1")).await;
    world.node(1).need_reboot();
    let proxy = Proxy::start(&world, &world.account("reboot").await).await;

    let mut phases_killed_in = Vec::new();
    for kills in 0.. {
        assert!(kills < 100, "the turn makes no progress");
        // The first write goes through, and any that the operator sends beside it are refused.
        proxy.heal();
        let first_write = proxy.park(changes_state);
        proxy.refuse(changes_state, json!({"code": 503, "message": "one write only"}));
        let operator = world.spawn_operator("reboot", &proxy.kubeconfig, &[]);
        let finished = async {
            world.reaches("node-1", "Succeeded").await;
            until_no_marks(&world).await;
        };
        let write = tokio::select! {
            parked = first_write => parked,
            () = finished => break,
        };
        drop(operator);
        write.deliver().await;
        world.vacate_lease("reboot").await;
        phases_killed_in
            .extend(world.requests("node-1").await.iter().map(|request| text(&request["status"]["phase"]).to_owned()));
    }
    assert_says(&phases_killed_in.join(" "), &["Pending", "Draining", "Rebooting", "Recovering"]);
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn a_lost_api_server_loses_no_turn() {
    let mut world = world(2).await;
    world.discard_plane_afterwards();
    world.policy("all", json!({})).await;
    let operator = world.spawn_operator("reboot", &world.account("reboot").await, &["--lease-duration=4s"]);
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;

    world.plane().kill_api_server();
    until("the operator to stand down", async || !operator.leads() && !operator.is_ready()).await;
    world.plane().start_api_server().await.unwrap();
    world.node(1).boot(true).await;

    world.reaches("node-1", "Succeeded").await;
    until_no_marks(&world).await;
    assert_rebooted_once(&world, [1]);
}

#[tokio::test]
async fn wait_prints_the_message_of_a_success_that_has_no_turn_left() {
    let world = world(1).await;
    world.policy("all", json!({})).await;
    let finish = async {
        let request = until("the request", async || world.requests("node-1").await.pop()).await;
        let status = json!({"phase": "Succeeded", "message": "back on the new kernel"});
        world.api.patch(&format!("{}/status", path_of(&request)), json!({"status": status})).await;
    };
    let (printed, ()) = tokio::join!(keelson(&world, &["reboot", "node-1", "--wait"]), finish);
    assert_says(&printed, &["back on the new kernel"]);
}

#[tokio::test]
async fn events_that_cannot_be_posted_stop_nothing() {
    let world = world(2).await;
    let (proxy, _operator) = proxied_operator(&world, &[]).await;
    proxy.refuse(|call| call.url.contains("/events"), json!({"code": 500, "message": "no room for Events"}));
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
    assert_rebooted_once(&world, [1]);
    assert_eq!(reasons(&world, "Node", "node-1").await, [""; 0]);
}
