use proptest::{prelude::*, sample::select};
use serde_json::Value;

use super::*;
use crate::{
    power::{
        executor::{Machine, PowerReason},
        uuid::MachineUuid,
    },
    testing::NOW,
};

const UUID: &str = "4c4c4544-0042-3510-8052-b4c04f564433";
const STAGES: [&str; 7] = ["", "PoweringOff", "Off", "Detaching", "PoweringOn", "On", "Booted"];

/// A dead, cordoned node with an order, and this merged in. With no stage, the order is unclaimed.
fn view(stage: &str, state: Option<PowerState>, change: Value) -> PowerView {
    let cycle = json!({"turn": "t", "nodeUID": "u", "systemUUID": UUID, "bootID": "1", "stage": stage, "since": NOW, "message": ""});
    let order = json!({"turn": "t", "nodeUID": "u", "bootID": "1", "claimBy": NOW, "stageTimeoutSeconds": 60, "isNotReady": true});
    let mut objects = json!({
        "power": {
            "metadata": {"name": "n", "finalizers": [marks::TURN_FINALIZER]},
            "spec": {"redfish": {"url": "", "credentialsSecret": ""}},
            "status": {"cycle": (!stage.is_empty()).then_some(cycle)},
        },
        "agent": {"metadata": {}, "spec": {"turn": "t", "powerOrder": order}},
        "node": {
            "metadata": {"name": "n", "uid": "u"}, "spec": {"unschedulable": true},
            "status": {"nodeInfo": {"bootID": "1", "systemUUID": UUID}},
        },
        "machine": UUID,
    });
    json_patch::merge(&mut objects, &change);
    let uuid = MachineUuid::parse(objects["machine"].as_str().unwrap());
    PowerView {
        power: serde_json::from_value(objects["power"].take()).unwrap(),
        agent: serde_json::from_value(objects["agent"].take()).unwrap(),
        node: serde_json::from_value(objects["node"].take()).unwrap(),
        nodes_with_same_uuid: serde_json::from_value(objects["same"].take()).unwrap_or_default(),
        pods: Vec::new(),
        volumes: serde_json::from_value(objects["volumes"].take()).unwrap_or_default(),
        machine: state.map(|state| Machine { uuid, state }).ok_or(PowerReason::Unreachable.because("no answer")),
        may_reset: true,
        since_last_reset: Duration::from_secs(objects["sinceReset"].as_u64().unwrap_or(60)),
        reset_error: None,
        write_error: None,
        now: NOW + Duration::from_secs(objects["later"].as_u64().unwrap_or(0)),
    }
}

/// The first step that does more than bring the status's words up to date.
fn step(mut view: PowerView) -> String {
    let stage = |status: Option<&NodePowerStatus>| status.and_then(|it| it.cycle.as_ref()).map(|cycle| cycle.stage);
    match next(&view) {
        PowerStep::Record(status) if stage(Some(&status)) == stage(view.power.status.as_ref()) => {
            Arc::make_mut(&mut view.power).status = Some(*status);
            step(view)
        }
        PowerStep::Record(status) => format!("to {:?}", stage(Some(&status)).unwrap()),
        PowerStep::Reset(reset) => format!("{reset:?}"),
        PowerStep::Wait(_) if view.power.condition("Stalled").is_some_and(|it| it.status == "True") => "Stalled".into(),
        other => format!("{other:?}").split('(').next().unwrap().into(),
    }
}

fn tainted() -> Value {
    json!({"node": out_of_service::addition(&[], "t")})
}

fn ready() -> Value {
    json!({"node": {"status": {"conditions": [{"type": "Ready", "status": "True"}]}}})
}

fn booted() -> Value {
    json!({"node": {"status": {"nodeInfo": {"bootID": "2"}}}})
}

fn order(change: Value) -> Value {
    json!({"agent": {"spec": {"powerOrder": change}}})
}

fn all(changes: &[Value]) -> Value {
    let mut all = json!({});
    changes.iter().for_each(|change| json_patch::merge(&mut all, change));
    all
}

