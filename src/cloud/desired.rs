//! What Services and nodes ask of a provider. Pure.

use std::{collections::BTreeMap, net::Ipv4Addr, sync::Arc};

use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::ServicePort;
use keelson_api::marks;
use kube::core::Selector;

use super::{
    error::CloudError,
    objects::{BackendNode, CloudService},
    provider::{Backend, BalancerRequest, FrontendPort, Protocol},
};
use crate::cluster::meta::{Meta, selects};

const SOURCE_RANGES: &str = "load-balancer-source-ranges";

#[derive(Clone, Debug, PartialEq)]
pub enum DesiredService {
    Balancer(BalancerRequest),
    /// It asks for what cannot be given, and keeps what it has.
    Unsupported(CloudError),
    Removal,
}

/// Why no cloud can serve a Service as it is written.
#[derive(Debug, thiserror::Error)]
enum ServiceSpecError {
    #[error("{0} is not supported; set ipFamilyPolicy: SingleStack and ipFamilies: [IPv4]")]
    IpFamily(String),
    #[error("port {port} uses {protocol}, which is not supported; use TCP or UDP")]
    Protocol { port: i32, protocol: String },
    #[error("loadBalancerIP: {0}")]
    LoadBalancerIp(AddressError),
    #[error("loadBalancerSourceRanges: {0}")]
    SourceRanges(AddressError),
    #[error("{prefix}{SOURCE_RANGES}: {0}", prefix = marks::SERVICE_SETTING_PREFIX)]
    SourceRangesAnnotation(AddressError),
}

#[derive(Debug, thiserror::Error)]
pub enum AddressError {
    #[error("{0:?} is not an IPv4 address")]
    NotAnAddress(String),
    #[error("{0:?} is not an IPv4 range such as 192.0.2.0/24")]
    NotARange(String),
    #[error("the list has no entry; add one, or remove it to admit everyone")]
    EmptyList,
}

/// `None` for a Service that neither names this provider nor has its finalizer.
pub fn desired_service(service: &CloudService, provider: &str) -> Option<DesiredService> {
    if service.provider() == Some(provider) && !service.is_terminating() {
        return Some(
            request(service)
                .map_or_else(|why| DesiredService::Unsupported(CloudError::unsupported(why)), DesiredService::Balancer),
        );
    }
    service.has_finalizer_of(provider).then_some(DesiredService::Removal)
}

fn request(service: &CloudService) -> Result<BalancerRequest, ServiceSpecError> {
    let spec = &service.spec;
    if let Some(family) = spec.ip_families.iter().find(|family| *family != "IPv4") {
        return Err(ServiceSpecError::IpFamily(family.clone()));
    }
    let annotations = service.metadata.annotations.iter().flatten();
    let mut settings: BTreeMap<String, String> = annotations
        .filter_map(|(key, value)| Some((key.strip_prefix(marks::SERVICE_SETTING_PREFIX)?.into(), value.trim().into())))
        .collect();
    // As in Kubernetes, the field replaces the older annotation.
    let annotated = settings.remove(SOURCE_RANGES).unwrap_or_default();
    let source_ranges = match spec.load_balancer_source_ranges.is_empty() {
        true => ranges(&annotated).map_err(ServiceSpecError::SourceRangesAnnotation)?,
        false => ranges(&spec.load_balancer_source_ranges.join(",")).map_err(ServiceSpecError::SourceRanges)?,
    };
    let asked = Some(spec.load_balancer_ip.as_str()).filter(|asked| !asked.is_empty());
    Ok(BalancerRequest {
        ports: spec.ports.iter().map(port).collect::<Result<_, _>>()?,
        address: asked.map(address).transpose().map_err(ServiceSpecError::LoadBalancerIp)?,
        source_ranges,
        do_nodes_enforce_ranges: !spec.load_balancer_source_ranges.is_empty(),
        has_client_affinity: spec.session_affinity == "ClientIP",
        health_check_port: spec.health_check_node_port,
        settings,
    })
}

fn port(port: &ServicePort) -> Result<FrontendPort, ServiceSpecError> {
    let protocol = match port.protocol.as_deref() {
        None | Some("TCP") => Protocol::Tcp,
        Some("UDP") => Protocol::Udp,
        Some(other) => return Err(ServiceSpecError::Protocol { port: port.port, protocol: other.into() }),
    };
    Ok(FrontendPort {
        name: port.name.clone(),
        protocol,
        port: port.port as u16,
        node_port: port.node_port.map(|port| port as u16),
        app_protocol: port.app_protocol.clone(),
    })
}

pub fn address(text: &str) -> Result<Ipv4Addr, AddressError> {
    text.parse().map_err(|_| AddressError::NotAnAddress(text.into()))
}

