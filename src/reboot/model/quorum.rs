//! Whether the control plane can spare a node. Pure.
//!
//! The members of the datastore keep a majority. API servers are counted apart, and one stays up.

use std::sync::Arc;

use keelson_api::marks;

use super::objects::Node;
use crate::{
    cluster::{ResourceRef, meta::Meta},
    disruption::pod::Pod,
    text::some_of,
};

const COMPONENT: &str = "component";
const ETCD: &str = "etcd";
const API_SERVER: &str = "kube-apiserver";

#[derive(Clone, Debug, Default)]
pub struct ControlPlane {
    datastore: Vec<Member>,
    api_servers: Vec<Member>,
}

#[derive(Clone, Debug)]
struct Member {
    node_uid: String,
    /// Why it does not count as up.
    problem: Option<String>,
}

/// As kubeadm and RKE2 label them. Other distributions run these outside Kubernetes.
pub fn static_pods() -> ResourceRef {
    ResourceRef::all::<Pod>().within("kube-system").labelled(&format!("{COMPONENT} in ({ETCD},{API_SERVER})"))
}

fn pod_of<'a>(node: &Node, component: &str, static_pods: &'a [Arc<Pod>]) -> Option<&'a Arc<Pod>> {
    static_pods.iter().find(|pod| {
        pod.is_mirror()
            && pod.spec.node_name == node.name()
            && marks::label(&pod.metadata, COMPONENT) == Some(component)
    })
}

/// Where one member runs the component as a static pod, a member that lacks that pod is down.
fn members(nodes: &[&Node], component: &str, static_pods: &[Arc<Pod>]) -> Vec<Member> {
    let runs_as_pod = nodes.iter().any(|node| pod_of(node, component, static_pods).is_some());
    let member = |node: &&Node| {
        let problem = match pod_of(node, component, static_pods) {
            _ if !node.status.ready => Some(format!("{} is not Ready", node.name())),
            Some(pod) => (!pod.is_serving()).then(|| format!("pod {} is not ready", pod.path())),
            None => runs_as_pod.then(|| format!("{} has no {component} pod", node.name())),
        };
        Member { node_uid: node.uid().into(), problem }
    };
    nodes.iter().map(member).collect()
}

impl ControlPlane {
    pub fn of<'a>(nodes: impl Iterator<Item = &'a Arc<Node>>, static_pods: &[Arc<Pod>]) -> Self {
        let nodes: Vec<&Node> = nodes.map(Arc::as_ref).filter(|node| node.is_control_plane()).collect();
        // Where no node has the etcd role, nothing shows that the datastore is anywhere but on the control plane.
        let has_etcd_role = nodes.iter().any(|node| node.has_etcd_role());
        let holds_data =
            |node: &&Node| !has_etcd_role || node.has_etcd_role() || pod_of(node, ETCD, static_pods).is_some();
        let datastore = Vec::from_iter(nodes.iter().copied().filter(holds_data));
        let api_servers = Vec::from_iter(nodes.iter().copied().filter(|node| node.runs_api_server()));
        Self {
            datastore: members(&datastore, ETCD, static_pods),
            api_servers: members(&api_servers, API_SERVER, static_pods),
        }
    }

    /// Why the node must not go now. A sole member always may, or it never could.
    pub fn blocker(&self, node: &Node) -> Option<String> {
        self.shortage(node, true).map(|shortage| format!("{shortage}, or set allowControlPlaneOutage"))
    }

    /// A reboot ends by itself. But with no API server, nothing would switch a machine on again.
    pub fn power_blocker(&self, node: &Node) -> Option<String> {
        self.shortage(node, false).map(|shortage| format!("{shortage}, or switch it off and on yourself"))
    }

    fn shortage(&self, node: &Node, excuses_sole_member: bool) -> Option<String> {
        let shortage = |members: &[Member], needed: usize, what: &str, goal: &str| {
            let others: Vec<_> = members.iter().filter(|member| member.node_uid != node.uid()).collect();
            let problems: Vec<_> = others.iter().filter_map(|member| member.problem.as_ref()).collect();
            let (up, all) = (others.len() - problems.len(), members.len());
            let way_out = match problems.is_empty() {
                true => "Add a member".into(),
                false => format!("Now {}. Bring the others back", some_of(problems)),
            };
            (others.len() < all && (all > 1 || !excuses_sole_member) && up < needed).then(|| {
                format!(
                    "without {} only {up} of {all} {what} would be up, and {goal} needs {needed}. {way_out}",
                    node.name()
                )
            })
        };
        shortage(&self.datastore, self.datastore.len() / 2 + 1, "members of the datastore", "quorum")
            .or_else(|| shortage(&self.api_servers, 1, "API servers", "the cluster"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::reboot::fixtures::node;

    /// Each word is a node. Roles: `c` control-plane, `r` RKE's, `m` MicroK8s's, `e` etcd. `!`: not Ready.
    /// Static pods: `E` and `A` are a ready etcd and API server, and `x` and `y` unready ones.
    fn first_may_go(layout: &str) -> bool {
        let (mut nodes, mut pods) = (Vec::new(), Vec::new());
        for (index, word) in layout.split(' ').enumerate() {
            let mut node = node(&format!("n{index}"));
            node.status.ready = !word.contains('!');
            let [control_plane, _, rke, microk8s] = marks::CONTROL_PLANE_ROLES;
            let roles = [('c', control_plane), ('r', rke), ('m', microk8s), ('e', marks::ETCD_ROLE)];
            let roles = roles.iter().filter(|(letter, _)| word.contains(*letter));
            node.metadata.labels = Some(roles.map(|(_, role)| (role.to_string(), "true".into())).collect());
            for (letter, component, ready) in
                [('E', ETCD, "True"), ('x', ETCD, "False"), ('A', API_SERVER, "True"), ('y', API_SERVER, "False")]
            {
                let pod = json!({
                    "metadata": {"labels": {COMPONENT: component}, "annotations": {marks::MIRROR_POD: "m"}},
                    "spec": {"nodeName": node.name()},
                    "status": {"conditions": [{"type": "Ready", "status": ready}]},
                });
                pods.extend(word.contains(letter).then(|| serde_json::from_value(pod).unwrap()));
            }
            nodes.push(Arc::new(node));
        }
        ControlPlane::of(nodes.iter(), &pods).blocker(&nodes[0]).is_none()
    }

    #[test]
    fn the_datastore_keeps_a_majority_and_one_api_server_stays_up() {
        let may_go = [
            "c",
            "- c! c!",
            "cEA cEA cEA",
            "cxA cEA cEA",
            "cEA cEy cEA",
            "e e e c!",
            "c c e",
            "r r e e e!",
            "m m m",
            "ce c",
        ];
        let must_wait = [
            "c c",
            "cEA cxA cEA",
            "cEA cA cEA",
            "cEA cEy cEy",
            "e e e! c c c",
            "c c! e e e",
            "re re re!",
            "m m m!",
            "ce ce c c c",
        ];
        for layout in may_go {
            assert!(first_may_go(layout), "{layout}");
        }
        for layout in must_wait {
            assert!(!first_may_go(layout), "{layout}");
        }
    }
}
