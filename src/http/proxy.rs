//! Which proxy a URL is reached through, by the rules of Go, and so of kubectl.

use std::net::IpAddr;

use http::{HeaderValue, Uri};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

/// It has no `Debug`, since a proxy's URL may hold a password.
#[derive(Clone, Default)]
pub enum Proxies {
    #[default]
    None,
    /// A kubeconfig's `proxy-url`, to which there are no exceptions.
    Always(String),
    Variables {
        http: String,
        https: String,
        no_proxy: String,
    },
}

/// Names the setting, and never its value.
#[derive(Debug, thiserror::Error)]
#[error("{0} is not the URL of an http, https or socks5 proxy")]
pub struct InvalidProxy(&'static str);

impl Proxies {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let read = |name: &str| {
            let spellings = [variable(name), variable(&name.to_lowercase())];
            spellings.into_iter().flatten().find(|value| !value.is_empty()).unwrap_or_default()
        };
        Self::Variables { http: read("HTTP_PROXY"), https: read("HTTPS_PROXY"), no_proxy: read("NO_PROXY") }
    }

    /// `None` if the server is reached directly.
    pub fn choose(&self, url: &Uri) -> Result<Option<Intercept>, InvalidProxy> {
        let (setting, proxy) = match self {
            Self::None => return Ok(None),
            Self::Always(proxy) => ("proxy-url", proxy),
            Self::Variables { http, https, no_proxy } => {
                let (setting, proxy) = if is_tls(url) { ("HTTPS_PROXY", https) } else { ("HTTP_PROXY", http) };
                if proxy.is_empty() || is_local(url) || is_listed(url, no_proxy) {
                    return Ok(None);
                }
                (setting, proxy)
            }
        };
        let chosen = Matcher::builder().all(proxy.trim()).build().intercept(url);
        let is_supported = |proxy: &Intercept| !matches!(proxy.uri().scheme_str(), Some("socks4" | "socks4a"));
        chosen.filter(is_supported).map(Some).ok_or(InvalidProxy(setting))
    }

    /// A plain HTTP request is handed to the proxy whole, so it carries the proxy's credentials itself.
    pub fn authorization(&self, url: &Uri) -> Option<HeaderValue> {
        if is_tls(url) { None } else { self.choose(url).ok()??.basic_auth().cloned() }
    }
}

pub fn is_tls(url: &Uri) -> bool {
    url.scheme_str() == Some("https")
}

/// At a proxy these addresses would mean the proxy's own machine. Instance metadata is link-local.
fn is_local(url: &Uri) -> bool {
    let host = url.host().unwrap_or_default();
    match host.trim_matches(['[', ']']).parse::<IpAddr>().map(|address| address.to_canonical()) {
        Ok(IpAddr::V4(address)) => address.is_loopback() || address.is_link_local(),
        Ok(IpAddr::V6(address)) => address.is_loopback() || address.is_unicast_link_local(),
        Err(_) => host.eq_ignore_ascii_case("localhost"),
    }
}

/// hyper-util matches names and address ranges as curl does. Ports and wildcards are Go's additions.
fn is_listed(url: &Uri, no_proxy: &str) -> bool {
    let port = url.port_u16().unwrap_or(if is_tls(url) { 443 } else { 80 });
    let matches = |entry: &str| {
        let host = match entry.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
            Some((host, only_port)) if only_port.parse() == Ok(port) => host,
            Some(_) => return false,
            None => entry,
        };
        let host = host.trim_matches(['[', ']']).trim_start_matches('*');
        let is_parent = host.strip_prefix('.').zip(url.host()).is_some_and(|(a, b)| a.eq_ignore_ascii_case(b));
        !is_parent && Matcher::builder().all("proxy").no(host).build().intercept(url).is_none()
    };
    no_proxy.split(',').map(str::trim).any(|entry| entry == "*" || matches(entry))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn proxies(variables: &[(&str, &str)]) -> Proxies {
        Proxies::from_variables(|name| variables.iter().find(|(it, _)| *it == name).map(|(_, value)| (*value).into()))
    }

    fn chosen(proxies: &Proxies, url: &str) -> Option<String> {
        proxies.choose(&url.parse().unwrap()).unwrap().map(|proxy| proxy.uri().to_string())
    }

    #[test]
    fn each_scheme_has_its_variable_in_either_case() {
        let both = proxies(&[("HTTPS_PROXY", ""), ("https_proxy", "a:1"), ("HTTP_PROXY", "b:2"), ("http_proxy", "c")]);
        assert_eq!(chosen(&both, "https://x.example").unwrap(), "http://a:1/");
        assert_eq!(chosen(&both, "http://x.example").unwrap(), "http://b:2/");
        assert_eq!(chosen(&proxies(&[("HTTP_PROXY", "b:2"), ("ALL_PROXY", "d:4")]), "https://x.example"), None);
    }

    #[test]
    fn no_proxy_is_read_as_go_reads_it() {
        for (list, url, is_direct) in [
            ("*", "https://10.0.0.1", true),
            ("a.example", "https://A.example", true),
            ("a.example", "https://b.a.example", true),
            ("a.example", "https://ba.example", false),
            (".a.example", "https://b.a.example", true),
            (".a.example", "https://a.example", false),
            ("*.a.example", "https://b.a.example", true),
            ("a.example:443", "https://a.example", true),
            ("a.example:443", "https://a.example:6443", false),
            ("x, 10.0.0.0/8 ,", "https://10.96.0.1", true),
            ("10.0.0.0/8", "https://11.0.0.1", false),
            ("10.0.0.1:6443", "https://10.0.0.1:6443", true),
            ("fd00::/8", "https://[fd00::1]", true),
            ("fd00::1", "https://[fd00::1]", true),
            ("[fd00::1]:6443", "https://[fd00::1]:6443", true),
            (",", "https://a.example", false),
        ] {
            let proxies = proxies(&[("HTTPS_PROXY", "p:1"), ("no_proxy", list)]);
            assert_eq!(chosen(&proxies, url).is_none(), is_direct, "{url} with {list}");
        }
    }

    #[test]
    fn loopback_and_link_local_addresses_are_proxied_by_proxy_url_alone() {
        for url in ["http://localhost:1", "http://127.0.0.2", "http://[::1]", "http://169.254.0.1/metadata"] {
            assert_eq!(chosen(&proxies(&[("HTTP_PROXY", "p:1")]), url), None);
            assert!(chosen(&Proxies::Always("p:1".into()), url).is_some());
        }
    }

    #[test]
    fn an_unusable_proxy_is_named_and_not_passed_over() {
        for value in ["ftp://me:s3cret@p", "socks4://p", "http://a b"] {
            let error = proxies(&[("HTTPS_PROXY", value)]).choose(&Uri::from_static("https://a.example")).unwrap_err();
            assert_eq!(error.to_string(), "HTTPS_PROXY is not the URL of an http, https or socks5 proxy");
        }
    }

    #[test]
    fn the_proxys_password_never_goes_through_a_tunnel() {
        let header = |proxy: &str, url| Proxies::Always(proxy.into()).authorization(&Uri::from_static(url));
        assert_eq!(header("http://a:b@p", "http://x.example").unwrap(), "Basic YTpi");
        assert_eq!(header("http://a:b@p", "https://x.example"), None);
        assert_eq!(header("socks5://a:b@p", "http://x.example"), None);
    }
}
