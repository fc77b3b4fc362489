//! `keelson agent`.

use std::{path::PathBuf, time::Duration};

use clap::builder::NonEmptyStringValueParser;
use keelson_api::values::{ValueError, parse_duration};

use super::{
    error::CliError,
    options::{ClusterOptions, LogOptions},
};
use crate::{
    agent::{self, command::CommandLine, triggers::TriggerOptions},
    operator::{self, server::Listen},
};

#[derive(clap::Args)]
pub struct AgentArgs {
    /// The name of this host's Node
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    node: String,
    /// A reboot is needed while this file exists
    #[arg(long, value_name = "FILE")]
    sentinel: Option<PathBuf>,
    /// A reboot is needed if this exits 0, and not if it exits 1. No shell runs it
    #[arg(long, value_name = "CMD")]
    sentinel_command: Option<CommandLine>,
    /// A reboot is needed once update_engine has staged an update
    #[arg(long)]
    update_engine: bool,
    /// How often the sentinel command runs, and how often the other triggers are checked again in case a change was missed
    #[arg(long, default_value = "30s", value_name = "DURATION", value_parser = interval)]
    check_interval: Duration,
    /// Reboot by this command instead of through logind. No shell runs it
    #[arg(long, value_name = "CMD")]
    reboot_command: Option<CommandLine>,
    /// Run both commands on the host, as transient systemd units, instead of beside the agent
    #[arg(long)]
    on_host: bool,
    /// Where the boot id is; it must be the one that the kubelet reports
    #[arg(long, value_name = "FILE", default_value = agent::KERNEL_BOOT_ID)]
    boot_id_file: PathBuf,
    /// Report the host's OS id, version and update group, from the host's files below this folder
    #[arg(long, value_name = "DIR")]
    os_root: Option<PathBuf>,
    /// Also serve kured's gauge, kured_reboot_required
    #[arg(long, requires = "listen")]
    kured_metric: bool,
    /// Serve /metrics, /healthz and /readyz on HOST:PORT or :PORT
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    #[command(flatten)]
    logs: LogOptions,
}

#[derive(Debug, thiserror::Error)]
enum CheckIntervalError {
    #[error(transparent)]
    Syntax(#[from] ValueError),
    #[error("it must be at least 100ms")]
    TooShort,
}

fn interval(text: &str) -> Result<Duration, CheckIntervalError> {
    Some(parse_duration(text)?).filter(|interval| interval.as_millis() >= 100).ok_or(CheckIntervalError::TooShort)
}

pub async fn run(cluster_options: &ClusterOptions, options: AgentArgs) -> Result<(), CliError> {
    options.logs.init()?;
    // Entered for the whole process, which has one thread, so that the lines of spawned tasks name the node too.
    let _span = tracing::info_span!("agent", node = options.node).entered();
    let AgentArgs { node, sentinel, sentinel_command, update_engine, reboot_command, boot_id_file, .. } = options;
    if sentinel.is_none() && sentinel_command.is_none() && !update_engine {
        tracing::warn!("no trigger is set, so this node reboots only on request; see --sentinel");
    }
    let [sentinel_command, reboot_command] =
        [sentinel_command, reboot_command].map(|command| Some(command?.on_host(options.on_host)));
    let triggers =
        TriggerOptions { sentinel, command: sentinel_command, update_engine, interval: options.check_interval };
    let agent = agent::AgentOptions {
        node,
        triggers,
        reboot_command,
        boot_id_file,
        os_root: options.os_root,
        has_kured_metric: options.kured_metric,
    };
    Ok(operator::agent::run(&cluster_options.connect().await?, agent, options.listen.as_ref()).await?)
}
