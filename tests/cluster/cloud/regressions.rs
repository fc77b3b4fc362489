//! What users of other controllers have reported, each as the behaviour that they wanted. The hidden refusal is in
//! `errors.rs`, and the node that left too late in `controller.rs`.

use crate::support::*;

const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const BORROW: &str = "azure-pip-name";

fn only(azure: &Azure, kind: &str) -> Value {
    let mut all = azure.cloud().all(kind);
    assert_eq!(all.len(), 1, "{all:?}");
    all.remove(0)
}

#[tokio::test]
async fn a_balancer_that_fails_after_accepting_a_write_is_reported_and_written_again() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let failure = json!({"status": "Failed", "error": {"code": "InternalServerError", "message": "It broke late."}});
    azure.cloud().inject(move |call| call.is("PUT", "loadBalancers").then(|| Effect::FailLate(failure.clone())));
    world.balance("shop", json!({}), json!({})).await;
    held_by(&world, "shop", "It broke late.").await;
    assert!(world.api.get(&world.service_path("shop")).await["status"]["loadBalancer"]["ingress"].is_null());
    azure.cloud().heal();
    pool_becomes(&azure, &world.address("shop").await, &["10.0.0.1"]).await;
}

#[tokio::test]
async fn a_borrowed_address_is_shared_by_many_and_never_tagged_relabelled_or_deleted() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let before =
        static_ip(&azure, "network", "mine", json!({"properties": {"dnsSettings": {"domainNameLabel": "my-label"}}}));
    let ip = text(&before["properties"]["ipAddress"]);
    let group = || json!({"azure-load-balancer-resource-group": "network"});
    world.balance("by-name", merged(group(), json!({BORROW: "mine"})), json!({})).await;
    let sharers: Vec<_> = (1..=15).map(|port| format!("port-{port}")).collect();
    for (index, service) in sharers.iter().enumerate() {
        world.balance(service, group(), json!({"loadBalancerIP": ip, "ports": [{"port": 8000 + index}]})).await;
    }
    for service in sharers.iter().map(String::as_str).chain(["by-name"]) {
        assert_eq!(world.address(service).await, ip);
    }
    world.balance("clash", group(), json!({"loadBalancerIP": ip})).await;
    held_by(&world, "clash", "RulesUseSameFrontendPortAndProtocol").await;

    world.api.delete(&format!("/api/v1/namespaces/{}/services", world.namespace)).await;
    until("the balancer to go", async || resource_counts(&azure) == [1, 0, 0]).await;
    until_full_sync(&azure).await;
    assert_eq!(only(&azure, "publicIPAddresses"), before);
}

#[tokio::test]
async fn other_peoples_tags_and_labels_neither_go_nor_hide_an_address() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    world.balance("shop", json!({"azure-pip-tags": "team=a"}), json!({})).await;
    world.address("shop").await;
    let address = only(&azure, "publicIPAddresses");
    let by_hand = json!({"tags": {"service": "billing", "team": "b"}, "properties": {"dnsSettings": {"domainNameLabel": "by-hand"}}});
    azure.cloud().put(text(&address["id"]), merged(address.clone(), by_hand));
    until("the repair", async || only(&azure, "publicIPAddresses")["tags"]["team"] == "a").await;
    let repaired = only(&azure, "publicIPAddresses");
    assert_eq!(
        (text(&repaired["tags"]["service"]), text(&repaired["properties"]["dnsSettings"]["domainNameLabel"])),
        ("billing", "by-hand")
    );

    for (annotations, label) in [(json!({"azure-dns-label-name": "ours"}), json!("ours")), (json!({}), Value::Null)] {
        world.balance("shop", annotations, json!({})).await;
        until("the label", async || {
            only(&azure, "publicIPAddresses")["properties"]["dnsSettings"]["domainNameLabel"] == label
        })
        .await;
    }
    delete_service(&world, "shop").await;
    assert_eq!(resource_counts(&azure), [0, 0, 0]);
}

