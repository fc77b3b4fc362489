//! The control plane's keys. rustls does not accept a CA certificate as a server's own, so there are two.

use std::{fs, path::Path};

use anyhow::Result;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

/// The server's certificate is for loopback and these further names.
pub fn write(folder: &Path, names: &[String]) -> Result<()> {
    let mut authority = CertificateParams::new([])?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    authority.distinguished_name.push(DnType::CommonName, "keelson testbed");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate()?)?;
    let (server_key, account_key) = (KeyPair::generate()?, KeyPair::generate()?);
    let server = CertificateParams::new([&["127.0.0.1".into(), "localhost".into()], names].concat())?
        .signed_by(&server_key, &authority)?;
    for (name, pem) in [
        ("ca.crt", authority.pem()),
        ("server.crt", server.pem()),
        ("server.key", server_key.serialize_pem()),
        ("accounts.key", account_key.serialize_pem()),
        ("accounts.pub", account_key.public_key_pem()),
    ] {
        fs::write(folder.join(name), pem)?;
    }
    Ok(())
}

pub fn random_token() -> String {
    let bytes: [u8; 16] = ring::rand::generate(&ring::rand::SystemRandom::new()).expect("randomness").expose();
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}
