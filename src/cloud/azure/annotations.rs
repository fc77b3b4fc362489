//! The stock Azure annotations. Pure. One that is not understood is refused: ignoring it could publish a private Service.

use std::{collections::BTreeMap, net::Ipv4Addr};

use ipnet::Ipv4Net;
use keelson_api::marks::SERVICE_SETTING_PREFIX;

use super::{
    location::AzureLocation,
    names::{Side, is_reserved_tag},
    probe::{Probe, ProbeProtocol, ProbeSettings, tcp_node_port},
    resource::is_name,
};
use crate::cloud::{
    desired::{self, AddressError},
    error::{CloudError, CloudErrorKind},
    provider::{BalancerRequest, FrontendPort},
    reason::CloudReason,
};

const INTERNAL: &str = "azure-load-balancer-internal";
const SUBNET: &str = "azure-load-balancer-internal-subnet";
const DNS_LABEL: &str = "azure-dns-label-name";
const GROUP: &str = "azure-load-balancer-resource-group";
const ADDRESS_NAME: &str = "azure-pip-name";
const ADDRESS: &str = "azure-load-balancer-ipv4";
const ADDRESS_TAGS: &str = "azure-pip-tags";
const PROBE_PATH: &str = "azure-load-balancer-health-probe-request-path";
const PROBE_PROTOCOL: &str = "azure-load-balancer-health-probe-protocol";
const IDLE_TIMEOUT: &str = "azure-load-balancer-tcp-idle-timeout";
const RANGES: &str = "azure-allowed-ip-ranges";
const SERVICE_TAGS: &str = "azure-allowed-service-tags";
const DENY_OTHERS: &str = "azure-deny-all-except-load-balancer-source-ranges";
const SUPPORTED: [&str; 13] = [
    INTERNAL,
    SUBNET,
    DNS_LABEL,
    GROUP,
    ADDRESS_NAME,
    ADDRESS,
    ADDRESS_TAGS,
    PROBE_PATH,
    PROBE_PROTOCOL,
    IDLE_TIMEOUT,
    RANGES,
    SERVICE_TAGS,
    DENY_OTHERS,
];

// These follow `port_<number>_`.
const PORT_NO_PROBE: &str = "no_probe_rule";
const PORT_PROBE_PORT: &str = "health-probe_port";
const PORT_PROBE_PROTOCOL: &str = "health-probe_protocol";
const PORT_PROBE_PATH: &str = "health-probe_request-path";
const SUPPORTED_FOR_PORTS: [&str; 4] = [PORT_NO_PROBE, PORT_PROBE_PORT, PORT_PROBE_PROTOCOL, PORT_PROBE_PATH];

#[derive(Clone, Debug)]
pub struct AzureSettings<'a> {
    pub request: &'a BalancerRequest,
    pub side: Side,
    pub address: Option<Ipv4Addr>,
    pub subnet: Option<String>,
    pub address_name: Option<String>,
    pub address_group: Option<String>,
    pub address_tags: BTreeMap<String, String>,
    pub dns_label: Option<String>,
    /// One for each of the request's ports.
    pub probes: Vec<Option<Probe>>,
    pub idle_minutes: u32,
    /// With no overlaps, which Azure refuses. If this and `service_tags` are empty, anyone may connect.
    pub ranges: Vec<Ipv4Net>,
    pub service_tags: Vec<String>,
    /// Azure's default rules admit the whole virtual network.
    pub denies_others: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum AnnotationError {
    #[error("{SERVICE_SETTING_PREFIX}{key}: {source}")]
    Invalid { key: String, source: AnnotationProblem },
    #[error("allowed sources need a security group; set securityGroupName in azure.json")]
    NoSecurityGroup,
}

