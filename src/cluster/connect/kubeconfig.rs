//! Reads and merges kubeconfig files, and picks one context's cluster and user from them.

use std::{io::ErrorKind, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Uri;
use kube::{
    Config,
    config::{AuthInfo, Kubeconfig},
};

use super::{error::KubeconfigError, kubeconfig_file};
use crate::{
    http::{
        client::Origin,
        proxy::{Proxies, is_tls},
        trust::Authorities,
    },
    text::some_of,
};

pub type Files = Vec<(PathBuf, Kubeconfig)>;

pub struct Selected {
    /// Without credentials.
    pub server: Config,
    pub authorities: Option<Authorities>,
    pub proxies: Proxies,
    pub user: AuthInfo,
    /// Where the user is written down.
    pub user_file: Option<PathBuf>,
}

impl Selected {
    pub fn in_cluster() -> Option<Self> {
        let mut server = Config::incluster().ok()?;
        let user = std::mem::take(&mut server.auth_info);
        Some(Self { server, authorities: None, proxies: Proxies::from_environment(), user, user_file: None })
    }
}

/// To kubectl an empty text is an absent one.
pub fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().filter(|text| !text.is_empty())
}

/// The contents of a setting that is either a path, or base64 under its name with `-data`.
pub fn load(setting: &'static str, data: Option<&str>, path: Option<&str>) -> Result<Option<Vec<u8>>, KubeconfigError> {
    let decode = |data: &str| {
        BASE64_STANDARD.decode(data.replace(['\r', '\n'], "")).map_err(|_| KubeconfigError::NotBase64(setting))
    };
    let read = |path: &str| std::fs::read(path).map_err(|why| KubeconfigError::Unreadable(setting, path.into(), why));
    data.filter(|data| !data.is_empty()).map(decode).or_else(|| path.map(read)).transpose()
}

pub fn load_authorities(
    setting: &'static str,
    data: Option<&str>,
    path: Option<&str>,
) -> Result<Option<Authorities>, KubeconfigError> {
    let parse = |pem: Vec<u8>| Authorities::from_pem(&pem).ok_or(KubeconfigError::NoCertificate(setting));
    load(setting, data, path)?.map(parse).transpose()
}

/// A file that does not exist is passed over, unless none is left.
pub fn read(paths: &[PathBuf]) -> Result<Files, KubeconfigError> {
    let mut files = Vec::new();
    for path in paths {
        match std::fs::read(path) {
            Ok(bytes) => files.push((path.clone(), kubeconfig_file::parse(path, &bytes)?)),
            Err(why) if why.kind() == ErrorKind::NotFound => {}
            Err(why) => return Err(KubeconfigError::Unreadable("the kubeconfig", path.clone(), why)),
        }
    }
    if files.is_empty() {
        return Err(KubeconfigError::NoFile(some_of(paths.iter().map(|path| path.to_string_lossy()))));
    }
    Ok(files)
}

/// The first file that sets the current context, or has an entry of some name, decides it.
pub fn select(files: Files, context: Option<&str>) -> Result<Selected, KubeconfigError> {
    let all = || files.iter().map(|(_, file)| file);
    let name = context.filter(|name| !name.is_empty()).or_else(|| all().find_map(|file| given(&file.current_context)));
    let name = name.ok_or(KubeconfigError::NoCurrentContext)?;
    let context = all().flat_map(|file| &file.contexts).find(|it| it.name == name).and_then(|it| it.context.as_ref());
    let context = context.ok_or_else(|| KubeconfigError::NotFound("context", name.into()))?;
    let cluster = all().flat_map(|file| &file.clusters).find(|it| it.name == context.cluster);
    let cluster = cluster.and_then(|it| it.cluster.as_ref());
    let cluster = cluster.ok_or_else(|| KubeconfigError::NotFound("cluster", context.cluster.clone()))?;
    let address = given(&cluster.server).ok_or(KubeconfigError::InvalidServer)?;
    // kubectl takes a bare host for plain HTTP.
    let url = if address.contains("://") { address.parse::<Uri>() } else { format!("http://{address}").parse() };
    let url = url.ok().filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
    let url = url.ok_or(KubeconfigError::InvalidServer)?;
    let is_local = given(&cluster.proxy_url).is_none() && Origin::of(address).is_some_and(|it| it.is_private());

    let mut users = files.iter().flat_map(|(path, file)| file.auth_infos.iter().map(move |user| (path, user)));
    let found = users.find(|(_, user)| Some(&user.name) == context.user.as_ref());
    let mut user = found.and_then(|(_, user)| user.auth_info.clone()).unwrap_or_default();
    // kubectl sends no credentials over plain HTTP. On loopback nobody on the way can read them.
    if !is_tls(&url) && !is_local {
        user = without_credentials(user);
    }
    user.impersonate.take_if(|name| name.is_empty());
    user.impersonate_uid.take_if(|uid| uid.is_empty());
    if let Some(plugin) = user.exec.as_mut().filter(|plugin| plugin.provide_cluster_info) {
        plugin.cluster = Some(cluster.try_into().map_err(KubeconfigError::library)?);
    }

    let mut server = Config::new(url);
    server.default_namespace = given(&context.namespace).unwrap_or("default").into();
    server.accept_invalid_certs = cluster.insecure_skip_tls_verify.unwrap_or_default();
    server.tls_server_name = given(&cluster.tls_server_name).map(String::from);
    let (data, path) = (given(&cluster.certificate_authority_data), given(&cluster.certificate_authority));
    let authorities = load_authorities("certificate-authority", data, path)?;
    // Otherwise kube loads the system's authorities, and fails where there are none.
    server.root_cert =
        (authorities.is_some() || server.accept_invalid_certs || !is_tls(&server.cluster_url)).then(Vec::new);
    let proxies = given(&cluster.proxy_url).map_or_else(Proxies::from_environment, |url| Proxies::Always(url.into()));
    Ok(Selected { server, authorities, proxies, user, user_file: found.map(|(path, _)| path.clone()) })
}

/// Impersonation stays, or a front such as `kubectl proxy` would act with all of its own rights.
fn without_credentials(user: AuthInfo) -> AuthInfo {
    let AuthInfo { impersonate, impersonate_uid, impersonate_groups, impersonate_user_extra, .. } = user;
    AuthInfo { impersonate, impersonate_uid, impersonate_groups, impersonate_user_extra, ..AuthInfo::default() }
}
