//! Tables for [`next`]: each row changes one thing about a turn at some stage, and names the step that follows.

mod upgrade;

use std::sync::Arc;

use keelson_api::{marks, values::Stamp};
use serde_json::{Value, json};

use super::{Clock, NodeObjects, NodeView, NodeWorkloads, Step, next};
use crate::{
    disruption::eviction::Attempts,
    reboot::{
        fixtures,
        model::{job::TurnJobs, ledger::Ledger, node_marks, policy::Policies, verify::Verifier},
    },
    testing::NOW,
};

const VERIFY: &str = "self.status.nodeInfo.kernelVersion == '2'";

/// A turn of node `a` that has entered `stage` just now, with nothing in its way.
fn at(stage: &str) -> Value {
    let (phase, boot) = match stage {
        "Starting" => ("Pending", "1"),
        "Evicting" => ("Draining", "1"),
        "Drained" => ("Drained", "1"),
        "Ordered" => ("Rebooting", "1"),
        _ => ("Recovering", "2"),
    };
    let (stamp, is_ordered) = (json!({"lease": "l", "millis": 0}), phase.starts_with("Re"));
    let order = json!({"turn": "t", "nodeUID": "uid-a", "bootID": "1", "claimBy": NOW, "expiresAt": NOW});
    json!({
        "seconds": 0,
        "isCordoned": !matches!(stage, "Starting" | "Returning"),
        "policy": {},
        "pods": [],
        "node": {
            "metadata": {"name": "a", "uid": "uid-a"},
            "status": {"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"bootID": boot}},
        },
        "agent": {
            "metadata": {"name": "a"},
            "spec": {"nodeUID": "uid-a", "turn": "t", "order": is_ordered.then_some(order)},
            "status": {"running": true, "bootID": boot, "claim": is_ordered.then(|| json!({"turn": "t", "attempts": 1}))},
        },
        "slots": {"uid-a": {"turn": "t", "nodeName": "a", "requestUID": "uid-r", "policyUID": "uid-p"}},
        "request": {
            "metadata": {"name": "r", "uid": "uid-r", "finalizers": [marks::TURN_FINALIZER]},
            "spec": {"nodeName": "a", "action": if stage == "Drained" { "Drain" } else { "Reboot" }},
            "status": {"phase": phase, "nodeUID": "uid-a", "turn": {
                "id": "t",
                "stage": stage,
                "since": stamp,
                "closedSince": (stage != "Starting").then_some(&stamp),
                "podsListed": stage != "Starting",
                "evictOnce": ["uid-web"],
                "bootID": is_ordered.then_some("1"),
            }},
        },
    })
}

fn decide(world: &Value) -> Step {
    fn read<T: serde::de::DeserializeOwned>(value: &Value) -> T {
        serde_json::from_value(value.clone()).unwrap()
    }
    let mut node = world["node"].clone();
    if let Some(is_cordoned) = world["isCordoned"].as_bool().filter(|_| node.is_object()) {
        let marks = node_marks::Marks {
            turn: "t",
            is_cordoned,
            is_out_of_balancers: is_cordoned,
            hooks: None,
            interfaces: &[],
        };
        let patch = node_marks::patch(&read(&node), Some(&marks)).unwrap();
        json_patch::merge(&mut node, &patch);
    }
    let objects = NodeObjects {
        power: None,
        name: "a".into(),
        node: read(&node),
        agent: read(&world["agent"]),
        ledger: Ledger(Some(read(&json!({"metadata": {}, "spec": {"slots": world["slots"]}})))),
        requests: read::<Option<_>>(&world["request"]).into_iter().collect(),
        surged: Vec::new(),
        jobs: TurnJobs {
            jobs: read::<Option<_>>(&world["job"]).into_iter().collect(),
            pods: read::<Option<_>>(&world["jobPod"]).into_iter().collect(),
        },
        verify_results: Some(Verifier::default().for_sources([VERIFY].into_iter()).evaluate(&node).into()),
    };
    let served = Stamp { lease: "l".into(), millis: world["seconds"].as_i64().unwrap() * 1000 };
    let policies = Policies::parse(vec![fixtures::policy("p", world["policy"].clone())], &[]);
    let (nodes, attempts) = (["a", "b"].map(|name| Arc::new(fixtures::node(name))), Attempts::default());
    let clock = Clock { now: NOW, served, stage_seen: 0 };
    let mut view = NodeView::new(objects, policies, &nodes, &[], "keelson", &attempts, clock);
    if world["request"]["status"]["upgrade"].is_object() {
        view.upgrades = fixtures::upgrades(json!({"verify": VERIFY, "suspend": world["isSuspended"] == true}));
    }
    view.workloads = Ok(NodeWorkloads { pods: read(&world["pods"]), are_pods_live: true, ..NodeWorkloads::default() });
    next(&view)
}

/// A status is shown by its stage and reason, or by its ending. Any other step is shown by its name.
fn describe(step: &Step) -> String {
    let Step::Report { status, .. } = step else {
        return format!("{step:?}").chars().take_while(char::is_ascii_alphabetic).collect();
    };
    match status.turn.as_ref().map(|turn| (turn, &turn.ending)) {
        Some((_, Some(ending))) => {
            format!("{:?} {}{}", ending.outcome, ending.reason, if ending.keeps_cordon { ", cordoned" } else { "" })
        }
        Some((turn, None)) => format!("{:?} {}", turn.stage, status.reason).trim_end().into(),
        None => format!("{:?} {}", status.phase, status.reason),
    }
}

/// Each change is a merge patch of [`at`].
fn assert_steps(stage: &str, rows: &[(Value, &str)]) {
    assert_steps_from(&at(stage), rows);
}

fn assert_steps_from(start: &Value, rows: &[(Value, &str)]) {
    let wrong = rows.iter().filter_map(|(change, expected)| {
        let mut world = start.clone();
        json_patch::merge(&mut world, change);
        let step = describe(&decide(&world));
        (step != *expected).then(|| format!("{change}: {step}, and not {expected}\n"))
    });
    assert_eq!(String::from_iter(wrong), "");
}

fn pod(uid: &str) -> Value {
    json!({"metadata": {"namespace": "shop", "name": "web", "uid": uid}, "status": {"phase": "Running"}})
}

fn turn(change: Value) -> Value {
    json!({"status": {"turn": change}})
}

fn hook(stage: &str) -> Value {
    json!({"hooks": [{"stage": stage, "annotation": "example.com/done"}]})
}

fn not_ready() -> Value {
    json!({"status": {"conditions": []}})
}

#[test]
fn a_turn_starts_only_with_a_slot_a_finalizer_and_an_agent_that_answers() {
    let unstarted = json!({"status": {"turn": null}});
    let (no_finalizer, no_fence) = (json!({"finalizers": []}), json!({"spec": {"turn": null}}));
    assert_steps(
        "Starting",
        &[
            (
                json!({"request": {"metadata": no_finalizer, "status": {"turn": null}}, "agent": no_fence, "isCordoned": null}),
                "Finalizer",
            ),
            (json!({"request": unstarted, "agent": no_fence, "isCordoned": null}), "Starting Starting"),
            (
                json!({"request": unstarted, "agent": no_fence, "isCordoned": null, "policy": {"mode": "Observe"}}),
                "RevokeSlot",
            ),
            (
                json!({"request": unstarted, "agent": no_fence, "isCordoned": null, "slots": {"uid-a": {"upgrade": "x"}}}),
                "RevokeSlot",
            ),
            (json!({"agent": no_fence}), "Fence"),
            (json!({"agent": {"spec": {"ping": "t"}}}), "Wait"),
            (json!({"agent": {"spec": {"ping": "t"}}, "seconds": 15}), "Held NoAgent"),
            (json!({"agent": {"status": {"inhibitedBy": "apt"}}}), "Held ShutdownInhibited"),
            (json!({"policy": hook("BeforeDrain")}), "Starting WaitingForHook"),
            (json!({}), "Mark"),
        ],
    );
}

#[test]
fn only_an_empty_cordoned_node_with_a_willing_host_gets_the_order() {
    let mut terminating = pod("uid-web");
    terminating["metadata"]["deletionTimestamp"] = json!(NOW);
    assert_steps(
        "Evicting",
        &[
            (json!({}), "Order"),
            (json!({"pods": [pod("uid-web")]}), "Evict"),
            (json!({"pods": [pod("uid-later")]}), "Evict"),
            (json!({"pods": [terminating]}), "Evicting Evicting"),
            (
                json!({"pods": [pod("uid-web")], "policy": {"drain": {"unmanagedPods": "Block"}}}),
                "Evicting EvictionBlocked",
            ),
            (json!({"pods": [pod("uid-web")], "policy": {"drain": {"mode": "Skip"}}}), "Order"),
            (json!({"isCordoned": false, "request": turn(json!({"podsListed": false}))}), "Mark"),
            (json!({"policy": hook("BeforeReboot")}), "Evicting WaitingForHook"),
            (json!({"agent": {"status": {"running": false}}}), "Evicting WaitingForAgent"),
            (json!({"agent": {"status": {"inhibitedBy": "apt"}}}), "Evicting ShutdownInhibited"),
            (json!({"request": {"spec": {"action": "Drain"}}}), "Drained Drained"),
        ],
    );
}

#[test]
fn a_drain_steps_back_when_it_may_no_longer_go_on() {
    assert_steps(
        "Evicting",
        &[
            (json!({"node": {"metadata": {"labels": {marks::HOLD: "true"}}}}), "Held NodeHeld"),
            (json!({"policy": {"mode": "Observe"}}), "Held Observing"),
            (json!({"slots": {"uid-a": null}}), "Held Interrupted"),
            (json!({"agent": {"spec": {"turn": null}}}), "Held Interrupted"),
            (json!({"request": {"metadata": {"deletionTimestamp": NOW}}}), "Cancelled Cancelled"),
            (json!({"seconds": 60, "policy": {"drain": {"timeout": "1m"}}}), "TimedOut DrainTimedOut"),
            (json!({"node": null}), "Lost NodeDeleted"),
        ],
    );
}

#[test]
fn a_drained_node_stays_so_until_it_is_released() {
    assert_steps(
        "Drained",
        &[
            (json!({"seconds": 1_000_000, "policy": {"mode": "Observe"}}), "Drained Drained"),
            (json!({"pods": [pod("uid-later")]}), "Evict"),
            (json!({"request": {"metadata": {"annotations": {marks::RELEASED: "true"}}}}), "Booted WaitingForNode"),
        ],
    );
}

#[test]
fn an_order_can_be_taken_back_only_until_it_is_claimed() {
    let (unclaimed, held) =
        (json!({"status": {"claim": null}}), json!({"metadata": {"labels": {marks::HOLD: "true"}}}));
    assert_steps(
        "Ordered",
        &[
            (json!({"agent": unclaimed}), "Wait"),
            (json!({"agent": unclaimed, "node": held}), "Held NodeHeld"),
            (json!({"agent": unclaimed, "isCordoned": false}), "Held Interrupted"),
            (json!({"agent": unclaimed, "seconds": 120}), "TimedOut OrderNotClaimed"),
            (json!({"agent": {"status": {"claim": null, "inhibitedBy": "apt"}}}), "WithdrawOrder"),
            (json!({"agent": {"spec": {"order": null, "ping": "t-order"}}}), "Evicting ShutdownInhibited"),
            // The NodeAgent was replaced and fenced again, so nobody knows whether the order was claimed.
            (json!({"agent": {"spec": {"order": null, "ping": "t"}}}), "Ordered WaitingForBoot"),
            (json!({"node": held}), "Ordered WaitingForBoot"),
            (json!({"request": {"metadata": {"deletionTimestamp": NOW}}}), "Ordered WaitingForBoot"),
            (json!({"agent": {"status": {"claim": {"refusal": "denied"}}}}), "Failed RebootRefused"),
            (json!({"seconds": 60, "policy": {"rebootTimeout": "1m"}}), "Failed RebootTimedOut"),
            (json!({"node": {"status": {"nodeInfo": {"bootID": "2"}}}}), "Booted WaitingForNode"),
        ],
    );
}

#[test]
fn a_node_is_uncordoned_only_after_its_own_checks() {
    let timeout = json!({"recovery": {"timeout": "1m"}});
    assert_steps(
        "Booted",
        &[
            (json!({}), "Returning WaitingForWorkloads"),
            (json!({"node": not_ready()}), "Booted WaitingForNode"),
            (json!({"node": not_ready(), "seconds": 60, "policy": timeout}), "Failed RecoveryTimedOut, cordoned"),
            (json!({"request": turn(json!({"staticPods": ["kube-system/etcd-a"]}))}), "Booted WaitingForNode"),
            (json!({"policy": hook("AfterReboot")}), "Booted WaitingForHook"),
            (
                json!({"request": turn(json!({"triggers": ["file"]})), "agent": {"status": {"bootID": "1"}}}),
                "Booted WaitingForAgent",
            ),
        ],
    );
}

#[test]
fn success_needs_the_workloads_back_and_the_trigger_cleared() {
    let web = json!({"apiVersion": "apps/v1", "kind": "Deployment", "namespace": "shop", "name": "web", "uid": "w", "ready": 1});
    let (displaced, timeout) = (turn(json!({"displaced": [web]})), json!({"recovery": {"timeout": "1m"}}));
    assert_steps(
        "Returning",
        &[
            (json!({}), "Succeeded Rebooted"),
            (json!({"isCordoned": true}), "Mark"),
            (json!({"request": displaced}), "Returning WaitingForWorkloads"),
            (json!({"request": displaced, "seconds": 60, "policy": timeout}), "Failed RecoveryTimedOut"),
            (json!({"request": turn(json!({"needSurvived": true}))}), "Failed NeedSurvived"),
            (json!({"policy": {"recovery": {"soak": "1m"}}}), "Soaking Soaking"),
        ],
    );
}

#[test]
fn the_teardown_clears_the_fence_then_the_node_then_the_slot() {
    let ended = turn(json!({"ending": {"outcome": "Held", "reason": "Paused", "message": ""}}));
    let no_fence = json!({"spec": {"turn": null}});
    assert_steps(
        "Evicting",
        &[
            (json!({"request": ended}), "Unfence"),
            (json!({"request": ended, "agent": no_fence}), "Unmark"),
            (json!({"request": ended, "agent": no_fence, "isCordoned": null}), "FreeSlot"),
            (
                json!({"request": ended, "agent": no_fence, "isCordoned": null, "slots": {"uid-a": null}}),
                "Pending Paused",
            ),
            (json!({"request": null}), "Unfence"),
            (json!({"request": null, "agent": no_fence, "isCordoned": null, "slots": {"uid-a": null}}), "Idle"),
        ],
    );
}

#[test]
fn a_repair_is_counted_once_even_on_a_node_agent_that_was_made_anew() {
    let mut world = at("Returning");
    let mut request = turn(json!({"ending": {"outcome": "Succeeded", "reason": "Rebooted", "message": ""}}));
    request["metadata"] = json!({"labels": {marks::AUTOMATIC: "true"}});
    request["spec"] = json!({"fault": {"type": "KernelDeadlock", "status": "True"}});
    json_patch::merge(&mut world, &json!({"request": request, "agent": {"spec": {"turn": null, "order": null}}}));

    let Step::Unfence { repair: Some(record), .. } = decide(&world) else { panic!("the attempt is not recorded") };
    assert_eq!(record.attempts.len(), 1);
    let before_its_order = turn(json!({"stage": "Evicting", "bootID": null}));
    assert_steps_from(
        &world,
        &[
            (json!({"agent": {"spec": {"repair": record}}}), "Unmark"),
            (json!({"agent": {"spec": {"nodeUID": "uid-of-another-machine"}}}), "Unmark"),
            (json!({"request": before_its_order}), "Unmark"),
            (json!({"request": {"spec": {"fault": null}}}), "Unmark"),
        ],
    );
}
