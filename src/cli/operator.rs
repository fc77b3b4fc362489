//! `keelson operator`.

use std::time::Duration;

use keelson_api::values::{ValueError, parse_duration};

use super::{
    error::CliError,
    options::{ClusterOptions, LogOptions},
};
use crate::{
    http::client::Origin,
    operator::{self, WebhookOptions, server::Listen},
    surge,
};

#[derive(clap::Args)]
pub struct OperatorArgs {
    /// Which controller to run
    controller: Controller,
    /// Serve /metrics, /healthz and /readyz on HOST:PORT or :PORT
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// How long the leader may fail to renew its Lease before a standby takes over, in whole seconds
    #[arg(long, default_value = "15s", value_name = "DURATION", value_parser = whole_seconds)]
    lease_duration: Duration,
    /// For admission and surge: serve the webhook on HOST:PORT or :PORT
    #[arg(long, default_value = ":9443", value_name = "ADDR")]
    webhook_listen: Listen,
    /// For admission and surge: register this https URL, instead of the Service
    #[arg(long, value_name = "URL", value_parser = webhook_url)]
    webhook_url: Option<String>,
    /// For admission and surge: how often its certificate authority and its secret path change
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = whole_seconds)]
    rotate_after: Duration,
    /// For surge: the longest that an eviction waits for its pod's replacement, in whole seconds
    #[arg(long, default_value = surge::DEFAULT_TIMEOUT, value_name = "DURATION", value_parser = whole_seconds)]
    timeout: Duration,
    #[command(flatten)]
    logs: LogOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Controller {
    /// Drains and reboots nodes
    Reboot,
    /// Applies Bundles, and repairs drift
    Bundle,
    /// Gives Services a load balancer
    Cloud,
    /// Runs admission steps in their declared order
    Admission,
    /// Starts a pod's replacement before any other tool evicts the pod
    Surge,
    /// Switches machines off and on, for repairs
    Power,
}

#[derive(Debug, thiserror::Error)]
enum OperatorFlagError {
    #[error("write it as https://HOST:PORT")]
    WebhookUrl,
    #[error(transparent)]
    Duration(#[from] ValueError),
    #[error("it must be whole seconds, and at least 2s")]
    NotWholeSeconds,
}

fn webhook_url(text: &str) -> Result<String, OperatorFlagError> {
    let is_usable = text.starts_with("https://") && Origin::of(text).is_some() && !text.contains(['?', '#']);
    is_usable.then(|| text.into()).ok_or(OperatorFlagError::WebhookUrl)
}

fn whole_seconds(text: &str) -> Result<Duration, OperatorFlagError> {
    let duration = parse_duration(text)?;
    let whole = duration.subsec_nanos() == 0 && duration.as_secs() >= 2;
    whole.then_some(duration).ok_or(OperatorFlagError::NotWholeSeconds)
}

pub async fn run(
    cluster_options: &ClusterOptions,
    OperatorArgs { controller, listen, lease_duration, webhook_listen, webhook_url, rotate_after, timeout, logs }: OperatorArgs,
) -> Result<(), CliError> {
    logs.init()?;
    let cluster = cluster_options.connect().await?;
    let options =
        operator::ControllerOptions { namespace: cluster_options.operator_namespace().into(), listen, lease_duration };
    let webhook = WebhookOptions { listen: webhook_listen, url: webhook_url, rotate_after };
    match controller {
        Controller::Reboot => operator::reboot::run(&cluster, &options).await?,
        Controller::Bundle => operator::bundle::run(&cluster, &options).await?,
        Controller::Admission => operator::admission::run(&cluster, &options, webhook).await?,
        Controller::Surge => operator::surge::run(&cluster, &options, webhook, timeout).await?,
        Controller::Power => operator::power::run(&cluster, &options).await?,
        Controller::Cloud => operator::cloud::run(&cluster, &options).await?,
    }
    Ok(())
}
