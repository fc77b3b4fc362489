//! What sort of thing an object is, going by the English of its kind and the shape of its spec.

use serde_json::Value;

use super::words::{Step, is_in, mentions, split};
use crate::json::text;

const TASKS: &[&str] = &[
    "backup",
    "build",
    "execution",
    "experiment",
    "job",
    "migration",
    "restore",
    "run",
    "scan",
    "task",
    "test",
    "workflow",
];
const SERVERS: &[&str] = &[
    "app",
    "application",
    "claim",
    "cluster",
    "deployment",
    "instance",
    "machine",
    "node",
    "pool",
    "server",
    "service",
];
const RECORDS: &[&str] = &[
    "account",
    "alert",
    "binding",
    "credential",
    "credentials",
    "dashboard",
    "entry",
    "grant",
    "group",
    "key",
    "map",
    "permission",
    "policy",
    "profile",
    "quota",
    "record",
    "role",
    "rule",
    "schema",
    "secret",
    "token",
    "topic",
    "user",
];
/// Other objects refer to these, and nothing acts on them alone.
const SETTINGS: &[&str] = &["config", "configuration", "defaults", "preset", "template"];
/// Fields of a spec that ask for pods.
const POD_FIELDS: &[&str] = &["containers", "image", "instances", "podTemplate", "replicas"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Nature {
    /// It runs to an end, so "Running" means unfinished.
    Task,
    /// It starts tasks at set times, and has nothing to report in between.
    Schedule,
    /// It runs something that has to come up.
    Server,
    /// It only has to be written down somewhere.
    Record,
    Other,
}

fn is_named(object: &Value, nouns: &[&str]) -> bool {
    split(text(&object["kind"])).last().is_some_and(|noun| is_in(nouns, noun))
}

fn asks_for_pods(spec: &Value) -> bool {
    POD_FIELDS.iter().any(|field| !spec[field].is_null()) || spec["template"]["spec"]["containers"].is_array()
}

impl Nature {
    pub fn of(object: &Value) -> Self {
        let (spec, status) = (&object["spec"], &object["status"]);
        let has_start = ["startTime", "startedAt", "startTimestamp"].iter().any(|field| status[field].is_string());
        let has_schedule = !text(&spec["schedule"]).is_empty() || spec["schedules"].is_array();
        match () {
            () if has_schedule && mentions(text(&object["kind"]), &["cron", "schedule", "scheduled"]) => Self::Schedule,
            () if (is_named(object, TASKS) && !has_schedule) || (has_start && spec["replicas"].is_null()) => Self::Task,
            () if is_named(object, SERVERS) || asks_for_pods(spec) => Self::Server,
            () if is_named(object, RECORDS) || is_named(object, SETTINGS) => Self::Record,
            () => Self::Other,
        }
    }

    /// Whether such an object has nothing left to do after this step.
    pub fn ends_with(self, step: Step) -> bool {
        match self {
            Self::Task | Self::Server => false,
            Self::Other => step >= Step::Applied,
            Self::Record | Self::Schedule => step >= Step::Created,
        }
    }
}

/// Whether an object with no status is likely never to get one. A finalizer shows that a controller has it in hand.
pub fn is_only_read(object: &Value) -> bool {
    let spec = &object["spec"];
    let selects = spec.as_object().into_iter().flatten().any(|(key, _)| key.to_lowercase().ends_with("selector"));
    let is_watcher = selects && is_named(object, &["monitor"]);
    let is_passive = is_named(object, SETTINGS) || is_watcher;
    is_passive && object["metadata"]["finalizers"].is_null() && spec["replicas"].is_null()
}
