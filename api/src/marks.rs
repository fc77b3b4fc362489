//! Every label, annotation and finalizer key that Keelson reads or writes.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub const PREFIX: &str = "keelson.dev/";

/// Node annotation: the turn that marked the node. On a Job and its pod, a label: the turn that runs it.
pub const TURN: &str = "keelson.dev/turn";
/// Node annotation: the cordon is Keelson's to lift. Written in the same patch as the cordon.
pub const CORDONED: &str = "keelson.dev/cordoned";
/// Node annotation: what other controllers' keys held before the turn set them, as JSON.
pub const RESTORE: &str = "keelson.dev/restore";
/// Node annotation: the check that the node failed after its reboot. It stays cordoned until it is released.
pub const FAILED: &str = "keelson.dev/failed";
/// Node annotation: the turn for which Keelson has set the taint below. Written in the same patch as the taint.
pub const OUT_OF_SERVICE: &str = "keelson.dev/out-of-service";
/// Node taint: the machine is off, so its pods and volumes may go to other nodes.
pub const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";
/// Node label that keeps medik8s from remediating a node that is only rebooting.
pub const EXCLUDE_FROM_REMEDIATION: &str = "remediation.medik8s.io/exclude-from-remediation";
/// Other controllers' labels that a turn sets, and puts back.
pub const BORROWED_LABELS: [&str; 2] = [EXCLUDE_FROM_BALANCERS, EXCLUDE_FROM_REMEDIATION];
/// Node label: the stage whose hooks the turn waits for.
pub const STAGE: &str = "keelson.dev/stage";
/// Node taint, PreferNoSchedule: the node waits in a roll that is under way.
pub const WAITING_TAINT: &str = "keelson.dev/reboot-pending";
/// Node annotations that keep cluster-autoscaler and Karpenter from removing a node that looks idle.
pub const AUTOSCALERS_KEEP_OFF: [&str; 2] =
    ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt"];
/// Label or annotation, set by people: with "false", a pod is never surged, nor a namespace's pods for another drainer.
pub const SURGE: &str = "keelson.dev/surge";
/// Pod annotations, set by people: with `drain.maxDeferral`, the pod puts off its node's turn.
pub const DO_NOT_DISRUPT: [&str; 2] = ["keelson.dev/do-not-disrupt", "karpenter.sh/do-not-disrupt"];
/// Pod label: the turn that has detached the pod from its ReplicaSet.
pub const SURGED: &str = "keelson.dev/surged";
/// Pod annotation: what it takes to undo that, as JSON.
pub const DETACHMENT: &str = "keelson.dev/detachment";
/// Pod label, whose value is the pod's own UID: somebody's eviction waits for a surge.
pub const SURGE_REQUESTED: &str = "keelson.dev/surge-requested";
/// Pod annotation: that eviction, as JSON.
pub const SURGE_REQUEST: &str = "keelson.dev/surge-request";
/// Pod label: when its surge was given up, in Unix seconds. Its evictions pass for an hour.
pub const SURGE_ABORTED: &str = "keelson.dev/surge-aborted";
/// Pod annotation through which Argo CD is told not to prune a detached pod.
pub const ARGO_SYNC_OPTIONS: &str = "argocd.argoproj.io/sync-options";
/// Label on a Job of system-upgrade-controller: the node that it drains and upgrades.
pub const UPGRADE_JOB_NODE: &str = "upgrade.cattle.io/node";
pub const TEMPLATE_HASH: &str = "pod-template-hash";
pub const ROLLOUT_TEMPLATE_HASH: &str = "rollouts-pod-template-hash";
/// Node annotation: Keelson keeps an update operator's keys here. It says whose `reboot-needed` is: `agent`, `nobody`,
/// or a person's, as the boot in which it was seen.
pub const MIRRORED: &str = "keelson.dev/mirrored";
/// Node label or annotation, set by people: no turn starts here.
pub const HOLD: &str = "keelson.dev/hold";

/// Annotation on a RebootPolicy, a CloudProvider or admission's Secret. Not a field, so that a GitOps tool does not undo it.
pub const PAUSED: &str = "keelson.dev/paused";

