//! Finds the cluster as kubectl does: `--kubeconfig`, then `KUBECONFIG` or the home folder, then the pod's account.

mod credentials;
mod error;
pub mod identity;
mod kubeconfig;
mod kubeconfig_file;
mod oidc;
mod plugin;
mod transport;

use std::path::PathBuf;

pub use self::error::ConnectError;
use self::kubeconfig::Selected;
use super::client::Cluster;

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
    let listed = std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty());
    let named = kubeconfig.is_some() || context.is_some() || listed.is_some();
    let paths = match (kubeconfig, listed) {
        (Some(path), _) => vec![path],
        (None, Some(list)) => std::env::split_paths(&list).collect(),
        (None, None) => Vec::from_iter(std::env::home_dir().map(|home| home.join(".kube/config"))),
    };
    let mut selected = match kubeconfig::read(&paths) {
        Ok(files) => kubeconfig::select(files, context.as_deref())?,
        // A kubeconfig that was asked for and is broken must not fall back to another cluster.
        Err(error) if named => return Err(error.into()),
        Err(error) => Selected::in_cluster().ok_or(error)?,
    };
    if let Some(Impersonation { user, groups }) = impersonation {
        (selected.user.impersonate, selected.user.impersonate_groups) = (Some(user), Some(groups));
    }
    Ok(Cluster::new(transport::client(selected).await?))
}
