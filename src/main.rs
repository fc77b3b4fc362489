//! Keelson keeps applications serving while the cluster changes under them.
//!
//! Imports point down only: `cli` > `operator` > the features > `cluster` > `api`, `readiness`.

mod agent;
mod api;
mod cli;
mod cluster;
mod operator;
mod readiness;
mod reboot;
#[cfg(test)]
mod testing;
mod text;

fn main() -> std::process::ExitCode {
    cli::main()
}
