//! The surge controller's Events. Each is on the pod and on its workload, since a pod's Events are soon hard to find.

use k8s_openapi::api::core::v1::ObjectReference;

use super::request::SurgeRequest;
use crate::{
    cluster::{
        events::{PendingEvent, about},
        meta::Meta,
    },
    disruption::{pod::Pod, veto::Veto},
};

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[expect(clippy::enum_variant_names, reason = "they are the Events' reasons")]
enum SurgeEventReason {
    SurgeAborted,
    SurgeSkipped,
    SurgeStarted,
    SurgeSucceeded,
}

fn subjects(pod: &Pod, request: &SurgeRequest) -> Vec<ObjectReference> {
    let workload = ObjectReference {
        api_version: Some(request.kind.api_version().into()),
        kind: Some(request.kind.to_string()),
        namespace: Some(pod.namespace().into()),
        name: Some(request.owner.name.clone()),
        uid: Some(request.owner.uid.clone()),
        ..ObjectReference::default()
    };
    [about(pod), vec![workload]].concat()
}

pub fn started(pod: &Pod, request: &SurgeRequest) -> PendingEvent {
    let (path, node, by) = (pod.path(), &pod.spec.node_name, &request.by);
    let message = format!("starting the replacement of pod {path} before it leaves {node}, since {by} is evicting it");
    PendingEvent::normal(subjects(pod, request), SurgeEventReason::SurgeStarted, message)
}

pub fn succeeded(pod: &Pod, request: &SurgeRequest) -> PendingEvent {
    let message = format!("evicted pod {} for {}, now that its replacement is available", pod.path(), request.by);
    PendingEvent::normal(subjects(pod, request), SurgeEventReason::SurgeSucceeded, message)
}

pub fn aborted(pod: &Pod, request: &SurgeRequest, why: &str) -> PendingEvent {
    let message =
        format!("gave up the surge of pod {}, and lets its evictions pass for an hour, because {why}", pod.path());
    PendingEvent::warning(subjects(pod, request), SurgeEventReason::SurgeAborted, message)
}

/// Merged, since a drainer that a budget refuses keeps asking.
pub fn skipped(pod: &Pod, request: &SurgeRequest, veto: &Veto) -> PendingEvent {
    let message = format!("pod {} is not surged, because {veto}. To change that, {}", pod.path(), veto.remedy());
    PendingEvent::warning(subjects(pod, request), SurgeEventReason::SurgeSkipped, message).merged()
}