/// What is wrong with one annotation.
#[derive(Debug, thiserror::Error)]
pub enum AnnotationProblem {
    #[error("this annotation is not supported; remove it")]
    Unsupported,
    #[error("this annotation is not supported; did you mean {0}?")]
    Misspelt(&'static str),
    #[error(transparent)]
    Address(#[from] AddressError),
    #[error("{0:?} must be \"true\" or \"false\"")]
    NotABool(String),
    #[error("{0:?} is not a plain Azure name")]
    NotAName(String),
    #[error("it must be a path of at most 256 characters, such as /healthz")]
    NotAPath,
    #[error("{0:?} must be tcp, http or https")]
    NotAProbeProtocol(String),
    #[error("the Service has no port {0}; correct the number, or remove the annotation")]
    NoSuchPort(String),
    #[error("{0:?} must be the name of one of the Service's ports, or a number from 1 to 65535")]
    NotAPort(String),
    #[error("the Service's port {0} has no TCP node port to probe; choose another")]
    NoNodePort(String),
    #[error("it must be 4 to 100 minutes")]
    MinutesOutOfRange,
    #[error("write them as key=value,key=value")]
    MalformedTags,
    #[error("the tag {0} is reserved, because controllers recognise their resources by it; choose another")]
    ReservedTag(String),
    #[error("it applies to {0} load balancers only; remove it, or change {INTERNAL}")]
    OnlyFor(&'static str),
    #[error("it differs from loadBalancerIP; keep one of them")]
    TwoAddresses,
    #[error("loadBalancerSourceRanges is set too; keep one of them")]
    TwoRangeLists,
    #[error("an internal load balancer needs this, or subnetName in azure.json")]
    NoSubnet,
}

fn refuse(key: &str, source: AnnotationProblem) -> AnnotationError {
    AnnotationError::Invalid { key: key.into(), source }
}

fn setting<T, E: Into<AnnotationProblem>>(
    request: &BalancerRequest,
    key: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> Result<Option<T>, AnnotationError> {
    let value = request.settings.get(key).filter(|value| !value.is_empty());
    value.map(|value| parse(value).map_err(|problem| refuse(key, problem.into()))).transpose()
}

fn boolean(text: &str) -> Result<bool, AnnotationProblem> {
    text.to_lowercase().parse().map_err(|_| AnnotationProblem::NotABool(text.into()))
}

fn name(text: &str) -> Result<String, AnnotationProblem> {
    is_name(text).then(|| text.into()).ok_or_else(|| AnnotationProblem::NotAName(text.into()))
}

fn path(text: &str) -> Result<String, AnnotationProblem> {
    let is_path = text.len() <= 256 && text.chars().all(|c| c.is_ascii_graphic());
    let rooted = format!("/{}", text.strip_prefix('/').unwrap_or(text));
    is_path.then_some(rooted).ok_or(AnnotationProblem::NotAPath)
}

fn probe_protocol(text: &str) -> Result<ProbeProtocol, AnnotationProblem> {
    ProbeProtocol::parse(text).ok_or_else(|| AnnotationProblem::NotAProbeProtocol(text.into()))
}

/// One of the Service's ports stands for its node port. Any other number is a port of the nodes.
fn probe_port(text: &str, ports: &[FrontendPort]) -> Result<u16, AnnotationProblem> {
    let number = text.parse().ok().filter(|number| *number != 0);
    let is_meant = |port: &&FrontendPort| {
        Some(port.port) == number || port.name.as_ref().is_some_and(|name| name.eq_ignore_ascii_case(text))
    };
    let mut meant = ports.iter().filter(is_meant).peekable();
    match meant.peek() {
        Some(_) => meant.find_map(tcp_node_port).ok_or_else(|| AnnotationProblem::NoNodePort(text.into())),
        None => number.ok_or_else(|| AnnotationProblem::NotAPort(text.into())),
    }
}

fn probe(request: &BalancerRequest, port: &FrontendPort) -> Result<Option<Probe>, AnnotationError> {
    let key = |suffix: &str| format!("port_{}_{suffix}", port.port);
    let settings = ProbeSettings {
        is_off: setting(request, &key(PORT_NO_PROBE), boolean)?.unwrap_or(false),
        moved_to: setting(request, &key(PORT_PROBE_PORT), |text| probe_port(text, &request.ports))?,
        port_protocol: setting(request, &key(PORT_PROBE_PROTOCOL), probe_protocol)?,
        service_protocol: setting(request, PROBE_PROTOCOL, probe_protocol)?,
        path: setting(request, &key(PORT_PROBE_PATH), path)?.or(setting(request, PROBE_PATH, path)?),
    };
    Ok(Probe::choose(port, request.health_check_port, &settings))
}

fn minutes(text: &str) -> Result<u32, AnnotationProblem> {
    text.parse().ok().filter(|minutes| (4..=100).contains(minutes)).ok_or(AnnotationProblem::MinutesOutOfRange)
}

/// `key=value,key=value`.
pub fn tags(text: &str) -> Result<BTreeMap<String, String>, AnnotationProblem> {
    let pair = |item: &str| match item.split_once('=') {
        Some((key, value)) if !key.trim().is_empty() => Ok((key.trim().into(), value.trim().into())),
        _ => Err(AnnotationProblem::MalformedTags),
    };
    desired::list(text).map(pair).collect()
}

fn address_tags(text: &str) -> Result<BTreeMap<String, String>, AnnotationProblem> {
    let tags = tags(text)?;
    match tags.keys().find(|key| is_reserved_tag(key)) {
        Some(key) => Err(AnnotationProblem::ReservedTag(key.clone())),
        None => Ok(tags),
    }
}

/// The port's number, as written, in a supported annotation for one port.
fn port_in(key: &str) -> Option<&str> {
    let (number, suffix) = key.strip_prefix("port_")?.split_once('_')?;
    SUPPORTED_FOR_PORTS.contains(&suffix).then_some(number)
}

fn refuse_unknown(request: &BalancerRequest) -> Result<(), AnnotationError> {
    for (key, number) in request.settings.keys().filter_map(|key| Some((key, port_in(key)?))) {
        if !request.ports.iter().any(|port| port.port.to_string() == number) {
            return Err(refuse(key, AnnotationProblem::NoSuchPort(number.into())));
        }
    }
    let is_supported = |key: &str| SUPPORTED.contains(&key) || port_in(key).is_some();
    let is_for_azure = |key: &str| key.to_lowercase().starts_with("azure") || key.starts_with("port_");
    let Some(key) = request.settings.keys().find(|key| is_for_azure(key) && !is_supported(key)) else {
        return Ok(());
    };
    let is_close = |known: &&str| strsim::levenshtein(known, &key.to_lowercase()) <= 2 && !key.contains("ipv6");
    let closest = SUPPORTED.into_iter().find(is_close);
    Err(refuse(key, closest.map_or(AnnotationProblem::Unsupported, AnnotationProblem::Misspelt)))
}

pub fn read<'a>(request: &'a BalancerRequest, placement: &AzureLocation) -> Result<AzureSettings<'a>, AnnotationError> {
    refuse_unknown(request)?;
    if request.settings.get(INTERNAL).is_some_and(String::is_empty) {
        return Err(refuse(INTERNAL, AnnotationProblem::NotABool(String::new())));
    }
    let is_internal = setting(request, INTERNAL, boolean)?.unwrap_or(false);
    let misplaced: &[&str] = if is_internal { &[DNS_LABEL, ADDRESS_NAME, ADDRESS_TAGS, GROUP] } else { &[SUBNET] };
    if let Some(key) = misplaced.iter().find(|key| request.settings.get(**key).is_some_and(|value| !value.is_empty())) {
        let side = if is_internal { "public" } else { "internal" };
        return Err(refuse(key, AnnotationProblem::OnlyFor(side)));
    }
    let address = setting(request, ADDRESS, desired::address)?;
    if address.zip(request.address).is_some_and(|(annotated, field)| annotated != field) {
        return Err(refuse(ADDRESS, AnnotationProblem::TwoAddresses));
    }
    let ranges = setting(request, RANGES, desired::ranges)?;
    if ranges.is_some() && !request.source_ranges.is_empty() {
        return Err(refuse(RANGES, AnnotationProblem::TwoRangeLists));
    }
    let ranges = Ipv4Net::aggregate(ranges.as_ref().unwrap_or(&request.source_ranges));
    let service_tags: Vec<_> =
        setting(request, SERVICE_TAGS, |text| desired::allow_list(text, name))?.unwrap_or_default();
    let is_restricted = !ranges.is_empty() || !service_tags.is_empty();
    if is_restricted && placement.security_group.is_none() {
        return Err(AnnotationError::NoSecurityGroup);
    }
    let subnet = setting(request, SUBNET, name)?.or(placement.subnet.clone());
    if is_internal && subnet.is_none() {
        return Err(refuse(SUBNET, AnnotationProblem::NoSubnet));
    }
    Ok(AzureSettings {
        request,
        side: if is_internal { Side::Internal } else { Side::Public },
        address: address.or(request.address),
        subnet,
        address_name: setting(request, ADDRESS_NAME, name)?,
        address_group: setting(request, GROUP, name)?,
        address_tags: setting(request, ADDRESS_TAGS, address_tags)?.unwrap_or_default(),
        dns_label: setting(request, DNS_LABEL, |label| Ok::<_, AnnotationProblem>(label.to_owned()))?,
        probes: request.ports.iter().map(|port| probe(request, port)).collect::<Result<_, _>>()?,
        idle_minutes: setting(request, IDLE_TIMEOUT, minutes)?.unwrap_or(4),
        denies_others: (setting(request, DENY_OTHERS, boolean)?.unwrap_or(false) || is_internal) && is_restricted,
        ranges,
        service_tags,
    })
}

impl AzureSettings<'_> {
    /// What is accepted, as by the stock provider, but cannot have the effect that its author expects.
    pub fn warnings(&self) -> Vec<CloudError> {
        let (request, mut warnings) = (self.request, Vec::new());
        let admits_all = self.ranges.iter().any(|range| range.prefix_len() == 0);
        if request.do_nodes_enforce_ranges && !admits_all && !self.service_tags.is_empty() {
            let why = format!(
                "{SERVICE_SETTING_PREFIX}{SERVICE_TAGS} admits nobody more, because kube-proxy drops what is outside \
                 loadBalancerSourceRanges; move the ranges to {SERVICE_SETTING_PREFIX}{RANGES}"
            );
            warnings.push(CloudError::new(CloudReason::ConflictConfiguration, CloudErrorKind::Invalid, why));
        }
        let has_path = request.settings.get(PROBE_PATH).is_some_and(|path| !path.is_empty());
        if has_path && self.probes.iter().flatten().all(|probe| probe.path.is_none()) {
            let why = format!(
                "{SERVICE_SETTING_PREFIX}{PROBE_PATH} has no effect, because no port is probed by HTTP; \
                 set appProtocol to http or https on the ports that serve that path"
            );
            warnings.push(CloudError::new(CloudReason::ProbePathUnused, CloudErrorKind::Invalid, why));
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_map, prelude::*, sample::select};

    use super::*;
    use crate::cloud::{azure::names::example, provider::Protocol};

    fn asking(settings: &[(&str, &str)]) -> BalancerRequest {
        BalancerRequest {
            ports: vec![FrontendPort::bare(Protocol::Tcp, 80)],
            settings: settings.iter().map(|(key, value)| ((*key).into(), (*value).into())).collect(),
            ..BalancerRequest::default()
        }
    }

    #[test]
    fn each_refusal_names_its_annotation() {
        for settings in [
            &[("azure-load-balancer-internl", "true")][..],
            &[("port_80_health-probe_interval", "5")],
            &[("port_81_no_probe_rule", "true")],
            &[("port_080_no_probe_rule", "true")],
            &[("port_80_no_probe_rule", "yes")],
            &[("port_80_health-probe_port", "0")],
            &[("port_80_health-probe_port", "65536")],
            &[("port_80_health-probe_port", "absent")],
            &[("port_80_health-probe_port", "80")],
            &[("port_80_health-probe_protocol", "udp")],
            &[("port_80_health-probe_request-path", "/a b")],
            &[(PROBE_PROTOCOL, "grpc")],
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
            let refusal = read(&asking(settings), &example().placement).unwrap_err().to_string();
            assert!(refusal.starts_with(&format!("{SERVICE_SETTING_PREFIX}{}: ", settings[0].0)), "{refusal}");
        }
    }

    #[test]
    fn overlapping_ranges_are_joined_and_other_clouds_annotations_pass() {
        let request = asking(&[(RANGES, "10.1.2.3/16, 10.0.0.0/8,"), ("aws-load-balancer-type", "nlb")]);
        assert_eq!(read(&request, &example().placement).unwrap().ranges, ["10.0.0.0/8".parse().unwrap()]);
    }

    #[test]
    fn service_tags_conflict_only_with_ranges_that_the_nodes_enforce() {
        for (range, do_nodes_enforce_ranges, warnings) in
            [("10.0.0.0/8", true, 1), ("10.0.0.0/8", false, 0), ("0.0.0.0/0", true, 0)]
        {
            let source_ranges = vec![range.parse().unwrap()];
            let request =
                BalancerRequest { source_ranges, do_nodes_enforce_ranges, ..asking(&[(SERVICE_TAGS, "Tag")]) };
            assert_eq!(read(&request, &example().placement).unwrap().warnings().len(), warnings, "{range}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_service_is_public_only_if_it_says_so_or_is_silent(
            settings in btree_map(select(&SUPPORTED[..]).prop_map(String::from), "true|TRUE|false|1|.{0,6}", 0..3),
        ) {
            let request = BalancerRequest { settings, ..BalancerRequest::default() };
            if read(&request, &example().placement).is_ok_and(|settings| settings.side == Side::Public) {
                prop_assert!(request.settings.get(INTERNAL).is_none_or(|value| value.eq_ignore_ascii_case("false")));
            }
        }
    }
}
