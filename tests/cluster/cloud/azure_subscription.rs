//! The controller against a real subscription, for whoever has one: `make test-azure`. It creates billable resources.

use std::time::Duration;

use crate::support::*;

/// Azure takes minutes where the simulator takes milliseconds.
async fn wait_for_service(world: &World, service: &str, is_done: impl Fn(&Value) -> bool) -> Value {
    let look = async {
        loop {
            let seen = world.api.get(&world.service_path(service)).await;
            if is_done(&seen) {
                return seen;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(600), look).await.unwrap_or_else(|_| panic!("gave up on {service}"))
}

async fn exercise(world: &World, node_address: &str) {
    let addresses = json!({"status": {"addresses": [{"type": "InternalIP", "address": node_address}]}});
    world.api.patch(&format!("{}/status", world.node(1).path()), addresses).await;
    let _operator = world.start_cloud_controller().await;
    let label = json!({"azure-dns-label-name": format!("keelson-{}", world.namespace)});
    let reason = |service: &Value| text(&service["status"]["conditions"][0]["reason"]).to_owned();
    let has_answer = |service: &Value| !["", "EnsuringLoadBalancer"].contains(&reason(service).as_str());

    let mut statuses = Vec::new();
    for (service, annotations) in
        [("public", label.clone()), ("internal", json!({"azure-load-balancer-internal": "true"})), ("clash", label)]
    {
        world.balance(service, annotations, json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]})).await;
        statuses.push(wait_for_service(world, service, has_answer).await);
    }
    // Before any assertion, so that a failure leaves nothing to pay for.
    for service in ["public", "internal", "clash"] {
        world.api.delete(&world.service_path(service)).await;
        wait_for_service(world, service, Value::is_null).await;
    }
    let reasons: Vec<_> = statuses.iter().map(reason).collect();
    assert_eq!(
        reasons,
        ["EnsuredLoadBalancer", "EnsuredLoadBalancer", "CreateOrUpdatePublicIPAddress"],
        "{statuses:#?}"
    );
    assert_says(text(&statuses[2]["status"]["conditions"][0]["message"]), &["DnsRecordInUse"]);
}

#[tokio::test]
#[ignore = "needs an Azure subscription"]
async fn a_real_subscription_serves_refuses_and_is_left_clean() {
    let needed = |name: &str| std::env::var(name).unwrap_or_else(|_| panic!("set {name}; docs/cloud.md says how"));
    let (file, node_address) = (std::fs::read_to_string(needed("AZURE_JSON")).unwrap(), needed("NODE_IP"));
    let world = world(1).await;
    world.set_azure_config(file).await;
    let spec = json!({"azure": {"configSecret": "azure-config"}});
    world.api.apply(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "CloudProvider", "metadata": {"name": "azure"}, "spec": spec})).await;
    exercise(&world, &node_address).await;
}

#[tokio::test]
async fn the_same_steps_pass_against_the_simulator() {
    let (world, azure) = (world(1).await, Azure::start(None).await);
    world.set_azure_config(azure.config()).await;
    world.use_azure(&azure, json!({})).await;
    exercise(&world, "10.0.0.4").await;
    assert_eq!(resource_counts(&azure), [0, 0, 0]);
}
