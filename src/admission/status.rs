//! A step's status. Pure.

use jiff::Timestamp;
use keelson_api::{AdmissionStep, admission_step::AdmissionStepStatus};

use super::{
    error::StepProblem,
    plan::{AdmissionPlan, PlannedStep},
    reason::ActiveReason,
};
use crate::cluster::conditions::Conditions;

/// What is known of the registration.
#[derive(Clone, PartialEq)]
pub enum ProbeState {
    /// A probe through the API server has reached Keelson by the present registration.
    Succeeded,
    /// It has only just changed.
    Pending,
    Failed(StepProblem),
}

/// `stored` is the step as it is now, of the same generation. `warning` does not keep it from running.
pub fn status(
    plan: &AdmissionPlan,
    step: &PlannedStep,
    stored: &AdmissionStep,
    problem: Option<StepProblem>,
    warning: Option<StepProblem>,
    probe_state: &ProbeState,
    now: Timestamp,
) -> AdmissionStepStatus {
    let before = stored.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let generation = step.source.metadata.generation;
    let (pending, problem) = (problem.clone().filter(StepProblem::is_pending), problem.filter(|it| !it.is_pending()));
    let mut placed = plan.steps.iter().filter(|step| !step.is_in_cycle);
    let position = placed.position(|placed| placed.name() == step.name()).map(|index| index as i32 + 1);
    let current = stored.status.as_ref().filter(|status| status.observed_generation == generation);
    let was_distrusted =
        current.is_some() && before.iter().any(|it| it.reason == ActiveReason::CertificateNotTrusted.as_str());
    // A server that does not answer keeps no step from being active, but clears none whose certificate was refused.
    let pending = pending.filter(|it| *it != StepProblem::CertificateNotSeen || was_distrusted);
    // A new leader has not checked anything yet, and must not undo what the last one found.
    if pending.is_some()
        && (was_distrusted || !matches!(probe_state, ProbeState::Failed(_)))
        && let Some(status) = current
    {
        return AdmissionStepStatus { position, ..status.clone() };
    }
    let was_active =
        before.iter().any(|condition| condition.status == "True" && condition.observed_generation == generation);
    let consequence = if step.fails_closed() {
        "Until then, the requests that it matches are refused"
    } else {
        "Until then, the step is skipped"
    };
    let (is_active, reason, message) = match (&problem, probe_state) {
        (Some(problem), _) => (false, problem.reason(), format!("{problem}. {consequence}")),
        (None, ProbeState::Failed(problem)) => (false, problem.reason(), problem.to_string()),
        (None, ProbeState::Pending) if !was_active => {
            (false, ActiveReason::Registering, "waiting for the API server to load the webhook configuration".into())
        }
        (None, _) if pending.is_some() => {
            (false, ActiveReason::Registering, "waiting for the first check of its server's certificate".into())
        }
        (None, _) => {
            (true, ActiveReason::Probed, "the step runs, as it is now written, on every request that it matches".into())
        }
    };
    let absent = step.spec().after.iter().chain(&step.spec().before).filter(|name| plan.step(name).is_none());
    AdmissionStepStatus {
        observed_generation: generation,
        position,
        problems: problem
            .into_iter()
            .chain(warning)
            .map(|problem| problem.to_string())
            .chain(absent.map(|name| format!("no step is named {name}, so that constraint has no effect")))
            .collect(),
        conditions: vec![Conditions { before, generation, now }.make("Active", is_active, reason.as_str(), &message)],
    }
}
