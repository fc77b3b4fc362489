//! The next move for the pods that must leave: evict, surge, force or wait.

use std::{sync::Arc, time::Duration};

use super::{
    Ongoing, Step, Tenants,
    drain::{Progress, Remainder},
};
use crate::{
    api::node_reboot::Refusal,
    cluster::stored::Stored,
    reboot::{
        eviction::Answer,
        exits::{Exit, Exits},
        notices,
        objects::Pod,
        pdb_message,
        pods::{self, Fate, covering},
        reasons,
        surge::{Detachment, Replacement},
    },
    text::{counted, some_of},
};

const REFILL_BEFORE_SURGE: Duration = Duration::from_millis(500);
/// For this long, a refusal that looks passing raises no Warning.
const PASSING_REFUSAL: Duration = Duration::from_secs(10);

impl Ongoing<'_> {
    pub(super) fn evict(&self, tenants: &Tenants, going: &[&Arc<Pod>]) -> Progress {
        let (exits, attempts, budgets) =
            (self.view.exits(tenants, Some(self.turn)), self.view.attempts, &tenants.budgets);
        let readable = Vec::from_iter(going.iter().copied().filter(|pod| !tenants.unread.contains_key(pod.id())));
        let is_evictable =
            |pod: &Pod| exits.sorter.fate(pod) == Fate::Evicted && exits.sorter.obstacle(pod, budgets).is_none();
        let ways: Vec<(&Arc<Pod>, Exit)> = readable
            .iter()
            .filter(|pod| is_evictable(pod))
            .map(|pod| {
                (
                    *pod,
                    exits.exit(
                        pod,
                        attempts.is_refused_by_budget(pod, budgets) && self.refill_wait(tenants, pod).is_none(),
                    ),
                )
            })
            .collect();
        let taking = |wanted: Exit| ways.iter().filter(move |(_, exit)| *exit == wanted).map(|(pod, _)| *pod);
        let evictable: Vec<_> = taking(Exit::Evict).collect();

        if let Some(step) = self.end_surges(&exits, &readable).or_else(|| self.start_surge(&exits, taking(Exit::Surge)))
        {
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
        if let Some(pod) = refused.iter().find(|pod| until_forced(pod) == Some(Duration::ZERO) && self.may_write(pod)) {
            let notice = notices::forced(self.request, self.status, pod, budgets, self.policy);
            return Progress::Act(Step::Force { pod: Arc::clone(pod), notice });
        }

        let exit_of = |pod: &Pod| ways.iter().find(|(other, _)| other.id() == pod.id()).map(|(_, exit)| exit);
        let why = |pod: &Pod| {
            self.error_about(tenants, pod).or_else(|| match exit_of(pod) {
                Some(Exit::Evict) => self.refusal(&exits, pod),
                Some(Exit::AwaitBackend(service)) => Some(format!(
                    "it is the last ready backend of the admission webhook Service {service}, and stays until another is ready"
                )),
                _ => exits.sorter.obstacle(pod, budgets),
            })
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
                let present_wave =
                    Vec::from_iter(going.iter().copied().filter(|pod| exit_of(pod) != Some(&Exit::AwaitOthers)));
                describe(
                    &exits,
                    &present_wave,
                    &Vec::from_iter(taking(Exit::AwaitReplacement)),
                    taking(Exit::AwaitSibling).next(),
                )
            }
        };
        let timers = (readable.iter().filter_map(|pod| self.surge_timer(&exits, pod)))
            .chain(refused.iter().filter_map(|pod| until_forced(pod)))
            .chain(refused.iter().filter_map(|pod| self.quiet_for(pod)))
            .chain(refused.iter().filter_map(|pod| self.refill_wait(tenants, pod)))
            .chain(going.iter().filter_map(|pod| exits.holds_waves_for(pod)))
            .filter(|wait| !wait.is_zero())
            .chain(attempts.next_due(&evictable, millis));
        Progress::Waiting(Remainder {
            reason,
            message,
            blocked,
            retry: timers.min(),
            refusals: Some(self.refusals(going, &refused)),
        })
    }

    pub(super) fn may_write(&self, pod: &Pod) -> bool {
        self.view.attempts.write_error(pod, self.view.clock.served.millis).is_none()
    }

    /// A failed call that this pod alone waits for.
    pub(super) fn error_about(&self, tenants: &Tenants, pod: &Pod) -> Option<String> {
        let of_write = || self.view.attempts.write_error(pod, self.view.clock.served.millis).map(Into::into);
        tenants.unread.get(pod.id()).map(ToString::to_string).or_else(of_write).filter(|_| !pod.is_terminating())
    }

    /// Why the pod's latest eviction was refused, with what a person can do.
    fn refusal(&self, exits: &Exits, pod: &Pod) -> Option<String> {
        let refusal = match (self.view.attempts.last_answer(pod)?, covering(pod, &exits.tenants.budgets).next()) {
            (Answer::Leaving | Answer::Later(_), _) => return None,
            (Answer::Refused(message), _) => message.clone(),
            (Answer::Budget, None) => "a PodDisruptionBudget allows no disruption".into(),
            (Answer::Budget, Some(pdb)) => {
                let covered = exits.tenants.covered.get(pdb.id()).map_or(&[][..], Vec::as_slice);
                // A replacement is ready a moment before its budget counts it.
                let is_passing = exits.progress(pod).is_some()
                    || pdb_message::is_behind(pdb, covered)
                    || pdb_message::is_refilling(pdb, covered);
                if is_passing && self.quiet_for(pod).is_some() {
                    return None;
                }
                pdb_message::explain(pdb, covered)
            }
        };
        Some(match exits.veto(pod).filter(|_| exits.needs_surge(pod, true)) {
            Some(veto) => format!("{refusal}. It is not surged, because {veto}"),
            None => refusal,
        })
    }

    /// A budget that is only refilling may open by itself sooner than a surge would open it.
    fn refill_wait(&self, tenants: &Tenants, pod: &Pod) -> Option<Duration> {
        let pdb = covering(pod, &tenants.budgets).next()?;
        let is_refilling = pdb_message::is_refilling(pdb, tenants.covered.get(pdb.id())?);
        let refused = self.view.attempts.refused_for(pod, self.view.clock.served.millis)?;
        REFILL_BEFORE_SURGE.checked_sub(refused).filter(|left| is_refilling && !left.is_zero())
    }

    fn quiet_for(&self, pod: &Pod) -> Option<Duration> {
        let refused = self.view.attempts.refused_as_is_for(pod, self.view.clock.served.millis)?;
        PASSING_REFUSAL.checked_sub(refused).filter(|left| !left.is_zero())
    }

    pub(super) fn refusal_of(&self, pod: &Pod) -> Option<&Refusal> {
        let is_its =
            |refusal: &&Refusal| refusal.uid == pod.id() && refusal.since.lease == self.view.clock.served.lease;
        self.status.refusals.iter().find(is_its)
    }

    fn until_forced(&self, pod: &Pod) -> Option<Duration> {
        let (after, _) = self.policy.force.as_ref()?;
        let refusal = self.refusal_of(pod)?;
        Some(after.saturating_sub(self.view.clock.since(&refusal.since)))
    }

    /// Since when budgets have refused each pod that is still here, over all attempts.
    fn refusals(&self, going: &[&Arc<Pod>], refused: &[&Arc<Pod>]) -> Vec<Refusal> {
        let now = &self.view.clock.served;
        let entry = |pod: &&Arc<Pod>| {
            self.refusal_of(pod)
                .cloned()
                .or_else(|| refused.contains(pod).then(|| Refusal { uid: pod.id().into(), since: now.clone() }))
        };
        going.iter().filter(|_| self.policy.force.is_some()).filter_map(entry).collect()
    }
}

