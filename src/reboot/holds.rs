//! Everything but the budget that keeps a node from being drained. The queue asks before a turn starts, and the
//! turn asks again at every step up to the order.

use jiff::Timestamp;

use super::{
    fleet::Ledger,
    mirror,
    objects::Node,
    policy::{Governor, Policy},
    quorum::ControlPlane,
    reasons,
    rivals::Sighting,
};
use crate::{
    api::{
        NodeAgent, NodeReboot, marks,
        node_agent::Need,
        node_reboot::{Action, Ignore},
        reboot_policy::Mode,
    },
    cluster::stored::Stored,
    text::{counted, some_of},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Hold {
    pub reason: &'static str,
    pub message: String,
    /// It holds all of a policy's nodes, and so is announced once, on the policy.
    pub fleet_wide: bool,
}

impl Hold {
    pub fn node(reason: &'static str, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), fleet_wide: false }
    }

    pub fn fleet(policy: &Policy, reason: &'static str, message: String) -> Self {
        Self { reason, message, fleet_wide: policy.name().is_some() }
    }
}

/// One node, with what governs it.
#[derive(Clone, Copy)]
pub struct Standing<'a> {
    pub node: &'a Node,
    pub agent: Option<&'a NodeAgent>,
    pub governor: Governor<'a>,
    /// What is said of another tool that runs on it.
    pub rival: Option<&'a Sighting>,
    pub ledger: &'a Ledger,
    pub control_plane: &'a ControlPlane,
    pub now: Timestamp,
}

/// What holds every node of a policy. A request may be excused from the calendar.
pub fn on_policy(policy: &Policy, ledger: &Ledger, request: Option<&NodeReboot>, now: Timestamp) -> Option<Hold> {
    let hold = |reason, message| Some(Hold::fleet(policy, reason, message));
    let (label, resume) = (policy.label(), policy.resume_command());
    if !policy.faults.is_empty() {
        return hold(
            reasons::STALLED,
            format!("{label} holds its nodes until this is corrected: {}", policy.faults.join("; ")),
        );
    }
    if let Some(halt) = halt(policy, ledger, request) {
        return Some(halt);
    }
    if policy.is_paused() {
        return hold(reasons::PAUSED, format!("{label} is paused; {resume} lets it go on"));
    }
    if policy.spec().mode == Mode::Observe {
        return hold(reasons::OBSERVING, format!("{label} only observes; set its mode to Reboot to let turns start"));
    }
    let command = request.map_or(Action::Reboot, |request| request.spec.action).command();
    let heeds = |part| request.is_none_or(|request| !request.spec.ignore.contains(&part));
    if let Some(freeze) = policy.calendar.freeze_at(now).filter(|_| heeds(Ignore::Freeze)) {
        let why = if freeze.reason.is_empty() { String::new() } else { format!(" ({})", freeze.reason) };
        let way_out = format!("`keelson {command} NODE --ignore freeze` does not wait");
        return hold(reasons::FROZEN, format!("{label} is in a freeze{why} until {}; {way_out}", freeze.until));
    }
    if heeds(Ignore::Window) && !policy.calendar.in_window(now) {
        let next = policy.calendar.next_open(now).map_or_else(|| "no later date".into(), |time| time.to_string());
        let way_out = format!("`keelson {command} NODE --ignore window` does not wait");
        return hold(
            reasons::OUTSIDE_WINDOW,
            format!("{label} is outside its windows, and the next opens at {next}; {way_out}"),
        );
    }
    None
}

pub fn halt(policy: &Policy, ledger: &Ledger, request: Option<&NodeReboot>) -> Option<Hold> {
    // With no policy every turn is a person's. One who asks again after a failure has seen it.
    let asked =
        request.filter(|_| policy.name().is_none()).and_then(|request| request.metadata.creation_timestamp.as_ref());
    let failures: Vec<_> =
        ledger.failures_under(policy.uid()).filter(|failure| asked.is_none_or(|asked| *asked < failure.at)).collect();
    if failures.len() < policy.spec().max_failures.max(1) as usize {
        return None;
    }
    let message = format!(
        "{} halted after {}: {}. Find the cause, then run {}",
        policy.label(),
        counted(failures.len(), "failed turn"),
        some_of(failures.iter().map(|failure| format!("{} ({})", failure.node_name, failure.reason))),
        policy.resume_command(),
    );
    Some(Hold::fleet(policy, reasons::HALTED, message))
}

