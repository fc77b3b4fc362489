//! A step's `matchConditions`. Pure.

use cel::parser::PrattParser;
use keelson_api::admission_step::MatchCondition;
use serde_json::{Value, json};

use super::review::AdmissionRequest;
use crate::readiness::expression::{CompileError, EvalError, Expression};

const VARIABLES: [&str; 3] = ["object", "oldObject", "request"];
/// CEL's standard types and functions, and those of its optional values.
const STANDARD_NAMES: &str = "bool bytes double int list map null_type optional string type uint \
    contains duration dyn endsWith matches size startsWith timestamp \
    getDate getDayOfMonth getDayOfWeek getDayOfYear getFullYear getHours getMilliseconds getMinutes getMonth getSeconds \
    hasValue none of ofNonZeroValue or orValue value";
/// The parser recurses with large frames.
const PARSER_STACK: usize = 64 << 20;

#[derive(Default)]
pub struct MatchConditions(Vec<(String, Expression)>);

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ConditionError {
    /// In the words of a [`CompileError`] or an [`EvalError`].
    #[error("match condition {name}: {why}")]
    Invalid { name: String, why: String },
    #[error("match condition {name}: `{unknown}` is not supported; use standard CEL on object, oldObject and request")]
    Unsupported { name: String, unknown: String },
}

/// The variables and the functions that an expression names.
fn names_in(source: &str) -> Result<Vec<String>, CompileError> {
    // This bounds its length and its depth.
    Expression::compile(source)?;
    let source = source.to_owned();
    let parse = move || {
        let tree = PrattParser::new().enable_optional_syntax(true).parse(&source).ok()?;
        let references = tree.references();
        let mut names: Vec<_> = references.variables().into_iter().chain(references.functions()).collect();
        names.sort_unstable();
        Some(names.into_iter().map(String::from).collect())
    };
    let parsed = std::thread::Builder::new().stack_size(PARSER_STACK).spawn(parse)?.join();
    parsed.ok().flatten().ok_or(CompileError::Invalid)
}

fn compile(MatchCondition { name, expression }: &MatchCondition) -> Result<(String, Expression), ConditionError> {
    let invalid = |error: CompileError| ConditionError::Invalid { name: name.clone(), why: error.to_string() };
    let (names, unspaced) = (names_in(expression).map_err(invalid)?, String::from_iter(expression.split_whitespace()));
    let is_known = |used: &str| {
        let (is_operator, is_bound_by_macro) =
            (!used.starts_with(char::is_alphabetic), unspaced.contains(&format!("({used},")));
        is_operator || is_bound_by_macro || STANDARD_NAMES.split(' ').chain(VARIABLES).any(|known| known == used)
    };
    if let Some(unknown) = names.iter().find(|used| !is_known(used)) {
        return Err(ConditionError::Unsupported { name: name.clone(), unknown: unknown.clone() });
    }
    // An `Expression` knows only `self`, so a macro binds each variable. The line break ends a comment.
    let used = VARIABLES.into_iter().filter(|variable| names.iter().any(|used| used == variable));
    let bound = used.fold(format!("{expression}\n"), |inner, it| format!("[self.{it}].all({it},{inner})"));
    Ok((name.clone(), Expression::compile(&bound).map_err(invalid)?))
}

/// What [`MatchConditions::hold`] takes.
pub fn variables(request: &AdmissionRequest) -> Value {
    let mut request = json!(request);
    let (object, old_object) = (request["object"].take(), request["oldObject"].take());
    Value::from_iter(VARIABLES.into_iter().zip([object, old_object, request]))
}

impl MatchConditions {
    pub fn compile(written: &[MatchCondition]) -> Result<Self, ConditionError> {
        written.iter().map(compile).collect::<Result<_, _>>().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As in the API server, one that is false outweighs one that fails.
    pub fn hold(&self, variables: &Value) -> Result<bool, ConditionError> {
        let mut failure: Option<(&String, EvalError)> = None;
        for (name, expression) in &self.0 {
            match expression.evaluate(variables) {
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(error) => failure = failure.or(Some((name, error))),
            }
        }
        failure.map_or(Ok(true), |(name, error)| {
            Err(ConditionError::Invalid { name: name.clone(), why: error.to_string() })
        })
    }
}

#[test]
fn conditions_see_the_request_and_a_false_one_outweighs_a_failure() {
    let request = json!({"uid": "1", "operation": "CREATE", "resource": {"resource": "pods"}, "namespace": "n",
        "userInfo": {"username": "me", "groups": ["team"]}, "object": {"metadata": {"labels": {"a": "b"}}}});
    let variables = variables(&serde_json::from_value(request).unwrap());
    let outcome = |sources: &[&str]| {
        let written = sources.iter().map(|source| MatchCondition { name: "c".into(), expression: (*source).into() });
        let held = MatchConditions::compile(&Vec::from_iter(written)).and_then(|compiled| compiled.hold(&variables));
        held.map_or_else(|error| error.to_string(), |holds| holds.to_string())
    };
    for (sources, expected) in [
        (&["request.namespace == 'n' && oldObject == null && object.metadata.labels.a == 'b' // why"][..], "true"),
        (&["request.userInfo.groups.exists(g, g.startsWith('te'))", "!has(object.spec)"], "true"),
        (&["object.metadata.?annotations['a'].orValue('') == 'b'"], "false"),
        (&["object.spec.absent", "request.operation != 'CREATE'"], "false"),
        (&["object.spec.absent", "true"], "match condition c: it reads a field"),
        (&["request.namespace"], "match condition c: "),
        (&["true) || (true"], "match condition c: at column"),
        (&["authorizer.path('/').check('get').allowed()"], "is not supported"),
        (&["request.namespace.lowerAscii() == 'n'"], "`lowerAscii` is not supported"),
        (&["objcet.kind == 'Pod'"], "`objcet` is not supported"),
    ] {
        assert!(outcome(sources).contains(expected), "{sources:?}: {}", outcome(sources));
    }
}
