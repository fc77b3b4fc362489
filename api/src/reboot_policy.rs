use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    notification::Notification,
    peers::Interface,
    reboot_gates::{Gate, GateStatus, Hook},
    repair::Repair,
    roll::{After, Canary, CanaryStatus},
    silence::Silence,
    values::{AmountText, DurationText},
};

/// Which nodes may reboot, when, and how many at once.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "RebootPolicy", plural = "rebootpolicies")]
#[kube(status = "RebootPolicyStatus", shortname = "rbp", category = "keelson", derive = "PartialEq")]
#[kube(doc = "Lets Keelson reboot the nodes that it selects, when their agents report the need.")]
#[kube(printcolumn(name = "Mode", type_ = "string", json_path = ".spec.mode"))]
#[kube(printcolumn(name = "Nodes", type_ = "integer", json_path = ".status.nodes"))]
#[kube(printcolumn(name = "Need Reboot", type_ = "integer", json_path = ".status.needReboot"))]
#[kube(printcolumn(name = "In Turn", type_ = "integer", json_path = ".status.inTurn"))]
#[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.state"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(default, rename_all = "camelCase")]
pub struct RebootPolicySpec {
    /// The nodes that this policy governs. Absent: every node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// Of the policies that select a node, the highest governs it. A tie holds the node.
    pub priority: i32,
    /// Reboot, or Observe to report the need and touch no node.
    pub mode: Mode,
    /// Turns at once: a number, or a percentage of the governed nodes (rounded down, at least 1).
    pub max_concurrent: AmountText,
    /// Turns plus nodes that are down or cordoned for any reason. Rounded up, and never below maxConcurrent.
    pub max_unavailable: AmountText,
    /// A node label. Turns run in one of its values at a time, across policies.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 317))]
    pub topology_key: Option<String>,
    /// Lets a control-plane node go although the others cannot keep quorum. Implied when it is the only one.
    pub allow_control_plane_outage: bool,
    /// When a node may be drained and rebooted. Absent: at any time.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub windows: Vec<Window>,
    /// When no node may be drained or rebooted, whatever the windows say.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub freezes: Vec<Freeze>,
    /// How pods leave the node.
    pub drain: Drain,
    /// How long a node has, from the order, to show a new boot id.
    pub reboot_timeout: DurationText,
    /// What must be back before the next node goes.
    pub recovery: Recovery,
    /// After this many failed turns the policy halts until `keelson resume`.
    #[schemars(range(min = 1, max = 1000))]
    pub max_failures: i32,
    /// Finished NodeReboots kept per node.
    #[schemars(range(min = 0, max = 100))]
    pub history_limit: i32,
    /// All must be open before each node starts. One that cannot be read is closed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub gates: Vec<Gate>,
    /// Stages at which a turn waits for another controller's answer on the node, or for a Job.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub hooks: Vec<Hook>,
    /// A node is not even cordoned while an unfinished pod on it matches one of these.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub blocking_pods: Vec<LabelSelector>,
    /// Flatcar, ContainerLinux or both: keep and obey that update operator's labels and annotations on nodes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 2))]
    pub interfaces: Vec<Interface>,
    /// Webhooks to tell when a turn starts, finishes or fails, and when the policy halts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub notifications: Vec<Notification>,
    /// No node reboots or is upgraded while one of these policies has work left or is halted, nor for a time after.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 16))]
    pub after: Vec<After>,
    /// The first nodes of a roll go alone, and the others wait. Absent: no node is special.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub canary: Option<Canary>,
    /// A node that has been up for this long needs a reboot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_uptime: Option<DurationText>,
    /// The workloads on a node get an Event at least this long before its turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<DurationText>,
    /// What to silence in Alertmanager for as long as each turn lasts.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub silences: Vec<Silence>,
    /// What to do about Node conditions that are faults. Absent: nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<Repair>,
}

