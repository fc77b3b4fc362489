//! Logs, on standard error. No setting of `--log-level` or `RUST_LOG` logs a secret.

use std::io::{self, Write};

use tracing::{Level, level_filters::LevelFilter};
use tracing_subscriber::{
    filter::{ParseError, Targets, filter_fn},
    fmt,
    prelude::*,
};

use super::json_logs::JsonLines;
use crate::text::escaped;

const OWN_TARGET: &str = "keelson";

/// The only libraries' modules that `RUST_LOG` can turn on. They log methods, the API server's URLs, statuses and
/// addresses. The rest of kube logs headers, bodies that it cannot parse, and errors that quote objects or a credential
/// plugin's output. The rest of hyper-util can log a whole URL. rustls, hyper and zbus do not log to `tracing` as built.
///
/// Read what a module logs at every level before you add it, and again when its crate is updated.
const SAFE_LIBRARY_TARGETS: [&str; 2] = ["kube_client::client::builder", "hyper_util::client::legacy::connect"];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum LogFormat {
    Plain,
    Json,
}

const RUST_LOG_HELP: &str = "write it like debug or keelson::cloud=debug,kube_client=debug, or unset it";

#[derive(Debug, thiserror::Error)]
pub enum RustLogError {
    #[error("RUST_LOG: cannot read {directive:?} ({source}); {RUST_LOG_HELP}")]
    Syntax { directive: String, source: ParseError },
    #[error("RUST_LOG: {0:?} is neither a level nor a module that logs; {RUST_LOG_HELP}")]
    UnknownWord(String),
}

pub fn init(format: LogFormat, level: LevelFilter) -> Result<(), RustLogError> {
    let targets = targets(level, &std::env::var_os("RUST_LOG").unwrap_or_default().to_string_lossy())?;
    let filter = filter_fn(move |metadata| {
        // A warning needs its span just as much when the level is above the span's own.
        (metadata.is_span() && metadata.target().starts_with(OWN_TARGET))
            || is_enabled(&targets, metadata.target(), metadata.level())
    });
    let layer = fmt::layer().with_writer(|| EscapedLines(io::stderr())).with_target(false);
    let layer = match format {
        LogFormat::Plain => layer.boxed(),
        LogFormat::Json => layer.fmt_fields(fmt::format::JsonFields::new()).event_format(JsonLines).boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).init();
    Ok(())
}

/// Each write is one entry. It stays one line, and cannot steer a terminal, whatever text it quotes.
struct EscapedLines<W>(W);

impl<W: Write> Write for EscapedLines<W> {
    fn write(&mut self, entry: &[u8]) -> io::Result<usize> {
        let line =
            escaped(String::from_utf8_lossy(entry).trim_end_matches('\n')).replace('\n', "\\n").replace('\t', "\\t");
        self.0.write_all((line + "\n").as_bytes()).map(|()| entry.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn loggable_targets() -> impl Iterator<Item = &'static str> {
    SAFE_LIBRARY_TARGETS.into_iter().chain([OWN_TARGET])
}

fn is_enabled(targets: &Targets, target: &str, level: &Level) -> bool {
    loggable_targets().any(|loggable| target.starts_with(loggable)) && targets.would_enable(target, level)
}

/// `level` applies to whatever of Keelson's `rust_log` does not cover. Libraries are off unless it covers them.
fn targets(level: LevelFilter, rust_log: &str) -> Result<Targets, RustLogError> {
    // An empty directive would be read as the level `error`.
    let directives = rust_log.split(',').map(str::trim).filter(|directive| !directive.is_empty());
    let mut targets = Targets::new();
    for directive in directives {
        let parsed: Targets =
            directive.parse().map_err(|source| RustLogError::Syntax { directive: directive.into(), source })?;
        // A misspelt level would be read as the name of a module.
        let can_log = loggable_targets().any(|target| target.starts_with(directive) || directive.starts_with(target));
        targets = match parsed.default_level() {
            Some(default) => targets.with_default(default),
            None if directive.contains('=') || can_log => targets.with_targets(parsed),
            None => return Err(RustLogError::UnknownWord(directive.into())),
        };
    }
    let is_covered = targets.default_level().is_some() || targets.iter().any(|(target, _)| target == OWN_TARGET);
    Ok(if is_covered { targets } else { targets.with_target(OWN_TARGET, level) })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logs(rust_log: &str, target: &str, level: Level) -> bool {
        is_enabled(&targets(LevelFilter::INFO, rust_log).unwrap(), target, &level)
    }

    #[test]
    fn rust_log_replaces_the_flag_only_for_what_it_covers() {
        for (rust_log, target, level, expected) in [
            ("", "keelson::cloud", Level::INFO, true),
            ("", "keelson::cloud", Level::DEBUG, false),
            ("", "kube_client::client::builder", Level::ERROR, false),
            ("warn", "keelson::cloud", Level::INFO, false),
            ("keelson=warn", "keelson::cloud", Level::INFO, false),
            ("keelson::cloud=debug, ", "keelson::cloud::worker", Level::DEBUG, true),
            ("keelson::cloud=debug, ", "keelson::cluster", Level::INFO, true),
            ("keelson::cloud=debug, ", "keelson::cluster", Level::DEBUG, false),
            ("kube_client", "kube_client::client::builder", Level::DEBUG, true),
        ] {
            assert_eq!(logs(rust_log, target, level), expected, "{rust_log:?} {target} {level}");
        }
    }

    #[test]
    fn nothing_turns_on_a_module_that_logs_bodies() {
        for target in ["kube_client::client", "kube_runtime::watcher", "hyper_util::client::legacy::client", "log"] {
            assert!(!logs(&format!("trace,{target}=trace"), target, Level::ERROR), "{target}");
        }
    }

    #[test]
    fn an_entry_stays_one_printable_line() {
        let mut log = EscapedLines(Vec::new());
        log.write_all("a\nERROR b\r\u{202e}\u{9b}\n".as_bytes()).unwrap();
        assert_eq!(String::from_utf8(log.0).unwrap(), "a\\nERROR b\\u000d\\u202e\\u009b\n");
    }

    #[test]
    fn a_bad_directive_is_named() {
        for bad in ["keelson=loud", "verbose", "a=b=c"] {
            let error = targets(LevelFilter::INFO, &format!("info,{bad}")).unwrap_err().to_string();
            assert!(error.starts_with("RUST_LOG: ") && error.contains(bad), "{error}");
        }
    }
}
