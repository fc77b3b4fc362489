//! Acting as a Bundle's account, which the controller may do only where a namespace has allowed it.

use std::time::Duration;

use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::ServiceAccount};
use serde::de::IgnoredAny;
use serde_json::json;

use super::session::{EarlyExit, Reconciler};
use crate::{
    bundle::{reason::BundleReason, status::BundleState},
    cluster::{Cluster, ResourceRef},
};

/// Neither accounts nor bindings are watched: that would need the right to list them in every namespace.
const RECHECK: Duration = Duration::from_secs(3);

impl Reconciler<'_> {
    pub(super) async fn impersonate(&mut self) -> Result<Cluster, EarlyExit> {
        if let Some(cluster) = &self.session.cluster {
            return Ok(cluster.clone());
        }
        let (context, namespace, name) = (self.shared.context, self.namespace(), self.session.account.clone());
        self.require_account().await?;
        let cluster = context.cluster.impersonating(&namespace, &name).ok_or(EarlyExit::Loading)?;
        match cluster.create::<IgnoredAny>(&ResourceRef::all::<SelfSubjectReview>(), &json!({})).await {
            Ok(_) => Ok(self.session.cluster.insert(cluster).clone()),
            Err(error) if error.code() == 403 => {
                let remedy = format!(
                    "kubectl create rolebinding keelson-bundle-impersonator -n {namespace} \
                     --clusterrole=keelson-bundle-impersonator --serviceaccount={}:keelson-bundle",
                    context.namespace
                );
                Err(self.without_account(
                    BundleReason::ImpersonationForbidden,
                    format!("Keelson may not impersonate accounts in {namespace}; allow it with `{remedy}`"),
                ))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The API server lets anyone who may impersonate be an account that does not exist.
    pub(super) async fn require_account(&mut self) -> Result<(), EarlyExit> {
        let (namespace, name) = (self.namespace(), &self.session.account);
        if self
            .shared
            .context
            .cluster
            .get::<IgnoredAny>(&ResourceRef::all::<ServiceAccount>().within(&namespace).named(name))
            .await?
            .is_some()
        {
            return Ok(());
        }
        let remedy = format!("kubectl create serviceaccount {name} -n {namespace}");
        Err(self.without_account(
            BundleReason::AccountNotFound,
            format!("service account {name} does not exist; create it with `{remedy}`"),
        ))
    }

    fn without_account(&mut self, reason: BundleReason, message: String) -> EarlyExit {
        self.session.cluster = None;
        self.session.subscriptions.clear();
        self.requeue_after(RECHECK);
        EarlyExit::Report(BundleState::Stalled(reason, message))
    }
}
