//! Why a step cannot run at all, and why one call to it failed.

use keelson_api::values::ValueError;

use super::{match_conditions::ConditionError, reason::ActiveReason, response::ResponseError};
use crate::{cluster::webhook, http::client::HttpError};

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
    #[error("caBundleFrom has not been read yet")]
    CaBundleNotReadYet,
    #[error(
        "caBundleFrom: the controller may not read {source_object}; in that namespace, bind a Role with the rule {rule} to the ServiceAccount {account}"
    )]
    CaBundleForbidden { source_object: String, account: String, rule: String },
    /// In the words of an `ApiError`.
    #[error("caBundleFrom: {0}")]
    CaBundleUnreadable(String),
    #[error("caBundleFrom: {source_object} does not exist, or has no key {key}")]
    CaBundleAbsent { source_object: String, key: String },
    #[error("caBundleFrom: the key {key} of {source_object} holds no usable certificate; it must be PEM")]
    CaBundleUnusable { source_object: String, key: String },
    #[error("its server's certificate has not been checked yet")]
    CertificateNotCheckedYet,
    /// It only keeps a stored `CertificateNotTrusted` in place.
    #[error("its server has not answered a handshake")]
    CertificateNotSeen,
    #[error("its server's certificate does not verify: {0}")]
    Certificate(CertificateProblem),
    #[error(transparent)]
    Condition(ConditionError),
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
    /// It ends by itself, in a moment.
    pub(super) fn is_pending(&self) -> bool {
        self.reason() == ActiveReason::Registering
    }

    pub(super) fn reason(&self) -> ActiveReason {
        match self {
            Self::Cycle(_) => ActiveReason::Cycle,
            Self::CaBundleNotBase64 | Self::CaBundleEmpty | Self::CaBundleUnusable { .. } => {
                ActiveReason::InvalidCABundle
            }
            Self::CaBundleForbidden { .. } | Self::CaBundleUnreadable(_) | Self::CaBundleAbsent { .. } => {
                ActiveReason::CABundleUnavailable
            }
            Self::CaBundleNotReadYet | Self::CertificateNotCheckedYet | Self::CertificateNotSeen => {
                ActiveReason::Registering
            }
            Self::Certificate(_) => ActiveReason::CertificateNotTrusted,
            Self::Selector { .. }
            | Self::Condition(_)
            | Self::Timeout(_)
            | Self::TimeoutTooLong
            | Self::Url
            | Self::InitializerRules => ActiveReason::InvalidSpec,
            Self::ServiceNotFound { .. } | Self::HeadlessService { .. } => ActiveReason::ServiceNotFound,
            Self::PortNotFound { .. } => ActiveReason::PortNotFound,
            Self::AmbiguousPort { .. } => ActiveReason::AmbiguousPort,
            Self::RegistrationRefused(_) => ActiveReason::RegistrationRefused,
            Self::Paused { .. } => ActiveReason::Paused,
            Self::ProbeFailed { .. } => ActiveReason::ProbeFailed,
        }
    }
}

fn resume_command(namespace: &str) -> String {
    webhook::resume_command(super::NAME, namespace)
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

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum CertificateProblem {
    #[error("it has expired; renew it")]
    Expired,
    #[error("it is not valid yet; check the clocks")]
    NotValidYet,
    #[error("it does not name {0}; issue one that does")]
    OtherName(String),
    #[error("no authority that the step trusts has signed it; correct caBundle or caBundleFrom")]
    UnknownAuthority,
    /// In rustls's words.
    #[error("{0}")]
    Other(String),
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
    #[error("the chain's time ran out before its match conditions were evaluated")]
    ConditionsOutOfTime,
    #[error(transparent)]
    Condition(#[from] ConditionError),
    #[error("its match conditions were not evaluated: {0}")]
    Interrupted(#[from] tokio::task::JoinError),
    #[error(transparent)]
    Encode(#[from] serde_json::Error),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error(transparent)]
    Response(#[from] ResponseError),
}
