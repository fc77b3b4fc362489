//! The whole roll in one line: how far it is, what blocks it, and when it should end.

use jiff::Timestamp;
use keelson_api::{
    NodeReboot,
    node_reboot::{Action, Phase},
};
use serde::Serialize;

use crate::{
    reboot::{
        model::reasons::Reason,
        schedule::{
            estimate,
            pass::Pass,
            policy_status::is_stuck,
            queue::{QueueEntry, QueueState},
        },
    },
    text::clip,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RollSummary {
    /// These two count the turns that have ended since the oldest open request was made.
    done: usize,
    failed: usize,
    in_turn: usize,
    left: usize,
    /// Absent while some turn moves or can start.
    blocked_by: Option<String>,
    /// Once nothing blocks.
    estimated_finish: Option<Timestamp>,
}

impl RollSummary {
    pub fn of(pass: &Pass, queue: &[QueueEntry]) -> Option<Self> {
        let all = || pass.fleet.requests.iter().map(AsRef::<NodeReboot>::as_ref);
        let turns = Vec::from_iter(all().filter(|request| request.turn().is_some()));
        let open = || turns.iter().copied().chain(queue.iter().map(|entry| &**entry.request));
        let of_roll = |request: &&NodeReboot| request.spec.action != Action::Drain && request.spec.fault.is_none();
        let began = open().filter(of_roll).map(|request| &request.metadata.creation_timestamp).min()?;
        let ended = |phase| {
            let is_since = |it: &&NodeReboot| it.status.as_ref().is_some_and(|status| status.finished_at >= *began);
            all().filter(of_roll).filter(is_since).filter(|request| request.phase() == phase).count()
        };
        let is_moving = turns.iter().any(|turn| !is_stuck(turn)) || queue.iter().any(|it| it.state.is_at_the_front());
        let says = |it: &NodeReboot| Some(format!("{}: {}", it.spec.node_name, it.status.as_ref()?.message));
        let held = queue.iter().find_map(|entry| match &entry.state {
            QueueState::Held(blocker) if blocker.reason != Reason::Queued => Some(blocker.message.clone()),
            QueueState::SetBack => says(entry.request),
            _ => None,
        });
        let stuck = turns.iter().find(|turn| !turn.has_freed_slot()).and_then(|turn| says(turn));
        Some(Self {
            done: ended(Phase::Succeeded),
            failed: ended(Phase::Failed),
            in_turn: turns.iter().copied().filter(of_roll).filter(|turn| turn.phase() != Phase::Failed).count(),
            left: open().filter(of_roll).filter(|request| request.is_waiting()).count(),
            blocked_by: stuck.or(held).filter(|_| !is_moving),
            estimated_finish: estimate::of(pass, open()).end,
        })
    }

    pub fn line(&self) -> String {
        let Self { done, failed, in_turn, left, .. } = self;
        let failed = if *failed > 0 { format!(", {failed} failed") } else { String::new() };
        let once = if self.blocked_by.is_some() { " at the earliest" } else { "" };
        let end = self.estimated_finish.map(|end| format!("; it should end at {}{once}", end.strftime("%FT%H:%MZ")));
        let blocked = self.blocked_by.as_ref().map(|why| format!(". Blocked: {}", clip(why, 300)));
        format!(
            "Roll: {done} done{failed}, {in_turn} in turn, {left} left{}{}",
            end.unwrap_or_default(),
            blocked.unwrap_or_default()
        )
    }
}
