//! What the webhook says to an eviction, and what a replica can tell from its summaries alone. Pure.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    request,
    summaries::{PodSummary, SurgeMark},
};

#[derive(Clone, Debug, PartialEq)]
pub enum EvictionAnswer {
    Allowed,
    /// With a 429, and this reason.
    Held(String),
    /// Allowed although the pod needs a surge, with this warning.
    Skipped(String),
    /// Allowed because Keelson cannot tell, with this warning.
    Failed(String),
}

impl EvictionAnswer {
    /// It does not change while the surge lasts, so that drainers' logs and Events can merge it.
    pub fn waiting_for_replacement(timeout: Duration) -> Self {
        Self::Held(format!(
            "Keelson is starting a replacement first, and evicts this pod once that is available; it waits for at most {}",
            keelson_api::values::show_duration(timeout)
        ))
    }

    /// `None` if the mark settles nothing.
    pub fn for_mark(mark: SurgeMark, timeout: Duration, now: Timestamp) -> Option<Self> {
        match mark {
            SurgeMark::OptedOut => Some(Self::Allowed),
            // Also while no leader is there to give the surge up.
            SurgeMark::Requested(at) if request::time_left(at, timeout, now).is_zero() => Some(Self::Allowed),
            SurgeMark::Requested(_) => Some(Self::waiting_for_replacement(timeout)),
            SurgeMark::Aborted(at) => request::still_passes(at, now).then_some(Self::Allowed),
        }
    }
}

/// Whether another pod keeps the Deployment available. `is_leaving` is given a sibling's name and its node's.
pub fn has_stand_in(
    pod: &PodSummary,
    siblings: &[(Box<str>, PodSummary)],
    min_ready: Duration,
    is_leaving: impl Fn(&str, &str) -> bool,
    now: Timestamp,
) -> bool {
    let stands_in = |(name, other): &(Box<str>, PodSummary)| {
        let is_requested = matches!(other.mark.as_deref(), Some(SurgeMark::Requested(_)));
        other.node != pod.node && other.is_available(min_ready, now) && !is_requested && !is_leaving(name, &other.node)
    };
    // A Rollout's minReadySeconds is not watched.
    pod.kind.is_deployment() && siblings.iter().any(stands_in)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{
        cluster::meta::Meta,
        surge::{
            fixtures::{self, TIMEOUT},
            step::can_stand_in,
        },
        testing::{NOW, seeded},
    };

    #[test]
    fn no_mark_holds_an_eviction_past_its_time() {
        let is_held = |mark| matches!(EvictionAnswer::for_mark(mark, TIMEOUT, NOW), Some(EvictionAnswer::Held(_)));
        let ages = [0, 179, 180, 9999, -1, -180].map(|seconds| NOW - jiff::SignedDuration::from_secs(seconds));
        assert_eq!(ages.map(SurgeMark::Requested).map(is_held), [true, true, false, false, true, false]);
        let passes = |at| EvictionAnswer::for_mark(SurgeMark::Aborted(at), TIMEOUT, NOW).is_some();
        assert_eq!(ages.map(passes), [true, true, true, false, true, true]);
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn summaries_and_live_pods_agree_on_a_stand_in(
            others in prop::collection::vec((0..3usize, prop::option::of(0..20u64), 0..4u8), 0..4),
            min_ready in 0..15u64,
        ) {
            let (pod, min_ready) = (fixtures::pod("a", "n0", Some(99)), Duration::from_secs(min_ready));
            let others = others.iter().enumerate().map(|(index, (node, ready, marks))| {
                let other = fixtures::pod(&format!("p{index}"), &format!("n{node}"), *ready);
                match marks {
                    0 => fixtures::requested(&other, 0),
                    1 => fixtures::detached(&other, "turn"),
                    _ => other,
                }
            });
            let pods = Vec::from_iter(others.chain([pod.clone()]));
            let is_leaving = |_: &str, node: &str| node == "n1";
            let live = crate::disruption::deployment::DeploymentPods { min_ready, ..fixtures::deployment(1, &pods) };
            let summaries = Vec::from_iter(pods.iter().map(|pod| (pod.name().into(), PodSummary::new(pod).unwrap())));
            prop_assert_eq!(
                has_stand_in(&PodSummary::new(&pod).unwrap(), &summaries, min_ready, is_leaving, NOW),
                !live.needs_surge(&pod, false, |other| can_stand_in(other, &pod, &is_leaving), NOW)
            );
        }
    }
}
