//! Which policy governs a node, when it lets the node go, and what a bad one does.

use std::time::Duration;

use jiff::Timestamp;

use crate::support::*;

fn window_opening(at: Timestamp, duration: &str) -> Value {
    let start = at.in_tz("Asia/Kathmandu").unwrap().strftime("%H:%M").to_string();
    json!([{"start": start, "duration": duration, "timeZone": "Asia/Kathmandu"}])
}

#[tokio::test]
async fn the_api_server_fills_in_defaults_and_refuses_bad_values_by_field() {
    let world = world(0).await;
    let policy = |spec: Value| json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "RebootPolicy", "metadata": {"name": "p"}, "spec": spec});
    let window = |extra: Value| json!({"windows": [keelson_testbed::workloads::merged(json!({"start": "22:00", "duration": "1h"}), extra)]});
    for (spec, field) in [
        (json!({"maxConcurrent": "150%"}), "spec.maxConcurrent"),
        (json!({"maxUnavailable": -1}), "spec.maxUnavailable"),
        (json!({"rebootTimeout": "15"}), "spec.rebootTimeout"),
        (json!({"drain": {"timeout": "a while"}}), "spec.drain.timeout"),
        (json!({"maxFailures": 0}), "spec.maxFailures"),
        (window(json!({"days": ["Caturday"]})), "spec.windows[0].days[0]"),
        (window(json!({"start": "24:00"})), "spec.windows[0].start"),
        (json!({"freezes": [{"from": "tomorrow", "until": "2027-01-01T00:00:00Z"}]}), "spec.freezes[0].from"),
    ] {
        assert_says(&world.api.try_apply(policy(spec)).await.unwrap_err().message, &[field]);
    }
    let bare = json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "RebootPolicy", "metadata": {"name": "bare"}});
    let spec = &world.api.apply(bare).await["spec"];
    assert_eq!((&spec["maxUnavailable"], &spec["drain"]["retryAfter"]), (&json!("10%"), &json!("1h")));
}

#[tokio::test]
async fn a_stalled_policy_holds_its_nodes_from_a_sound_one_below_it() {
    let (world, operator) = world_with_policy(2, json!({})).await;
    let selector = json!({"matchLabels": {"kubernetes.io/hostname": "node-1"}});
    let windows = json!([{"start": "00:00", "duration": "24h", "timeZone": "Europe/Atlantis"}]);
    world.policy("typo", json!({"priority": 1, "nodeSelector": selector, "windows": windows})).await;
    let status = policy_reaches(&world, "typo", "Stalled").await;
    let stalled = items(&status["conditions"]).iter().find(|condition| condition["type"] == "Stalled").unwrap();
    assert!(stalled["status"] == "True" && text(&stalled["message"]).starts_with("spec.windows[0].timeZone"));
    assert_eq!(operator.metric("keelson_policy_stalled{policy=\"typo\"}"), Some(1.0));

    world.machines.iter().for_each(|machine| machine.need_reboot());
    world.reaches("node-2", "Succeeded").await;
    world.reaches("node-1", "Stalled").await;
    world.policy("typo", json!({"priority": 1, "nodeSelector": selector})).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn one_unreadable_object_stops_no_watch() {
    let mut world = world(2).await;
    world.discard_plane_afterwards();
    // As if a later version, with another schema, had stored them.
    for plural in ["rebootpolicies", "nodereboots"] {
        let schema = r#"{"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {"spec": {"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": {"nodeName": {"type": "string"}}}}}"#;
        let patch =
            format!(r#"[{{"op": "replace", "path": "/spec/versions/0/schema/openAPIV3Schema", "value": {schema}}}]"#);
        world
            .plane()
            .kubectl(&["patch", "crd", &format!("{plural}.keelson.dev"), "--type=json", "-p", &patch])
            .unwrap();
    }
    let selector = json!({"matchLabels": {"kubernetes.io/hostname": "node-1"}});
    let specs = [
        (POLICIES, "RebootPolicy", json!({"priority": 1, "nodeSelector": selector, "mode": "Teleport"})),
        (REQUESTS, "NodeReboot", json!({"nodeName": "gone", "action": "Teleport"})),
    ];
    for (collection, kind, spec) in specs {
        let object =
            json!({"apiVersion": "keelson.dev/v1alpha1", "kind": kind, "metadata": {"name": "odd"}, "spec": spec});
        until("the looser schema", async || world.api.try_create(collection, object.clone()).await.is_ok()).await;
    }
    world.policy("all", json!({})).await;
    let _operator = world.start_operator().await;
    world.machines.iter().for_each(|machine| machine.need_reboot());

    world.reaches("node-2", "Succeeded").await;
    assert_says(message(&world.reaches("node-1", "Stalled").await), &["spec.mode", "Teleport"]);
    assert_says(&keelson(&world, &["status"]).await, &["spec.mode"]);
}

#[tokio::test]
async fn a_tie_a_hold_and_a_pause_each_keep_a_node_out_and_say_so() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.policy("also-all", json!({})).await;
    policy_reaches(&world, "also-all", "Idle").await;
    world.node(1).need_reboot();
    assert_says(&world.event("Node", "node-1", "RebootBlocked").await, &["policy all and policy also-all"]);

    world
        .api
        .patch(&world.node(1).path(), json!({"metadata": {"annotations": {"keelson.dev/hold": "debugging"}}}))
        .await;
    keelson(&world, &["pause", "all"]).await;
    policy_reaches(&world, "all", "Paused").await;
    world.api.delete(&format!("{POLICIES}/also-all")).await;
    world.reaches("node-1", "NodeHeld").await;
    world.api.patch(&world.node(1).path(), json!({"metadata": {"annotations": {"keelson.dev/hold": null}}})).await;
    world.policy("all", json!({"historyLimit": 2})).await;
    world.reaches("node-1", "Paused").await;
    assert_eq!(world.peak_cordoned(), 0);

    keelson(&world, &["resume", "all"]).await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn without_a_policy_or_under_observe_a_need_is_only_reported() {
    let world = world(2).await;
    world
        .policy(
            "watch",
            json!({"mode": "Observe", "nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node-2"}}}),
        )
        .await;
    let operator = world.start_operator().await;
    world.machines.iter().for_each(|machine| machine.need_reboot());
    assert_says(&world.event("Node", "node-1", "RebootRequired").await, &["no RebootPolicy governs node-1"]);
    assert_says(&world.event("Node", "node-2", "RebootRequired").await, &["only observes"]);
    assert_eq!(operator.metric("keelson_nodes_reboot_required{policy=\"watch\"}"), Some(1.0));
    until("the wait to show", async || operator.metric("keelson_reboot_oldest_wait_seconds") >= Some(1.0)).await;
    assert_eq!(world.api.list(REQUESTS).await.len(), 0);
}

