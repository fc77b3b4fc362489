//! A set's stored state, as the commands read, amend and watch it.

use std::time::Duration;

use k8s_openapi::api::core::v1::ConfigMap;

use crate::{
    bundle::{
        inventory_store::{self, ConfigMapStore},
        set_id::SetId,
        set_state::SetState,
    },
    cli::{error::CliError, output},
    cluster::{
        Cluster,
        cache::{Cache, ChangeSignal},
    },
};

/// Long enough for the lock of a writer that has died to expire.
const SHORTEST_LOCK_WAIT: Duration = Duration::from_secs(15);

pub async fn existing(cluster: &Cluster, set: &SetId) -> Result<SetState, CliError> {
    let store = ConfigMapStore::read(cluster, set).await?;
    match store.exists().await {
        true => Ok(store.state),
        false => Err(CliError::Failed(format!(
            "there is no set {} in namespace {1}; see `keelson sets -n {1}`",
            set.name, set.namespace
        ))),
    }
}

pub async fn unlocked<'a>(
    cluster: &'a Cluster,
    set: &SetId,
    timeout: Duration,
) -> Result<ConfigMapStore<'a>, CliError> {
    let mut has_said = false;
    let on_wait = |_: &SetState| {
        if !std::mem::replace(&mut has_said, true) {
            output::note(&format!(
                "waiting for another apply of {} to finish writing; if it was killed, this takes 10 s",
                set.name
            ));
        }
    };
    let read =
        tokio::time::timeout(timeout.max(SHORTEST_LOCK_WAIT), ConfigMapStore::read_unlocked(cluster, set, on_wait))
            .await;
    Ok(read
        .map_err(|_| CliError::Failed("timed out while another apply was writing the set; run this again".into()))??)
}

/// Fails unless the operation with this id is still the set's latest.
pub fn require_current(state: &SetState, id: &str) -> Result<(), CliError> {
    if state.progress_id() == id {
        return Ok(());
    }
    Err(CliError::Superseded(match state.revision().filter(|_| !state.is_being_deleted()) {
        None => "a deletion of the set".into(),
        Some(revision) => {
            let what = revision.restores.map(|number| format!(", a rollback to revision {number}")).unwrap_or_default();
            let who = if revision.applied_by.is_empty() { "somebody" } else { &revision.applied_by };
            let when = revision.started_at.as_ref().map(|time| format!(" at {}", time.0)).unwrap_or_default();
            format!("revision {}{what}, which {who} applied{when}", revision.number)
        }
    }))
}

/// Changes the state of the operation with this id, and returns the result.
pub async fn amend(
    cluster: &Cluster,
    set: &SetId,
    id: &str,
    timeout: Duration,
    amend: impl Fn(&mut SetState),
) -> Result<SetState, CliError> {
    let mut retries = 0..5;
    loop {
        let store = unlocked(cluster, set, timeout).await?;
        require_current(&store.state, id)?;
        let mut state = store.state.clone();
        amend(&mut state);
        match store.close(&state).await {
            Err(error) if error.is_conflict() && retries.next().is_some() => {}
            closed => return Ok(closed.map(|()| state)?),
        }
    }
}

/// Watches until `decide` has an answer. A set that is gone has the default state. It never ends if it may not watch.
pub async fn watch<T>(cluster: &Cluster, set: &SetId, mut decide: impl FnMut(SetState) -> Option<T>) -> T {
    let signal = ChangeSignal::default();
    let (mut changes, cache) = (signal.subscribe(), Cache::<ConfigMap>::watch(cluster, &set.inventory_ref(), &signal));
    loop {
        let _ = changes.changed().await;
        let state = cache.all().pop().map_or(Some(SetState::default()), |stored| inventory_store::parse(&stored).ok());
        if let Some(answer) = state.filter(|_| cache.is_current()).and_then(&mut decide) {
            return answer;
        }
    }
}

/// Runs a wait, which fails at once if another operation begins.
pub async fn unless_superseded<T>(
    cluster: &Cluster,
    set: &SetId,
    id: &str,
    wait: impl Future<Output = Result<T, CliError>>,
) -> Result<T, CliError> {
    tokio::select! {
        superseded = watch(cluster, set, |state| require_current(&state, id).err()) => Err(superseded),
        waited = wait => waited,
    }
}
