//! Collects what the parts of a status say, and picks the verdict that counts most.

use keelson_api::inventory::State;
use serde_json::Value;

use super::verdict::Verdict;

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

#[derive(Default)]
pub struct Evidence(Vec<(Weight, Verdict)>);

impl Evidence {
    pub fn add(&mut self, weight: Weight, verdict: Verdict) {
        self.0.push((weight, verdict));
    }

    /// Any sign of trouble outweighs any sign of health. Among equals, the first wins.
    pub fn conclusion(self) -> Option<Verdict> {
        let severity = |state| {
            [State::Ready, State::Progressing, State::Failed, State::Suspended].iter().position(|s| *s == state)
        };
        let signs = self.0.into_iter().rev();
        signs
            .max_by_key(|(weight, verdict)| (*weight > Weight::Hint, severity(verdict.state), *weight))
            .map(|(_, verdict)| verdict)
    }
}

/// Some controllers write generations as strings, and some of those write a hash instead, which says nothing.
pub fn generation(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}
