//! Takes one Job from the turn's record to its end. Its time counts against no other timeout.
//!
//! The Job is noted in the turn, made suspended, noted again with its UID, and started by compare-and-swap. So a
//! teardown can always find it, a stalled operator cannot start one that a teardown has deleted, and none runs twice.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    node_reboot::{Outcome, Stage, TurnJob},
    node_upgrade::JOBS_NAMESPACE,
    reboot_gates::HookStage,
    values::show_duration,
};

use super::{active::ActiveTurn, step::Step};
use crate::{
    cluster::meta::Meta,
    reboot::model::{
        job::{self, JobFailure, JobState, PREPARE, RUN},
        objects::Node,
        reasons::Reason,
    },
};

const POD_APPEARS_WITHIN: Duration = Duration::from_secs(5);

pub enum JobProgress<'a> {
    Next(Step),
    Succeeded,
    Failed(&'a TurnJob, JobFailure),
}

impl<'a> ActiveTurn<'a> {
    pub fn job(&self, purpose: &str) -> Option<&'a TurnJob> {
        let name = job::job_name(&self.turn.id, purpose);
        self.turn.jobs.iter().find(|job| job.name == name)
    }

    /// For a hook or for `prepare`.
    fn open_job(&self) -> Option<&'a TurnJob> {
        self.turn.jobs.iter().find(|job| !job.has_succeeded && Some(*job) != self.job(RUN))
    }

    pub fn is_waiting_for_job(&self) -> bool {
        self.open_job().is_some()
    }

    /// The next step for the Job with this purpose, which is made from that PodTemplate if it is not on record yet.
    pub fn advance_job(&self, purpose: &str, (pod_template, timeout): (&str, Duration)) -> JobProgress<'a> {
        if let Some(job) = self.job(purpose) {
            return self.follow_job(job);
        }
        let job = TurnJob {
            name: job::job_name(&self.turn.id, purpose),
            pod_template: pod_template.into(),
            timeout_seconds: timeout.as_secs().max(1),
            since: self.view.clock.served.clone(),
            ..TurnJob::default()
        };
        JobProgress::Next(self.report(self.amended(|status, turn| {
            (status.reason, status.message) = (Reason::WaitingForJob.into(), self.waiting_message(&job, None));
            turn.jobs.push(job);
        })))
    }

    pub fn waiting_message(&self, job: &TurnJob, note: Option<String>) -> String {
        let (limit, note) = (show_duration(Duration::from_secs(job.timeout_seconds)), note.map(|it| format!("; {it}")));
        let TurnJob { name, pod_template, .. } = job;
        format!(
            "Job {JOBS_NAMESPACE}/{name} has {limit} to run PodTemplate {pod_template} on {}{}",
            self.name(),
            note.unwrap_or_default()
        )
    }

    pub fn follow_job(&self, job: &'a TurnJob) -> JobProgress<'a> {
        if job.has_succeeded {
            return JobProgress::Succeeded;
        }
        let limit = Duration::from_secs(job.timeout_seconds);
        let left = limit.checked_sub(self.view.clock.since(&job.since)).filter(|left| !left.is_zero());
        JobProgress::Next(match (self.view.objects.jobs.state(&job.name, job.uid.as_deref()), left) {
            (JobState::Succeeded, _) => return JobProgress::Succeeded,
            (JobState::Failed(failure), _) => return JobProgress::Failed(job, failure),
            (state, None) => {
                let note = match state {
                    JobState::Active(note) => note.map(|note| format!(", and {note}")).unwrap_or_default(),
                    _ => ", and never started; see the Events of this NodeReboot".into(),
                };
                let detail = format!("it did not end in {}{note}", show_duration(limit));
                return JobProgress::Failed(job, JobFailure::new("DeadlineExceeded", &detail));
            }
            (JobState::Absent, _) => match self.view.upgrades.templates.get(&job.pod_template) {
                Some(template) => Step::CreateJob(job::manifest(job, &self.turn.id, self.name(), template)),
                None => {
                    let note = self.view.upgrades.templates.problem(&job.pod_template);
                    self.wait(Reason::WaitingForJob, self.waiting_message(job, note), left)
                }
            },
            (JobState::Suspended(made), _) if job.uid.is_none() => self.report(self.amended(|_, turn| {
                turn.jobs.iter_mut().filter(|it| it.name == job.name).for_each(|it| it.uid = Some(made.uid().into()));
            })),
            (JobState::Suspended(made), _) => Step::StartJob(made.clone()),
            // Every Job has no pod for a moment, which is not worth a write.
            (JobState::Active(Some(_)), Some(left)) if limit - left < POD_APPEARS_WITHIN => {
                Step::Wait(Some(left.min(POD_APPEARS_WITHIN - (limit - left))))
            }
            (JobState::Active(note), _) => self.wait(Reason::WaitingForJob, self.waiting_message(job, note), left),
        })
    }

    /// Ends the turn. Before the node has been changed it steps back, and after that the node stays cordoned.
    pub fn end_for_job(&self, job: &TurnJob, failure: &JobFailure) -> Step {
        let code = failure.exit_code.map(|code| format!(", exit code {code}")).unwrap_or_default();
        let detail = if failure.detail.is_empty() { String::new() } else { format!(": {}", failure.detail) };
        let (TurnJob { name, pod_template, .. }, node) = (job, self.name());
        let message = format!(
            "Job {JOBS_NAMESPACE}/{name} of PodTemplate {pod_template} failed on {node} ({}{code}){detail}. `keelson why node/{node}` shows its log",
            failure.reason
        );
        let is_hook = [PREPARE, RUN].iter().all(|purpose| self.job(purpose) != Some(job));
        let reason = match is_hook {
            true if failure.reason == "DeadlineExceeded" => Reason::HookTimedOut,
            true => Reason::HookFailed,
            false => Reason::JobFailed,
        };
        let mut step = match self.turn.stage {
            Stage::Booted => self.fail_node(reason, message),
            _ => self.end(Outcome::TimedOut, reason, message),
        };
        if let Step::Report { status, .. } = &mut step {
            status.failed_job = Some(failure.stored(name).into());
        }
        step
    }

    fn settle(&self, job: &TurnJob, progress: JobProgress) -> Option<Step> {
        match progress {
            JobProgress::Next(step) => Some(step),
            JobProgress::Failed(job, failure) => Some(self.end_for_job(job, &failure)),
            JobProgress::Succeeded => (!job.has_succeeded).then(|| {
                self.report(self.amended(|status, turn| {
                    turn.jobs.iter_mut().filter(|it| it.name == job.name).for_each(|it| it.has_succeeded = true);
                    turn.since = self.view.clock.served.clone();
                    status.message = format!("Job {JOBS_NAMESPACE}/{} has succeeded", job.name);
                }))
            }),
        }
    }

    /// `None` once it has succeeded.
    pub fn await_job(&self, purpose: &str, template: (&str, Duration)) -> Option<Step> {
        let progress = self.advance_job(purpose, template);
        self.settle(self.job(purpose).unwrap_or(&TurnJob::default()), progress)
    }

    /// One that is on record is seen through, also if the policy has dropped it since. One on an empty node is started
    /// only from `BEFORE_ORDER`, which checks that it is empty.
    pub fn await_started_job(&self, node: &Arc<Node>) -> Option<Step> {
        let job = self.open_job()?;
        match self.follow_job(job) {
            JobProgress::Next(Step::StartJob(_)) if self.turn.stage == Stage::Evicting => None,
            progress if self.turn.stage == Stage::Evicting => self.mark(node).or_else(|| self.settle(job, progress)),
            progress => self.settle(job, progress),
        }
    }

    /// They run one after another, in the policy's order.
    pub fn await_hook_jobs(&self, stage: HookStage) -> Option<Step> {
        if let Some(job) = self.open_job() {
            return self.settle(job, self.follow_job(job));
        }
        let applies = self.changes_node() || stage == HookStage::BeforeDrain;
        let hooks = self.policy.job_hooks_at(stage).filter(|_| applies).enumerate();
        { hooks }.find_map(|(index, hook)| self.await_job(&format!("{stage:?}-{}", index + 1).to_lowercase(), hook))
    }
}
