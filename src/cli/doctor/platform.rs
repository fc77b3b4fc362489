//! Which platforms a cluster is, and what to know on each. Pure. A test keeps `docs/platforms.md` saying the same.

use std::collections::BTreeMap;

use serde::Deserialize;

/// What of a Node tells its platform.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeSigns {
    metadata: Metadata,
    status: Status,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    labels: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    node_info: NodeInfo,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NodeInfo {
    os_image: String,
}

enum Sign {
    /// A part of the API server's version.
    Version(&'static str),
    NodeLabel(&'static str),
    /// The start of a node's OS image.
    OsImage(&'static str),
}

pub struct Platform {
    pub name: &'static str,
    /// Any one is enough.
    signs: &'static [Sign],
    /// What the API cannot confirm, or no setting changes. So these are not problems, and leave the exit code alone.
    pub notes: &'static [&'static str],
}

pub const GKE: &str = "GKE";

const PLATFORMS: &[Platform] = &[
    Platform {
        name: GKE,
        signs: &[Sign::Version("-gke."), Sign::NodeLabel("cloud.google.com/gke-nodepool")],
        notes: &[
            "A private cluster's API server reaches pods only on ports 443 and 10250: for admission and surge, set `admission.port` and `surge.port` to 10250, or add the component `gke`.",
            "Container-Optimized OS never asks for a reboot, so its nodes reboot only when you ask.",
            "Autopilot refuses the agent, so nothing can be rebooted there.",
        ],
    },
    Platform {
        name: "EKS",
        signs: &[Sign::Version("-eks-")],
        notes: &[
            "Amazon Linux needs the agent flags for RHEL. Leave Bottlerocket and Auto Mode nodes to their own updaters.",
            "Fargate nodes get no agent, and the kubelet has port 10250 there, so keep admission off it.",
            "The API server cannot reach pods on an overlay network, so admission needs the VPC CNI.",
        ],
    },
    Platform {
        name: "AKS",
        signs: &[Sign::NodeLabel("kubernetes.azure.com/cluster")],
        notes: &[
            "Set the node OS upgrade channel to `Unmanaged`: with `SecurityPatch` or `NodeImage`, AKS restarts nodes itself.",
            "AKS runs its own cloud controller, so give Keelson only the Services with its `loadBalancerClass`.",
        ],
    },
    Platform {
        name: "k3s",
        signs: &[Sign::Version("+k3s")],
        notes: &[
            "With one server, the API is unavailable while that reboots. With two, set `allowControlPlaneOutage`.",
        ],
    },
    Platform {
        name: "RKE2",
        signs: &[Sign::Version("+rke2")],
        notes: &[
            "The CIS profile refuses the agent unless its namespace has the label `pod-security.kubernetes.io/enforce=privileged`.",
        ],
    },
    Platform {
        name: "MicroK8s",
        signs: &[Sign::NodeLabel("microk8s.io/cluster")],
        notes: &[
            "Run `microk8s enable rbac`: without it every account may do anything, a Bundle's included.",
            "Keelson cannot see which nodes vote in dqlite, so keep `maxConcurrent` at 1 for the control plane.",
        ],
    },
    Platform {
        name: "Talos",
        signs: &[Sign::OsImage("Talos")],
        notes: &[
            "Talos has no systemd, so the agent cannot reboot it: use `keelson drain`, `talosctl reboot` and `keelson release`.",
            "Its Pod Security default refuses the agent unless its namespace has the label `pod-security.kubernetes.io/enforce=privileged`.",
        ],
    },
    Platform {
        name: "OpenShift",
        signs: &[Sign::NodeLabel("node.openshift.io/os_id")],
        notes: &[
            "With `oc adm policy add-scc-to-user`, give the account `keelson-agent` the SCC `privileged`, and each controller's account `nonroot-v2`.",
            "The Machine Config Operator drains and reboots nodes itself, and does not wait for Keelson: pause your policies while it updates.",
        ],
    },
];

/// There can be several, since a platform's nodes may run another's OS.
pub fn recognise(server_version: &str, nodes: &[NodeSigns]) -> Vec<&'static Platform> {
    let shows = |sign: &Sign| match *sign {
        Sign::Version(part) => server_version.contains(part),
        Sign::NodeLabel(key) => nodes.iter().any(|node| node.metadata.labels.contains_key(key)),
        Sign::OsImage(start) => nodes.iter().any(|node| node.status.node_info.os_image.starts_with(start)),
    };
    PLATFORMS.iter().filter(|platform| platform.signs.iter().any(shows)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn each_platform_is_recognised_and_a_plain_cluster_is_none() {
        let labelled = |key: &str| json!({"metadata": {"labels": {key: "x"}}});
        let talos = json!({"status": {"nodeInfo": {"osImage": "Talos (v1.11.2)"}}});
        let cases: [(&str, Value, &[&str]); 10] = [
            ("v1.34.3", labelled("kubernetes.io/os"), &[]),
            ("v1.33.5-gke.1080000", json!({}), &["GKE"]),
            ("v1.36.1-eks-113cf36", json!({}), &["EKS"]),
            ("v1.33.3", labelled("kubernetes.azure.com/cluster"), &["AKS"]),
            ("v1.34.1+k3s1", json!({}), &["k3s"]),
            ("v1.34.1+rke2r1", json!({}), &["RKE2"]),
            ("v1.32.9", labelled("microk8s.io/cluster"), &["MicroK8s"]),
            ("v1.34.1", talos.clone(), &["Talos"]),
            ("v1.32.8", labelled("node.openshift.io/os_id"), &["OpenShift"]),
            ("v1.36.1-eks-113cf36", talos, &["EKS", "Talos"]),
        ];
        for (version, node, expected) in cases {
            let nodes = [NodeSigns::default(), serde_json::from_value(node).unwrap()];
            assert_eq!(Vec::from_iter(recognise(version, &nodes).iter().map(|it| it.name)), expected);
        }
    }

    #[test]
    fn the_manual_has_a_row_with_each_platforms_signs_and_notes() {
        let manual = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/docs/platforms.md")).unwrap();
        for Platform { name, signs, notes } in PLATFORMS {
            let row = manual.lines().find(|line| line.starts_with(&format!("| {name} |"))).expect(name);
            for Sign::Version(sign) | Sign::NodeLabel(sign) | Sign::OsImage(sign) in *signs {
                assert!(row.contains(sign), "{row}");
            }
            assert!(row.contains(&format!("| {} |", notes.join(" "))), "{row}");
        }
    }
}
