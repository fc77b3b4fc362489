//! Why a controller or an agent cannot start.

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {address}: {source}; choose another address with {flag}")]
    Listen { address: String, source: std::io::Error, flag: &'static str },
    #[error("cannot handle signals: {0}")]
    Signals(#[from] std::io::Error),
}
