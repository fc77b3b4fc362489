//! Trusts one certificate, by its digest. Its names and dates are not looked at, since a factory's are seldom right.

use std::sync::Arc;

use ring::digest::{SHA256, digest};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, Error, OtherError, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls13_signature_with_raw_key},
    pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime},
};

#[derive(Debug)]
pub struct PinnedCertificate {
    /// In lower-case hex.
    sha256: String,
    algorithms: WebPkiSupportedAlgorithms,
}

#[derive(thiserror::Error)]
#[error("its SHA-256 is {0}")]
struct OtherCertificate(String);

// rustls shows the cause of a refusal in this form.
impl std::fmt::Debug for OtherCertificate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        std::fmt::Display::fmt(self, f)
    }
}

impl PinnedCertificate {
    /// As `sha256sum` or `openssl x509 -fingerprint` prints the digest.
    pub fn parse(text: &str) -> Option<Self> {
        let sha256 = text.trim().replace(':', "").to_lowercase();
        let algorithms = super::trust::builder().crypto_provider().signature_verification_algorithms;
        (sha256.len() == 64 && sha256.bytes().all(|it| it.is_ascii_hexdigit())).then_some(Self { sha256, algorithms })
    }

    pub fn into_config(self) -> ClientConfig {
        super::trust::builder().dangerous().with_custom_certificate_verifier(Arc::new(self)).with_no_client_auth()
    }
}

/// Read as an authority's would be, since only that way accepts X.509 v1.
fn public_key(certificate: &CertificateDer) -> Result<SubjectPublicKeyInfoDer<'static>, Error> {
    let anchor = webpki::anchor_from_trusted_cert(certificate).map_err(|_| CertificateError::BadEncoding)?;
    let fields = &*anchor.subject_public_key_info;
    // It gives the fields without their DER sequence.
    let header = match u16::try_from(fields.len()).map_err(|_| CertificateError::BadEncoding)?.to_be_bytes() {
        [0, length @ ..0x80] => vec![0x30, length],
        [0, length] => vec![0x30, 0x81, length],
        [high, low] => vec![0x30, 0x82, high, low],
    };
    Ok([&header, fields].concat().into())
}

impl ServerCertVerifier for PinnedCertificate {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        _chain: &[CertificateDer],
        _name: &ServerName,
        _ocsp: &[u8],
        _now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let sha256 = String::from_iter(digest(&SHA256, own).as_ref().iter().map(|byte| format!("{byte:02x}")));
        match sha256 == self.sha256 {
            true => Ok(ServerCertVerified::assertion()),
            false => Err(CertificateError::Other(OtherError(Arc::new(OtherCertificate(sha256)))).into()),
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        let key = public_key(own)?;
        let key = webpki::RawPublicKeyEntity::try_from(&key).map_err(|_| CertificateError::BadEncoding)?;
        let of_scheme = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = of_scheme.flat_map(|(_, algorithms)| *algorithms);
        match algorithms.any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok()) {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature_with_raw_key(message, &public_key(own)?, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
