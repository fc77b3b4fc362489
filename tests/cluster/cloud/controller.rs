//! What a Service gets from the cloud controller, against the simulated Azure.

use keelson_testbed::azure::Polling;

use crate::support::*;

const EXCLUDE: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
const INTERNAL: &str = "azure-load-balancer-internal";

#[tokio::test]
async fn a_service_gets_a_balancer_costs_no_write_at_rest_and_leaves_nothing_behind() {
    let (world, azure, operator) = world_with_cloud(2).await;
    let ports = json!([{"name": "web", "port": 80}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
    let service = world
        .balance(
            "shop",
            json!({"azure-load-balancer-tcp-idle-timeout": "30"}),
            json!({"ports": ports, "sessionAffinity": "ClientIP"}),
        )
        .await;
    let ip = world.address("shop").await;

    let (rule, probe, pool) = azure.cloud().route_to(&ip, "Tcp", 80).unwrap();
    assert_eq!((&rule["loadDistribution"], &rule["idleTimeoutInMinutes"]), (&json!("SourceIP"), &json!(30)));
    assert_eq!((&probe["protocol"], &probe["port"]), (&json!("Tcp"), &service["spec"]["ports"][0]["nodePort"]));
    assert_eq!(pool, ["10.0.0.1", "10.0.0.2"]);
    assert_eq!(azure.cloud().route_to(&ip, "Udp", 53).unwrap().1["port"], 10256);
    assert_eq!(azure.cloud().gates_to(&ip, "Udp", 53), ["Allow Internet"]);
    world.event("Service", "shop", "EnsuredLoadBalancer").await;
    assert_eq!(operator.metric("keelson_load_balancers{state=\"ready\"}"), Some(1.0));

    until_full_sync(&azure).await;
    let writes = || {
        let is_write = |call: &&Value| {
            matches!(text(&call["verb"]), "patch" | "create") && call["objectRef"]["resource"] != "leases"
        };
        (azure.calls(azure::Call::is_write).len(), world.audit().iter().filter(is_write).count())
    };
    let at_rest = writes();
    until_full_sync(&azure).await;
    assert_eq!(writes(), at_rest);

    delete_service(&world, "shop").await;
    assert_eq!(resource_counts(&azure), [0, 0, 0]);
    world.event("Service", "shop", "DeletedLoadBalancer").await;
    assert_eq!(
        reasons(&world, "Service", "shop").await,
        ["EnsuringLoadBalancer", "EnsuredLoadBalancer", "DeletingLoadBalancer", "DeletedLoadBalancer"]
    );
}

#[tokio::test]
async fn nothing_is_made_for_a_service_until_it_has_the_finalizer() {
    let (world, azure) = (world(1).await, Azure::start(None).await);
    world.set_azure_config(azure.config()).await;
    world.use_azure(&azure, json!({})).await;
    let proxy = Proxy::start(&world, &world.account("cloud").await).await;
    proxy.refuse(
        |call| call.body.contains("balancer.keelson.dev/azure"),
        json!({"kind": "Status", "status": "Failure", "code": 500, "message": "etcd is full"}),
    );
    let _operator = world.spawn_operator("cloud", &proxy.kubeconfig, &[]);
    world.balance("shop", json!({}), json!({})).await;
    held_by(&world, "shop", "etcd is full").await;
    condition_says(&world, &format!("{PROVIDERS}/azure"), "Ready", "SignedIn").await;
    assert!(azure.calls(azure::Call::is_write).is_empty());
    proxy.heal();
    world.address("shop").await;
}

#[tokio::test]
async fn local_policy_source_ranges_and_probe_paths_reach_the_cloud() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let ranges = json!(["192.0.2.0/24", "192.0.2.128/25", "198.51.100.7/32"]);
    let spec = json!({"externalTrafficPolicy": "Local", "loadBalancerSourceRanges": ranges});
    let service = world.balance("shop", json!({"azure-allowed-service-tags": "AzureFrontDoor.Backend"}), spec).await;
    let ip = world.address("shop").await;
    let probe = azure.cloud().route_to(&ip, "Tcp", 80).unwrap().1;
    assert_eq!((&probe["port"], text(&probe["requestPath"])), (&service["spec"]["healthCheckNodePort"], "/healthz"));
    assert_eq!(
        azure.cloud().gates_to(&ip, "Tcp", 80),
        ["Allow 192.0.2.0/24,198.51.100.7/32", "Allow AzureFrontDoor.Backend"]
    );

    world
        .balance(
            "shop",
            json!({"azure-load-balancer-health-probe-request-path": "/ready"}),
            json!({"externalTrafficPolicy": "Cluster", "ports": [{"port": 80, "appProtocol": "http"}]}),
        )
        .await;
    until("the wider rule", async || azure.cloud().gates_to(&ip, "Tcp", 80) == ["Allow Internet"]).await;
    assert_eq!(azure.cloud().route_to(&ip, "Tcp", 80).unwrap().1["requestPath"], "/ready");
    assert_eq!(children(&azure.cloud().all("loadBalancers")[0], "probes").len(), 1);
}

#[tokio::test]
async fn service_tags_beside_source_ranges_are_served_with_one_warning() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let tags = json!({"azure-allowed-service-tags": "AzureFrontDoor.Backend"});
    world.balance("field", tags.clone(), json!({"loadBalancerSourceRanges": ["192.0.2.0/24"]})).await;
    world.balance("annotated", merged(tags, json!({"azure-allowed-ip-ranges": "192.0.2.0/24"})), json!({})).await;
    for service in ["field", "annotated"] {
        let ip = world.address(service).await;
        assert_eq!(azure.cloud().gates_to(&ip, "Tcp", 80), ["Allow 192.0.2.0/24", "Allow AzureFrontDoor.Backend"]);
    }
    until_full_sync(&azure).await;
    let event = warning(&world, "Service", "field", "ConflictConfiguration").await;
    assert_says(text(&event["message"]), &["kube-proxy drops", "azure-allowed-ip-ranges"]);
    assert!(event["count"].as_u64().unwrap_or(1) == 1 && event["series"].is_null(), "{event}");
    assert!(world.events("Service", "annotated").await.iter().all(|event| event["type"] == "Normal"));
}

