//! The PodTemplates from which Jobs are made.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use keelson_api::node_upgrade::JOBS_NAMESPACE;
use kube::Resource;
use serde::Deserialize;
use serde_json::Value;

use crate::cluster::{
    ApiError, ResourceRef,
    cache::Cached,
    meta::{Meta, slim_metadata},
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::PodTemplate)]
#[serde(default)]
pub struct PodTemplate {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    /// As JSON, so that fields of a later Kubernetes are kept.
    pub template: Value,
}

impl Cached for PodTemplate {}

#[derive(Clone, Debug, Default)]
pub enum JobTemplates {
    /// Nothing uses them, or a command may not read them.
    #[default]
    Unread,
    Unreadable(String),
    /// By name.
    Read(Arc<BTreeMap<String, Arc<PodTemplate>>>),
}

impl JobTemplates {
    pub fn target() -> ResourceRef {
        ResourceRef::all::<PodTemplate>().within(JOBS_NAMESPACE)
    }

    pub fn of(templates: Vec<Arc<PodTemplate>>) -> Self {
        Self::Read(Arc::new(templates.into_iter().map(|template| (template.name().into(), template)).collect()))
    }

    pub fn unreadable(error: &ApiError) -> Self {
        Self::Unreadable(match error.lacks_right() {
            true => format!(
                "the operator may not read the PodTemplates in {JOBS_NAMESPACE}; install deploy/components/jobs, or set the chart's jobs.enabled"
            ),
            false => error.to_string(),
        })
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        let Self::Read(templates) = self else { return None };
        templates.get(name).map(|it| &it.template)
    }

    /// Why no Job can be made from it.
    pub fn problem(&self, name: &str) -> Option<String> {
        match self {
            Self::Unread => None,
            Self::Unreadable(why) => Some(why.clone()),
            Self::Read(templates) => (!templates.contains_key(name)).then(|| {
                format!(
                    "there is no PodTemplate {name:?} in namespace {JOBS_NAMESPACE}; create it, or correct the name"
                )
            }),
        }
    }
}
