//! Which health probe a port gets. Pure.

use serde_json::{Value, json};

use super::names::PREFIX;
use crate::{
    cloud::provider::{FrontendPort, Protocol},
    text::digest,
};

const KUBE_PROXY_HEALTH_PORT: u16 = 10256;

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
pub enum ProbeProtocol {
    Tcp,
    Http,
    Https,
}

impl ProbeProtocol {
    pub fn parse(text: &str) -> Option<Self> {
        [Self::Tcp, Self::Http, Self::Https].into_iter().find(|known| known.as_str().eq_ignore_ascii_case(text))
    }

    fn as_str(self) -> &'static str {
        self.into()
    }
}

/// What the annotations say about one port's probe.
#[derive(Default)]
pub struct ProbeSettings {
    pub is_off: bool,
    /// A port of the nodes.
    pub moved_to: Option<u16>,
    pub port_protocol: Option<ProbeProtocol>,
    pub service_protocol: Option<ProbeProtocol>,
    pub path: Option<String>,
}

impl ProbeSettings {
    /// In the stock provider's order: the port's annotation, `appProtocol`, the Service's annotation.
    /// But `appProtocol` alone never turns a probe into HTTP: few applications answer `/` with a 200.
    fn protocol(&self, port: &FrontendPort) -> ProbeProtocol {
        let asks_for_http = self.path.is_some() || self.service_protocol.is_some_and(|it| it != ProbeProtocol::Tcp);
        let implied = match &port.app_protocol {
            Some(declared) => ProbeProtocol::parse(declared).filter(|_| asks_for_http),
            None => self.service_protocol,
        };
        self.port_protocol.or(implied).unwrap_or(ProbeProtocol::Tcp)
    }
}

#[derive(Clone, Debug)]
pub struct Probe {
    protocol: ProbeProtocol,
    port: u16,
    pub path: Option<String>,
    is_moved: bool,
}

impl Probe {
    pub fn choose(port: &FrontendPort, health_check_port: Option<u16>, settings: &ProbeSettings) -> Option<Self> {
        let of_node =
            |port| Self { protocol: ProbeProtocol::Http, port, path: Some("/healthz".into()), is_moved: false };
        let protocol = settings.protocol(port);
        let path = (protocol != ProbeProtocol::Tcp).then(|| settings.path.as_deref().unwrap_or("/").to_owned());
        match (settings.moved_to, health_check_port, tcp_node_port(port)) {
            _ if settings.is_off => None,
            (Some(port), ..) => Some(Self { protocol, port, path, is_moved: true }),
            (None, Some(local), _) => Some(of_node(local)),
            (None, None, Some(port)) => Some(Self { protocol, port, path, is_moved: false }),
            (None, None, None) => Some(of_node(KUBE_PROXY_HEALTH_PORT)),
        }
    }

    /// As a child of a balancer. Rules share the probe of one name.
    pub fn resource(&self) -> Value {
        let (protocol, port) = (self.protocol.as_str(), self.port);
        let mut name = format!("{PREFIX}{}-{port}", protocol.to_lowercase());
        let mut properties = json!({"protocol": protocol, "port": port, "intervalInSeconds": 5, "probeThreshold": 2});
        if let Some(path) = &self.path {
            properties["requestPath"] = json!(path);
            // Another Service may probe the same port with another path.
            if self.is_moved {
                name = format!("{name}-{}", digest(path, 16));
            }
        }
        json!({"name": name, "properties": properties})
    }
}

/// Azure cannot probe by UDP.
pub fn tcp_node_port(port: &FrontendPort) -> Option<u16> {
    port.node_port.filter(|_| port.protocol == Protocol::Tcp)
}

#[cfg(test)]
mod tests {
    use super::{ProbeProtocol::*, *};

    #[test]
    fn the_ports_annotation_comes_before_app_protocol_and_that_before_the_services() {
        for (port_protocol, declared, service_protocol, path, expected) in [
            (None, None, None, Some("/ready"), (Tcp, None)),
            (None, Some("http"), None, None, (Tcp, None)),
            (None, Some("HTTPS"), None, Some("/ready"), (Https, Some("/ready"))),
            (None, Some("https"), Some(Http), None, (Https, Some("/"))),
            (None, Some("postgresql"), Some(Http), Some("/ready"), (Tcp, None)),
            (None, None, Some(Http), Some("/ready"), (Http, Some("/ready"))),
            (Some(Tcp), Some("http"), Some(Http), Some("/ready"), (Tcp, None)),
            (Some(Http), Some("grpc"), None, None, (Http, Some("/"))),
        ] {
            let (node_port, app_protocol) = (Some(30080), declared.map(Into::into));
            let port = FrontendPort { node_port, app_protocol, ..FrontendPort::bare(Protocol::Tcp, 80) };
            let settings =
                ProbeSettings { port_protocol, service_protocol, path: path.map(Into::into), ..Default::default() };
            let probe = Probe::choose(&port, None, &settings).unwrap();
            assert_eq!((probe.protocol, probe.path.as_deref()), expected, "{declared:?}");
        }
    }

    #[test]
    fn only_a_move_replaces_the_health_check_port() {
        let port = FrontendPort::bare(Protocol::Udp, 53);
        for (moved_to, name) in [(None, "keelson-http-31000"), (Some(9000), "keelson-tcp-9000")] {
            let probe = Probe::choose(&port, Some(31000), &ProbeSettings { moved_to, ..Default::default() });
            assert_eq!(probe.unwrap().resource()["name"], name);
        }
    }
}
