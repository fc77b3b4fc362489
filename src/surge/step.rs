//! The leader's next write for the requested pods of one workload. Pure.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keelson_api::{marks, values::show_duration};

use super::request::{self, SurgeRequest};
use crate::{
    cluster::meta::Meta,
    disruption::{
        deployment::{DeploymentPods, Replacement},
        pdb::Pdb,
        pod::Pod,
        surge::{self, Detachment},
    },
};

/// A quota's refusal may be older than the surge, and the ReplicaSet about to try again.
const QUOTA_IS_FINAL_AFTER: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq)]
pub enum SurgeStep {
    /// The API server still asks the pod's budget.
    Evict,
    Detach,
    /// A turn detached a sibling at the same moment. The request stays.
    Reattach,
    Abort(String),
    Wait(Duration),
}

/// Whether `other` stays where it is while `pod` goes. `is_leaving` is given its name and its node's.
pub fn can_stand_in(other: &Pod, pod: &Pod, is_leaving: &impl Fn(&str, &str) -> bool) -> bool {
    other.spec.node_name != pod.spec.node_name
        && !surge::is_requested(other)
        && !is_leaving(other.name(), &other.spec.node_name)
}

pub struct SurgeView<'a, F> {
    /// From a live list.
    pub pods: &'a DeploymentPods,
    /// The namespace's budgets that allow no disruption.
    pub exhausted: &'a [Arc<Pdb>],
    pub is_leaving: F,
    pub timeout: Duration,
    pub now: Timestamp,
}

