//! Removes the registration and releases every held object. It needs no controller.

use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    NAME,
    initializers::{HeldKind, HeldObject},
};
use crate::cluster::{ApiError, Cluster, meta::Meta, webhook};

/// A release can lose a race with an initializer, or meet the registration that the API server still remembers.
const ATTEMPTS: usize = 10;
const BETWEEN_ATTEMPTS: std::time::Duration = std::time::Duration::from_millis(200);

/// Prints what it does, or with `dry_run` what it would.
pub async fn run(cluster: &Cluster, namespace: &str, dry_run: bool, print: impl Fn(String)) -> Result<(), ApiError> {
    let verb = |would: &'static str, did: &'static str| if dry_run { would } else { did };
    webhook::cleanup::unregister::<MutatingWebhookConfiguration>(cluster, NAME, namespace, dry_run, &print).await?;
    let mut outcome = Ok(());
    for kind in HeldKind::ALL {
        for attempt in 1..=ATTEMPTS {
            let mut is_unfinished = false;
            for object in cluster.list::<HeldObject>(&kind.all_held()).await? {
                let (target, mut patch) = (kind.target(&object), object.release_patch(kind));
                patch["metadata"]["resourceVersion"] = json!(object.metadata.resource_version);
                match if dry_run { Ok(IgnoredAny) } else { cluster.merge(&target, patch).await } {
                    Ok(IgnoredAny) => print(format!(
                        "{} {}/{}: {}",
                        kind.name(),
                        object.namespace(),
                        object.name(),
                        verb("would release", "released")
                    )),
                    Err(_) if attempt < ATTEMPTS => is_unfinished = true,
                    Err(error) => outcome = outcome.and(Err(error)),
                }
            }
            if !is_unfinished {
                break;
            }
            tokio::time::sleep(BETWEEN_ATTEMPTS).await;
        }
    }
    outcome
}
