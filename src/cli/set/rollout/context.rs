//! What the runs and waits of one command share, and how it learns of an interrupt.

use std::cell::RefCell;

use keelson_api::inventory::{Entry, Key};
use serde_json::Value;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{OnceCell, watch},
};

use crate::{
    bundle::{hook, problem::ApplyProblem, set_id::SetId, set_state::SetState},
    cli::{
        error::CliError,
        set::{report::SetReport, stored},
        waiter::{WaitTimeout, short_name},
    },
    cluster::{Cluster, discovery::DiscoveryCache},
    readiness::{State, rules::Rules},
};

pub struct Rollout<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) set: &'a SetId,
    pub report: &'a SetReport<'a>,
    pub limit: WaitTimeout,
    pub(super) discovery_cache: DiscoveryCache,
    pub(super) own_rules: Rules,
    /// The cluster's are read only if something is awaited.
    pub(super) rules: OnceCell<Rules>,
    pub(super) interrupted: watch::Receiver<bool>,
    /// The operation that this command has begun or taken up.
    pub progress_id: RefCell<Option<String>>,
}

/// True from the first SIGINT or SIGTERM. The second ends the process.
fn interruption() -> Result<watch::Receiver<bool>, CliError> {
    let listen = |kind| signal(kind).map_err(|error| CliError::Failed(format!("cannot listen for signals: {error}")));
    let (mut interrupt, mut terminate, (sender, receiver)) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?, watch::channel(false));
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if sender.send_replace(true) {
                std::process::exit(1);
            }
        }
    });
    Ok(receiver)
}

impl<'a> Rollout<'a> {
    pub fn new(
        cluster: &'a Cluster,
        set: &'a SetId,
        report: &'a SetReport<'a>,
        limit: WaitTimeout,
        own_rules: Rules,
    ) -> Result<Self, CliError> {
        let (discovery_cache, interrupted) = (DiscoveryCache::new(cluster), interruption()?);
        Ok(Self {
            cluster,
            set,
            report,
            limit,
            discovery_cache,
            own_rules,
            rules: OnceCell::new(),
            interrupted,
            progress_id: RefCell::default(),
        })
    }

    pub(super) async fn amend(&self, amend: impl Fn(&mut SetState)) -> Result<(), CliError> {
        let id = self.progress_id.borrow().clone().unwrap_or_default();
        let state =
            self.unless_interrupted(&[], stored::amend(self.cluster, self.set, &id, self.limit.timeout, amend)).await?;
        self.report.set_revision(state.revision());
        Ok(())
    }

    pub(super) async fn until_interrupted(&self) {
        let _ = self.interrupted.clone().wait_for(|interrupted| *interrupted).await;
    }

    pub(super) async fn unless_interrupted<T>(
        &self,
        unapplied: &[Key],
        work: impl Future<Output = Result<T, CliError>>,
    ) -> Result<T, CliError> {
        tokio::select! {
            done = work => done,
            () = self.until_interrupted() => Err(self.interrupted_with(unapplied, &[])),
        }
    }

    pub(super) fn interrupted_with(&self, unapplied: &[Key], problems: &[ApplyProblem]) -> CliError {
        let applied = if self.report.has_changed_anything() {
            "What is listed above was applied"
        } else {
            "Nothing is known to have been applied"
        };
        let lines = unapplied
            .iter()
            .map(|key| format!("\n  {} was not applied", short_name(key)))
            .chain(problems.iter().map(|problem| format!("\n  {}", problem.message)));
        CliError::Interrupted(format!(
            ". {applied}, and the same command finishes the rest{}",
            String::from_iter(lines)
        ))
    }
}

/// Once its TTL has removed a Job, only the inventory can show a retry that it failed.
pub(super) fn note_failed_jobs(inventory: &mut [Entry], jobs: &[Value]) {
    for job in jobs.iter().filter(|job| hook::outcome(job) == Some(false)) {
        let is_it = |entry: &&mut Entry| {
            entry.expires_from.is_some() && entry.counts_toward_ready() && job["metadata"]["uid"] == entry.uid
        };
        inventory.iter_mut().filter(is_it).for_each(|entry| entry.state = Some(State::Failed));
    }
}