impl<F: Fn(&str, &str) -> bool> SurgeView<'_, F> {
    /// For a pod that is detached, whether it still needs that surge.
    pub fn needs_surge(&self, pod: &Pod) -> bool {
        if let Some(detachment) = Detachment::of(pod) {
            let replacement = self.pods.replacement(pod, &detachment, self.now);
            return pod.is_serving() && replacement != Replacement::Ready(Duration::ZERO);
        }
        let is_refused = self.exhausted.iter().any(|pdb| pdb.guards(pod));
        self.pods.needs_surge(pod, is_refused, |other| can_stand_in(other, pod, &self.is_leaving), self.now)
    }

    /// `refusal` is the API server's answer to the pod's last eviction.
    pub fn step(&self, pod: &Pod, request: &SurgeRequest, refusal: Option<&str>) -> SurgeStep {
        let left = request::time_left(request.at, self.timeout, self.now);
        let (limit, detachment) = (show_duration(self.timeout), Detachment::of(pod));
        if surge::has_opted_out(&pod.metadata) {
            return SurgeStep::Abort(format!("it is now marked {}=false", marks::SURGE));
        }
        if !self.pods.pods.iter().any(|own| own.uid() == pod.uid()) {
            return SurgeStep::Abort(format!("it no longer belongs to {} {}", request.kind, request.owner.name));
        }
        if !self.needs_surge(pod) {
            return match (left.is_zero(), refusal) {
                (false, _) => SurgeStep::Evict,
                (true, Some(refusal)) => {
                    SurgeStep::Abort(format!("its eviction was still refused after {limit}: {refusal}"))
                }
                (true, None) => SurgeStep::Abort(format!("the surge did not end within {limit}")),
            };
        }
        let other = self.pods.pods.iter().find(|other| other.uid() != pod.uid() && self.pods.is_detached(other));
        let Some(detachment) = detachment else {
            return match (left.is_zero(), other) {
                (true, _) => SurgeStep::Abort(format!("its surge could not start within {limit}, one pod at a time")),
                (false, Some(_)) => SurgeStep::Wait(left),
                (false, None) => SurgeStep::Detach,
            };
        };
        // Of two of this controller's own, as after a stalled leader's late write, the later name gives way.
        let goes_first = |other: &Arc<Pod>| request::own_detachment(other).is_none() || other.name() < pod.name();
        if !left.is_zero() && request::own_detachment(pod).is_some() && other.is_some_and(goes_first) {
            return SurgeStep::Reattach;
        }
        let age = self.timeout - left;
        match self.pods.replacement(pod, &detachment, self.now) {
            // A sibling that is stopping still counts against the quota.
            Replacement::OverQuota(_) if !left.is_zero() && self.pods.pods.iter().any(|it| it.is_terminating()) => {
                SurgeStep::Wait(left.min(QUOTA_IS_FINAL_AFTER))
            }
            Replacement::OverQuota(why) if age >= QUOTA_IS_FINAL_AFTER || left.is_zero() => {
                SurgeStep::Abort(format!("a quota refuses its replacement: {why}"))
            }
            Replacement::OverQuota(_) => SurgeStep::Wait(left.min(QUOTA_IS_FINAL_AFTER - age)),
            Replacement::Ready(_) if left.is_zero() => {
                SurgeStep::Abort(format!("its replacement had not been ready for long enough after {limit}"))
            }
            Replacement::Ready(wait) => SurgeStep::Wait(wait.min(left)),
            Replacement::Unschedulable(why) | Replacement::Crashing(why) | Replacement::Pending(why)
                if left.is_zero() =>
            {
                SurgeStep::Abort(format!("it was not replaced in {limit}: {why}"))
            }
            _ => SurgeStep::Wait(left),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::{
        surge::fixtures::{self, TIMEOUT, detached, pod, requested},
        testing::{NOW, seeded},
    };

    /// For the first pod. The node `draining` is being drained.
    fn step(wanted: i64, pods: &[Arc<Pod>], exhausted: &[Arc<Pdb>]) -> SurgeStep {
        let (deployment, is_leaving) = (fixtures::deployment(wanted, pods), |_: &str, node: &str| node == "draining");
        let view = SurgeView { pods: &deployment, exhausted, is_leaving, timeout: TIMEOUT, now: NOW };
        view.step(&pods[0], &SurgeRequest::of(&pods[0]).unwrap(), None)
    }

    #[test]
    fn a_pod_is_detached_unless_another_stands_in_and_its_budget_agrees() {
        let asked = requested(&pod("a", "n1", Some(9)), 0);
        let beside = |other| step(2, &[asked.clone(), other], &[]);
        assert_eq!(beside(pod("b", "n2", Some(9))), SurgeStep::Evict);
        for other in [pod("b", "n1", Some(9)), pod("b", "draining", Some(9)), pod("b", "n2", None)] {
            assert_eq!(beside(other), SurgeStep::Detach);
        }
        assert_eq!(beside(requested(&pod("b", "n2", Some(9)), 0)), SurgeStep::Detach);
        assert_eq!(beside(detached(&pod("b", "n2", Some(9)), "turn")), SurgeStep::Wait(TIMEOUT));
        assert_eq!(step(2, &[asked, pod("b", "n2", Some(9))], &[fixtures::pdb(json!({}), 0)]), SurgeStep::Detach);
    }

    #[test]
    fn a_detached_pod_goes_only_once_it_is_replaced_and_gives_way_to_a_turn() {
        let surged = |age, turn| detached(&requested(&pod("a", "n1", Some(9)), age), turn);
        let (starting, of_a_turn) = (pod("b", "n2", None), detached(&pod("c", "n3", Some(9)), "turn"));
        assert_eq!(step(1, &[surged(80, ""), starting.clone()], &[]), SurgeStep::Wait(Duration::from_secs(100)));
        assert_eq!(step(1, &[surged(80, ""), pod("b", "n2", Some(0))], &[]), SurgeStep::Evict);
        assert!(matches!(step(1, &[surged(180, ""), starting], &[]), SurgeStep::Abort(why) if why.contains("shop/b")));
        assert_eq!(step(2, &[surged(0, ""), of_a_turn.clone()], &[]), SurgeStep::Reattach);
        assert_eq!(step(2, &[surged(0, "other turn"), of_a_turn], &[]), SurgeStep::Wait(TIMEOUT));
    }

    proptest! {
        #![proptest_config(seeded())]
        #[test]
        fn every_wait_ends_by_the_timeout_and_the_last_serving_pod_is_never_evicted(
            age in 0..200u64,
            is_detached: bool,
            others in prop::collection::vec((0..3usize, any::<bool>(), 0..4u8), 0..4),
        ) {
            let asked = requested(&pod("a", "n0", Some(9)), age);
            let others = others.iter().enumerate().map(|(index, (node, is_ready, marks))| {
                let other = pod(&format!("p{index}"), ["n0", "n1", "draining"][*node], is_ready.then_some(9));
                if *marks == 0 { detached(&other, "turn") } else { other }
            });
            let pods = Vec::from_iter([if is_detached { detached(&asked, "") } else { asked }].into_iter().chain(others));
            let is_attached = |pod: &&Arc<Pod>| Detachment::of(pod).is_none();
            match step(pods.len() as i64, &pods, &[]) {
                SurgeStep::Abort(_) => prop_assert!(age >= 180),
                _ if age >= 180 => prop_assert!(false, "not given up"),
                SurgeStep::Wait(wait) => prop_assert!(!wait.is_zero() && age + wait.as_secs() <= 180),
                SurgeStep::Evict => prop_assert!(pods[1..].iter().filter(is_attached).any(|pod| pod.status.ready)),
                SurgeStep::Detach => prop_assert!(pods.iter().all(|pod| is_attached(&pod))),
                SurgeStep::Reattach => prop_assert!(is_detached),
            }
        }
    }
}
