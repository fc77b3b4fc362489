//! A CloudProvider's own status. Pure.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::{
    fault::{Fault, Kind, cause_of},
    progress::Progress,
};
use crate::{
    api::{CloudProvider, cloud_provider::CloudProviderStatus},
    cluster::conditions::Conditions,
};

pub struct Health<'a> {
    /// Why the last pass could not use the cloud, or what shared thing failed in it.
    pub trouble: Option<&'a Fault>,
    pub services: Vec<&'a Progress>,
    pub places: &'a BTreeSet<String>,
}

pub fn provider_status(provider: &CloudProvider, health: &Health, now: Timestamp) -> CloudProviderStatus {
    let before = provider.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let maker = Conditions { before, generation: provider.metadata.generation, now };
    let of_kind = |kind| health.services.iter().filter_map(|service| service.fault()).find(|fault| fault.kind == kind);
    let about = |name: &str, holds, fault: &Fault| {
        let summary = fault.summary();
        let same = before.iter().find(|old| old.type_ == name && cause_of(&old.message) == fault.cause());
        maker.make(name, holds, fault.operation, same.map_or(&summary, |old| &old.message))
    };
    let ready = match health.trouble.or(of_kind(Kind::Account)) {
        Some(fault) => about("Ready", false, fault),
        None => maker.make("Ready", true, "SignedIn", "the cloud accepts the configuration and the credentials"),
    };
    let quota = match of_kind(Kind::Quota) {
        Some(fault) => about("QuotaExceeded", true, fault),
        None => maker.make("QuotaExceeded", false, "WithinQuota", "no limit holds up a Service"),
    };
    CloudProviderStatus {
        observed_generation: provider.metadata.generation,
        conditions: vec![ready, quota],
        services: health.services.len() as u32,
        waiting: health.services.iter().filter(|service| service.is_waiting()).count() as u32,
        places: health.places.iter().cloned().collect(),
    }
}
