//! Objects that the API server stores, and that are beyond what a library reads.

use crate::support::*;

#[tokio::test]
async fn a_freeze_until_the_year_9999_holds_the_node_and_says_so() {
    let freeze = |until: &str| json!({"freezes": [{"from": "2020-01-01T00:00:00Z", "until": until}]});
    let (world, _operator) = world_with_policy(2, freeze("9999-12-31T23:59:59Z")).await;
    keelson(&world, &["reboot", "node-1"]).await;
    says(&world, "node-1", "in a freeze with no end").await;
    assert_says(&keelson(&world, &["status"]).await, &["with no end"]);
    assert!(matches!(world.keelson(&["plan"]).await.code, 0 | 1));

    world.policy("all", freeze("9999-12-30T21:59:59Z")).await;
    says(&world, "node-1", "until 9999-12-30T21:59:59Z").await;
    keelson(&world, &["status"]).await;
    assert!(matches!(world.keelson(&["plan"]).await.code, 0 | 1));
    keelson(&world, &["reboot", "node-2", "--ignore", "freeze", "--wait"]).await;
    assert_rebooted_once(&world, [2]);
}

#[tokio::test]
async fn a_bundle_nested_500_deep_is_stalled_and_stops_no_command() {
    let (world, tenant) = world_with_tenant().await;
    let _operator = world.start_bundle_controller().await;
    let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "kept"}});
    let path = tenant.bundle("deep", json!({"resources": [map], "deletionPolicy": "Delete"})).await;
    tenant.reaches("deep", "Ready").await;

    let nested = format!("{}1{}", r#"{"a":"#.repeat(500), "}".repeat(500));
    let spec = json!({"resources": [merged(map.clone(), json!({"x": "NESTED"}))], "deletionPolicy": "Delete"});
    world.api.apply_text(&path, &tenant.manifest("deep", spec).to_string().replace("\"NESTED\"", &nested)).await;
    let refusal = ["spec.resources[0]", "nests deeper than the limit of 100 levels"];
    assert_says(text(&warning(&world, "Bundle", "deep", "nests deeper").await["message"]), &refusal);
    let waited = run(&world, &tenant, &["wait", "bundle/deep"], 1).await;
    assert!(waited.contains("nests deeper") && !waited.contains("deleted"), "{waited}");
    assert_says(&run(&world, &tenant, &["sets"], 0).await, &["deep"]);
    assert!(live(&world, &map).await.is_object());

    world.api.delete(&path).await;
    until("the Bundle to go", async || world.api.get(&path).await.is_null()).await;
    assert!(live(&world, &map).await.is_null());
}
