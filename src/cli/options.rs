//! Flags that several commands share.

use std::path::PathBuf;

use clap::Args;
use keelson_api as api;
use tracing::level_filters::LevelFilter;

use super::error::CliError;
use crate::{
    cluster::{
        Cluster,
        connect::{Impersonation, connect},
    },
    operator::logs,
};

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterOptions {
    /// The kubeconfig to use instead of KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
    /// The namespace; for commands about nodes and for `doctor`, the one that Keelson runs in
    #[arg(short, long, global = true)]
    pub namespace: Option<String>,
    /// The user to act as, such as system:serviceaccount:NAMESPACE:NAME
    #[arg(long = "as", global = true, value_name = "USER")]
    pub as_user: Option<String>,
    /// A group to act as. It can be repeated
    #[arg(long, global = true, value_name = "GROUP", requires = "as_user")]
    pub as_group: Vec<String>,
}

impl ClusterOptions {
    pub async fn connect(&self) -> Result<Cluster, CliError> {
        let impersonation = self.as_user.clone().map(|user| Impersonation { user, groups: self.as_group.clone() });
        Ok(connect(self.kubeconfig.clone(), self.context.clone(), impersonation).await?)
    }

    pub fn namespace<'a>(&'a self, cluster: &'a Cluster) -> &'a str {
        self.namespace.as_deref().filter(|namespace| !namespace.is_empty()).unwrap_or(cluster.namespace())
    }

    /// The one that -n names.
    pub fn named_namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    pub fn operator_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or(api::NAMESPACE)
    }
}

#[derive(Args)]
pub struct LogOptions {
    /// How log lines are written
    #[arg(long, value_enum, default_value = "plain")]
    log_format: logs::LogFormat,
    /// error, warn, info or debug
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
}

impl LogOptions {
    pub fn init(&self) -> Result<(), CliError> {
        logs::init(self.log_format, self.log_level).map_err(|error| CliError::Usage(error.to_string()))
    }
}

/// RFC 3339, or a date in UTC.
pub fn parse_time(text: &str) -> Option<jiff::Timestamp> {
    text.parse().or_else(|_| format!("{text}T00:00:00Z").parse()).ok()
}
