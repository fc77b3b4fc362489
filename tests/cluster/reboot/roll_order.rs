//! `after`, `canary` and `maxUptime`.

use crate::support::*;

fn seconds_between(earlier: &Value, later: &Value) -> i64 {
    let time = |request: &Value, field: &str| text(&request["status"][field]).parse::<jiff::Timestamp>().unwrap();
    time(later, "startedAt").duration_since(time(earlier, "finishedAt")).as_secs()
}

#[tokio::test]
async fn production_waits_for_staging_and_for_a_correct_after() {
    let world = world(2).await;
    let _operator = world.start_operator().await;
    let of_node = |node: &str, after: Value| json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": node}}, "after": after});
    world.node(2).boot_by_hand();
    for machine in &world.machines {
        machine.need_reboot();
        machine.reported("Required").await;
    }
    world.policy("production", of_node("node-1", json!([{"policy": "staging", "for": "3s"}]))).await;
    assert_says(text(&policy_reaches(&world, "production", "Stalled").await["message"]), &["after", "staging"]);
    world.policy("staging", of_node("node-2", json!([{"policy": "production"}]))).await;
    assert_says(text(&policy_reaches(&world, "staging", "Stalled").await["message"]), &["production", "cycle"]);

    world.policy("staging", of_node("node-2", json!([]))).await;
    world.node(2).ordered(1).await;
    assert_says(message(&world.reaches("node-1", "WaitingForPolicy").await), &["staging", "nodes left"]);
    world.node(2).boot(true).await;
    let (first, second) = (world.reaches("node-2", "Succeeded").await, world.reaches("node-1", "Succeeded").await);
    assert!(seconds_between(&first, &second) >= 3);
}

#[tokio::test]
async fn the_canary_goes_alone_and_the_gates_must_be_open_after_its_soak() {
    let world = world(4).await;
    let resource = json!({"apiVersion": "apps/v1", "kind": "Deployment", "namespace": world.namespace, "selector": {}, "allowEmpty": true});
    let gates = json!([{"name": "apps", "resource": resource}]);
    world
        .policy("all", json!({"maxConcurrent": 3, "maxUnavailable": 3, "canary": {"soak": "3s"}, "gates": gates}))
        .await;
    let operator = world.start_operator().await;
    world.upgrade("apt", json!({})).await;
    let pod = world.job_pod("install").await;
    world.stall_pods("bad", true);
    let bad = path_of(
        &world.api.apply(merged(deployment("bad", 1), json!({"metadata": {"namespace": world.namespace}}))).await,
    );
    world.end_job_pod(&pod, 0).await;
    let canary = world.reaches(&world.host_of(&pod).name, "Succeeded").await;
    drop(operator);
    world.vacate_lease("reboot").await;
    let _successor = world.start_operator().await;
    policy_reaches(&world, "all", "GateClosed").await;
    assert_eq!(world.api.list(JOBS).await.len(), 1);

    world.api.delete(&bad).await;
    until("three Jobs at once", async || world.api.list(JOB_PODS).await.len() == 4).await;
    let others = world.api.list(REQUESTS).await;
    assert!(others.iter().filter(|it| name(it) != name(&canary)).all(|it| seconds_between(&canary, it) >= 3));
}

#[tokio::test]
async fn a_canary_that_fails_holds_the_others_whatever_the_limits_allow() {
    let limits = json!({"maxConcurrent": 2, "maxUnavailable": 2, "maxFailures": 5, "canary": {}});
    let (world, _operator) = world_with_policy(2, limits).await;
    world.upgrade("apt", json!({})).await;
    let pod = world.job_pod("install").await;
    world.end_job_pod(&pod, 1).await;
    let other = world.machines.iter().find(|machine| pod["spec"]["nodeName"] != machine.name).unwrap();
    assert_says(message(&world.reaches(&other.name, "WaitingForCanary").await), &["failed", "keelson resume"]);
    assert_eq!((world.peak_cordoned(), world.api.list(JOBS).await.len()), (1, 1));
}

#[tokio::test]
async fn a_node_that_has_been_up_for_too_long_is_asked_to_reboot() {
    let (world, _operator) = world_with_policy(1, json!({"maxUptime": "8760h"})).await;
    assert!(world.node(1).reported("NotRequired").await["bootedAt"].is_string());
    assert_eq!(policy_reaches(&world, "all", "Idle").await["needReboot"], 0);
    world.node(1).boot_by_hand();
    world.policy("all", json!({"maxUptime": "1s"})).await;
    assert_says(text(&world.reaches("node-1", "Rebooting").await["spec"]["reason"]), &["maxUptime"]);
}

#[tokio::test]
async fn a_canary_whose_node_is_deleted_after_its_order_holds_the_others_too() {
    let (world, _operator) = world_with_policy(2, json!({"maxFailures": 5, "canary": {}})).await;
    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(1).await;
    world.node(2).need_reboot();
    world.node(1).power_off();
    world.api.delete(&world.node(1).path()).await;
    says(&world, "node-2", "its canary node-1 failed").await;
    assert_eq!(world.node(2).orders(), 0);
    keelson(&world, &["resume", "all"]).await;
    world.reaches("node-2", "Succeeded").await;
}

#[tokio::test]
async fn a_node_that_is_left_over_does_not_spare_the_next_roll_its_canary() {
    let (world, _operator) = world_with_policy(4, json!({"maxConcurrent": 3, "maxUnavailable": 3, "canary": {}})).await;
    world.node(4).label("keelson.dev/hold", Some("true")).await;
    world.node(4).need_reboot();
    world.reaches("node-4", "NodeHeld").await;
    world.node(1).need_reboot();
    world.reaches("node-1", "Succeeded").await;
    let canaries = async || world.api.get(&format!("{POLICIES}/all")).await["status"]["canaries"][0]["nodes"].take();
    until("the first canary", async || canaries().await == json!(["node-1"])).await;

    world.node(1).boot_by_hand();
    world.node(1).need_reboot();
    world.node(1).ordered(2).await;
    world.node(2).need_reboot();
    says(&world, "node-2", "waits for the canary").await;
}
