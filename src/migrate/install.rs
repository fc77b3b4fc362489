//! Finds the old tool among workloads.

use keelson_api::peers::{Peer, Program};
use serde::Deserialize;
use serde_json::Value;

use crate::json::{items, text};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Tool {
    /// kured's DaemonSet
    Kured,
    /// The update operator of Flatcar or Container Linux
    Flatcar,
    /// The Plans of system-upgrade-controller
    #[value(alias = "suc")]
    SystemUpgradeController,
}

/// A workload and the container in it that runs the tool.
#[derive(Clone, Copy)]
pub struct Install<'a> {
    pub workload: &'a Value,
    pub(super) container: &'a Value,
    pub(super) peer: Peer,
}

impl<'a> Install<'a> {
    pub fn find(tool: Tool, workload: &'a Value) -> Option<Self> {
        let containers = items(&workload["spec"]["template"]["spec"]["containers"]);
        let found = |container: &'a Value| {
            Some(Self { workload, container, peer: Program::deserialize(container).ok()?.peer()? })
        };
        let is_workload = matches!(text(&workload["kind"]), "DaemonSet" | "Deployment");
        containers
            .iter()
            .filter_map(found)
            .find(|found| is_workload && (found.peer == Peer::Kured) == (tool == Tool::Kured))
    }

    pub(super) fn pod(&self) -> &'a Value {
        &self.workload["spec"]["template"]["spec"]
    }

    pub(super) fn is_on_every_node(&self) -> bool {
        self.workload["kind"] == "DaemonSet"
    }

    pub fn namespace(&self) -> &'a str {
        text(&self.workload["metadata"]["namespace"])
    }

    pub(super) fn label(&self) -> String {
        let place = if self.namespace().is_empty() { String::new() } else { format!("{}/", self.namespace()) };
        format!("{} {place}{}", text(&self.workload["kind"]), text(&self.workload["metadata"]["name"]))
    }

    /// The ConfigMaps that its environment draws on.
    pub fn config_maps(&self) -> impl Iterator<Item = &'a str> {
        let single = items(&self.container["env"]).iter().map(|variable| &variable["valueFrom"]["configMapKeyRef"]);
        let whole = items(&self.container["envFrom"]).iter().map(|source| &source["configMapRef"]);
        single.chain(whole).filter_map(|reference| reference["name"].as_str())
    }
}