impl Standing<'_> {
    /// What stops a turn from starting, and sends one back that has not yet given its order.
    pub fn hold(&self, request: &NodeReboot) -> Option<Hold> {
        self.hold_under(|| on_policy(self.governor.policy, self.ledger, Some(request), self.now))
    }

    /// Who else claims the node: a second policy, or another tool. It is worth saying before any reboot is due.
    pub fn dispute(&self) -> Option<Hold> {
        let (Governor { policy, tied_with }, name) = (self.governor, self.node.title());
        if let Some(other) = tied_with {
            let message = format!(
                "{} and {} both select {name} at priority {}; raise one priority or narrow one selector",
                policy.label(),
                other.label(),
                policy.spec().priority,
            );
            return Some(Hold::node(reasons::POLICY_TIE, message));
        }
        self.rival.map(|rival| Hold::node(reasons::RIVAL, format!("{name}: {rival}")))
    }

    pub fn hold_under(&self, policy_hold: impl FnOnce() -> Option<Hold>) -> Option<Hold> {
        let (policy, name) = (self.governor.policy, self.node.title());
        if let Some(dispute) = self.dispute() {
            return Some(dispute);
        }
        if let Some(key) = mirror::pause(self.node, policy) {
            return Some(Hold::node(
                reasons::NODE_HELD,
                format!("{name} is annotated {key}; remove that to let it go"),
            ));
        }
        if self.node.is_held() {
            return Some(Hold::node(
                reasons::NODE_HELD,
                format!("{name} is marked {}; remove the mark to let it go", marks::HOLD),
            ));
        }
        policy_hold().or_else(|| self.quorum())
    }

    /// What stops a turn from starting, but is no reason to undo one.
    pub fn hold_at_start(&self, request: &NodeReboot) -> Option<Hold> {
        let name = self.node.title();
        if request.is_automatic() && !self.node.status.ready {
            let message = format!("{name} is not Ready; it waits until it is, or for `keelson reboot {name}`");
            return Some(Hold::node(reasons::NODE_NOT_READY, message));
        }
        let absence = || self.agent_absence().map(|message| Hold::node(reasons::NO_AGENT, message));
        if let Some(hold) =
            absence().or_else(|| self.host_objection()).filter(|_| request.spec.action == Action::Reboot)
        {
            return Some(hold);
        }
        let report = self.agent.and_then(|agent| agent.report_for(self.node.boot_id()));
        let unsure = report.filter(|_| request.is_automatic() && self.need() == Some(Need::Unknown))?;
        Some(Hold::node(
            reasons::NEED_UNKNOWN,
            format!("the agent cannot tell whether {name} needs a reboot: {}", unsure.message),
        ))
    }

    /// Why the host, by its agent's word, must not or cannot reboot now.
    pub fn host_objection(&self) -> Option<Hold> {
        let (name, report) = (self.node.title(), self.agent?.report_for(self.node.boot_id())?);
        let inhibited = report.inhibited_by.as_ref().map(|holder| {
            let message =
                format!("a shutdown inhibitor on {name} is held by {holder}; the reboot waits until it is released");
            Hold::node(reasons::INHIBITED, message)
        });
        inhibited.or_else(|| {
            Some(Hold::node(
                reasons::CANNOT_REBOOT,
                format!("{name} could not be rebooted: {}", report.cannot_reboot.as_ref()?),
            ))
        })
    }

    /// Why the node's agent cannot be counted on.
    pub fn agent_absence(&self) -> Option<String> {
        let why = match self.agent.and_then(|agent| Some((agent, agent.status.as_ref()?))) {
            None => "none has ever reported".to_owned(),
            Some((_, status)) if !status.running => "it has shut down".to_owned(),
            Some((_, status)) if status.boot_id.is_empty() => status.message.clone(),
            Some((_, status)) if status.boot_id != self.node.boot_id() => {
                format!(
                    "its last report is of boot {:?}, and the kubelet's of {:?}",
                    status.boot_id,
                    self.node.boot_id()
                )
            }
            Some((agent, _)) if !agent.has_answered() => "it does not answer".to_owned(),
            Some(_) => return None,
        };
        Some(format!("{} has no running agent: {why}; check its keelson-agent pod", self.node.title()))
    }

    fn quorum(&self) -> Option<Hold> {
        let allows_outage = self.governor.policy.spec().allow_control_plane_outage;
        let objection =
            (self.node.is_control_plane() && !allows_outage).then(|| self.control_plane.objection(self.node))?;
        objection.map(|message| Hold::node(reasons::QUORUM, message))
    }

    /// Why the operator does not ask for a reboot of its own accord, whatever the agent reports.
    pub fn restraint(&self) -> Option<String> {
        let (policy, name) = (self.governor.policy, self.node.title());
        if let Some(rival) = self.rival.filter(|rival| rival.is_lasting) {
            return Some(rival.to_string());
        }
        if policy.name().is_none() {
            return Some(format!("no RebootPolicy governs {name}; apply one, or run `keelson reboot {name}`"));
        }
        if policy.spec().mode == Mode::Observe {
            return Some(format!("{} only observes", policy.label()));
        }
        let spec = &self.agent?.spec;
        if spec.quarantined_boot_id.as_deref() == Some(self.node.boot_id()) {
            return Some(format!("the need survived the last reboot; fix the trigger, or run `keelson reboot {name}`"));
        }
        if self.ledger.failures_under(policy.uid()).any(|failure| failure.node_uid == self.node.id()) {
            return Some(format!("its last turn failed; {} lets it try again", policy.resume_command()));
        }
        let snoozed = spec.snoozed_until.as_ref().filter(|until| until.0 > self.now)?;
        Some(format!("its turn was cancelled; the operator asks again at {}", snoozed.0))
    }

    /// The agent's word for this boot, unless a person has asked in an update operator's annotation.
    pub fn need(&self) -> Option<Need> {
        let report = self.agent?.report_for(self.node.boot_id())?;
        Some(if mirror::is_asked_for(self.node, self.governor.policy) { Need::Required } else { report.need })
    }

    /// Why one of the operator's own requests no longer stands.
    pub fn withdrawal(&self, request: &NodeReboot) -> Option<String> {
        if !request.is_automatic() {
            return None;
        }
        let need_gone = self.need() == Some(Need::NotRequired);
        self.restraint().or_else(|| need_gone.then(|| format!("{} no longer needs a reboot", self.node.title())))
    }
}
