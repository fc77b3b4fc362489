//! One request: the matching steps in order, each seeing the patches so far, and one answer.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_api::{admission_step::AdmissionOperation, marks, values::show_duration};
use serde_json::json;
use tokio::time::Instant;

use super::{
    error::StepError,
    initializers,
    match_conditions::{self, MatchConditions},
    matching::{LabelMap, Match, MatchInput},
    plan::{AdmissionPlan, PlannedStep},
    reason::AdmissionEventReason,
    registration::WebhookEntry,
    reinvocation::Reinvocation,
    replica::{AdmissionReplica, STALE_AFTER},
    response::StepResponse,
    review::{AdmissionRequest, AdmissionResponse, AdmissionReview, Denial},
};
use crate::{
    cluster::{
        cache::lock,
        events::{PendingEvent, about},
    },
    text::{clip, digest, one_line},
};

const ONE_EVENT_EVERY: Duration = Duration::from_secs(30);

pub struct ChainCall<'a> {
    pub entry: WebhookEntry,
    pub token: &'a str,
    /// Of the steps that the registration was made from.
    pub revision: &'a str,
    /// For the whole chain.
    pub deadline: Instant,
}

/// What a probe is refused with. It names the registration by which the probe came.
pub fn probe_answer(token: &str, revision: &str) -> String {
    format!("probe {revision} {}", digest(token, 8))
}

/// The span must never hold the call's token, which is secret.
#[tracing::instrument(name = "admission", skip_all, fields(
    uid = review.request.uid,
    operation = review.request.operation.as_str(),
    kind = review.request.kind.kind,
    namespace = review.request.namespace,
    name = review.request.name,
))]
pub async fn answer(
    replica: &AdmissionReplica,
    call: &ChainCall<'_>,
    mut review: AdmissionReview,
) -> AdmissionResponse {
    let original = review.request.object.clone();
    let mut response = AdmissionResponse { uid: review.request.uid.clone(), ..AdmissionResponse::default() };
    response.status = run(replica, call, &mut review, &mut response).await.err();
    response.allowed = response.status.is_none();
    if response.allowed && original != review.request.object {
        let patch = json!(json_patch::diff(&original, &review.request.object));
        response.patch_type = Some("JSONPatch");
        response.patch = Some(BASE64_STANDARD.encode(patch.to_string()));
    }
    tracing::debug!(allowed = response.allowed, patched = response.patch.is_some(), "answered the API server");
    response
}

/// Patches the review's object, and adds warnings and audit annotations to the response.
async fn run(
    replica: &AdmissionReplica,
    call: &ChainCall<'_>,
    review: &mut AdmissionReview,
    response: &mut AdmissionResponse,
) -> Result<(), Denial> {
    let is_current = replica.catch_up_with(call.revision).await;
    let resource = &review.request.resource;
    // The only request about a step that the registration sends here is the leader's probe.
    if resource.resource == "admissionsteps" && resource.group == keelson_api::GROUP {
        let message = match is_current {
            true => probe_answer(call.token, call.revision),
            false => "this replica cannot read the steps".into(),
        };
        return Err(Denial::new(400, message));
    }
    if call.entry == WebhookEntry::Open && remove_receipt(&mut review.request, call.token) {
        return Ok(());
    }
    let plan = replica.plan();
    let namespace = namespace_labels(replica, call, &plan, &review.request).await;
    let is_closed = |request: &AdmissionRequest| {
        plan.steps.iter().any(|step| step.fails_closed() && match_step(step, request, &namespace).applies())
    };
    let was_closed = is_closed(&review.request);
    if (!is_current && (call.entry == WebhookEntry::Closed || was_closed)) || (namespace.is_err() && was_closed) {
        replica.metrics.stale_refusals.inc();
        let why = format!(
            "Keelson has had no fresh read of the admission steps or namespaces for {}, and a fail-closed step may match",
            show_duration(STALE_AFTER)
        );
        return Err(Denial::new(503, format!("{why}; try again, and check the keelson-admission pods")));
    }

    let (mut initializers, mut reinvocation) = (Vec::new(), Reinvocation::default());
    for is_first_pass in [true, false] {
        for step in &plan.steps {
            if !is_first_pass && !reinvocation.is_due(step.name()) {
                continue;
            }
            match run_step(replica, step, &namespace, call.deadline, review, response).await? {
                StepOutcome::Skipped => {}
                StepOutcome::ActsLater => initializers.push(step.name()),
                StepOutcome::Called { has_changed_object } => {
                    reinvocation.note_call(step.name(), step.is_reinvocable(), has_changed_object);
                }
            }
        }
    }
    let request = &mut review.request;
    if creates_pod_or_job(request) {
        let creator = request.user_info.username.as_deref().unwrap_or_default();
        initializers::hold(&mut request.object, &initializers, creator);
    }
    if call.entry == WebhookEntry::Closed
        && was_closed
        && !is_closed(request)
        && plan.steps.iter().any(|step| match_step(step, request, &namespace).applies())
    {
        add_receipt(request, call.token);
    }
    Ok(())
}

