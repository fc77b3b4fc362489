//! `keelson status`, as text.

use std::time::Duration;

use jiff::Timestamp;
use keelson_api::{node_agent::Need, values::show_duration};

use super::report::{Named, StatusReport};
use crate::{
    cli::output::{self, row},
    reboot::model::reasons::Reason,
    text::counted,
};

/// Without `now`, no line changes with time alone.
pub fn lines(report: &StatusReport, now: Option<Timestamp>) -> Vec<String> {
    let mut lines = Vec::from_iter(report.roll.iter().flat_map(|roll| [roll.line(), String::new()]));
    let mut policies = vec![row(["POLICY", "NODES", "NEED REBOOT", "IN TURN", "NEXT WINDOW", "STATE", "DETAIL"])];
    policies.extend(report.policies.iter().map(|Named { name, status }| {
        let window = status.next_window.as_ref().map_or_else(
            || if Reason::of(&status.state) == Some(Reason::Stalled) { "-" } else { "now" }.into(),
            |opens| opens.0.to_string(),
        );
        let counts = [status.nodes, status.need_reboot, status.in_turn].map(|count| count.to_string());
        row([name, &counts[0], &counts[1], &counts[2], &window, &status.state, &status.message])
    }));
    match report.policies.is_empty() {
        true => lines.push("There is no RebootPolicy, so nodes reboot only on request.".into()),
        false => lines.extend(output::table(&policies)),
    }
    if !report.upgrades.is_empty() {
        let mut upgrades = vec![row(["UPGRADE", "NODES", "DONE", "IN TURN", "WAITING", "FAILED", "STATE", "DETAIL"])];
        upgrades.extend(report.upgrades.iter().map(|Named { name, status }| {
            let counts =
                [status.nodes, status.done, status.in_turn, status.waiting, status.failed].map(|it| it.to_string());
            row([name, &counts[0], &counts[1], &counts[2], &counts[3], &counts[4], &status.state, &status.message])
        }));
        lines.push(String::new());
        lines.extend(output::table(&upgrades));
    }

    /// Past this many, nodes with nothing to report are only counted.
    const QUIET_NODES_LISTED: usize = 20;
    let (quiet, mut listed): (Vec<_>, Vec<_>) =
        report.nodes.iter().partition(|node| node.message.is_empty() && node.phase.is_none());
    listed.sort_by_key(|node| (node.phase.is_none(), node.position));
    let unlisted = if quiet.len() > QUIET_NODES_LISTED { quiet.len() } else { 0 };
    listed.extend(quiet.into_iter().skip(unlisted));
    let mut nodes = vec![row(["NODE", "POLICY", "REBOOT", "AGENT", "PHASE", "FOR", "DETAIL"])];
    nodes.extend(listed.iter().map(|node| {
        let need = match node.need {
            Need::Required => "required",
            Need::NotRequired => "no",
            Need::Unknown => "cannot tell",
        };
        let phase = match (node.phase, node.position) {
            (Some(phase), Some(position)) => format!("{phase:?} #{position}"),
            (Some(phase), None) => format!("{phase:?}"),
            (None, _) => "-".into(),
        };
        let time = now.zip(node.phase_since.as_ref()).map(|(now, since)| {
            show_duration(Duration::from_secs(now.duration_since(since.0).as_secs().max(0) as u64))
        });
        let agent = if node.agent_running { "running" } else { "missing" };
        row([
            &node.name,
            node.policy.as_deref().unwrap_or("-"),
            need,
            agent,
            &phase,
            &time.unwrap_or("-".into()),
            &node.message,
        ])
    }));
    lines.push(String::new());
    lines.extend(output::table(&nodes));
    lines.extend(
        (unlisted > 0).then(|| format!("{} need nothing; `-o json` lists all.", counted(unlisted, "more node"))),
    );
    lines.extend(listed.iter().flat_map(|node| node.expected_blockers().map(|line| format!("{}: {line}", node.name))));
    lines.extend(report.next.iter().flat_map(|next| [String::new(), format!("Next: {next}")]));
    lines
}
