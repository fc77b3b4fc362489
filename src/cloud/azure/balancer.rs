//! What a balancer should hold. Pure.
//!
//! A rule belongs to the Service whose UID is in its name. Frontends and probes may be shared, and go when nothing
//! refers to them. Children that Keelson did not name are sent back as they are.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
};

use serde_json::{Value, json};

use super::{
    annotations::AzureSettings,
    names::{Names, POOL, PREFIX, Side, service_in},
    probe::Probe,
    resource::{Provisioning, add_tags, child, children, envelope, has_tags, name, provisioning, satisfies, writable},
};
use crate::{
    cloud::provider::{FrontendPort, Protocol, Uid},
    json::{items, text},
    text::digest,
};

const FRONTENDS: &str = "frontendIPConfigurations";
const RULES: &str = "loadBalancingRules";
const PROBES: &str = "probes";
pub const POOLS: &str = "backendAddressPools";
/// What people may have added that refers to a frontend.
const FOREIGN: [&str; 3] = ["inboundNatRules", "inboundNatPools", "outboundRules"];

/// One Service's frontend, rules and probes on a balancer.
#[derive(Clone, Debug)]
pub struct ServiceEntries {
    pub frontend: Value,
    rules: Vec<Value>,
    probes: Vec<Value>,
}

/// `None` takes the Service off the balancer.
pub type EntryChanges<'a> = BTreeMap<&'a str, Option<&'a ServiceEntries>>;

pub fn public_frontend(address_id: &str) -> Value {
    let name = format!("{PREFIX}ip-{}", digest(&address_id.to_lowercase(), 16));
    json!({"name": name, "properties": {"publicIPAddress": {"id": address_id}}})
}

pub fn internal_frontend(names: &Names, service: &str, settings: &AzureSettings, live: &Value) -> Value {
    let own = format!("{PREFIX}{service}");
    let subnet = format!("{}/subnets/{}", names.network(), settings.subnet.as_deref().unwrap_or_default());
    let is_used_by = |frontend: &Value, is_user: &dyn Fn(Option<Uid>) -> bool| {
        let refers = |rule: &&Value| {
            text(&rule["properties"]["frontendIPConfiguration"]["id"]).eq_ignore_ascii_case(text(&frontend["id"]))
        };
        children(live, RULES).iter().filter(refers).any(|rule| is_user(owner(rule)))
    };
    let is_shared =
        |frontend: &Value| is_pinned(frontend) && is_used_by(frontend, &|user| user.as_deref() != Some(service));
    let current = children(live, FRONTENDS)
        .iter()
        .find(|frontend| is_used_by(frontend, &|user| user.as_deref() == Some(service)));
    // While others have pinned this Service's address, it stays pinned.
    let pinned_by_others = current
        .filter(|frontend| is_shared(frontend) && satisfies(&frontend["properties"]["subnet"]["id"], &json!(subnet)));
    let Some(ip) = settings.address.or(pinned_by_others.and_then(private_ip)) else {
        let is_free = |frontend: &&Value| name(frontend).starts_with(&own) && !is_shared(frontend);
        let name = current
            .filter(is_free)
            .map_or_else(|| format!("{own}-{}", digest(&subnet, 6)), |frontend| name(frontend).into());
        return json!({"name": name, "properties": {"subnet": {"id": subnet}, "privateIPAllocationMethod": "Dynamic"}});
    };
    // Pinning the address that a Service already has keeps its frontend. Only a pinned address can be shared.
    let existing = children(live, FRONTENDS).iter().find(|frontend| {
        private_ip(frontend) == Some(ip)
            && is_ours(frontend)
            && (name(frontend).starts_with(&own) || is_pinned(frontend))
    });
    let name = existing
        .map_or_else(|| format!("{PREFIX}ip-{}", ip.to_string().replace('.', "-")), |existing| name(existing).into());
    let properties = json!({"subnet": {"id": subnet}, "privateIPAllocationMethod": "Static", "privateIPAddress": ip});
    json!({"name": name, "properties": properties})
}

fn private_ip(frontend: &Value) -> Option<Ipv4Addr> {
    text(&frontend["properties"]["privateIPAddress"]).parse().ok()
}

fn is_pinned(frontend: &Value) -> bool {
    text(&frontend["properties"]["privateIPAllocationMethod"]).eq_ignore_ascii_case("Static")
}

fn is_ours(child: &Value) -> bool {
    name(child).to_lowercase().starts_with(PREFIX)
}

pub fn protocol_name(protocol: Protocol) -> &'static str {
    if protocol == Protocol::Tcp { "Tcp" } else { "Udp" }
}

