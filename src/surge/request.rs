//! The marks by which an eviction waits on its pod, where both replicas and the next leader find it. Pure.

use std::time::Duration;

use jiff::Timestamp;
use keelson_api::marks;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    cluster::meta::Meta,
    disruption::{
        owner_kind::OwnerKind,
        pod::Pod,
        surge::{self, Detachment, NameAndUid},
    },
};

/// For this long after a surge is given up, the pod's evictions pass.
const PASSES_FOR: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SurgeRequest {
    pub at: Timestamp,
    /// The user who asked for the eviction.
    pub by: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_period_seconds: Option<i64>,
    pub kind: OwnerKind,
    pub owner: NameAndUid,
}

impl SurgeRequest {
    pub fn of(pod: &Pod) -> Option<Self> {
        let text = marks::annotation(&pod.metadata, marks::SURGE_REQUEST).filter(|_| surge::is_requested(pod))?;
        serde_json::from_str(text).ok()
    }

    pub fn patch(&self, pod: &Pod) -> Value {
        json!({"metadata": {
            "labels": {marks::SURGE_REQUESTED: pod.uid(), marks::SURGE_ABORTED: null},
            "annotations": {marks::SURGE_REQUEST: json!(self).to_string()},
        }})
    }
}

/// How much longer an eviction that was first asked for `at` may be held. A time far in the future holds nothing.
pub fn time_left(at: Timestamp, timeout: Duration, now: Timestamp) -> Duration {
    timeout.saturating_sub(now.duration_since(at).unsigned_abs())
}

pub fn aborted_at(pod: &Pod) -> Option<Timestamp> {
    Timestamp::from_second(marks::label(&pod.metadata, marks::SURGE_ABORTED)?.parse().ok()?).ok()
}

pub fn still_passes(aborted_at: Timestamp, now: Timestamp) -> bool {
    !time_left(aborted_at, PASSES_FOR, now).is_zero()
}

/// `None` for a pod that a turn has detached, which is that turn's to reattach.
pub fn own_detachment(pod: &Pod) -> Option<Detachment> {
    Detachment::of(pod).filter(|_| marks::label(&pod.metadata, marks::SURGED).is_none())
}

/// Takes the request off and undoes its surge, in one write. With `aborted_at`, evictions then pass.
pub fn withdrawing_patch(pod: &Pod, aborted_at: Option<Timestamp>) -> Value {
    let mut patch = own_detachment(pod).map_or(json!({}), |_| surge::reattaching_patch(pod));
    let metadata = &mut patch["metadata"];
    metadata["labels"][marks::SURGE_REQUESTED] = Value::Null;
    metadata["labels"][marks::SURGE_ABORTED] = json!(aborted_at.map(|at| at.as_second().to_string()));
    metadata["annotations"][marks::SURGE_REQUEST] = Value::Null;
    patch
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        surge::fixtures::{self, detached, patched, requested},
        testing::NOW,
    };

    #[test]
    fn withdrawing_leaves_the_pod_as_it_was() {
        let pod = fixtures::pod("a", "n1", Some(9));
        let surged = detached(&requested(&pod, 0), "");
        assert_eq!(surged.controller().unwrap().kind, "Deployment");
        assert_eq!(patched(&surged, withdrawing_patch(&surged, None)), pod);
    }

    #[test]
    fn a_turns_detachment_outlives_the_request() {
        let surged = detached(&requested(&fixtures::pod("a", "n1", Some(9)), 0), "turn");
        let after = patched(&surged, withdrawing_patch(&surged, Some(NOW)));
        assert_eq!((Detachment::of(&after), SurgeRequest::of(&after)), (Detachment::of(&surged), None));
        assert_eq!((after.controller(), aborted_at(&after)), (surged.controller(), Some(NOW)));
    }

    #[test]
    fn a_copy_of_the_marks_asks_for_nothing() {
        let mut copy = (*requested(&fixtures::pod("a", "n1", Some(9)), 0)).clone();
        copy.metadata.uid = Some("another".into());
        assert_eq!(SurgeRequest::of(&copy), None);
    }
}
