//! Turns the settings of kured or of Flatcar's update operator into a RebootPolicy, and Plans into upgrades. Pure.
//!
//! It never guesses. What it cannot carry over is named, and if that would let a node reboot which the old tool
//! would have left alone, the policy only observes.

mod error;
mod flags;
mod flatcar;
mod install;
mod kured;
mod migration;
pub mod plans;
mod selectors;
#[cfg(test)]
mod tests;
mod windows;

use serde_json::Value;

pub use self::{
    error::MigrateError,
    install::{Install, Tool},
    migration::Migration,
};

/// `objects` are workloads, the ConfigMaps that they draw on, and the Nodes if they are known.
pub fn migrate(tool: Tool, objects: &[Value]) -> Result<Migration, MigrateError> {
    let installs = objects.iter().filter_map(|object| Install::find(tool, object));
    let (daemons, central): (Vec<_>, Vec<_>) = installs.partition(Install::is_on_every_node);
    let (main, kind) = if tool == Tool::Kured {
        (&daemons, "DaemonSet of kured")
    } else {
        (&central, "Deployment of the update operator")
    };
    let install = match main[..] {
        [install] => install,
        [] => return Err(MigrateError::NotFound(kind)),
        _ => return Err(MigrateError::Ambiguous { kind, workloads: main.iter().map(Install::label).collect() }),
    };
    let mut migration = Migration::default();
    match tool {
        Tool::Kured => kured::carry(install, objects, &mut migration),
        _ => flatcar::carry(install, &daemons, objects, &mut migration),
    }
    .map_err(|error| MigrateError::Setting { workload: install.label(), error })?;
    Ok(migration)
}