#[tokio::test]
async fn a_closed_window_is_said_once_and_shows_when_it_opens() {
    let opens = Timestamp::from_second((Timestamp::now().as_second() / 60 + 180) * 60).unwrap();
    let (world, _operator) = world_with_policy(2, json!({"windows": window_opening(opens, "1h")})).await;
    world.machines.iter().for_each(|machine| machine.need_reboot());
    world.reaches("node-1", "OutsideWindow").await;
    world.reaches("node-2", "OutsideWindow").await;
    assert_eq!(policy_reaches(&world, "all", "OutsideWindow").await["nextWindow"], opens.to_string());
    assert_says(&keelson(&world, &["status"]).await, &[&opens.to_string()]);

    keelson(&world, &["reboot", "node-1", "--ignore", "window", "--wait"]).await;
    world.event("Node", "node-1", "RebootSucceeded").await;
    assert_eq!(reasons(&world, "RebootPolicy", "all").await, ["RebootBlocked"]);
    assert_eq!(reasons(&world, "Node", "node-2").await, ["RebootRequired"]);
}

#[tokio::test]
async fn a_window_that_closes_during_the_drain_stops_the_reboot() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    unevictable_pod(&world).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "EvictionBlocked").await;

    let now = Timestamp::now();
    world.policy("all", json!({"windows": window_opening(now, &format!("{}s", now.as_second() % 60 + 3))})).await;
    assert_says(&world.event("Node", "node-1", "DrainAborted").await, &["outside its windows"]);
    until_no_marks(&world).await;
    assert_eq!(world.node(1).orders(), 0);
}

#[tokio::test]
async fn a_freeze_holds_until_its_end_and_no_longer() {
    let freeze =
        |until: Timestamp| json!({"freezes": [{"from": "2020-01-01T00:00:00Z", "until": until, "reason": "peak"}]});
    let (world, _operator) = world_with_policy(2, freeze(Timestamp::now() + Duration::from_secs(3600))).await;
    keelson(&world, &["reboot", "node-1", "--ignore", "window"]).await;
    assert_says(message(&world.reaches("node-1", "Frozen").await), &["peak"]);

    let thaw = Timestamp::from_second(Timestamp::now().as_second() + 3).unwrap();
    world.policy("all", freeze(thaw)).await;
    let started: Timestamp = text(&world.reaches("node-1", "Succeeded").await["status"]["startedAt"]).parse().unwrap();
    assert!(started >= thaw);
}

#[tokio::test]
async fn history_keeps_the_latest_records() {
    let (world, _operator) = world_with_policy(2, json!({"historyLimit": 2})).await;
    for reason in ["first", "second", "third"] {
        keelson(&world, &["reboot", "node-1", "--reason", reason, "--wait"]).await;
    }
    let kept = until("the trim", async || Some(world.requests("node-1").await).filter(|kept| kept.len() == 2)).await;
    assert!(kept.iter().all(|request| request["spec"]["reason"] != "first"));
}

#[tokio::test]
async fn a_request_for_an_unknown_node_fails_and_halts_nothing() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let metadata = json!({"name": "typo"});
    world.api.apply(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "NodeReboot", "metadata": metadata, "spec": {"nodeName": "nod-1"}})).await;
    assert_says(&world.event("NodeReboot", "typo", "RebootFailed").await, &["nod-1 was not found"]);
    world.reaches("nod-1", "Failed").await;
    keelson(&world, &["reboot", "node-1", "--wait"]).await;
}