pub fn list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// One bad item refuses them all, and so do commas alone: a list that shrank to nothing would admit everyone.
pub fn allow_list<T, E: From<AddressError>>(text: &str, parse: impl Fn(&str) -> Result<T, E>) -> Result<Vec<T>, E> {
    if !text.is_empty() && list(text).next().is_none() {
        return Err(AddressError::EmptyList.into());
    }
    list(text).map(parse).collect()
}

pub fn ranges(text: &str) -> Result<Vec<Ipv4Net>, AddressError> {
    allow_list(text, |item| item.parse().map_err(|_| AddressError::NotARange(item.into())))
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Backends {
    pub members: Vec<Backend>,
    /// Nodes that would be members if they could, and why they cannot.
    pub ineligible: Vec<(String, &'static str)>,
    /// Nodes that a turn has excluded, with that turn.
    pub leaving: BTreeMap<String, String>,
}

/// Cordoned and unready nodes stay in: probes deal with them.
pub fn backends(nodes: &[Arc<BackendNode>], selector: &Selector) -> Backends {
    let mut backends = Backends::default();
    for node in nodes {
        let name = || node.name().to_owned();
        if marks::is_excluded_from_balancers(&node.metadata) {
            backends.leaving.extend(marks::annotation(&node.metadata, marks::TURN).map(|turn| (name(), turn.into())));
            continue;
        }
        let is_scaling_down = node.spec.taints.iter().any(|taint| taint.key == marks::AUTOSCALER_DELETION_TAINT);
        if is_scaling_down || node.is_terminating() || !selects(selector, &node.metadata) {
            continue;
        }
        let mut internal = node.status.addresses.iter().filter(|address| address.type_ == "InternalIP");
        match internal.find_map(|address| address.address.parse().ok()) {
            _ if marks::label(&node.metadata, "type") == Some("virtual-kubelet") => {
                backends.ineligible.push((name(), "it is a virtual node"));
            }
            Some(address) => {
                backends.members.push(Backend { node: name(), address, provider_id: node.spec.provider_id.clone() });
            }
            None => backends.ineligible.push((name(), "it has no internal IPv4 address")),
        }
    }
    backends
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn service(metadata: Value, spec: Value) -> CloudService {
        let mut object =
            json!({"metadata": metadata, "spec": {"type": "LoadBalancer", "loadBalancerClass": "keelson.dev/a"}});
        object["spec"].as_object_mut().unwrap().extend(spec.as_object().unwrap().clone());
        serde_json::from_value(object).unwrap()
    }

    #[test]
    fn the_finalizer_keeps_a_service_relevant_whatever_it_has_become() {
        let finalized = || json!({"finalizers": ["balancer.keelson.dev/a"]});
        for spec in [json!({"type": "ClusterIP"}), json!({"loadBalancerClass": "keelson.dev/b"})] {
            assert_eq!(desired_service(&service(finalized(), spec.clone()), "a"), Some(DesiredService::Removal));
            assert_eq!(desired_service(&service(json!({}), spec), "a"), None);
        }
        assert!(matches!(desired_service(&service(finalized(), json!({})), "a"), Some(DesiredService::Balancer(_))));
    }

    #[test]
    fn what_cannot_be_given_is_refused_by_name() {
        for (spec, named) in [
            (json!({"ipFamilies": ["IPv4", "IPv6"]}), "IPv6"),
            (json!({"ports": [{"port": 9, "protocol": "SCTP"}]}), "SCTP"),
            (json!({"loadBalancerIP": "soon"}), "loadBalancerIP"),
            (json!({"loadBalancerSourceRanges": ["10.0.0.0/8", "fd00::/8"]}), "fd00::/8"),
        ] {
            let desired = desired_service(&service(json!({}), spec), "a");
            assert!(
                matches!(&desired, Some(DesiredService::Unsupported(error)) if error.message.contains(named)),
                "{desired:?}"
            );
        }
    }

    #[test]
    fn only_a_false_exclusion_label_keeps_a_node_in() {
        for (value, members) in [("false", 1), ("0", 1), ("", 0), ("true", 0), ("maybe", 0)] {
            let node = json!({
                "metadata": {"name": "n", "labels": {marks::EXCLUDE_FROM_BALANCERS: value}},
                "status": {"addresses": [{"type": "InternalIP", "address": "fd00::1"}, {"type": "InternalIP", "address": "10.0.0.1"}]},
            });
            let nodes = [Arc::new(serde_json::from_value(node).unwrap())];
            assert_eq!(backends(&nodes, &Selector::default()).members.len(), members, "{value:?}");
        }
    }
}
