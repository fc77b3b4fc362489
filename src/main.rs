//! Keelson keeps applications serving while the cluster changes under them.
//!
//! Imports point down only: `cli` > `operator` > the features > `disruption` > `cluster` > `readiness`, `manifest`, `http`.
//! All may use the `keelson-api` crate. `docs/architecture.md` has the map.

mod admission;
mod agent;
mod bundle;
mod cli;
mod cloud;
mod cluster;
mod disruption;
mod http;
mod json;
mod manifest;
mod migrate;
mod operator;
mod power;
mod readiness;
mod reboot;
mod surge;
#[cfg(test)]
mod testing;
mod text;

fn main() -> std::process::ExitCode {
    // A task that died alone would leave a cache that looks current. Only a user's expression may fail softly.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !readiness::expression::is_running() {
            report(panic);
            std::process::abort();
        }
    }));
    cli::main()
}
