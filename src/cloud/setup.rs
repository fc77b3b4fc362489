//! A CloudProvider and its Secret, or why they cannot be used.

use std::time::Duration;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use keelson_api::{CloudProvider, cloud_provider::AzureSpec, marks, values::ValueError};
use kube::core::{ParseExpressionError, Selector};

use super::{
    context::CloudContext,
    error::{CloudError, CloudErrorKind},
    reason::CloudReason,
};
use crate::cluster::{ResourceRef, cache::Cache, meta::Meta};

/// The second is what the stock provider calls it in a Secret.
const CONFIG_KEYS: [&str; 2] = ["azure.json", "cloud-config"];

/// It has no `Debug`, since it holds credentials.
#[derive(PartialEq)]
pub struct ProviderSetup {
    pub azure: AzureSpec,
    pub config: ByteString,
    pub nodes: Selector,
    pub resync: Duration,
    /// The provider is being deleted, and serves only the Services that it has.
    pub is_terminating: bool,
}

#[derive(Debug, thiserror::Error)]
enum SetupError {
    #[error("the Secret {namespace}/{name} is absent; make it with {}", create_command(.namespace, .name))]
    NoSecret { namespace: String, name: String },
    #[error("the Secret {namespace}/{name} has no key azure.json; make it again with {}", create_command(.namespace, .name))]
    NoKey { namespace: String, name: String },
    #[error("the cloud controller may not read the Secret {namespace}/{name}; allow it with {}", grant_commands(.namespace, .name))]
    NoRight { namespace: String, name: String },
    #[error("resyncInterval: {0}")]
    ResyncInterval(ValueError),
    #[error("resyncInterval: it must be at least 1s")]
    ResyncIntervalTooShort,
    #[error("nodeSelector: {0}")]
    NodeSelector(ParseExpressionError),
}

fn create_command(namespace: &str, name: &str) -> String {
    format!("`kubectl -n {namespace} create secret generic {name} --from-file=azure.json`")
}

/// A Role of its own, since an upgrade would undo an edit of the shipped one.
fn grant_commands(namespace: &str, name: &str) -> String {
    let (create, role) = (format!("kubectl -n {namespace} create"), format!("keelson-cloud-{name}"));
    format!(
        "`{create} role {role} --verb=list,watch --resource=secrets --resource-name={name}` and \
         `{create} rolebinding {role} --role={role} --serviceaccount={namespace}:keelson-cloud`"
    )
}

/// Watches the one Secret that the provider names.
#[derive(Default)]
pub struct SetupWatch(Option<(String, Cache<Secret>)>);

impl SetupWatch {
    /// `None` until the Secret's watch has answered.
    pub fn read(&mut self, context: &CloudContext, name: &str) -> Option<Result<ProviderSetup, CloudError>> {
        let Some(provider) = context.caches.providers.get(name) else {
            let message = format!("there is no CloudProvider named {name}; create it, or correct loadBalancerClass");
            return Some(Err(CloudError::new(CloudReason::CloudProviderNotFound, CloudErrorKind::Account, message)));
        };
        if provider.is_paused() {
            let message = format!("cloudprovider/{name} is paused; remove its annotation {}", marks::PAUSED);
            return Some(Err(CloudError::new(CloudReason::CloudProviderPaused, CloudErrorKind::Account, message)));
        }
        let secret = &provider.spec.azure.config_secret;
        self.0.take_if(|(watched, _)| watched != secret);
        let (_, cache) = self.0.get_or_insert_with(|| {
            let target = ResourceRef::all::<Secret>().within(context.namespace).named(secret);
            (secret.clone(), Cache::watch(context.cluster, &target, &context.caches.signal))
        });
        match cache.error() {
            Some(error) if error.lacks_right() => {
                let refusal = SetupError::NoRight { namespace: context.namespace.into(), name: secret.clone() };
                Some(Err(CloudError::misconfigured(refusal)))
            }
            _ if !cache.is_current() => None,
            _ => Some(
                setup(&provider, cache.get_in(context.namespace, secret).as_deref(), context.namespace)
                    .map_err(CloudError::misconfigured),
            ),
        }
    }
}

fn setup(provider: &CloudProvider, secret: Option<&Secret>, namespace: &str) -> Result<ProviderSetup, SetupError> {
    let (spec, name) = (&provider.spec, &provider.spec.azure.config_secret);
    let secret = secret.ok_or_else(|| SetupError::NoSecret { namespace: namespace.into(), name: name.clone() })?;
    let config = CONFIG_KEYS.iter().find_map(|key| secret.data.as_ref()?.get(*key));
    let config = config.ok_or_else(|| SetupError::NoKey { namespace: namespace.into(), name: name.clone() })?;
    let nodes = spec.node_selector.clone().map(Selector::try_from).transpose();
    let resync = spec.resync_interval.parse().map_err(SetupError::ResyncInterval)?;
    if resync < Duration::from_secs(1) {
        return Err(SetupError::ResyncIntervalTooShort);
    }
    Ok(ProviderSetup {
        azure: spec.azure.clone(),
        config: config.clone(),
        nodes: nodes.map_err(SetupError::NodeSelector)?.unwrap_or_default(),
        resync,
        is_terminating: provider.is_terminating(),
    })
}