#[tokio::test]
async fn an_address_is_deleted_only_after_its_frontend_and_no_write_races_another() {
    let (world, azure, _operator) = world_with_cloud(2).await;
    for service in ["a", "b", "c"] {
        world.balance(service, json!({}), json!({})).await;
    }
    let old = world.address("a").await;
    let ip = static_ip(&azure, azure::GROUP, "mine", json!({}))["properties"]["ipAddress"].clone();
    world.node(2).label(EXCLUDE, Some("")).await;
    world.balance("a", json!({BORROW: "mine"}), json!({})).await;
    until("the old address to go", async || {
        azure.cloud().all("publicIPAddresses").iter().all(|address| address["properties"]["ipAddress"] != old)
    })
    .await;
    until("the new one in the status", async || world.address("a").await == ip).await;
    for service in ["a", "b", "c"] {
        pool_becomes(&azure, &world.address(service).await, &["10.0.0.1"]).await;
    }
    assert!(azure.calls(|call| call.is_write() && call.status >= 400).is_empty());
    assert_eq!(azure.cloud().superseded, 0);
}

#[tokio::test]
async fn a_write_never_undoes_one_that_somebody_made_since_the_read() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    plain_service(&world, "first").await;
    // The new address hangs between the pass's read of the balancer and its write.
    azure.cloud().inject(|call| call.is("PUT", "publicIPAddresses").then_some(Effect::Hang));
    world.balance("second", json!({}), json!({})).await;
    until("the address", async || resource_counts(&azure)[0] == 2).await;
    let mut balancer = only(&azure, "loadBalancers");
    balancer["properties"]["probes"]
        .as_array_mut()
        .unwrap()
        .push(json!({"name": "theirs", "properties": {"protocol": "Tcp", "port": 22}}));
    azure.cloud().put(text(&balancer["id"]), balancer.clone());
    azure.cloud().heal();
    world.address("second").await;
    assert!(children(&only(&azure, "loadBalancers"), "probes").iter().any(|probe| probe["name"] == "theirs"));
}

#[tokio::test]
async fn a_deletion_or_a_change_of_type_while_no_controller_runs_still_cleans_up() {
    let (world, azure, operator) = world_with_cloud(1).await;
    for service in ["deleted", "retyped"] {
        plain_service(&world, service).await;
    }
    drop(operator);
    world.api.delete(&world.service_path("deleted")).await;
    world.api.patch(&world.service_path("retyped"), json!({"spec": {"type": "ClusterIP"}})).await;
    world.vacate_lease("cloud").await;
    let _operator = world.start_cloud_controller().await;
    until("the finalizers to go", async || {
        let retyped = world.api.get(&world.service_path("retyped")).await;
        retyped["metadata"]["finalizers"].is_null()
            && retyped["status"]["conditions"].is_null()
            && world.api.get(&world.service_path("deleted")).await.is_null()
    })
    .await;
    assert_eq!(resource_counts(&azure), [0, 0, 0]);
}

#[tokio::test]
async fn an_app_protocol_alone_does_not_make_a_probe_speak_http() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    world.balance("ingress", json!({}), json!({"ports": [{"port": 80, "appProtocol": "http"}]})).await;
    let ip = world.address("ingress").await;
    assert_eq!(azure.cloud().route_to(&ip, "Tcp", 80).unwrap().1["protocol"], "Tcp");
}

#[tokio::test]
async fn a_cordon_changes_nothing_the_pool_is_never_emptied_and_nodes_rejoin() {
    let (world, azure, _operator) = world_with_cloud(2).await;
    let ip = plain_service(&world, "shop").await;
    world.node(1).set_cordon(true).await;
    world.node(2).label(EXCLUDE, Some("true")).await;
    pool_becomes(&azure, &ip, &["10.0.0.1"]).await;
    world.node(1).label(EXCLUDE, Some("true")).await;
    until_full_sync(&azure).await;
    until_full_sync(&azure).await;
    assert_eq!(azure.cloud().route_to(&ip, "Tcp", 80).unwrap().2, ["10.0.0.1"]);
    world.node(1).label(EXCLUDE, None).await;
    world.node(2).label(EXCLUDE, Some("false")).await;
    pool_becomes(&azure, &ip, &["10.0.0.1", "10.0.0.2"]).await;
}