/// NodeReboot label: the operator made this request, and withdraws it when the need goes.
pub const AUTOMATIC: &str = "keelson.dev/automatic";
/// NodeReboot label: the operator made this request because a NodeUpgrade was due.
pub const FOR_UPGRADE: &str = "keelson.dev/for-upgrade";
/// NodeReboot annotation: hand the drained node back.
pub const RELEASED: &str = "keelson.dev/released";
/// NodeAgent annotation: a person gave up on the named turn although its order was claimed.
pub const ABANDONED: &str = "keelson.dev/abandoned";
/// On a NodeReboot, a NodeAgent and a NodePower for as long as a turn has something to undo.
pub const TURN_FINALIZER: &str = "keelson.dev/turn";

/// Label on an applied object: a digest of its set's identity, for watches to select.
pub const SET: &str = "keelson.dev/set";
/// Annotation on an applied object: its set, as `bundle/NAMESPACE/NAME` or `set/NAMESPACE/NAME`.
pub const OWNER: &str = "keelson.dev/owner";
/// Annotation on an applied Secret. Its digest is kept here, where only those who may read the values can see it.
pub const DIGEST: &str = "keelson.dev/digest";
/// Annotation on an applied object: its manifest suspends it, so its set does not wait for it.
pub const SUSPENDED: &str = "keelson.dev/suspended-by-manifest";
/// Annotation in a manifest: take the object over from the named owner.
pub const TAKE_OVER: &str = "keelson.dev/take-over";
/// Annotation: with "false", the object is never deleted.
pub const PRUNE: &str = "keelson.dev/prune";
/// Annotation in a manifest: lower waves are applied and ready first.
pub const WAVE: &str = "keelson.dev/wave";
/// Annotation in the manifest of a Job or a Pod: when it runs.
pub const HOOK: &str = "keelson.dev/hook";
/// Annotation on an applied hook: the operation that it was made for.
pub const HOOK_RUN: &str = "keelson.dev/hook-run";
/// Annotation in a manifest: with "true", the object may be deleted and made again for a change to an immutable field.
pub const REPLACE: &str = "keelson.dev/replace";
/// Annotation in a workload's manifest: with "true", it rolls when a ConfigMap or Secret of the set that it uses changes.
pub const RESTART_ON_CHANGE: &str = "keelson.dev/restart-on-change";
/// Annotation on such a workload's pod template: a digest of those ConfigMaps and Secrets.
pub const CONFIG_DIGEST: &str = "keelson.dev/config-digest";
/// Annotation on such a Secret: a random part of that digest, so that nobody can check a guess of its values.
pub const SALT: &str = "keelson.dev/salt";
/// Label on the Secret that keeps a revision's manifests: a digest of its set's identity.
pub const REVISION_OF: &str = "keelson.dev/revision-of";
/// Annotation: with "ignore", the object counts as ready.
pub const READINESS: &str = "keelson.dev/readiness";
/// Label on the ConfigMap that holds a set's inventory.
pub const INVENTORY: &str = "keelson.dev/inventory";
/// On a Bundle whose objects go with it.
pub const BUNDLE_FINALIZER: &str = "keelson.dev/delete-objects";

/// With a CloudProvider's name. On a Service, a finalizer: that provider may hold something for it. On a node, an
/// annotation: the turn for which that provider has taken the node out of its balancers.
pub const BALANCER_PREFIX: &str = "balancer.keelson.dev/";
/// On a CloudProvider for as long as a Service has its finalizer.
pub const PROVIDER_FINALIZER: &str = "keelson.dev/load-balancers";
/// Service condition: its load balancer is as it asks, or why not.
pub const BALANCER_CONDITION: &str = "LoadBalancerReady";
/// The stock annotations with which a Service configures its load balancer.
pub const SERVICE_SETTING_PREFIX: &str = "service.beta.kubernetes.io/";
/// Node label, which every cloud's controller honours.
pub const EXCLUDE_FROM_BALANCERS: &str = "node.kubernetes.io/exclude-from-external-load-balancers";
pub const AUTOSCALER_DELETION_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

/// Annotation that lives only within one admission: the chain has already run on this object.
pub const CHAIN_RECEIPT: &str = "keelson.dev/chained";

/// On a Pod or a Job that initializers hold.
pub mod initializers {
    pub const HELD: &str = "initializers.keelson.dev/held";
    pub const GATE: &str = "keelson.dev/initializers";
    /// The steps that must still act, in order, with commas between.
    pub const PENDING: &str = "initializers.keelson.dev/pending";
    /// Set by the first of them: why the object must not run.
    pub const FAILED: &str = "initializers.keelson.dev/failed";
    /// `STEP@LEASE@MILLIS`: since when that step has been first.
    pub const SINCE: &str = "initializers.keelson.dev/since";
    pub const CREATOR: &str = "initializers.keelson.dev/creator";
    /// The Job's creator had suspended it, so it stays so.
    pub const WAS_SUSPENDED: &str = "initializers.keelson.dev/was-suspended";
    pub const KUEUE_QUEUE: &str = "kueue.x-k8s.io/queue-name";
}

