//! Logs, on standard error.

use tracing::level_filters::LevelFilter;
use tracing_subscriber::{filter::Targets, fmt, prelude::*};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Format {
    Plain,
    Json,
}

pub fn init(format: Format, level: LevelFilter) {
    // Libraries log every retry, and bodies too. Keelson reports the same faults once, with the remedy.
    let filter = Targets::new().with_target("keelson", level);
    let layer = fmt::layer().with_writer(std::io::stderr).with_target(false);
    let layer = match format {
        Format::Plain => layer.boxed(),
        Format::Json => layer.json().flatten_event(true).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
}
