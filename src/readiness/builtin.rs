//! Exact rules for Kubernetes' own kinds.

use serde_json::Value;

use super::{
    Doubt, State, Verdict,
    conditions::{self, Condition, find, holding},
    conventions::{suspension, unobserved},
    group_and_kind, items, pod, text, workloads,
};
use crate::api::marks;

/// Kinds that are in force as soon as they exist.
pub fn never_has_status(group: &str, kind: &str) -> bool {
    match group {
        "" => ["ConfigMap", "Endpoints", "LimitRange", "PodTemplate", "ResourceQuota", "Secret", "ServiceAccount"]
            .contains(&kind),
        "networking.k8s.io" => ["IngressClass", "NetworkPolicy"].contains(&kind),
        "storage.k8s.io" => kind != "VolumeAttachment",
        "apps" => kind == "ControllerRevision",
        crate::api::GROUP => kind == "ReadinessRule",
        _ => [
            "admissionregistration",
            "coordination",
            "discovery",
            "flowcontrol.apiserver",
            "node",
            "rbac.authorization",
            "scheduling",
        ]
        .iter()
        .any(|area| group.strip_suffix(".k8s.io") == Some(area)),
    }
}

pub fn judge(object: &Value) -> Option<Verdict> {
    let (group, kind) = group_and_kind(object);
    let verdict = match (group, kind) {
        _ if never_has_status(group, kind) => Verdict::new(State::Ready, "it exists"),
        ("apps", _) => workloads::judge(kind, object)?,
        ("batch", "Job") => job(object),
        ("batch", "CronJob") => suspension(object).unwrap_or_else(|| cron_job(&object["status"])),
        ("", "Pod") => pod::judge(object),
        ("", "Service") if object["spec"]["type"] != "LoadBalancer" => Verdict::new(State::Ready, "it exists"),
        ("", "Service") => balancer_trouble(object).unwrap_or_else(|| address(object)),
        ("networking.k8s.io" | "extensions", "Ingress") => address(object),
        ("", "PersistentVolumeClaim") => claim(object),
        ("", "Namespace") if object["status"]["phase"] == "Terminating" => {
            Verdict::new(State::Terminating, "it is being deleted")
        }
        ("", "Namespace") => Verdict::new(State::Ready, "it exists"),
        ("autoscaling", "HorizontalPodAutoscaler") => autoscaler(object),
        ("policy", "PodDisruptionBudget") => unobserved(object).unwrap_or_else(|| budget(object)),
        ("apiextensions.k8s.io", "CustomResourceDefinition") => definition(object),
        ("apiregistration.k8s.io", "APIService") => by_condition(object, "Available"),
        _ => return None,
    };
    Some(if verdict.rule.is_empty() { verdict.by(format!("builtin/{kind}")) } else { verdict })
}

fn by_condition(object: &Value, name: &str) -> Verdict {
    match find(object, name) {
        Some(condition) if condition.holds() == Some(true) => Verdict::new(State::Ready, format!("{name} is True")),
        Some(condition) => Verdict::new(State::Progressing, condition.describe()),
        None => Verdict::new(State::Progressing, format!("it is not {name} yet")),
    }
}

fn job(job: &Value) -> Verdict {
    if let Some(failure) = holding(job, "Failed").or_else(|| holding(job, "FailureTarget")) {
        return Verdict::new(State::Failed, failure.describe());
    }
    if holding(job, "Complete").is_some() {
        return Verdict::new(State::Ready, "it ran to its end");
    }
    let count = |field: &str| job["status"][field].as_i64().unwrap_or(0);
    let counts =
        format!("pods: {} running, {} succeeded, {} failed", count("active"), count("succeeded"), count("failed"));
    suspension(job).unwrap_or_else(|| Verdict::new(State::Progressing, counts))
}

/// Its next run may be a month away, so a run that failed is a note and not a verdict.
fn cron_job(status: &Value) -> Verdict {
    let missed =
        items(&status["active"]).is_empty() && text(&status["lastSuccessfulTime"]) < text(&status["lastScheduleTime"]);
    Verdict::new(State::Ready, if missed { "it is scheduled; its last run did not succeed" } else { "it is scheduled" })
}