/// Lease annotation: for how many milliseconds, in total, the Lease has had a working holder.
pub const SERVED: &str = "keelson.dev/served-ms";

/// The labels of a node that runs an API server: kubeadm's, k3s's and RKE2's; their older one; RKE's; MicroK8s's.
pub const CONTROL_PLANE_ROLES: [&str; 4] = [
    "node-role.kubernetes.io/control-plane",
    "node-role.kubernetes.io/master",
    "node-role.kubernetes.io/controlplane",
    "node.kubernetes.io/microk8s-controlplane",
];
/// The label of an etcd member in k3s, RKE and RKE2.
pub const ETCD_ROLE: &str = "node-role.kubernetes.io/etcd";
/// Label and value of nodes that have no host of their own.
pub const VIRTUAL_NODES: [(&str, &str); 2] =
    [("eks.amazonaws.com/compute-type", "fargate"), ("type", "virtual-kubelet")];
pub const MIRROR_POD: &str = "kubernetes.io/config.mirror";
pub const CORDON_TAINT: &str = "node.kubernetes.io/unschedulable";
/// The label that `deploy/` puts on the reboot controller's pods, and its value.
pub const REBOOT_CONTROLLER_POD: (&str, &str) = ("app.kubernetes.io/name", "keelson-reboot");

/// Whether caches must keep this annotation. Any "true" may be a hook's answer.
pub fn is_read(key: &str, value: &str) -> bool {
    let mut prefixes = [PREFIX, BALANCER_PREFIX, SERVICE_SETTING_PREFIX, MIRROR_POD, ARGO_SYNC_OPTIONS]
        .into_iter()
        .chain(AUTOSCALERS_KEEP_OFF)
        .chain(crate::peers::Interface::ALL.map(|it| it.prefix()));
    (value == "true" && !is_reserved(key)) || prefixes.any(|prefix| key.starts_with(prefix))
}

/// The same for a node, where any short value may be a hook's `failOn`.
pub fn is_read_on_node(key: &str, value: &str) -> bool {
    is_read(key, value) || (value.len() <= crate::reboot_gates::LONGEST_ANSWER && !is_reserved(key))
}

/// Keys of Kubernetes, the autoscalers and Keelson, which no hook may answer in: answers are cleared.
pub fn is_reserved(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    ["kubernetes.io", "k8s.io", "karpenter.sh", "keelson.dev"]
        .iter()
        .any(|reserved| domain.strip_suffix(reserved).is_some_and(|rest| rest.is_empty() || rest.ends_with('.')))
}

pub fn balancer_mark(provider: &str) -> String {
    format!("{BALANCER_PREFIX}{provider}")
}

/// As the stock controller reads the label: any value excludes the node but those that Go takes for false.
pub fn is_excluded_from_balancers(node: &ObjectMeta) -> bool {
    label(node, EXCLUDE_FROM_BALANCERS)
        .is_some_and(|value| !["false", "False", "FALSE", "f", "F", "0"].contains(&value))
}

/// Controllers disagree on whether such a node is in their balancers.
pub fn has_false_exclusion(node: &ObjectMeta) -> bool {
    label(node, EXCLUDE_FROM_BALANCERS).is_some() && !is_excluded_from_balancers(node)
}

pub fn annotation<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.annotations.as_ref()?.get(key).map(String::as_str)
}

pub fn label<'a>(meta: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    meta.labels.as_ref()?.get(key).map(String::as_str)
}

/// A switch is on with any value but `false`, so that `hold=kernel-bug` holds too.
pub fn is_on(value: Option<&str>) -> bool {
    value.is_some_and(|value| !value.eq_ignore_ascii_case("false"))
}

pub fn has_finalizer(meta: &ObjectMeta, finalizer: &str) -> bool {
    meta.finalizers.iter().flatten().any(|present| present == finalizer)
}

/// The object's finalizers with one added or removed, and everyone else's kept.
pub fn finalizers(meta: &ObjectMeta, finalizer: &str, present: bool) -> Vec<String> {
    let others = meta.finalizers.iter().flatten().filter(|other| *other != finalizer).cloned();
    others.chain(present.then(|| finalizer.to_owned())).collect()
}
