//! The next move for the pods that must leave: evict, surge, force or wait.

use std::{sync::Arc, time::Duration};

use keelson_api::node_reboot::Refusal;

use super::{
    active::ActiveTurn,
    drain_state::{DrainState, DrainWait},
    step::Step,
};
use crate::{
    cluster::meta::Meta,
    disruption::{
        deployment::Replacement, eviction::EvictionResult, pdb::covering, pdb_message, pod::Pod, surge::Detachment,
    },
    reboot::{
        drain::{
            filter::{self, PodAction},
            strategy::{PodDecision, Strategy, StrategyPicker},
            workloads::NodeWorkloads,
        },
        model::reasons::Reason,
        schedule::events,
    },
    text::{counted, some_of},
};

const REFILL_BEFORE_SURGE: Duration = Duration::from_millis(500);
/// For this long, a refusal that looks passing raises no Warning.
const PASSING_REFUSAL: Duration = Duration::from_secs(10);

impl ActiveTurn<'_> {
    pub fn evict(&self, workloads: &NodeWorkloads, going: &[&Arc<Pod>]) -> DrainState {
        let (picker, attempts, pdbs) =
            (self.view.picker(workloads, Some(self.turn)), self.view.attempts, &workloads.pdbs);
        let readable = Vec::from_iter(going.iter().copied().filter(|pod| !workloads.unread.contains_key(pod.uid())));
        let is_refused =
            |pod: &Pod| attempts.is_refused_by_pdb(pod, pdbs) && self.refill_wait(workloads, pod).is_none();
        let strategies = Vec::from_iter(readable.iter().filter_map(|pod| match picker.decide(pod, is_refused(pod)) {
            PodDecision::Leaves(strategy) => Some((*pod, strategy)),
            _ => None,
        }));
        let taking =
            |wanted: Strategy| strategies.iter().filter(move |(_, strategy)| *strategy == wanted).map(|(pod, _)| *pod);
        let evictable: Vec<_> = taking(Strategy::Evict).collect();

        if let Some(step) =
            self.end_surges(&picker, &readable).or_else(|| self.start_surge(&picker, taking(Strategy::Surge)))
        {
            return DrainState::Act(step);
        }
        let millis = self.view.clock.served.millis;
        let due = attempts.due(&evictable, pdbs, millis);
        if !due.is_empty() {
            return DrainState::Act(Step::Evict(due));
        }
        let refused: Vec<_> = evictable.iter().copied().filter(|pod| attempts.is_refused_by_pdb(pod, pdbs)).collect();
        let until_forced = |pod: &Pod| self.until_forced(pod).filter(|_| workloads.forcible.contains(pod.namespace()));
        if let Some(pod) = refused.iter().find(|pod| until_forced(pod) == Some(Duration::ZERO) && self.may_write(pod)) {
            let event = events::forced(self.request, self.status, pod, pdbs, self.policy);
            return DrainState::Act(Step::Force { pod: Arc::clone(pod), event });
        }

        let strategy_of =
            |pod: &Pod| strategies.iter().find(|(other, _)| other.uid() == pod.uid()).map(|(_, strategy)| strategy);
        let why = |pod: &Pod| {
            self.error_about(workloads, pod).or_else(|| match strategy_of(pod) {
                Some(Strategy::Evict) => self.refusal(&picker, pod),
                Some(Strategy::AwaitBackend(service)) => Some(format!(
                    "it is the last ready backend of the admission webhook Service {service}, and stays until another is ready"
                )),
                _ => picker.filter.obstacle(pod, pdbs),
            })
        };
        let blocked = filter::blocked(
            going.iter().map(|pod| pod.as_ref()),
            why,
            pdbs,
            &self.status.blocked_pods,
            self.view.clock.now,
        );
        let (reason, message) = match filter::describe(&blocked) {
            Some(message) => (Reason::EvictionBlocked, message),
            None => {
                let present_wave = Vec::from_iter(
                    going.iter().copied().filter(|pod| strategy_of(pod) != Some(&Strategy::AwaitOthers)),
                );
                describe(
                    &picker,
                    &present_wave,
                    &Vec::from_iter(taking(Strategy::AwaitReplacement)),
                    taking(Strategy::AwaitSibling).next(),
                )
            }
        };
        let timers = (readable.iter().filter_map(|pod| self.surge_timer(&picker, pod)))
            .chain(refused.iter().filter_map(|pod| until_forced(pod)))
            .chain(refused.iter().filter_map(|pod| self.quiet_for(pod)))
            .chain(refused.iter().filter_map(|pod| self.refill_wait(workloads, pod)))
            .chain(going.iter().filter_map(|pod| picker.holds_waves_for(pod)))
            .filter(|wait| !wait.is_zero())
            .chain(attempts.next_due(&evictable, millis));
        DrainState::Waiting(DrainWait {
            reason,
            message,
            blocked,
            retry: timers.min(),
            refusals: Some(self.refusals(going, &refused)),
        })
    }

    /// Why the pod's latest eviction was refused, with what a person can do.
    fn refusal(&self, picker: &StrategyPicker, pod: &Pod) -> Option<String> {
        let refusal = match (self.view.attempts.last_answer(pod)?, covering(pod, &picker.workloads.pdbs).next()) {
            (EvictionResult::Leaving, _) => return None,
            (EvictionResult::Later { .. }, _) if self.quiet_for(pod).is_some() => return None,
            (EvictionResult::Refused(message) | EvictionResult::Later { error: message, .. }, _) => message.clone(),
            (EvictionResult::Pdb, None) => "a PodDisruptionBudget allows no disruption".into(),
            (EvictionResult::Pdb, Some(pdb)) => {
                let covered = picker.workloads.covered.get(pdb.uid()).map_or(&[][..], Vec::as_slice);
                // A replacement is ready a moment before its budget counts it.
                let is_passing = picker.surge_state(pod).is_some()
                    || pdb_message::is_behind(pdb, covered)
                    || pdb_message::is_refilling(pdb, covered);
                if is_passing && self.quiet_for(pod).is_some() {
                    return None;
                }
                pdb_message::explain(pdb, covered)
            }
        };
        Some(match picker.veto(pod).filter(|_| picker.needs_surge(pod, true)) {
            Some(veto) => format!("{refusal}. It is not surged, because {veto}"),
            None => refusal,
        })
    }

    /// A budget that is only refilling may open by itself sooner than a surge would open it.
    fn refill_wait(&self, workloads: &NodeWorkloads, pod: &Pod) -> Option<Duration> {
        let pdb = covering(pod, &workloads.pdbs).next()?;
        let is_refilling = pdb_message::is_refilling(pdb, workloads.covered.get(pdb.uid())?);
        let refused = self.view.attempts.refused_for(pod, self.view.clock.served.millis)?;
        REFILL_BEFORE_SURGE.checked_sub(refused).filter(|left| is_refilling && !left.is_zero())
    }

    fn quiet_for(&self, pod: &Pod) -> Option<Duration> {
        let refused = self.view.attempts.refused_as_is_for(pod, self.view.clock.served.millis)?;
        PASSING_REFUSAL.checked_sub(refused).filter(|left| !left.is_zero())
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
                .or_else(|| refused.contains(pod).then(|| Refusal { uid: pod.uid().into(), since: now.clone() }))
        };
        going.iter().filter(|_| self.policy.force.is_some()).filter_map(entry).collect()
    }
}

