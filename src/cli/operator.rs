//! `keelson operator`.

use std::time::Duration;

use super::{Access, Failure, LogOptions};
use crate::{
    api::values::parse_duration,
    operator::{self, server::Listen},
};

#[derive(clap::Args)]
pub struct Options {
    /// Which controller to run
    controller: Controller,
    /// Serve /metrics, /healthz and /readyz on HOST:PORT or :PORT
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// How long a standby waits for a silent leader, in whole seconds
    #[arg(long, default_value = "15s", value_name = "DURATION", value_parser = lease_duration)]
    lease_duration: Duration,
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
}

fn lease_duration(text: &str) -> Result<Duration, String> {
    let duration = parse_duration(text)?;
    let whole = duration.subsec_nanos() == 0 && duration.as_secs() >= 2;
    whole.then_some(duration).ok_or_else(|| "it must be whole seconds, and at least 2s".into())
}

pub async fn run(
    access: &Access,
    Options { controller, listen, lease_duration, logs }: Options,
) -> Result<(), Failure> {
    logs.init();
    let cluster = access.connect().await?;
    let options = operator::Options { namespace: access.operator_namespace().into(), listen, lease_duration };
    match controller {
        Controller::Reboot => operator::reboot::run(&cluster, &options).await?,
        Controller::Bundle => operator::bundle::run(&cluster, &options).await?,
        Controller::Cloud => operator::cloud::run(&cluster, &options).await?,
    }
    Ok(())
}
