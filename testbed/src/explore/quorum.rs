//! Checks which nodes were out together: `maxConcurrent`, the datastore's majority, and the last API server.

use super::{
    Finding, Promise,
    history::{History, Moment, SLACK, is_ready},
    scenario::{Node, Role, Scenario},
    turns::{self, Turn},
};

pub fn check(scenario: &Scenario, history: &History, turns: &[Turn]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut find =
        |promise, at: Moment, what| findings.push(Finding { promise, revision: at.revision, app: String::new(), what });
    for turn in turns {
        let others = turns.iter().filter(|other| other.node != turn.node && holds_slot(other, turn.start));
        let together: Vec<_> = others.chain([turn]).map(|turn| turn.node.as_str()).collect();
        if together.len() > scenario.policy.max_concurrent {
            find(Promise::MaxConcurrent, turn.start, format!("{together:?} were in a turn at once"));
        }
        let members: Vec<_> = together.iter().filter(|node| scenario.role(node).is_member()).collect();
        if members.len() > 1 {
            find(Promise::Quorum, turn.start, format!("the members {members:?} were in a turn at once"));
        }

        let Some(order) = turn.order.filter(|_| !scenario.policy.allow_outage) else { continue };
        let count = |runs_it: fn(Role) -> bool, component| {
            let all: Vec<_> = scenario.nodes.iter().filter(|node| runs_it(node.role)).collect();
            let others = all.iter().filter(|node| node.name != turn.node);
            let up = others.filter(|node| was_up(history, turns, node, component, turn.decided, order.revision));
            (all.len() > 1 && runs_it(scenario.role(&turn.node))).then(|| (up.count(), all.len()))
        };
        if let Some((up, all)) = count(Role::is_member, "etcd").filter(|(up, all)| 2 * up <= *all) {
            find(Promise::Quorum, order, format!("{} rebooted, which left {up} of {all} members up", turn.node));
        }
        if let Some((0, all)) = count(Role::is_api_server, "kube-apiserver") {
            find(Promise::Quorum, order, format!("{} rebooted, which left none of {all} API servers up", turn.node));
        }
    }
    findings
}

/// A turn's last status may be written a moment after its slot is freed, so the phase alone proves nothing.
fn holds_slot(turn: &Turn, at: Moment) -> bool {
    (turn.start.revision..turn.end.revision).contains(&at.revision)
        && (turn.boot.is_some_and(|boot| boot > at.revision) || turn.end.time > at.time + SLACK)
}

/// At any moment between these revisions, and since its own last reboot.
fn was_up(history: &History, turns: &[Turn], node: &Node, component: &str, from: u64, to: u64) -> bool {
    let rebooted = turns::latest(turns, &node.name, to)
        .filter(|turn| turn.has_rebooted && turn.order.is_some_and(|at| at.revision < to));
    let from = from.max(rebooted.map_or(0, |turn| turn.boot.unwrap_or(u64::MAX)));
    let static_pods = history.pods(&format!("{component}-{}", node.name));
    from <= to && static_pods.into_iter().chain([history.node(&node.name)]).all(|it| it.during(from, to).any(is_ready))
}
