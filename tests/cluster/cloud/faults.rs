//! Random edits, injected errors and kills, after which the cloud must hold exactly what the Services ask for.

use std::collections::BTreeMap;

use crate::support::*;

#[tokio::test]
async fn random_errors_and_kills_leak_and_duplicate_nothing() {
    let seed = std::env::var("PROPTEST_RNG_SEED").map_or(1, |seed| seed.parse().unwrap());
    let (world, azure, mut operator) = world_with_cloud(3).await;
    let (mut dice, mut fault_dice) = (fastrand::Rng::with_seed(seed), fastrand::Rng::with_seed(seed));
    azure.cloud().add_group("elsewhere");
    azure.cloud().inject(move |call| {
        let lost = || Reply::error(500, "InternalServerError", "Lost.");
        match fault_dice.u8(..if call.is_write() { 16 } else { 64 }) {
            0 => Some(Effect::Reply(lost())),
            1 => Some(Effect::ReplyAfterwards(lost())),
            2 => {
                Some(Effect::Reply(Reply::error(429, "SubscriptionRequestsThrottled", "Wait.").with("retry-after", 0)))
            }
            3 if call.is_write() => Some(Effect::FailLate(json!({"status": "Failed"}))),
            _ => None,
        }
    });

    // By name: whether it is internal, and its port.
    let mut wanted = BTreeMap::new();
    for round in 0..16 {
        for _ in 0..2 {
            let name = format!("service-{}", dice.u8(..6));
            if dice.u8(..4) == 0 && wanted.remove(&name).is_some() {
                world.api.patch(&world.service_path(&name), json!({"spec": {"type": "ClusterIP"}})).await;
                continue;
            }
            let (kind, port) = (dice.usize(..3), dice.u16(80..83));
            let annotations = [
                json!({}),
                json!({"azure-load-balancer-resource-group": "elsewhere"}),
                json!({"azure-load-balancer-internal": "true"}),
            ];
            world.balance(&name, annotations[kind].clone(), json!({"ports": [{"port": port}]})).await;
            wanted.insert(name, (kind == 2, port));
        }
        let passing = format!("passing-{round}");
        world.balance(&passing, json!({}), json!({})).await;
        let label = dice.bool().then_some("true");
        world.node(dice.usize(2..=3)).label("node.kubernetes.io/exclude-from-external-load-balancers", label).await;
        let kill_at = azure.cloud().calls.len() + dice.usize(5..25);
        until("the moment to kill", async || azure.cloud().calls.len() >= kill_at).await;
        drop(operator);
        world.api.delete(&world.service_path(&passing)).await;
        world.vacate_lease("cloud").await;
        operator = world.start_cloud_controller().await;
    }

    azure.cloud().heal();
    for node in [2, 3] {
        world.node(node).label("node.kubernetes.io/exclude-from-external-load-balancers", None).await;
    }
    let public = wanted.values().filter(|(is_internal, _)| !is_internal).count();
    let balancers = usize::from(public > 0) + usize::from(public < wanted.len());
    let count =
        |list| azure.cloud().all("loadBalancers").iter().map(|balancer| children(balancer, list).len()).sum::<usize>();
    until(&format!("exactly {wanted:?} with seed {seed}"), async || {
        let services = world.api.list(&format!("/api/v1/namespaces/{}/services", world.namespace)).await;
        let is_right = |service: &Value| {
            let (cloud, ip) = (azure.cloud(), text(&service["status"]["loadBalancer"]["ingress"][0]["ip"]));
            let Some((is_internal, port)) = wanted.get(name(service)) else {
                return service["metadata"]["finalizers"].is_null();
            };
            ip.starts_with("10.") == *is_internal
                && cloud.route_to(ip, "Tcp", *port).is_some_and(|(_, _, pool)| pool.len() == 3)
                && cloud.gates_to(ip, "Tcp", *port).len() == usize::from(!is_internal)
        };
        services.iter().all(is_right)
            && resource_counts(&azure) == [public, balancers, public]
            && ["frontendIPConfigurations", "loadBalancingRules", "probes"].map(count) == [wanted.len(); 3]
    })
    .await;
    assert!(
        azure.calls(|call| call.is_write() && call.status < 300).len() > 20,
        "the run did too little to prove anything"
    );
}
