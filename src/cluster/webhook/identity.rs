//! A webhook's Secret: the certificate that each replica serves, and the token by which it knows the API server.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use keelson_api::marks;
use rustls::{
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::secret_name;
use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        cache::{Cache, ChangeSignal, lock},
    },
    http::ca::{CaSet, token_digest},
};

struct ServingCredentials {
    ca_set: CaSet,
    /// Of the tokens that the API server may have in its path.
    token_digests: [String; 3],
    leaf: Arc<CertifiedKey>,
}

pub struct WebhookIdentity {
    /// Where the API server reaches it, if not by Service.
    pub url: Option<String>,
    controller: &'static str,
    namespace: String,
    cluster: Cluster,
    signal: ChangeSignal,
    secret: Cache<Secret>,
    credentials: Mutex<Option<ServingCredentials>>,
}

impl WebhookIdentity {
    pub fn start(
        cluster: &Cluster,
        controller: &'static str,
        namespace: &str,
        url: Option<String>,
        signal: &ChangeSignal,
    ) -> Arc<Self> {
        let target = ResourceRef::all::<Secret>().within(namespace).named(&secret_name(controller));
        Arc::new(Self {
            url,
            controller,
            namespace: namespace.into(),
            cluster: cluster.clone(),
            signal: signal.clone(),
            secret: Cache::watch(cluster, &target, signal),
            credentials: Mutex::default(),
        })
    }

    pub fn is_current(&self) -> bool {
        self.secret.is_current()
    }

    pub fn can_serve(&self) -> bool {
        lock(&self.credentials).is_some()
    }

    /// The API server sends no client certificate, so the token in the registration's path stands for it.
    pub fn accepts(&self, token: &str) -> bool {
        lock(&self.credentials).as_ref().is_some_and(|it| it.token_digests.contains(&token_digest(token)))
    }

    pub fn is_paused(&self) -> bool {
        self.stored().is_some_and(|secret| marks::is_on(marks::annotation(&secret.metadata, marks::PAUSED)))
    }

    /// As a message names it.
    pub fn address(&self) -> String {
        self.url.clone().unwrap_or_else(|| format!("the Service {}/{}", self.namespace, self.controller))
    }

    fn stored(&self) -> Option<Arc<Secret>> {
        self.secret.get_in(&self.namespace, &secret_name(self.controller))
    }

    fn host_names(&self) -> Vec<String> {
        let host_of = |url: &String| Some(url.parse::<http::Uri>().ok()?.host()?.trim_matches(['[', ']']).to_owned());
        let service = format!("{}.{}.svc", self.controller, self.namespace);
        [service].into_iter().chain(self.url.as_ref().and_then(host_of)).collect()
    }

    /// A Secret that is deleted or damaged takes nothing away: the leader writes it again from memory.
    pub async fn follow_secret(&self) -> Infallible {
        let (mut changes, mut seen) = (self.signal.subscribe(), None);
        loop {
            let secret = self.stored();
            if secret != seen
                && let Some(ca_set) = secret.as_deref().and_then(CaSet::read)
            {
                match ca_set.leaf(&self.host_names()) {
                    Ok(leaf) => {
                        *lock(&self.credentials) =
                            Some(ServingCredentials { token_digests: ca_set.token_digests(), ca_set, leaf })
                    }
                    Err(error) => tracing::error!(
                        "the Secret {} holds no usable key ({error}); delete it to have a new one made",
                        secret_name(self.controller)
                    ),
                }
                self.signal.send_replace(());
            }
            seen = secret;
            let _ = changes.changed().await;
        }
    }

    /// For the leader. Creates or rotates the Secret, and returns its authorities once this replica serves with them.
    /// The next authority may sign only once the API server is known to trust it, which `is_trusted` says.
    pub async fn ensure_secret(
        &self,
        rotate_after: Duration,
        is_trusted: impl Fn(&CaSet) -> bool,
    ) -> Result<Option<CaSet>, ApiError> {
        let (secret, name, now) = (self.stored(), secret_name(self.controller), Timestamp::now());
        let serving = lock(&self.credentials).as_ref().map(|credentials| credentials.ca_set.clone());
        let new = match (secret.as_deref().and_then(CaSet::read), serving) {
            (Some(stored), serving) if serving.as_ref() != Some(&stored) => return Ok(None),
            (Some(stored), _) if !is_trusted(&stored) || !stored.until_due(rotate_after, now).is_zero() => {
                return Ok(Some(stored));
            }
            (_, Some(serving)) if is_trusted(&serving) => serving.rotated(now),
            (_, Some(serving)) => Ok(serving),
            (_, None) => CaSet::new(now),
        };
        let Ok(new) = new.inspect_err(|error| tracing::error!("cannot make a key: {error}")) else { return Ok(None) };
        let written: Secret = match &secret {
            Some(secret) => self.cluster.patch_if_unchanged(&**secret, new.secret(&name)).await?,
            None => {
                self.cluster.create(&ResourceRef::all::<Secret>().within(&self.namespace), &new.secret(&name)).await?
            }
        };
        tracing::info!("wrote the Secret {name}");
        self.secret.remember(written);
        Ok(None)
    }
}

impl std::fmt::Debug for WebhookIdentity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.controller)
    }
}

impl ResolvesServerCert for WebhookIdentity {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        lock(&self.credentials).as_ref().map(|credentials| credentials.leaf.clone())
    }
}
