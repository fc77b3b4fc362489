//! The same tables for a turn with an upgrade.

use super::*;

/// Its run Job is on record, and is suspended until `has_started`.
fn upgrading(stage: &str, has_started: bool, has_run: bool) -> Value {
    let (mut world, labels) = (at(stage), json!({marks::TURN: "t"}));
    let job = json!({"name": "keelson-t-run", "podTemplate": "install", "timeoutSeconds": 600, "uid": "j", "since": {"lease": "l", "millis": 0}});
    let upgrade =
        json!({"reboot": "Always", "verify": VERIFY, "startedInBoot": has_started.then_some("1"), "hasRun": has_run});
    let mut change = json!({
        "request": {"status": {
            "upgrade": fixtures::upgrades(json!({"verify": VERIFY})).declared[0].reference,
            "turn": {"jobs": [job], "upgrade": upgrade},
        }},
        "job": {"metadata": {"name": "keelson-t-run", "uid": "j", "labels": labels}, "spec": {"suspend": !has_started}},
    });
    if !has_started {
        change["request"]["status"]["turn"]["bootID"] = "1".into();
    } else {
        let phase = if has_run { "Succeeded" } else { "Running" };
        change["jobPod"] = json!({"metadata": {"generateName": "keelson-t-run-"}, "status": {"phase": phase}});
    }
    json_patch::merge(&mut world, &change);
    world
}

fn exits(code: i32) -> Value {
    let state = json!({"terminated": {"exitCode": code, "reason": "Error"}});
    json!({"status": {"phase": "Failed", "containerStatuses": [{"state": state}]}})
}

fn held() -> Value {
    json!({"metadata": {"labels": {marks::HOLD: "true"}}})
}

fn node_info(info: Value) -> Value {
    json!({"status": {"nodeInfo": info}})
}

#[test]
fn the_job_is_started_only_on_an_empty_node_that_still_needs_it() {
    assert_steps_from(
        &upgrading("Evicting", false, false),
        &[
            (json!({}), "StartJob"),
            (json!({"pods": [pod("uid-web")]}), "Evict"),
            (json!({"node": held()}), "Held NodeHeld"),
            (json!({"isSuspended": true}), "Held Withdrawn"),
            (json!({"node": node_info(json!({"kernelVersion": "2"}))}), "Held Withdrawn"),
            // It was started by a leader that died before it said so.
            (json!({"job": {"spec": {"suspend": false}}, "node": held()}), "Evicting WaitingForJob"),
        ],
    );
}

#[test]
fn once_the_job_has_started_the_turn_does_not_step_back() {
    let booted = node_info(json!({"bootID": "2"}));
    assert_steps_from(
        &upgrading("Evicting", true, false),
        &[
            (json!({"node": held()}), "Evicting WaitingForJob"),
            (json!({"isSuspended": true, "policy": {"mode": "Observe"}}), "Evicting WaitingForJob"),
            (json!({"request": {"metadata": {"deletionTimestamp": NOW}}}), "Evicting WaitingForJob"),
            (json!({"seconds": 599, "policy": {"drain": {"timeout": "1m"}}}), "Evicting WaitingForJob"),
            (json!({"seconds": 600}), "Failed JobFailed, cordoned"),
            (json!({"jobPod": exits(100)}), "Failed JobFailed, cordoned"),
            (json!({"job": null, "jobPod": null}), "Failed JobFailed, cordoned"),
            (json!({"jobPod": exits(143)}), "Evicting WaitingForBoot"),
            (json!({"jobPod": exits(143), "node": booted}), "Evicting"),
        ],
    );
}

#[test]
fn a_failed_turn_keeps_its_marks_while_the_pod_runs() {
    let ending = json!({"outcome": "Failed", "reason": "JobFailed", "message": "", "keepsCordon": true});
    let mut world = upgrading("Evicting", true, false);
    json_patch::merge(&mut world, &json!({"request": turn(json!({"ending": ending}))}));
    assert_steps_from(&world, &[(json!({}), "FreeSlot")]);
    assert!(matches!(decide(&world), Step::FreeSlot { keep_slot: true, .. }));
}

#[test]
fn a_reboot_follows_as_the_upgrade_and_the_agent_say() {
    let reboot = |mode: &str| turn(json!({"upgrade": {"reboot": mode}}));
    let answers = |need: &str| json!({"spec": {"ping": "t-recheck"}, "status": {"pong": "t-recheck", "need": need}});
    assert_steps_from(
        &upgrading("Evicting", true, true),
        &[
            (json!({}), "Order"),
            (json!({"node": held()}), "Order"),
            (json!({"pods": [pod("uid-later")]}), "Evict"),
            (json!({"node": node_info(json!({"bootID": "2"}))}), "Booted WaitingForNode"),
            (json!({"request": reboot("Never"), "agent": {"status": null}}), "Booted WaitingForNode"),
            (json!({"request": reboot("IfRequired")}), "Ping"),
            (json!({"request": reboot("IfRequired"), "agent": answers("Required")}), "Order"),
            (json!({"request": reboot("IfRequired"), "agent": answers("NotRequired")}), "Booted WaitingForNode"),
            (json!({"request": reboot("IfRequired"), "agent": answers("Unknown")}), "Evicting NeedUnknown"),
        ],
    );
}

#[test]
fn the_node_is_uncordoned_only_once_verify_is_true() {
    assert_steps_from(
        &upgrading("Booted", true, true),
        &[
            (json!({}), "Booted Verifying"),
            (json!({"request": {"metadata": {"deletionTimestamp": NOW}}}), "Booted Verifying"),
            (json!({"seconds": 60, "policy": {"recovery": {"timeout": "1m"}}}), "Failed VerifyFailed, cordoned"),
            (json!({"node": node_info(json!({"kernelVersion": "2"}))}), "Returning WaitingForWorkloads"),
        ],
    );
}

#[test]
fn neither_a_cancellation_nor_a_lost_node_agent_spares_it_verify() {
    let cancelled = json!({"metadata": {"deletionTimestamp": NOW}});
    assert_steps_from(
        &upgrading("Booted", true, true),
        &[(json!({"request": cancelled, "agent": null}), "Booted Verifying")],
    );
}
