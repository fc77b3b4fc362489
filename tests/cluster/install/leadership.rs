//! One leader at a time, by nobody's wall clock.

use crate::support::*;

async fn standby(world: &World, flags: &[&str]) -> Operator {
    let standby = world.spawn_operator("reboot", &world.account("reboot").await, flags);
    until("the standby's caches", async || standby.is_ready()).await;
    standby
}

#[tokio::test]
async fn sigterm_hands_the_lease_over_without_waiting_for_it_to_run_out() {
    let world = world(1).await;
    let leader = standby(&world, &["--lease-duration=1h", "--log-format=json"]).await;
    leader.process.logged("leading").await;
    let second = standby(&world, &[]).await;
    assert!(!second.leads());

    leader.process.signal(Signal::TERM);
    assert!(leader.process.exited().await.success());
    until("the handover", async || second.leads()).await;
    assert!(
        leader
            .process
            .log()
            .lines()
            .all(|line| serde_json::from_str::<Value>(line).is_ok_and(|line| line["message"].is_string()))
    );
}

#[tokio::test]
async fn a_leader_that_cannot_renew_stops_acting() {
    let world = world(2).await;
    let (proxy, operator) = proxied_operator(&world, &["--lease-duration=4s"]).await;
    proxy.refuse(|call| call.is_write() && call.url.contains("/leases"), json!({"code": 503, "message": "away"}));
    until("the leader to stand down", async || !operator.leads()).await;

    keelson(&world, &["reboot", "node-1"]).await;
    until("the operator to see the request", async || operator.metric("keelson_turns{phase=\"Pending\"}") == Some(1.0))
        .await;
    assert_eq!(world.requests("node-1").await[0]["status"], Value::Null);
    proxy.heal();
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn only_a_lease_that_stands_still_runs_out_whatever_its_clock_says() {
    let world = world(1).await;
    let renew = async |time: String, seconds: u32| {
        let metadata = json!({"name": "keelson-reboot", "namespace": "keelson-system"});
        let spec = json!({"holderIdentity": "skewed", "leaseDurationSeconds": seconds, "renewTime": time});
        world
            .api
            .apply(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec}))
            .await;
    };
    renew("2001-01-01T00:00:00.000000Z".into(), 3600).await;
    let candidate = standby(&world, &[]).await;
    candidate.process.logged("standing by").await;
    for second in 1..=50 {
        renew(format!("2001-01-01T00:00:{second:02}.000000Z"), 3600).await;
        assert!(!candidate.leads(), "it believed a clock that is years behind");
    }
    assert_eq!(world.api.get(&format!("{LEASES}/keelson-reboot")).await["spec"]["leaseTransitions"], Value::Null);

    renew("2101-01-01T00:00:00.000000Z".into(), 1).await;
    until("the takeover from a clock that is years ahead", async || candidate.leads()).await;
}
