//! The store of resources, and what Azure checks of public IPs and security rules.

use serde_json::{Value, json};

use super::{Cloud, Reply, children, guid, same};
use crate::{
    api::{items, text},
    workloads::merged,
};

const KINDS: [&str; 5] = [
    "publicIPAddresses",
    "loadBalancers",
    "loadBalancers/backendAddressPools",
    "networkSecurityGroups",
    "networkSecurityGroups/securityRules",
];

/// A resource, a child of one, or (with an empty name) a list of either.
pub struct Address {
    pub subscription: String,
    pub group: String,
    pub kind: String,
    pub name: String,
    /// The list and the name in it.
    pub child: Option<(String, String)>,
}

impl Address {
    pub fn parse(path: &str) -> Option<Self> {
        let segments: Vec<_> = path.split('/').collect();
        let [
            "",
            "subscriptions",
            subscription,
            "resourceGroups",
            group,
            "providers",
            "Microsoft.Network",
            kind,
            rest @ ..,
        ] = &segments[..]
        else {
            return None;
        };
        let part = |index: usize| rest.get(index).copied().unwrap_or_default().to_owned();
        let child = (rest.len() > 1).then(|| (part(1), part(2)));
        let address = Self {
            subscription: (*subscription).into(),
            group: (*group).into(),
            kind: (*kind).into(),
            name: part(0),
            child,
        };
        KINDS.contains(&address.kind_path().as_str()).then_some(address)
    }

    pub fn kind_path(&self) -> String {
        self.child.as_ref().map_or_else(|| self.kind.clone(), |(list, _)| format!("{}/{list}", self.kind))
    }

    pub fn top_id(&self) -> String {
        super::id_in(&self.group, &format!("{}/{}", self.kind, self.name))
    }
}

pub(super) fn refuse<T>(code: &str, message: String) -> Result<T, Reply> {
    Err(Reply::error(400, code, message))
}

impl Cloud {
    pub(super) fn read(&self, address: &Address) -> Result<Value, Reply> {
        let key = address.top_id().to_lowercase();
        if address.name.is_empty() {
            return Ok(self
                .resources
                .iter()
                .filter(|(id, _)| id.starts_with(&key))
                .map(|(_, resource)| self.with_users(resource))
                .collect());
        }
        let absent = |code| Reply::error(404, code, format!("There is no such resource at {}.", address.top_id()));
        let resource = self.with_users(self.resources.get(&key).ok_or_else(|| absent("ResourceNotFound"))?);
        match &address.child {
            None => Ok(resource),
            Some((list, name)) if name.is_empty() => Ok(json!(children(&resource, list))),
            Some((list, name)) => {
                children(&resource, list).iter().find(|child| same(&child["name"], &json!(name))).cloned().ok_or_else(
                    || Reply::new(404, &merged(absent("NotFound").json(), json!({"error": {"details": []}}))),
                )
            }
        }
    }