#[tokio::test]
async fn an_internal_service_is_never_public_and_can_pin_its_address() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let annotations = json!({INTERNAL: "true", "azure-load-balancer-internal-subnet": "private"});
    world.balance("db", annotations.clone(), json!({})).await;
    let ip = world.address("db").await;
    assert!(ip.starts_with("10.") && azure.calls(|call| call.is("PUT", "publicIPAddresses")).is_empty());
    pool_becomes(&azure, &ip, &["10.0.0.1"]).await;

    world.balance("db", annotations, json!({"loadBalancerIP": ip, "loadBalancerSourceRanges": ["10.9.0.0/16"]})).await;
    until("the rules", async || azure.cloud().gates_to(&ip, "Tcp", 80) == ["Allow 10.9.0.0/16", "Deny *"]).await;
    assert_eq!(world.address("db").await, ip);
}

#[tokio::test]
async fn a_service_that_changes_sides_keeps_the_old_one_until_the_new_one_works() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let public = plain_service(&world, "shop").await;
    world.balance("shop", json!({INTERNAL: "true", "azure-load-balancer-internal-subnet": "absent"}), json!({})).await;
    held_by(&world, "shop", "MissingJsonReferenceId").await;
    until_full_sync(&azure).await;
    assert!(azure.cloud().route_to(&public, "Tcp", 80).is_some());
    assert_eq!(resource_counts(&azure), [1, 1, 1]);

    world.balance("shop", json!({INTERNAL: "true"}), json!({})).await;
    assert!(world.address("shop").await.starts_with("10."));
    until("the public side to go", async || resource_counts(&azure) == [0, 1, 0]).await;
}

#[tokio::test]
async fn what_is_not_supported_is_refused_and_changes_nothing() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    world.balance("new", json!({"azure-load-balancer-internl": "true"}), json!({})).await;
    held_by(&world, "new", "did you mean azure-load-balancer-internal?").await;
    world.balance("sctp", json!({}), json!({"ports": [{"port": 9, "protocol": "SCTP"}]})).await;
    assert_eq!(held_by(&world, "sctp", "SCTP").await["reason"], "UnsupportedConfiguration");
    assert!(azure.calls(azure::Call::is_write).is_empty());

    let ip = plain_service(&world, "old").await;
    world.balance("old", json!({"azure-pls-create": "true"}), json!({"ports": [{"port": 81}]})).await;
    held_by(&world, "old", "azure-pls-create").await;
    until_full_sync(&azure).await;
    assert!(azure.cloud().route_to(&ip, "Tcp", 80).is_some());
    for service in ["new", "sctp", "old"] {
        delete_service(&world, service).await;
    }
    assert_eq!(resource_counts(&azure), [0, 0, 0]);
}

