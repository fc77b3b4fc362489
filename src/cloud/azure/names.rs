//! The names, ids and tags of what a provider makes. Resources are found again by them, so they must never change.

use serde_json::{Map, Value};

use super::{location::AzureLocation, resource};
use crate::{cloud::provider::Uid, text::digest};

/// Every name that Keelson gives begins so. The stock provider leaves such names alone.
pub const PREFIX: &str = "keelson-";
pub const POOL: &str = "keelson-nodes";
const OWNER_TAG: &str = "keelson-owner";
const SERVICE_TAG: &str = "keelson-service-uid";
/// Says that the DNS label is Keelson's to remove.
pub const LABEL_TAG: &str = "keelson-dns-label";
const UID_LENGTH: usize = 36;

/// The stock provider takes a resource with one of its own tags for its own.
pub fn is_reserved_tag(key: &str) -> bool {
    let key = key.to_lowercase();
    key == "service" || key.starts_with("k8s-azure-") || key.starts_with(PREFIX)
}

/// The Service whose UID follows the prefix in this name.
pub fn service_in(name: &str, prefix: &str) -> Option<Uid> {
    let uid = name.to_lowercase().strip_prefix(prefix)?.get(..UID_LENGTH)?.to_owned();
    uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-').then_some(uid)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Side {
    Public,
    Internal,
}

pub const SIDES: [Side; 2] = [Side::Public, Side::Internal];

pub struct Names {
    pub placement: AzureLocation,
    owner: String,
    /// The prefix and a digest of the owner: the start of every name outside the provider's own balancers.
    pub owner_prefix: String,
}

impl Names {
    pub fn new(placement: AzureLocation, owner: &str) -> Self {
        Self { placement, owner: owner.into(), owner_prefix: format!("{PREFIX}{}-", digest(owner, 10)) }
    }

    fn collection(&self, group: &str, kind: &str) -> String {
        format!(
            "/subscriptions/{}/resourceGroups/{group}/providers/Microsoft.Network/{kind}",
            self.placement.subscription
        )
    }

    pub fn network_provider(&self) -> String {
        format!("/subscriptions/{}/providers/Microsoft.Network", self.placement.subscription)
    }

    pub fn balancer(&self, side: Side) -> String {
        let side = if side == Side::Public { "public" } else { "internal" };
        format!("{}/{}{side}", self.collection(&self.placement.balancer_group, "loadBalancers"), self.owner_prefix)
    }

    pub fn pool(&self, side: Side) -> String {
        format!("{}/backendAddressPools/{POOL}", self.balancer(side))
    }

    /// The public addresses of a resource group, in lower case so that it can serve as a key.
    pub fn addresses(&self, group: Option<&str>) -> String {
        self.collection(&group.unwrap_or(&self.placement.group).to_lowercase(), "publicIPAddresses")
    }

    pub fn address_name(&self, service: &str) -> String {
        format!("{}{service}", self.owner_prefix)
    }

    pub fn network(&self) -> String {
        format!("{}/{}", self.collection(&self.placement.network.0, "virtualNetworks"), self.placement.network.1)
    }

    pub fn security_group(&self) -> Option<String> {
        let (group, name) = self.placement.security_group.as_ref()?;
        Some(format!("{}/{name}", self.collection(group, "networkSecurityGroups")))
    }

    /// Their size does not depend on how many Services there are.
    pub fn tags(&self, service: Option<&str>) -> Map<String, Value> {
        let configured = self.placement.tags.iter().map(|(key, value)| (key.as_str(), value.as_str()));
        let own = [(OWNER_TAG, self.owner.as_str())].into_iter().chain(service.map(|uid| (SERVICE_TAG, uid)));
        resource::distinct_tags(configured.chain(own))
    }

    /// The Service that this provider made the address for. The name decides: tags get copied and replaced.
    pub fn service_of(&self, address: &Value) -> Option<Uid> {
        let name = resource::name(address);
        service_in(name, &self.owner_prefix).filter(|service| name.eq_ignore_ascii_case(&self.address_name(service)))
    }
}

#[cfg(test)]
pub fn example() -> Names {
    let placement = AzureLocation {
        subnet: Some("nodes".into()),
        security_group: Some(("g".into(), "nsg".into())),
        group: "g".into(),
        ..AzureLocation::default()
    };
    Names::new(placement, "cluster/azure")
}

#[test]
fn stored_names_never_change() {
    assert_eq!(example().address_name("uid"), "keelson-797b7539fc-uid");
}
