//! The command line. Exit 0: done; 1: failed or timed out; 2: bad usage or unreadable input.

mod agent;
mod cause;
mod check;
mod cleanup;
mod doctor;
mod error;
mod examples;
mod explain;
mod history;
mod inputs;
mod installed;
mod migrate;
mod object_arg;
mod operator;
mod options;
mod output;
mod pause;
mod plan;
mod plan_surge;
mod reboot;
mod release;
mod set;
mod status;
mod wait;
mod wait_reboot;
mod waiter;
mod why;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use self::{error::CliError, options::ClusterOptions};

/// Keeps applications serving while the cluster changes under them.
#[derive(Parser)]
#[command(name = "keelson", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    cluster_options: ClusterOptions,
}

#[derive(Subcommand)]
enum Command {
    /// Show which nodes need a reboot, which is next, and what blocks it
    Status(status::StatusOptions),
    /// List the drains, upgrades and reboots on record, with who asked and what each node ran
    History(history::HistoryOptions),
    /// Show what a reboot would do to each pod, in what order, and until when
    Plan(plan::PlanOptions),
    /// Ask for nodes to be drained and rebooted, within their policy's limits
    Reboot(reboot::RebootOptions),
    /// Drain nodes, and keep them cordoned until they are released
    Drain(reboot::DrainOptions),
    /// Uncordon drained nodes, or cancel their drain or reboot
    Release(release::ReleaseOptions),
    /// Stop a policy from starting drains, and undo those whose reboot has not been ordered yet
    Pause(pause::PauseOptions),
    /// Resume a policy that is paused, or halted after a failure
    Resume(pause::ResumeOptions),
    /// Apply a named set of manifests, and delete the objects that are no longer in it
    Apply(set::apply::ApplyOptions),
    /// Show what applying a set, or changing a Bundle, would change
    Diff(set::diff::DiffOptions),
    /// Delete a set's objects and its inventory
    Delete(set::delete::DeleteOptions),
    /// List the sets and Bundles, each with its state and revision
    Sets(set::list::ListOptions),
    /// List the revisions of a set
    Revisions(set::revisions::RevisionsOptions),
    /// Apply an earlier revision of a set again
    Rollback(set::revisions::RollbackOptions),
    /// Wait until objects of any kind are ready
    Wait(wait::WaitReadyOptions),
    /// Say why an object is not ready
    Why(why::WhyOptions),
    /// Check the readiness of objects in files, without a cluster
    Check(check::CheckOptions),
    /// Show which admission steps would run on objects in files, in what order and why
    Explain(explain::ExplainOptions),
    /// Before an uninstall, undo what Keelson has done to nodes, Services and admission, and set Bundles to keep their objects
    Cleanup(cleanup::CleanupOptions),
    /// Check the install and the cluster, and say how to fix what is wrong
    Doctor(doctor::DoctorOptions),
    /// Print the resources that do what kured, Flatcar's update operator or system-upgrade-controller does now
    Migrate(migrate::MigrateOptions),
    /// Print a script that completes commands in a shell
    #[command(alias = "completion")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
    /// Run a controller
    Operator(operator::OperatorArgs),
    /// Run the agent for one node
    Agent(agent::AgentArgs),
}

pub fn main() -> ExitCode {
    let matches = examples::added_to(Cli::command()).try_get_matches();
    let matches = matches.unwrap_or_else(|error| output::exit_with_usage(&error));
    let Cli { command, cluster_options } =
        Cli::from_arg_matches(&matches).unwrap_or_else(|error| output::exit_with_usage(&error));
    drop(matches);
    // One thread is enough for all of it, and keeps an agent small.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(|error| CliError::Failed(format!("cannot start: {error}"))).and_then(|runtime| {
        let outcome = runtime.block_on(run(command, &cluster_options));
        runtime.shutdown_background();
        outcome
    });
    let Err(failure) = outcome else { return ExitCode::SUCCESS };
    output::error(&failure.to_string());
    ExitCode::from(failure.exit_code())
}

async fn run(command: Command, cluster_options: &ClusterOptions) -> Result<(), CliError> {
    match command {
        Command::Status(options) => Box::pin(status::run(cluster_options, options)).await,
        Command::History(options) => Box::pin(history::run(cluster_options, options)).await,
        Command::Plan(options) => Box::pin(plan::run(cluster_options, options)).await,
        Command::Reboot(options) => Box::pin(reboot::reboot(cluster_options, options)).await,
        Command::Drain(options) => Box::pin(reboot::drain(cluster_options, options)).await,
        Command::Release(options) => Box::pin(release::run(cluster_options, options)).await,
        Command::Pause(options) => Box::pin(pause::pause(cluster_options, options)).await,
        Command::Resume(options) => Box::pin(pause::resume(cluster_options, options)).await,
        Command::Apply(options) => Box::pin(set::apply::run(cluster_options, options)).await,
        Command::Diff(options) => Box::pin(set::diff::run(cluster_options, options)).await,
        Command::Delete(options) => Box::pin(set::delete::run(cluster_options, options)).await,
        Command::Sets(options) => Box::pin(set::list::run(cluster_options, options)).await,
        Command::Revisions(options) => Box::pin(set::revisions::list(cluster_options, options)).await,
        Command::Rollback(options) => Box::pin(set::revisions::rollback(cluster_options, options)).await,
        Command::Wait(options) => Box::pin(wait::run(cluster_options, options)).await,
        Command::Why(options) => Box::pin(why::run(cluster_options, options)).await,
        Command::Check(options) => check::run(options),
        Command::Explain(options) => Box::pin(explain::run(cluster_options, options)).await,
        Command::Cleanup(options) => Box::pin(cleanup::run(cluster_options, options)).await,
        Command::Doctor(options) => Box::pin(doctor::run(cluster_options, options)).await,
        Command::Migrate(options) => Box::pin(migrate::run(cluster_options, options)).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "keelson", &mut script);
            output::write_raw(&String::from_utf8_lossy(&script));
            Ok(())
        }
        Command::Operator(options) => Box::pin(operator::run(cluster_options, options)).await,
        Command::Agent(options) => Box::pin(agent::run(cluster_options, options)).await,
    }
}

#[test]
fn the_command_line_is_consistent() {
    Cli::command().debug_assert();
}