fn describe(
    picker: &StrategyPicker,
    going: &[&Arc<Pod>],
    surged: &[&Arc<Pod>],
    queued: Option<&Arc<Pod>>,
) -> (Reason, String) {
    let names = |pods: &[&Arc<Pod>]| some_of(pods.iter().map(|pod| pod.path()));
    let awaited: Vec<_> = going.iter().copied().filter(|pod| picker.filter.action(pod) == PodAction::Awaited).collect();
    if !surged.is_empty() {
        let detail = |pod: &&Arc<Pod>| match picker.deployment_pods(pod)?.replacement(
            pod,
            &Detachment::of(pod)?,
            picker.clock.now,
        ) {
            Replacement::Ready(_) => Some(", and to stay so for a while".to_owned()),
            Replacement::OverQuota(why) | Replacement::Unschedulable(why) | Replacement::Crashing(why) => {
                Some(format!("; {why}"))
            }
            Replacement::Pending(_) => None,
        };
        let detail = surged.iter().find_map(detail).unwrap_or_default();
        (Reason::Surging, format!("waiting for the replacement of {} to be ready{detail}", names(surged)))
    } else if let Some((pod, first)) = queued.and_then(|pod| Some((pod, picker.deployment_pods(pod)?.detached()?))) {
        let message =
            format!("pod {} waits for the surge of {} on {} to end", pod.path(), first.name(), first.spec.node_name);
        (Reason::Surging, message)
    } else if !awaited.is_empty() {
        (Reason::WaitingForPods, format!("waiting for {} to finish, as drain.waitForPods asks", names(&awaited)))
    } else {
        (Reason::Evicting, format!("waiting for {} to go: {}", counted(going.len(), "pod"), names(going)))
    }
}
