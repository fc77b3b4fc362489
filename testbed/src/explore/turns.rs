//! The turns in a history. Each attempt of a NodeReboot is one.

use serde_json::Value;

use super::{
    history::{History, Moment, SLACK, is_cordoned, is_open},
    scenario::Scenario,
};
use crate::api::{name, text};

pub struct Turn {
    pub node: String,
    /// The earliest revision that Keelson may have read when it decided on this turn.
    pub decided: u64,
    pub start: Moment,
    /// The reboot, or without one the start of its upgrade.
    pub order: Option<Moment>,
    pub has_rebooted: bool,
    /// The first revision with a new boot id, or the end of an upgrade that needs none.
    pub boot: Option<u64>,
    /// Never reached if it is still under way.
    pub end: Moment,
    /// The phase in which it ended.
    pub outcome: String,
    pub reason: String,
}

pub fn is_under_way(request: &Value) -> bool {
    matches!(text(&request["status"]["phase"]), "Draining" | "Upgrading" | "Rebooting" | "Recovering")
}

pub fn of(scenario: &Scenario, history: &History) -> Vec<Turn> {
    let mut turns = Vec::new();
    for request in history.all("nodereboots") {
        let node = text(&request.first()["spec"]["nodeName"]);
        let mut pending_since = request.0[0].at.revision;
        for said in request.onsets(is_under_way).map(|version| version.at) {
            // The cordon may come before the status that reports it.
            let cordons = history.node(node).onsets(is_cordoned).map(|version| version.at);
            let start = cordons.filter(|at| (pending_since..said.revision).contains(&at.revision)).last();
            let start = start.filter(|_| is_cordoned(history.node(node).at(said.revision))).unwrap_or(said);
            let last = request.0.iter().find(|it| it.at.revision > said.revision && !is_under_way(&it.object));
            let end = last.map_or(Moment { revision: u64::MAX, time: f64::MAX }, |version| version.at);
            pending_since = end.revision;
            let is_within = |at: &Moment| (start.revision..end.revision).contains(&at.revision);
            let (versions, boot_id) = (history.node(node), |node: &Value| node["status"]["nodeInfo"]["bootID"].clone());
            let old_boot = boot_id(versions.at(start.revision));
            let boots = versions.onsets(|node| boot_id(node) != old_boot).map(|version| version.at);
            let reboot = history.orders.iter().find(|(at, host)| host == node && is_within(at)).map(|(at, _)| *at);
            let run = history.runs.iter().find(|run| run.node == node && is_within(&run.start));
            let needs_no_boot = reboot.is_none() && scenario.upgrade.as_ref().is_some_and(|it| it.reboot == "Never");
            let upgraded = run.filter(|run| run.has_succeeded && needs_no_boot).and_then(|run| run.end);
            turns.push(Turn {
                node: node.into(),
                decided: history.revision_by(start.time - SLACK).clamp(request.0[0].at.revision, start.revision),
                start,
                order: reboot.or(run.map(|run| run.start)),
                has_rebooted: reboot.is_some(),
                boot: boots.into_iter().find(is_within).or(upgraded).map(|at| at.revision),
                end,
                outcome: last.map_or("", |version| text(&version.object["status"]["phase"])).into(),
                reason: last.map_or("", |version| text(&version.object["status"]["reason"])).into(),
            });
        }
    }
    turns.sort_by_key(|turn| turn.start.revision);
    turns
}

/// The last that had begun on this node.
pub fn latest<'a>(turns: &'a [Turn], node: &str, revision: u64) -> Option<&'a Turn> {
    turns.iter().rfind(|turn| turn.node == node && turn.start.revision <= revision)
}

impl Turn {
    /// Whether one other node was fit to take a pod all the way from the start of this turn to that revision.
    pub fn had_room(&self, history: &History, turns: &[Turn], to: u64, fits: impl Fn(&str) -> bool) -> bool {
        history.all("nodes").any(|versions| {
            let node = name(versions.first());
            let overlaps = |turn: &Turn| turn.start.revision <= to && turn.end.revision > self.start.revision;
            node != self.node
                && fits(node)
                && !turns.iter().any(|turn| turn.node == node && overlaps(turn))
                && versions.during(self.decided, to).all(is_open)
        })
    }
}
