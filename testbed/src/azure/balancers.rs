//! What Azure checks of a load balancer, and where it would send a connection.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Cloud, Reply, children, network::refuse, same};
use crate::{
    api::{items, text},
    workloads::merged,
};

const FRONTENDS: &str = "frontendIPConfigurations";
const POOLS: &str = "backendAddressPools";
const RULES: &str = "loadBalancingRules";
const MEMBERS: &str = "loadBalancerBackendAddresses";
/// The virtual network's range.
const NETWORK: &str = "10.";

fn named<'a>(balancer: &'a Value, list: &str, id: &Value) -> Option<&'a Value> {
    let id_of = |child: &Value| json!(format!("{}/{list}/{}", text(&balancer["id"]), text(&child["name"])));
    children(balancer, list).iter().find(|child| same(&id_of(child), id))
}

pub(super) fn pool(pool: Value) -> Result<Value, Reply> {
    let mut seen = BTreeSet::new();
    for member in children(&pool, MEMBERS) {
        let ip = text(&member["properties"]["ipAddress"]);
        let has_network = [member, &pool].iter().any(|holder| holder["properties"]["virtualNetwork"]["id"].is_string());
        if !has_network || !ip.starts_with(NETWORK) || !seen.insert(ip) {
            return refuse(
                "BackendAddressInvalid",
                format!("The address {ip} is repeated, or is not in the virtual network."),
            );
        }
    }
    Ok(merged(json!({"properties": {MEMBERS: []}}), pool))
}

impl Cloud {
    pub(super) fn balancer(&mut self, old: &Value, new: Value) -> Result<Value, Reply> {
        let lists = [FRONTENDS, POOLS, RULES, "probes", "inboundNatRules", "outboundRules", "inboundNatPools"];
        let mut new = merged(
            json!({"sku": {"tier": "Regional"}, "properties": Value::from_iter(lists.map(|list| (list, json!([]))))}),
            new,
        );
        for list in lists {
            let names: BTreeSet<_> =
                children(&new, list).iter().map(|child| text(&child["name"])).filter(|name| name.len() <= 80).collect();
            if names.len() < children(&new, list).len() {
                return refuse("InvalidResourceName", format!("A name in {list} is repeated or too long."));
            }
        }
        if children(&new, FRONTENDS).len() > self.frontend_limit {
            return refuse(
                "LoadBalancerFrontendIPConfigurationCountLimitReached",
                format!("A balancer holds {} frontends.", self.frontend_limit),
            );
        }
        let earlier = |list: &str, child: &Value| {
            children(old, list).iter().find(|old| same(&old["name"], &child["name"])).cloned().unwrap_or_default()
        };
        let frontends = children(&new, FRONTENDS)
            .iter()
            .map(|frontend| self.frontend(&new, &earlier(FRONTENDS, frontend), frontend.clone()));
        new["properties"][FRONTENDS] = frontends.collect::<Result<_, _>>()?;
        // Members that are sent with the balancer have no effect.
        for pool in new["properties"][POOLS].as_array_mut().unwrap() {
            pool["properties"] = json!({MEMBERS: children(&earlier(POOLS, pool), MEMBERS)});
        }
        check_frontends(&new)?;
        check_rules(&new)?;
        for rule in new["properties"][RULES].as_array_mut().unwrap() {
            rule["properties"]["backendAddressPools"] = json!([rule["properties"]["backendAddressPool"]]);
        }
        Ok(new)
    }

    fn frontend(&mut self, balancer: &Value, old: &Value, frontend: Value) -> Result<Value, Reply> {
        let mut frontend = merged(json!({"properties": {"privateIPAllocationMethod": "Dynamic"}}), frontend);
        let (name, zones) = (text(&frontend["name"]), items(&frontend["zones"]));
        if !old.is_null() && items(&old["zones"]) != zones {
            return refuse("ResourceAvailabilityZonesCannotBeModified", format!("The zones of {name} cannot change."));
        }
        let is_public = !frontend["properties"]["publicIPAddress"].is_null();
        if old.is_null() && zones.iter().any(|zone| is_public || !self.zones.contains(&text(zone))) {
            return refuse("InvalidAvailabilityZone", format!("{name} cannot be in these zones."));
        }
        let properties = &mut frontend["properties"];
        if let Some(id) = properties["publicIPAddress"]["id"].as_str().map(String::from) {
            let Some(address) = self.resources.get(&id.to_lowercase()) else {
                return refuse("InvalidResourceReference", format!("There is no {id}."));
            };
            if self.unjoinable.contains(text(&address["name"])) {
                let message = format!("The client lacks 'Microsoft.Network/publicIPAddresses/join/action' on '{id}'.");
                return Err(Reply::error(403, "LinkedAuthorizationFailed", message));
            }
            if address["sku"]["name"] != balancer["sku"]["name"] {
                return refuse("PublicIPAndLBSkuDoNotMatch", format!("{id} has another SKU than the balancer."));
            }
            if address["properties"]["provisioningState"] != "Succeeded" && old.is_null() {
                return Err(Reply::nested(
                    429,
                    "RetryableError",
                    "ReferencedResourceNotProvisioned",
                    format!("{id} is not ready."),
                ));
            }
            let prefix = format!("{}/", text(&balancer["id"]).to_lowercase());
            if self
                .frontend_using(&json!(id))
                .is_some_and(|user| !text(&user["id"]).to_lowercase().starts_with(&prefix))
            {
                return refuse("PublicIPAddressInUse", format!("Another balancer uses {id}."));
            }
            properties["publicIPAddress"] = json!({"id": id.replace("/cluster/", "/CLUSTER/")});
        } else if !text(&properties["subnet"]["id"])
            .rsplit('/')
            .next()
            .is_some_and(|subnet| ["nodes", "private"].contains(&subnet))
        {
            return Err(Reply::nested(
                400,
                "InvalidRequestFormat",
                "MissingJsonReferenceId",
                "A frontend has no subnet that exists.",
            ));
        } else if properties["privateIPAllocationMethod"] == "Dynamic" {
            self.addresses_given += 1;
            let fresh = json!(format!("{NETWORK}1.{}.{}", self.addresses_given / 250, self.addresses_given % 250 + 4));
            properties["privateIPAddress"] = old["properties"].get("privateIPAddress").cloned().unwrap_or(fresh);
        } else if !text(&properties["privateIPAddress"]).starts_with(NETWORK) {
            return refuse(
                "PrivateIPAddressNotInSubnet",
                format!("{} is not in the subnet.", text(&properties["privateIPAddress"])),
            );
        }
        Ok(frontend)
    }

