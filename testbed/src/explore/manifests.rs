//! The objects that a scenario stands for.

use serde_json::{Value, json};

use super::scenario::{Budget, Kind, Node, Placement, Role, Scenario, Strategy, Workload};
use crate::workloads::{merged, pod_template, preferring, service};

pub const EXCLUDED: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const HOOK: &str = "example.com/checked";
const CONTROL_PLANE: &str = "node-role.kubernetes.io/control-plane";
const ETCD: &str = "node-role.kubernetes.io/etcd";
const RKE_CONTROL_PLANE: &str = "node-role.kubernetes.io/controlplane";
const HOSTNAME: &str = "kubernetes.io/hostname";

pub fn node_patch(node: &Node) -> Value {
    let labels = match node.role {
        Role::Worker => json!({}),
        Role::Kubeadm => json!({CONTROL_PLANE: ""}),
        Role::K3sServer => json!({CONTROL_PLANE: "true", ETCD: "true"}),
        Role::K3sEtcd | Role::RkeEtcd => json!({ETCD: "true"}),
        Role::K3sApi => json!({CONTROL_PLANE: "true"}),
        Role::RkeServer => json!({RKE_CONTROL_PLANE: "true", ETCD: "true"}),
        Role::RkeApi => json!({RKE_CONTROL_PLANE: "true"}),
        Role::MicroK8s => json!({"node.kubernetes.io/microk8s-controlplane": "microk8s-controlplane"}),
    };
    let patch = json!({"metadata": {"labels": labels}});
    if !node.tainted {
        return patch;
    }
    let taint = json!({"key": CONTROL_PLANE, "effect": "NoSchedule"});
    merged(patch, json!({"metadata": {"labels": {EXCLUDED: ""}}, "spec": {"taints": [taint]}}))
}

/// Its name is also its `app` label.
pub fn mirror_pod(component: &str, node: &Value) -> Value {
    let (node_name, uid) = (crate::api::name(node), &node["metadata"]["uid"]);
    let name = format!("{component}-{node_name}");
    let metadata = json!({
        "name": name,
        "namespace": "kube-system",
        "labels": {"component": component, "tier": "control-plane"},
        "annotations": {"kubernetes.io/config.mirror": "hash"},
        "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": uid, "controller": true}],
    });
    let tolerations = json!([{"operator": "Exists", "effect": "NoExecute"}]);
    let spec = json!({"nodeName": node_name, "priorityClassName": "system-node-critical", "tolerations": tolerations});
    merged(pod_template(&name), json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}))
}

fn template(workload: &Workload) -> Value {
    let mut spec = match &workload.placement {
        Placement::Anywhere => json!({}),
        Placement::Prefers(node) => preferring(node),
        Placement::NodeSelector(node) => json!({"nodeSelector": {HOSTNAME: node}}),
        Placement::NodeName(node) => json!({"nodeName": node}),
        Placement::Affinity(nodes) => {
            let terms = json!([{"matchExpressions": [{"key": HOSTNAME, "operator": "In", "values": nodes}]}]);
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}})
        }
    };
    if workload.kind == Kind::DaemonSet {
        spec["tolerations"] = json!([{"operator": "Exists"}]);
    } else if workload.tolerates_cordon {
        spec["tolerations"] = json!([{"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}]);
    }
    if let Some(class) = workload.priority_class {
        spec["priorityClassName"] = json!(class);
    }
    let mut template = merged(pod_template(&workload.name), json!({"spec": spec}));
    // A bare pod with this label would be adopted.
    if workload.kind.has_replicas() {
        template["metadata"]["labels"]["part-of"] = json!("shop");
    }
    if workload.strategy == Strategy::OptedOut {
        template["metadata"]["annotations"] = json!({"keelson.dev/surge": "false"});
    }
    template
}

fn selector(workload: &Workload) -> Value {
    json!({"matchLabels": if workload.wide_selector { json!({"part-of": "shop"}) } else { json!({"app": workload.name}) }})
}

pub fn workload(workload: &Workload, namespace: &str) -> Value {
    let (template, metadata) = (template(workload), json!({"name": workload.name, "namespace": namespace}));
    match workload.kind {
        Kind::Pod => merged(template, json!({"apiVersion": "v1", "kind": "Pod", "metadata": metadata})),
        Kind::Job | Kind::FinishedJob => {
            let template = merged(template, json!({"spec": {"restartPolicy": "Never"}}));
            json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": {"template": template}})
        }
        kind => {
            let mut spec = match workload.strategy {
                Strategy::Default | Strategy::OptedOut => json!({}),
                Strategy::SurgeOnly => json!({"strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}}}),
                Strategy::NoSurge => json!({"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}),
                Strategy::Recreate => json!({"strategy": {"type": "Recreate"}}),
            };
            (spec["selector"], spec["template"]) = (selector(workload), template);
            spec["minReadySeconds"] = json!(workload.min_ready_seconds);
            if kind.has_replicas() {
                spec["replicas"] = json!(workload.replicas);
            }
            if kind == Kind::StatefulSet {
                spec["podManagementPolicy"] = json!("Parallel");
            }
            json!({"apiVersion": "apps/v1", "kind": format!("{kind:?}"), "metadata": metadata, "spec": spec})
        }
    }
}

pub fn budget(workload: &Workload, namespace: &str) -> Option<Value> {
    let mut spec = match workload.budget? {
        Budget::MaxUnavailable(pods) => json!({"maxUnavailable": pods}),
        Budget::MinAvailable(pods) => json!({"minAvailable": pods}),
    };
    spec["selector"] = selector(workload);
    let metadata = json!({"name": workload.name, "namespace": namespace});
    Some(json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}))
}

pub fn local_service(workload: &Workload, namespace: &str) -> Option<Value> {
    let spec = json!({"type": "LoadBalancer", "externalTrafficPolicy": "Local"});
    let extra = json!({"metadata": {"namespace": namespace}, "spec": spec});
    workload.local_service.then(|| merged(service(&workload.name), extra))
}

pub fn policy(Scenario { policy, upgrade, .. }: &Scenario) -> Value {
    let seconds = |count: u64| format!("{count}s");
    let hook = json!({"stage": "AfterReboot", "annotation": HOOK, "timeout": "5s"});
    let mut spec = json!({
        "maxConcurrent": policy.max_concurrent,
        "maxFailures": policy.max_failures,
        "maxUnavailable": if policy.tolerates_unavailable { "100%" } else { "10%" },
        "allowControlPlaneOutage": policy.allow_outage,
        "hooks": Vec::from_iter(policy.hook.then_some(hook)),
        "drain": {
            "mode": if policy.skip_drain { "Skip" } else { "Auto" },
            "surge": if policy.surge { "Auto" } else { "Never" },
            "surgeTimeout": seconds(policy.surge_seconds),
            "timeout": seconds(policy.drain_seconds),
            "retryAfter": if policy.retries_soon { "2s" } else { "1h" },
            "loadBalancerDelay": seconds(policy.balancer_seconds),
        },
        "recovery": {"timeout": seconds(policy.recovery_seconds), "soak": seconds(policy.soak_seconds)},
    });
    if upgrade.as_ref().is_some_and(|it| it.has_canary) {
        spec["canary"] = json!({"nodes": 1});
    }
    spec
}
