//! A Service's rules in the shared security group. Pure.
//!
//! Other controllers write that group too, so rules are written one at a time and take priorities that are free.

use std::{collections::BTreeSet, net::Ipv4Addr};

use serde_json::{Value, json};

use super::{
    annotations::AzureSettings,
    balancer::protocol_name,
    names::{Names, Side, service_in},
    resource::{Provisioning, child, children, name, provisioning, satisfies},
};
use crate::{
    cloud::provider::{Protocol, Uid},
    text::digest,
};

const RULES: &str = "securityRules";
/// Lower numbers are left to the group's own admins, whose rules then come first.
const PRIORITIES: std::ops::RangeInclusive<u64> = 500..=4096;

/// Without priorities.
pub fn rules(names: &Names, service: &str, settings: &AzureSettings, address: Ipv4Addr) -> Vec<Value> {
    let mut sources: Vec<(String, &str, Vec<String>)> = Vec::new();
    if !settings.ranges.is_empty() {
        let spelt = |range: &ipnet::Ipv4Net| if range.prefix_len() == 0 { "*".into() } else { range.to_string() };
        sources.push((String::new(), "Allow", settings.ranges.iter().map(spelt).collect()));
    }
    // A rule takes one service tag, and no range beside it.
    let tags: BTreeSet<_> = settings.service_tags.iter().collect();
    sources.extend(tags.into_iter().map(|tag| (format!("-{}", digest(tag, 8)), "Allow", vec![tag.clone()])));
    if sources.is_empty() && settings.side == Side::Public {
        sources.push((String::new(), "Allow", vec!["Internet".into()]));
    }
    if settings.denies_others {
        sources.push(("-deny".into(), "Deny", vec!["*".into()]));
    }

    let mut rules = Vec::new();
    for protocol in [Protocol::Tcp, Protocol::Udp] {
        let ports = settings.request.ports.iter().filter(|port| port.protocol == protocol);
        let (ports, protocol): (Vec<_>, _) =
            (ports.map(|port| port.port.to_string()).collect(), protocol_name(protocol));
        for (suffix, access, sources) in sources.iter().filter(|_| !ports.is_empty()) {
            let mut properties = json!({
                "direction": "Inbound", "access": access, "protocol": protocol,
                "sourcePortRange": "*", "destinationAddressPrefix": address,
            });
            // ARM refuses a rule that fills both the singular and the plural form.
            for (one, many, values) in [
                ("sourceAddressPrefix", "sourceAddressPrefixes", sources),
                ("destinationPortRange", "destinationPortRanges", &ports),
            ] {
                match &values[..] {
                    [only] => properties[one] = json!(only),
                    _ => properties[many] = json!(values),
                }
            }
            rules.push(json!({"name": format!("{}{service}-{}{suffix}", names.owner_prefix, protocol.to_lowercase()), "properties": properties}));
        }
    }
    rules
}

pub fn services_in(names: &Names, group: &Value) -> BTreeSet<Uid> {
    children(group, RULES).iter().filter_map(|rule| service_in(name(rule), &names.owner_prefix)).collect()
}

#[derive(Debug, PartialEq)]
pub enum RuleWrite {
    Put { name: String, body: Value },
    Delete(String),
}

#[derive(Debug, thiserror::Error)]
#[error("the security group has no free priority from 500 to 4096; delete some rules")]
pub struct NoFreePriority;

/// The next write that brings a Service's rules nearer to `wanted`. New rules come before old ones go.
pub fn next_write(
    names: &Names,
    group: &Value,
    service: &str,
    wanted: &[Value],
) -> Result<Option<RuleWrite>, NoFreePriority> {
    let live = |rule: &Value| child(group, RULES, name(rule));
    let is_in_place = |rule: &Value| {
        live(rule).is_some_and(|live| satisfies(live, rule) && provisioning(live) != Provisioning::Failed)
    };
    if let Some(rule) = wanted.iter().find(|rule| !is_in_place(rule)) {
        let priority = |rule: &Value| rule["properties"]["priority"].as_u64();
        let taken: BTreeSet<_> = children(group, RULES).iter().filter_map(priority).collect();
        let mut free = PRIORITIES.filter(|priority| !taken.contains(priority));
        let first_free = if rule["properties"]["access"] == "Deny" { free.next_back() } else { free.next() };
        let priority = live(rule).and_then(priority).or(first_free);
        let mut properties = rule["properties"].clone();
        properties["priority"] = json!(priority.ok_or(NoFreePriority)?);
        return Ok(Some(RuleWrite::Put { name: name(rule).into(), body: json!({"properties": properties}) }));
    }
    let is_stale = |rule: &&Value| {
        service_in(name(rule), &names.owner_prefix).as_deref() == Some(service)
            && !wanted.iter().any(|wanted| name(wanted).eq_ignore_ascii_case(name(rule)))
    };
    Ok(children(group, RULES).iter().find(is_stale).map(|rule| RuleWrite::Delete(name(rule).into())))
}

/// The group as it is after a write, which spares a read.
pub fn apply(group: &mut Value, rule_write: &RuleWrite) {
    let (RuleWrite::Put { name: changed, .. } | RuleWrite::Delete(changed)) = rule_write;
    let mut rules = group["properties"][RULES].as_array_mut().map(std::mem::take).unwrap_or_default();
    rules.retain(|rule| !name(rule).eq_ignore_ascii_case(changed));
    if let RuleWrite::Put { name, body } = rule_write {
        rules.push(json!({"name": name, "properties": body["properties"]}));
    }
    group["properties"][RULES] = rules.into();
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_set, prelude::*};

    use super::*;
    use crate::cloud::{
        azure::{annotations, names::example},
        provider::{BalancerRequest, FrontendPort},
    };

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn rules_settle_on_free_priorities_and_leave_others_alone(taken in btree_set(498..506u64, 0..6), ports in btree_set(1..6u16, 1..4), internal: bool) {
            let (names, service) = (example(), "00000000-0000-0000-0000-000000000001");
            let port = |port: &u16| FrontendPort::bare([Protocol::Tcp, Protocol::Udp][*port as usize % 2], *port);
            let request = BalancerRequest {
                ports: ports.iter().map(port).collect(),
                source_ranges: vec!["10.0.0.0/8".parse().unwrap()],
                settings: [("azure-load-balancer-internal".into(), internal.to_string())].into(),
                ..BalancerRequest::default()
            };
            let wanted = rules(&names, service, &annotations::read(&request, &names.placement).unwrap(), Ipv4Addr::LOCALHOST);
            let theirs: Vec<_> = taken.iter().map(|priority| json!({"name": format!("k8s-{priority}"), "properties": {"priority": priority}})).collect();
            let mut group = json!({"properties": {RULES: theirs}});
            for wanted in [&wanted[..], &[]] {
                while let Some(rule_write) = next_write(&names, &group, service, wanted).unwrap() {
                    apply(&mut group, &rule_write);
                }
                let priorities: BTreeSet<_> = children(&group, RULES).iter().map(|rule| rule["properties"]["priority"].as_u64()).collect();
                prop_assert_eq!(priorities.len(), theirs.len() + wanted.len());
            }
            prop_assert_eq!(children(&group, RULES), theirs);
        }
    }
}
