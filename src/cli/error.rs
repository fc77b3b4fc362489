//! Why a command failed, which decides its exit code.

use crate::{
    cluster::{ApiError, connect::ConnectError},
    operator::StartError,
};

#[derive(Debug, thiserror::Error)]
pub enum CliError {
    /// The arguments or the input files are wrong.
    #[error("{0}")]
    Usage(String),
    #[error(transparent)]
    Connect(#[from] ConnectError),
    /// The command ran, and did not achieve what was asked.
    #[error("{0}")]
    Failed(String),
    #[error("this was superseded by {0}")]
    Superseded(String),
    #[error("interrupted{0}")]
    Interrupted(String),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Start(#[from] StartError),
}

impl CliError {
    /// What is wrong with the files is worth saying even if the cluster cannot be asked about the rest.
    pub fn or_input_errors(self, errors: &[String]) -> Self {
        if errors.is_empty() { self } else { Self::Usage(errors.join("\n")) }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) | Self::Connect(_) => 2,
            Self::Failed(_) | Self::Superseded(_) | Self::Interrupted(_) | Self::Api(_) | Self::Start(_) => 1,
        }
    }
}
