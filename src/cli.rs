//! The command line. Exit 0: done; 1: failed or timed out; 2: bad usage or unreadable input.

mod agent;
mod apply;
mod check;
mod cleanup;
mod delete;
mod doctor;
mod examples;
mod explain;
mod follow;
mod inputs;
mod migrate;
mod operator;
mod output;
mod pause;
mod plan;
mod release;
mod request;
mod status;
mod wait;
mod why;

use std::{path::PathBuf, process::ExitCode};

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::{
    api,
    cluster::{
        ApiError, Cluster,
        connect::{ConnectError, connect},
    },
    operator::{StartError, logs},
};

/// Keeps applications serving while the cluster changes under them.
#[derive(Parser)]
#[command(name = "keelson", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    access: Access,
}

#[derive(Subcommand)]
enum Command {
    /// Show who needs a reboot, who is next, and what blocks
    Status(status::Options),
    /// Show what a reboot would do to each pod, in what order, and until when
    Plan(plan::Options),
    /// Ask for nodes to be drained and rebooted, within their policy's budget
    Reboot(request::RebootOptions),
    /// Empty nodes, and hold them until they are released
    Drain(request::DrainOptions),
    /// Hand drained nodes back, or call off their turns
    Release(release::Options),
    /// Stop a policy from starting turns, and undo those that have not given their order
    Pause(pause::PauseOptions),
    /// Let a paused or halted policy go on
    Resume(pause::ResumeOptions),
    /// Apply a named set of manifests, and prune what has left it
    Apply(apply::ApplyOptions),
    /// Show what applying a set would change
    Diff(apply::DiffOptions),
    /// Delete a set's objects and its inventory
    Delete(delete::Options),
    /// Wait until objects of any kind are ready
    Wait(wait::Options),
    /// Say why an object is not ready
    Why(why::Options),
    /// Judge the readiness of objects in files, with no cluster
    Check(check::Options),
    /// Show which admission steps would run on objects in files, in what order and why
    Explain(explain::Options),
    /// Undo everything that Keelson has done to nodes, Services and admission, before an uninstall
    Cleanup(cleanup::Options),
    /// Check the install and the cluster, and say how to fix what is wrong
    Doctor(doctor::Options),
    /// Print the RebootPolicy that does what kured or Flatcar's update operator does now
    Migrate(migrate::Options),
    /// Print a script that completes commands in a shell
    #[command(alias = "completion")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Run a controller
    Operator(operator::Options),
    /// Run the agent for one node
    Agent(agent::Options),
}

#[derive(Args)]
#[command(next_help_heading = "Cluster")]
struct Access {
    /// The kubeconfig to use instead of KUBECONFIG or ~/.kube/config
    #[arg(long, global = true, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, global = true, value_name = "NAME")]
    context: Option<String>,
    /// The namespace; for commands about nodes and for `doctor`, the one that Keelson runs in
    #[arg(short, long, global = true)]
    namespace: Option<String>,
}

impl Access {
    async fn connect(&self) -> Result<Cluster, Failure> {
        Ok(connect(self.kubeconfig.clone(), self.context.clone()).await?)
    }

    fn namespace<'a>(&'a self, cluster: &'a Cluster) -> &'a str {
        self.namespace.as_deref().filter(|namespace| !namespace.is_empty()).unwrap_or(cluster.namespace())
    }

    fn operator_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or(api::NAMESPACE)
    }
}

#[derive(Args)]
struct LogOptions {
    /// How log lines are written
    #[arg(long, value_enum, default_value = "plain")]
    log_format: logs::Format,
    /// error, warn, info or debug
    #[arg(long, default_value = "info", value_name = "LEVEL")]
    log_level: LevelFilter,
}

impl LogOptions {
    fn init(&self) {
        logs::init(self.log_format, self.log_level);
    }
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    #[error("{0}")]
    Failed(String),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Start(#[from] StartError),
}

pub fn main() -> ExitCode {
    let matches = examples::added_to(Cli::command()).get_matches();
    let Cli { command, access } = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    drop(matches);
    // One thread is enough for all of it, and keeps an agent small.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(|error| Failure::Failed(format!("cannot start: {error}"))).and_then(|runtime| {
        let outcome = runtime.block_on(run(command, &access));
        runtime.shutdown_background();
        outcome
    });
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    output::complain(&failure.to_string());
    ExitCode::from(if matches!(failure, Failure::Usage(_) | Failure::Connect(_)) { 2 } else { 1 })
}

async fn run(command: Command, access: &Access) -> Result<(), Failure> {
    match command {
        Command::Status(options) => Box::pin(status::run(access, options)).await,
        Command::Plan(options) => Box::pin(plan::run(access, options)).await,
        Command::Reboot(options) => Box::pin(request::reboot(access, options)).await,
        Command::Drain(options) => Box::pin(request::drain(access, options)).await,
        Command::Release(options) => Box::pin(release::run(access, options)).await,
        Command::Pause(options) => Box::pin(pause::pause(access, options)).await,
        Command::Resume(options) => Box::pin(pause::resume(access, options)).await,
        Command::Apply(options) => Box::pin(apply::apply(access, options)).await,
        Command::Diff(options) => Box::pin(apply::diff(access, options)).await,
        Command::Delete(options) => Box::pin(delete::run(access, options)).await,
        Command::Wait(options) => Box::pin(wait::run(access, options)).await,
        Command::Why(options) => Box::pin(why::run(access, options)).await,
        Command::Check(options) => check::run(options),
        Command::Explain(options) => Box::pin(explain::run(access, options)).await,
        Command::Cleanup(options) => Box::pin(cleanup::run(access, options)).await,
        Command::Doctor(options) => Box::pin(doctor::run(access, options)).await,
        Command::Migrate(options) => Box::pin(migrate::run(access, options)).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "keelson", &mut script);
            output::write_raw(&String::from_utf8_lossy(&script));
            Ok(())
        }
        Command::Operator(options) => Box::pin(operator::run(access, options)).await,
        Command::Agent(options) => Box::pin(agent::run(access, options)).await,
    }
}

#[test]
fn the_command_line_is_consistent() {
    Cli::command().debug_assert();
}