enum StepOutcome {
    Skipped,
    /// An initializer.
    ActsLater,
    Called {
        has_changed_object: bool,
    },
}

async fn run_step(
    replica: &AdmissionReplica,
    step: &PlannedStep,
    namespace: &NamespaceLabels,
    deadline: Instant,
    review: &mut AdmissionReview,
    response: &mut AdmissionResponse,
) -> Result<StepOutcome, Denial> {
    let (matched, began) = (match_step(step, &review.request, namespace), Instant::now());
    if !matched.applies() {
        return Ok(StepOutcome::Skipped);
    }
    let mut fail = |error: StepError, is_quiet: bool| {
        replica.metrics.count_step(step.name(), "failed", began.elapsed());
        apply_failure_policy(replica, step, &error, is_quiet, response)
    };
    match conditions_hold(&step.conditions, &review.request, deadline).await {
        Ok(true) => {}
        Ok(false) => return Ok(StepOutcome::Skipped),
        Err(error) => return fail(error, review.request.dry_run).map(|()| StepOutcome::Skipped),
    }
    if namespace.is_err() && !step.namespaces.requirements.is_empty() {
        return fail(StepError::NamespaceUnreadable, true).map(|()| StepOutcome::Skipped);
    }
    match call_step(replica, step, matched, review, deadline).await {
        Ok(None) => Ok(StepOutcome::ActsLater),
        Ok(Some(answer)) => {
            let outcome = if answer.denial.is_some() { "denied" } else { "allowed" };
            replica.metrics.count_step(step.name(), outcome, began.elapsed());
            let has_changed_object = answer.patched.is_some();
            apply_answer(step, answer, &mut review.request, response)?;
            Ok(StepOutcome::Called { has_changed_object })
        }
        Err(error) => fail(error, review.request.dry_run).map(|()| StepOutcome::Called { has_changed_object: false }),
    }
}

/// On another thread, since a costly expression must not hold up other requests.
async fn conditions_hold(
    conditions: &Arc<MatchConditions>,
    request: &AdmissionRequest,
    deadline: Instant,
) -> Result<bool, StepError> {
    if conditions.is_empty() {
        return Ok(true);
    }
    let (conditions, variables) = (conditions.clone(), match_conditions::variables(request));
    // Dropping the set cancels an evaluation that still waits for a thread.
    let mut evaluation = tokio::task::JoinSet::new();
    evaluation.spawn_blocking(move || conditions.hold(&variables));
    let ended = tokio::time::timeout_at(deadline, evaluation.join_next()).await;
    Ok(ended.ok().flatten().ok_or(StepError::ConditionsOutOfTime)???)
}

/// `None` for a cluster-scoped object, and an error if they are needed and cannot be read.
type NamespaceLabels = Result<Option<LabelMap>, ()>;

fn creates_pod_or_job(request: &AdmissionRequest) -> bool {
    request.operation == AdmissionOperation::Create
        && initializers::can_hold(&request.resource.group, &request.resource_path())
}

fn match_step(step: &PlannedStep, request: &AdmissionRequest, namespace: &NamespaceLabels) -> Match {
    if step.spec().initializer.is_some()
        && creates_pod_or_job(request)
        && initializers::exemption(&request.object).is_some()
    {
        return Match::OtherObjects;
    }
    MatchInput { request, namespace: namespace.as_ref().ok().and_then(Option::as_ref) }.match_step(step)
}

async fn namespace_labels(
    replica: &AdmissionReplica,
    call: &ChainCall<'_>,
    plan: &AdmissionPlan,
    request: &AdmissionRequest,
) -> NamespaceLabels {
    let selects = plan.steps.iter().any(|step| !step.namespaces.requirements.is_empty());
    let Some(name) = request.object_namespace().filter(|_| selects) else { return Ok(None) };
    let cached = replica.labels_of(name, false).await.map(Some).ok_or(());
    // The API server saw a match. If this replica sees none, its cache may be behind.
    match plan.steps.iter().any(|step| {
        (call.entry == WebhookEntry::Open || step.fails_closed()) && match_step(step, request, &cached).applies()
    }) {
        true => cached,
        false => replica.labels_of(name, true).await.map(Some).ok_or(()),
    }
}

