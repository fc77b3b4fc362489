//! Calls a server with the credentials of an `authSecret`. The Secret is read for each call, so a change counts at once.

use std::{collections::BTreeMap, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use rustls::sign::SingleCertAndKey;

use crate::{
    cluster::{ApiError, Cluster, ResourceRef, connect::identity},
    http::{
        client::{Http, HttpError, Limits, Reply},
        proxy::Proxies,
        trust::{self, Authorities},
    },
};

type SecretData = BTreeMap<String, ByteString>;

const KEYS: [&str; 7] = ["token", "username", "password", "ca.crt", "tls.crt", "tls.key", "tenant"];

/// None quotes a value.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum SecretProblem {
    #[error("it does not exist")]
    Absent,
    #[error("it holds a service account's token or one of Keelson's own keys, which are sent nowhere; make another")]
    Reserved,
    #[error("it has none of the keys {}", KEYS.join(", "))]
    NoKnownKey,
    #[error("it has {0} but not {1}; set both")]
    HalfAPair(&'static str, &'static str),
    #[error("it has both token and username; remove one")]
    TwoSignIns,
    #[error("its {0} is not one line of text")]
    NotText(&'static str),
    #[error("its ca.crt holds no PEM certificate")]
    NoAuthority,
    #[error("its tls.crt and tls.key cannot be used: {0}")]
    Identity(String),
}

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error("authSecret {0} cannot be used: {1}")]
    Secret(String, SecretProblem),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("{0}")]
    Http(#[from] HttpError),
}

pub struct SignedInClient<'a> {
    cluster: &'a Cluster,
    secret: Option<ResourceRef>,
    /// With the data that they were made from.
    made: Option<(SecretData, Http, HeaderMap)>,
}

fn headers(data: &SecretData) -> Result<HeaderMap, SecretProblem> {
    let text = |key: &'static str| {
        let text = data.get(key).map(|value| str::from_utf8(&value.0).map_err(|_| SecretProblem::NotText(key)));
        Ok(text.transpose()?.map(|text| text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])))
    };
    let authorization = match (text("token")?, text("username")?, text("password")?) {
        (Some(_), Some(_), _) => return Err(SecretProblem::TwoSignIns),
        (Some(token), None, _) => Some(format!("Bearer {token}")),
        (None, Some(user), Some(password)) => {
            Some(format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}"))))
        }
        (None, Some(_), None) => return Err(SecretProblem::HalfAPair("username", "password")),
        (None, None, Some(_)) => return Err(SecretProblem::HalfAPair("password", "username")),
        (None, None, None) => None,
    };
    let mut headers = HeaderMap::new();
    for (name, key, text) in
        [(AUTHORIZATION.as_str(), "token", authorization.as_deref()), ("x-scope-orgid", "tenant", text("tenant")?)]
    {
        let Some(text) = text else { continue };
        let mut value = HeaderValue::from_str(text).map_err(|_| SecretProblem::NotText(key))?;
        value.set_sensitive(true);
        headers.insert(name, value);
    }
    Ok(headers)
}

fn client(data: &SecretData) -> Result<Http, SecretProblem> {
    let mut tls = match data.get("ca.crt") {
        Some(pem) => Authorities::from_pem(&pem.0).ok_or(SecretProblem::NoAuthority)?.into_config(),
        None => trust::system_roots_and(&[]),
    };
    match (data.get("tls.crt"), data.get("tls.key")) {
        (Some(certificate), Some(key)) => {
            let identity =
                identity::from_pem(&certificate.0, &key.0).map_err(|why| SecretProblem::Identity(why.to_string()))?;
            tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        }
        (Some(_), None) => return Err(SecretProblem::HalfAPair("tls.crt", "tls.key")),
        (None, Some(_)) => return Err(SecretProblem::HalfAPair("tls.key", "tls.crt")),
        (None, None) => {}
    }
    Ok(Http::with_tls(tls, None, Proxies::from_environment()))
}

/// Whoever writes a policy chooses the URL, and so must not be able to have these sent there.
fn usable_data(secret: Option<Secret>) -> Result<SecretData, SecretProblem> {
    let secret = secret.ok_or(SecretProblem::Absent)?;
    let is_own = matches!(secret.metadata.name.as_deref(), Some("keelson-admission-tls" | "keelson-surge-tls"));
    if is_own || secret.type_.as_deref() == Some("kubernetes.io/service-account-token") {
        return Err(SecretProblem::Reserved);
    }
    secret.data.filter(|data| KEYS.iter().any(|key| data.contains_key(*key))).ok_or(SecretProblem::NoKnownKey)
}

impl<'a> SignedInClient<'a> {
    pub fn new(cluster: &'a Cluster, namespace: &str, auth_secret: Option<&str>) -> Self {
        let secret = auth_secret.map(|name| ResourceRef::all::<Secret>().within(namespace).named(name));
        Self { cluster, secret, made: None }
    }

    pub async fn send(
        &mut self,
        mut request: http::request::Builder,
        body: Vec<u8>,
        limits: Limits,
    ) -> Result<Reply, CallError> {
        let path = self
            .secret
            .as_ref()
            .map(|it| [it.namespace.as_deref(), it.name.as_deref()].map(Option::unwrap_or_default).join("/"));
        let unusable = |problem| CallError::Secret(path.clone().unwrap_or_default(), problem);
        let data = match &self.secret {
            Some(secret) => usable_data(self.cluster.get(secret).await?).map_err(unusable)?,
            None => SecretData::new(),
        };
        let (_, http, headers) = match self.made.take().filter(|(from, ..)| *from == data) {
            Some(made) => self.made.insert(made),
            None => {
                let (http, headers) = (client(&data).map_err(unusable)?, headers(&data).map_err(unusable)?);
                self.made.insert((data, http, headers))
            }
        };
        request.headers_mut().into_iter().for_each(|own| own.extend(headers.clone()));
        Ok(http.send(request, body, limits).await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(keys: &[(&str, &str)]) -> Result<Vec<String>, SecretProblem> {
        let data = keys.iter().map(|(key, value)| ((*key).into(), ByteString(value.as_bytes().into()))).collect();
        Ok(headers(&data)?.iter().map(|(name, value)| format!("{name}: {}", value.to_str().unwrap())).collect())
    }

    #[test]
    fn values_read_as_they_were_meant_and_cannot_add_a_header() {
        let expected = ["authorization: Bearer t", "x-scope-orgid: a|b"];
        assert_eq!(sent(&[("token", "\u{feff}t\r\n"), ("tenant", "a|b\n")]).unwrap(), expected);
        assert_eq!(sent(&[("username", "u\n"), ("password", "p \n")]).unwrap(), ["authorization: Basic dTpwIA=="]);
        assert_eq!(sent(&[("tenant", "a\r\nx-other: 1")]), Err(SecretProblem::NotText("tenant")));
        assert_eq!(sent(&[("password", "p")]), Err(SecretProblem::HalfAPair("password", "username")));
    }
}
