//! Finds the cluster as kubectl does: `--kubeconfig`, then `KUBECONFIG` or the home folder, then the pod's account.

use std::path::PathBuf;

use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};

use super::client::Cluster;
use crate::text::causes;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConnectError(String);

/// Whom to act as, in place of the kubeconfig's user.
pub struct Impersonation {
    pub user: String,
    pub groups: Vec<String>,
}

pub async fn connect(
    kubeconfig: Option<PathBuf>,
    context: Option<String>,
    impersonation: Option<Impersonation>,
) -> Result<Cluster, ConnectError> {
    let unusable = |error: &dyn std::error::Error| {
        ConnectError(format!("no usable kubeconfig: {}; check --kubeconfig, --context and KUBECONFIG", causes(error)))
    };
    let named = kubeconfig.is_some() || context.is_some() || std::env::var("KUBECONFIG").is_ok_and(|v| !v.is_empty());
    let mut config = match kubeconfig.map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
        Ok(file) => {
            let options = KubeConfigOptions { context, ..KubeConfigOptions::default() };
            Config::from_custom_kubeconfig(file, &options).await.map_err(|error| unusable(&error))?
        }
        // A kubeconfig that was asked for and is broken must not fall back to another cluster.
        Err(error) if named => return Err(unusable(&error)),
        Err(error) => Config::incluster().map_err(|_| unusable(&error))?,
    };
    if let Some(Impersonation { user, groups }) = impersonation {
        (config.auth_info.impersonate, config.auth_info.impersonate_groups) = (Some(user), Some(groups));
    }
    // kube would silently retry a 429 for minutes, and a budget's refusal is a 429.
    config.default_retry = false;
    Ok(Cluster::new(Client::try_from(config).map_err(|error| unusable(&error))?))
}
