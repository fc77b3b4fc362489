//! One look at one Bundle: apply if its spec, a source or an object has changed; judge; write the status once.
//!
//! A look never waits for readiness, so a new spec is never held up by an old one.

mod account;
mod deletion;
mod fight;
mod verdicts;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::Value;
use tokio::time::Instant;

use self::fight::Fights;
use super::{
    controller::Shared,
    engine::{Action, Engine, INVENTORY_BYTES, Keeper, Options, Outcome},
    identity::{SetId, digest},
    sources,
    status::{self, Standing},
    watches::{Seen, Subscription},
};
use crate::{
    api::{
        Bundle,
        bundle::{BundleStatus, Drift},
        inventory::{Entry, Key},
    },
    cluster::{ApiError, Cluster, Target, events::Notice},
    readiness::rules::Rules,
};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

/// What is remembered of a Bundle between looks. Losing it costs calls, and nothing else.
pub(super) struct Session {
    uid: Option<String>,
    account: String,
    /// As the account, once it is known to exist and to be open to the controller.
    cluster: Option<Cluster>,
    subscriptions: BTreeMap<Target, Subscription>,
    /// The Bundle's own rules, and their generation.
    rules: (Option<i64>, Rules),
    /// The version of each changed object that a run has already dealt with.
    examined: BTreeMap<Key, Option<String>>,
    fights: Fights,
    setback: Option<Setback>,
}

/// A run that failed.
struct Setback {
    revision: String,
    standing: Standing,
    wait: Duration,
    /// `None` if only a new revision can help.
    retry_at: Option<Instant>,
}

/// Why a look ends before its verdicts.
enum Stop {
    Standing(Standing),
    /// A watch is still listing, and rings when it is done.
    Loading,
    Api(ApiError),
}

impl From<ApiError> for Stop {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

struct Look<'a> {
    shared: &'a Shared<'a>,
    session: &'a mut Session,
    /// As last read or written.
    bundle: Arc<Bundle>,
    status: BundleStatus,
    /// When to look again, if nothing changes before.
    again: Option<Duration>,
}

impl Session {
    pub fn new(bundle: &Bundle) -> Self {
        Self {
            uid: bundle.metadata.uid.clone(),
            account: bundle.spec.service_account_name.clone(),
            cluster: None,
            subscriptions: BTreeMap::new(),
            rules: (None, Rules::default()),
            examined: BTreeMap::new(),
            fights: Fights::default(),
            setback: None,
        }
    }

    /// Nothing that one account has seen is carried over to another.
    pub fn serves(&self, bundle: &Bundle) -> bool {
        self.uid == bundle.metadata.uid && self.account == bundle.spec.service_account_name
    }

    /// Returns when to look again.
    pub async fn look(&mut self, shared: &Shared<'_>, bundle: Arc<Bundle>) -> Option<Duration> {
        let mut look =
            Look { shared, session: self, status: bundle.status.clone().unwrap_or_default(), bundle, again: None };
        let written = match look.standing().await {
            Ok(None) | Err(Stop::Loading) => Ok(()),
            Ok(Some(standing)) | Err(Stop::Standing(standing)) => look.report(&standing).await,
            Err(Stop::Api(error)) => Err(error),
        };
        if let Err(error) = written {
            if !error.is_race() {
                shared.context.metrics.count_error(&error);
                tracing::warn!(bundle = %SetId::of_bundle(&look.bundle), "{error}");
            }
            look.again_in(if error.is_race() { FIRST_RETRY } else { Duration::from_secs(5) });
        }
        look.again
    }
}

