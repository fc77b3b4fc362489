//! Acting as a Bundle's account, which the controller may do only where a namespace has allowed it.

use std::time::Duration;

use k8s_openapi::api::{authentication::v1::SelfSubjectReview, core::v1::ServiceAccount};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Look, Standing, Stop};
use crate::cluster::{Cluster, Target};

/// Neither accounts nor bindings are watched: that would need the right to list them in every namespace.
const RECHECK: Duration = Duration::from_secs(3);

impl Look<'_> {
    pub(super) async fn account(&mut self) -> Result<Cluster, Stop> {
        if let Some(cluster) = &self.session.cluster {
            return Ok(cluster.clone());
        }
        let (context, namespace, name) = (self.shared.context, self.namespace(), self.session.account.clone());
        self.require_account().await?;
        let cluster = context.cluster.impersonating(&namespace, &name).ok_or(Stop::Loading)?;
        match cluster.create::<IgnoredAny>(&Target::all::<SelfSubjectReview>(), &json!({})).await {
            Ok(_) => Ok(self.session.cluster.insert(cluster).clone()),
            Err(error) if error.code() == 403 => {
                let remedy = format!(
                    "kubectl create rolebinding keelson-bundle-impersonator -n {namespace} \
                     --clusterrole=keelson-bundle-impersonator --serviceaccount={}:keelson-bundle",
                    context.namespace
                );
                Err(self.without_account(
                    "ImpersonationForbidden",
                    format!("Keelson may not impersonate accounts in {namespace}; allow it with `{remedy}`"),
                ))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// The API server lets anyone who may impersonate be an account that does not exist.
    pub(super) async fn require_account(&mut self) -> Result<(), Stop> {
        let (namespace, name) = (self.namespace(), &self.session.account);
        if self
            .shared
            .context
            .cluster
            .get::<IgnoredAny>(&Target::all::<ServiceAccount>().within(&namespace).named(name))
            .await?
            .is_some()
        {
            return Ok(());
        }
        let remedy = format!("kubectl create serviceaccount {name} -n {namespace}");
        Err(self.without_account(
            "AccountNotFound",
            format!("service account {name} does not exist; create it with `{remedy}`"),
        ))
    }

    fn without_account(&mut self, reason: &'static str, message: String) -> Stop {
        self.session.cluster = None;
        self.session.subscriptions.clear();
        self.again_in(RECHECK);
        Stop::Standing(Standing::Stalled(reason, message))
    }
}
