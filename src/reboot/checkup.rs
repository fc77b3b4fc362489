//! What would keep a fleet from rolling, each with its fix. Pure.

use std::{collections::BTreeMap, sync::Arc};

use serde::Serialize;

use super::{
    holds,
    objects::{Budget, Pod},
    pods::covering,
    queue::Survey,
    rivals::{Sighting, Sightings},
};
use crate::{
    api::marks,
    cluster::stored::Stored,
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

fn nodes_where(survey: &Survey, what: &str, fix: &str, test: impl Fn(&holds::Standing) -> bool) -> Option<Finding> {
    let nodes = survey.fleet.nodes.values().filter(|node| node.can_have_agent() && test(&survey.standing(node)));
    let names: Vec<_> = nodes.map(|node| node.title()).collect();
    (!names.is_empty())
        .then(|| Finding::new(format!("{} with {what}: {}", counted(names.len(), "node"), some_of(names)), fix))
}

pub fn agents(survey: &Survey) -> Vec<Finding> {
    let ours = env!("CARGO_PKG_VERSION");
    let is_other =
        |it: &holds::Standing| it.agent.and_then(|agent| agent.status.as_ref()).is_some_and(|it| it.version != ours);
    let is_unsure = |it: &holds::Standing| it.need() == Some(crate::api::node_agent::Need::Unknown);
    let findings = [
        nodes_where(
            survey,
            "no running agent",
            "see `kubectl get pods -A -o wide -l app.kubernetes.io/name=keelson-agent`",
            |it| it.agent_absence().is_some(),
        ),
        nodes_where(survey, "a host that cannot be rebooted", "`keelson why node/NAME` says why", |it| {
            it.host_objection().is_some_and(|hold| hold.reason == super::reasons::CANNOT_REBOOT)
        }),
        nodes_where(
            survey,
            "a trigger that cannot tell",
            "`kubectl get nodeagents` says why; correct the agent's flags",
            is_unsure,
        ),
        nodes_where(
            survey,
            &format!("an agent of another version than this command's {ours}"),
            "upgrade the one that is older",
            is_other,
        ),
    ];
    findings.into_iter().flatten().collect()
}

fn marks_on_nodes(survey: &Survey) -> Vec<Finding> {
    let findings = [
        nodes_where(
            survey,
            "a check that failed after a reboot",
            "`keelson why node/NAME` says which; mend the node, then run `keelson release NAME`",
            |it| it.node.failed_check().is_some(),
        ),
        nodes_where(
            survey,
            &format!("the label {} set to false", marks::EXCLUDE_FROM_BALANCERS),
            "remove the label: Azure's controller, and others before Kubernetes 1.34, exclude a node whatever its value",
            |it| marks::has_false_exclusion(&it.node.metadata),
        ),
    ];
    findings.into_iter().flatten().collect()
}

pub fn policies(survey: &Survey) -> Vec<Finding> {
    let fleet = survey.fleet;
    let of_nodes = [
        nodes_where(
            survey,
            "no policy",
            "apply a RebootPolicy that selects them; `mode: Observe` reboots nothing",
            |it| it.governor.policy.name().is_none(),
        ),
        nodes_where(survey, "two policies of the same priority", "raise one priority, or narrow one selector", |it| {
            it.governor.tied_with.is_some()
        }),
    ];
    let held = fleet.policies.declared.iter().filter_map(|policy| {
        let faults = (!policy.faults.is_empty()).then(|| {
            Finding::new(
                format!("{} holds its nodes: {}", policy.label(), policy.faults.join("; ")),
                "correct that field",
            )
        });
        faults.or_else(|| {
            holds::halt(policy, &fleet.ledger, None).map(|halt| Finding::new(halt.message, policy.resume_command()))
        })
    });
    of_nodes.into_iter().flatten().chain(held).chain(marks_on_nodes(survey)).collect()
}

pub fn rivals(sightings: &Sightings) -> Vec<Finding> {
    let mut by_rival: BTreeMap<&Sighting, Vec<&str>> = BTreeMap::new();
    sightings
        .iter()
        .filter(|(_, sighting)| sighting.is_lasting)
        .for_each(|(node, sighting)| by_rival.entry(sighting).or_default().push(node));
    let finding = |(Sighting { problem, fix, .. }, nodes): (&Sighting, Vec<&str>)| {
        Finding::new(format!("{}: {problem}", some_of(nodes)), format!("`keelson migrate` writes the policy; {fix}"))
    };
    by_rival.into_iter().map(finding).collect()
}

/// `pods` need only be those of namespaces with more than one budget.
pub fn budgets(budgets: &[Arc<Budget>], pods: &[Pod]) -> Vec<Finding> {
    let is_shut = |budget: &&Arc<Budget>| {
        budget.status.expected_pods > 0 && budget.status.desired_healthy >= budget.status.expected_pods
    };
    let shut = budgets.iter().filter(is_shut).map(|budget| {
        let (needs, has) = (budget.status.desired_healthy, budget.status.expected_pods);
        let problem = format!(
            "PodDisruptionBudget {}/{} can never open: it needs {needs} of {has} pods",
            budget.home(),
            budget.title()
        );
        Finding::new(
            problem,
            "add a replica or relax it, unless a surge gets past it or its operator opens it; see `keelson plan`",
        )
    });
    let mut overlaps = BTreeMap::new();
    for pod in pods.iter().filter(|pod| !pod.is_finished()) {
        let names: Vec<_> = covering(pod, budgets).map(Budget::title).collect();
        overlaps.extend((names.len() > 1).then(|| ((pod.home(), names), pod)));
    }
    let overlaps = overlaps.into_iter().map(|((_, names), pod)| {
        let problem = format!(
            "PodDisruptionBudgets {} overlap on pod {}, which therefore cannot be evicted",
            names.join(" and "),
            pod.path()
        );
        Finding::new(problem, "narrow their selectors")
    });
    shut.chain(overlaps).collect()
}
