//! Asks the API server what this account may do, so that a missing right shows before it matters.

use futures::future::try_join_all;
use k8s_openapi::api::authorization::v1::{SelfSubjectAccessReview, SubjectAccessReview};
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
    let (missing, remedy) =
        (missing(cluster, None, rights).await?, "restore its roles with `kubectl apply -k deploy/`");
    Ok((!missing.is_empty()).then(|| format!("the operator's account is forbidden to {}; {remedy}", some_of(missing))))
}

/// Of the caller, or of the service account with this namespace and name.
pub async fn missing(
    cluster: &Cluster,
    account: Option<(&str, &str)>,
    rights: &[Right],
) -> Result<Vec<String>, ApiError> {
    let mut missing = Vec::new();
    for batch in rights.chunks(4) {
        let answers = try_join_all(batch.iter().map(|right| is_allowed(cluster, account, right))).await?;
        let refused = batch.iter().zip(answers).filter(|(_, allowed)| !allowed);
        missing.extend(refused.map(|(right, _)| format!("{} {}", right.verb, right.target)));
    }
    Ok(missing)
}

async fn is_allowed(
    cluster: &Cluster,
    account: Option<(&str, &str)>,
    Right { verb, target }: &Right,
) -> Result<bool, ApiError> {
    let mut review = json!({"spec": {"resourceAttributes": {
        "verb": verb,
        "group": target.group,
        "resource": target.plural,
        "subresource": target.subresource,
        "namespace": target.namespace,
        "name": target.name,
    }}});
    if let Some((namespace, name)) = account {
        review["spec"]["user"] = format!("system:serviceaccount:{namespace}:{name}").into();
        review["spec"]["groups"] =
            json!(["system:authenticated", "system:serviceaccounts", format!("system:serviceaccounts:{namespace}")]);
    }
    let reviews =
        if account.is_some() { Target::all::<SubjectAccessReview>() } else { Target::all::<SelfSubjectAccessReview>() };
    let answer: Value = cluster.create(&reviews, &review).await?;
    Ok(answer["status"]["allowed"] == true)
}
