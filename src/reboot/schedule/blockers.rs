//! What keeps one node from being drained, by the state of the node and of its policy. `queue` adds gates and `limits`.
//!
//! The queue asks before a turn starts. The turn asks `NodeState::blocker` again at every step up to the order.

use jiff::Timestamp;
use keelson_api::{
    NodeAgent, NodePower, NodeReboot, marks,
    node_agent::Need,
    node_reboot::{Action, Ignore},
    node_upgrade::RebootAfterUpgrade,
    reboot_policy::Mode,
};

use super::{health::FleetHealth, needs::Needs};
use crate::{
    cluster::meta::Meta,
    reboot::{
        compat::{flatcar, other_tools::OtherTool},
        model::{
            ledger::Ledger,
            objects::Node,
            policy::{Policy, PolicyMatch},
            quorum::ControlPlane,
            reasons::Reason,
            upgrade::{Upgrade, UpgradeNeed, Upgrades},
            verify::VerifyResults,
        },
    },
    text::{counted, some_of},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Blocker {
    pub reason: Reason,
    pub message: String,
    /// It blocks all of a policy's nodes, and so is announced once, on the policy.
    pub fleet_wide: bool,
}

impl Blocker {
    pub fn node(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason, message: message.into(), fleet_wide: false }
    }

    pub fn fleet(policy: &Policy, reason: Reason, message: String) -> Self {
        Self { reason, message, fleet_wide: policy.name().is_some() }
    }
}

/// One node, with what governs it.
#[derive(Clone, Copy)]
pub struct NodeState<'a> {
    pub node: &'a Node,
    pub agent: Option<&'a NodeAgent>,
    pub policy_match: PolicyMatch<'a>,
    /// What is said of another tool that runs on it.
    pub other_tool: Option<&'a OtherTool>,
    pub ledger: &'a Ledger,
    pub control_plane: &'a ControlPlane,
    pub upgrades: &'a Upgrades,
    pub verify_results: Option<&'a VerifyResults>,
    pub power: Option<&'a NodePower>,
    pub health: &'a FleetHealth,
    pub now: Timestamp,
}

/// What blocks every node of a policy. A request may be excused from the calendar.
pub fn on_policy(policy: &Policy, ledger: &Ledger, request: Option<&NodeReboot>, now: Timestamp) -> Option<Blocker> {
    let blocker = |reason, message| Some(Blocker::fleet(policy, reason, message));
    let (label, resume) = (policy.label(), policy.resume_command());
    if !policy.errors.is_empty() {
        return blocker(
            Reason::Stalled,
            format!(
                "{label} is invalid, so none of its nodes is drained until you correct it: {}",
                policy.errors.join("; ")
            ),
        );
    }
    if let Some(halt) = halt(policy, ledger, request) {
        return Some(halt);
    }
    if policy.is_paused() {
        return blocker(Reason::Paused, format!("{label} is paused; {resume} lets it go on"));
    }
    if policy.spec().mode == Mode::Observe {
        return blocker(
            Reason::Observing,
            format!("{label} only observes; set its mode to Reboot to let it drain and reboot nodes"),
        );
    }
    let command = request.map_or(Action::Reboot, |request| request.spec.action).command();
    let heeds = |part| request.is_none_or(|request| !request.spec.ignore.contains(&part));
    if let Some(freeze) = policy.calendar.freeze_at(now).filter(|_| heeds(Ignore::Freeze)) {
        let why = if freeze.reason.is_empty() { String::new() } else { format!(" ({})", freeze.reason) };
        let way_out = format!("`keelson {command} NODE --ignore freeze` does not wait");
        let end = freeze.end().map_or_else(|| "with no end".into(), |end| format!("until {end}"));
        return blocker(Reason::Frozen, format!("{label} is in a freeze{why} {end}; {way_out}"));
    }
    if heeds(Ignore::Window) && !policy.calendar.in_window(now) {
        let next = policy.calendar.next_open(now).map_or_else(|| "no later date".into(), |time| time.to_string());
        let way_out = format!("`keelson {command} NODE --ignore window` does not wait");
        return blocker(
            Reason::OutsideWindow,
            format!("{label} is outside its windows, and the next opens at {next}; {way_out}"),
        );
    }
    None
}