/// `None` for an initializer, which acts later.
async fn call_step(
    replica: &AdmissionReplica,
    step: &PlannedStep,
    matched: Match,
    review: &AdmissionReview,
    deadline: Instant,
) -> Result<Option<StepResponse>, StepError> {
    let _ = tokio::time::timeout_at(deadline, replica.client.ca_bundles.catch_up(step)).await;
    let Some(endpoint) = replica.client.locate(step)? else { return Ok(None) };
    if matched == Match::OtherVersion {
        return Err(StepError::OtherVersion(review.request.resource.version.clone()));
    }
    let time = step.timeout.min(deadline.saturating_duration_since(Instant::now()));
    if time.is_zero() {
        return Err(StepError::OutOfTime);
    }
    replica.client.call(step, &endpoint, review, time).await.map(Some)
}

fn apply_answer(
    step: &PlannedStep,
    answer: StepResponse,
    request: &mut AdmissionRequest,
    response: &mut AdmissionResponse,
) -> Result<(), Denial> {
    let name = step.name();
    response.warnings.extend(answer.warnings.iter().map(|warning| format!("step {name}: {warning}")));
    let annotations = answer.audit_annotations.into_iter();
    response.audit_annotations.extend(annotations.map(|(key, value)| (format!("{name}.{key}"), value)));
    if let Some(denial) = answer.denial {
        return Err(Denial { message: format!("step {name} denied the request: {}", denial.message), ..denial });
    }
    if let Some(patched) = answer.patched {
        request.object = patched;
    }
    Ok(())
}

fn apply_failure_policy(
    replica: &AdmissionReplica,
    step: &PlannedStep,
    error: &StepError,
    is_quiet: bool,
    response: &mut AdmissionResponse,
) -> Result<(), Denial> {
    let (name, why) = (step.name(), clip(&one_line(&error.to_string()), 600));
    let mut last_failure_events = lock(&replica.last_failure_events);
    if !is_quiet && last_failure_events.get(name).is_none_or(|last| last.elapsed() >= ONE_EVENT_EVERY) {
        last_failure_events.insert(name.into(), Instant::now());
        let outcome = if step.fails_closed() { "refused" } else { "admitted without it" };
        replica.recorder.record(
            PendingEvent::warning(
                about(&*step.source),
                AdmissionEventReason::StepFailed.as_str(),
                format!("step {name} failed, so requests are {outcome}: {why}"),
            )
            .merged(),
        );
    }
    if step.fails_closed() {
        return Err(Denial::new(500, format!("step {name} failed, and its failurePolicy is Fail: {why}")));
    }
    response.warnings.push(format!("step {name} failed, and was skipped because its failurePolicy is Ignore: {why}"));
    Ok(())
}

/// Steps can change labels so that the open entry matches what the closed one has just served. The receipt is an
/// annotation that says so. The open entry then only removes it, so that no step runs twice.
fn receipt(request: &AdmissionRequest, token: &str) -> String {
    digest(
        &json!([token, request.user_info.username, request.namespace, request.object["metadata"]["labels"]])
            .to_string(),
        32,
    )
}

fn add_receipt(request: &mut AdmissionRequest, token: &str) {
    let patch = json!({"metadata": {"annotations": {marks::CHAIN_RECEIPT: receipt(request, token)}}});
    json_patch::merge(&mut request.object, &patch);
}

fn remove_receipt(request: &mut AdmissionRequest, token: &str) -> bool {
    let Some(shown) = request.object["metadata"]["annotations"].get(marks::CHAIN_RECEIPT) else { return false };
    let is_genuine = *shown == receipt(request, token);
    json_patch::merge(&mut request.object, &json!({"metadata": {"annotations": {marks::CHAIN_RECEIPT: null}}}));
    is_genuine
}

#[test]
fn match_conditions_are_not_waited_for_past_the_deadline() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().max_blocking_threads(1).build().unwrap();
    let (_release, held) = std::sync::mpsc::channel::<()>();
    runtime.spawn_blocking(move || held.recv_timeout(Duration::from_secs(10)));
    let written = keelson_api::admission_step::MatchCondition { name: "c".into(), expression: "true".into() };
    let conditions = Arc::new(MatchConditions::compile(&[written]).unwrap());
    let request = json!({"uid": "1", "operation": "CREATE", "resource": {"resource": "pods"}, "userInfo": {}});
    let (request, deadline) = (serde_json::from_value(request).unwrap(), Instant::now() + Duration::from_millis(20));
    let outcome = runtime.block_on(conditions_hold(&conditions, &request, deadline));
    assert!(matches!(outcome, Err(StepError::ConditionsOutOfTime)), "{outcome:?}");
}
