//! A failed call, worded with its remedy.

use std::{fmt, time::Duration};

use keelson_api as api;
use kube::core::Status;

use super::resource_ref::ResourceRef;
use crate::text;

pub const INSTALL_CRDS: &str = "install them with `kubectl apply --server-side -f crds/ --force-conflicts`";

#[derive(Clone, Debug, thiserror::Error)]
pub struct ApiError {
    pub verb: &'static str,
    pub target: Box<ResourceRef>,
    pub cause: ErrorKind,
}

#[derive(Clone, Debug)]
pub enum ErrorKind {
    Refused(Box<Status>),
    /// The call may or may not have taken effect.
    Unreachable(String),
    Unreadable(String),
}

impl From<kube::Error> for ErrorKind {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            kube::Error::SerdeError(error) => Self::Unreadable(error.to_string()),
            kube::Error::Service(error) => Self::Unreachable(text::causes(&*error)),
            other => Self::Unreachable(text::causes(&other)),
        }
    }
}

impl ErrorKind {
    /// A refusal that Keelson words itself, in the API server's place.
    pub fn refused(code: u16, reason: &str, message: &str) -> Self {
        Self::Refused(Box::new(Status::failure(message, reason).with_code(code)))
    }

    pub fn timeout(waited: Duration) -> Self {
        Self::Unreachable(format!("no answer in {}s", waited.as_secs()))
    }
}

impl ApiError {
    pub const CLASSES: [&str; 6] = ["unreachable", "unreadable", "forbidden", "throttled", "server", "refused"];

    pub fn new(verb: &'static str, target: &ResourceRef, cause: ErrorKind) -> Self {
        Self { verb, target: Box::new(target.clone()), cause }
    }

    pub fn status(&self) -> Option<&Status> {
        match &self.cause {
            ErrorKind::Refused(status) => Some(status),
            _ => None,
        }
    }

    /// For a refusal that may quote a secret.
    pub fn without(mut self, secret: &str) -> Self {
        if let ErrorKind::Refused(status) = &mut self.cause {
            status.message = status.message.replace(secret, "[redacted]");
        }
        self
    }

    pub fn code(&self) -> u16 {
        self.status().map_or(0, |status| status.code)
    }

    /// The object is absent. A 404 that names no object means that its whole kind is.
    pub fn is_absent(&self) -> bool {
        let names_object = |status: &Status| status.details.as_ref().is_some_and(|details| !details.name.is_empty());
        self.code() == 404 && self.status().is_some_and(names_object)
    }

    /// Someone else wrote first. Not a failure: observe again and decide again.
    pub fn is_conflict(&self) -> bool {
        self.code() == 409 || self.is_absent()
    }

    /// Refused by the authorizer, rather than by a quota or an admission policy.
    pub fn lacks_right(&self) -> bool {
        self.code() == 403
            && self.status().is_some_and(|status| {
                status.message.contains("\" cannot ") && !status.message.contains("cannot impersonate")
            })
    }

    /// One of [`Self::CLASSES`], fit for a metric label.
    pub fn class(&self) -> &'static str {
        match (&self.cause, self.code()) {
            (ErrorKind::Unreachable(_), _) => "unreachable",
            (ErrorKind::Unreadable(_), _) => "unreadable",
            (_, 401 | 403) => "forbidden",
            (_, 429) => "throttled",
            (_, 500..) => "server",
            _ => "refused",
        }
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { verb, target, cause } = self;
        // An apply is sent as a patch, but needs `create` for an object that is not there yet.
        let creates =
            self.lacks_right() && self.status().is_some_and(|status| status.message.contains("\" cannot create "));
        let verb = if creates { "create" } else { verb };
        write!(f, "cannot {verb} {target}: ")?;
        match cause {
            ErrorKind::Unreachable(why) => write!(f, "the API server cannot be reached ({why})"),
            ErrorKind::Unreadable(why) => write!(f, "the object cannot be read ({why}); correct or delete it"),
            ErrorKind::Refused(_) if self.lacks_right() => write!(
                f,
                "forbidden. Add this rule to one of the account's roles: {{apiGroups: [{:?}], resources: [{}], verbs: [{verb}]}}",
                target.group,
                target.resource(),
            ),
            ErrorKind::Refused(status) if status.code == 404 && !self.is_absent() && target.group == api::GROUP => {
                write!(f, "Keelson's CRDs are missing; {INSTALL_CRDS}")
            }
            ErrorKind::Refused(status) if status.code == 401 => {
                f.write_str("the API server does not accept these credentials; renew the token or certificate")
            }
            ErrorKind::Refused(status) => f.write_str(status.message.trim_end()),
        }
    }
}
