//! Status conditions whose transition time moves only when their status does.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use keelson_api::values::stored_time;

use crate::text::printable_lines;

pub struct Conditions<'a> {
    pub before: &'a [Condition],
    pub generation: Option<i64>,
    pub now: Timestamp,
}

impl Conditions<'_> {
    pub fn make(&self, kind: &str, holds: bool, reason: &str, message: &str) -> Condition {
        let status = if holds { "True" } else { "False" };
        let unchanged = self.before.iter().find(|before| before.type_ == kind && before.status == status);
        Condition {
            type_: kind.into(),
            status: status.into(),
            reason: reason.into(),
            message: printable_lines(message),
            observed_generation: self.generation,
            last_transition_time: unchanged
                .map_or_else(|| stored_time(self.now), |before| before.last_transition_time.clone()),
        }
    }
}
