//! A client certificate with its key. Pure.

use std::sync::Arc;

use rustls::{
    InconsistentKeys,
    crypto::ring::sign::any_supported_type,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    sign::CertifiedKey,
};

use super::error::SignInError;

pub type Identity = Arc<CertifiedKey>;

pub fn from_pem(certificates: &[u8], key: &[u8]) -> Result<Identity, SignInError> {
    let chain: Vec<_> = CertificateDer::pem_slice_iter(certificates).flatten().collect();
    if chain.is_empty() {
        return Err(SignInError::NoCertificate);
    }
    let key = PrivateKeyDer::from_pem_slice(key).map_err(|_| SignInError::NoKey)?;
    let identity = CertifiedKey::new(chain, any_supported_type(&key).map_err(|_| SignInError::UnsupportedKey)?);
    // rustls reads only X.509 v3, and `openssl x509 -req` long made v1. The server is the judge of those.
    match identity.keys_match() {
        Err(rustls::Error::InconsistentKeys(InconsistentKeys::KeyMismatch)) => Err(SignInError::KeyMismatch),
        _ => Ok(Arc::new(identity)),
    }
}

#[test]
fn the_key_of_another_certificate_is_named_as_the_cause() {
    let [a, b] = [(); 2].map(|()| rcgen::generate_simple_self_signed(["a".to_owned()]).unwrap());
    let with = |key: &rcgen::KeyPair| from_pem(a.cert.pem().as_bytes(), key.serialize_pem().as_bytes());
    assert!(with(&a.signing_key).is_ok());
    assert!(matches!(with(&b.signing_key), Err(SignInError::KeyMismatch)));
}
