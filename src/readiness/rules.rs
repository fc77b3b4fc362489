//! Users' own rules, which come before everything that Keelson knows.

use std::sync::Arc;

use keelson_api::{inventory::State, readiness_rule::ReadinessRuleSpec};
use serde_json::Value;

use super::{
    expression::{CompileError, EvalError, Expression},
    kinds::group_and_kind,
    verdict::{USER_RULE, Verdict},
};

#[derive(Debug)]
pub struct CompiledRule {
    name: String,
    spec: ReadinessRuleSpec,
    /// Ready, and failed.
    compiled: Result<(Expression, Option<Expression>), RuleError>,
}

#[derive(Debug, thiserror::Error)]
#[error("`{field}` does not compile: {error}")]
pub struct RuleError {
    field: &'static str,
    error: CompileError,
}

/// For each kind, the first rule wins.
#[derive(Clone, Debug, Default)]
pub struct Rules(pub Vec<Arc<CompiledRule>>);

impl CompiledRule {
    /// A rule that does not compile still claims its kind, so that a typing mistake cannot make anything ready.
    pub fn compile(name: &str, spec: &ReadinessRuleSpec) -> Self {
        let compile = |field, source: &str| Expression::compile(source).map_err(|error| RuleError { field, error });
        let failed = spec.failed.as_deref().map(|source| compile("failed", source)).transpose();
        Self {
            name: name.into(),
            spec: spec.clone(),
            compiled: compile("ready", &spec.ready).and_then(|ready| Ok((ready, failed?))),
        }
    }

    pub fn error(&self) -> Option<&RuleError> {
        self.compiled.as_ref().err()
    }

    /// For a caller that refuses a rule which does not compile.
    pub fn into_result(self) -> Result<Self, RuleError> {
        Ok(Self { compiled: Ok(self.compiled?), ..self })
    }

    fn judge(&self, object: &Value) -> Verdict {
        let (ready, failed) = match &self.compiled {
            Ok(compiled) => compiled,
            Err(error) => {
                let hit_limit = matches!(error.error, CompileError::TooLong | CompileError::TooDeep);
                return Verdict { hit_limit, ..Verdict::new(State::Unknown, error.to_string()) };
            }
        };
        let unusable = |field, why: EvalError| Verdict {
            hit_limit: matches!(why, EvalError::TooCostly(_)),
            ..Verdict::new(State::Unknown, format!("`{field}` cannot be evaluated: {why}"))
        };
        match failed.as_ref().map(|failed| failed.evaluate(object)) {
            Some(Ok(true)) => {
                return Verdict::new(
                    State::Failed,
                    format!("true: {}", self.spec.failed.as_deref().unwrap_or_default()),
                );
            }
            None | Some(Ok(false) | Err(EvalError::MissingField)) => {}
            Some(Err(why)) => return unusable("failed", why),
        }
        match ready.evaluate(object) {
            Ok(true) => Verdict::new(State::Ready, format!("true: {}", self.spec.ready)),
            Ok(false) => Verdict::new(State::Progressing, format!("not yet true: {}", self.spec.ready)),
            Err(EvalError::MissingField) => {
                Verdict::new(State::Progressing, format!("a field is not there yet: {}", self.spec.ready))
            }
            Err(why) => unusable("ready", why),
        }
    }
}

impl Rules {
    pub fn then(mut self, later: &Self) -> Self {
        self.0.extend(later.0.iter().cloned());
        self
    }

    fn find(&self, group: &str, kind: &str) -> Option<&CompiledRule> {
        self.0.iter().map(Arc::as_ref).find(|rule| rule.spec.group == group && rule.spec.kind == kind)
    }

    pub fn covers(&self, group: &str, kind: &str) -> bool {
        self.find(group, kind).is_some()
    }

    pub(super) fn judge(&self, object: &Value) -> Option<Verdict> {
        let (group, kind) = group_and_kind(object);
        self.find(group, kind).map(|rule| rule.judge(object).by(format!("{USER_RULE}{}", rule.name)))
    }
}