pub fn halt(policy: &Policy, ledger: &Ledger, request: Option<&NodeReboot>) -> Option<Blocker> {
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
    Some(Blocker::fleet(policy, Reason::Halted, message))
}

impl<'a> NodeState<'a> {
    /// What stops a turn from starting, and sends one back that has not yet given its order.
    pub fn blocker(&self, request: &NodeReboot) -> Option<Blocker> {
        // No halt keeps a dead node's pods from running again.
        let ledger = if self.is_undrained(request) { &Ledger::default() } else { self.ledger };
        let power = || self.power_blocker().filter(|_| request.spec.action == Action::PowerCycle);
        (self.blocker_under(|| on_policy(self.policy_match.policy, ledger, Some(request), self.now)))
            .or_else(|| self.repair_blocker(request))
            .or_else(power)
    }

    /// Who else claims the node: a second policy, or another tool. It is worth saying before any reboot is due.
    pub fn conflict(&self) -> Option<Blocker> {
        let (PolicyMatch { policy, tied_with }, name) = (self.policy_match, self.node.name());
        if let Some(other) = tied_with {
            let message = format!(
                "{} and {} both select {name} at priority {}; raise one priority or narrow one selector",
                policy.label(),
                other.label(),
                policy.spec().priority,
            );
            return Some(Blocker::node(Reason::PolicyTie, message));
        }
        self.other_tool.map(|other_tool| Blocker::node(Reason::RivalTool, format!("{name}: {other_tool}")))
    }

    pub fn blocker_under(&self, policy_blocker: impl FnOnce() -> Option<Blocker>) -> Option<Blocker> {
        let (policy, name) = (self.policy_match.policy, self.node.name());
        if let Some(conflict) = self.conflict() {
            return Some(conflict);
        }
        if let Some(key) = flatcar::pause(self.node, policy) {
            return Some(Blocker::node(
                Reason::NodeHeld,
                format!("{name} is annotated {key}; remove that to let it be drained"),
            ));
        }
        if self.node.is_held() {
            return Some(Blocker::node(
                Reason::NodeHeld,
                format!("{name} has the label or annotation {}; remove that to let it be drained", marks::HOLD),
            ));
        }
        policy_blocker().or_else(|| self.quorum())
    }

    /// What stops a turn from starting, but is no reason to undo one.
    pub fn blocker_at_start(&self, request: &NodeReboot) -> Option<Blocker> {
        let name = self.node.name();
        let absence = || self.agent_absence().map(|message| Blocker::node(Reason::NoAgent, message));
        match request.spec.action {
            Action::PowerCycle if self.is_undrained(request) => return None,
            Action::PowerCycle => return absence().or_else(|| self.inhibitor()),
            Action::Reboot if request.is_repair() => return absence().or_else(|| self.host_blocker()),
            Action::Drain if request.is_repair() => {
                let message =
                    format!("{name} is not Ready, so its pods could not finish terminating; it waits until it is");
                return (!self.node.status.ready).then(|| Blocker::node(Reason::NodeNotReady, message));
            }
            Action::Reboot | Action::Drain => {}
        }
        let is_unknown = |it: &&Upgrade| it.is_active() && self.upgrade_need(it) == Some(UpgradeNeed::Unknown);
        if let Some(upgrade) = self.upgrades.declared.iter().find(is_unknown).filter(|_| request.is_automatic()) {
            let message = format!("it is not known yet whether NodeUpgrade {} is due on {name}", upgrade.name());
            return Some(Blocker::node(Reason::Queued, message));
        }
        if request.is_automatic() && !self.node.status.ready {
            let message = format!("{name} is not Ready; it waits until it is, or for `keelson reboot {name}`");
            return Some(Blocker::node(Reason::NodeNotReady, message));
        }
        let upgrade = self.upgrade_for(request);
        if upgrade.is_some_and(|(_, reboot)| reboot == RebootAfterUpgrade::Never) {
            // Whoever holds an inhibitor may be at work on the host's packages.
            return self.inhibitor().filter(|_| self.agent_absence().is_none());
        }
        if let Some(blocker) =
            absence().or_else(|| self.host_blocker()).filter(|_| request.spec.action == Action::Reboot)
        {
            return Some(blocker);
        }
        let rests_on_agent =
            request.is_automatic() && upgrade.is_none_or(|(_, reboot)| reboot != RebootAfterUpgrade::Always);
        let unsure = self.needs().filter(|needs| rests_on_agent && needs.overall() == Need::Unknown)?;
        Some(Blocker::node(
            Reason::NeedUnknown,
            format!("the agent cannot tell whether {name} needs a reboot: {}", unsure.agent_message()),
        ))
    }

