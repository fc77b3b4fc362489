//! The tools that Keelson replaces: how their containers are known, and the keys that Flatcar's operator keeps on nodes.

use std::path::Path;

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
#[serde(default, rename_all = "camelCase")]
pub struct Program {
    image: String,
    command: Vec<String>,
    security_context: Option<SecurityContext>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct SecurityContext {
    privileged: bool,
}

/// Whether a pod could reboot its host: by privilege, by signalling init, or through systemd's sockets.
/// Any tenant can choose an image and a command, but not these.
pub fn can_reboot_host<'a>(
    containers: &[Program],
    host_pid: bool,
    mut host_paths: impl Iterator<Item = &'a str>,
) -> bool {
    let reaches_init = |path: &str| {
        let path = Path::new(path);
        let sockets = ["/run/dbus", "/run/systemd", "/var/run/dbus", "/var/run/systemd", "/proc/sysrq-trigger"];
        sockets.iter().any(|socket| path.starts_with(socket) || Path::new(socket).starts_with(path))
    };
    let is_privileged = |container: &Program| container.security_context.as_ref().is_some_and(|it| it.privileged);
    host_pid || containers.iter().any(is_privileged) || host_paths.any(reaches_init)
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
    fn only_a_way_to_the_hosts_init_can_reboot_it() {
        let mounting = |path| can_reboot_host(&[], false, [path].into_iter());
        assert!(["/", "/run", "/var/run/dbus", "/run/dbus/system_bus_socket", "/proc"].into_iter().all(mounting));
        assert!(!["/var/log", "/run/containerd", "/running"].into_iter().any(mounting));
        let privileged = Program { security_context: Some(SecurityContext { privileged: true }), ..Program::default() };
        assert!(can_reboot_host(&[privileged], false, [].into_iter()) && can_reboot_host(&[], true, [].into_iter()));
    }

    #[test]
    fn a_peer_is_known_in_any_registry_and_its_neighbours_are_not() {
        let peer = |image: &str, command: &str| {
            Program { image: image.into(), command: vec![command.into()], ..Program::default() }.peer()
        };
        assert_eq!(peer("mirror:5000/kubereboot/kured:1.20@sha256:ab", "sh"), Some(Peer::Kured));
        assert_eq!(peer("own/build", "/usr/bin/kured"), Some(Peer::Kured));
        assert_eq!(
            peer("a/container-linux-update-operator", "/bin/update-agent"),
            Some(Peer::UpdateOperator(Interface::ContainerLinux))
        );
        assert_eq!([peer("kured/exporter", "run"), peer("kured-alert-silencer", "run")], [None; 2]);
    }
}
