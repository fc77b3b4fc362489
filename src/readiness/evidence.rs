//! Collects what the parts of a status say, and picks the verdict that counts most.

use keelson_api::inventory::State;
use serde_json::Value;

use super::{
    nature::Nature,
    verdict::{Ambiguity, Verdict},
    words::Step,
};

/// How far a sign can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// A guess from grammar. It counts only if there is nothing better.
    Hint,
    /// It describes a part of the object.
    Detail,
    /// It describes the whole.
    Summary,
}

pub struct Evidence {
    pub nature: Nature,
    signs: Vec<(Weight, Verdict)>,
    /// Steps that went well.
    steps: Vec<(Step, Weight, Verdict)>,
}

impl Evidence {
    pub fn about(object: &Value) -> Self {
        Self { nature: Nature::of(object), signs: Vec::new(), steps: Vec::new() }
    }

    pub fn add_step(&mut self, step: Step, weight: Weight, verdict: Verdict) {
        self.steps.push((step, weight, verdict));
    }

    pub fn add(&mut self, weight: Weight, verdict: Verdict) {
        self.signs.push((weight, verdict));
    }

    /// Any sign of trouble outweighs any sign of health. Among equals, the first wins. A step counts only if nothing
    /// describes an outcome.
    pub fn conclusion(self) -> Option<Verdict> {
        let severity = |state| {
            [State::Ready, State::Progressing, State::Failed, State::Suspended].iter().position(|s| *s == state)
        };
        let is_seen_running = self.signs.iter().any(|(_, sign)| {
            sign.state == State::Ready && ["convention/phase", "convention/replicas"].contains(&sign.rule.as_str())
        });
        let signs = self.signs.into_iter().rev();
        let sign = signs.max_by_key(|(weight, verdict)| (*weight > Weight::Hint, severity(verdict.state), *weight));
        let step = self.steps.into_iter().rev().max_by_key(|(step, weight, _)| (*weight, *step));
        // A phase describes the whole, so one as early as `Created` counts for more than a part's flag or condition.
        let is_early = !is_seen_running && matches!(step, Some((step, Weight::Summary, _)) if step < Step::Applied);
        match (sign, step.map(|(step, _, verdict)| (step, verdict))) {
            (Some((Weight::Summary, sign)), _) => Some(sign),
            (Some((Weight::Detail, sign)), _) if !is_early || sign.state != State::Ready => Some(sign),
            (_, Some((step, verdict))) if self.nature.ends_with(step) => Some(verdict.unless(Ambiguity::OnlyStep)),
            (Some((_, sign)), _) if sign.state != State::Ready => Some(sign),
            (_, Some((_, verdict))) => Some(only_step(verdict)),
            (Some((_, sign)), None) if self.nature == Nature::Task => Some(only_step(sign)),
            (sign, None) => sign.map(|(_, sign)| sign.unless(Ambiguity::OnlyStep)),
        }
    }
}

fn only_step(step: Verdict) -> Verdict {
    let message =
        format!("{}; that is a step, not an outcome. If it is this kind's last, add a ReadinessRule", step.message);
    Verdict::new(State::Progressing, message).by("convention/step").unless(Ambiguity::OnlyStep)
}

/// Some controllers write generations as strings, and some of those write a hash instead, which says nothing.
pub fn generation(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}
