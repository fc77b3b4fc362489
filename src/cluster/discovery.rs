//! Which kinds the cluster serves, with their plurals and scopes. Anyone may ask, and no CRD is listed.
//!
//! An API whose server is down is marked stale: its kinds are unknown, which is not the same as gone.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use serde::Deserialize;
use tokio::time::Instant;

use super::{cache::lock, client::Cluster, error::ApiError, resource_ref::ResourceRef};

const AGGREGATED: &str = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList";

#[derive(Clone, Debug, PartialEq)]
pub struct Kind {
    pub name: String,
    /// Every object of the kind.
    pub all: ResourceRef,
    pub namespaced: bool,
    pub has_status: bool,
    /// Plural, singular and short names.
    aliases: Vec<String>,
}

impl Kind {
    /// Lists of built-in kinds leave the type out of their items.
    pub fn typed(&self, mut object: serde_json::Value) -> serde_json::Value {
        (object["apiVersion"], object["kind"]) = (self.all.api_version().into(), self.name.as_str().into());
        object
    }

    pub fn within(&self, namespace: &str) -> ResourceRef {
        if self.namespaced { self.all.clone().within(namespace) } else { self.all.clone() }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum DiscoveryError {
    #[error("the server of {0} does not answer; see `kubectl get apiservices`")]
    GroupUnavailable(String),
    #[error("this cluster does not serve {kind} in {wanted}; it serves it in {served}")]
    OtherVersion { kind: String, wanted: String, served: String },
    #[error("this cluster has no kind {kind}; did you mean {nearest} ({api_version})?")]
    Misspelt { kind: String, nearest: String, api_version: String },
    #[error("this cluster has no kind {0}; install its CRD, or add the CRD to the set")]
    UnknownKind(String),
}

#[derive(Debug, Default)]
pub struct Discovery {
    /// Core first, and within a group the preferred version first.
    kinds: Vec<Kind>,
    stale_groups: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GroupList {
    items: Vec<Group>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Group {
    metadata: kube::api::ObjectMeta,
    versions: Vec<Version>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Version {
    version: String,
    freshness: String,
    resources: Vec<Resource>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Resource {
    resource: String,
    singular_resource: String,
    short_names: Vec<String>,
    response_kind: Option<ResponseKind>,
    scope: String,
    subresources: Vec<Subresource>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ResponseKind {
    kind: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Subresource {
    subresource: String,
}

impl Discovery {
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        let (core, others) = (ResourceRef::discovery("api"), ResourceRef::discovery("apis"));
        let (core, others): (GroupList, GroupList) =
            futures::try_join!(cluster.get_as(&core, AGGREGATED), cluster.get_as(&others, AGGREGATED))?;
        let mut discovery = Self::default();
        for group in core.items.into_iter().chain(others.items) {
            let name = group.metadata.name.unwrap_or_default();
            for Version { version, freshness, resources } in group.versions {
                discovery.stale_groups.extend((freshness == "Stale").then(|| name.clone()));
                discovery.kinds.extend(resources.into_iter().map(|resource| {
                    Kind {
                        name: resource.response_kind.unwrap_or_default().kind,
                        all: ResourceRef {
                            group: name.clone(),
                            version: version.clone(),
                            plural: resource.resource.clone(),
                            ..ResourceRef::default()
                        },
                        namespaced: resource.scope == "Namespaced",
                        has_status: resource.subresources.iter().any(|subresource| subresource.subresource == "status"),
                        aliases: [resource.resource, resource.singular_resource]
                            .into_iter()
                            .chain(resource.short_names)
                            .collect(),
                    }
                }));
            }
        }
        Ok(discovery)
    }

    /// The kinds that a CRD will bring.
    pub fn kinds_of_definition(crd: &serde_json::Value) -> impl Iterator<Item = Kind> {
        let (spec, text) = (&crd["spec"], |value| crate::json::text(value).to_owned());
        let served = spec["versions"].as_array().into_iter().flatten().filter(|version| version["served"] == true);
        served.map(move |version| Kind {
            name: text(&spec["names"]["kind"]),
            all: ResourceRef {
                group: text(&spec["group"]),
                version: text(&version["name"]),
                plural: text(&spec["names"]["plural"]),
                ..ResourceRef::default()
            },
            namespaced: spec["scope"] == "Namespaced",
            has_status: version["subresources"]["status"].is_object(),
            aliases: Vec::new(),
        })
    }

    /// In its preferred version. `Ok(None)` means that the kind is certainly gone.
    pub fn any_version(&self, group: &str, kind: &str) -> Result<Option<&Kind>, DiscoveryError> {
        match self.kinds.iter().find(|known| known.all.group == group && known.name == kind) {
            None if self.stale_groups.iter().any(|stale| stale == group) => {
                Err(DiscoveryError::GroupUnavailable(group.into()))
            }
            found => Ok(found),
        }
    }

    pub fn has_group(&self, group: &str) -> bool {
        self.kinds.iter().any(|known| known.all.group == group)
    }

    pub fn find(&self, api_version: &str, kind: &str) -> Result<&Kind, DiscoveryError> {
        let wanted = ResourceRef::new(api_version, "");
        let named = || self.kinds.iter().filter(|known| known.name == kind);
        if let Some(known) =
            named().find(|known| known.all.group == wanted.group && known.all.version == wanted.version)
        {
            return Ok(known);
        }
        match self.any_version(&wanted.group, kind)?.or_else(|| named().next()) {
            Some(served) => Err(DiscoveryError::OtherVersion {
                kind: kind.into(),
                wanted: api_version.into(),
                served: served.all.api_version(),
            }),
            None => Err(self.unknown(kind)),
        }
    }

    /// As kubectl reads it: `deploy`, `Deployment`, `deployments.apps` or `deployments.v1.apps`.
    pub fn resolve(&self, text: &str) -> Result<&Kind, DiscoveryError> {
        let (alias, group) = text.split_once('.').map_or((text, None), |(alias, group)| (alias, Some(group)));
        let is_meant = |known: &&Kind| {
            let in_group =
                |group: &str| group == known.all.group || group == format!("{}.{}", known.all.version, known.all.group);
            known.aliases.iter().chain([&known.name]).any(|name| name.eq_ignore_ascii_case(alias))
                && group.is_none_or(in_group)
        };
        self.kinds.iter().find(is_meant).ok_or_else(|| self.unknown(alias))
    }

    fn unknown(&self, kind: &str) -> DiscoveryError {
        let distance = |known: &Kind| {
            strsim::damerau_levenshtein(&known.name.to_lowercase(), &crate::text::clip(kind, 64).to_lowercase())
        };
        let nearest =
            self.kinds.iter().min_by_key(|known| distance(known)).filter(|known| distance(known) <= 1 + kind.len() / 4);
        match nearest {
            Some(near) => DiscoveryError::Misspelt {
                kind: kind.into(),
                nearest: near.name.clone(),
                api_version: near.all.api_version(),
            },
            None => DiscoveryError::UnknownKind(kind.into()),
        }
    }
}

/// Discovery that is read when first needed, and again when it may be out of date.
pub struct DiscoveryCache {
    cluster: Cluster,
    latest: Mutex<Option<(Instant, Arc<Discovery>)>>,
    reading: tokio::sync::Mutex<()>,
}

impl DiscoveryCache {
    /// Kinds come and go rarely, and whoever misses one asks for [`Self::fresh`].
    const GOOD_FOR: Duration = Duration::from_secs(300);

    pub fn new(cluster: &Cluster) -> Self {
        Self { cluster: cluster.clone(), latest: Mutex::default(), reading: tokio::sync::Mutex::default() }
    }

    /// However old, and with no call.
    pub fn cached(&self) -> Option<Arc<Discovery>> {
        lock(&self.latest).as_ref().map(|(_, discovery)| discovery.clone())
    }

    pub async fn fresh(&self) -> Result<Arc<Discovery>, ApiError> {
        self.no_older_than(Duration::from_millis(50)).await
    }

    /// Fresh, unless the cached one already knows every one of these API versions and kinds.
    pub async fn ensure_kinds<'a>(
        &self,
        mut kinds: impl Iterator<Item = (&'a str, &'a str)>,
    ) -> Result<Arc<Discovery>, ApiError> {
        let known = self.no_older_than(Self::GOOD_FOR).await?;
        if kinds.all(|(api_version, kind)| known.find(api_version, kind).is_ok()) {
            Ok(known)
        } else {
            self.fresh().await
        }
    }

    async fn no_older_than(&self, age: Duration) -> Result<Arc<Discovery>, ApiError> {
        let asked = Instant::now();
        let cached =
            || lock(&self.latest).clone().filter(|(read, _)| *read + age >= asked).map(|(_, discovery)| discovery);
        if let Some(discovery) = cached() {
            return Ok(discovery);
        }
        let _one_at_a_time = self.reading.lock().await;
        if let Some(discovery) = cached() {
            return Ok(discovery);
        }
        let (began, discovery) = (Instant::now(), Arc::new(Discovery::read(&self.cluster).await?));
        *lock(&self.latest) = Some((began, discovery.clone()));
        Ok(discovery)
    }
}
