//! What the cloud controller's account may read and write.

use crate::support::*;

const SECRETS: &str = "/api/v1/namespaces/keelson-system/secrets";

fn condition(kind: &str) -> Value {
    json!({"type": kind, "status": "True", "reason": "Test", "message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"})
}

#[tokio::test]
async fn the_controllers_token_changes_only_its_finalizers_and_annotations_and_reads_no_other_secrets() {
    let world = world(1).await;
    world.balance("shop", json!({}), json!({})).await;
    let controller = Api::connect(&world.account("cloud").await).await;
    for (path, patch) in [
        (world.service_path("shop"), json!({"spec": {"selector": {"app": "mine"}}})),
        (world.service_path("shop"), json!({"metadata": {"finalizers": ["example.com/x"]}})),
        (world.service_path("shop/status"), json!({"metadata": {"annotations": {"example.com/x": "y"}}})),
        (world.node(1).path(), json!({"spec": {"unschedulable": true}})),
        (world.node(1).path(), json!({"metadata": {"annotations": {"keelson.dev/hold": "true"}}})),
    ] {
        assert_says(&controller.try_patch(&path, patch).await.unwrap_err().message, &["the cloud controller may"]);
    }
    let named = |secret: &str| format!("{SECRETS}?fieldSelector=metadata.name%3D{secret}");
    controller.try_get(&named("azure-config")).await.unwrap();
    for path in ["/api/v1/namespaces/kube-system/secrets", SECRETS, &named("keelson-admission-tls")] {
        assert_eq!(controller.try_get(path).await.unwrap_err().code, 403, "{path}");
    }
    let rendered = world.plane().kubectl(&["kustomize", "deploy/components/cloud"]).unwrap();
    assert!(!rendered.contains("kube-system"));
}

#[tokio::test]
async fn the_controllers_token_writes_the_status_of_its_own_services_only() {
    let world = world(1).await;
    let controller = Api::connect(&world.account("cloud").await).await;
    let write = async |path: &str, patch: &Value| controller.try_patch(&world.service_path(path), patch.clone()).await;
    let refusal = async |path: &str, patch: &Value| write(path, patch).await.unwrap_err().message;
    let address = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
    let finalizer = json!({"metadata": {"finalizers": ["balancer.keelson.dev/azure"]}});
    let ready = json!({"status": {"conditions": [condition("LoadBalancerReady")]}});

    for (service, class) in [("stock", Value::Null), ("other", json!("example.com/balancer"))] {
        world.balance(service, json!({}), json!({"loadBalancerClass": class})).await;
        let status = format!("{service}/status");
        assert_says(&refusal(&status, &address).await, &["may write the address only"]);
        assert_says(&refusal(&status, &ready).await, &["only on its own Services"]);
        for path in [service, &status] {
            assert_says(&refusal(path, &finalizer).await, &["may add a finalizer only"]);
        }

        // As if it had been Keelson's, and its load balancer were still to be deleted.
        world.api.patch(&world.service_path(service), finalizer.clone()).await;
        assert_says(&refusal(&status, &address).await, &["may write the address only"]);
        world.api.patch(&world.service_path(&status), address.clone()).await;
        let cleared = json!({"status": {"loadBalancer": {"ingress": null}}});
        assert_says(&refusal(&status, &cleared).await, &["may write the address only"]);
        write(&status, &ready).await.unwrap();
        write(service, &json!({"metadata": {"finalizers": null}})).await.unwrap();
    }

    world.balance("own", json!({}), json!({})).await;
    write("own/status", &merged(address, ready)).await.unwrap();
    let foreign = json!({"status": {"conditions": [condition("Theirs")]}});
    assert_says(&refusal("own/status", &foreign).await, &["only the condition LoadBalancerReady"]);
}

#[tokio::test]
async fn a_secret_of_another_name_is_read_after_the_commands_in_the_message() {
    let (world, azure, _operator) = world_with_cloud(1).await;
    let ip = plain_service(&world, "served").await;
    let secret = format!("azure-{}", world.namespace);
    let metadata = json!({"name": secret, "namespace": "keelson-system"});
    let data = json!({"azure.json": azure.config().to_string()});
    world.api.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})).await;
    world.use_azure(&azure, json!({"azure": {"configSecret": secret}})).await;

    let cause =
        format!("InvalidCloudConfiguration: the cloud controller may not read the Secret keelson-system/{secret}");
    let ready = condition_says(&world, &format!("{PROVIDERS}/azure"), "Ready", &cause).await;
    world.balance("new", json!({}), json!({})).await;
    held_by(&world, "new", &cause).await;
    assert_eq!(world.address("served").await, ip);

    for command in text(&ready["message"]).split('`').filter_map(|part| part.strip_prefix("kubectl ")) {
        world.plane().kubectl(&Vec::from_iter(command.split(' '))).unwrap();
    }
    world.address("new").await;
    let role = format!("keelson-cloud-{secret}");
    world.plane().kubectl(&["-n", "keelson-system", "delete", "role,rolebinding", &role]).unwrap();
    world.api.delete(&format!("{SECRETS}/{secret}")).await;
}
