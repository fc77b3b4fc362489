//! Gauges are computed from the caches at each scrape, so every replica reports the same. Counters are the leader's.

use std::sync::Arc;

use jiff::Timestamp;
use keelson_api::{
    NodePower, NodeReboot, NodeUpgrade,
    node_agent::Need,
    node_reboot::{NodeRebootStatus, Phase},
};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::{
    cluster::{meta::Meta, metrics::Labels},
    reboot::{
        model::objects::Node,
        schedule::{blockers, fleet::Fleet, health::Unhealthy, pass::Pass},
    },
};

const OUTCOMES: [&str; 3] = ["succeeded", "failed", "aborted"];
const OPEN_PHASES: [Phase; 6] =
    [Phase::Pending, Phase::Draining, Phase::Drained, Phase::Upgrading, Phase::Rebooting, Phase::Recovering];

#[derive(Clone, Default)]
pub struct RebootMetrics {
    need_reboot: Family<Labels, Gauge>,
    need_unknown: Gauge,
    oldest_wait: Gauge,
    turns: Family<Labels, Gauge>,
    outcomes: Family<Labels, Counter>,
    halted: Family<Labels, Gauge>,
    stalled: Family<Labels, Gauge>,
    upgrade_nodes: Family<Labels, Gauge>,
    upgrade_stalled: Family<Labels, Gauge>,
    unhealthy: Family<Labels, Gauge>,
    unhealthy_limit: Family<Labels, Gauge>,
    repairs_exhausted: Gauge,
    powers_not_ready: Gauge,
    machines_off: Gauge,
}