impl ServiceEntries {
    pub fn new(names: &Names, service: &str, settings: &AzureSettings, frontend: Value) -> Self {
        let reference = |list: &str, child: &Value| json!({"id": format!("{}/{list}/{}", names.balancer(settings.side), name(child))});
        let probes: Vec<_> = settings.probes.iter().map(|probe| probe.as_ref().map(Probe::resource)).collect();
        let rule = |(port, probe): (&FrontendPort, &Option<Value>)| {
            let protocol = protocol_name(port.protocol);
            let mut properties = json!({
                "protocol": protocol,
                "frontendPort": port.port,
                // With a floating IP the packet keeps the Service's address and port, which kube-proxy routes.
                "backendPort": port.port,
                "enableFloatingIP": true,
                "disableOutboundSnat": true,
                "loadDistribution": if settings.request.has_client_affinity { "SourceIP" } else { "Default" },
                "frontendIPConfiguration": reference(FRONTENDS, &frontend),
                "backendAddressPool": {"id": names.pool(settings.side)},
            });
            if let Some(probe) = probe {
                properties["probe"] = reference(PROBES, probe);
            }
            if port.protocol == Protocol::Tcp {
                properties["enableTcpReset"] = json!(true);
                properties["idleTimeoutInMinutes"] = json!(settings.idle_minutes);
            }
            json!({"name": format!("{PREFIX}{service}-{}-{}", protocol.to_lowercase(), port.port), "properties": properties})
        };
        let rules = settings.request.ports.iter().zip(&probes).map(rule).collect();
        Self { rules, probes: probes.into_iter().flatten().collect(), frontend }
    }

    pub fn are_in(&self, live: &Value, service: &str) -> bool {
        let is_in =
            |list: &str, wanted: &Value| child(live, list, name(wanted)).is_some_and(|live| satisfies(live, wanted));
        // `satisfies` lets a live rule have more than is wanted.
        let has_probe = |rule: &Value| !rule["properties"]["probe"].is_null();
        let has_unwanted_probe =
            |rule: &Value| !has_probe(rule) && child(live, RULES, name(rule)).is_some_and(has_probe);
        is_in(FRONTENDS, &self.frontend)
            && self.probes.iter().all(|probe| is_in(PROBES, probe))
            && self.rules.iter().all(|rule| is_in(RULES, rule) && !has_unwanted_probe(rule))
            && children(live, RULES).iter().filter(|rule| owner(rule).as_deref() == Some(service)).count()
                == self.rules.len()
    }

    fn live_frontend<'a>(&self, live: &'a Value) -> Option<&'a Value> {
        child(live, FRONTENDS, name(&self.frontend))
    }

    pub fn has_new_frontend(&self, live: &Value) -> bool {
        self.live_frontend(live).is_none()
    }

    /// A frontend's zones cannot change, so only a new one gets the region's.
    pub fn set_zones(&mut self, live: &Value, of_region: &[String]) {
        let zones = self.live_frontend(live).map_or_else(|| json!(of_region), |frontend| frontend["zones"].clone());
        if !items(&zones).is_empty() {
            self.frontend["zones"] = zones;
        }
    }

    pub fn private_ip(&self, live: &Value) -> Option<Ipv4Addr> {
        private_ip(self.live_frontend(live)?)
    }

    /// The names and addresses by which an error from ARM may refer to this Service.
    pub fn identifiers(&self) -> impl Iterator<Item = &str> {
        let properties = &self.frontend["properties"];
        let address = text(&properties["publicIPAddress"]["id"]);
        let words =
            self.rules.iter().map(name).chain([name(&self.frontend), address, text(&properties["privateIPAddress"])]);
        words.filter(|word| !word.is_empty())
    }
}

fn owner(rule: &Value) -> Option<Uid> {
    service_in(name(rule), PREFIX)
}

pub fn services_on(live: &Value) -> BTreeSet<Uid> {
    children(live, RULES).iter().filter_map(owner).collect()
}

pub fn uses_address(live: &Value, address: &Value) -> bool {
    let wanted = json!({"properties": {"publicIPAddress": {"id": address["id"]}}});
    children(live, FRONTENDS).iter().any(|frontend| satisfies(frontend, &wanted))
}

