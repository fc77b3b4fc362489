//! Starts a turn's surges, and decides what becomes of one whose replacement does not come.
//!
//! A failed surge is evidence. With no room for a replacement the pod is evicted as usual. With a replacement that does
//! not work, evicting the pod would lose it for good, so it stays and the turn steps back.

use std::{sync::Arc, time::Duration};

use super::{
    Ongoing, Step, Tenants,
    drain::{Progress, Remainder},
};
use crate::{
    api::{
        marks,
        node_reboot::{Ending, Outcome, Refusal, Stage, Stamp},
        values::{show_duration, whole_seconds},
    },
    cluster::stored::Stored,
    reboot::{
        exits::{Exit, Exits},
        notices,
        objects::Pod,
        reasons,
        surge::{self, Detachment, Named, Replacement},
    },
    text::some_of,
};

const REPLICA_SET_ACTS_WITHIN: Duration = Duration::from_secs(3);

/// What is due for a detached pod whose replacement is not available.
enum Due {
    Wait(Option<Duration>),
    Evict(String),
    StepBack(String),
}

impl Ongoing<'_> {
    /// While the node is still in its load balancers, only these surges go on.
    pub(super) fn surge_local_pods(&self, tenants: &Tenants) -> Progress {
        let (exits, local) = (self.view.exits(tenants, Some(self.turn)), self.local_pods(tenants));
        let mut readable = Vec::from_iter(local.iter().copied().filter(|pod| !tenants.unread.contains_key(pod.id())));
        let waiting = readable.iter().filter(|pod| exits.exit(pod, false) == Exit::AwaitSibling);
        let awaited_uids = Vec::from_iter(waiting.filter_map(|pod| Some(exits.family(pod)?.detached()?.id())));
        let awaited = Vec::from_iter(tenants.pods.iter().filter(|pod| awaited_uids.contains(&pod.id())));
        readable.extend(awaited.iter().filter(|pod| !local.contains(pod)));
        let unstarted = readable.iter().copied().filter(|pod| exits.exit(pod, false) == Exit::Surge);
        if let Some(step) = self.end_surges(&exits, &readable).or_else(|| self.start_surge(&exits, unstarted)) {
            return Progress::Act(step);
        }
        // A rollout can replace a detached pod with one on this very node, whose own surge waits for it to go.
        let replaced = Vec::from_iter(awaited.into_iter().filter(|pod| exits.exit(pod, false) == Exit::Evict));
        if !replaced.is_empty() {
            return self.evict(tenants, &replaced);
        }
        let error = local.iter().find_map(|pod| self.error_about(tenants, pod));
        let message = format!(
            "{} stays in its load balancers until the replacement of {} is ready, as externalTrafficPolicy is Local{}",
            self.name(),
            some_of(local.iter().map(|pod| pod.path())),
            error.map(|error| format!("; {error}")).unwrap_or_default()
        );
        let retry = readable.iter().filter_map(|pod| self.surge_timer(&exits, pod)).min();
        Progress::Waiting(Remainder { reason: reasons::SURGING, message, retry, ..Remainder::default() })
    }

    pub(super) fn start_surge<'p>(&self, exits: &Exits, pods: impl Iterator<Item = &'p Arc<Pod>>) -> Option<Step> {
        pods.filter(|pod| self.may_write(pod)).find_map(|pod| {
            let detachment = Detachment {
                turn: self.turn.id.clone(),
                hash: surge::hash_of(pod)?.into(),
                replica_set: pod
                    .controller()
                    .map(|owner| Named { name: owner.name.clone(), uid: owner.uid.clone() })?,
                deployment: exits.tenants.deployment(pod)?,
                ready: exits.family(pod)?.serving().count().max(1) as i64,
                since: self.view.clock.served.clone(),
                sync_options: Some(
                    marks::annotation(&pod.metadata, marks::ARGO_SYNC_OPTIONS).unwrap_or_default().into(),
                ),
            };
            let notice = notices::surge_started(self.request, self.status, pod);
            Some(Step::Detach { pod: pod.clone(), detachment: Box::new(detachment), notice })
        })
    }

    /// When time alone changes what is due for the pod.
    pub(super) fn surge_timer(&self, exits: &Exits, pod: &Pod) -> Option<Duration> {
        if let (_, Due::Wait(left)) = self.due(exits, pod)? { left } else { None }
    }

    pub(super) fn end_surges(&self, exits: &Exits, pods: &[&Arc<Pod>]) -> Option<Step> {
        let is_orphaned = |pod: &Pod| pod.is_active() && exits.progress(pod) == Some(surge::Progress::Orphaned);
        if let Some(pod) = pods.iter().find(|pod| is_orphaned(pod) && self.may_write(pod)) {
            return Some(Step::Unsurge(Arc::clone(pod)));
        }
        let due: Vec<_> = pods.iter().filter_map(|pod| Some((*pod, self.due(exits, pod)?))).collect();
        let mut events = Vec::new();
        let status = self.amended(|status, turn| {
            // No pod is given up for a drain that cannot end anyway.
            let steps_back = due.iter().any(|(_, (_, due))| matches!(due, Due::StepBack(_)));
            for (pod, (detachment, due)) in &due {
                let message = match due {
                    Due::Evict(message) if !steps_back => {
                        turn.unsurged.push(detachment.deployment.uid.clone());
                        (status.reason, status.message) = (reasons::SURGE_TIMED_OUT.into(), message.clone());
                        message
                    }
                    Due::StepBack(message) => {
                        let (outcome, reason) = (Outcome::TimedOut, reasons::SURGE_FAILED.into());
                        turn.ending = Some(Ending { outcome, reason, message: message.clone(), keeps_cordon: false });
                        message
                    }
                    _ => continue,
                };
                if self.policy.force.is_some() && self.refusal_of(pod).is_none() {
                    status.refusals.push(Refusal { uid: pod.id().into(), since: self.kept_since(pod, detachment) });
                }
                events.push(notices::surge_aborted(self.request, self.status, pod, &detachment.deployment, message));
            }
        });
        (!events.is_empty()).then(|| Step::Report {
            request: self.request.clone(),
            status: Box::new(status),
            notices: events,
        })
    }

    fn kept_since(&self, pod: &Pod, detachment: &Detachment) -> Stamp {
        self.refusal_of(pod).map_or(&detachment.since, |refusal| &refusal.since).clone()
    }

    fn due(&self, exits: &Exits, pod: &Pod) -> Option<(Detachment, Due)> {
        let is_awaited = exits.progress(pod) == Some(surge::Progress::Starting) && !exits.has_given_up_on(pod);
        let (detachment, clock) = (Detachment::of(pod).filter(|_| is_awaited && pod.is_active())?, &self.view.clock);
        let limit = self.fitted(self.policy.surge_timeout, &detachment.since);
        let age = clock.since(&detachment.since);
        let left = limit.saturating_sub(age);
        let (path, limit) = (pod.path(), show_duration(whole_seconds(limit)));
        let evicted = |why| Due::Evict(format!("pod {path} is evicted as usual, because {why}"));
        let due = match exits.family(pod)?.replacement(pod, &detachment, clock.now) {
            _ if !exits.may_surge || surge::has_opted_out(pod) => evicted("surge has been turned off for it".into()),
            Replacement::Ready(wait) => Due::Wait(Some(wait)),
            // The quota may have refused only a rollout's larger pod, and this one is about to be made.
            Replacement::OverQuota(_) if age < REPLICA_SET_ACTS_WITHIN => {
                Due::Wait(Some(REPLICA_SET_ACTS_WITHIN - age))
            }
            Replacement::OverQuota(why) => evicted(format!("a quota refuses its replacement: {why}")),
            Replacement::Crashing(why) => self.keep(exits, pod, &detachment, format!("its replacement crashes: {why}")),
            // An autoscaler may yet bring a node.
            _ if !left.is_zero() => Due::Wait(Some(left)),
            Replacement::Unschedulable(why) => evicted(format!("its replacement found no node in {limit}: {why}")),
            Replacement::Pending(why) => {
                self.keep(exits, pod, &detachment, format!("it was not replaced in {limit}: {why}"))
            }
        };
        Some((detachment, due))
    }

    /// The pod works and its replacement does not. Only `drain.force` goes past that.
    fn keep(&self, exits: &Exits, pod: &Pod, detachment: &Detachment, why: String) -> Due {
        let force = self.policy.force.as_ref().filter(|_| exits.tenants.forcible.contains(pod.home()));
        let until_forced =
            force.map(|(after, _)| after.saturating_sub(self.view.clock.since(&self.kept_since(pod, detachment))));
        match until_forced {
            Some(Duration::ZERO) => Due::Evict(format!(
                "pod {} is evicted as drain.force of {} allows, although {why}",
                pod.path(),
                self.policy.label()
            )),
            Some(left) if Some(left) < self.time_left(self.drain_limit()) => Due::Wait(Some(left)),
            // Somebody may be working on a node that is held drained.
            left if self.turn.stage == Stage::Drained => Due::Wait(left),
            _ => Due::StepBack(format!(
                "pod {} stays on {}, because {why}. Mend the Deployment: `keelson why deployment/{} -n {}`. \
                 To let the pod go regardless, annotate it {}=false",
                pod.path(),
                self.name(),
                detachment.deployment.name,
                pod.home(),
                marks::SURGE
            )),
        }
    }
}
