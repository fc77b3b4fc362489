use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{node_power::PowerOrder, node_upgrade::CompletedUpgrade, repair::RepairRecord};

/// How a ping ends that asks the agent to check its triggers afresh before it answers.
pub const RECHECK_SUFFIX: &str = "-recheck";

/// What the operator tells the agent, and remembers about the node.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "NodeAgent")]
#[kube(status = "NodeAgentStatus", shortname = "nag", category = "keelson", derive = "PartialEq")]
#[kube(doc = "Where the operator and one node's agent meet. The operator makes it; do not edit it.")]
#[kube(printcolumn(name = "Running", type_ = "boolean", json_path = ".status.running"))]
#[kube(printcolumn(name = "Need", type_ = "string", json_path = ".status.need"))]
#[kube(printcolumn(name = "Booted", type_ = "date", json_path = ".status.bootedAt"))]
#[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message"))]
#[serde(default, rename_all = "camelCase")]
pub struct NodeAgentSpec {
    /// The Node that this object belongs to.
    #[serde(rename = "nodeUID")]
    pub node_uid: String,
    /// The turn under way. Only that turn can place an order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<String>,
    /// The order to reboot.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub order: Option<Order>,
    /// The order to switch the machine off and on, which is for the power controller.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_order: Option<Box<PowerOrder>>,
    /// The agent copies this to status.pong, which shows that it runs without any heartbeat.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ping: Option<String>,
    /// The last report that was announced in an Event.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub announced: Option<String>,
    /// A boot that began with the need still there. The operator asks for no reboot until the need clears.
    #[serde(rename = "quarantinedBootID", skip_serializing_if = "Option::is_none")]
    pub quarantined_boot_id: Option<String>,
    /// A person cancelled a turn, and the operator asks for no reboot before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snoozed_until: Option<Time>,
    /// The node's last run of each NodeUpgrade that has no verify.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub upgrades: Vec<CompletedUpgrade>,
    /// The node's recent repairs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repair: Option<Box<RepairRecord>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Order {
    /// The turn that placed the order.
    pub turn: String,
    /// The Node to reboot.
    #[serde(rename = "nodeUID")]
    pub node_uid: String,
    /// The boot to end.
    #[serde(rename = "bootID")]
    pub boot_id: String,
    /// The agent does not claim the order after this time.
    pub claim_by: Time,
    /// A restarted agent does not repeat the order after this time.
    pub expires_at: Time,
    /// The triggers that asked for the reboot.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub triggers: Vec<String>,
}

/// What the agent reports. It is written on change only.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeAgentStatus {
    /// False once the agent has shut down.
    pub running: bool,
    /// The agent's version.
    #[schemars(length(max = 64))]
    pub version: String,
    /// The boot that this report describes.
    #[serde(rename = "bootID")]
    #[schemars(length(max = 128))]
    pub boot_id: String,
    /// When that boot began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub booted_at: Option<Time>,
    /// Required if any trigger says so, else Unknown if any cannot tell, else NotRequired.
    pub need: Need,
    /// Since when a reboot has been required.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub need_since: Option<Time>,
    /// Why a reboot is required, and what the agent cannot do or tell.
    #[schemars(length(max = 2048))]
    pub message: String,
    /// Each trigger's answer.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub triggers: Vec<TriggerAnswer>,
    /// The last spec.ping that the agent saw.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128))]
    pub pong: Option<String>,
    /// The order that the agent took on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<Claim>,
    /// Who holds a block shutdown inhibitor. The agent looks only while a reboot is needed or asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub inhibited_by: Option<String>,
    /// Why logind would not reboot the host. It is looked for at the same times.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub cannot_reboot: Option<String>,
    /// With --os-root: what the host runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub os: Option<Box<Os>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Os {
    /// ID in os-release.
    #[schemars(length(max = 128))]
    pub id: String,
    /// VERSION in os-release.
    #[schemars(length(max = 128))]
    pub version: String,
    /// GROUP in update.conf.
    #[schemars(length(max = 128))]
    pub group: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Need {
    Required,
    NotRequired,
    #[default]
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TriggerAnswer {
    /// sentinel, sentinel-command or update-engine.
    #[schemars(length(max = 64))]
    pub name: String,
    /// Unknown means that it cannot tell.
    pub need: Need,
    /// What it saw.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 512))]
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Claim {
    /// The turn whose order this is.
    #[schemars(length(max = 128))]
    pub turn: String,
    /// How often the agent has begun to carry it out.
    pub attempts: i32,
    /// The host's answer, if it definitely will not reboot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub refusal: Option<String>,
}

impl NodeAgent {
    /// The agent's claim on the order that is in the spec now.
    pub fn claim(&self) -> Option<&Claim> {
        let order = self.spec.order.as_ref()?;
        self.status.as_ref()?.claim.as_ref().filter(|claim| claim.turn == order.turn)
    }

    /// The agent's report, unless it describes another boot.
    pub fn report_for(&self, boot_id: &str) -> Option<&NodeAgentStatus> {
        self.status.as_ref().filter(|status| !boot_id.is_empty() && status.boot_id == boot_id)
    }

    pub fn has_answered(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.running && status.pong == self.spec.ping)
    }
}

impl Claim {
    /// How logind (from systemd 257), `systemctl` and the agent say that an inhibitor stands in the way.
    pub fn blames_inhibitor(refusal: &str) -> bool {
        ["BlockedByInhibitorLock", "block inhibitor", "Operation inhibited by \""].iter().any(|it| refusal.contains(it))
    }
}

impl Need {
    /// One yes is enough; a no counts only if nobody is unsure.
    pub fn of_all<'a>(answers: impl Iterator<Item = &'a TriggerAnswer>) -> Self {
        answers.fold(Self::NotRequired, |all, answer| match (all, answer.need) {
            (Self::Required, _) | (_, Self::Required) => Self::Required,
            (Self::Unknown, _) | (_, Self::Unknown) => Self::Unknown,
            _ => Self::NotRequired,
        })
    }
}
