//! Why a step cannot run at all, and why one call to it failed.

use keelson_api::{marks, values::ValueError};

use super::{reason::ActiveReason, response::ResponseError};
use crate::http::{ca::SECRET, client::HttpError};

const CA_BUNDLE_FORMAT: &str = "it must be base64 of PEM certificates, as from `base64 <ca.crt`";

/// Why a step is not `Active`.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StepProblem {
    #[error("before and after form a cycle among {}; remove one of them", .0.join(", "))]
    Cycle(Vec<String>),
    #[error("caBundle is not base64; {CA_BUNDLE_FORMAT}")]
    CaBundleNotBase64,
    #[error("caBundle holds no usable certificate; {CA_BUNDLE_FORMAT}")]
    CaBundleEmpty,
    #[error("{field}: {source}")]
    Selector { field: &'static str, source: StepSelectorError },
    #[error("timeout: {0}")]
    Timeout(ValueError),
    #[error("timeout: a webhook may have at most 29s; for slow work use an initializer")]
    TimeoutTooLong,
    #[error("webhook.url must be https, with no user name or query; plain http is for loopback only")]
    Url,
    #[error("an initializer can hold only the CREATE of pods and of batch jobs; narrow its rules")]
    InitializerRules,
    #[error("Service {service} does not exist; create it")]
    ServiceNotFound { service: String },
    #[error("Service {service} is headless; name one that has a cluster IP")]
    HeadlessService { service: String },
    #[error("Service {service} has no port {port}; correct webhook.service.port")]
    PortNotFound { service: String, port: i32 },
    #[error("Service {service} has {ports} ports, and none is 443; set webhook.service.port")]
    AmbiguousPort { service: String, ports: usize },
    /// In the API server's words.
    #[error("{0}")]
    RegistrationRefused(String),
    #[error("admission is paused, so no step runs; to resume it, run `{}`", resume_command(.namespace))]
    Paused { namespace: String },
    #[error("the API server does not reach Keelson at {address}; check its pods, and firewalls between them")]
    ProbeFailed { address: String },
}

impl StepProblem {
    pub(super) fn reason(&self) -> ActiveReason {
        match self {
            Self::Cycle(_) => ActiveReason::Cycle,
            Self::CaBundleNotBase64 | Self::CaBundleEmpty => ActiveReason::InvalidCABundle,
            Self::Selector { .. } | Self::Timeout(_) | Self::TimeoutTooLong | Self::Url | Self::InitializerRules => {
                ActiveReason::InvalidSpec
            }
            Self::ServiceNotFound { .. } | Self::HeadlessService { .. } => ActiveReason::ServiceNotFound,
            Self::PortNotFound { .. } => ActiveReason::PortNotFound,
            Self::AmbiguousPort { .. } => ActiveReason::AmbiguousPort,
            Self::RegistrationRefused(_) => ActiveReason::RegistrationRefused,
            Self::Paused { .. } => ActiveReason::Paused,
            Self::ProbeFailed { .. } => ActiveReason::ProbeFailed,
        }
    }
}

pub fn resume_command(namespace: &str) -> String {
    format!("kubectl -n {namespace} annotate secret {SECRET} {}-", marks::PAUSED)
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StepSelectorError {
    #[error("{0:?} or one of its values is not valid in a label")]
    Label(String),
    #[error("for {0}, use In or NotIn with values, or Exists or DoesNotExist with none")]
    Operator(String),
    /// In kube's words.
    #[error("{0}")]
    Expression(String),
}

/// Why a step failed for one request. Its failure policy then applies.
#[derive(Debug, thiserror::Error)]
pub enum StepError {
    #[error(transparent)]
    Inactive(#[from] StepProblem),
    #[error("the labels of the namespace cannot be read")]
    NamespaceUnreadable,
    #[error(
        "the request is in version {0}, and objects are not converted between steps; add that version to its rules"
    )]
    OtherVersion(String),
    #[error("the steps before it used up the chain's time")]
    OutOfTime,
    #[error(transparent)]
    Encode(#[from] serde_json::Error),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error(transparent)]
    Response(#[from] ResponseError),
}