    /// With the read-only fields that point back at what uses it. Ids come back in another case, as they may in Azure.
    pub(super) fn with_users(&self, resource: &Value) -> Value {
        let mut resource = resource.clone();
        if let Some(frontend) = self.frontend_using(&resource["id"]) {
            resource["properties"]["ipConfiguration"] =
                json!({"id": text(&frontend["id"]).replace("/cluster/", "/CLUSTER/")});
        }
        let rules = children(&resource, "loadBalancingRules").to_vec();
        for (list, reference) in [
            ("frontendIPConfigurations", "frontendIPConfiguration"),
            ("probes", "probe"),
            ("backendAddressPools", "backendAddressPool"),
        ] {
            for child in resource["properties"].get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
                let users = rules.iter().filter(|rule| same(&rule["properties"][reference]["id"], &child["id"]));
                let users: Vec<_> = users.map(|rule| json!({"id": rule["id"]})).collect();
                if !users.is_empty() {
                    child["properties"]["loadBalancingRules"] = json!(users);
                }
            }
        }
        resource
    }

    pub(super) fn frontend_using(&self, address_id: &Value) -> Option<&Value> {
        let mut frontends = self.resources.values().flat_map(|resource| children(resource, "frontendIPConfigurations"));
        frontends.find(|frontend| same(&frontend["properties"]["publicIPAddress"]["id"], address_id))
    }

    /// A resource and its children share one state and one etag.
    pub(super) fn set_state(&mut self, key: &str, state: &str) {
        let Some(resource) = self.resources.get_mut(key) else { return };
        let (etag, id, kind) =
            (format!("W/\"{}\"", guid()), text(&resource["id"]).to_owned(), text(&resource["type"]).to_owned());
        (resource["etag"], resource["properties"]["provisioningState"]) = (json!(etag), json!(state));
        for (list, held) in resource["properties"].as_object_mut().unwrap() {
            for child in held.as_array_mut().into_iter().flatten().filter(|child| child["name"].is_string()) {
                let stamp = json!({"id": format!("{id}/{list}/{}", text(&child["name"])), "etag": etag, "type": format!("{kind}/{list}")});
                *child = merged(child.take(), stamp);
                child["properties"]["provisioningState"] = json!(state);
            }
        }
        let properties = &mut resource["properties"];
        if state == "Succeeded"
            && properties["publicIPAllocationMethod"] == "Static"
            && properties["ipAddress"].is_null()
        {
            self.addresses_given += 1;
            let network = ["203.0.113", "198.51.100", "192.0.2"][self.addresses_given as usize / 250 % 3];
            properties["ipAddress"] = json!(format!("{network}.{}", self.addresses_given % 250 + 1));
        }
    }

    /// `None` deletes. Returns whether the write changes nothing.
    pub(super) fn write(&mut self, address: &Address, body: Option<Value>) -> Result<bool, Reply> {
        let key = address.top_id().to_lowercase();
        let old = self.resources.get(&key).cloned().unwrap_or_default();
        let is_unchanged = body
            .as_ref()
            .is_some_and(|body| self.read(address).is_ok_and(|live| merged(live.clone(), body.clone()) == live));
        let new = match (&address.child, body) {
            (Some(_), _) if old.is_null() => {
                return Err(Reply::error(404, "ResourceNotFound", format!("There is no {}.", address.top_id())));
            }
            (Some((list, name)), body) => with_child(old, list, name, body)?,
            (None, None) if self.frontend_using(&old["id"]).is_some() => {
                return refuse(
                    "PublicIPAddressCannotBeDeleted",
                    format!("A frontend still uses {}.", address.top_id()),
                );
            }
            (None, None) => old,
            (None, Some(body)) => self.whole(address, &old, body)?,
        };
        self.resources.insert(key, new);
        Ok(is_unchanged)
    }

    fn whole(&mut self, address: &Address, old: &Value, body: Value) -> Result<Value, Reply> {
        if !body["location"].is_string() {
            return refuse("LocationRequired", "The location is required.".into());
        }
        let guid = old["properties"]["resourceGuid"].as_str().map_or_else(guid, Into::into);
        let identity = json!({"name": address.name, "id": address.top_id(), "type": format!("Microsoft.Network/{}", address.kind), "properties": {"resourceGuid": guid}});
        let new = merged(body, identity);
        match address.kind.as_str() {
            "publicIPAddresses" => self.public_ip(old, new),
            "loadBalancers" => self.balancer(old, new),
            _ => Ok(merged(json!({"properties": {"securityRules": [], "defaultSecurityRules": []}}), new)),
        }
    }

    fn public_ip(&self, old: &Value, new: Value) -> Result<Value, Reply> {
        let defaults = json!({"publicIPAddressVersion": "IPv4", "publicIPAllocationMethod": "Dynamic", "idleTimeoutInMinutes": 4, "ipTags": []});
        let mut new = merged(json!({"sku": {"name": "Basic", "tier": "Regional"}, "properties": defaults}), new);
        let others: Vec<_> = self
            .resources
            .values()
            .filter(|other| other["type"] == new["type"] && !same(&other["id"], &new["id"]))
            .collect();
        if old.is_null() && others.len() >= self.address_quota {
            return refuse(
                "PublicIPCountLimitReached",
                format!("This region allows {} public IP addresses.", self.address_quota),
            );
        }
        if new["tags"].as_object().into_iter().flatten().any(|(_, value)| text(value).len() > 256) {
            return refuse("InvalidTagValueLength", "A tag's value holds at most 256 characters.".into());
        }
        if let Some(label) = new["properties"]["dnsSettings"]["domainNameLabel"].as_str() {
            let name = format!("{label}.{}.cloudapp.azure.com", text(&new["location"]));
            let is_plain = label.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
            if !is_plain
                || !(3..=63).contains(&label.len())
                || !label.starts_with(char::is_alphabetic)
                || label.ends_with('-')
            {
                return refuse("InvalidDomainNameLabel", format!("The domain name label {label} is invalid."));
            }
            if self.taken_labels.contains(label)
                || others.iter().any(|other| other["properties"]["dnsSettings"]["domainNameLabel"] == label)
            {
                return refuse("DnsRecordInUse", format!("DNS record {name} is already used by another public IP."));
            }
            new["properties"]["dnsSettings"]["fqdn"] = json!(name);
        }
        if new["sku"]["name"] == "Standard" && new["properties"]["ddosSettings"].is_null() {
            new["properties"]["ddosSettings"] = json!({"protectionMode": "VirtualNetworkInherited"});
        }
        if let Some(ip) = old["properties"].get("ipAddress") {
            new["properties"]["ipAddress"] = ip.clone();
        }
        Ok(new)
    }
}

