//! Asks the API server what this account may do, so that a missing right shows before it matters.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::SelfSubjectAccessReview;
use serde_json::{Value, json};

use super::{ApiError, Cluster, Target};
use crate::text::some_of;

#[derive(Clone, Debug)]
pub struct Right {
    pub verb: &'static str,
    pub target: Target,
}

pub fn rights(verbs: &[&'static str], target: &Target) -> Vec<Right> {
    verbs.iter().map(|verb| Right { verb, target: target.clone() }).collect()
}

/// One sentence for all the rights that are missing, with the remedy.
pub async fn lacking(cluster: &Cluster, rights: &[Right]) -> Result<Option<String>, ApiError> {
    let mut missing = Vec::new();
    for batch in rights.chunks(4) {
        let answers = try_join_all(batch.iter().map(|right| is_allowed(cluster, right))).await?;
        let refused = batch.iter().zip(answers).filter(|(_, allowed)| !allowed);
        missing.extend(refused.map(|(right, _)| format!("{} {}", right.verb, right.target)));
    }
    let remedy = "restore its roles with `kubectl apply -k deploy/`";
    Ok((!missing.is_empty()).then(|| format!("the operator's account is forbidden to {}; {remedy}", some_of(missing))))
}

async fn is_allowed(cluster: &Cluster, Right { verb, target }: &Right) -> Result<bool, ApiError> {
    let review = json!({"spec": {"resourceAttributes": {
        "verb": verb,
        "group": target.group,
        "resource": target.plural,
        "subresource": target.subresource,
        "namespace": target.namespace,
        "name": target.name,
    }}});
    let answer: Value = cluster.create(&Target::all::<SelfSubjectAccessReview>(), &review).await?;
    Ok(answer["status"]["allowed"] == true)
}
