//! Starting an upgrade's Job is an order: it is fenced, given once, and not taken back.

use crate::support::*;

fn is_start(call: &Call) -> bool {
    call.url.contains("/jobs/") && call.body.contains("\"suspend\":false")
}

#[tokio::test]
async fn a_stalled_leader_cannot_start_the_job_of_a_turn_that_is_over() {
    let world = world(2).await;
    world.policy("all", json!({})).await;
    let (proxy, stalled) = proxied_operator(&world, &[]).await;
    let start = proxy.park(is_start);
    world.upgrade("apt", json!({})).await;
    let start = start.await;
    drop(stalled);
    world.api.patch(&format!("{UPGRADES}/apt"), json!({"spec": {"suspend": true}})).await;
    world.vacate_lease("reboot").await;
    let _successor = world.start_operator().await;
    until_no_marks(&world).await;
    assert_eq!(start.deliver().await, 404);
    assert!(world.api.list(JOBS).await.is_empty() && world.api.list(JOB_PODS).await.is_empty());
}

#[tokio::test]
async fn a_job_whose_start_was_never_recorded_is_seen_through_whatever_people_say() {
    let world = world(2).await;
    world.policy("all", json!({})).await;
    let (proxy, stalled) = proxied_operator(&world, &[]).await;
    let start = proxy.park(is_start);
    world.upgrade("apt", json!({"reboot": "Always"})).await;
    let start = start.await;
    drop(stalled);
    assert_eq!(start.deliver().await, 200);
    let pod = world.job_pod("install").await;
    let host = world.host_of(&pod);
    keelson(&world, &["pause", "all"]).await;
    cancel(&world, &world.requests(&host.name).await[0]).await;
    world.api.delete(UPGRADES).await;

    world.vacate_lease("reboot").await;
    let _successor = world.start_operator().await;
    world.reaches(&host.name, "Upgrading").await;
    assert!(host.is_cordoned().await && host.orders() == 0);
    assert_eq!(slots(&world).await, [host.name.as_str()]);
    world.end_job_pod(&pod, 0).await;
    until_no_marks(&world).await;
    assert_eq!(world.api.list(JOB_PODS).await.len(), 1);
}

#[tokio::test]
async fn the_slot_stays_until_the_pod_of_a_deleted_job_has_ended() {
    let (world, _operator) = world_with_policy(2, json!({"maxFailures": 2, "maxUnavailable": 2})).await;
    world.linger_pods("install", true);
    world.upgrade("apt", json!({"run": {"timeout": "8s"}})).await;
    let pod = world.job_pod("install").await;
    let host = world.host_of(&pod);
    world.reaches(&host.name, "Upgrading").await;
    world.api.delete(JOBS).await;
    world.reaches(&host.name, "JobFailed").await;
    world.upgrade_reaches("apt", "Failed").await;
    assert_eq!(slots(&world).await, [host.name.as_str()]);
    assert!(host.is_cordoned().await && world.api.list(JOBS).await.is_empty());

    world.linger_pods("install", false);
    until("the other node's Job", async || world.job_pod("install").await["spec"]["nodeName"] != host.name).await;
    assert!(host.is_cordoned().await);
}

#[tokio::test]
async fn the_controllers_token_makes_only_the_jobs_of_turns_and_writes_only_their_conditions() {
    let world = world(1).await;
    let controller = Api::connect(&world.account("reboot").await).await;
    let metadata = json!({"name": "keelson-t-run", "labels": {"keelson.dev/turn": "t"}});
    let spec = json!({"suspend": true, "backoffLimit": 0, "template": {"spec": {"nodeName": "node-1"}}});
    let own = merged(job("install", 0), json!({"metadata": metadata, "spec": spec}));
    for change in
        [json!({"spec": {"suspend": false}}), json!({"spec": {"backoffLimit": 1}}), json!({"metadata": {"name": "a"}})]
    {
        assert_eq!(controller.try_create(JOBS, merged(own.clone(), change)).await.unwrap_err().code, 403);
    }
    let elsewhere = format!("/apis/batch/v1/namespaces/{}/jobs", world.namespace);
    assert_eq!(controller.try_create(&elsewhere, own.clone()).await.unwrap_err().code, 403);
    controller.try_create(JOBS, own).await.unwrap();
    let more = json!({"spec": {"suspend": false, "parallelism": 2}});
    assert_eq!(controller.try_patch(&format!("{JOBS}/keelson-t-run"), more).await.unwrap_err().code, 403);

    let status = format!("{}/status", world.node(1).path());
    for change in [json!({"conditions": [{"type": "Ready", "status": "False"}]}), json!({"nodeInfo": {"bootID": "x"}})]
    {
        assert_eq!(controller.try_patch(&status, json!({"status": change})).await.unwrap_err().code, 403);
    }
}
