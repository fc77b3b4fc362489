//! The next move for the pods that must leave: evict, surge, force or wait.

use std::{sync::Arc, time::Duration};

use super::{
    Ongoing, Step, Tenants,
    drain::{Progress, Remainder},
};
use crate::{
    api::{node_reboot::Refusal, values::show_duration},
    cluster::stored::Stored,
    reboot::{
        exits::{Exit, Exits},
        notices,
        objects::Pod,
        pods::{self, Fate},
        reasons,
        surge::{self, Detachment, Named},
    },
    text::{counted, some_of},
};

impl Ongoing<'_> {
    pub(super) fn evict(&self, tenants: &Tenants, going: &[&Arc<Pod>]) -> Progress {
        let (exits, attempts, budgets) =
            (self.view.exits(tenants, Some(self.turn)), self.view.attempts, &tenants.budgets);
        let is_evictable =
            |pod: &Pod| exits.sorter.fate(pod) == Fate::Evicted && exits.sorter.obstacle(pod, budgets).is_none();
        let ways: Vec<(&Arc<Pod>, Exit)> = going
            .iter()
            .filter(|pod| is_evictable(pod))
            .map(|pod| (*pod, exits.exit(pod, attempts.is_refused_by_budget(pod, budgets))))
            .collect();
        let taking = |wanted: Exit| ways.iter().filter(move |(_, exit)| *exit == wanted).map(|(pod, _)| *pod);
        let evictable: Vec<_> = taking(Exit::Evict).collect();

        if let Some(step) = going.iter().find_map(|pod| self.end_surge(&exits, pod)) {
            return Progress::Act(step);
        }
        if let Some(step) = taking(Exit::Surge).find_map(|pod| self.detach(&exits, pod)) {
            return Progress::Act(step);
        }
        let millis = self.view.clock.served.millis;
        let due = attempts.due(&evictable, budgets, millis);
        if !due.is_empty() {
            return Progress::Act(Step::Evict(due));
        }
        let refused: Vec<_> =
            evictable.iter().copied().filter(|pod| attempts.is_refused_by_budget(pod, budgets)).collect();
        let until_forced = |pod: &Pod| self.until_forced(pod).filter(|_| tenants.forcible.contains(pod.home()));
        if let Some(pod) = refused.iter().find(|pod| until_forced(pod) == Some(Duration::ZERO)) {
            let notice = notices::forced(self.request, self.status, pod, budgets, self.policy);
            return Progress::Act(Step::Force { pod: Arc::clone(pod), notice });
        }

        let why = |pod: &Pod| match ways.iter().find(|(other, _)| other.id() == pod.id()).map(|(_, exit)| exit) {
            Some(Exit::Evict) => attempts.refusal(pod, budgets).map(|refusal| {
                match exits.veto(pod).filter(|_| exits.needs_surge(pod, true)) {
                    Some(veto) => format!("{refusal}. It is not surged, because {veto}"),
                    None => refusal,
                }
            }),
            Some(Exit::AwaitBackend(service)) => Some(format!(
                "it is the last ready backend of the admission webhook Service {service}, and stays until another is ready"
            )),
            _ => exits.sorter.obstacle(pod, budgets),
        };
        let blocked = pods::blocked(
            going.iter().map(|pod| pod.as_ref()),
            why,
            budgets,
            &self.status.blocked_pods,
            self.view.clock.now,
        );
        let (reason, message) = match pods::describe(&blocked) {
            Some(message) => (reasons::EVICTION_BLOCKED, message),
            None => {
                let present_wave: Vec<_> = going
                    .iter()
                    .copied()
                    .filter(|pod| !taking(Exit::AwaitOthers).any(|later| later.id() == pod.id()))
                    .collect();
                describe(&exits, &present_wave, &Vec::from_iter(taking(Exit::AwaitReplacement)))
            }
        };
        let surges = going.iter().filter_map(|pod| self.surge_time_left(pod));
        let timers = surges
            .chain(refused.iter().filter_map(|pod| until_forced(pod)))
            .chain(attempts.next_due(&evictable, millis));
        Progress::Waiting(Remainder {
            reason,
            message,
            blocked,
            retry: timers.min(),
            refusals: Some(self.refusals(going, &refused)),
        })
    }

    fn detach(&self, exits: &Exits, pod: &Arc<Pod>) -> Option<Step> {
        let replica_set = pod.controller().map(|owner| Named { name: owner.name.clone(), uid: owner.uid.clone() })?;
        let detachment = Detachment {
            turn: self.turn.id.clone(),
            hash: surge::hash_of(pod)?.into(),
            replica_set,
            deployment: exits.deployment(pod)?,
            ready: exits.family(pod)?.serving().count().max(1) as i64,
            since: self.view.clock.served.clone(),
        };
        let notice = notices::surge_started(self.request, self.status, pod);
        Some(Step::Detach { pod: pod.clone(), detachment: Box::new(detachment), notice })
    }

    fn surge_time_left(&self, pod: &Pod) -> Option<Duration> {
        let detachment = Detachment::of(pod).filter(|_| !pod.is_terminating())?;
        Some(self.policy.surge_timeout.saturating_sub(self.view.clock.since(&detachment.since)))
    }

    /// Giving up is stored first, or the pod would be surged again as soon as it is back with its ReplicaSet.
    fn end_surge(&self, exits: &Exits, pod: &Arc<Pod>) -> Option<Step> {
        let (left, deployment) = (self.surge_time_left(pod)?, exits.deployment(pod)?);
        if exits.progress(pod) == Some(surge::Progress::Orphaned) || self.turn.unsurged.contains(&deployment.uid) {
            return Some(Step::Unsurge(pod.clone()));
        }
        left.is_zero().then(|| self.report(self.amended(|status, turn| {
            turn.unsurged.push(deployment.uid);
            status.reason = reasons::SURGE_TIMED_OUT.into();
            status.message = format!(
                "pod {} {} in {}, so the surge is undone and it is evicted as usual; see `keelson why deployment/{} -n {}`",
                    pod.path(),
                    if exits.progress(pod) == Some(surge::Progress::Replaced) { "was replaced but could not leave" } else { "was not replaced" },
                show_duration(self.policy.surge_timeout),
                deployment.name,
                pod.home(),
            );
        })))
    }

    fn until_forced(&self, pod: &Pod) -> Option<Duration> {
        let (after, _) = self.policy.force.as_ref()?;
        let refusal = self
            .status
            .refusals
            .iter()
            .find(|refusal| refusal.uid == pod.id() && refusal.since.lease == self.view.clock.served.lease)?;
        Some(after.saturating_sub(self.view.clock.since(&refusal.since)))
    }

    /// Since when budgets have refused each pod that is still here, over all attempts.
    fn refusals(&self, going: &[&Arc<Pod>], refused: &[&Arc<Pod>]) -> Vec<Refusal> {
        let now = &self.view.clock.served;
        let entry = |pod: &&Arc<Pod>| {
            let known =
                self.status.refusals.iter().find(|refusal| refusal.uid == pod.id() && refusal.since.lease == now.lease);
            known
                .cloned()
                .or_else(|| refused.contains(pod).then(|| Refusal { uid: pod.id().into(), since: now.clone() }))
        };
        going.iter().filter(|_| self.policy.force.is_some()).filter_map(entry).collect()
    }
}

fn describe(exits: &Exits, going: &[&Arc<Pod>], surged: &[&Arc<Pod>]) -> (&'static str, String) {
    let names = |pods: &[&Arc<Pod>]| some_of(pods.iter().map(|pod| pod.path()));
    let awaited: Vec<_> = going.iter().copied().filter(|pod| exits.sorter.fate(pod) == Fate::Awaited).collect();
    if !surged.is_empty() {
        (reasons::SURGING, format!("waiting for the replacement of {} to be ready", names(surged)))
    } else if !awaited.is_empty() {
        (reasons::WAITING_FOR_PODS, format!("waiting for {} to finish, as drain.waitForPods asks", names(&awaited)))
    } else {
        (reasons::EVICTING, format!("waiting for {} to go: {}", counted(going.len(), "pod"), names(going)))
    }
}
