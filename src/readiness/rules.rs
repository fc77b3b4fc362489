//! Users' own rules, which come before everything that Keelson knows.

use std::sync::Arc;

use serde_json::Value;

use super::{
    State, Verdict,
    expression::{Expression, Fault},
    group_and_kind,
};
use crate::api::readiness_rule::ReadinessRuleSpec;

#[derive(Debug)]
pub struct Rule {
    name: String,
    spec: ReadinessRuleSpec,
    /// Ready, and failed.
    compiled: Result<(Expression, Option<Expression>), String>,
}

/// For each kind, the first rule wins.
#[derive(Clone, Debug, Default)]
pub struct Rules(pub Vec<Arc<Rule>>);

impl Rule {
    /// A rule that does not compile still claims its kind, so that a typing mistake cannot make anything ready.
    pub fn compile(name: &str, spec: &ReadinessRuleSpec) -> Self {
        let compile = |field, source: &str| {
            Expression::compile(source).map_err(|error| format!("`{field}` does not compile: {error}"))
        };
        let failed = spec.failed.as_deref().map(|source| compile("failed", source)).transpose();
        Self {
            name: name.into(),
            spec: spec.clone(),
            compiled: compile("ready", &spec.ready).and_then(|ready| Ok((ready, failed?))),
        }
    }

    pub fn fault(&self) -> Option<&String> {
        self.compiled.as_ref().err()
    }

    fn judge(&self, object: &Value) -> Verdict {
        let (ready, failed) = match &self.compiled {
            Ok(compiled) => compiled,
            Err(error) => return Verdict::new(State::Unknown, error),
        };
        let unusable = |field, why| Verdict::new(State::Unknown, format!("`{field}` cannot be evaluated: {why}"));
        match failed.as_ref().map(|failed| failed.evaluate(object)) {
            Some(Ok(true)) => {
                return Verdict::new(
                    State::Failed,
                    format!("true: {}", self.spec.failed.as_deref().unwrap_or_default()),
                );
            }
            Some(Err(Fault::Other(why))) => return unusable("failed", why),
            _ => {}
        }
        match ready.evaluate(object) {
            Ok(true) => Verdict::new(State::Ready, format!("true: {}", self.spec.ready)),
            Ok(false) => Verdict::new(State::Progressing, format!("not yet true: {}", self.spec.ready)),
            Err(Fault::Missing) => {
                Verdict::new(State::Progressing, format!("a field is not there yet: {}", self.spec.ready))
            }
            Err(Fault::Other(why)) => unusable("ready", why),
        }
    }
}

impl Rules {
    pub fn then(mut self, later: &Self) -> Self {
        self.0.extend(later.0.iter().cloned());
        self
    }

    fn find(&self, group: &str, kind: &str) -> Option<&Rule> {
        self.0.iter().map(Arc::as_ref).find(|rule| rule.spec.group == group && rule.spec.kind == kind)
    }

    pub fn covers(&self, group: &str, kind: &str) -> bool {
        self.find(group, kind).is_some()
    }

    pub(super) fn judge(&self, object: &Value) -> Option<Verdict> {
        let (group, kind) = group_and_kind(object);
        self.find(group, kind).map(|rule| rule.judge(object).by(format!("rule/{}", rule.name)))
    }
}
