//! Asks the API server what this account may do, so that a missing right shows before it matters.

use futures::future::try_join_all;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
    SubjectAccessReviewSpec,
};

use super::{client::Cluster, error::ApiError, resource_ref::ResourceRef};
use crate::text::some_of;

#[derive(Clone, Debug)]
pub struct Right {
    pub verb: &'static str,
    pub target: ResourceRef,
}

pub fn rights(verbs: &[&'static str], target: &ResourceRef) -> Vec<Right> {
    verbs.iter().map(|verb| Right { verb, target: target.clone() }).collect()
}

/// The caller's name, as the API server knows it. Empty if it has none.
pub async fn username(cluster: &Cluster) -> Result<String, ApiError> {
    let review = SelfSubjectReview::default();
    let answer: SelfSubjectReview = cluster.create(&ResourceRef::of(&review), &review).await?;
    Ok(answer.status.and_then(|status| status.user_info?.username).unwrap_or_default())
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
    let resource_attributes = Some(ResourceAttributes {
        verb: Some((*verb).into()),
        group: Some(target.group.clone()),
        resource: Some(target.plural.clone()),
        subresource: target.subresource.map(String::from),
        namespace: target.namespace.clone(),
        name: target.name.clone(),
        ..Default::default()
    });
    let status = match account {
        Some((namespace, name)) => {
            let groups =
                ["system:authenticated", "system:serviceaccounts", &format!("system:serviceaccounts:{namespace}")];
            let spec = SubjectAccessReviewSpec {
                user: Some(format!("system:serviceaccount:{namespace}:{name}")),
                groups: Some(groups.map(String::from).into()),
                resource_attributes,
                ..Default::default()
            };
            let review = SubjectAccessReview { spec, ..Default::default() };
            cluster.create::<SubjectAccessReview>(&ResourceRef::of(&review), &review).await?.status
        }
        None => {
            let spec = SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
            let review = SelfSubjectAccessReview { spec, ..Default::default() };
            cluster.create::<SelfSubjectAccessReview>(&ResourceRef::of(&review), &review).await?.status
        }
    };
    Ok(status.is_some_and(|status| status.allowed))
}
