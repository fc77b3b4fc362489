//! The way out: removes the registration and releases every hold. It needs no controller.

use k8s_openapi::api::core::v1::Secret;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{NAME, authority::SECRET, controller::registration_target, holds};
use crate::{
    api::marks,
    cluster::{ApiError, Cluster, Target},
    json::text,
};

/// A release can lose a race with an initializer, or meet the registration that the API server still remembers.
const ATTEMPTS: usize = 10;
const BETWEEN_ATTEMPTS: std::time::Duration = std::time::Duration::from_millis(200);

/// Says what it does, or with `dry_run` what it would.
pub async fn run(
    cluster: &Cluster,
    namespace: &str,
    is_running: bool,
    dry_run: bool,
    say: impl Fn(String),
) -> Result<(), ApiError> {
    let said = |would: &'static str, did: &'static str| if dry_run { would } else { did };
    let secret = Target::all::<Secret>().within(namespace).named(SECRET);
    if is_running && cluster.get::<IgnoredAny>(&secret).await?.is_some() {
        if !dry_run {
            cluster.merge::<IgnoredAny>(&secret, json!({"metadata": {"annotations": {marks::PAUSED: "true"}}})).await?;
        }
        let resume = format!("kubectl -n {namespace} annotate secret {SECRET} {}-", marks::PAUSED);
        say(format!(
            "{} admission, because its controller is running; `{resume}` undoes that",
            said("would pause", "paused")
        ));
    }
    if cluster.get::<IgnoredAny>(&registration_target()).await?.is_some() {
        if !dry_run {
            cluster.delete(&registration_target(), json!({})).await?;
        }
        say(format!("mutatingwebhookconfiguration/{NAME}: {}", said("would remove", "removed")));
    }
    let mut outcome = Ok(());
    for (kind, all) in holds::targets() {
        for attempt in 1..=ATTEMPTS {
            let mut is_unfinished = false;
            for mut object in cluster.list::<Value>(&all).await? {
                object["kind"] = json!(kind);
                let (metadata, mut patch) = (&object["metadata"], holds::release(&object));
                patch["metadata"]["resourceVersion"] = metadata["resourceVersion"].clone();
                let target = Target { labels: None, ..all.clone() }
                    .within(text(&metadata["namespace"]))
                    .named(text(&metadata["name"]));
                match if dry_run { Ok(IgnoredAny) } else { cluster.merge(&target, patch).await } {
                    Ok(IgnoredAny) => say(format!(
                        "{kind} {}/{}: {}",
                        text(&metadata["namespace"]),
                        text(&metadata["name"]),
                        said("would release", "released")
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
