//! Keeps the manifests of a revision in a Secret, since they may hold Secrets themselves.

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_api::{marks, revision::Revision};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{
    concurrency::offload,
    set_id::{SetId, new_salt},
};
use crate::{
    cluster::{ApiError, Cluster, client::Apply},
    json::{JsonText, text},
    manifest::{Document, MOST_BYTES, Manifests, SourceLocation},
};

const SECRET_TYPE: &str = "keelson.dev/revision";
const KEY: &str = "manifests.json.zlib";
/// The API server's limit on a Secret.
const LARGEST: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RevisionError {
    #[error("its manifests do not fit in a Secret, even compressed")]
    TooLarge,
    #[error("its Secret {0} has been deleted")]
    Deleted(String),
    #[error("its Secret {0} has been altered")]
    Altered(String),
    #[error(transparent)]
    Api(#[from] ApiError),
}

pub struct RevisionContent {
    pub documents: Vec<Document>,
    /// Kept on the Secret, where only those who may read the values can see it.
    pub secrets_digest: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct KeptManifests {
    /// The checksum is public, and must not let anybody test a guess of a Secret's values.
    salt: String,
    documents: Vec<KeptDocument>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct KeptDocument {
    source: String,
    line: usize,
    confidential: bool,
    api_version: String,
    kind: String,
    object: JsonText,
}

fn checksum(encoded: &str) -> String {
    crate::text::digest(encoded, 32)
}

fn pack(documents: Vec<Document>) -> Result<String, RevisionError> {
    let kept = |Document { origin, api_version, kind, object, confidential }| KeptDocument {
        source: origin.source.to_string(),
        line: origin.line,
        confidential,
        api_version,
        kind,
        object,
    };
    let json =
        serde_json::to_vec(&KeptManifests { salt: new_salt(), documents: documents.into_iter().map(kept).collect() })
            .unwrap_or_default();
    let packed = miniz_oxide::deflate::compress_to_vec_zlib(&json, 6);
    (packed.len() <= LARGEST).then(|| BASE64_STANDARD.encode(packed)).ok_or(RevisionError::TooLarge)
}

fn unpack(encoded: &str) -> Option<Manifests> {
    let json =
        miniz_oxide::inflate::decompress_to_vec_zlib_with_limit(&BASE64_STANDARD.decode(encoded).ok()?, 2 * MOST_BYTES)
            .ok()?;
    let document = |KeptDocument { source, line, confidential, api_version, kind, object }| Document {
        origin: SourceLocation { source: source.into(), line },
        api_version,
        kind,
        object,
        confidential,
    };
    let mut manifests = Manifests::default();
    manifests
        .documents
        .extend(serde_json::from_slice::<KeptManifests>(&json).ok()?.documents.into_iter().map(document));
    Some(manifests)
}

/// Returns the checksum. `owner` is a reference to what holds the inventory, so that the Secret cannot outlive the set.
pub async fn keep(
    cluster: &Cluster,
    set: &SetId,
    number: u32,
    RevisionContent { documents, secrets_digest }: RevisionContent,
    owner: Value,
) -> Result<String, RevisionError> {
    let sizes = Vec::from_iter(documents.iter().map(|document| document.object.as_str().len()));
    let (encoded, target) = (offload(sizes, move || pack(documents)).await?, set.revision_ref(number));
    let metadata = json!({"name": target.name, "labels": {marks::REVISION_OF: set.label()}, "annotations": {marks::DIGEST: secrets_digest.unwrap_or_default()}, "ownerReferences": [owner]});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "type": SECRET_TYPE, "metadata": metadata, "data": {KEY: encoded}});
    cluster.apply(&target, secret, Apply { manager: &set.manager(), force: true, dry_run: false }).await?;
    Ok(checksum(&encoded))
}

/// `None` if the revision is not kept, or cannot be read.
pub async fn secrets_digest(cluster: &Cluster, set: &SetId, revision: &Revision) -> Option<String> {
    let target = revision.not_kept.is_empty().then(|| set.revision_ref(revision.number))?;
    cluster.get::<kube::core::PartialObjectMeta>(&target).await.ok()??.metadata.annotations?.remove(marks::DIGEST)
}

pub async fn load(cluster: &Cluster, set: &SetId, revision: &Revision) -> Result<Manifests, RevisionError> {
    let target = set.revision_ref(revision.number);
    let name = || target.name.clone().unwrap_or_default();
    let secret: Value = cluster.get(&target).await?.ok_or_else(|| RevisionError::Deleted(name()))?;
    // Whoever may write Secrets must not thereby choose what is applied with somebody else's rights.
    let encoded = Some(text(&secret["data"][KEY]).to_owned()).filter(|encoded| checksum(encoded) == revision.checksum);
    let encoded = encoded.ok_or_else(|| RevisionError::Altered(name()))?;
    offload([encoded.len() * 10], move || unpack(&encoded)).await.ok_or_else(|| RevisionError::Altered(name()))
}

/// Also that of a revision with no checksum, whose run may have been cut short before it could record one.
pub async fn discard(cluster: &Cluster, set: &SetId, revision: &Revision) -> Result<(), ApiError> {
    match revision.not_kept.is_empty() {
        true => cluster.delete(&set.revision_ref(revision.number), Value::Null).await,
        false => Ok(()),
    }
}
