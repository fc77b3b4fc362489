//! `keelson wait set/NAME` and `keelson why set/NAME`.

use futures::{StreamExt, TryStreamExt};
use keelson_api::{inventory::Entry, marks, revision::RevisionState};

use super::stored;
use crate::{
    bundle::{set_id::SetId, set_state::SetState},
    cli::{
        cause,
        error::CliError,
        output,
        waiter::{AwaitedObject, WaitTimeout, Waiter},
    },
    cluster::{Cluster, discovery::Discovery, root_cause::Tracer},
    readiness::State,
    text::counted,
};

fn is_written(state: &SetState) -> bool {
    state.progress.as_ref().is_none_or(|progress| progress.written)
}

fn describe(set: &SetId, state: &SetState) -> String {
    match state.revision() {
        _ if state.is_being_deleted() => format!("set/{} is being deleted", set.name),
        None => format!("set/{}", set.name),
        Some(revision) if revision.state == RevisionState::Failed => {
            format!("revision {} of set/{} failed: {}", revision.number, set.name, revision.message)
        }
        Some(revision) if !is_written(state) => format!(
            "revision {} of set/{} is not fully applied; if no apply is running, run it again",
            revision.number, set.name
        ),
        Some(revision) => format!("set/{} is at revision {}", set.name, revision.number),
    }
}

/// Without the Jobs that their TTL has removed, unless they failed.
async fn read_objects<'a>(
    cluster: &Cluster,
    discovery: &Discovery,
    set: &SetId,
    entries: impl Iterator<Item = &'a Entry>,
) -> Result<Vec<AwaitedObject>, CliError> {
    let read = async |entry: &Entry| {
        let key = entry.key();
        let kind = discovery
            .find(&entry.api_version, &entry.kind)
            .or_else(|why| discovery.any_version(&key.group, &key.kind)?.ok_or(why));
        let kind = kind.map_err(|why| CliError::Failed(format!("{key}: {why}")))?.clone();
        let collection = kind.within(&key.namespace);
        let object = cluster.get(&collection.clone().named(&key.name)).await?;
        let is_expected =
            object.is_some() || !(entry.hook || (entry.expires_from.is_some() && entry.state != Some(State::Failed)));
        let watch = collection.labelled(&format!("{}={}", marks::SET, set.label()));
        Ok::<_, CliError>(is_expected.then_some(AwaitedObject { key, kind, watch, object }))
    };
    let objects: Vec<_> = futures::stream::iter(entries.map(read)).buffered(16).try_collect().await?;
    Ok(objects.into_iter().flatten().collect())
}

pub async fn wait(
    waiter: &Waiter<'_>,
    discovery: &Discovery,
    set: &SetId,
    limit: &WaitTimeout,
) -> Result<(), CliError> {
    let (cluster, mut state) = (waiter.cluster, stored::existing(waiter.cluster, set).await?);
    let id = state.progress_id().to_owned();
    let has_stopped = |state: &SetState| {
        is_written(state)
            || state.is_being_deleted()
            || state.revision().is_some_and(|it| it.state == RevisionState::Failed)
    };
    if !has_stopped(&state) {
        let written =
            stored::watch(cluster, set, |state| (has_stopped(&state) || state.progress_id() != id).then_some(state));
        state = tokio::time::timeout_at(limit.deadline(), written)
            .await
            .map_err(|_| CliError::Failed(format!("timed out: {}", describe(set, &state))))?;
        stored::require_current(&state, &id)?;
    }
    if !is_written(&state) || state.is_being_deleted() {
        return Err(CliError::Failed(describe(set, &state)));
    }
    let mut objects =
        read_objects(cluster, discovery, set, state.inventory.iter().filter(|entry| entry.counts_toward_ready()))
            .await?;
    stored::unless_superseded(
        cluster,
        set,
        &id,
        Waiter { accepts_suspended: true, ..*waiter }.wait(&mut objects, limit),
    )
    .await?;
    // The objects may have been those of a later revision, which the watch had yet to show.
    stored::require_current(&stored::existing(cluster, set).await?, &id)
}

pub async fn why(tracer: &Tracer<'_>, set: &SetId) -> Result<(), CliError> {
    let state = stored::existing(tracer.cluster, set).await?;
    output::print(describe(set, &state));
    let entries =
        state.inventory.iter().filter(|entry| entry.counts_toward_ready() || (entry.hook && !is_written(&state)));
    let (objects, mut unready) = (read_objects(tracer.cluster, tracer.discovery, set, entries).await?, 0);
    for subject in &objects {
        let lines = match subject.parsed() {
            None => vec![format!("{} does not exist", subject.key)],
            Some(object) => match tracer.trace(&subject.kind, object).await {
                chain if chain.first().is_some_and(|link| link.verdict.is_as_asked()) => continue,
                chain => cause::lines(tracer.cluster, &chain).await,
            },
        };
        unready += 1;
        output::print_all(lines);
    }
    output::print(format!("{} of {} ready", objects.len() - unready, counted(objects.len(), "object")));
    let obsolete = crate::text::some_of(
        state.inventory.iter().filter(|entry| entry.obsolete).map(|entry| entry.key().to_string()),
    );
    output::print_all((!obsolete.is_empty()).then(|| format!("not pruned yet: {obsolete}")));
    Ok(())
}