#[tokio::test]
async fn backends_follow_the_selector_and_a_turn_is_acknowledged_only_once_the_cloud_confirms() {
    let world = world(3).await;
    let (azure, _operator) = world
        .start_cloud(json!({"nodeSelector": {"matchExpressions": [{"key": "gpu", "operator": "DoesNotExist"}]}}))
        .await;
    let ip = plain_service(&world, "shop").await;
    world.node(3).label("gpu", Some("yes")).await;
    pool_becomes(&azure, &ip, &["10.0.0.1", "10.0.0.2"]).await;
    assert_says(&world.event("Service", "shop", "UpdatedLoadBalancer").await, &["2 nodes"]);

    azure.cloud().refuse("PUT", "backendAddressPools", Reply::error(500, "InternalServerError", "Not now."));
    let marks = json!({"metadata": {"labels": {EXCLUDE: ""}, "annotations": {"keelson.dev/turn": "turn-1"}}});
    world.api.patch(&world.node(1).path(), marks).await;
    let answer = async || world.node(1).node().await["metadata"]["annotations"]["balancer.keelson.dev/azure"].clone();
    warning(&world, "Service", "shop", "CreateOrUpdateBackendPool: InternalServerError").await;
    assert!(answer().await.is_null());
    assert_eq!(world.address("shop").await, ip);

    azure.cloud().heal();
    until("the answer", async || answer().await == "turn-1").await;
    assert_eq!(azure.cloud().route_to(&ip, "Tcp", 80).unwrap().2, ["10.0.0.2"]);
    world.node(1).label(EXCLUDE, None).await;
    until("the answer to go", async || answer().await.is_null()).await;
    assert_eq!(azure.cloud().route_to(&ip, "Tcp", 80).unwrap().2.len(), 2);
}

#[tokio::test]
async fn every_way_of_polling_and_paging_is_followed() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    for (name, polling) in [("a", Polling::Location), ("b", Polling::ProvisioningState), ("c", Polling::AsyncOperation)]
    {
        {
            let mut cloud = azure.cloud();
            (cloud.polling, cloud.page_size, cloud.operation_time) =
                (polling, 1, std::time::Duration::from_millis(200));
        }
        let ip = plain_service(&world, name).await;
        assert_eq!(azure.cloud().gates_to(&ip, "Tcp", 80).len(), 1);
        plain_service(&world, "passing").await;
        delete_service(&world, "passing").await;
    }
    assert_eq!((resource_counts(&azure), azure.cloud().superseded), ([3, 1, 3], 0));
    assert!(azure.calls(|call| call.status >= 400 && call.status != 404).is_empty());
}

#[tokio::test]
async fn orphans_are_swept_but_never_because_of_a_stale_cache() {
    let (world, azure, first) = world_with_cloud(1).await;
    let theirs = json!({"tags": {"keelson-owner": "another-cluster/azure", "keelson-service-uid": "0"}});
    static_ip(&azure, "elsewhere", "theirs", theirs);
    world.balance("orphan", json!({"azure-load-balancer-resource-group": "elsewhere"}), json!({})).await;
    world.address("orphan").await;

    let proxy = Proxy::start(&world, &world.account("cloud").await).await;
    let standby = world.spawn_operator("cloud", &proxy.kubeconfig, &[]);
    until("the standby's caches", async || standby.is_ready()).await;
    proxy.freeze_watches("/services");
    let ip = plain_service(&world, "unseen").await;
    first.process.signal(Signal::TERM);
    until("the takeover", async || standby.leads()).await;
    until_full_sync(&azure).await;
    assert!(azure.cloud().route_to(&ip, "Tcp", 80).is_some());
    drop(standby);

    world.api.patch(&world.service_path("orphan"), json!({"metadata": {"finalizers": null}})).await;
    world.api.delete(&world.service_path("orphan")).await;
    world.vacate_lease("cloud").await;
    let _operator = world.start_cloud_controller().await;
    until("the sweep", async || resource_counts(&azure) == [2, 1, 1]).await;
    assert!(azure.cloud().all("publicIPAddresses").iter().any(|address| address["name"] == "theirs"));
}

