//! Which health probe each port gets.

use crate::support::*;

const PATH: &str = "azure-load-balancer-health-probe-request-path";

/// As `Http 30080 /ready`. Empty for a rule with no probe.
fn probe(azure: &Azure, ip: &str, protocol: &str, port: u16) -> String {
    let probe = azure.cloud().route_to(ip, protocol, port).unwrap().1;
    let port = probe["port"].as_u64().map(|port| port.to_string()).unwrap_or_default();
    format!("{} {port} {}", text(&probe["protocol"]), text(&probe["requestPath"])).trim().into()
}

#[tokio::test]
async fn the_path_applies_only_to_ports_that_speak_http() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let ports = json!([
        {"name": "web", "port": 80, "appProtocol": "http"},
        {"name": "tls", "port": 443, "appProtocol": "https"},
        {"name": "db", "port": 5432},
    ]);
    let service = world.balance("shop", json!({PATH: "/ready"}), json!({"ports": ports})).await;
    let ip = world.address("shop").await;
    let [web, tls, db] = [0, 1, 2].map(|index| &service["spec"]["ports"][index]["nodePort"]);
    assert_eq!(
        [80, 443, 5432].map(|port| probe(&azure, &ip, "Tcp", port)),
        [format!("Http {web} /ready"), format!("Https {tls} /ready"), format!("Tcp {db}")]
    );

    world.balance("plain", json!({PATH: "/ready"}), json!({})).await;
    let ip = world.address("plain").await;
    warning(&world, "Service", "plain", "ProbePathUnused").await;
    assert!(probe(&azure, &ip, "Tcp", 80).starts_with("Tcp"));
    world
        .balance("plain", json!({PATH: "/ready", "azure-load-balancer-health-probe-protocol": "http"}), json!({}))
        .await;
    until("an HTTP probe", async || probe(&azure, &ip, "Tcp", 80).ends_with("/ready")).await;
    assert!(world.events("Service", "shop").await.iter().all(|event| event["type"] == "Normal"));
}

#[tokio::test]
async fn the_probe_of_a_udp_port_can_be_moved_or_left_out() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let spec = json!({"ports": [{"name": "dns", "port": 53, "protocol": "UDP"}, {"name": "health", "port": 8080}]});
    let service = world.balance("dns", json!({}), spec.clone()).await;
    let (ip, health) = (world.address("dns").await, &service["spec"]["ports"][1]["nodePort"]);
    for (annotations, expected) in [
        (json!({}), "Http 10256 /healthz".into()),
        (json!({"port_53_no_probe_rule": "true"}), String::new()),
        (json!({"port_53_health-probe_port": "health"}), format!("Tcp {health}")),
        (json!({"port_53_health-probe_port": "9879"}), "Tcp 9879".into()),
        (
            json!({"port_53_health-probe_port": "8080", "port_53_health-probe_protocol": "http"}),
            format!("Http {health} /"),
        ),
    ] {
        world.balance("dns", annotations, spec.clone()).await;
        until(&format!("the probe {expected:?}"), async || probe(&azure, &ip, "Udp", 53) == expected).await;
    }
    assert_eq!(children(&azure.cloud().all("loadBalancers")[0], "probes").len(), 2);
    world.balance("dns", json!({"port_53_health-probe_port": "dns"}), spec).await;
    held_by(&world, "dns", "has no TCP node port").await;
}

#[tokio::test]
async fn services_that_probe_one_port_by_different_paths_keep_their_own() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let mut addresses = Vec::new();
    for service in ["one", "two"] {
        let annotations = json!({
            "port_80_health-probe_port": "9879", "port_80_health-probe_protocol": "http",
            "port_80_health-probe_request-path": service,
        });
        world.balance(service, annotations, json!({})).await;
        addresses.push(world.address(service).await);
    }
    let probes = Vec::from_iter(addresses.iter().map(|ip| probe(&azure, ip, "Tcp", 80)));
    assert_eq!(probes, ["Http 9879 /one", "Http 9879 /two"]);
}
