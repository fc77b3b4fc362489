//! Reads the region's zones when an internal frontend is to be made, since they cannot be added to it later.

use std::collections::BTreeMap;

use super::pass::SyncPass;
use crate::cloud::{
    azure::{balancer::ServiceEntries, names::Side, zones},
    error::CloudError,
    provider::{ProviderReport, Reporter, Uid},
    reason::CloudReason,
};

impl<K: Reporter> SyncPass<'_, K> {
    /// A Service that must wait for the zones is taken out of `entries_by_service`.
    pub(super) async fn add_zones(&self, entries_by_service: &mut BTreeMap<Uid, Option<ServiceEntries>>) {
        let live = self.balancer(Side::Internal);
        let new: Vec<Uid> = entries_by_service
            .iter()
            .filter(|(_, entries)| entries.as_ref().is_some_and(|entries| entries.has_new_frontend(&live.borrow())))
            .map(|(service, _)| service.clone())
            .collect();
        let read = if new.is_empty() { Ok(Vec::new()) } else { self.read_zones().await };
        for entries in entries_by_service.values_mut().flatten() {
            entries.set_zones(&live.borrow(), read.as_deref().unwrap_or_default());
        }
        let Err(error) = read else { return };
        for service in new {
            // A role that reaches only resource groups is enough for everything else, and must keep working.
            if error.code == "AuthorizationFailed" {
                let message =
                    format!("the frontend is made without zones, which cannot be added later: {}", error.message);
                self.reporter.report(ProviderReport::Warning(service, CloudError { message, ..error.clone() }));
            } else {
                entries_by_service.remove(&service);
                self.fail(&service, error.clone());
            }
        }
    }

    async fn read_zones(&self) -> Result<Vec<String>, CloudError> {
        let provider = self.azure.arm.get_provider(CloudReason::GetZones, &self.names.network_provider()).await?;
        Ok(zones::of_region(&provider, &self.names.placement.location))
    }
}
