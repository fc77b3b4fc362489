//! The stock Azure annotations. Pure. One that is not understood is refused: ignoring it could publish a private Service.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;

use super::{
    config::Site,
    names::{Side, is_reserved_tag},
    resource::is_name,
};
use crate::{
    api::marks::SERVICE_SETTING_PREFIX,
    cloud::{provider::Request, wishes},
};

const INTERNAL: &str = "azure-load-balancer-internal";
const SUBNET: &str = "azure-load-balancer-internal-subnet";
const DNS_LABEL: &str = "azure-dns-label-name";
const GROUP: &str = "azure-load-balancer-resource-group";
const ADDRESS_NAME: &str = "azure-pip-name";
const ADDRESS: &str = "azure-load-balancer-ipv4";
const ADDRESS_TAGS: &str = "azure-pip-tags";
const PROBE_PATH: &str = "azure-load-balancer-health-probe-request-path";
const IDLE_TIMEOUT: &str = "azure-load-balancer-tcp-idle-timeout";
const RANGES: &str = "azure-allowed-ip-ranges";
const SERVICE_TAGS: &str = "azure-allowed-service-tags";
const DENY_OTHERS: &str = "azure-deny-all-except-load-balancer-source-ranges";
const SUPPORTED: [&str; 12] = [
    INTERNAL,
    SUBNET,
    DNS_LABEL,
    GROUP,
    ADDRESS_NAME,
    ADDRESS,
    ADDRESS_TAGS,
    PROBE_PATH,
    IDLE_TIMEOUT,
    RANGES,
    SERVICE_TAGS,
    DENY_OTHERS,
];

#[derive(Clone, Debug)]
pub struct Settings<'a> {
    pub request: &'a Request,
    pub side: Side,
    pub address: Option<Ipv4Addr>,
    pub subnet: Option<String>,
    pub address_name: Option<String>,
    pub address_group: Option<String>,
    pub address_tags: BTreeMap<String, String>,
    pub dns_label: Option<String>,
    pub probe_path: Option<String>,
    pub idle_minutes: u32,
    /// With no overlaps, which Azure refuses. If this and `service_tags` are empty, anyone may connect.
    pub ranges: Vec<Ipv4Net>,
    pub service_tags: Vec<String>,
    /// Azure's default rules admit the whole virtual network.
    pub denies_others: bool,
}

fn refuse(key: &str, why: &str) -> String {
    format!("{SERVICE_SETTING_PREFIX}{key}: {why}")
}

fn setting<T>(request: &Request, key: &str, parse: impl Fn(&str) -> Result<T, String>) -> Result<Option<T>, String> {
    let value = request.settings.get(key).filter(|value| !value.is_empty());
    value.map(|value| parse(value).map_err(|why| refuse(key, &why))).transpose()
}

fn switch(text: &str) -> Result<bool, String> {
    text.to_lowercase().parse().map_err(|_| format!("{text:?} must be \"true\" or \"false\""))
}

fn name(text: &str) -> Result<String, String> {
    is_name(text).then(|| text.into()).ok_or_else(|| format!("{text:?} is not a plain Azure name"))
}

fn path(text: &str) -> Result<String, String> {
    let is_path = text.len() <= 256 && text.chars().all(|c| c.is_ascii_graphic());
    let rooted = format!("/{}", text.strip_prefix('/').unwrap_or(text));
    is_path.then_some(rooted).ok_or_else(|| "it must be a path of at most 256 characters, such as /healthz".into())
}

fn minutes(text: &str) -> Result<u32, String> {
    text.parse().ok().filter(|minutes| (4..=100).contains(minutes)).ok_or_else(|| "it must be 4 to 100 minutes".into())
}

/// `key=value,key=value`.
pub fn tags(text: &str) -> Result<BTreeMap<String, String>, String> {
    let pair = |item: &str| match item.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((key.trim().into(), value.trim().into())),
        _ => Err("write them as key=value,key=value".to_owned()),
    };
    wishes::list(text).map(pair).collect()
}

fn address_tags(text: &str) -> Result<BTreeMap<String, String>, String> {
    let tags = tags(text)?;
    match tags.keys().find(|key| is_reserved_tag(key)) {
        Some(key) => Err(format!("the tag {key} marks ownership; choose another")),
        None => Ok(tags),
    }
}

fn refuse_unknown(request: &Request) -> Result<(), String> {
    let is_for_azure = |key: &str| key.to_lowercase().starts_with("azure") || key.starts_with("port_");
    let Some(key) = request.settings.keys().find(|key| is_for_azure(key) && !SUPPORTED.contains(&key.as_str())) else {
        return Ok(());
    };
    Err(
        match SUPPORTED
            .iter()
            .find(|known| strsim::levenshtein(known, &key.to_lowercase()) <= 2 && !key.contains("ipv6"))
        {
            Some(known) => refuse(key, &format!("this annotation is not supported; did you mean {known}?")),
            None => refuse(key, "this annotation is not supported; remove it"),
        },
    )
}

