//! The load balancers that send traffic to nodes.

use std::{collections::BTreeSet, sync::Arc};

use keelson_api::marks;

use super::objects::BalancedService;
use crate::disruption::pod::Pod;

#[derive(Clone, Debug, Default)]
pub struct Balancers {
    /// The names of the CloudProviders that serve any.
    pub providers: BTreeSet<String>,
    /// Some other controller serves one.
    pub has_foreign: bool,
    /// The Services with `externalTrafficPolicy: Local`.
    local: Vec<Arc<BalancedService>>,
}

impl Balancers {
    pub fn of(services: &[Arc<BalancedService>]) -> Self {
        let mut balancers = Self::default();
        for service in services.iter().filter(|service| service.has_address()) {
            balancers.local.extend((service.spec.external_traffic_policy == "Local").then(|| service.clone()));
            match service.spec.load_balancer_class.strip_prefix(marks::PREFIX) {
                Some(provider) => drop(balancers.providers.insert(provider.into())),
                None => balancers.has_foreign = true,
            }
        }
        balancers
    }

    /// Whether any of them reaches this pod only through the pod's own node.
    pub fn route_locally_to(&self, pod: &Pod) -> bool {
        self.local.iter().any(|service| service.routes_locally_to(pod))
    }
}
