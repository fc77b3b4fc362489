//! What would keep a fleet from rolling, each with its fix. Pure.

use std::{collections::BTreeMap, sync::Arc};

use keelson_api::{marks, node_agent::Need};
use serde::Serialize;

use crate::{
    cluster::meta::Meta,
    disruption::{
        pdb::{Pdb, covering},
        pod::Pod,
    },
    reboot::{
        compat::other_tools::{OtherTool, OtherToolsByNode},
        model::{reasons::Reason, repair::ParsedRepair},
        schedule::{blockers, pass::Pass},
    },
    text::{counted, some_of},
};

#[derive(Debug, Serialize)]
pub struct Finding {
    pub problem: String,
    pub fix: String,
}

impl Finding {
    pub fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }
}

fn nodes_where(pass: &Pass, what: &str, fix: &str, test: impl Fn(&blockers::NodeState) -> bool) -> Option<Finding> {
    let nodes = pass.fleet.nodes.values().filter(|node| node.can_have_agent() && test(&pass.node_state(node)));
    let names: Vec<_> = nodes.map(|node| node.name()).collect();
    (!names.is_empty())
        .then(|| Finding::new(format!("{} with {what}: {}", counted(names.len(), "node"), some_of(names)), fix))
}

pub fn agents(pass: &Pass) -> Vec<Finding> {
    let ours = env!("CARGO_PKG_VERSION");
    let is_other = |it: &blockers::NodeState| {
        it.agent.and_then(|agent| agent.status.as_ref()).is_some_and(|it| it.version != ours)
    };
    let is_unsure = |it: &blockers::NodeState| it.need() == Some(Need::Unknown);
    let findings = [
        nodes_where(
            pass,
            "no running agent",
            "see `kubectl get pods -A -o wide -l app.kubernetes.io/name=keelson-agent`",
            |it| it.agent_absence().is_some(),
        ),
        nodes_where(pass, "a host that cannot be rebooted", "`keelson why node/NAME` says why", |it| {
            it.host_blocker().is_some_and(|blocker| blocker.reason == Reason::CannotReboot)
        }),
        nodes_where(
            pass,
            "a trigger that cannot tell whether a reboot is needed",
            "`kubectl get nodeagents` says why; correct the agent's flags",
            is_unsure,
        ),
        nodes_where(
            pass,
            &format!("an agent of another version than this command's {ours}"),
            "upgrade the one that is older",
            is_other,
        ),
    ];
    findings.into_iter().flatten().collect()
}

fn marks_on_nodes(pass: &Pass) -> Vec<Finding> {
    let findings = [
        nodes_where(
            pass,
            "a check that failed after a reboot",
            "`keelson why node/NAME` says which; fix the node, then run `keelson release NAME`",
            |it| it.node.failed_check().is_some(),
        ),
        nodes_where(
            pass,
            &format!("the label {} set to false", marks::EXCLUDE_FROM_BALANCERS),
            "remove the label: Azure's controller, and others before Kubernetes 1.34, exclude a node whatever its value",
            |it| marks::has_false_exclusion(&it.node.metadata),
        ),
    ];
    findings.into_iter().flatten().collect()
}

pub fn policies(pass: &Pass) -> Vec<Finding> {
    let fleet = pass.fleet;
    let of_nodes = [
        nodes_where(
            pass,
            "no policy",
            "apply a RebootPolicy that selects them; `mode: Observe` reboots nothing",
            |it| it.policy_match.policy.name().is_none(),
        ),
        nodes_where(pass, "two policies of the same priority", "raise one priority, or narrow one selector", |it| {
            it.policy_match.tied_with.is_some()
        }),
    ];
    let held = fleet.policies.declared.iter().filter_map(|policy| {
        let errors = (!policy.errors.is_empty()).then(|| {
            Finding::new(
                format!("{} is invalid, so none of its nodes is drained: {}", policy.label(), policy.errors.join("; ")),
                "correct that field",
            )
        });
        errors.or_else(|| {
            blockers::halt(policy, &fleet.ledger, None).map(|halt| Finding::new(halt.message, policy.resume_command()))
        })
    });
    let stalled = fleet.upgrades.declared.iter().filter_map(|upgrade| {
        let stalled = upgrade
            .source
            .status
            .as_ref()?
            .conditions
            .iter()
            .find(|it| it.type_ == "Stalled" && it.status == "True")?;
        let name = upgrade.name();
        Some(Finding::new(
            format!("NodeUpgrade {name}: {}", stalled.message),
            format!("see `keelson why nodeupgrade/{name}`"),
        ))
    });
    of_nodes.into_iter().flatten().chain(held).chain(stalled).chain(marks_on_nodes(pass)).collect()
}

