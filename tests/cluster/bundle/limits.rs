//! One Bundle is refused past its limits, and the others go on.

use super::{controller::controlled, support::*};
use crate::support::*;

async fn source(world: &World, name: &str, objects: impl Iterator<Item = Value>) -> Value {
    let list = json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)}).to_string();
    let path = format!("/api/v1/namespaces/{}/configmaps", world.namespace);
    world.api.try_create(&path, config_map(name, &list)).await.unwrap();
    json!({"configMap": name})
}

#[tokio::test]
async fn a_rule_that_costs_too_much_stalls_its_own_bundle_alone() {
    let (_world, tenant, _controller) = controlled().await;
    let list = json!(Vec::from_iter(0..100));
    let rule = json!({"group": "", "kind": "ConfigMap", "ready": format!("{list}.all(a, {list}.all(b, {list}.all(c, a + b + c >= 0)))")});
    tenant.bundle("costly", json!({"resources": [config_map("costly", "")], "readinessRules": [rule]})).await;
    tenant.bundle("calm", json!({"resources": [config_map("calm", "")]})).await;
    assert_says(&tenant.reaches("costly", "InvalidRule").await, &["ConfigMap costly", "spec.readinessRules[0]"]);
    tenant.reaches("calm", "Ready").await;
}

#[tokio::test]
async fn a_bundle_too_large_for_an_ordinary_run_is_applied_in_its_turn() {
    let (world, tenant, _controller) = controlled().await;
    let mut sources = Vec::new();
    for index in 0..3 {
        sources.push(
            source(
                &world,
                &format!("source-{index}"),
                [config_map(&format!("big-{index}"), &"x".repeat(900_000))].into_iter(),
            )
            .await,
        );
    }
    tenant.bundle("big", json!({"sources": sources})).await;
    assert_eq!(tenant.reaches("big", "Ready").await, "3 objects ready");
    world.api.delete(&path_in(&world, &config_map("big-1", ""))).await;
    until("the repair", async || exists(&world, &config_map("big-1", "")).await).await;
}

#[tokio::test]
async fn a_set_of_3400_objects_with_long_messages_gets_its_status() {
    let (mut world, tenant, _controller) = controlled().await;
    world.discard_plane_afterwards();
    let source =
        source(&world, "source", (0..3400).map(|index| config_map(&format!("settings-of-service-{index}"), ""))).await;
    let rule = json!({"group": "", "kind": "ConfigMap", "ready": format!("self.data.key == '{}'", "x".repeat(300))});
    let path = tenant.bundle("many", json!({"sources": [source], "readinessRules": [rule]})).await;
    world.event("Bundle", "many", "Applied").await;
    assert_says(&tenant.reaches("many", "Progressing").await, &["and 3399 more"]);
    let inventory = world.api.get(&path).await["status"]["inventory"].take();
    assert_eq!(
        items(&inventory).iter().filter(|entry| entry["state"] == "Progressing" && entry["uid"].is_string()).count(),
        3400
    );
}

#[tokio::test]
async fn a_bundle_is_not_ready_for_a_source_that_it_has_not_applied() {
    let (world, tenant, controller) = controlled().await;
    tenant
        .bundle("shop", json!({"sources": [source(&world, "source", [config_map("a", "1")].into_iter()).await]}))
        .await;
    tenant.reaches("shop", "Ready").await;
    drop(controller);
    world
        .api
        .patch(&path_in(&world, &config_map("source", "")), json!({"data": {"key": config_map("a", "2").to_string()}}))
        .await;
    let waiting = world.spawn(&tenant.kubeconfig, &["wait", "bundle/shop", "-n", &world.namespace]);
    waiting.logged("a source has changed").await;
    world.vacate_lease("bundle").await;
    let _controller = world.start_bundle_controller().await;
    ends_with(&waiting, 0).await;
    assert_eq!(live(&world, &config_map("a", "")).await["data"]["key"], "2");
}