#[tokio::test]
async fn a_provider_outlives_its_services_and_does_not_move_under_them() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let (ip, provider) = (plain_service(&world, "shop").await, format!("{PROVIDERS}/azure"));
    azure.cloud().add_group("other");
    world.set_azure_config(merged(azure.config(), json!({"resourceGroup": "other"}))).await;
    condition_says(&world, &provider, "Ready", "now points away").await;
    assert_eq!((resource_counts(&azure), world.address("shop").await), ([1, 1, 1], ip));
    world.set_azure_config(azure.config()).await;

    world.api.delete(&provider).await;
    world.balance("late", json!({}), json!({})).await;
    held_by(&world, "late", "is being deleted").await;
    delete_service(&world, "shop").await;
    assert_eq!(resource_counts(&azure), [0, 0, 0]);
    held_by(&world, "late", "there is no CloudProvider named azure").await;
}

#[tokio::test]
async fn cleanup_removes_the_finalizers_of_services_and_leaves_them_serving() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let ip = plain_service(&world, "shop").await;
    assert_says(&keelson(&world, &["cleanup", "--dry-run"]).await, &["service/shop", "would remove"]);
    assert_says(&keelson(&world, &["cleanup"]).await, &["stays in the cloud"]);
    condition_says(&world, &format!("{PROVIDERS}/azure"), "Ready", "paused").await;
    for path in [world.service_path("shop"), format!("{PROVIDERS}/azure")] {
        assert!(world.api.get(&path).await["metadata"]["finalizers"].is_null());
    }
    assert!(azure.cloud().route_to(&ip, "Tcp", 80).is_some());
}

#[tokio::test]
async fn a_service_keeps_its_address_and_its_label_through_what_others_change() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let labelled = json!({"azure-dns-label-name": "shop", "azure-pip-tags": "Env=a,env=b"});
    world.balance("shop", labelled, json!({})).await;
    let ip = world.address("shop").await;
    let mut address = azure.cloud().all("publicIPAddresses").remove(0);
    address["tags"] = json!({});
    azure.cloud().put(text(&address["id"]), address.clone());
    until("the tags", async || azure.cloud().all("publicIPAddresses")[0]["tags"]["keelson-owner"].is_string()).await;

    azure.cloud().add_group("other");
    let groups =
        ["loadBalancerResourceGroup", "securityGroupResourceGroup", "vnetResourceGroup"].map(|key| (key, azure::GROUP));
    world
        .set_azure_config(merged(azure.config(), merged(Value::from_iter(groups), json!({"resourceGroup": "other"}))))
        .await;
    until("the new group to be read", async || !azure.calls(|call| call.path.contains("/other/")).is_empty()).await;
    let writes = azure.calls(azure::Call::is_write).len();
    until_full_sync(&azure).await;
    assert_eq!((world.address("shop").await, azure.calls(azure::Call::is_write).len()), (ip, writes));

    let mine = static_ip(&azure, "other", "mine", json!({}));
    world.balance("shop", json!({"azure-dns-label-name": "shop", "azure-pip-name": "mine"}), json!({})).await;
    until("the move", async || {
        world.address("shop").await == mine["properties"]["ipAddress"] && resource_counts(&azure) == [1, 1, 1]
    })
    .await;
    assert_eq!(azure.cloud().all("publicIPAddresses")[0]["properties"]["dnsSettings"]["domainNameLabel"], "shop");
}

#[tokio::test]
async fn an_edit_of_one_service_never_moves_another_that_shares_its_internal_address() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    world.balance("first", json!({INTERNAL: "true"}), json!({})).await;
    let ip = world.address("first").await;
    let is_routed = |port| azure.cloud().route_to(&ip, "Tcp", port).is_some();
    for (service, spec, port) in [
        ("first", json!({"loadBalancerIP": ip}), 81),
        ("second", json!({"loadBalancerIP": ip}), 82),
        ("first", json!({}), 83),
    ] {
        world.balance(service, json!({INTERNAL: "true"}), merged(spec, json!({"ports": [{"port": port}]}))).await;
        until("the port", async || is_routed(port)).await;
    }
    world
        .balance("first", json!({INTERNAL: "true", "azure-load-balancer-internal-subnet": "private"}), json!({}))
        .await;
    until("the move", async || world.address("first").await != ip).await;
    assert!(is_routed(82) && azure.calls(|call| call.status == 400).is_empty());
}
