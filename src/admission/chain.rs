//! One request: the matching steps in order, each seeing the patches so far, and one answer.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value, json};
use tokio::time::Instant;

use super::{
    holds,
    matching::{self, Fit, LabelMap, Subject},
    plan::{Plan, Step},
    registration::Entry,
    replica::{Replica, STALE_AFTER},
    review::Answer,
};
use crate::{
    api::{marks, values::show_duration},
    cluster::{
        cache::lock,
        events::{Notice, about},
    },
    json::text,
    text::{clip, digest, one_line},
};

const ONE_EVENT_EVERY: Duration = Duration::from_secs(30);

pub struct Call<'a> {
    pub entry: Entry,
    pub token: &'a str,
    /// Of the steps that the registration was made from.
    pub revision: &'a str,
    /// For the whole chain.
    pub deadline: Instant,
}

#[derive(Default)]
struct Remarks {
    warnings: Vec<String>,
    audit_annotations: Map<String, Value>,
}

fn refusal(code: u16, message: String) -> Value {
    json!({"code": code, "message": message})
}

/// What a probe is refused with. It names the registration by which the probe came.
pub fn probe_answer(token: &str, revision: &str) -> String {
    format!("probe {revision} {}", digest(token, 8))
}

/// The `response` for this AdmissionReview.
pub async fn answer(replica: &Replica, call: &Call<'_>, mut review: Value) -> Value {
    let (original, mut remarks) = (review["request"]["object"].clone(), Remarks::default());
    let outcome = run(replica, call, &mut review, &mut remarks).await;
    let mut response = json!({"uid": review["request"]["uid"], "allowed": outcome.is_ok(), "warnings": remarks.warnings, "auditAnnotations": remarks.audit_annotations});
    match outcome {
        Err(status) => response["status"] = status,
        Ok(()) if original == review["request"]["object"] => {}
        Ok(()) => {
            let patch = json!(json_patch::diff(&original, &review["request"]["object"]));
            (response["patchType"], response["patch"]) =
                (json!("JSONPatch"), json!(BASE64_STANDARD.encode(patch.to_string())));
        }
    }
    response
}

/// An error is the status of a refusal.
async fn run(replica: &Replica, call: &Call<'_>, review: &mut Value, remarks: &mut Remarks) -> Result<(), Value> {
    let is_current = replica.catch_up_with(call.revision).await;
    if review["request"]["resource"]["resource"] == "admissionsteps"
        && review["request"]["resource"]["group"] == crate::api::GROUP
    {
        return Err(refusal(
            400,
            if is_current {
                probe_answer(call.token, call.revision)
            } else {
                "this replica cannot read the steps".into()
            },
        ));
    }
    if call.entry == Entry::Open && take_receipt(&mut review["request"], call.token) {
        return Ok(());
    }
    let plan = replica.plan();
    let namespace = namespace_labels(replica, call, &plan, &review["request"]).await;
    let is_closed =
        |request: &Value| plan.steps.iter().any(|step| step.fails_closed() && fit(step, request, &namespace).applies());
    let was_closed = is_closed(&review["request"]);
    if (!is_current && (call.entry == Entry::Closed || was_closed)) || (namespace.is_err() && was_closed) {
        replica.metrics.stale_refusals.inc();
        let why = format!(
            "Keelson has had no fresh read of the admission steps or namespaces for {}, and a fail-closed step may match",
            show_duration(STALE_AFTER)
        );
        return Err(refusal(503, format!("{why}; try again, and check the keelson-admission pods")));
    }

    let mut initializers = Vec::new();
    for step in &plan.steps {
        let (fit, began) = (fit(step, &review["request"], &namespace), Instant::now());
        if !fit.applies() {
            continue;
        }
        if namespace.is_err() && !step.namespaces.requirements.is_empty() {
            replica.metrics.count_step(step.name(), "failed", began.elapsed());
            fail(replica, step, "the labels of the namespace cannot be read", true, remarks)?;
            continue;
        }
        match attempt(replica, step, fit, review, call.deadline).await {
            Ok(None) => initializers.push(step.name()),
            Ok(Some(answer)) => {
                replica.metrics.count_step(
                    step.name(),
                    if answer.denial.is_some() { "denied" } else { "allowed" },
                    began.elapsed(),
                );
                take(step, answer, &mut review["request"], remarks)?;
            }
            Err(why) => {
                replica.metrics.count_step(step.name(), "failed", began.elapsed());
                fail(replica, step, &why, review["request"]["dryRun"] == true, remarks)?;
            }
        }
    }
    let request = &mut review["request"];
    if creates_pod_or_job(request) {
        let creator = text(&request["userInfo"]["username"]).to_owned();
        holds::place(&mut request["object"], &initializers, &creator);
    }
    if call.entry == Entry::Closed
        && was_closed
        && !is_closed(request)
        && plan.steps.iter().any(|step| fit(step, request, &namespace).applies())
    {
        give_receipt(request, call.token);
    }
    Ok(())
}

/// `None` for a cluster-scoped object, and an error if they are needed and cannot be read.
type NamespaceLabels = Result<Option<LabelMap>, ()>;

