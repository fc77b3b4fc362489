//! Why there is no client. No error quotes a credential, or what a plugin or an issuer answered.

use std::{io, path::PathBuf, process::ExitStatus, time::Duration};

use keelson_api::values::show_duration;

use crate::{
    http::{client::HttpError, proxy::InvalidProxy},
    text::causes,
};

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error("no usable kubeconfig: {0}; check --kubeconfig, --context and KUBECONFIG")]
    Kubeconfig(#[from] KubeconfigError),
    #[error("cannot sign in to the cluster: {0}")]
    SignIn(#[from] SignInError),
    #[error(transparent)]
    Proxy(#[from] InvalidProxy),
}

#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("there is no file {0}")]
    NoFile(String),
    /// The path, with the line and the column if they are known.
    #[error("{0}: {1}")]
    InvalidFile(String, FileFault),
    #[error("no current context is set")]
    NoCurrentContext,
    #[error("it has no {0} named {1:?}")]
    NotFound(&'static str, String),
    #[error("the cluster's server is not an http or https URL")]
    InvalidServer,
    #[error("tls-server-name is not a host's name or address")]
    InvalidServerName,
    #[error("{0}-data is not base64")]
    NotBase64(&'static str),
    #[error("cannot read {0} from {1}: {2}")]
    Unreadable(&'static str, PathBuf, io::Error),
    #[error("{0} holds no usable certificate in PEM")]
    NoCertificate(&'static str),
    #[error("{0}")]
    Library(String),
}

#[derive(Debug, thiserror::Error)]
pub enum FileFault {
    #[error("it is not UTF-8, or UTF-16 with a byte order mark")]
    Encoding,
    #[error("it is not valid YAML")]
    Yaml,
    #[error("a field is missing, or has a value that it cannot take")]
    Field,
    #[error("its documents differ in kind or apiVersion")]
    MixedDocuments,
}

impl KubeconfigError {
    pub fn library(error: impl std::error::Error) -> Self {
        Self::Library(causes(&error))
    }
}

#[derive(Debug, thiserror::Error)]
pub enum SignInError {
    #[error("the client certificate is absent, or not in PEM")]
    NoCertificate,
    #[error("the client key is absent, encrypted, or not in PEM")]
    NoKey,
    #[error("the client key is not RSA of 2048 to 4096 bits, ECDSA on P-256 or P-384, or Ed25519")]
    UnsupportedKey,
    #[error("the client key does not belong to the client certificate")]
    KeyMismatch,
    #[error("the token has a character that no HTTP header can hold")]
    InvalidToken,
    #[error("cannot read the token from {0}: {1}")]
    TokenFile(PathBuf, io::Error),
    #[error("the credential plugin {command} cannot be run: {why}{hint}")]
    PluginNotRun { command: String, why: io::Error, hint: String },
    #[error("the credential plugin {0} has interactiveMode: Always, and standard input is no terminal")]
    PluginNeedsTerminal(String),
    #[error("the credential plugin {0} failed ({1})")]
    PluginFailed(String, ExitStatus),
    #[error("the credential plugin {0} was stopped after {time}; run it by hand to see why", time = show_duration(*.1))]
    PluginTimedOut(String, Duration),
    #[error("the credential plugin {0} printed no ExecCredential with a token or a certificate")]
    PluginOutput(String),
    #[error("the id-token has expired, and the oidc auth-provider has no {0}; sign in again")]
    OidcSetting(&'static str),
    #[error("the OIDC issuer, or its token endpoint, is not an https URL")]
    OidcUrl,
    #[error("the OIDC issuer cannot be reached ({0})")]
    OidcUnreachable(#[from] HttpError),
    #[error("the OIDC issuer answered HTTP {0} with no {1}; sign in again")]
    OidcAnswer(u16, &'static str),
}
