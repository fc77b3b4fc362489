//! What can be wrong with one field of a RebootPolicy.

use keelson_api::values::ValueError;

/// Each message starts with the name of the field, within its list item.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum FieldError {
    #[error("status: healthy nodes have that, so it would repair them all; name the status that is a fault")]
    HealthyCondition,
    #[error("{0}: {1}")]
    Value(&'static str, ValueError),
    #[error("start: {0:?} is not a time; write it like \"22:00\"")]
    WindowStart(String),
    #[error("duration: must be above zero and at most 168h")]
    WindowDuration,
    #[error("timeZone: {0:?} is not a known zone; use an IANA name such as Europe/Berlin")]
    TimeZone(String),
    #[error("weeks: each must be 1 to 5, or -1 for the last")]
    Weeks,
    #[error("{0}: {1:?} is not a time; write it like 2027-11-25T00:00:00Z")]
    FreezeTime(&'static str, String),
    #[error("until: must be later than from")]
    FreezeOrder,
    #[error("annotation: that key belongs to Kubernetes, an autoscaler or Keelson; use a domain of your own")]
    ReservedAnnotation,
    #[error("failOn: \"true\" is the answer that lets the turn go on; choose another value")]
    FailOnTrue,
    #[error("failOn: a Job answers by its exit code; remove this field")]
    FailOnForJob,
    #[error("url: it must be an http or https URL, with no user name in it")]
    InvalidUrl,
}
