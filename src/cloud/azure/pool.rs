//! The pool of node addresses. Pure.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{
    names::Names,
    resource::{Provisioning, children, provisioning},
};
use crate::{cloud::provider::Backend, json::text};

pub fn members(pool: &Value) -> &[Value] {
    children(pool, "loadBalancerBackendAddresses")
}

/// A node with no provider id is taken on its address alone, as on clusters with no cloud controller manager.
pub fn is_on_azure(backend: &Backend) -> bool {
    backend.provider_id.is_empty() || backend.provider_id.to_lowercase().starts_with("azure://")
}

/// The body to PUT, if the pool is not as wanted. It is never emptied: nodes that are meant to leave serve better than none.
pub fn change(names: &Names, pool: &Value, backends: &[&Backend]) -> Option<Value> {
    let wanted: BTreeSet<String> = backends.iter().map(|backend| backend.address.to_string()).collect();
    let address = |member: &Value| text(&member["properties"]["ipAddress"]).to_owned();
    let is_as_wanted =
        wanted == members(pool).iter().map(address).collect() && provisioning(pool) != Provisioning::Failed;
    if wanted.is_empty() || is_as_wanted {
        return None;
    }
    // Named by address, since a node's name may be longer than Azure allows, and two nodes may claim one address.
    let member = |ip: &String| {
        let mut properties = json!({"ipAddress": ip, "virtualNetwork": {"id": names.network()}});
        let state = members(pool)
            .iter()
            .find(|member| address(member) == *ip)
            .map(|member| &member["properties"]["adminState"]);
        if let Some(state @ Value::String(_)) = state {
            properties["adminState"] = state.clone();
        }
        json!({"name": format!("node-{}", ip.replace('.', "-")), "properties": properties})
    };
    Some(json!({"properties": {"loadBalancerBackendAddresses": wanted.iter().map(member).collect::<Vec<_>>()}}))
}
