//! The leader's TLS handshakes with each step's server, so that `Active` shows a certificate that does not verify.
//!
//! No request is sent. A server that does not answer says nothing about its certificate, so the last verdict stands.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::Uri;
use rustls::{CertificateError, ClientConfig, RootCertStore, pki_types::ServerName};
use tokio::{io::AsyncWriteExt, net::TcpStream, task::JoinSet};
use tokio_rustls::TlsConnector;

use super::{
    client::StepEndpoint,
    error::{CertificateProblem, StepProblem},
    plan::AdmissionPlan,
};
use crate::cluster::cache::{ChangeSignal, lock};

const HANDSHAKE_EVERY: Duration = Duration::from_secs(10);
const HANDSHAKE_WITHIN: Duration = Duration::from_secs(3);

type Verdict = Result<(), StepProblem>;

struct RepeatedHandshake {
    endpoint: StepEndpoint,
    verdict: Arc<Mutex<Verdict>>,
    /// Dropping it ends the task.
    _task: JoinSet<()>,
}

/// By the step's name.
#[derive(Default)]
pub struct Handshakes(HashMap<String, RepeatedHandshake>);

impl Handshakes {
    pub fn keep_only(&mut self, plan: &AdmissionPlan) {
        self.0.retain(|step, _| plan.step(step).is_some());
    }

    pub fn stop(&mut self, step: &str) {
        self.0.remove(step);
    }

    /// Starts the handshakes if the endpoint is new. `signal` is sent when the verdict changes.
    pub fn check(&mut self, step: &str, endpoint: StepEndpoint, signal: &ChangeSignal) -> Result<(), StepProblem> {
        if self.0.get(step).is_none_or(|known| known.endpoint != endpoint) {
            let (verdict, mut task) =
                (Arc::new(Mutex::new(Err(StepProblem::CertificateNotCheckedYet))), JoinSet::new());
            task.spawn(repeat(endpoint.clone(), verdict.clone(), signal.clone()));
            self.0.insert(step.into(), RepeatedHandshake { endpoint, verdict, _task: task });
        }
        lock(&self.0[step].verdict).clone()
    }
}

async fn repeat(endpoint: StepEndpoint, verdict: Arc<Mutex<Verdict>>, signal: ChangeSignal) {
    let connector = connector(&endpoint);
    loop {
        let found = tokio::time::timeout(HANDSHAKE_WITHIN, handshake(&connector, &endpoint)).await.ok().flatten();
        let before = lock(&verdict).clone();
        let after = match (found, &before) {
            (Some(found), _) => found.map_err(StepProblem::Certificate),
            (None, Err(StepProblem::CertificateNotCheckedYet)) => Err(StepProblem::CertificateNotSeen),
            (None, _) => before.clone(),
        };
        if after != before {
            *lock(&verdict) = after;
            signal.send_replace(());
        }
        tokio::time::sleep(HANDSHAKE_EVERY).await;
    }
}

fn connector(endpoint: &StepEndpoint) -> TlsConnector {
    #[expect(deprecated, reason = "rustls deprecates every way to choose ring, which kube uses too")]
    let tls = ClientConfig::builder();
    let tls = match &endpoint.ca_bundle {
        Some(bundle) => tls.dangerous().with_custom_certificate_verifier(Arc::new(bundle.authorities.clone())),
        None => {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            tls.with_root_certificates(roots)
        }
    };
    let mut config = tls.with_no_client_auth();
    // A resumed session shows no certificate.
    config.resumption = rustls::client::Resumption::disabled();
    Arc::new(config).into()
}

/// `None` if no certificate was seen.
async fn handshake(connector: &TlsConnector, endpoint: &StepEndpoint) -> Option<Result<(), CertificateProblem>> {
    let url = endpoint.url.parse::<Uri>().ok().filter(|url| url.scheme_str() == Some("https"))?;
    let host = url.host()?.trim_matches(['[', ']']);
    let name = endpoint.server_name.as_deref().unwrap_or(host);
    let stream = TcpStream::connect((host, url.port_u16().unwrap_or(443))).await.ok()?;
    match connector.connect(ServerName::try_from(name.to_owned()).ok()?, stream).await {
        Ok(mut stream) => {
            let _ = stream.shutdown().await;
            Some(Ok(()))
        }
        Err(error) => match error.get_ref()?.downcast_ref::<rustls::Error>()? {
            rustls::Error::InvalidCertificate(error) => Some(Err(problem(error, name))),
            _ => None,
        },
    }
}

/// rustls quotes the present time, which would change the step's status at each handshake.
fn problem(error: &CertificateError, name: &str) -> CertificateProblem {
    use CertificateError::*;
    match error {
        Expired | ExpiredContext { .. } => CertificateProblem::Expired,
        NotValidYet | NotValidYetContext { .. } => CertificateProblem::NotValidYet,
        NotValidForName | NotValidForNameContext { .. } => CertificateProblem::OtherName(name.into()),
        UnknownIssuer | BadSignature => CertificateProblem::UnknownAuthority,
        other => CertificateProblem::Other(other.to_string()),
    }
}
