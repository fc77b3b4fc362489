//! Where a user's credentials come from, in kubectl's order, and how long they last.

use std::{path::PathBuf, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::HeaderValue;
use jiff::Timestamp;
use kube::config::{AuthInfo, ExecConfig};
use secrecy::{ExposeSecret, SecretString};

use super::{
    error::{ConnectError, SignInError},
    identity::{self, Identity},
    kubeconfig::{given, load},
    oidc::Oidc,
    plugin,
};

/// The kubelet replaces a pod's token while the pod runs.
const REREAD_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Credential {
    pub authorization: Option<HeaderValue>,
    /// A plugin's. One from the kubeconfig never changes.
    pub identity: Option<Identity>,
    pub expires: Option<Timestamp>,
}

pub enum Source {
    Fixed(Option<HeaderValue>),
    TokenFile { path: PathBuf, last: Option<String> },
    Plugin(Box<ExecConfig>),
    Oidc(Box<Oidc>),
}

fn secret(text: &Option<SecretString>) -> Option<&str> {
    text.as_ref().map(|text| text.expose_secret()).filter(|text| !text.is_empty())
}

fn header(scheme: &str, value: &str) -> Result<HeaderValue, SignInError> {
    let mut header = HeaderValue::try_from(format!("{scheme} {}", value.trim())).or(Err(SignInError::InvalidToken))?;
    header.set_sensitive(true);
    Ok(header)
}

pub fn client_certificate(user: &AuthInfo) -> Result<Option<Identity>, ConnectError> {
    let chain = load("client-certificate", given(&user.client_certificate_data), given(&user.client_certificate))?;
    let Some(chain) = chain else { return Ok(None) };
    let key = load("client-key", secret(&user.client_key_data), given(&user.client_key))?;
    Ok(Some(identity::from_pem(&chain, &key.unwrap_or_default())?))
}

impl Source {
    pub fn of(user: &AuthInfo, user_file: Option<PathBuf>, has_certificate: bool) -> Result<Self, ConnectError> {
        let token = secret(&user.token);
        Ok(if let Some(path) = given(&user.token_file) {
            Self::TokenFile { path: path.into(), last: token.map(String::from) }
        } else if let Some(token) = token {
            Self::Fixed(Some(header("Bearer", token)?))
        } else if let Some(name) = given(&user.username) {
            let pair = format!("{name}:{}", secret(&user.password).unwrap_or_default());
            Self::Fixed(Some(header("Basic", &BASE64_STANDARD.encode(pair))?))
        } else if let Some(provider) = user.auth_provider.as_ref().filter(|provider| provider.name == "oidc") {
            Self::Oidc(Box::new(Oidc::new(provider.config.clone(), user_file)?))
        } else if let Some(plugin) = user.exec.as_ref().filter(|_| !has_certificate) {
            Self::Plugin(Box::new(plugin.clone()))
        } else {
            Self::Fixed(None)
        })
    }

    pub async fn fetch(&mut self) -> Result<Credential, SignInError> {
        let (token, identity, expires) = match self {
            Self::Fixed(header) => return Ok(Credential { authorization: header.clone(), ..Credential::default() }),
            Self::TokenFile { path, last } => {
                // Some remove the file once the process has started.
                match std::fs::read_to_string(&*path) {
                    Ok(token) if !token.trim().is_empty() => *last = Some(token),
                    Err(why) if last.is_none() => return Err(SignInError::TokenFile(path.clone(), why)),
                    _ => {}
                }
                (last.clone(), None, Some(Timestamp::now() + REREAD_EVERY))
            }
            Self::Plugin(plugin) => {
                let issued = plugin::run(plugin).await?;
                let identity = issued.identity()?;
                (issued.token, identity, issued.expiration_timestamp)
            }
            Self::Oidc(oidc) => {
                let (token, expires) = oidc.token().await?;
                (Some(token), None, expires)
            }
        };
        let authorization = given(&token).map(|token| header("Bearer", token)).transpose()?;
        Ok(Credential { authorization, identity, expires })
    }
}