impl Look<'_> {
    fn again_in(&mut self, wait: Duration) {
        self.again = Some(self.again.map_or(wait, |again| again.min(wait)));
    }

    fn namespace(&self) -> String {
        self.bundle.metadata.namespace.clone().unwrap_or_default()
    }

    /// `None` if the Bundle is gone.
    async fn standing(&mut self) -> Result<Option<Standing>, Stop> {
        if self.bundle.metadata.deletion_timestamp.is_some() {
            return self.finalize().await;
        }
        self.keep_finalizer().await?;
        if self.bundle.spec.suspend {
            self.session.subscriptions.clear();
            return Ok(Some(Standing::Suspended));
        }
        let cluster = self.account().await?;
        self.subscribe(&cluster).await?;
        let sources = self.sources()?;
        let versions: String = sources
            .iter()
            .map(|source| format!("/{}", source.metadata.resource_version.as_deref().unwrap_or_default()))
            .collect();
        let revision = format!("{}-{}", self.bundle.metadata.generation.unwrap_or_default(), digest(&versions));

        let is_new = revision != self.status.applied_revision;
        let find = |name: &str| self.shared.context.caches.bundles.get_in(&self.namespace(), name);
        if let Some(hold) = status::dependency_hold(&self.bundle, &find).filter(|_| is_new) {
            return Ok(Some(hold));
        }
        self.session.setback.take_if(|setback| setback.revision != revision);
        let due = match &self.session.setback {
            Some(setback) => setback.retry_at.is_some_and(|at| at <= Instant::now()),
            None => is_new || self.has_changed_object(),
        };
        if due {
            // Deleting an account must stop its Bundles, although its bindings would still let them through.
            self.require_account().await?;
            self.run(&cluster, &sources, revision).await?;
        }
        for at in
            [self.session.setback.as_ref().and_then(|setback| setback.retry_at), self.session.fights.next_truce_end()]
                .into_iter()
                .flatten()
        {
            self.again_in(at.saturating_duration_since(Instant::now()));
        }
        let judged = self.judge(&cluster).await;
        match &self.session.setback {
            Some(setback) => Ok(Some(setback.standing.clone())),
            // What the run did must be written down, even if its verdicts have to wait for a new watch.
            None if due && matches!(judged, Err(Stop::Loading)) => Ok(Some(applying())),
            None => judged.map(|()| Some(status::by_verdicts(&self.status))),
        }
    }

    async fn run(&mut self, cluster: &Cluster, sources: &[Arc<Seen>], revision: String) -> Result<(), Stop> {
        let (bundle, shared, set) = (self.bundle.clone(), self.shared, SetId::of_bundle(&self.bundle));
        let sources: Vec<Value> = sources.iter().map(|source| source.object()).collect();
        let truces = self.session.fights.truces();
        let options = Options {
            prune: bundle.spec.prune,
            take_over: false,
            keep_going: false,
            may_be_empty: !bundle.spec.observe.is_empty(),
            // etcd takes 1.5 MiB, of which the spec has its share.
            inventory_bytes: INVENTORY_BYTES
                .min(1_300_000usize.saturating_sub(serde_json::json!(bundle.spec).to_string().len())),
            repairs: &|key| bundle.spec.drift == Drift::Repair && !truces.contains(key),
        };
        let engine = Engine { cluster, directory: &shared.directory, set: &set, dry_run: false };
        let inventory = self.inventory_for_run();
        let Outcome { inventory, records, problems } =
            engine.run(sources::manifests(&bundle, &sources), &inventory, &options, self).await;

        status::run_notices(&bundle, &records).into_iter().for_each(|notice| shared.context.recorder.record(notice));
        self.status.inventory = inventory;
        self.session.examined.clear();
        let last_wait = self.session.setback.take().map(|setback| setback.wait);
        if problems.is_empty() {
            self.status.applied_revision = revision;
        } else {
            // The right to impersonate, or a kind, may be what has gone.
            self.session.cluster = None;
            let _ = shared.directory.fresh().await;
            let in_input = problems.iter().any(|problem| problem.in_input);
            let wait = last_wait.map_or(FIRST_RETRY, |wait| (wait * 2).min(LONGEST_RETRY));
            let message = problems.iter().map(|problem| problem.message.as_str()).collect::<Vec<_>>().join("\n");
            let standing = Standing::Stalled(if in_input { "InvalidManifests" } else { "ApplyFailed" }, message);
            self.session.setback =
                Some(Setback { revision, standing, wait, retry_at: (!in_input).then(|| Instant::now() + wait) });
        }

        self.subscribe(cluster).await?;
        for record in records {
            if let Action::Repaired(drift) = &record.action {
                shared.context.bundle_metrics.repairs.inc();
                if let Some(wait) = self.session.fights.note_repair(&record.key) {
                    let message = format!(
                        "{}: {drift} again and again; the next repair waits {}s. Take the field out of one of the two",
                        record.key,
                        wait.as_secs()
                    );
                    shared.context.recorder.record(Notice::warning(
                        vec![kube::Resource::object_ref(&*bundle, &())],
                        "Fighting",
                        message,
                    ));
                }
            }
            self.note_examined(record);
        }
        Ok(())
    }

    async fn report(&mut self, standing: &Standing) -> Result<(), ApiError> {
        let status = status::with_conditions(&self.bundle, self.status.clone(), standing, jiff::Timestamp::now());
        if self.bundle.status.as_ref() == Some(&status) {
            return Ok(());
        }
        let mut notice = status::standing_notice(&self.bundle, standing);
        // Whatever else has changed, this controller is the only writer of the inventory, and it must not be lost.
        let mut written = self.write_status(&self.bundle, &status).await;
        if written.as_ref().is_err_and(|error| error.code() == 409) {
            let current = self.shared.context.cluster.get::<Bundle>(&Target::of(&*self.bundle)).await?;
            if let Some(current) = current.filter(|current| {
                current.metadata.uid == self.bundle.metadata.uid && current.status == self.bundle.status
            }) {
                written = self.write_status(&current, &status).await;
            }
        }
        let written = written?;
        // An inventory is only ever applied from the spec that this look began with.
        if written.metadata.generation == self.bundle.metadata.generation {
            self.bundle = Arc::new(written.clone());
        }
        self.shared.context.caches.bundles.remember(written);
        if let (Some(notice), Standing::Stalled(status::OBJECT_FAILED, _)) = (&mut notice, standing) {
            notice.message += &self.deepest_cause().await.unwrap_or_default();
        }
        notice.into_iter().for_each(|notice| self.shared.context.recorder.record(notice));
        Ok(())
    }

    async fn write_status(&self, seen: &Bundle, status: &BundleStatus) -> Result<Bundle, ApiError> {
        self.shared
            .context
            .cluster
            .swap_status(&Target::of(seen), seen.metadata.resource_version.as_deref(), status)
            .await
    }
}

fn applying() -> Standing {
    Standing::Reconciling("Applying", "applying its objects".into())
}

impl Keeper for Look<'_> {
    async fn keep(&mut self, inventory: &[Entry]) -> Result<(), ApiError> {
        let before = std::mem::replace(&mut self.status.inventory, inventory.into());
        let written = self.report(&applying()).await;
        if written.is_err() {
            self.status.inventory = before;
        }
        written
    }
}