    /// Why the host, by its agent's word, must not or cannot reboot now.
    pub fn host_blocker(&self) -> Option<Blocker> {
        let (name, report) = (self.node.name(), self.agent?.report_for(self.node.boot_id())?);
        let inhibited = report.inhibited_by.as_ref().map(|holder| {
            let message =
                format!("a shutdown inhibitor on {name} is held by {holder}; the reboot waits until it is released");
            Blocker::node(Reason::ShutdownInhibited, message)
        });
        inhibited.or_else(|| {
            Some(Blocker::node(
                Reason::CannotReboot,
                format!("{name} cannot be rebooted: {}", report.cannot_reboot.as_ref()?),
            ))
        })
    }

    pub fn inhibitor(&self) -> Option<Blocker> {
        self.host_blocker().filter(|blocker| blocker.reason == Reason::ShutdownInhibited)
    }

    /// Why the node's agent cannot be counted on.
    pub fn agent_absence(&self) -> Option<String> {
        let why = match self.agent.and_then(|agent| Some((agent, agent.status.as_ref()?))) {
            None => "none has ever reported".to_owned(),
            Some((_, status)) if !status.running => "it has shut down".to_owned(),
            Some((_, status)) if status.boot_id.is_empty() => status.message.clone(),
            Some((_, status)) if status.boot_id != self.node.boot_id() => {
                format!(
                    "it last reported the boot id {:?}, but the kubelet reports {:?}",
                    status.boot_id,
                    self.node.boot_id()
                )
            }
            Some((agent, _)) if !agent.has_answered() => "it does not answer".to_owned(),
            Some(_) => return None,
        };
        Some(format!("{} has no running agent: {why}; check its keelson-agent pod", self.node.name()))
    }

    pub fn quorum(&self) -> Option<Blocker> {
        let allows_outage = self.policy_match.policy.spec().allow_control_plane_outage;
        let blocker =
            (self.node.is_control_plane() && !allows_outage).then(|| self.control_plane.blocker(self.node))?;
        blocker.map(|message| Blocker::node(Reason::ControlPlaneQuorum, message))
    }

    /// Why the operator does not ask for a reboot of its own accord, whatever the agent reports.
    pub fn why_not_automatic(&self) -> Option<String> {
        let name = self.node.name();
        self.why_no_turn().or_else(|| {
            self.is_quarantined().then(|| {
                format!(
                    "{name} still asks for a reboot after its last one; fix the trigger, or run `keelson reboot {name}`"
                )
            })
        })
    }

    fn is_quarantined(&self) -> bool {
        self.agent.is_some_and(|agent| agent.spec.quarantined_boot_id.as_deref() == Some(self.node.boot_id()))
    }

    /// Why it asks for no turn of any kind.
    pub fn why_no_turn(&self) -> Option<String> {
        let (policy, name) = (self.policy_match.policy, self.node.name());
        if let Some(other_tool) = self.other_tool.filter(|other_tool| other_tool.is_lasting) {
            return Some(other_tool.to_string());
        }
        if policy.name().is_none() {
            return Some(format!("no RebootPolicy governs {name}; apply one, or run `keelson reboot {name}`"));
        }
        if policy.spec().mode == Mode::Observe {
            return Some(format!("{} only observes", policy.label()));
        }
        let spec = &self.agent?.spec;
        if self.ledger.failures_under(policy.uid()).any(|failure| failure.node_uid == self.node.uid()) {
            return Some(format!("its last turn failed; {} lets it try again", policy.resume_command()));
        }
        let snoozed = spec.snoozed_until.as_ref().filter(|until| until.0 > self.now)?;
        Some(format!("its turn was cancelled; it joins the queue again at {}", snoozed.0))
    }