pub fn read<'a>(request: &'a Request, site: &Site) -> Result<Settings<'a>, String> {
    refuse_unknown(request)?;
    if request.settings.get(INTERNAL).is_some_and(String::is_empty) {
        return Err(refuse(INTERNAL, "it must be \"true\" or \"false\""));
    }
    let is_internal = setting(request, INTERNAL, switch)?.unwrap_or(false);
    let misplaced: &[&str] = if is_internal { &[DNS_LABEL, ADDRESS_NAME, ADDRESS_TAGS, GROUP] } else { &[SUBNET] };
    if let Some(key) = misplaced.iter().find(|key| request.settings.get(**key).is_some_and(|value| !value.is_empty())) {
        let side = if is_internal { "public" } else { "internal" };
        return Err(refuse(key, &format!("it applies to {side} load balancers only; remove it, or change {INTERNAL}")));
    }
    let address = setting(request, ADDRESS, wishes::address)?;
    if address.zip(request.address).is_some_and(|(annotated, field)| annotated != field) {
        return Err(refuse(ADDRESS, "it differs from loadBalancerIP; keep one of them"));
    }
    let ranges = setting(request, RANGES, wishes::ranges)?;
    if ranges.is_some() && !request.source_ranges.is_empty() {
        return Err(refuse(RANGES, "loadBalancerSourceRanges is set too; keep one of them"));
    }
    let ranges = Ipv4Net::aggregate(ranges.as_ref().unwrap_or(&request.source_ranges));
    let service_tags: Vec<_> = setting(request, SERVICE_TAGS, |text| wishes::allowed(text, name))?.unwrap_or_default();
    let is_restricted = !ranges.is_empty() || !service_tags.is_empty();
    if is_restricted && site.security_group.is_none() {
        return Err("allowed sources need a security group; set securityGroupName in azure.json".into());
    }
    let subnet = setting(request, SUBNET, name)?.or(site.subnet.clone());
    if is_internal && subnet.is_none() {
        return Err(refuse(SUBNET, "an internal load balancer needs this, or subnetName in azure.json"));
    }
    Ok(Settings {
        request,
        side: if is_internal { Side::Internal } else { Side::Public },
        address: address.or(request.address),
        subnet,
        address_name: setting(request, ADDRESS_NAME, name)?,
        address_group: setting(request, GROUP, name)?,
        address_tags: setting(request, ADDRESS_TAGS, address_tags)?.unwrap_or_default(),
        dns_label: setting(request, DNS_LABEL, |label| Ok(label.to_owned()))?,
        probe_path: setting(request, PROBE_PATH, path)?,
        idle_minutes: setting(request, IDLE_TIMEOUT, minutes)?.unwrap_or(4),
        denies_others: (setting(request, DENY_OTHERS, switch)?.unwrap_or(false) || is_internal) && is_restricted,
        ranges,
        service_tags,
    })
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, sample::select};

    use super::{super::names::example, *};

    fn asking(settings: &[(&str, &str)]) -> Request {
        Request {
            settings: settings.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
            ..Request::default()
        }
    }

    #[test]
    fn each_refusal_names_its_annotation() {
        for settings in [
            &[("azure-load-balancer-internl", "true")][..],
            &[("port_80_health-probe_interval", "5")],
            &[(INTERNAL, "yes")],
            &[(INTERNAL, "")],
            &[(DNS_LABEL, "shop"), (INTERNAL, "true")],
            &[(SUBNET, "private")],
            &[(GROUP, "../other")],
            &[(IDLE_TIMEOUT, "3")],
            &[(RANGES, "10.0.0.0/33")],
            &[(RANGES, ",")],
            &[(SERVICE_TAGS, ", ,")],
            &[(ADDRESS_TAGS, "k8s-azure-service=a/b")],
        ] {
            let refusal = read(&asking(settings), &example().site).unwrap_err();
            assert!(refusal.starts_with(&refuse(settings[0].0, "")), "{refusal}");
        }
    }

    #[test]
    fn overlapping_ranges_are_joined_and_other_clouds_annotations_pass() {
        let request = asking(&[(RANGES, "10.1.2.3/16, 10.0.0.0/8,"), ("aws-load-balancer-type", "nlb")]);
        assert_eq!(read(&request, &example().site).unwrap().ranges, ["10.0.0.0/8".parse().unwrap()]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_service_is_public_only_if_it_says_so_or_is_silent(
            settings in btree_map(select(&SUPPORTED[..]).prop_map(String::from), "true|TRUE|false|1|.{0,6}", 0..3),
        ) {
            let request = Request { settings, ..Request::default() };
            if read(&request, &example().site).is_ok_and(|settings| settings.side == Side::Public) {
                prop_assert!(request.settings.get(INTERNAL).is_none_or(|value| value.eq_ignore_ascii_case("false")));
            }
        }
    }
}