fn address(object: &Value) -> Verdict {
    let entries = items(&object["status"]["loadBalancer"]["ingress"]).iter();
    let addresses: Vec<_> =
        entries.flat_map(|entry| [text(&entry["ip"]), text(&entry["hostname"])]).filter(|a| !a.is_empty()).collect();
    // Some ingress controllers answer with an entry that has no address in it.
    if addresses.is_empty()
        && object["kind"] == "Ingress"
        && !items(&object["status"]["loadBalancer"]["ingress"]).is_empty()
    {
        return Verdict::new(State::Ready, "its controller serves it, and publishes no address");
    }
    if addresses.is_empty() {
        let way_out = format!("if its controller publishes none, annotate it {}=ignore", marks::READINESS);
        return Verdict::new(State::Progressing, format!("waiting for an address; {way_out}"));
    }
    Verdict::new(State::Ready, format!("at {}", addresses.join(", ")))
}

/// An address is not enough while the cloud refuses a later change.
fn balancer_trouble(service: &Value) -> Option<Verdict> {
    let is_trouble =
        |condition: &&Value| condition["type"] == marks::BALANCER_CONDITION && condition["status"] == "False";
    let trouble = items(&service["status"]["conditions"]).iter().find(is_trouble)?;
    Some(Verdict::new(State::Progressing, format!("{}: {}", text(&trouble["reason"]), text(&trouble["message"]))))
}

fn claim(claim: &Value) -> Verdict {
    let annotations = &claim["metadata"]["annotations"];
    let in_demand = ["selected-node", "storage-provisioner"]
        .iter()
        .any(|key| annotations[format!("volume.kubernetes.io/{key}")].is_string());
    match text(&claim["status"]["phase"]) {
        "Bound" => Verdict::new(State::Ready, format!("bound to {}", text(&claim["spec"]["volumeName"]))),
        "Lost" => Verdict::new(State::Failed, "its volume is lost"),
        _ if in_demand => Verdict::new(State::Progressing, "waiting for its volume to be provisioned"),
        _ => Verdict {
            doubt: Some(Doubt::IdleClaim),
            ..Verdict::new(State::Progressing, "waiting for a volume, or for a first pod to use it")
        },
    }
}

fn autoscaler(autoscaler: &Value) -> Verdict {
    // autoscaling/v1 has no field for them.
    let annotation = text(&autoscaler["metadata"]["annotations"]["autoscaling.alpha.kubernetes.io/conditions"]);
    let list = serde_json::from_str(annotation).unwrap_or_else(|_| autoscaler["status"]["conditions"].clone());
    let unmet: Vec<Condition> =
        conditions::current(&list).into_iter().filter(|condition| condition.holds() == Some(false)).collect();
    let is_fault = |condition: &&Condition| {
        ["FailedGetScale", "FailedUpdateScale", "InvalidSelector", "AmbiguousSelector"].contains(&condition.reason())
    };
    match (unmet.iter().find(is_fault), unmet.iter().find(|condition| condition.name() == "ScalingActive")) {
        (Some(fault), _) => Verdict::new(State::Failed, fault.describe()),
        (None, Some(idle)) => {
            Verdict::new(State::Ready, format!("it has no metrics yet, and does not scale ({})", idle.reason()))
        }
        (None, None) if items(&list).is_empty() => Verdict::new(State::Ready, "it has no metrics yet"),
        (None, None) => by_condition(&serde_json::json!({"status": {"conditions": list}}), "AbleToScale"),
    }
}

/// A budget that allows nothing is doing its job.
fn budget(budget: &Value) -> Verdict {
    match (find(budget, "DisruptionAllowed"), budget["status"]["observedGeneration"].as_i64()) {
        (Some(condition), _) if condition.reason() == "SyncFailed" => Verdict::new(State::Failed, condition.describe()),
        (None, None) => Verdict::new(State::Progressing, "its controller has not seen it"),
        _ => Verdict::new(
            State::Ready,
            format!("it allows {} disruptions", budget["status"]["disruptionsAllowed"].as_i64().unwrap_or(0)),
        ),
    }
}

fn definition(crd: &Value) -> Verdict {
    let refused = find(crd, "NamesAccepted").filter(|condition| condition.holds() == Some(false));
    match (holding(crd, "Terminating"), refused.or_else(|| holding(crd, "NonStructuralSchema"))) {
        (Some(_), _) => Verdict::new(State::Terminating, "its objects are being deleted"),
        (None, Some(fault)) => Verdict::new(State::Failed, fault.describe()),
        (None, None) => by_condition(crd, "Established"),
    }
}