    fn address_of(&self, frontend: &Value) -> Value {
        let public = self.resources.get(&text(&frontend["properties"]["publicIPAddress"]["id"]).to_lowercase());
        public
            .map_or(&frontend["properties"]["privateIPAddress"], |address| &address["properties"]["ipAddress"])
            .clone()
    }

    /// The rule that takes this address and port on a balancer that works, with its probe (or null) and its pool's members.
    pub fn route_to(&self, ip: &str, protocol: &str, port: u16) -> Option<(Value, Value, Vec<String>)> {
        let working =
            self.resources.values().filter(|resource| resource["properties"]["provisioningState"] != "Failed");
        working
            .flat_map(|balancer| children(balancer, RULES).iter().map(move |rule| (balancer, &rule["properties"])))
            .find_map(|(balancer, rule)| {
                let frontend = named(balancer, FRONTENDS, &rule["frontendIPConfiguration"]["id"])?;
                let members = children(named(balancer, POOLS, &rule["backendAddressPool"]["id"])?, MEMBERS);
                let members = members.iter().map(|member| text(&member["properties"]["ipAddress"]).into()).collect();
                let probe = named(balancer, "probes", &rule["probe"]["id"])
                    .map_or(Value::Null, |probe| probe["properties"].clone());
                (self.address_of(frontend) == ip && rule["protocol"] == protocol && rule["frontendPort"] == port)
                    .then(|| (rule.clone(), probe, members))
            })
    }

    /// The security rules for this destination, first to last, as `Allow Internet`.
    pub fn gates_to(&self, ip: &str, protocol: &str, port: u16) -> Vec<String> {
        let all = |rule: &Value, one: &str, many: &str| -> Vec<String> {
            items(&rule[many]).iter().chain(rule.get(one)).map(|value| text(value).into()).collect()
        };
        let mut rules: Vec<_> = self
            .resources
            .values()
            .flat_map(|group| children(group, "securityRules"))
            .map(|rule| &rule["properties"])
            .collect();
        rules.retain(|rule| rule["destinationAddressPrefix"] == ip && rule["protocol"] == protocol);
        rules.retain(|rule| all(rule, "destinationPortRange", "destinationPortRanges").contains(&port.to_string()));
        rules.sort_by_key(|rule| rule["priority"].as_u64());
        rules
            .iter()
            .map(|rule| {
                format!(
                    "{} {}",
                    text(&rule["access"]),
                    all(rule, "sourceAddressPrefix", "sourceAddressPrefixes").join(",")
                )
            })
            .collect()
    }
}

fn check_frontends(balancer: &Value) -> Result<(), Reply> {
    let (mut seen, mut sides) = (BTreeSet::new(), BTreeSet::new());
    for frontend in children(balancer, FRONTENDS).iter().map(|frontend| &frontend["properties"]) {
        let address = frontend["publicIPAddress"]["id"].as_str().unwrap_or(text(&frontend["privateIPAddress"]));
        sides.insert(frontend["publicIPAddress"].is_null());
        if !seen.insert(address.to_lowercase()) || sides.len() > 1 {
            return refuse(
                "PublicIPReferencedByMultipleIPConfigs",
                format!("{address} is used twice, or mixes public and internal."),
            );
        }
    }
    Ok(())
}

fn check_rules(balancer: &Value) -> Result<(), Reply> {
    let mut seen = std::collections::BTreeMap::new();
    for rule in children(balancer, RULES) {
        let (name, rule) = (text(&rule["name"]), &rule["properties"]);
        for (list, reference) in
            [(FRONTENDS, "frontendIPConfiguration"), (POOLS, "backendAddressPool"), ("probes", "probe")]
        {
            let is_left_out = reference == "probe" && rule[reference].is_null();
            if !is_left_out && named(balancer, list, &rule[reference]["id"]).is_none() {
                return refuse(
                    "InvalidResourceReference",
                    format!("Rule {name} refers to a {reference} that is absent."),
                );
            }
        }
        let socket = format!("{} {} {}", rule["frontendIPConfiguration"]["id"], rule["protocol"], rule["frontendPort"])
            .to_lowercase();
        if let Some(other) = seen.insert(socket, name) {
            return refuse(
                "RulesUseSameFrontendPortAndProtocol",
                format!("Rules {other} and {name} use one frontend port."),
            );
        }
    }
    for probe in children(balancer, "probes") {
        if (probe["properties"]["protocol"] == "Tcp") == probe["properties"]["requestPath"].is_string() {
            return refuse(
                "ProbeRequestPathInvalid",
                format!("Probe {} needs a path exactly if it speaks HTTP.", text(&probe["name"])),
            );
        }
    }
    Ok(())
}
