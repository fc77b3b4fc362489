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

fn sha256(certificate: &[u8]) -> String {
    digest(&SHA256, certificate).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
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
        let sha256 = sha256(own);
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

#[cfg(test)]
mod tests {
    use rustls::{
        ServerConfig, SupportedProtocolVersion,
        pki_types::PrivateKeyDer,
        sign::{CertifiedKey, SingleCertAndKey},
        version::{TLS12, TLS13},
    };
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    async fn is_accepted(version: &'static SupportedProtocolVersion, is_pinned: bool, has_its_key: bool) -> bool {
        let [own, other] = [0, 1].map(|_| rcgen::generate_simple_self_signed([]).unwrap());
        let provider = super::super::trust::builder().crypto_provider().clone();
        let key = PrivateKeyDer::try_from(if has_its_key { &own } else { &other }.signing_key.serialize_der()).unwrap();
        let served =
            CertifiedKey::new(vec![own.cert.der().clone()], provider.key_provider.load_private_key(key).unwrap());
        let server = ServerConfig::builder_with_provider(provider).with_protocol_versions(&[version]).unwrap();
        let server = server.with_no_client_auth().with_cert_resolver(Arc::new(SingleCertAndKey::from(served)));
        let pin = sha256(if is_pinned { &own } else { &other }.cert.der()).to_uppercase();
        let client = TlsConnector::from(Arc::new(PinnedCertificate::parse(&pin).unwrap().into_config()));
        let (near, far) = tokio::io::duplex(1 << 16);
        let handshakes =
            (client.connect("bmc".try_into().unwrap(), near), TlsAcceptor::from(Arc::new(server)).accept(far));
        futures::future::join(handshakes.0, handshakes.1).await.0.is_ok()
    }

    #[tokio::test]
    async fn a_server_must_show_the_pinned_certificate_and_hold_its_key() {
        for version in [&TLS12, &TLS13] {
            assert!(is_accepted(version, true, true).await);
            assert!(!is_accepted(version, false, true).await && !is_accepted(version, true, false).await);
        }
    }
}