impl Default for RebootPolicySpec {
    fn default() -> Self {
        Self {
            node_selector: None,
            priority: 0,
            mode: Mode::Reboot,
            max_concurrent: AmountText::Number(1),
            max_unavailable: AmountText::Text("10%".into()),
            allow_control_plane_outage: false,
            windows: Vec::new(),
            freezes: Vec::new(),
            drain: Drain::default(),
            reboot_timeout: "15m".into(),
            recovery: Recovery::default(),
            max_failures: 1,
            history_limit: 3,
            topology_key: None,
            gates: Vec::new(),
            hooks: Vec::new(),
            blocking_pods: Vec::new(),
            interfaces: Vec::new(),
            notifications: Vec::new(),
            after: Vec::new(),
            canary: None,
            max_uptime: None,
            notice: None,
            silences: Vec::new(),
            repair: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Mode {
    Reboot,
    Observe,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Window {
    /// The days on which the window opens; it may run past midnight. Absent: every day.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 7))]
    pub days: Vec<Day>,
    /// The weeks of the month in which it opens: 1 is the 1st to the 7th, and -1 the last seven days. Absent: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 6), inner(range(min = -1, max = 5)))]
    pub weeks: Vec<i32>,
    /// The local time at which it opens, as "HH:MM".
    #[schemars(regex(pattern = "^([01]?[0-9]|2[0-3]):[0-5][0-9]$"))]
    pub start: String,
    /// How long it stays open, in elapsed time. At most 168h.
    pub duration: DurationText,
    /// An IANA zone such as Europe/Berlin.
    #[serde(default = "utc")]
    #[schemars(length(max = 64))]
    pub time_zone: String,
}

fn utc() -> String {
    "UTC".into()
}

/// In the order of the ISO week.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Day {
    Mon,
    Tue,
    Wed,
    Thu,
    Fri,
    Sat,
    Sun,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Freeze {
    /// When the freeze begins, in RFC 3339.
    #[schemars(extend("format" = "date-time"))]
    pub from: String,
    /// When it ends, in RFC 3339.
    #[schemars(extend("format" = "date-time"))]
    pub until: String,
    /// Shown to whoever asks why nothing reboots.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 256))]
    pub reason: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Drain {
    /// Evict, Skip, or Auto: evict unless the cluster has one node.
    pub mode: DrainMode,
    /// After this long the turn is undone and other nodes go first. That is not a failure.
    pub timeout: DurationText,
    /// The wait before the next attempt. It doubles each time, up to 24h.
    pub retry_after: DurationText,
    /// Evict pods that have no controller, or Block the turn until they are gone.
    pub unmanaged_pods: UnmanagedPods,
    /// Auto starts a Deployment's replacement first, where eviction would leave it no ready pod or a budget refuses.
    pub surge: Automatic,
    /// How long a replacement has to become ready. If the scheduler refused it, the pod is then evicted; otherwise the turn steps back.
    pub surge_timeout: DurationText,
    /// Auto gives nodes that wait in a roll a soft taint, so that evicted pods prefer nodes that are done.
    pub steering: Automatic,
    /// How long other controllers' load balancers get to drop the node, and to take it back.
    pub load_balancer_delay: DurationText,
    /// Pods that are not evicted, but finish under the cordon.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait_for_pods: Option<LabelSelector>,
    /// Removes pods that a budget or a failed surge has kept for too long. Absent: never.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub force: Option<Force>,
    /// How long pods with keelson.dev/do-not-disrupt or karpenter.sh/do-not-disrupt may put a turn off. Absent: not at all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_deferral: Option<DurationText>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Automatic {
    Auto,
    Never,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Force {
    /// From the pod's first refusal, over all attempts that time out.
    pub after: DurationText,
    /// The namespaces in which it may. Absent: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
}

impl Default for Drain {
    fn default() -> Self {
        Self {
            mode: DrainMode::Auto,
            timeout: "15m".into(),
            retry_after: "1h".into(),
            unmanaged_pods: UnmanagedPods::Evict,
            surge: Automatic::Auto,
            surge_timeout: "3m".into(),
            steering: Automatic::Auto,
            load_balancer_delay: "30s".into(),
            wait_for_pods: None,
            force: None,
            max_deferral: None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum DrainMode {
    Auto,
    Evict,
    Skip,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum UnmanagedPods {
    Evict,
    Block,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Recovery {
    /// How long the node, its DaemonSets and the displaced workloads have to come back after the boot.
    pub timeout: DurationText,
    /// How long to wait once they are back, before checking them again and freeing the slot.
    pub soak: DurationText,
    /// The namespaces whose workloads must come back. Absent: all.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
}

impl Default for Recovery {
    fn default() -> Self {
        Self { timeout: "15m".into(), soak: "0s".into(), namespace_selector: None }
    }
}

/// What the policy governs and what holds it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RebootPolicyStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Idle, Rolling, Waiting, Blocked, Observing, or the reason that holds every node, such as Halted.
    pub state: String,
    /// The state in words, with what a person can do.
    pub message: String,
    /// Nodes that the policy governs.
    pub nodes: i32,
    /// Of those, the ones that need a reboot.
    pub need_reboot: i32,
    /// Of those, the ones whose turn it is.
    pub in_turn: i32,
    /// With repair: the nodes that have a fault or are not Ready, except in a turn of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unhealthy: Option<i32>,
    /// Failed turns since the last `keelson resume`.
    pub failures: i32,
    /// When windows and freezes next allow a turn. Absent while they do.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next_window: Option<Time>,
    /// Each gate, as last read.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gates: Vec<GateStatus>,
    /// When its latest reboot or upgrade ended. It is kept only while another policy comes after this one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_turn_ended_at: Option<Time>,
    /// The canaries of each roll that is under way.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub canaries: Vec<CanaryStatus>,
    /// Ready, Stalled (the spec has a fault) and Halted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}
