//! Finds a step's server and calls it, once.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use http::header::{CONTENT_TYPE, HOST};
use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use keelson_api::admission_step::ServiceReference;
use serde::Deserialize;

use super::{
    ca_bundles::CaBundles,
    error::{StepError, StepProblem},
    plan::{AdmissionPlan, CaBundle, PlannedStep},
    response::{self, StepResponse},
    review::{AdmissionReview, MAX_REVIEW_BYTES},
};
use crate::{
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, Cached, ChangeSignal, lock},
        meta::{Meta, slim_metadata},
    },
    http::client::{Http, Limits},
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = core::Service)]
#[serde(default)]
pub struct StepService {
    #[serde(deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    spec: StepServiceSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StepServiceSpec {
    #[serde(rename = "clusterIP")]
    cluster_ip: String,
    external_name: String,
    ports: Vec<StepServicePort>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct StepServicePort {
    port: i32,
}

impl Cached for StepService {}

/// By the Service's own address, as the API server goes, so that a step works while the cluster's DNS does not.
fn url_of(reference: &ServiceReference, service: Option<&StepService>) -> Result<String, StepProblem> {
    let named = || format!("{}/{}", reference.namespace, reference.name);
    let spec = &service.ok_or_else(|| StepProblem::ServiceNotFound { service: named() })?.spec;
    let has = |wanted| {
        spec.ports.iter().any(|port| port.port == wanted) || (spec.ports.is_empty() && !spec.external_name.is_empty())
    };
    let port = match (reference.port, &spec.ports[..]) {
        (Some(port), _) if has(port) => port,
        (Some(port), _) => {
            return Err(StepProblem::PortNotFound { service: named(), port });
        }
        (None, [only]) => only.port,
        (None, _) if has(443) => 443,
        (None, ports) => {
            return Err(StepProblem::AmbiguousPort { service: named(), ports: ports.len() });
        }
    };
    let host = match spec.cluster_ip.as_str() {
        _ if !spec.external_name.is_empty() => spec.external_name.clone(),
        "" | "None" => {
            return Err(StepProblem::HeadlessService { service: named() });
        }
        ip if ip.contains(':') => format!("[{ip}]"),
        ip => ip.into(),
    };
    Ok(format!("https://{host}:{port}{}", reference.path.as_deref().filter(|path| !path.is_empty()).unwrap_or("/")))
}

/// Where a step's server is, and how it proves who it is.
#[derive(Clone, PartialEq)]
pub struct StepEndpoint {
    pub url: String,
    /// What its certificate must name, if not the URL's host.
    pub server_name: Option<String>,
    /// `None`: the system's authorities.
    pub ca_bundle: Option<Arc<CaBundle>>,
}

/// It keeps its connections, until the step's authorities change.
struct PooledClient {
    ca_bundle: Option<Arc<CaBundle>>,
    http: Http,
}

pub struct StepClient {
    pub services: Cache<StepService>,
    pub ca_bundles: CaBundles,
    /// By step UID and generation.
    clients: Mutex<HashMap<(String, Option<i64>), PooledClient>>,
}

fn key(step: &PlannedStep) -> (String, Option<i64>) {
    (step.source.uid().into(), step.source.metadata.generation)
}

impl StepClient {
    pub fn start(cluster: &Cluster, own_namespace: &str, signal: &ChangeSignal) -> Self {
        Self {
            services: Cache::watch(cluster, &ResourceRef::all::<StepService>(), signal),
            ca_bundles: CaBundles::new(cluster, own_namespace, signal),
            clients: Mutex::default(),
        }
    }

    pub fn follow(&self, plan: &AdmissionPlan) {
        lock(&self.clients).retain(|known, _| plan.steps.iter().any(|step| key(step) == *known));
        self.ca_bundles.follow(plan);
    }

    /// The step's endpoint, which is `None` for an initializer, or why it cannot run.
    pub fn locate(&self, step: &PlannedStep) -> Result<Option<StepEndpoint>, StepProblem> {
        if let Some(problem) = &step.problem {
            return Err(problem.clone());
        }
        let Some(webhook) = &step.spec().webhook else { return Ok(None) };
        let url = match &webhook.service {
            Some(service) => url_of(service, self.services.get_in(&service.namespace, &service.name).as_deref())?,
            None => webhook.url.clone().ok_or(StepProblem::Url)?,
        };
        let server_name = webhook.service.as_ref().map(|service| format!("{}.{}.svc", service.name, service.namespace));
        Ok(Some(StepEndpoint { url, server_name, ca_bundle: self.ca_bundles.of(step)? }))
    }

    fn http(&self, step: &PlannedStep, endpoint: &StepEndpoint) -> Http {
        let (key, mut clients) = (key(step), lock(&self.clients));
        if let Some(pooled) = clients.get(&key).filter(|pooled| pooled.ca_bundle == endpoint.ca_bundle) {
            return pooled.http.clone();
        }
        let authorities = endpoint.ca_bundle.as_ref().map(|bundle| bundle.authorities.clone());
        let http = Http::trusting(authorities, endpoint.server_name.as_deref());
        clients.insert(key, PooledClient { ca_bundle: endpoint.ca_bundle.clone(), http: http.clone() });
        http
    }

    pub async fn call(
        &self,
        step: &PlannedStep,
        endpoint: &StepEndpoint,
        review: &AdmissionReview,
        time: Duration,
    ) -> Result<StepResponse, StepError> {
        let (http, url) = (self.http(step, endpoint), &endpoint.url);
        let mut request = http::Request::post(format!("{url}?timeout={}s", time.as_secs_f64().ceil()))
            .header(CONTENT_TYPE, "application/json");
        if let Some(name) = &endpoint.server_name {
            request = request.header(HOST, name);
        }
        let body = serde_json::to_vec(review)?;
        let reply = http
            .send(
                request.header(http::header::ACCEPT, "application/json"),
                body,
                Limits { time, bytes: MAX_REVIEW_BYTES },
            )
            .await?;
        Ok(response::read(&reply, &review.request)?)
    }
}

#[test]
fn the_port_is_the_only_one_or_else_443() {
    let url = |port, ports: &[i32]| {
        let spec = StepServiceSpec {
            cluster_ip: "fd00::1".into(),
            ports: ports.iter().map(|port| StepServicePort { port: *port }).collect(),
            ..StepServiceSpec::default()
        };
        let reference = ServiceReference { namespace: "n".into(), name: "s".into(), path: None, port };
        url_of(&reference, Some(&StepService { spec, ..StepService::default() }))
            .unwrap_or_else(|problem| problem.reason().as_str().into())
    };
    assert_eq!(
        [url(None, &[8443]), url(None, &[80, 443]), url(Some(80), &[80, 443])],
        ["8443", "443", "80"].map(|port| format!("https://[fd00::1]:{port}/"))
    );
    assert_eq!([url(None, &[80, 8443]), url(Some(1), &[443])], ["AmbiguousPort", "PortNotFound"]);
}