fn with_child(mut parent: Value, list: &str, name: &str, body: Option<Value>) -> Result<Value, Reply> {
    let mut siblings = children(&parent, list).to_vec();
    siblings.retain(|sibling| !same(&sibling["name"], &json!(name)));
    if let Some(body) = body {
        let child = json!({"name": name, "properties": body["properties"]});
        let checked =
            if list == "securityRules" { security_rule(child, &siblings) } else { super::balancers::pool(child) };
        siblings.push(checked?);
    }
    parent["properties"][list] = json!(siblings);
    Ok(parent)
}

fn security_rule(rule: Value, siblings: &[Value]) -> Result<Value, Reply> {
    let (name, properties) = (text(&rule["name"]), &rule["properties"]);
    let mut plurals = json!({});
    for (one, many) in [
        ("sourcePortRange", "s"),
        ("destinationPortRange", "s"),
        ("sourceAddressPrefix", "es"),
        ("destinationAddressPrefix", "es"),
    ] {
        let many = format!("{one}{many}");
        if text(&properties[one]).is_empty() == items(&properties[&many]).is_empty() {
            return refuse(
                "SecurityRuleParametersUnsupported",
                format!("Rule {name} must fill one of {one} and {many}."),
            );
        }
        plurals["properties"][many] = json!([]);
    }
    if name.len() > 80 || !properties["priority"].as_u64().is_some_and(|priority| (100..=4096).contains(&priority)) {
        return refuse(
            "SecurityRuleInvalid",
            format!("Rule {name} has too long a name, or a priority outside 100 to 4096."),
        );
    }
    let clashes =
        |other: &&Value| ["priority", "direction"].iter().all(|key| other["properties"][key] == properties[key]);
    if let Some(other) = siblings.iter().find(clashes) {
        return refuse(
            "SecurityRuleConflict",
            format!("Rules {name} and {} have one priority and direction.", text(&other["name"])),
        );
    }
    Ok(merged(plurals, rule))
}
