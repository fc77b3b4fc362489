//! What a turn leaves for an auditor, and tells other controllers meanwhile.

use crate::support::*;

async fn conditions_become(world: &World, expected: &[&str]) {
    until(&format!("the conditions {expected:?}"), async || {
        let node = world.node(1).node().await;
        let others = items(&node["status"]["conditions"]).iter().filter(|it| it["type"] != "Ready");
        let mut found = Vec::from_iter(others.map(|it| format!("{}={}", text(&it["type"]), text(&it["status"]))));
        found.sort();
        found == expected
    })
    .await;
}

#[tokio::test]
async fn history_says_who_asked_for_what_and_which_kernel_ran() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).install_kernel(7);
    keelson(&world, &["reboot", "node-1", "--reason", "=cmd(), \"urgent\"", "--wait"]).await;
    world.node(2).need_reboot();
    let request = world.reaches("node-2", "Succeeded").await;
    world.plane().kubectl(&["wait", "--for=condition=Ready", "nodereboot", name(&request)]).unwrap();

    let records: Value = serde_json::from_str(&keelson(&world, &["history", "-o", "json"]).await).unwrap();
    let askers = Vec::from_iter(items(&records).iter().map(|it| text(&it["requestedBy"])));
    assert_eq!(askers, ["admin", "system:serviceaccount:keelson-system:keelson-reboot"]);
    let phases = Vec::from_iter(items(&records[0]["phases"]).iter().map(|it| text(&it["phase"])));
    assert_eq!(phases, ["Pending", "Draining", "Rebooting", "Recovering", "Succeeded"]);
    let table = keelson(&world, &["history", "node-1", "--since=1h"]).await;
    assert_says(&table, &["0 -> 7", "admin", "Succeeded"]);
    assert_eq!(table.lines().count(), 2);
    assert_says(&keelson(&world, &["history", "-o", "csv"]).await, &["kernelBefore", r#","'=cmd(), ""urgent""","#]);
    assert_eq!(keelson(&world, &["history", "--since=2200-01-01", "-o", "json"]).await.trim(), "[]");
}

#[tokio::test]
async fn nobody_can_ask_in_another_name_or_change_who_asked() {
    let world = world(1).await;
    let request = |user: &str| {
        let spec = json!({"nodeName": "node-1", "requestedBy": user});
        json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "NodeReboot", "metadata": {"name": "r"}, "spec": spec})
    };
    assert_says(&world.api.try_create(REQUESTS, request("somebody")).await.unwrap_err().message, &["own name, admin"]);
    world.api.try_create(REQUESTS, request("admin")).await.unwrap();
    let as_other = |patch: Value| {
        let flags = ["--as=other", "--as-group=system:masters", "--type=merge", &format!("--patch={patch}")];
        world.plane().kubectl(&[&["patch", "nodereboot", "r"], &flags[..]].concat())
    };
    for change in [json!({"requestedBy": "somebody"}), json!({"requestedBy": null}), json!({"ignore": ["freeze"]})] {
        assert_says(&as_other(json!({"spec": change})).unwrap_err().to_string(), &["keelson-requesters"]);
    }
    as_other(json!({"metadata": {"labels": {"keelson.dev/automatic": "true"}}})).unwrap_err();
    as_other(json!({"spec": {"ignore": ["freeze"], "requestedBy": "other"}})).unwrap();

    let _operator = world.start_operator().await;
    world.reaches("node-1", "Succeeded").await;
    let late = world.api.try_patch(&format!("{REQUESTS}/r"), json!({"spec": {"requestedBy": "admin"}})).await;
    assert_says(&late.unwrap_err().message, &["has ended"]);
}

#[tokio::test]
async fn a_node_has_the_conditions_of_its_turn_and_none_afterwards() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.pod("slow", "node-1", json!({})).await;
    world.linger_pods("slow", true);
    keelson(&world, &["drain", "node-1"]).await;
    let (planned, in_progress) = ("MaintenancePlanned=True", "MaintenanceInProgress=True");
    conditions_become(&world, &["DrainInProgress=True", "Drained=False", in_progress, planned]).await;
    world.linger_pods("slow", false);
    conditions_become(&world, &["DrainInProgress=False", "Drained=True", in_progress, planned]).await;
    keelson(&world, &["release", "node-1"]).await;
    conditions_become(&world, &[]).await;
}
