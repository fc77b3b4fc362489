//! What the agent reports, and whether it reboots. Pure.
//!
//! The agent reboots only after a write that claims the order, conditional on the object in which it saw that order.

use jiff::Timestamp;
use keelson_api::{
    NodeAgent,
    node_agent::{Claim, Need, NodeAgentStatus, TriggerAnswer},
    values::stored_time,
};

use super::{
    boot::{Boot, BootIdError},
    logind::Obstacles,
};
use crate::text::{clip, one_line};

/// The order that this process has begun to carry out.
pub struct ClaimedOrder {
    pub turn: String,
    pub refusal: Option<String>,
}

pub struct HostState<'a> {
    pub boot: &'a Result<Boot, BootIdError>,
    pub answers: Vec<TriggerAnswer>,
    pub claimed_order: Option<&'a ClaimedOrder>,
    pub obstacles: Obstacles,
    pub now: Timestamp,
}

/// An idle host is not asked, so that a package run on it costs no write. Nor is one that is going down.
pub fn needs_obstacles(object: &NodeAgent, answers: &[TriggerAnswer], claimed_order: Option<&ClaimedOrder>) -> bool {
    let had_one = object.status.as_ref().is_some_and(|it| it.inhibited_by.is_some() || it.cannot_reboot.is_some());
    let is_going_down =
        claimed_order.is_some_and(|it| it.refusal.is_none() && object.spec.turn.as_ref() == Some(&it.turn));
    (had_one || object.spec.turn.is_some() || Need::of_all(answers.iter()) == Need::Required) && !is_going_down
}

/// The status to write, and whether to reboot once it is written.
pub fn decide(object: &NodeAgent, host: HostState) -> (NodeAgentStatus, bool) {
    let boot_id = host.boot.as_ref().map_or("", |boot| &boot.id);
    let before = object.report_for(boot_id);
    let need = if host.boot.is_ok() { Need::of_all(host.answers.iter()) } else { Need::Unknown };
    let new_claim = claim(object, boot_id, &host);
    let mut claim = new_claim.clone().or_else(|| object.claim().cloned());
    if let Some((claim, claimed_order)) =
        claim.as_mut().zip(host.claimed_order).filter(|(claim, claimed_order)| claim.turn == claimed_order.turn)
    {
        claim.refusal = claimed_order.refusal.as_ref().map(|refusal| clip(&one_line(refusal), 512));
    }

    let boot_error = host.boot.as_ref().err().map(ToString::to_string);
    let messages = boot_error.iter().chain(host.answers.iter().map(|answer| &answer.message));
    let messages: Vec<_> = messages.filter(|message| !message.is_empty()).map(String::as_str).collect();
    let booted_at = || Some(stored_time(host.boot.as_ref().ok()?.began?));
    let need_since = || before.and_then(|before| before.need_since.clone()).unwrap_or(stored_time(host.now));
    let status = NodeAgentStatus {
        running: true,
        version: env!("CARGO_PKG_VERSION").into(),
        boot_id: boot_id.into(),
        // The kernel's figure wanders as the clock is adjusted, and the agent writes on change only.
        booted_at: before.and_then(|before| before.booted_at.clone()).or_else(booted_at),
        need,
        need_since: (need == Need::Required).then(need_since),
        message: clip(&one_line(&messages.join("; ")), 2048),
        pong: object.spec.ping.clone(),
        claim,
        triggers: host.answers,
        inhibited_by: host.obstacles.inhibited_by,
        cannot_reboot: host.obstacles.cannot_reboot,
        os: None,
    };
    (status, new_claim.is_some())
}

fn claim(object: &NodeAgent, boot_id: &str, host: &HostState) -> Option<Claim> {
    let (spec, order) = (&object.spec, object.spec.order.as_ref()?);
    let is_for_us = spec.turn.as_ref() == Some(&order.turn) && order.node_uid == spec.node_uid;
    let ends_this_boot = !boot_id.is_empty() && order.boot_id == boot_id;
    let under_way = host.claimed_order.is_some_and(|claimed_order| claimed_order.turn == order.turn);
    if !is_for_us || !ends_this_boot || under_way || host.obstacles.inhibited_by.is_some() {
        return None;
    }
    let attempts = match object.claim() {
        None if host.now < order.claim_by.0 => 1,
        // An earlier process claimed it, and may have died before it acted.
        Some(claim) if claim.refusal.is_none() && host.now < order.expires_at.0 => claim.attempts.saturating_add(1),
        _ => return None,
    };
    Some(Claim { turn: order.turn.clone(), attempts, refusal: None })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn reboots(change: impl FnOnce(&mut Value), claimed_order: Option<&ClaimedOrder>, minute: u8) -> bool {
        let order = json!({
            "turn": "t", "nodeUID": "n", "bootID": "b", "claimBy": "2027-01-01T00:02:00Z", "expiresAt": "2027-01-01T00:15:00Z",
        });
        let mut object = json!({"metadata": {}, "spec": {"nodeUID": "n", "turn": "t", "order": order}});
        change(&mut object);
        let boot = Ok(Boot { id: "b".into(), began: None });
        let now = format!("2027-01-01T00:{minute:02}:00Z").parse().unwrap();
        let obstacles = Obstacles { inhibited_by: object["inhibitor"].as_str().map(Into::into), cannot_reboot: None };
        let host = HostState { boot: &boot, answers: Vec::new(), claimed_order, obstacles, now };
        decide(&serde_json::from_value(object).unwrap(), host).1
    }

    #[test]
    fn no_order_is_claimed_under_an_inhibitor() {
        assert!(!reboots(|object| object["inhibitor"] = json!("APT"), None, 1));
    }

    #[test]
    fn an_order_is_taken_only_for_this_turn_node_and_boot_and_in_time() {
        assert!(reboots(|_| (), None, 1));
        assert!(!reboots(|_| (), None, 2));
        for field in ["turn", "nodeUID", "bootID"] {
            assert!(!reboots(|object| object["spec"]["order"][field] = json!("other"), None, 1), "{field}");
        }
    }

    #[test]
    fn a_claimed_order_is_repeated_only_by_a_new_process_until_it_expires_or_is_refused() {
        let claimed = |object: &mut Value| object["status"] = json!({"claim": {"turn": "t", "attempts": 1}});
        assert!(reboots(claimed, None, 14));
        assert!(!reboots(claimed, None, 15));
        assert!(!reboots(claimed, Some(&ClaimedOrder { turn: "t".into(), refusal: None }), 1));
        let refused =
            |object: &mut Value| object["status"] = json!({"claim": {"turn": "t", "attempts": 1, "refusal": "no"}});
        assert!(!reboots(refused, None, 1));
    }
}
