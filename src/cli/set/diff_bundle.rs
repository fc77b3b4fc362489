//! What a Bundle would do if it, or its sources, were as in some files.

use base64::{Engine as _, prelude::BASE64_STANDARD};
use keelson_api::{Bundle, bundle::Drift};
use serde_json::Value;

use crate::{
    bundle::{
        engine::{ApplyResult, Engine, RunOptions},
        set_id::SetId,
        set_state::SetState,
        sources,
    },
    cli::{error::CliError, options::ClusterOptions},
    cluster::{Cluster, discovery::DiscoveryCache},
    json::{JsonText, text},
    manifest::{Document, MOST_BYTES, Manifests},
};

fn is_bundle(document: &&Document) -> bool {
    document.kind == "Bundle" && document.api_version.starts_with("keelson.dev/")
}

pub fn in_files(manifests: &Manifests, namespace: &str) -> Vec<SetId> {
    let id = |metadata: Value| SetId {
        is_bundle: true,
        namespace: metadata["namespace"].as_str().unwrap_or(namespace).into(),
        name: text(&metadata["name"]).into(),
    };
    manifests
        .documents
        .iter()
        .filter(is_bundle)
        .map(|document| id(document.object.parsed()["metadata"].take()))
        .collect()
}

fn find<'a>(documents: impl Iterator<Item = &'a Document>, namespace: &str, name: &str) -> Option<Value> {
    let is_it = |object: &Value| {
        object["metadata"]["name"] == name && object["metadata"]["namespace"].as_str().is_none_or(|it| it == namespace)
    };
    documents.map(|document| document.object.parsed()).find(is_it)
}

/// As the API server would store it.
fn stored_form(mut source: Value) -> JsonText {
    for (key, value) in source["stringData"].take().as_object().into_iter().flatten() {
        json_patch::merge(&mut source, &serde_json::json!({"data": {key: BASE64_STANDARD.encode(text(value))}}));
    }
    JsonText::of(&source)
}

/// Files that hold neither the Bundle nor a source of it stand for all its manifests.
pub async fn preview(
    cluster_options: &ClusterOptions,
    cluster: &Cluster,
    set: &SetId,
    files: &Manifests,
) -> Result<ApplyResult, CliError> {
    let live = cluster.get::<Bundle>(&set.inventory_ref()).await?;
    let written = find(files.documents.iter().filter(is_bundle), &set.namespace, &set.name)
        .map(|bundle| serde_path_to_error::deserialize::<_, Bundle>(&bundle));
    let written = written.transpose().map_err(|why| CliError::Usage(format!("{set}: {why}")))?;
    let (mut is_in_files, mut objects) = (written.is_some(), Vec::new());
    let bundle = written.or(live.clone()).ok_or_else(|| {
        CliError::Failed(format!("{set} is neither in the cluster nor in the files; check the name and -n"))
    })?;

    // The preview needs the Bundle's rights. Whoever may write a Bundle may act as its account.
    let account = cluster
        .impersonating(&set.namespace, &bundle.spec.service_account_name)
        .filter(|_| cluster_options.as_user.is_none());
    let cluster = account.as_ref().unwrap_or(cluster);
    for source in &bundle.spec.sources {
        let (target, kind) =
            (sources::target(source, &set.namespace), if source.secret.is_some() { "Secret" } else { "ConfigMap" });
        let of_kind = files.documents.iter().filter(|document| document.kind == kind);
        let written = find(of_kind, &set.namespace, target.name.as_deref().unwrap_or_default()).map(stored_form);
        is_in_files |= written.is_some();
        objects
            .push(if written.is_some() { written } else { cluster.get(&target).await? }.ok_or(sources::label(source)));
    }
    let manifests = match is_in_files {
        true => {
            let objects: Result<Vec<_>, _> = objects.into_iter().collect();
            sources::manifests(
                &bundle,
                &objects.map_err(|source| {
                    CliError::Failed(format!("{source} is neither in the cluster nor in the files"))
                })?,
                MOST_BYTES,
            )
        }
        false => files.clone(),
    };
    let status = live.and_then(|live| live.status).unwrap_or_default();
    let state = SetState::of_bundle(&status);
    let options = RunOptions {
        prune: bundle.spec.prune,
        may_be_empty: !bundle.spec.observe.is_empty(),
        repairs: &|_| bundle.spec.drift == Drift::Repair,
        ..RunOptions::default()
    };
    let engine = Engine { cluster, discovery_cache: &DiscoveryCache::new(cluster), set, dry_run: true, guard: None };
    let mut result = engine.preview(manifests, state, &options).await;
    result.objects.retain(|object| !matches!(object.action, crate::bundle::engine::ObjectAction::Drifted(_)));
    Ok(result)
}
