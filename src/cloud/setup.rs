//! A CloudProvider and its Secret, or why they cannot be used.

use std::time::Duration;

use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::core::Selector;

use super::{
    controller::Context,
    fault::{Fault, Kind},
};
use crate::{
    api::{CloudProvider, cloud_provider::AzureSpec, marks},
    cluster::{Target, cache::Cache, stored::Stored},
};

/// The second is what the stock provider calls it in a Secret.
const CONFIG_KEYS: [&str; 2] = ["azure.json", "cloud-config"];

/// It has no `Debug`, since it holds credentials.
#[derive(PartialEq)]
pub struct Setup {
    pub azure: AzureSpec,
    pub config: ByteString,
    pub nodes: Selector,
    pub resync: Duration,
    /// The provider is being deleted, and serves only the Services that it has.
    pub is_closing: bool,
}

/// Watches the one Secret that the provider names.
#[derive(Default)]
pub struct SetupWatch(Option<(String, Cache<Secret>)>);

impl SetupWatch {
    /// `None` until the Secret's watch has answered.
    pub fn read(&mut self, context: &Context, name: &str) -> Option<Result<Setup, Fault>> {
        let Some(provider) = context.caches.providers.get(name) else {
            let message = format!("there is no CloudProvider named {name}; create it, or correct loadBalancerClass");
            return Some(Err(Fault::new("CloudProviderNotFound", Kind::Account, message)));
        };
        if provider.is_paused() {
            let message = format!("cloudprovider/{name} is paused; remove its annotation {}", marks::PAUSED);
            return Some(Err(Fault::new("CloudProviderPaused", Kind::Account, message)));
        }
        let secret = &provider.spec.azure.config_secret;
        self.0.take_if(|(watched, _)| watched != secret);
        let (_, cache) = self.0.get_or_insert_with(|| {
            let target = Target::all::<Secret>().within(context.namespace).named(secret);
            (secret.clone(), Cache::watch(context.cluster, &target, &context.caches.bell))
        });
        match cache.fault() {
            Some(error) if error.lacks_right() => Some(Err(Fault::misconfigured(error.to_string()))),
            _ if !cache.is_current() => None,
            _ => Some(
                setup(&provider, cache.get_in(context.namespace, secret).as_deref(), context.namespace)
                    .map_err(Fault::misconfigured),
            ),
        }
    }
}

fn setup(provider: &CloudProvider, secret: Option<&Secret>, namespace: &str) -> Result<Setup, String> {
    let (spec, name) = (&provider.spec, &provider.spec.azure.config_secret);
    let create = format!("`kubectl -n {namespace} create secret generic {name} --from-file=azure.json`");
    let secret = secret.ok_or_else(|| format!("the Secret {namespace}/{name} is absent; make it with {create}"))?;
    let config = CONFIG_KEYS.iter().find_map(|key| secret.data.as_ref()?.get(*key));
    let config = config
        .ok_or_else(|| format!("the Secret {namespace}/{name} has no key azure.json; make it again with {create}"))?;
    let nodes = spec.node_selector.clone().map(Selector::try_from).transpose();
    let resync = spec.resync_interval.parse().map_err(|why| format!("resyncInterval: {why}"))?;
    if resync < Duration::from_secs(1) {
        return Err("resyncInterval: it must be at least 1s".into());
    }
    Ok(Setup {
        azure: spec.azure.clone(),
        config: config.clone(),
        nodes: nodes.map_err(|why| format!("nodeSelector: {why}"))?.unwrap_or_default(),
        resync,
        is_closing: provider.is_terminating(),
    })
}
