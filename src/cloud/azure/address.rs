//! A Service's public IP address: made for it, or borrowed. Pure.
//!
//! A borrowed address is never tagged or deleted, and nothing that it has is changed.

use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::{
    annotations::AzureSettings,
    names::{LABEL_TAG, Names},
    resource::{self, Provisioning, add_tags, envelope, has_tags, provisioning, writable},
};
use crate::json::text;

pub struct PublicIpChoice<'a> {
    pub name: String,
    /// Null if it is still to be made.
    pub live: &'a Value,
    pub is_own: bool,
}

/// Why a Service cannot have the public IP that it asks for.
#[derive(Debug, thiserror::Error)]
pub enum PublicIpError {
    #[error(
        "the resource group {group} has no public IP {wanted}; create it, or name its group in azure-load-balancer-resource-group"
    )]
    NotFound { group: String, wanted: String },
    #[error(
        "the public IP {name} has another address than the one asked for; ask for it by name or by address, not both"
    )]
    OtherAddress { name: String },
    #[error(
        "the public IP {name} was made for another Service, and is deleted with it; create a static IP for them to share"
    )]
    OtherService { name: String },
    #[error("the public IP {name} is in use by {user}; detach it, or choose another")]
    InUse { name: String, user: String },
    #[error("the public IP {name} was not made by Keelson, so Keelson does not tag it; remove azure-pip-tags")]
    BorrowedWithTags { name: String },
    #[error(
        "the public IP {name} was not made by Keelson, and has the DNS label {label}; change it in Azure, or change azure-dns-label-name"
    )]
    BorrowedWithOtherLabel { name: String, label: String },
}

pub fn ip_of(address: &Value) -> Option<Ipv4Addr> {
    text(&address["properties"]["ipAddress"]).parse().ok()
}

pub fn label_of(address: &Value) -> Option<&str> {
    address["properties"]["dnsSettings"]["domainNameLabel"].as_str()
}

/// `listed` is every address of the Service's resource group.
pub fn choose<'a>(
    names: &Names,
    service: &str,
    settings: &AzureSettings,
    listed: &'a [Value],
) -> Result<PublicIpChoice<'a>, PublicIpError> {
    let group = settings.address_group.as_ref().unwrap_or(&names.placement.group);
    let absent = |wanted| PublicIpError::NotFound { group: group.clone(), wanted };
    let named = |name: &str| listed.iter().find(|address| resource::name(address).eq_ignore_ascii_case(name));
    let live = match (&settings.address_name, settings.address) {
        (Some(name), _) => named(name).ok_or_else(|| absent(format!("named {name}")))?,
        (None, Some(ip)) => {
            listed.iter().find(|address| ip_of(address) == Some(ip)).ok_or_else(|| absent(ip.to_string()))?
        }
        (None, None) => match named(&names.address_name(service)) {
            Some(live) => live,
            None => return Ok(PublicIpChoice { name: names.address_name(service), live: &Value::Null, is_own: true }),
        },
    };
    let (name, owner) = (resource::name(live).to_owned(), names.service_of(live));
    let user = text(&live["properties"]["ipConfiguration"]["id"]).to_lowercase();
    let is_free = user.is_empty() || user.starts_with(&format!("{}/", names.balancer(settings.side).to_lowercase()));
    match owner.as_deref() {
        _ if settings.address.is_some_and(|ip| ip_of(live) != Some(ip)) => Err(PublicIpError::OtherAddress { name }),
        Some(owner) if owner == service => Ok(PublicIpChoice { name, live, is_own: true }),
        Some(_) => Err(PublicIpError::OtherService { name }),
        None if !is_free => Err(PublicIpError::InUse { name, user }),
        None if !settings.address_tags.is_empty() => Err(PublicIpError::BorrowedWithTags { name }),
        None => match (label_of(live), &settings.dns_label) {
            (Some(label), Some(wanted)) if !label.eq_ignore_ascii_case(wanted) => {
                Err(PublicIpError::BorrowedWithOtherLabel { name, label: label.into() })
            }
            _ => Ok(PublicIpChoice { name, live, is_own: false }),
        },
    }
}

/// The body to PUT, if the address is not as wanted.
pub fn change(
    names: &Names,
    service: &str,
    settings: &AzureSettings,
    PublicIpChoice { live, is_own, .. }: &PublicIpChoice,
) -> Option<Value> {
    let label = settings.dns_label.as_deref();
    let lacks_label = label.is_some_and(|label| label_of(live).is_none_or(|has| !has.eq_ignore_ascii_case(label)));
    let drops_label = *is_own && label.is_none() && resource::tag(live, LABEL_TAG).is_some();
    let common = names.tags(Some(service));
    let asked = settings.address_tags.iter().map(|(key, value)| (key.as_str(), value.as_str()));
    let all = common.iter().map(|(key, value)| (key.as_str(), text(value))).chain(asked);
    let tags = resource::distinct_tags(all.chain(label.map(|_| (LABEL_TAG, "true"))));
    let needs_repair = *is_own && (!has_tags(live, &tags) || provisioning(live) == Provisioning::Failed);
    if !lacks_label && !drops_label && !needs_repair {
        return None;
    }
    let mut body = json!({
        "location": names.placement.location,
        "sku": {"name": "Standard"},
        "properties": {"publicIPAllocationMethod": "Static", "publicIPAddressVersion": "IPv4"},
    });
    if !live.is_null() {
        body = envelope(live);
        body["properties"] = writable(&live["properties"]);
    }
    if *is_own {
        add_tags(&mut body, &tags);
    }
    if let Some(label) = label {
        body["properties"]["dnsSettings"]["domainNameLabel"] = json!(label);
    } else if drops_label {
        body["properties"].as_object_mut()?.remove("dnsSettings");
        body["tags"].as_object_mut()?.retain(|key, _| !key.eq_ignore_ascii_case(LABEL_TAG));
    }
    Some(body)
}
