//! The tools that Keelson replaces: how their containers are known, and the keys that Flatcar's operator keeps on nodes.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Peer {
    Kured,
    UpdateOperator(Interface),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Interface {
    Flatcar,
    ContainerLinux,
}

/// As much of a container as tells what it runs.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Program {
    image: String,
    command: Vec<String>,
}

impl Program {
    /// By the image's own name, in whichever registry, or else by the command.
    pub fn peer(&self) -> Option<Peer> {
        let last_part = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
        let image = last_part(self.image.split('@').next().unwrap_or_default());
        match (image.split(':').next()?, self.command.first().map(|command| last_part(command)).as_deref()) {
            ("kured", _) | (_, Some("kured")) => Some(Peer::Kured),
            ("container-linux-update-operator", _) => Some(Peer::UpdateOperator(Interface::ContainerLinux)),
            ("flatcar-linux-update-operator", _) | (_, Some("update-agent" | "update-operator")) => {
                Some(Peer::UpdateOperator(Interface::Flatcar))
            }
            _ => None,
        }
    }
}

impl Peer {
    /// In the order of deleting: an update operator must not outlive the agents by which Keelson knows of it.
    pub fn parts(self) -> &'static str {
        if self == Self::Kured { "its DaemonSet" } else { "its Deployment and then its DaemonSet" }
    }
}

impl std::fmt::Display for Peer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Kured => "kured",
            Self::UpdateOperator(Interface::Flatcar) => "Flatcar's update operator",
            Self::UpdateOperator(Interface::ContainerLinux) => "Container Linux's update operator",
        })
    }
}

impl Interface {
    pub const ALL: [Self; 2] = [Self::Flatcar, Self::ContainerLinux];

    pub fn prefix(self) -> &'static str {
        match self {
            Self::Flatcar => "flatcar-linux-update.v1.flatcar-linux.net/",
            Self::ContainerLinux => "container-linux-update.v1.coreos.com/",
        }
    }

    pub fn key(self, name: &str) -> String {
        format!("{}{name}", self.prefix())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_is_known_in_any_registry_and_its_neighbours_are_not() {
        let peer = |image: &str, command: &str| Program { image: image.into(), command: vec![command.into()] }.peer();
        assert_eq!(peer("mirror:5000/kubereboot/kured:1.20@sha256:ab", "sh"), Some(Peer::Kured));
        assert_eq!(peer("own/build", "/usr/bin/kured"), Some(Peer::Kured));
        assert_eq!(
            peer("a/container-linux-update-operator", "/bin/update-agent"),
            Some(Peer::UpdateOperator(Interface::ContainerLinux))
        );
        assert_eq!([peer("kured/exporter", "run"), peer("kured-alert-silencer", "run")], [None; 2]);
    }
}
