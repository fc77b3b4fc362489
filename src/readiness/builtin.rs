//! Exact rules for Kubernetes' own kinds.

use keelson_api::{inventory::State, marks};
use serde::Deserialize;
use serde_json::Value;

use super::{
    conditions::{self, RawCondition, find, find_true},
    conventions::{suspension, unobserved},
    kinds::{group_and_kind, never_has_status},
    pod, section,
    verdict::{Ambiguity, Verdict},
    workloads,
};
use crate::json::{items, text};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct JobCounts {
    active: Option<i64>,
    succeeded: Option<i64>,
    failed: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct CronJobRuns {
    active: Option<Vec<serde::de::IgnoredAny>>,
    last_schedule_time: Option<String>,
    last_successful_time: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct PublishedAddress {
    ip: Option<String>,
    hostname: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DisruptionCounts {
    observed_generation: Option<i64>,
    disruptions_allowed: Option<i64>,
}

pub fn judge(object: &Value) -> Option<Verdict> {
    let (group, kind) = group_and_kind(object);
    let verdict = match (group, kind) {
        _ if never_has_status(group, kind) => Verdict::new(State::Ready, "it exists"),
        ("apps", _) => workloads::judge(kind, object)?,
        ("batch", "Job") => job(object),
        ("batch", "CronJob") => suspension(object).unwrap_or_else(|| cron_job(section::read(&object["status"]))),
        ("", "Pod") => pod::judge(object),
        ("", "Service") if object["spec"]["type"] != "LoadBalancer" => Verdict::new(State::Ready, "it exists"),
        ("", "Service") => load_balancer_error(object).unwrap_or_else(|| address(object)),
        ("networking.k8s.io" | "extensions", "Ingress") => address(object),
        ("", "PersistentVolumeClaim") => claim(object),
        ("", "Namespace") if object["status"]["phase"] == "Terminating" => {
            Verdict::new(State::Terminating, "it is being deleted")
        }
        ("", "Namespace") => Verdict::new(State::Ready, "it exists"),
        ("autoscaling", "HorizontalPodAutoscaler") => autoscaler(object),
        ("policy", "PodDisruptionBudget") => unobserved(object).unwrap_or_else(|| pdb(object)),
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
    if let Some(failure) = find_true(job, "Failed").or_else(|| find_true(job, "FailureTarget")) {
        return Verdict::new(State::Failed, failure.describe());
    }
    if find_true(job, "Complete").is_some() {
        return Verdict::new(State::Ready, "it ran to its end");
    }
    let JobCounts { active, succeeded, failed } = section::read(&job["status"]);
    let [active, succeeded, failed] = [active, succeeded, failed].map(Option::unwrap_or_default);
    let counts = format!("pods: {active} running, {succeeded} succeeded, {failed} failed");
    suspension(job).unwrap_or_else(|| Verdict::new(State::Progressing, counts))
}

/// Its next run may be a month away, so a run that failed is a note and not a verdict.
fn cron_job(runs: CronJobRuns) -> Verdict {
    let missed = runs.active.unwrap_or_default().is_empty() && runs.last_successful_time < runs.last_schedule_time;
    Verdict::new(State::Ready, if missed { "it is scheduled; its last run did not succeed" } else { "it is scheduled" })
}

fn address(object: &Value) -> Verdict {
    let entries: Vec<PublishedAddress> = section::read(&object["status"]["loadBalancer"]["ingress"]);
    let addresses = entries.iter().flat_map(|entry| [entry.ip.as_deref(), entry.hostname.as_deref()]);
    let addresses: Vec<_> = addresses.flatten().filter(|address| !address.is_empty()).collect();
    // Some ingress controllers answer with an entry that has no address in it.
    if addresses.is_empty() && object["kind"] == "Ingress" && !entries.is_empty() {
        return Verdict::new(State::Ready, "its controller serves it, and publishes no address");
    }
    if addresses.is_empty() {
        let remedy = format!("if its controller publishes none, annotate it {}=ignore", marks::READINESS);
        return Verdict::new(State::Progressing, format!("waiting for an address; {remedy}"));
    }
    Verdict::new(State::Ready, format!("at {}", addresses.join(", ")))
}

/// An address is not enough while the cloud refuses a later change.
fn load_balancer_error(service: &Value) -> Option<Verdict> {
    let is_error =
        |condition: &&Value| condition["type"] == marks::BALANCER_CONDITION && condition["status"] == "False";
    let condition = items(&service["status"]["conditions"]).iter().find(is_error)?;
    Some(Verdict::new(State::Progressing, format!("{}: {}", text(&condition["reason"]), text(&condition["message"]))))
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
            ambiguity: Some(Ambiguity::IdleClaim),
            ..Verdict::new(State::Progressing, "waiting for a volume, or for a first pod to use it")
        },
    }
}

fn autoscaler(autoscaler: &Value) -> Verdict {
    // autoscaling/v1 has no field for them.
    let annotation = text(&autoscaler["metadata"]["annotations"]["autoscaling.alpha.kubernetes.io/conditions"]);
    let list = serde_json::from_str(annotation).unwrap_or_else(|_| autoscaler["status"]["conditions"].clone());
    let unmet: Vec<RawCondition> =
        conditions::current(&list).into_iter().filter(|condition| condition.holds() == Some(false)).collect();
    let is_error = |condition: &&RawCondition| {
        ["FailedGetScale", "FailedUpdateScale", "InvalidSelector", "AmbiguousSelector"].contains(&condition.reason())
    };
    match (unmet.iter().find(is_error), unmet.iter().find(|condition| condition.name() == "ScalingActive")) {
        (Some(error), _) => Verdict::new(State::Failed, error.describe()),
        (None, Some(idle)) => {
            Verdict::new(State::Ready, format!("it has no metrics yet, and does not scale ({})", idle.reason()))
        }
        (None, None) if items(&list).is_empty() => Verdict::new(State::Ready, "it has no metrics yet"),
        (None, None) => by_condition(&serde_json::json!({"status": {"conditions": list}}), "AbleToScale"),
    }
}

/// A PodDisruptionBudget that allows nothing is doing its job.
fn pdb(pdb: &Value) -> Verdict {
    let status: DisruptionCounts = section::read(&pdb["status"]);
    match (find(pdb, "DisruptionAllowed"), status.observed_generation) {
        (Some(condition), _) if condition.reason() == "SyncFailed" => Verdict::new(State::Failed, condition.describe()),
        (None, None) => Verdict::new(State::Progressing, "its controller has not seen it"),
        _ => Verdict::new(State::Ready, format!("it allows {} disruptions", status.disruptions_allowed.unwrap_or(0))),
    }
}

fn definition(crd: &Value) -> Verdict {
    let refused = find(crd, "NamesAccepted").filter(|condition| condition.holds() == Some(false));
    match (find_true(crd, "Terminating"), refused.or_else(|| find_true(crd, "NonStructuralSchema"))) {
        (Some(_), _) => Verdict::new(State::Terminating, "its objects are being deleted"),
        (None, Some(error)) => Verdict::new(State::Failed, error.describe()),
        (None, None) => by_condition(crd, "Established"),
    }
}
