//! Why no policy can be printed.

#[derive(Debug, thiserror::Error)]
pub enum MigrateError {
    #[error("found no {0} in what was read; check -n, and give -f its manifest or leave it out")]
    NotFound(&'static str),
    #[error("found more than one {kind}: {}; pick one with -n or -f", .workloads.join(", "))]
    Ambiguous { kind: &'static str, workloads: Vec<String> },
    #[error("{workload}: {error}")]
    Setting { workload: String, error: SettingError },
}

/// A setting of the old tool that cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum SettingError {
    #[error("a shell script starts it; put its flags in args")]
    ShellScript,
    #[error("--{0} and its value are one argument; join them with =")]
    SpaceInArgument(String),
    #[error("--{flag}: {value:?} is not {expected}")]
    InvalidValue { flag: String, value: String, expected: &'static str },
    #[error("{field}: {value} is not {expected}")]
    InvalidField { field: &'static str, value: String, expected: &'static str },
    #[error("{0} is missing")]
    Missing(&'static str),
    #[error("{setting}: {zone:?} is not a known zone")]
    UnknownZone { setting: &'static str, zone: String },
    #[error(
        "--reboot-window-start: {0:?} is not like 14:00 or \"Thu 23:00\", or --reboot-window-length is a whole period or more"
    )]
    InvalidWindow(String),
    #[error("--reboot-sentinel: {0}")]
    UnquotableSentinel(#[from] shlex::QuoteError),
}
