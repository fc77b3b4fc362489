//! What the `verify` expressions of upgrades say of a Node.

use std::{collections::BTreeMap, sync::Arc};

use serde_json::Value;

use crate::{
    cluster::cache::Raw,
    readiness::expression::{EvalError, Expression},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum VerifyResult {
    True,
    False,
    /// Such as a label that the upgrade itself will set. It counts as false.
    MissingField,
    Error(String),
}

/// One node's, by expression. One that has not been evaluated is absent.
pub type VerifyResults = BTreeMap<Arc<str>, VerifyResult>;

/// Compiled expressions, by their text.
#[derive(Clone, Debug, Default)]
pub struct Verifier(BTreeMap<Arc<str>, Result<Arc<Expression>, String>>);

impl Verifier {
    /// Compiles only what this one lacks.
    pub fn for_sources<'a>(&self, sources: impl Iterator<Item = &'a str>) -> Self {
        let compile = |source: &str| Expression::compile(source).map(Arc::new).map_err(|error| error.to_string());
        let entry = |source: &str| (source.into(), self.0.get(source).cloned().unwrap_or_else(|| compile(source)));
        Self(sources.map(entry).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has(&self, source: &str) -> bool {
        self.0.contains_key(source)
    }

    /// Why it could never be true. A misspelt field would otherwise drain a node before it showed.
    pub fn problem(&self, source: &str) -> Option<String> {
        match self.0.get(source)? {
            Ok(_) => {
                unknown_field(source).map(|path| format!("a Node has no field {path}; see `kubectl explain node`"))
            }
            Err(error) => Some(format!("it does not compile: {error}")),
        }
    }

    pub fn evaluate(&self, node: &Value) -> VerifyResults {
        let result = |compiled: &Result<Arc<Expression>, String>| match compiled.as_ref().map(|it| it.evaluate(node)) {
            Ok(Ok(true)) => VerifyResult::True,
            Ok(Ok(false)) => VerifyResult::False,
            Ok(Err(EvalError::MissingField)) => VerifyResult::MissingField,
            Ok(Err(error)) => VerifyResult::Error(error.to_string()),
            Err(error) => VerifyResult::Error(error.clone()),
        };
        self.0.iter().map(|(source, compiled)| (source.clone(), result(compiled))).collect()
    }

    pub fn evaluate_raw(&self, node: &Raw) -> VerifyResults {
        if self.is_empty() { VerifyResults::new() } else { self.evaluate(&node.parse().unwrap_or_default()) }
    }
}

/// The fields of a Node, of its status and of its `nodeInfo`.
const FIELDS: [(&str, &str); 3] = [
    ("self", "apiVersion kind metadata spec status"),
    (
        "self.status",
        "addresses allocatable capacity conditions config daemonEndpoints declaredFeatures features images nodeInfo phase \
         runtimeHandlers volumesAttached volumesInUse",
    ),
    (
        "self.status.nodeInfo",
        "architecture bootID containerRuntimeVersion kernelVersion kubeProxyVersion kubeletVersion machineID \
         operatingSystem osImage swap systemUUID",
    ),
];

/// A plain path that is within two edits of a known field. Any other name may be a field of a later Kubernetes.
fn unknown_field(source: &str) -> Option<String> {
    let paths = source.split(|c: char| !c.is_alphanumeric() && !matches!(c, '.' | '_'));
    paths.flat_map(|path| FIELDS.map(|fields| (path, fields))).find_map(|(path, (parent, known))| {
        let field = path.strip_prefix(parent)?.strip_prefix('.')?.split('.').next()?;
        let nearest = known.split(' ').min_by_key(|known| strsim::damerau_levenshtein(known, field))?;
        (1..=2)
            .contains(&strsim::damerau_levenshtein(nearest, field))
            .then(|| format!("{parent}.{field}, but it has {nearest}"))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_expression_is_true_false_or_at_fault() {
        let node = json!({"metadata": {"labels": {}}, "status": {"nodeInfo": {"kernelVersion": "2"}}});
        for (source, expected) in [
            ("self.status.nodeInfo.kernelVersion == '2'", "True"),
            ("self.status.nodeInfo.kernelVersion.startsWith('3')", "False"),
            ("self.metadata.labels['patched'] == 'yes'", "MissingField"),
            ("self.status.nodeInfo.kernelVersion", "true or false"),
            ("node.status == 1", "`node` is unknown"),
            ("self.status ==", "does not compile"),
            ("self.status.nodeinfo.kernelVersion == '2'", "but it has nodeInfo"),
            ("self.status.nodeInfo.kernelVerison == '2'", "but it has kernelVersion"),
        ] {
            let verifier = Verifier::default().for_sources([source].into_iter());
            let found = verifier.problem(source).unwrap_or_else(|| format!("{:?}", verifier.evaluate(&node)[source]));
            assert!(found.contains(expected), "{source}: {found}");
        }
    }
}