fn describe(
    exits: &Exits,
    going: &[&Arc<Pod>],
    surged: &[&Arc<Pod>],
    queued: Option<&Arc<Pod>>,
) -> (&'static str, String) {
    let names = |pods: &[&Arc<Pod>]| some_of(pods.iter().map(|pod| pod.path()));
    let awaited: Vec<_> = going.iter().copied().filter(|pod| exits.sorter.fate(pod) == Fate::Awaited).collect();
    if !surged.is_empty() {
        let remark = |pod: &&Arc<Pod>| match exits.family(pod)?.replacement(pod, &Detachment::of(pod)?, exits.clock.now)
        {
            Replacement::Ready(_) => Some(", and to stay so for a while".to_owned()),
            Replacement::OverQuota(why) | Replacement::Unschedulable(why) | Replacement::Crashing(why) => {
                Some(format!("; {why}"))
            }
            Replacement::Pending(_) => None,
        };
        let remark = surged.iter().find_map(remark).unwrap_or_default();
        (reasons::SURGING, format!("waiting for the replacement of {} to be ready{remark}", names(surged)))
    } else if let Some((pod, first)) = queued.and_then(|pod| Some((pod, exits.family(pod)?.detached()?))) {
        let message =
            format!("pod {} waits for the surge of {} on {} to end", pod.path(), first.title(), first.spec.node_name);
        (reasons::SURGING, message)
    } else if !awaited.is_empty() {
        (reasons::WAITING_FOR_PODS, format!("waiting for {} to finish, as drain.waitForPods asks", names(&awaited)))
    } else {
        (reasons::EVICTING, format!("waiting for {} to go: {}", counted(going.len(), "pod"), names(going)))
    }
}
