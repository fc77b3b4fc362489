//! A webhook's certificate authorities, as they are kept in its Secret. Pure but for making keys.
//!
//! Three are trusted at once: the one that signs, the one before it and the one after. So a replica that is a rotation
//! ahead of the API server, or behind it, still works. None expires: a cluster that was off for a year comes back.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::{pki_types::PrivateKeyDer, sign::CertifiedKey};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::text::digest;

const KEY: &str = "authorities.json";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Authority {
    name: String,
    key: String,
    certificate: String,
}

/// It has no `Debug`, since it holds keys.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CaSet {
    previous: Authority,
    current: Authority,
    next: Authority,
    rotated_at: Timestamp,
}

#[derive(Debug, thiserror::Error)]
pub enum CaError {
    #[error(transparent)]
    Certificate(#[from] rcgen::Error),
    #[error(transparent)]
    SigningKey(#[from] rustls::Error),
}

fn parameters(name: &str) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters
}

impl Authority {
    fn new() -> Result<Self, CaError> {
        let (name, key) = (format!("keelson webhook {:016x}", fastrand::u64(..)), KeyPair::generate()?);
        Ok(Self { certificate: parameters(&name).self_signed(&key)?.pem(), key: key.serialize_pem(), name })
    }

    /// The secret part of the registration's path, which distinguishes the API server from other callers.
    fn token(&self) -> String {
        digest(&format!("path {}", self.key), 32)
    }
}

impl CaSet {
    pub fn new(now: Timestamp) -> Result<Self, CaError> {
        Ok(Self { previous: Authority::new()?, current: Authority::new()?, next: Authority::new()?, rotated_at: now })
    }

    pub fn rotated(&self, now: Timestamp) -> Result<Self, CaError> {
        Ok(Self {
            previous: self.current.clone(),
            current: self.next.clone(),
            next: Authority::new()?,
            rotated_at: now,
        })
    }

    pub fn until_due(&self, period: Duration, now: Timestamp) -> Duration {
        period.saturating_sub(now.duration_since(self.rotated_at).unsigned_abs())
    }

    pub fn read(secret: &Secret) -> Option<Self> {
        serde_json::from_slice(&secret.data.as_ref()?.get(KEY)?.0).ok()
    }

    pub fn secret(&self, name: &str) -> Value {
        json!({"metadata": {"name": name}, "stringData": {KEY: json!(self).to_string()}})
    }

    fn all(&self) -> [&Authority; 3] {
        [&self.previous, &self.current, &self.next]
    }

    pub fn bundle(&self) -> String {
        self.all().map(|authority| authority.certificate.as_str()).concat()
    }

    pub fn token(&self) -> String {
        self.current.token()
    }

    /// Digests of the tokens that callers may present. Comparing digests gives away nothing by its timing.
    pub fn token_digests(&self) -> [String; 3] {
        self.all().map(|authority| token_digest(&authority.token()))
    }

    /// Each replica makes its own, so no serving key is ever stored.
    pub fn leaf(&self, names: &[String]) -> Result<Arc<CertifiedKey>, CaError> {
        let issuer = Issuer::new(parameters(&self.current.name), KeyPair::from_pem(&self.current.key)?);
        let (mut parameters, key) = (CertificateParams::new(names)?, KeyPair::generate()?);
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = parameters.signed_by(&key, &issuer)?;
        let signer = rustls::crypto::ring::sign::any_supported_type(&PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
        Ok(Arc::new(CertifiedKey::new(vec![certificate.der().clone()], signer)))
    }
}

pub fn token_digest(token: &str) -> String {
    digest(token, 32)
}

#[test]
fn neighbouring_rotations_trust_each_other_and_those_further_apart_do_not() {
    let first = CaSet::new(Timestamp::UNIX_EPOCH).unwrap();
    let second = first.rotated(Timestamp::UNIX_EPOCH).unwrap();
    let third = second.rotated(Timestamp::UNIX_EPOCH).unwrap();
    let trusts = |registered: &CaSet, serving: &CaSet| {
        (
            registered.bundle().contains(&serving.current.certificate),
            serving.token_digests().contains(&token_digest(&registered.token())),
        )
    };
    assert_eq!(
        [trusts(&first, &second), trusts(&second, &first), trusts(&first, &third)],
        [(true, true), (true, true), (false, false)]
    );
}
