//! The result of a migration: the policy, the agent's flags, and notes for the user.

use serde_json::{Value, json};

#[derive(Debug, Default)]
pub struct Migration {
    pub spec: serde_json::Map<String, Value>,
    pub is_paused: bool,
    /// What `keelson agent` needs, besides `--node` and `--listen`.
    pub agent_flags: Vec<String>,
    pub notes: Vec<String>,
}

impl Migration {
    /// `path` has dots between its parts.
    pub(super) fn set(&mut self, path: &str, value: impl Into<Value>) {
        match path.split_once('.') {
            Some((part, field)) => self.spec.entry(part).or_insert(json!({}))[field] = value.into(),
            None => drop(self.spec.insert(path.into(), value.into())),
        }
    }

    pub(super) fn skip_flag(&mut self, flag: &str, why: &str) {
        self.notes.push(format!("not carried over: --{flag}: {why}"));
    }

    pub(super) fn only_observe(&mut self, why: impl std::fmt::Display) {
        self.set("mode", "Observe");
        self.notes
            .push(format!("not carried over: {why}. So the policy only observes; complete it, and remove `mode`"));
    }

    pub fn policy(&self, name: &str) -> Value {
        let mut policy = json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "RebootPolicy", "metadata": {"name": name}, "spec": self.spec});
        if self.is_paused {
            policy["metadata"]["annotations"] = json!({keelson_api::marks::PAUSED: "true"});
        }
        policy
    }
}
