//! `keelson plan --surge-only`.

use super::support::*;

#[tokio::test]
async fn with_the_role_view_it_says_what_a_drain_takes_down_and_what_surge_then_saves() {
    let world = surge_world(2).await;
    world.deploy("lone", 1, on_node("node-1")).await;
    world.deploy("guarded", 1, on_node("node-1")).await;
    world.budget("guarded", "guarded", json!({"maxUnavailable": 0})).await;
    world.deploy("recreate", 1, merged(on_node("node-1"), json!({"spec": {"strategy": {"type": "Recreate"}}}))).await;
    world.deploy("spread", 2, apart("spread", &["node-1"])).await;
    world.workload("StatefulSet", "db", 1, preferring("node-1")).await;
    world.workload("DaemonSet", "logs", 2, json!({})).await;
    world.pod("bare", "node-1", json!({})).await;
    until("the budget to count its pod", async || {
        let path = format!("/apis/policy/v1/namespaces/{}/poddisruptionbudgets/guarded", world.namespace);
        world.api.get(&path).await["status"]["currentHealthy"] == 1
    })
    .await;

    let (namespace, viewer) = (&world.namespace, world.add_account(&world.namespace, "viewer").await);
    let account = format!("--serviceaccount={namespace}:viewer");
    world.plane().kubectl(&["create", "rolebinding", "view", "-n", namespace, "--clusterrole=view", &account]).unwrap();
    let may_list = json!({"namespace": namespace, "group": "apps", "resource": "deployments", "verb": "list"});
    world.await_right(&format!("{namespace}:viewer"), may_list).await;
    let refused = world.keelson_as(&viewer, &["plan", "--surge-only"]).await;
    assert!(refused.code == 1 && refused.stderr.contains("pass -n"), "{refused:?}");

    let output = world.keelson_as(&viewer, &["plan", "--surge-only", "-n", namespace, "-o", "json"]).await;
    let plan: Value = serde_json::from_str(&output.stdout).unwrap();
    let workloads = items(&plan["workloads"]);
    let rows =
        workloads.iter().map(|it| json!([it["name"], it["today"], it["savedBySurge"], it["change"].is_string()]));
    let expected = json!([
        ["guarded", "Blocks", true, false],
        ["lone", "Down", true, false],
        ["recreate", "Down", false, true],
        ["bare", "Lost", false, true],
        ["db", "Down", false, true],
    ]);
    assert_eq!(Value::from_iter(rows), expected);
    assert_says(&keelson(&world, &["plan", "--surge-only", "-n", namespace]).await, &["5 workloads. Surge saves 2."]);
    assert_says(
        &keelson(&world, &["plan", "--surge-only", "node-1", "node-2"]).await,
        &["deployment/spread", "no other node"],
    );

    let _controller = world.start_surge_controller(&[]).await;
    for app in ["guarded", "lone", "recreate"] {
        world.stall_pods(app, true);
        let answer = evict(&world, &world.pods(app).await[0]).await;
        if app == "recreate" { drop(answer.unwrap()) } else { assert_held(answer) }
    }
}
