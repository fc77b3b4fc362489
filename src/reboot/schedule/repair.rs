//! Whether a node is to be repaired, and what holds its repair back. Pure.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{
    NodePower, NodeReboot,
    node_power::{PowerCycle, PowerStage, PowerState},
    node_reboot::{Action, NodeRebootSpec},
    reboot_policy::Mode,
    repair::RepairRecord,
    values::show_duration,
};

use super::{
    blockers::{self, Blocker, NodeState},
    canary::wait_ends,
    health::{FleetHealth, Unhealthy},
};
use crate::{
    cluster::meta::Meta,
    disruption::out_of_service,
    reboot::model::{
        ledger::Ledger,
        objects::NodeCondition,
        policy::Policy,
        reasons::Reason,
        repair::{HEARTBEATS_ARRIVE_WITHIN, ParsedRepair, ParsedRule, strength},
    },
    text::counted,
};

const ATTEMPTS_COUNT_FOR: Duration = Duration::from_secs(24 * 3600);
/// How the mark of a failed check begins, if another repair may follow.
pub const REPAIR_FAILED: &str = "its repair failed: ";
const EXHAUSTED: &str = "repair.maxAttempts is used up";

impl FleetHealth {
    pub fn too_many_unhealthy(&self, policy: &Policy) -> Option<Blocker> {
        let Unhealthy { nodes, limit, .. } = self.unhealthy(policy);
        (nodes > limit).then(|| {
            let message = format!(
                "{} repairs nothing while more than {} unhealthy (repair.maxUnhealthy), since the cause is then seldom in the nodes. \
                 `keelson status` lists them, and `keelson reboot NODE --power-cycle` does not wait",
                policy.label(),
                if limit == 1 { "1 node is".into() } else { format!("{limit} nodes are") },
            );
            Blocker::fleet(policy, Reason::TooManyUnhealthy, message)
        })
    }
}

pub fn recent_attempts(record: &RepairRecord, now: Timestamp) -> impl Iterator<Item = &Time> {
    record.attempts.iter().filter(move |at| at.0 + ATTEMPTS_COUNT_FOR > now)
}

/// Why a fault that has lasted long enough gets no NodeReboot.
pub enum NoRepair {
    /// The policy says so, once for all of its nodes.
    TooManyUnhealthy,
    Exhausted,
    Other(String),
}

