//! Turns the settings of kured or of Flatcar's update operator into a RebootPolicy. Pure.
//!
//! It never guesses. What it cannot carry over is named, and if that would let a node reboot which the old tool
//! would have left alone, the policy only observes.

mod flags;
mod flatcar;
mod kured;
mod selectors;
#[cfg(test)]
mod tests;
mod windows;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    api::peers::{Peer, Program},
    json::{items, text},
};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Tool {
    /// kured's DaemonSet
    Kured,
    /// The update operator of Flatcar or Container Linux
    Flatcar,
}

#[derive(Debug, Default)]
pub struct Migration {
    pub spec: serde_json::Map<String, Value>,
    pub is_paused: bool,
    /// What `keelson agent` needs, besides `--node` and `--listen`.
    pub agent_flags: Vec<String>,
    pub remarks: Vec<String>,
}

/// A workload and the container in it that runs the tool.
#[derive(Clone, Copy)]
pub struct Install<'a> {
    pub workload: &'a Value,
    container: &'a Value,
    peer: Peer,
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

    fn pod(&self) -> &'a Value {
        &self.workload["spec"]["template"]["spec"]
    }

    fn is_on_every_node(&self) -> bool {
        self.workload["kind"] == "DaemonSet"
    }

    pub fn namespace(&self) -> &'a str {
        text(&self.workload["metadata"]["namespace"])
    }

    fn label(&self) -> String {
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

/// `objects` are workloads, the ConfigMaps that they draw on, and the Nodes if they are known.
pub fn migrate(tool: Tool, objects: &[Value]) -> Result<Migration, String> {
    let installs = objects.iter().filter_map(|object| Install::find(tool, object));
    let (daemons, central): (Vec<_>, Vec<_>) = installs.partition(Install::is_on_every_node);
    let (main, kind) = if tool == Tool::Kured {
        (&daemons, "DaemonSet of kured")
    } else {
        (&central, "Deployment of the update operator")
    };
    let install = match main[..] {
        [install] => install,
        [] => {
            return Err(format!(
                "found no {kind} in what was read; check -n, and give -f its manifest or leave it out"
            ));
        }
        _ => {
            let labels = Vec::from_iter(main.iter().map(Install::label)).join(", ");
            return Err(format!("found more than one {kind}: {labels}; pick one with -n or -f"));
        }
    };
    let mut migration = Migration::default();
    match tool {
        Tool::Kured => kured::carry(install, objects, &mut migration),
        Tool::Flatcar => flatcar::carry(install, &daemons, objects, &mut migration),
    }
    .map_err(|why| format!("{}: {why}", install.label()))?;
    Ok(migration)
}

impl Migration {
    /// `path` has dots between its parts.
    fn set(&mut self, path: &str, value: impl Into<Value>) {
        match path.split_once('.') {
            Some((part, field)) => self.spec.entry(part).or_insert(json!({}))[field] = value.into(),
            None => drop(self.spec.insert(path.into(), value.into())),
        }
    }

    fn leave(&mut self, flag: &str, why: &str) {
        self.remarks.push(format!("not carried over: --{flag}: {why}"));
    }

    fn only_observe(&mut self, why: impl std::fmt::Display) {
        self.set("mode", "Observe");
        self.remarks
            .push(format!("not carried over: {why}. So the policy only observes; complete it, and remove `mode`"));
    }

    pub fn policy(&self, name: &str) -> Value {
        let mut policy = json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "RebootPolicy", "metadata": {"name": name}, "spec": self.spec});
        if self.is_paused {
            policy["metadata"]["annotations"] = json!({crate::api::marks::PAUSED: "true"});
        }
        policy
    }
}

fn check_zone(setting: &str, zone: &str) -> Result<(), String> {
    let known = jiff::tz::TimeZone::get(zone).ok().filter(|zone| !zone.is_unknown());
    known.map(drop).ok_or_else(|| format!("{setting}: {zone:?} is not a known zone"))
}