impl RebootMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        let Self {
            need_reboot,
            need_unknown,
            oldest_wait,
            turns,
            outcomes,
            halted,
            stalled,
            upgrade_nodes,
            upgrade_stalled,
            unhealthy,
            unhealthy_limit,
            repairs_exhausted,
            powers_not_ready,
            machines_off,
        } = metrics.clone();
        for outcome in OUTCOMES {
            drop(outcomes.get_or_create(&vec![("outcome", outcome.into())]));
        }
        registry.register("nodes_reboot_required", "Nodes whose agent reports that they need a reboot", need_reboot);
        registry.register("nodes_need_unknown", "Nodes whose agent is absent or cannot tell", need_unknown);
        registry.register(
            "reboot_oldest_wait_seconds",
            "How long the longest-waiting node has needed a reboot",
            oldest_wait,
        );
        registry.register("turns", "Unfinished NodeReboots", turns);
        registry.register("turns_ended", "Attempts that ended while this replica led", outcomes);
        registry.register("policy_halted", "1 while failed turns have halted the policy", halted);
        registry.register("policy_stalled", "1 while an error in its spec has stalled the policy", stalled);
        registry.register("upgrade_nodes", "The nodes that a NodeUpgrade selects", upgrade_nodes);
        registry.register("upgrade_stalled", "1 while a fault or a failed node needs a person", upgrade_stalled);
        registry.register(
            "nodes_unhealthy",
            "Nodes that have a fault or are not Ready, under a policy that repairs",
            unhealthy,
        );
        registry.register("nodes_unhealthy_limit", "With more of those, the policy repairs nothing", unhealthy_limit);
        registry.register(
            "nodes_repairs_exhausted",
            "Nodes with a fault that only a person will mend",
            repairs_exhausted,
        );
        registry.register("node_powers_not_ready", "NodePowers that could not switch their machines", powers_not_ready);
        registry.register(
            "machines_off",
            "Machines that a power cycle has switched off, and not on again",
            machines_off,
        );
        metrics
    }

    /// Here, so that a machine which is off is seen while the power controller is down too.
    pub fn refresh_powers(&self, powers: &[Arc<NodePower>]) {
        let is_unready = |power: &&Arc<NodePower>| power.condition("Ready").is_none_or(|ready| ready.status != "True");
        self.powers_not_ready.set(powers.iter().filter(is_unready).count() as i64);
        self.machines_off.set(powers.iter().filter(|power| power.is_left_off()).count() as i64);
    }

    /// From their statuses, since only the leader evaluates `verify`.
    pub fn refresh_upgrades(&self, upgrades: &[Arc<NodeUpgrade>]) {
        [&self.upgrade_nodes, &self.upgrade_stalled].into_iter().for_each(Family::clear);
        for (upgrade, status) in
            upgrades.iter().filter_map(|it| Some((("upgrade", it.name().to_owned()), it.status.as_ref()?)))
        {
            for (state, nodes) in [
                ("done", status.done),
                ("in_turn", status.in_turn),
                ("waiting", status.waiting),
                ("failed", status.failed),
            ] {
                self.upgrade_nodes.get_or_create(&vec![upgrade.clone(), ("state", state.into())]).set(nodes.into());
            }
            let is_stalled = status.conditions.iter().any(|it| it.type_ == "Stalled" && it.status == "True");
            self.upgrade_stalled.get_or_create(&vec![upgrade]).set(is_stalled.into());
        }
    }

    pub fn count_outcome(&self, request: &NodeReboot, after: &NodeRebootStatus) {
        let outcome = match after.phase {
            phase if phase == request.phase() => return,
            Phase::Succeeded => OUTCOMES[0],
            Phase::Failed => OUTCOMES[1],
            Phase::Pending => OUTCOMES[2],
            _ => return,
        };
        self.outcomes.get_or_create(&vec![("outcome", outcome.into())]).inc();
    }

    pub fn refresh(&self, fleet: &Fleet, now: Timestamp) {
        let by_policy = |name: Option<&str>| vec![("policy", name.unwrap_or_default().to_owned())];
        let pass = Pass::new(fleet, now);
        [&self.need_reboot, &self.halted, &self.stalled, &self.unhealthy, &self.unhealthy_limit]
            .into_iter()
            .for_each(Family::clear);
        for policy in fleet.policies.declared.iter() {
            let labels = by_policy(policy.name());
            self.need_reboot.get_or_create(&labels).set(0);
            self.halted.get_or_create(&labels).set(blockers::halt(policy, &fleet.ledger, None).is_some().into());
            self.stalled.get_or_create(&labels).set((!policy.errors.is_empty()).into());
            if policy.repair.is_some() {
                let Unhealthy { nodes, limit, .. } = pass.health.unhealthy(policy);
                self.unhealthy.get_or_create(&labels).set(nodes as i64);
                self.unhealthy_limit.get_or_create(&labels).set(limit as i64);
            }
        }
        let is_exhausted = |node: &&Arc<Node>| {
            pass.node_state(node).is_left_to_a_person() && pass.node_state(node).due_fault().is_some()
        };
        self.repairs_exhausted.set(fleet.nodes.values().filter(is_exhausted).count() as i64);

        let (mut unknown, mut oldest) = (0, now);
        for node_state in fleet.nodes.values().filter(|node| node.can_have_agent()).map(|node| pass.node_state(node)) {
            let need = node_state.need();
            unknown += i64::from(need == Some(Need::Unknown) || node_state.agent_absence().is_some());
            if need == Some(Need::Required) {
                self.need_reboot.get_or_create(&by_policy(node_state.policy_match.policy.name())).inc();
                let since = node_state.needs().and_then(|needs| needs.since());
                oldest = since.map_or(oldest, |since| oldest.min(since.0));
            }
        }
        let waiting = fleet.requests.iter().filter(|request| request.is_waiting());
        let oldest =
            waiting.filter_map(|request| request.metadata.creation_timestamp.as_ref()).fold(oldest, |a, b| a.min(b.0));
        self.need_unknown.set(unknown);
        self.oldest_wait.set(now.duration_since(oldest).as_secs());
        for phase in OPEN_PHASES {
            let count = fleet.requests.iter().filter(|request| request.phase() == phase).count();
            self.turns.get_or_create(&vec![("phase", format!("{phase:?}"))]).set(count as i64);
        }
    }
}
