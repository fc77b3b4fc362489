//! A step's status. Pure.

use jiff::Timestamp;

use super::plan::{Plan, Problem, Step};
use crate::{
    api::{AdmissionStep, admission_step::AdmissionStepStatus},
    cluster::conditions::Conditions,
};

/// What is known of the registration.
#[derive(Clone, PartialEq)]
pub enum Reach {
    /// A probe through the API server came by the present one.
    Proved,
    /// It has only just changed.
    Awaited,
    Broken(Problem),
}

/// `stored` is the step as it is now, of the same generation.
pub fn status(
    plan: &Plan,
    step: &Step,
    stored: &AdmissionStep,
    problem: Option<Problem>,
    reach: &Reach,
    now: Timestamp,
) -> AdmissionStepStatus {
    let before = stored.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let generation = step.source.metadata.generation;
    let was_active =
        before.iter().any(|condition| condition.status == "True" && condition.observed_generation == generation);
    let consequence =
        if step.fails_closed() { "Until then, what it matches is refused" } else { "Until then, it is passed over" };
    let (is_active, reason, message) = match (&problem, reach) {
        (Some(Problem(reason, why)), _) => (false, *reason, format!("{why}. {consequence}")),
        (None, Reach::Broken(Problem(reason, why))) => (false, *reason, why.clone()),
        (None, Reach::Awaited) if !was_active => {
            (false, "Registering", "waiting for the API server to take up the registration".into())
        }
        (None, _) => (true, "Probed", "every request from now on meets this generation".into()),
    };
    let absent = step.spec().after.iter().chain(&step.spec().before).filter(|name| plan.step(name).is_none());
    let mut placed = plan.steps.iter().filter(|step| !step.is_in_cycle);
    AdmissionStepStatus {
        observed_generation: generation,
        position: placed.position(|placed| placed.name() == step.name()).map(|index| index as i32 + 1),
        problems: problem
            .map(|problem| problem.1)
            .into_iter()
            .chain(absent.map(|name| format!("no step is named {name}, so that constraint has no effect")))
            .collect(),
        conditions: vec![Conditions { before, generation, now }.make("Active", is_active, reason, &message)],
    }
}
