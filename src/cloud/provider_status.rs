//! A CloudProvider's own status. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelson_api::{CloudProvider, cloud_provider::CloudProviderStatus};

use super::{
    error::{CloudError, CloudErrorKind, cause_of},
    reason::HealthyReason,
    service_status::ServiceProgress,
};
use crate::cluster::conditions::Conditions;

pub struct ProviderHealth<'a> {
    /// Why the last pass could not use the cloud, or what shared thing failed in it.
    pub shared_error: Option<&'a CloudError>,
    pub services: Vec<&'a ServiceProgress>,
    pub places: &'a BTreeSet<String>,
}

pub fn provider_status(provider: &CloudProvider, health: &ProviderHealth, now: Timestamp) -> CloudProviderStatus {
    let before = provider.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let conditions = Conditions { before, generation: provider.metadata.generation, now };
    let of_kind = |kind| health.services.iter().filter_map(|service| service.error()).find(|error| error.kind == kind);
    let from_error = |name: &str, is_true, error: &CloudError| {
        let summary = error.summary();
        let same = before.iter().find(|old| old.type_ == name && cause_of(&old.message) == error.cause());
        conditions.make(name, is_true, error.reason.as_str(), same.map_or(&summary, |old| &old.message))
    };
    let ready = match health.shared_error.or(of_kind(CloudErrorKind::Account)) {
        Some(error) => from_error("Ready", false, error),
        None => conditions.make(
            "Ready",
            true,
            HealthyReason::SignedIn.as_str(),
            "the cloud accepts the configuration and the credentials",
        ),
    };
    let quota = match of_kind(CloudErrorKind::Quota) {
        Some(error) => from_error("QuotaExceeded", true, error),
        None => conditions.make(
            "QuotaExceeded",
            false,
            HealthyReason::WithinQuota.as_str(),
            "no Service is blocked by a quota or limit of the cloud",
        ),
    };
    CloudProviderStatus {
        observed_generation: provider.metadata.generation,
        conditions: vec![ready, quota],
        services: health.services.len() as u32,
        waiting: health.services.iter().filter(|service| service.is_waiting()).count() as u32,
        places: health.places.iter().cloned().collect(),
    }
}