#[tokio::test]
async fn a_missing_right_to_join_an_address_is_named_and_takes_down_nothing() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    static_ip(&azure, azure::GROUP, "theirs", json!({}));
    azure.cloud().unjoinable.insert("theirs".into());
    world.balance("borrower", json!({BORROW: "theirs"}), json!({})).await;
    plain_service(&world, "other").await;
    held_by(&world, "borrower", "publicIPAddresses/join/action").await;

    azure.cloud().unjoinable.clear();
    let ip = world.address("borrower").await;
    azure.cloud().unjoinable.insert("theirs".into());
    world.balance("new", json!({}), json!({})).await;
    held_by(&world, "new", "publicIPAddresses/theirs").await;
    condition_says(&world, &format!("{PROVIDERS}/azure"), "Ready", "publicIPAddresses/theirs").await;
    assert!(azure.cloud().route_to(&ip, "Tcp", 80).is_some());
}

#[tokio::test]
async fn rules_that_another_tool_wiped_come_back_beside_its_own() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let ip = plain_service(&world, "shop").await;
    let theirs = json!({"name": "k8s-azure-lb_allow", "properties": {"priority": 500, "direction": "Inbound"}});
    let balancer = only(&azure, "loadBalancers");
    {
        let mut cloud = azure.cloud();
        cloud.put(
            &azure::id("networkSecurityGroups/nodes"),
            json!({"location": "westeurope", "properties": {"securityRules": [theirs]}}),
        );
        cloud.put(text(&balancer["id"]), Value::Null);
    }
    pool_becomes(&azure, &ip, &["10.0.0.1"]).await;
    until("the rule", async || azure.cloud().gates_to(&ip, "Tcp", 80) == ["Allow Internet"]).await;
    assert_eq!(resource_counts(&azure), [1, 1, 2]);
    assert!(azure.calls(|call| call.is("PUT", "networkSecurityGroups")).is_empty());
}

#[tokio::test]
async fn a_lock_is_reported_and_does_not_hold_up_a_new_service_of_the_same_name() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let old = plain_service(&world, "shop").await;
    let locked = text(&only(&azure, "publicIPAddresses")["name"]).to_owned();
    azure.cloud().locked.insert(locked);
    world.api.delete(&world.service_path("shop")).await;
    held_by(&world, "shop", "DeletePublicIPAddress: ScopeLocked").await;

    world.api.patch(&world.service_path("shop"), json!({"metadata": {"finalizers": null}})).await;
    assert_ne!(plain_service(&world, "shop").await, old);
    condition_says(&world, &format!("{PROVIDERS}/azure"), "Ready", "ScopeLocked").await;
    azure.cloud().locked.clear();
    until("the old address to go", async || resource_counts(&azure) == [1, 1, 1]).await;
}

#[tokio::test]
async fn a_status_that_somebody_cleared_is_written_again() {
    let world = world(1).await;
    let (_azure, _operator) = world.start_cloud(json!({})).await;
    let ip = plain_service(&world, "shop").await;
    let cleared = json!({"status": {"loadBalancer": {"ingress": null}, "conditions": null}});
    world.api.patch(&format!("{}/status", world.service_path("shop")), cleared).await;
    assert_eq!(world.address("shop").await, ip);
}

#[tokio::test]
async fn nodes_that_are_no_azure_machines_are_left_out_with_a_warning() {
    let (world, azure, _operator) = world_with_cloud(4).await;
    world.node(2).label("type", Some("virtual-kubelet")).await;
    world.api.patch(&world.node(3).path(), json!({"spec": {"providerID": "metal://rack-1"}})).await;
    let outside = json!({"status": {"addresses": [{"type": "InternalIP", "address": "192.168.0.4"}]}});
    world.api.patch(&format!("{}/status", world.node(4).path()), outside).await;
    pool_becomes(&azure, &plain_service(&world, "shop").await, &["10.0.0.1"]).await;
    for (node, why) in
        [("node-2", "virtual node"), ("node-3", "not an Azure machine"), ("node-4", "not in the virtual network")]
    {
        warning(&world, "Node", node, why).await;
    }
}