impl<'a> NodeState<'a> {
    fn repair(&self) -> Option<&'a ParsedRepair> {
        self.policy_match.policy.repair.as_ref()
    }

    fn repair_record(&self) -> Option<&'a RepairRecord> {
        self.agent?.spec.repair.as_deref()
    }

    /// A machine that a cycle switched on late has its time to boot, although its turn has failed.
    fn booted_by(&self) -> Option<Timestamp> {
        let status = self.power?.status.as_ref().filter(|status| status.power_state != Some(PowerState::Off))?;
        let cycle = status.cycle.as_ref().filter(|it| matches!(it.stage, PowerStage::On | PowerStage::Abandoned))?;
        Some(cycle.since.0 + self.policy_match.policy.reboot_timeout)
    }

    /// The rules whose conditions the node has, the strongest first, each with the time from which it acts.
    pub fn faults(&self) -> impl Iterator<Item = (&'a ParsedRule, Timestamp)> + use<'a> {
        let (node, contact, booted_by) = (self.node, self.health.contact, self.booted_by());
        let due = move |(rule, condition): (&'a ParsedRule, &NodeCondition)| {
            let lasted = match condition.since {
                _ if rule.wait.is_zero() => Timestamp::MIN,
                Some(since) => wait_ends(since, rule.wait),
                None => Timestamp::MAX,
            };
            let believed = [contact.believes_from(), contact.has_watched_from(rule.wait), booted_by];
            (rule, believed.into_iter().flatten().fold(lasted, Timestamp::max))
        };
        self.repair().into_iter().flat_map(move |repair| repair.matching(node)).map(due)
    }

    /// The strongest rule that acts now.
    pub fn due_fault(&self) -> Option<&'a ParsedRule> {
        self.faults().find(|(_, due)| *due <= self.now).map(|(rule, _)| rule)
    }

    /// The next moment at which time alone changes what is done about its faults.
    pub fn next_repair_change(&self) -> Option<Timestamp> {
        let snooze = self.repair_record().and_then(|record| record.snoozed_until.as_ref()).map(|until| until.0);
        let times = self.faults().flat_map(|(_, due)| [Some(due), snooze]).flatten();
        times.filter(|time| *time > self.now && *time < Timestamp::MAX).min()
    }

    /// The request that a rule leads to.
    pub fn repair_spec(&self, rule: &ParsedRule) -> NodeRebootSpec {
        let lasting = if rule.wait.is_zero() { String::new() } else { format!(" for {}", show_duration(rule.wait)) };
        NodeRebootSpec {
            node_name: self.node.name().into(),
            action: rule.action,
            reason: format!("it has had {}{lasting}", rule.fault),
            ignore: self.policy_match.policy.spec().repair.iter().flat_map(|it| it.ignore.clone()).collect(),
            fault: Some(rule.fault.clone().into()),
            ..NodeRebootSpec::default()
        }
    }

    fn attempts(&self) -> usize {
        self.repair_record().map_or(0, |record| recent_attempts(record, self.now).count())
    }

    pub fn has_used_up_attempts(&self) -> bool {
        self.repair().is_some_and(|repair| self.attempts() >= repair.max_attempts)
    }

    /// Only a repair that failed leads to another. After any other failure a person is to look first.
    pub fn is_left_to_a_person(&self) -> bool {
        self.node.failed_check().is_some_and(|check| !check.starts_with(REPAIR_FAILED))
    }

    /// A person may be at work on a machine that is off, and a power cycle would switch it on.
    fn why_it_stays_off(&self) -> Option<&'static str> {
        let turn = self.agent.and_then(|agent| agent.spec.turn.as_ref());
        let is_abandoned = |power: &NodePower| {
            let has_lost_turn = |it: &PowerCycle| Some(&it.turn) != turn && it.stage != PowerStage::Failed;
            power.is_left_off() && power.cycle().is_some_and(has_lost_turn)
        };
        if self.power.is_some_and(is_abandoned) {
            return Some("its last power cycle was abandoned, so its machine stays off until you switch it on");
        }
        out_of_service::is_foreign(&self.node.metadata, &self.node.spec.taints)
            .then_some("somebody else has tainted it as out of service, so its power is left as it is")
    }

    pub fn why_no_repair(&self, action: Action) -> Option<NoRepair> {
        let (policy, name) = (self.policy_match.policy, self.node.name());
        let snoozed = self.repair_record().and_then(|it| it.snoozed_until.as_ref()).filter(|until| until.0 > self.now);
        Some(NoRepair::Other(if self.health.too_many_unhealthy(policy).is_some() {
            return Some(NoRepair::TooManyUnhealthy);
        } else if policy.spec().mode == Mode::Observe {
            format!("{} only observes", policy.label())
        } else if self.is_left_to_a_person() {
            format!("it has failed before, and stays cordoned until `keelson release {name}`")
        } else if let Some(why) = self.why_it_stays_off().filter(|_| action == Action::PowerCycle) {
            why.into()
        } else if let Some(until) = snoozed {
            format!("its repair was called off, and is not tried again before {}", until.0)
        } else {
            return (action != Action::Drain && self.has_used_up_attempts()).then_some(NoRepair::Exhausted);
        }))
    }

    pub fn exhausted_message(&self, rule: &ParsedRule) -> String {
        format!(
            "{EXHAUSTED}: {} has {} after {} in 24h",
            self.node.name(),
            rule.fault,
            counted(self.attempts(), "repair")
        )
    }

    /// What is wrong with the node and what follows, for a node that has no request.
    pub fn fault_message(&self) -> Option<String> {
        let due = self.due_fault();
        let (rule, from) = self.faults().find(|(rule, _)| due.is_none_or(|due| due == *rule))?;
        let (name, fault, action) = (self.node.name(), &rule.fault, rule.action);
        let why_not = match self.why_no_repair(action) {
            None if from == Timestamp::MAX => "the condition has no lastTransitionTime".into(),
            None if from > self.now => {
                return Some(format!("{name} has {fault}, and gets a {action:?} if that lasts until {from:.0}"));
            }
            None => return Some(format!("{name} has {fault}, and is due for a {action:?}")),
            Some(NoRepair::TooManyUnhealthy) => "too many nodes are unhealthy (repair.maxUnhealthy)".into(),
            Some(NoRepair::Exhausted) => EXHAUSTED.into(),
            Some(NoRepair::Other(why)) => why,
        };
        let lack = self.power_blocker().filter(|_| action == Action::PowerCycle);
        let lack = lack.map(|blocker| format!(". Besides, {}", blocker.message)).unwrap_or_default();
        Some(format!("{name} has {fault} and would get a {action:?}, but {why_not}{lack}"))
    }

    fn rule_of(&self, request: &NodeReboot) -> Option<(&'a ParsedRule, Timestamp)> {
        let is_its = |rule: &ParsedRule| {
            Some(&rule.fault) == request.spec.fault.as_deref() && rule.action == request.spec.action
        };
        self.faults().filter(|(rule, _)| is_its(rule)).min_by_key(|(_, due)| *due)
    }

    /// Why the request's fault no longer calls for it. A policy with errors may have lost the rule by accident.
    pub fn fault_cleared(&self, request: &NodeReboot) -> Option<String> {
        let fault = request.spec.fault.as_ref().filter(|_| request.is_repair())?;
        let what =
            if self.node.condition(fault).is_some() { "is no longer to be repaired for" } else { "no longer has" };
        (self.rule_of(request).is_none() && self.policy_match.policy.errors.is_empty())
            .then(|| format!("{} {what} {fault}", self.node.name()))
    }

    /// Why a repair no longer stands.
    pub fn repair_withdrawal(&self, request: &NodeReboot) -> Option<String> {
        let action = request.spec.action;
        let why_not = || match self.why_no_repair(action)? {
            NoRepair::TooManyUnhealthy => None,
            NoRepair::Exhausted => Some(EXHAUSTED.into()),
            NoRepair::Other(why) => Some(why),
        };
        let replaces = |rule: &&ParsedRule| {
            let is_stronger = strength(rule.action) > strength(action) && self.why_no_repair(rule.action).is_none();
            request.is_waiting() && (is_stronger || self.repair_spec(rule).ignore != request.spec.ignore)
        };
        let replacement =
            || self.due_fault().filter(replaces).map(|rule| format!("a {:?} takes its place", rule.action));
        self.fault_cleared(request).or_else(why_not).or_else(replacement)
    }

    /// What holds a repair back, besides what holds any turn.
    pub fn repair_blocker(&self, request: &NodeReboot) -> Option<Blocker> {
        let (rule, due) = self.rule_of(request).filter(|_| request.is_repair())?;
        self.health.too_many_unhealthy(self.policy_match.policy).or_else(|| {
            let message = format!(
                "{} must be seen to last, and counts only {} after the operator has lost the API server",
                rule.fault,
                show_duration(HEARTBEATS_ARRIVE_WITHIN)
            );
            (due > self.now).then(|| Blocker::node(Reason::WaitingForHeartbeats, message))
        })
    }

    /// A node that is not Ready cannot be drained, and has nothing left to protect.
    pub fn is_undrained(&self, request: &NodeReboot) -> bool {
        let action = request.spec.action;
        let may_be = action == Action::PowerCycle || (action == Action::Reboot && request.is_repair());
        request.turn().map_or(may_be && !self.node.status.ready, |turn| turn.is_undrained)
    }

    /// Why its machine cannot be switched off.
    pub fn power_blocker(&self) -> Option<Blocker> {
        let name = self.node.name();
        if let Some(message) = self.control_plane.power_blocker(self.node) {
            return Some(Blocker::node(Reason::ControlPlaneQuorum, message));
        }
        let Some(power) = self.power.filter(|power| !power.is_terminating()) else {
            let message = format!(
                "{name} has no NodePower, so Keelson cannot switch it off; add one. Or switch the machine off yourself, and only then \
                 run `kubectl taint node {name} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`"
            );
            return Some(Blocker::node(Reason::NoPower, message));
        };
        let why = match power.condition("Ready").filter(|it| it.observed_generation == power.metadata.generation) {
            None => "nothing has checked it; install the component power, and see its pods",
            Some(ready) if ready.status != "True" => &ready.message,
            Some(_) => return None,
        };
        Some(Blocker::node(Reason::NoPower, format!("NodePower {name} is not Ready: {why}")))
    }

    /// How long a reboot that has passed `rebootTimeout` waits until this operator believes that its node is not Ready.
    pub fn fallback_delay(&self) -> Option<Duration> {
        let (rules, contact) = (self.repair()?.rules.iter(), self.health.contact);
        let wait = rules.filter(|rule| rule.action == Action::PowerCycle).map(|rule| rule.wait).min()?;
        let from = contact.believes_from().max(contact.has_watched_from(wait))?;
        (!self.node.status.ready && from > self.now).then(|| from.duration_since(self.now).unsigned_abs())
    }

    /// For a reboot that has passed `rebootTimeout`. It has its slot already, and every other brake of a repair.
    pub fn may_fall_back_to_power_cycle(&self) -> bool {
        let policy = self.policy_match.policy;
        let ignore = policy.spec().repair.iter().flat_map(|it| it.ignore.clone()).collect();
        let as_repair = NodeReboot::new("", NodeRebootSpec { ignore, ..NodeRebootSpec::default() });
        self.repair().is_some_and(ParsedRepair::power_cycles)
            && !self.node.status.ready
            && !self.has_used_up_attempts()
            && !self.health.unhealthy(policy).is_over_with_turns
            && self.health.contact.believes_from().is_none_or(|from| from <= self.now)
            && self.why_it_stays_off().is_none()
            && self.power_blocker().is_none()
            && self
                .blocker_under(|| blockers::on_policy(policy, &Ledger::default(), Some(&as_repair), self.now))
                .is_none()
    }
}

#[cfg(test)]
mod tests;
