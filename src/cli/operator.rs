//! `keelson operator`.

use std::time::Duration;

use super::{Access, Failure, LogOptions};
use crate::{
    api::values::parse_duration,
    cluster::http::Origin,
    operator::{self, admission::WebhookOptions, server::Listen},
};

#[derive(clap::Args)]
pub struct Options {
    /// Which controller to run
    controller: Controller,
    /// Serve /metrics, /healthz and /readyz on HOST:PORT or :PORT
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// How long a standby waits for a silent leader, in whole seconds
    #[arg(long, default_value = "15s", value_name = "DURATION", value_parser = whole_seconds)]
    lease_duration: Duration,
    /// For admission: serve the webhook on HOST:PORT or :PORT
    #[arg(long, default_value = ":9443", value_name = "ADDR")]
    webhook_listen: Listen,
    /// For admission: register this https URL, instead of the Service
    #[arg(long, value_name = "URL", value_parser = webhook_url)]
    webhook_url: Option<String>,
    /// For admission: how often its certificate authority and its secret path change
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = whole_seconds)]
    rotate_after: Duration,
    #[command(flatten)]
    logs: LogOptions,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Controller {
    /// Drains and reboots nodes
    Reboot,
    /// Applies Bundles and keeps them so
    Bundle,
    /// Gives Services a load balancer
    Cloud,
    /// Runs admission steps in their declared order
    Admission,
}

fn webhook_url(text: &str) -> Result<String, &'static str> {
    let is_usable = text.starts_with("https://") && Origin::of(text).is_some() && !text.contains(['?', '#']);
    is_usable.then(|| text.into()).ok_or("write it as https://HOST:PORT")
}

fn whole_seconds(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text)?;
    let whole = duration.subsec_nanos() == 0 && duration.as_secs() >= 2;
    whole.then_some(duration).ok_or_else(|| "it must be whole seconds, and at least 2s".into())
}

pub async fn run(
    access: &Access,
    Options { controller, listen, lease_duration, webhook_listen, webhook_url, rotate_after, logs }: Options,
) -> Result<(), Failure> {
    logs.init();
    let cluster = access.connect().await?;
    let options = operator::Options { namespace: access.operator_namespace().into(), listen, lease_duration };
    match controller {
        Controller::Reboot => operator::reboot::run(&cluster, &options).await?,
        Controller::Bundle => operator::bundle::run(&cluster, &options).await?,
        Controller::Admission => {
            let webhook = WebhookOptions { listen: webhook_listen, url: webhook_url, rotate_after };
            operator::admission::run(&cluster, &options, webhook).await?;
        }
        Controller::Cloud => operator::cloud::run(&cluster, &options).await?,
    }
    Ok(())
}