    pub fn needs(&self) -> Option<Needs<'a>> {
        Needs::of(self.node, self.agent, self.policy_match.policy, self.now)
    }

    pub fn need(&self) -> Option<Need> {
        self.needs().map(|needs| needs.overall())
    }

    pub fn upgrade_need(&self, upgrade: &Upgrade) -> Option<UpgradeNeed<'a>> {
        upgrade.need(self.node, self.agent, self.verify_results, self.now)
    }

    /// In the order in which they run.
    pub fn due_upgrades(&self) -> impl Iterator<Item = &'a Upgrade> + use<'a> {
        let node_state = *self;
        let is_due = move |it: &&Upgrade| it.is_active() && node_state.upgrade_need(it) == Some(UpgradeNeed::Due);
        self.upgrades.declared.iter().filter(is_due)
    }

    /// The upgrade that this request's turn would run, and whether it would reboot after it.
    ///
    /// A person who passes over the policy's waits gets the reboot that they asked for, and no more.
    pub fn upgrade_for(&self, request: &NodeReboot) -> Option<(&'a Upgrade, RebootAfterUpgrade)> {
        let spec = &request.spec;
        let is_plain = spec.ignore.is_empty() && spec.ignore_gates.is_empty() && spec.ignore_waits.is_empty();
        let upgrade =
            self.due_upgrades().next().filter(|_| spec.action == Action::Reboot && spec.fault.is_none() && is_plain)?;
        let is_reboot_due = self.need() == Some(Need::Required) && self.agent_absence().is_none();
        let reboot = match upgrade.spec().reboot {
            _ if !request.is_automatic() => RebootAfterUpgrade::Always,
            RebootAfterUpgrade::Never if is_reboot_due && !self.is_quarantined() => RebootAfterUpgrade::IfRequired,
            reboot => reboot,
        };
        self.why_no_turn().is_none().then_some((upgrade, reboot))
    }

    /// Why the operator asks for a turn, if it does.
    pub fn cause_for_turn(&self) -> Option<String> {
        let reboot = self.needs().filter(|needs| needs.overall() == Need::Required && !self.is_quarantined());
        let upgrade = self.due_upgrades().next().map(|upgrade| format!("NodeUpgrade {} is due", upgrade.name()));
        let causes = Vec::from_iter(upgrade.into_iter().chain(reboot.map(|needs| needs.cause().into())));
        (!causes.is_empty() && self.why_no_turn().is_none()).then(|| causes.join(", and "))
    }

    /// The next moment at which time alone gives the node a need.
    pub fn next_due(&self) -> Option<Timestamp> {
        let upgrades = self.upgrades.declared.iter().filter_map(|upgrade| match self.upgrade_need(upgrade)? {
            UpgradeNeed::Done(again) => again,
            _ => None,
        });
        upgrades.chain(self.needs().and_then(|needs| needs.overdue_at)).filter(|at| *at > self.now).min()
    }

    /// Why one of the operator's own requests no longer stands.
    pub fn withdrawal(&self, request: &NodeReboot) -> Option<String> {
        if !request.is_automatic() {
            return None;
        }
        if request.is_repair() {
            return self.repair_withdrawal(request);
        }
        let may_be_due = |upgrade: &Upgrade| {
            upgrade.is_active() && matches!(self.upgrade_need(upgrade), Some(UpgradeNeed::Due | UpgradeNeed::Unknown))
        };
        if self.upgrades.declared.iter().any(may_be_due) {
            return self.why_no_turn();
        }
        // A request for an upgrade must not become a reboot, nor wait for an agent that the node does not have.
        let was_for_upgrade = marks::label(&request.metadata, marks::FOR_UPGRADE).is_some();
        let need_gone =
            self.need() == Some(Need::NotRequired) || (was_for_upgrade && self.need() != Some(Need::Required));
        self.why_not_automatic().or_else(|| need_gone.then(|| format!("{} no longer needs a reboot", self.node.name())))
    }
}
