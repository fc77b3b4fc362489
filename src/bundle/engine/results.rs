//! What a run did.

use keelson_api::inventory::{Entry, Key};
use serde_json::Value;

use crate::{
    bundle::{desired::ApplyProblem, plan::WhyKept},
    cluster::discovery::Kind,
};

#[derive(Clone, Debug, PartialEq)]
pub enum ObjectAction {
    Created,
    Configured,
    Unchanged,
    /// A Job that its TTL has removed.
    Finished,
    Repaired(String),
    /// Changed by someone else, and not repaired.
    Drifted(String),
    Pruned,
    Kept(WhyKept),
}

pub struct ObjectResult {
    pub key: Key,
    pub kind: Kind,
    pub action: ObjectAction,
    pub before: Option<Value>,
    pub after: Option<Value>,
}

pub struct ApplyResult {
    /// The caller must save it.
    pub inventory: Vec<Entry>,
    pub objects: Vec<ObjectResult>,
    pub problems: Vec<ApplyProblem>,
}
