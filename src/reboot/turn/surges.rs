//! Starts a turn's surges, and decides what becomes of one whose replacement does not come.
//!
//! A failed surge is evidence. With no room for a replacement the pod is evicted as usual. With a replacement that does
//! not work, evicting the pod would lose it for good, so it stays and the turn steps back.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    marks,
    node_reboot::{Outcome, Refusal, Stage},
    values::{Stamp, show_duration, whole_seconds},
};

use super::{active::ActiveTurn, step::Step};
use crate::{
    cluster::meta::Meta,
    disruption::{
        deployment::{self, Replacement},
        owner_kind::OwnerKind,
        pod::Pod,
        surge::{self, Detachment},
    },
    reboot::{drain::strategy::StrategyPicker, model::reasons::Reason, schedule::events},
};

const REPLICA_SET_ACTS_WITHIN: Duration = Duration::from_secs(3);

/// What is due for a detached pod whose replacement is not available.
enum Due {
    Wait(Option<Duration>),
    Evict(String),
    StepBack(String),
}

impl ActiveTurn<'_> {
    pub fn start_surge<'p>(&self, picker: &StrategyPicker, pods: impl Iterator<Item = &'p Arc<Pod>>) -> Option<Step> {
        pods.filter(|pod| self.may_write(pod)).find_map(|pod| {
            let ready = picker.deployment_pods(pod)?.serving().count();
            let detachment = Detachment {
                turn: self.turn.id.clone(),
                since: self.view.clock.served.clone(),
                ..Detachment::new(pod, OwnerKind::Deployment, picker.workloads.deployment(pod)?, ready)?
            };
            let event = events::surge_started(self.request, self.status, pod);
            Some(Step::Detach { pod: pod.clone(), detachment: Box::new(detachment), event })
        })
    }

    /// When time alone changes what is due for the pod.
    pub fn surge_timer(&self, picker: &StrategyPicker, pod: &Pod) -> Option<Duration> {
        if let (_, Due::Wait(left)) = self.due(picker, pod)? { left } else { None }
    }

    pub fn end_surges(&self, picker: &StrategyPicker, pods: &[&Arc<Pod>]) -> Option<Step> {
        let is_orphaned =
            |pod: &Pod| pod.is_active() && picker.surge_state(pod) == Some(deployment::SurgeState::Orphaned);
        if let Some(pod) = pods.iter().find(|pod| is_orphaned(pod) && self.may_write(pod)) {
            return Some(Step::EndSurge(Arc::clone(pod)));
        }
        let due: Vec<_> = pods.iter().filter_map(|pod| Some((*pod, self.due(picker, pod)?))).collect();
        let mut events = Vec::new();
        let status = self.amended(|status, turn| {
            // No pod is given up for a drain that cannot end anyway.
            let steps_back = due.iter().any(|(_, (_, due))| matches!(due, Due::StepBack(_)));
            for (pod, (detachment, due)) in &due {
                let message = match due {
                    Due::Evict(message) if !steps_back => {
                        turn.surges_given_up.push(detachment.deployment.uid.clone());
                        (status.reason, status.message) = (Reason::SurgeTimedOut.into(), message.clone());
                        message
                    }
                    Due::StepBack(message) => {
                        let ending = self.ending(Outcome::TimedOut, Reason::SurgeFailed, message.clone());
                        self.store_ending(ending, status, turn);
                        message
                    }
                    _ => continue,
                };
                if self.policy.force.is_some() && self.refusal_of(pod).is_none() {
                    status.refusals.push(Refusal { uid: pod.uid().into(), since: self.kept_since(pod, detachment) });
                }
                events.push(events::surge_aborted(self.request, self.status, pod, &detachment.deployment, message));
            }
        });
        (!events.is_empty()).then(|| Step::Report { request: self.request.clone(), status: Box::new(status), events })
    }

    fn kept_since(&self, pod: &Pod, detachment: &Detachment) -> Stamp {
        self.refusal_of(pod).map_or(&detachment.since, |refusal| &refusal.since).clone()
    }

    fn due(&self, picker: &StrategyPicker, pod: &Pod) -> Option<(Detachment, Due)> {
        let is_awaited =
            picker.surge_state(pod) == Some(deployment::SurgeState::Starting) && !picker.has_given_up_on(pod);
        let (detachment, clock) = (Detachment::of(pod).filter(|_| is_awaited && pod.is_active())?, &self.view.clock);
        // The surge controller ends its own.
        if detachment.turn.is_empty() {
            return None;
        }
        let limit = self.capped_to_drain(self.policy.surge_timeout, &detachment.since);
        let age = clock.since(&detachment.since);
        let left = limit.saturating_sub(age);
        let (path, limit) = (pod.path(), show_duration(whole_seconds(limit)));
        let evicted = |why| Due::Evict(format!("pod {path} is evicted as usual, because {why}"));
        let due = match picker.deployment_pods(pod)?.replacement(pod, &detachment, clock.now) {
            _ if !picker.may_surge || surge::has_opted_out(&pod.metadata) => {
                evicted("surge has been turned off for it".into())
            }
            Replacement::Ready(wait) => Due::Wait(Some(wait)),
            // The quota may have refused only a rollout's larger pod, and this one is about to be made.
            Replacement::OverQuota(_) if age < REPLICA_SET_ACTS_WITHIN => {
                Due::Wait(Some(REPLICA_SET_ACTS_WITHIN - age))
            }
            Replacement::OverQuota(why) => evicted(format!("a quota refuses its replacement: {why}")),
            Replacement::Crashing(why) => {
                self.keep(picker, pod, &detachment, format!("its replacement crashes: {why}"))
            }
            // An autoscaler may yet bring a node.
            _ if !left.is_zero() => Due::Wait(Some(left)),
            Replacement::Unschedulable(why) => evicted(format!("its replacement found no node in {limit}: {why}")),
            Replacement::Pending(why) => {
                self.keep(picker, pod, &detachment, format!("it was not replaced in {limit}: {why}"))
            }
        };
        Some((detachment, due))
    }

    /// The pod works and its replacement does not. Only `drain.force` goes past that.
    fn keep(&self, picker: &StrategyPicker, pod: &Pod, detachment: &Detachment, why: String) -> Due {
        let force = self.policy.force.as_ref().filter(|_| picker.workloads.forcible.contains(pod.namespace()));
        let until_forced =
            force.map(|(after, _)| after.saturating_sub(self.view.clock.since(&self.kept_since(pod, detachment))));
        match until_forced {
            Some(Duration::ZERO) => Due::Evict(format!(
                "pod {} is evicted as drain.force of {} allows, although {why}",
                pod.path(),
                self.policy.label()
            )),
            Some(left) if Some(left) < self.drain_time_left() => Due::Wait(Some(left)),
            // Somebody may be working on a node that is held drained.
            left if self.turn.stage == Stage::Drained => Due::Wait(left),
            _ => Due::StepBack(format!(
                "pod {} stays on {}, because {why}. Fix the Deployment: `keelson why deployment/{} -n {}`. \
                 To let the pod go regardless, annotate it {}=false",
                pod.path(),
                self.name(),
                detachment.deployment.name,
                pod.namespace(),
                marks::SURGE
            )),
        }
    }
}