/// The body to PUT, or `None` if nothing would be left of the balancer.
pub fn compose(names: &Names, side: Side, live: &Value, changes: &EntryChanges) -> Option<Value> {
    let echo = |list: &str| children(live, list).iter().map(writable);
    let entries = || changes.values().flatten();
    let is_kept = |rule: &Value| owner(rule).is_none_or(|service| !changes.contains_key(service.as_str()));
    let rules: Vec<Value> =
        echo(RULES).filter(is_kept).chain(entries().flat_map(|entries| entries.rules.clone())).collect();
    let mut properties: Value = FOREIGN.iter().map(|list| (*list, echo(list).collect::<Value>())).collect();
    properties[RULES] = json!(rules);

    let mut references = BTreeSet::new();
    collect_ids(&properties, &mut references);
    let shared = |list: &str, wanted: Vec<&Value>| {
        let mut by_name: BTreeMap<String, Value> =
            echo(list).map(|child| (name(&child).to_lowercase(), child)).collect();
        for mut child in wanted.into_iter().cloned() {
            // A frontend's zones cannot change.
            if let Some(zones) = by_name.get(name(&child)).and_then(|old| old.get("zones")) {
                child["zones"] = zones.clone();
            }
            by_name.insert(name(&child).to_owned(), child);
        }
        let is_used = |child: &Value| {
            references.contains(&format!("{}/{list}/{}", names.balancer(side), name(child)).to_lowercase())
        };
        by_name.into_values().filter(|child| !is_ours(child) || is_used(child)).collect::<Value>()
    };
    properties[FRONTENDS] = shared(FRONTENDS, entries().map(|entries| &entries.frontend).collect());
    properties[PROBES] = shared(PROBES, entries().flat_map(|entries| &entries.probes).collect());
    // The pool's members are written through its own resource. Here it is only echoed, or made.
    let new_pool = child(live, POOLS, POOL).is_none().then(|| json!({"name": POOL, "properties": {}}));
    properties[POOLS] = echo(POOLS).chain(new_pool).collect();

    let mut all = [FRONTENDS, PROBES, POOLS].into_iter().flat_map(|list| items(&properties[list]));
    if all.all(|child| name(child).eq_ignore_ascii_case(POOL)) {
        return None;
    }
    let mut body = if live.is_null() {
        json!({"location": names.placement.location, "sku": {"name": "Standard"}})
    } else {
        envelope(live)
    };
    add_tags(&mut body, &names.tags(None));
    body["properties"] = properties;
    Some(body)
}

fn collect_ids(value: &Value, ids: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => {
            ids.extend(fields.get("id").and_then(Value::as_str).map(str::to_lowercase));
            fields.values().for_each(|value| collect_ids(value, ids));
        }
        Value::Array(values) => values.iter().for_each(|value| collect_ids(value, ids)),
        _ => {}
    }
}

/// Whether the balancer needs a write even if no Service's entries change.
pub fn needs_repair(names: &Names, side: Side, live: &Value) -> bool {
    let differs = |composed: Value| {
        [FRONTENDS, PROBES, POOLS].iter().any(|list| children(&composed, list).len() != children(live, list).len())
    };
    !live.is_null()
        && (provisioning(live) == Provisioning::Failed
            || !has_tags(live, &names.tags(None))
            || compose(names, side, live, &EntryChanges::new()).is_none_or(differs))
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::cloud::{
        azure::{annotations, names::example},
        provider::BalancerRequest,
    };

    fn uid(number: usize) -> String {
        format!("00000000-0000-0000-0000-{number:012}")
    }

    fn entries(service: usize, address: usize, ports: &[u16]) -> ServiceEntries {
        let port = |port: &u16| FrontendPort::bare(Protocol::Udp, *port);
        let (request, names) =
            (BalancerRequest { ports: ports.iter().map(port).collect(), ..BalancerRequest::default() }, example());
        ServiceEntries::new(
            &names,
            &uid(service),
            &annotations::read(&request, &names.placement).unwrap(),
            public_frontend(&format!("/ip{address}")),
        )
    }

    fn after(live: &Value, service: usize, entries: Option<&ServiceEntries>) -> Value {
        compose(&example(), Side::Public, live, &EntryChanges::from([(uid(service).as_str(), entries)]))
            .unwrap_or_default()
    }

    #[test]
    fn what_people_added_stays_and_keeps_the_frontend_that_it_uses() {
        let entries = entries(1, 1, &[53]);
        let mut live = after(&Value::Null, 1, Some(&entries));
        let frontend = &live["properties"][RULES][0]["properties"]["frontendIPConfiguration"];
        live["properties"]["outboundRules"] =
            json!([{"name": "egress", "etag": "1", "properties": {FRONTENDS: [frontend]}}]);
        let left = after(&live, 1, None);
        assert_eq!([RULES, PROBES, FRONTENDS, "outboundRules"].map(|list| children(&left, list).len()), [0, 0, 1, 1]);
        assert!(!left.to_string().contains("etag"));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_change_to_one_service_settles_and_touches_no_other(steps in vec((0..4usize, 0..3usize, 0..3u16), 0..12)) {
            let (mut live, mut wanted) = (Value::Null, BTreeMap::new());
            for (service, address, ports) in steps {
                wanted.remove(&service);
                wanted.extend((ports > 0).then(|| (service, entries(service, address, &Vec::from_iter(1..=ports)))));
                live = after(&live, service, wanted.get(&service));
                prop_assert!(wanted.iter().all(|(service, entries)| entries.are_in(&live, &uid(*service))));
                prop_assert_eq!(services_on(&live), wanted.keys().map(|service| uid(*service)).collect());
                prop_assert_eq!(live.is_null(), wanted.is_empty());
                prop_assert!(!needs_repair(&example(), Side::Public, &live));
            }
        }
    }
}
