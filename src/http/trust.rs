//! A bundle of certificates to trust, read as the API server reads a webhook's.

use std::sync::Arc;

use rustls::{
    ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime, pem::PemObject},
    server::ParsedCertificate,
};

#[derive(Clone, Debug)]
pub struct Authorities {
    certificates: Vec<CertificateDer<'static>>,
    verifier: Arc<WebPkiServerVerifier>,
}

impl Authorities {
    /// `None` if it holds no usable certificate.
    pub fn from_pem(pem: &[u8]) -> Option<Self> {
        let certificates: Vec<_> =
            CertificateDer::pem_slice_iter(pem.strip_prefix(b"\xef\xbb\xbf").unwrap_or(pem)).flatten().collect();
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        #[expect(deprecated, reason = "rustls deprecates every way to choose ring, which kube uses too")]
        let verifier = WebPkiServerVerifier::builder(roots.into()).build().ok()?;
        Some(Self { certificates, verifier })
    }

    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        &self.certificates
    }

    pub fn into_config(self) -> ClientConfig {
        builder().dangerous().with_custom_certificate_verifier(Arc::new(self)).with_no_client_auth()
    }
}

/// Trusts the system's certificate authorities, or those in `SSL_CERT_FILE`, and these.
pub fn system_roots_and(others: &[CertificateDer<'static>]) -> ClientConfig {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(others.iter().cloned());
    builder().with_root_certificates(roots).with_no_client_auth()
}

#[expect(deprecated, reason = "rustls deprecates every way to choose ring, which kube uses too")]
pub(super) fn builder() -> rustls::ConfigBuilder<ClientConfig, rustls::WantsVerifier> {
    ClientConfig::builder()
}

impl ServerCertVerifier for Authorities {
    fn verify_server_cert(
        &self,
        own: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let verified = self.verifier.verify_server_cert(own, chain, name, ocsp, now);
        // Many webhooks serve the very certificate that is in their bundle. Go accepts that even if it is an authority's.
        // Its dates are checked before that, so an expired one is refused here too.
        let is_authority = matches!(
            &verified,
            Err(rustls::Error::InvalidCertificate(
                rustls::CertificateError::Other(_) | rustls::CertificateError::UnknownIssuer
            ))
        );
        if is_authority && self.certificates.contains(own) {
            return verify_server_name(&ParsedCertificate::try_from(own)?, name)
                .map(|()| ServerCertVerified::assertion());
        }
        verified
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier.verify_tls12_signature(message, own, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        own: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.verifier.verify_tls13_signature(message, own, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.verifier.supported_verify_schemes()
    }
}
