use std::sync::Arc;

use keelson_api::marks;
use proptest::{collection::vec, prelude::*};
use serde_json::{Value, json};

use super::*;
use crate::{
    reboot::{
        fixtures::{fleet, node, policy, states},
        model::{objects::Node, repair::ApiContact},
        schedule::{
            fleet::Fleet,
            housekeeping::housekeeping,
            pass::Pass,
            tasks::{self, Housekeeping},
        },
    },
    testing::NOW,
};

fn ago(seconds: u64) -> Timestamp {
    NOW - Duration::from_secs(seconds)
}

/// With the seconds for which it has been so.
fn with_conditions(name: &str, conditions: &[(&str, &str, u64)]) -> Node {
    let condition = |(kind, status, age): &(&str, &str, u64)| json!({"type": kind, "status": status, "lastTransitionTime": ago(*age)});
    let status = json!({"conditions": Vec::from_iter(conditions.iter().map(condition)), "nodeInfo": {"bootID": "1"}});
    Node { status: serde_json::from_value(status).unwrap(), ..node(name) }
}

fn dead(name: &str) -> Node {
    with_conditions(name, &[("Ready", "Unknown", 61)])
}

/// Every node has a NodePower that is Ready, and no request.
fn repairing(nodes: Vec<Node>, change: Value) -> Fleet {
    let mut repair = json!({"conditions": [
        {"type": "KernelDeadlock", "status": "True", "action": "Reboot"},
        {"type": "Ready", "status": "Unknown", "for": "60s", "action": "PowerCycle"},
    ]});
    json_patch::merge(&mut repair, &change);
    let mut fleet = fleet(nodes, vec![policy("p", json!({"repair": repair}))]);
    let ready = json!({"type": "Ready", "status": "True", "reason": "", "message": "", "lastTransitionTime": NOW});
    let power = json!({"metadata": {}, "spec": {"redfish": {"url": "", "credentialsSecret": ""}}, "status": {"conditions": [ready]}});
    fleet.powers =
        fleet.nodes.keys().map(|name| (name.clone(), serde_json::from_value(power.clone()).unwrap())).collect();
    Fleet { requests: Vec::new(), ..fleet }
}

/// Makes the requests that a pass asks for, and names all that it does about faults.
fn ask(fleet: &mut Fleet) -> Vec<String> {
    let tasks = housekeeping(&Pass::new(fleet, NOW), &[]);
    let name = |task: &Housekeeping| match task {
        Housekeeping::CreateRequest { spec, .. } => {
            fleet.requests.push(serde_json::from_value(tasks::write_of(task, "", NOW).body).unwrap());
            Some(format!("{:?}", spec.action))
        }
        Housekeeping::DeleteRequest(_) => Some("Withdraw".into()),
        Housekeeping::StopRepairs { .. } => Some("Cordon".into()),
        Housekeeping::AnnounceFault { .. } => Some("Announce".into()),
        _ => None,
    };
    tasks.iter().filter_map(name).collect()
}

#[test]
fn the_strongest_rule_that_has_lasted_acts_and_replaces_a_weaker_one() {
    let aged = |age| with_conditions("a", &[("KernelDeadlock", "True", 0), ("Ready", "Unknown", age)]);
    let mut fleet = repairing(vec![aged(60)], json!({}));
    assert_eq!(ask(&mut fleet), ["Reboot"]);
    assert_eq!(Pass::new(&fleet, NOW).next_change(), Some(NOW + Duration::from_secs(1)));
    fleet.nodes.insert("a".into(), aged(61).into());
    assert_eq!(ask(&mut fleet), ["Withdraw"]);
    assert_eq!(ask(&mut repairing(vec![aged(61)], json!({}))), ["PowerCycle"]);
}

#[test]
fn a_condition_counts_only_once_this_operator_has_been_in_contact_for_a_while() {
    for (started, lost, is_believed) in
        [(39, None, false), (40, None, true), (900, Some(39), false), (900, Some(40), true)]
    {
        let contact = ApiContact { started_at: Some(ago(started)), last_lost_at: lost.map(ago) };
        let mut fleet = repairing(vec![dead("a")], json!({}));
        assert_eq!(
            ask(&mut Fleet { contact, ..repairing(vec![dead("a")], json!({})) }).len(),
            usize::from(is_believed)
        );
        ask(&mut fleet);
        let fleet = Fleet { contact, ..fleet };
        assert_eq!(states(&fleet), [if is_believed { "Starts" } else { "WaitingForHeartbeats" }]);
        let delay = Pass::new(&fleet, NOW).node_state(&fleet.nodes["a"]).fallback_delay();
        assert_eq!(delay, (!is_believed).then_some(Duration::from_secs(1)));
    }
}

