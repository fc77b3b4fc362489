//! The answer to whether an object is ready, with the rule that gave it.

use keelson_api::inventory::{Entry, State};

use crate::text::{clip, one_line};

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub state: State,
    /// The rule that gave it, such as `builtin/Deployment` or `convention/phase`.
    pub rule: String,
    pub message: String,
    pub ambiguity: Option<Ambiguity>,
    pub(super) hit_limit: bool,
}

/// What the object alone cannot say, but its cluster can.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ambiguity {
    /// Has it no status yet, or will it never have one?
    NoStatus,
    /// It reports a step, such as having been created. Is that the last one of its kind?
    OnlyStep,
    /// No convention fits its status. Does `kubectl get` show a part that does?
    NothingFits,
    /// Does this claim wait for storage, or only for a pod to use it?
    IdleClaim,
}

/// What the name of a user's rule begins with.
pub(super) const USER_RULE: &str = "rule/";

/// The rule of a suspension that the object's own manifest asks for, as against one that somebody added later.
pub const SUSPENDED_BY_MANIFEST: &str = "manifest/suspend";

impl Verdict {
    /// The inventory's entry with this verdict in it.
    pub fn recorded_in(&self, entry: Entry) -> Entry {
        Entry { state: Some(self.state), rule: self.rule.clone(), message: clip(&self.message, 256), ..entry }
    }

    pub fn new(state: State, message: impl AsRef<str>) -> Self {
        let message = clip(&one_line(message.as_ref()), 512);
        Self { state, rule: String::new(), message, ambiguity: None, hit_limit: false }
    }

    pub fn by(self, rule: impl Into<String>) -> Self {
        Self { rule: rule.into(), ..self }
    }

    pub(super) fn unless(self, ambiguity: Ambiguity) -> Self {
        Self { ambiguity: Some(ambiguity), ..self }
    }

    /// For a Job that was gone, after its TTL, when it was next read.
    pub fn expired() -> Self {
        Self::new(State::Ready, "its TTL has removed it, and it was not seen to fail").by("builtin/Job")
    }

    /// For a Job with a TTL that was deleted while this was its verdict.
    pub fn after_deletion(self) -> Self {
        match self.state {
            State::Ready | State::Failed => self,
            _ => Self::new(State::Failed, "it was deleted before it finished").by(self.rule),
        }
    }

    pub fn is_from_user_rule(&self) -> bool {
        self.rule.starts_with(USER_RULE)
    }

    /// Whether a user's rule went over one of its limits. The message says which.
    pub fn is_too_costly(&self) -> bool {
        self.hit_limit
    }

    /// Ready, or suspended because its manifest says so. Either way a set need not wait for it.
    pub fn is_as_asked(&self) -> bool {
        self.state == State::Ready || self.rule == SUSPENDED_BY_MANIFEST
    }
}
