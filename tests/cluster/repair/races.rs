//! What changes between two steps of a power cycle, and controllers that die there.

use super::support::*;

fn records(stage: &'static str) -> impl Fn(&Call) -> bool {
    move |call| call.url.contains("/nodepowers/") && call.body.contains(&format!("\"stage\":\"{stage}\""))
}

#[tokio::test]
async fn no_reset_follows_a_claim_once_the_node_is_ready_or_the_order_or_the_lease_has_gone() {
    for change in ["ready", "paused", "lease"] {
        let (world, bmc) = world_with_bmc(2, json!({})).await;
        let (_reboot, (proxy, power)) = (world.start_operator().await, proxied_power_controller(&world).await);
        let (claim, pod) = (proxy.park(records("PoweringOff")), db(&world).await);
        world.node(1).hang(&world.api).await;
        let claim = claim.await;
        match change {
            "ready" => world.node(1).resume().await,
            "paused" => {
                keelson(&world, &["pause", "all"]).await;
                world.reaches("node-1", "Pending").await;
            }
            _ => {
                // So that it does not learn of the loss by renewing.
                proxy.refuse(|call| call.is_write() && call.url.contains("/leases"), json!({"code": 500}));
                let taken = json!({"spec": {"holderIdentity": "another", "leaseDurationSeconds": 3600}});
                world.api.patch(&format!("{LEASES}/keelson-power"), taken).await;
            }
        }
        assert_eq!(claim.deliver().await, 200);
        match change {
            "ready" => until_polled(&bmc).await,
            "paused" => drop(world.api.power_reaches("node-1", "Abandoned").await),
            _ => until("the term to end", async || !power.leads()).await,
        }
        assert_eq!(bmc.resets(), [""; 0], "{change}");
        assert_not_fenced(&world, &pod).await;
    }
}

#[tokio::test]
async fn a_machine_that_is_on_again_gets_no_taint_and_loses_no_pod() {
    let is_taint = |call: &Call| call.url.contains("/nodes/") && call.body.contains("nodeshutdown");
    for is_after_taint in [false, true] {
        let (world, bmc) = world_with_bmc(2, json!({})).await;
        let (_reboot, (proxy, _power)) = (world.start_operator().await, proxied_power_controller(&world).await);
        let parked = proxy.park(move |call| if is_after_taint { is_taint(call) } else { records("Off")(call) });
        let pod = db(&world).await;
        world.node(1).hang(&world.api).await;
        let parked = parked.await;
        // It runs, and Kubernetes has not heard from it.
        bmc.state().is_off = false;
        parked.deliver().await;
        world.api.power_reaches("node-1", "On").await;
        assert!(!is_out_of_service(&world.node(1).node().await));
        let is_deletion =
            |call: &Value| call["verb"] == "delete" && text(&call["user"]["username"]).ends_with("keelson-power");
        assert_eq!(world.audit().into_iter().find(is_deletion), None);
        if !is_after_taint {
            assert_not_fenced(&world, &pod).await;
        }
    }
}

/// Each is killed as soon as it has sent one write, so the repair is handed over in every state there is.
#[tokio::test]
async fn a_repair_survives_a_kill_of_either_controller_after_every_write() {
    let changes_state =
        |call: &Call| call.is_write() && !["/leases", "/events", "/selfsubject"].iter().any(|it| call.url.contains(it));
    for controller in ["power", "reboot"] {
        let (world, bmc) = world_with_bmc(2, json!({})).await;
        let Controllers { reboot, power } = start_controllers(&world).await;
        let _other = if controller == "power" { (reboot, drop(power)) } else { (power, drop(reboot)) };
        let proxy = Proxy::start(&world, &world.account(controller).await).await;
        world.node(1).hang(&world.api).await;
        for kills in 0.. {
            assert!(kills < 100, "the repair makes no progress");
            world.vacate_lease(controller).await;
            proxy.heal();
            let first_write = proxy.park(changes_state);
            proxy.refuse(changes_state, json!({"code": 503, "message": "one write only"}));
            let operator = world.spawn_operator(controller, &proxy.kubeconfig, &[]);
            let write = tokio::select! {
                parked = first_write => parked,
                () = until_repaired(&world) => {
                    assert!(kills > 8, "{kills}");
                    break;
                }
            };
            drop(operator);
            write.deliver().await;
        }
        until_db_serves_elsewhere(&world).await;
        assert_eq!(bmc.resets(), ["ForceOff", "On"], "{controller}");
    }
}

#[tokio::test]
async fn a_cycle_is_finished_although_its_request_and_its_node_power_are_deleted() {
    let (world, bmc) = world_with_bmc(2, json!({})).await;
    let _controllers = start_controllers(&world).await;
    attach_volume(&world).await;
    world.node(1).hang(&world.api).await;
    cancel(&world, &says(&world, "node-1", "volumes detach").await).await;
    world.api.delete(&format!("{POWERS}/node-1")).await;
    world.api.delete(&format!("{ATTACHMENTS}/disk")).await;
    until("the NodePower to go", async || world.api.list(POWERS).await.is_empty()).await;
    until_no_marks(&world).await;
    assert_eq!(bmc.resets(), ["ForceOff", "On"]);
}

#[tokio::test]
async fn a_refused_deletion_is_named_and_keeps_no_other_pod() {
    let (world, bmc) = world_with_bmc(2, json!({})).await;
    world.workload("StatefulSet", "archive", 1, preferring("node-1")).await;
    let (_reboot, (proxy, _power)) = (world.start_operator().await, proxied_power_controller(&world).await);
    proxy.refuse(|call| call.url.contains("/pods/archive-0"), json!({"code": 500, "message": "a webhook is down"}));
    world.linger_pods("archive", true);
    world.node(1).hang(&world.api).await;
    until_db_serves_elsewhere(&world).await;
    says(&world, "node-1", "a webhook is down").await;
    assert!(bmc.state().is_off);
    proxy.heal();
    world.linger_pods("archive", false);
    until_repaired(&world).await;
}

#[tokio::test]
async fn a_hold_takes_back_the_power_cycle_that_a_reboot_has_fallen_back_to() {
    let (world, bmc) = world_with_bmc(2, json!({"rebootTimeout": "20s"})).await;
    let Controllers { reboot: _reboot, power } = start_controllers(&world).await;
    drop(power);
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    world.node(1).hang(&world.api).await;
    world.reaches("node-1", "PowerCycling").await;
    world.node(1).label("keelson.dev/hold", Some("true")).await;
    says(&world, "node-1", "a brake of its repair came on").await;
    assert_eq!(world.node(1).node_agent().await["spec"]["powerOrder"]["isWithdrawn"], true);
    world.vacate_lease("power").await;
    let before = bmc.state().calls;
    let _power = world.start_power_controller().await;
    until("a read", async || bmc.state().calls > before + 1).await;
    assert_eq!(bmc.resets(), [""; 0]);
}