#[test]
fn attempts_count_for_a_day_and_a_failed_node_is_repaired_only_after_a_repair() {
    const DAY: u64 = 24 * 3600;
    for (attempts, failed_check, expected) in [
        (&[DAY, 5][..], None, "PowerCycle"),
        (&[DAY - 1, 5], None, "Cordon"),
        (&[5], Some(REPAIR_FAILED), "PowerCycle"),
        (&[5], Some("its upgrade failed"), "Announce"),
        (&[DAY, 5], Some(EXHAUSTED), "Announce"),
    ] {
        let mut node = dead("a");
        node.spec.unschedulable = failed_check.is_some();
        node.metadata.annotations = failed_check.map(|check| [(marks::FAILED.into(), check.into())].into());
        let mut fleet = repairing(vec![node], json!({}));
        let record = json!({"attempts": Vec::from_iter(attempts.iter().map(|age| ago(*age)))});
        Arc::make_mut(fleet.agents.get_mut("a").unwrap()).spec.repair = serde_json::from_value(record).unwrap();
        assert_eq!(ask(&mut fleet), [expected], "{attempts:?} {failed_check:?}");
    }
}

#[test]
fn a_machine_whose_cycle_was_abandoned_may_boot_in_peace_or_stay_off() {
    for (stage, age, state, expected) in [
        ("Abandoned", 899, "On", ""),
        ("Abandoned", 900, "On", "PowerCycle"),
        ("Abandoned", 9000, "Off", "Announce"),
        // The power controller has yet to see that the turn is gone.
        ("Detaching", 0, "Off", "Announce"),
        ("Failed", 0, "Off", "PowerCycle"),
    ] {
        let mut fleet = repairing(vec![dead("a")], json!({}));
        let cycle = json!({"turn": "t", "nodeUID": "", "systemUUID": "", "bootID": "1", "stage": stage, "since": ago(age), "message": ""});
        let status = serde_json::from_value(json!({"powerState": state, "cycle": cycle})).unwrap();
        Arc::make_mut(fleet.powers.get_mut("a").unwrap()).status = status;
        assert_eq!(ask(&mut fleet).concat(), expected, "{stage} {age} {state}");
    }
}

#[test]
fn a_machine_that_somebody_else_has_put_out_of_service_is_not_switched_on() {
    for (is_ours, expected) in [(false, "Announce"), (true, "PowerCycle")] {
        let (mut node, patch) = (dead("a"), out_of_service::addition(&[], "t").unwrap());
        node.spec.taints = serde_json::from_value(patch["spec"]["taints"].clone()).unwrap();
        node.metadata.annotations = is_ours.then(|| [(marks::OUT_OF_SERVICE.into(), "t".into())].into());
        let mut fleet = repairing(vec![node], json!({}));
        assert_eq!(Pass::new(&fleet, NOW).node_state(&fleet.nodes["a"]).may_fall_back_to_power_cycle(), is_ours);
        assert_eq!(ask(&mut fleet), [expected]);
    }
}

#[test]
fn the_last_api_server_is_never_switched_off_whatever_the_policy_allows() {
    let mut fleet = repairing(vec![crate::reboot::fixtures::control_plane(dead("a")), node("b")], json!({}));
    Arc::make_mut(&mut Arc::make_mut(&mut fleet.policies.declared)[0].source).spec.allow_control_plane_outage = true;
    ask(&mut fleet);
    assert_eq!(states(&fleet), ["ControlPlaneQuorum"]);
}

#[test]
fn reboots_that_hang_together_count_against_max_unhealthy() {
    for (others, expected) in [(node("b"), true), (dead("b"), false)] {
        let mut fleet = repairing(vec![dead("a"), others], json!({}));
        let turn =
            |node| json!({"metadata": {}, "spec": {"nodeName": node}, "status": {"phase": "Rebooting", "turn": {}}});
        fleet.requests = ["a", "b"].map(|node| serde_json::from_value(turn(node)).unwrap()).into();
        assert_eq!(Pass::new(&fleet, NOW).node_state(&fleet.nodes["a"]).may_fall_back_to_power_cycle(), expected);
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn one_dead_node_is_repaired_at_a_time_and_none_past_max_unhealthy(kinds in vec(0..4u8, 1..12), percent in 0..=100usize) {
        let draw = |(index, kind): (usize, &u8)| match (format!("n{index}"), kind) {
            (name, 0) => dead(&name),
            (name, 1) => with_conditions(&name, &[("Ready", "False", 0)]),
            (name, _) => node(&name),
        };
        let mut fleet = repairing(kinds.iter().enumerate().map(draw).collect(), json!({"maxUnhealthy": format!("{percent}%")}));
        let count = |below: u8| kinds.iter().filter(|kind| **kind < below).count();
        let expected = if count(2) <= (kinds.len() * percent).div_ceil(100) { count(1) } else { 0 };
        prop_assert_eq!(ask(&mut fleet).len(), expected);
        prop_assert_eq!(states(&fleet).iter().filter(|state| **state == "Starts").count(), expected.min(1));
    }
}