/// `None` where nothing repairs.
pub fn repairs(pass: &Pass) -> Option<Vec<Finding>> {
    let fleet = pass.fleet;
    let lacks_power = |it: &blockers::NodeState| {
        it.power.is_none() && it.policy_match.policy.repair.as_ref().is_some_and(ParsedRepair::power_cycles)
    };
    let lacking = nodes_where(pass, "a PowerCycle rule and no NodePower", "add a NodePower for each", lacks_power);
    let of_powers = fleet.powers.values().filter_map(|power| {
        let (stalled, ready) = (power.condition("Stalled").filter(|it| it.status == "True"), power.condition("Ready"));
        let (problem, fix) = match stalled.or(ready.filter(|it| it.status != "True")) {
            Some(condition) => (&*condition.message, format!("see `keelson why nodepower/{}`", power.name())),
            None if ready.is_none() => ("nothing has checked it", "install the component power".into()),
            None => return None,
        };
        Some(Finding::new(format!("NodePower {}: {problem}", power.name()), fix))
    });
    let too_many = fleet.policies.declared.iter().filter_map(|policy| pass.health.too_many_unhealthy(policy));
    let too_many = too_many.map(|blocker| Finding::new(blocker.message, "look for a cause that they share"));
    let is_used = !fleet.powers.is_empty() || fleet.policies.declared.iter().any(|policy| policy.repair.is_some());
    is_used.then(|| lacking.into_iter().chain(of_powers).chain(too_many).collect())
}

pub fn other_tools(other_tools: &OtherToolsByNode) -> Vec<Finding> {
    let mut by_tool: BTreeMap<&OtherTool, Vec<&str>> = BTreeMap::new();
    other_tools
        .iter()
        .filter(|(_, other_tool)| other_tool.is_lasting)
        .for_each(|(node, other_tool)| by_tool.entry(other_tool).or_default().push(node));
    let finding = |(OtherTool { problem, fix, .. }, nodes): (&OtherTool, Vec<&str>)| {
        Finding::new(format!("{}: {problem}", some_of(nodes)), format!("`keelson migrate` writes the policy; {fix}"))
    };
    by_tool.into_iter().map(finding).collect()
}

/// `pods` need only be those of namespaces with more than one budget.
pub fn pdbs(pdbs: &[Arc<Pdb>], pods: &[Pod]) -> Vec<Finding> {
    let never_allows =
        |pdb: &&Arc<Pdb>| pdb.status.expected_pods > 0 && pdb.status.desired_healthy >= pdb.status.expected_pods;
    let closed = pdbs.iter().filter(never_allows).map(|pdb| {
        let (needs, has) = (pdb.status.desired_healthy, pdb.status.expected_pods);
        let problem = format!(
            "PodDisruptionBudget {}/{} can never open: it needs {needs} of {has} pods",
            pdb.namespace(),
            pdb.name()
        );
        Finding::new(
            problem,
            "add a replica or relax it, unless a surge gets past it or its operator opens it; see `keelson plan`",
        )
    });
    let mut overlaps = BTreeMap::new();
    for pod in pods.iter().filter(|pod| !pod.is_finished()) {
        let names: Vec<_> = covering(pod, pdbs).map(Pdb::name).collect();
        overlaps.extend((names.len() > 1).then(|| ((pod.namespace(), names), pod)));
    }
    let overlaps = overlaps.into_iter().map(|((_, names), pod)| {
        let problem = format!(
            "PodDisruptionBudgets {} overlap on pod {}, which therefore cannot be evicted",
            names.join(" and "),
            pod.path()
        );
        Finding::new(problem, "narrow their selectors")
    });
    closed.chain(overlaps).collect()
}