fn creates_pod_or_job(request: &Value) -> bool {
    request["operation"] == "CREATE"
        && holds::can_hold(text(&request["resource"]["group"]), &matching::resource_of(request))
}

fn fit(step: &Step, request: &Value, namespace: &NamespaceLabels) -> Fit {
    if step.spec().initializer.is_some()
        && creates_pod_or_job(request)
        && holds::exemption(&request["object"]).is_some()
    {
        return Fit::OtherObjects;
    }
    Subject { request, namespace: namespace.as_ref().ok().and_then(Option::as_ref) }.fit(step)
}

async fn namespace_labels(replica: &Replica, call: &Call<'_>, plan: &Plan, request: &Value) -> NamespaceLabels {
    let selects = plan.steps.iter().any(|step| !step.namespaces.requirements.is_empty());
    let Some(name) = matching::namespace_of(request).filter(|_| selects) else { return Ok(None) };
    let cached = replica.labels_of(name, false).await.map(Some).ok_or(());
    // The API server saw a match. If this replica sees none, its cache may be behind.
    match plan
        .steps
        .iter()
        .any(|step| (call.entry == Entry::Open || step.fails_closed()) && fit(step, request, &cached).applies())
    {
        true => cached,
        false => replica.labels_of(name, true).await.map(Some).ok_or(()),
    }
}

/// `None` for an initializer, which acts later.
async fn attempt(
    replica: &Replica,
    step: &Step,
    fit: Fit,
    review: &Value,
    deadline: Instant,
) -> Result<Option<Answer>, String> {
    let Some(url) = replica.caller.locate(step).map_err(|problem| problem.1)? else { return Ok(None) };
    if fit == Fit::OtherVersion {
        let version = text(&review["request"]["resource"]["version"]);
        return Err(format!(
            "the request is in version {version}, and objects are not converted between steps; add that version to its rules"
        ));
    }
    let time =
        Some(step.timeout.min(deadline.saturating_duration_since(Instant::now()))).filter(|time| !time.is_zero());
    replica.caller.call(step, &url, review, time.ok_or("the steps before it used up the chain's time")?).await.map(Some)
}

fn take(step: &Step, answer: Answer, request: &mut Value, remarks: &mut Remarks) -> Result<(), Value> {
    let name = step.name();
    remarks.warnings.extend(answer.warnings.iter().map(|warning| format!("step {name}: {warning}")));
    let annotations = answer.audit_annotations.into_iter().filter(|(_, value)| value.is_string());
    remarks.audit_annotations.extend(annotations.map(|(key, value)| (format!("{name}.{key}"), value)));
    if let Some(status) = answer.denial {
        let why = [&status["message"], &status["reason"]]
            .map(text)
            .into_iter()
            .find(|why| !why.is_empty())
            .unwrap_or("it gave no reason");
        // Only what is sure to parse: an answer that the API server cannot read would count as a failed call.
        let code = status["code"].as_u64().filter(|code| (400..600).contains(code)).unwrap_or(400);
        let mut refusal = refusal(code as u16, format!("step {name} denied the request: {}", clip(why, 4096)));
        refusal["reason"] = json!(status["reason"].as_str());
        return Err(refusal);
    }
    if let Some(patched) = answer.patched {
        request["object"] = patched;
    }
    Ok(())
}

fn fail(replica: &Replica, step: &Step, why: &str, is_quiet: bool, remarks: &mut Remarks) -> Result<(), Value> {
    let (name, why) = (step.name(), clip(&one_line(why), 600));
    let mut complaints = lock(&replica.complaints);
    if !is_quiet && complaints.get(name).is_none_or(|last| last.elapsed() >= ONE_EVENT_EVERY) {
        complaints.insert(name.into(), Instant::now());
        let outcome = if step.fails_closed() { "refused" } else { "admitted without it" };
        replica.recorder.record(
            Notice::warning(
                about(&*step.source),
                "StepFailed",
                format!("step {name} failed, so requests are {outcome}: {why}"),
            )
            .merged(),
        );
    }
    if step.fails_closed() {
        return Err(refusal(500, format!("step {name} failed, and its failurePolicy is Fail: {why}")));
    }
    remarks.warnings.push(format!("step {name} failed, and was passed over: {why}"));
    Ok(())
}

/// Steps can change labels so that the open entry matches what the closed one has just served. The receipt tells it
/// to take the receipt off, and nothing more.
fn receipt(request: &Value, token: &str) -> String {
    digest(
        &json!([token, request["userInfo"]["username"], request["namespace"], request["object"]["metadata"]["labels"]])
            .to_string(),
        32,
    )
}

fn give_receipt(request: &mut Value, token: &str) {
    let patch = json!({"metadata": {"annotations": {marks::CHAIN_RECEIPT: receipt(request, token)}}});
    json_patch::merge(&mut request["object"], &patch);
}

fn take_receipt(request: &mut Value, token: &str) -> bool {
    let Some(shown) = request["object"]["metadata"]["annotations"].get(marks::CHAIN_RECEIPT) else { return false };
    let is_genuine = *shown == receipt(request, token);
    json_patch::merge(&mut request["object"], &json!({"metadata": {"annotations": {marks::CHAIN_RECEIPT: null}}}));
    is_genuine
}