#[test]
fn each_stage_takes_the_step_that_its_view_calls_for() {
    let (on, off, changing) = (Some(PowerState::On), Some(PowerState::Off), Some(PowerState::Changing));
    let (nothing, late, other) = (json!({}), json!({"later": 61}), json!({"machine": UUID.replace('3', "7")}));
    let (unfenced, drained) = (json!({"agent": {"spec": {"turn": "other"}}}), order(json!({"isNotReady": false})));
    let just_reset = json!({"sinceReset": 59});
    let persons_taint = json!({"node": {"spec": tainted()["node"]["spec"]}});
    for (stage, state, changes, expected) in [
        ("", on, &[&nothing][..], "to PoweringOff"),
        ("", on, &[&ready()], "to Refused"),
        ("", on, &[&ready(), &drained], "to PoweringOff"),
        ("", on, &[&booted()], "to Refused"),
        ("", on, &[&other], "to Refused"),
        ("", on, &[&json!({"same": ["m"]})], "to Refused"),
        ("", on, &[&json!({"node": {"spec": {"unschedulable": false}}})], "to Refused"),
        ("", None, &[&nothing], "to Refused"),
        ("", on, &[&late], "Finalizer"),
        ("", on, &[&unfenced], "Finalizer"),
        ("", on, &[&order(json!({"isWithdrawn": true}))], "Finalizer"),
        ("Done", on, &[&nothing], "Finalizer"),
        ("Done", on, &[&tainted()], "Untaint"),
        ("PoweringOff", on, &[&nothing], "ForceOff"),
        ("PoweringOff", on, &[&ready()], "Wait"),
        ("PoweringOff", on, &[&order(json!({"isWithdrawn": true}))], "Wait"),
        ("PoweringOff", changing, &[&late], "to Failed"),
        ("PoweringOff", on, &[&late, &ready()], "to Refused"),
        ("PoweringOff", on, &[&late, &just_reset], "Wait"),
        ("PoweringOff", on, &[&late, &just_reset, &ready()], "Wait"),
        ("PoweringOff", None, &[&late], "Stalled"),
        ("PoweringOff", off, &[&late], "to Off"),
        ("Off", off, &[&nothing], "Taint"),
        ("Off", off, &[&tainted()], "DeletePods"),
        ("Off", off, &[&drained], "to PoweringOn"),
        ("Off", on, &[&tainted()], "Untaint"),
        ("Off", changing, &[&tainted()], "Untaint"),
        ("Off", on, &[&nothing], "to On"),
        ("Off", None, &[&late], "Stalled"),
        ("Detaching", off, &[&json!({"volumes": ["v"]}), &late], "Stalled"),
        ("Detaching", off, &[&nothing], "to PoweringOn"),
        ("PoweringOn", off, &[&late], "On"),
        ("PoweringOn", off, &[&other], "Wait"),
        ("PoweringOn", off, &[&unfenced], "to Abandoned"),
        ("PoweringOn", None, &[&booted()], "to On"),
        ("On", off, &[&nothing], "On"),
        ("On", off, &[&late], "Stalled"),
        ("On", on, &[&late, &ready()], "Wait"),
        ("On", on, &[&booted()], "to Booted"),
        ("Booted", on, &[&tainted()], "Wait"),
        ("Booted", on, &[&tainted(), &ready()], "Untaint"),
        ("Booted", on, &[&tainted(), &late], "Untaint"),
        ("Booted", on, &[&persons_taint, &ready()], "to Done"),
    ] {
        let change = all(&Vec::from_iter(changes.iter().copied().cloned()));
        assert_eq!(step(view(stage, state, change.clone())), expected, "{stage} {state:?} {change}");
    }
}

#[test]
fn a_cycle_that_was_cut_short_stays_on_record_while_its_reset_may_land_and_while_the_machine_is_off() {
    let ended = json!({"power": {"metadata": {"finalizers": []}}, "agent": {"spec": {"turn": "other"}}});
    for (state, later, stays) in [(PowerState::On, 5, true), (PowerState::Off, 61, true), (PowerState::On, 61, false)] {
        for stage in ["Abandoned", "Failed"] {
            let step = next(&view(stage, Some(state), all(&[ended.clone(), booted(), json!({"later": later})])));
            assert!(matches!(&step, PowerStep::Record(status) if status.cycle.is_some() == stays), "{step:?}");
        }
    }
}

#[test]
fn a_failed_cycle_stays_on_record_until_its_turn_has_ended() {
    let back = all(&[json!({"power": {"metadata": {"finalizers": []}}, "later": 61}), booted()]);
    let step = next(&view("Failed", Some(PowerState::On), back));
    assert!(matches!(&step, PowerStep::Record(status) if status.cycle.is_some()), "{step:?}");
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn nothing_is_taken_from_a_node_unless_its_own_machine_is_off_now_and_on_record(
        stage in select(&STAGES[..]),
        state in select(vec![None, Some(PowerState::On), Some(PowerState::Off), Some(PowerState::Changing)]),
        flags: [bool; 6],
    ) {
        let [is_other, is_unfenced, is_ready, ..] = flags;
        let changes = [json!({"machine": UUID.replace('3', "7")}), json!({"agent": {"spec": {"turn": "other"}}}), ready(), booted(), tainted(), json!({"later": 1_000_000})];
        let changes = Vec::from_iter(changes.into_iter().zip(flags).filter_map(|(change, is_made)| is_made.then_some(change)));
        match &*step(view(stage, state, all(&changes))) {
            "Taint" | "DeletePods" => prop_assert!(stage == "Off" && state == Some(PowerState::Off) && !is_other && !is_unfenced),
            "ForceOff" => prop_assert!(stage == "PoweringOff" && !is_ready && !is_other && !is_unfenced),
            "On" => prop_assert!(["PoweringOn", "On"].contains(&stage) && !is_other && !is_unfenced),
            _ => {}
        }
    }
}
