//! Public IPs. Each is a resource of its own, so several are written at once.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::Ipv4Addr,
    time::Duration,
};

use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::time::Instant;

use super::pass::{ServicePlans, SyncPass, TIME_SLICE};
use crate::{
    cloud::{
        azure::{
            address::{self, PublicIpChoice, ip_of},
            annotations::AzureSettings,
            arm::{ArmWrite, OnlyIf},
            balancer,
            names::Side,
            resource::{Provisioning, name, provisioning},
        },
        error::{CloudError, CloudErrorKind},
        provider::{ProviderReport, Reporter},
        reason::CloudReason,
    },
    json::text,
};

const PUT: CloudReason = CloudReason::CreateOrUpdatePublicIPAddress;
const GET: CloudReason = CloudReason::GetPublicIPAddress;
const AT_ONCE: usize = 16;
/// One slow address must not delay the rest.
const WAIT_LIMIT: Duration = Duration::from_secs(5);

/// The addresses of each resource group, or why they cannot be listed.
pub type AddressesByGroup = BTreeMap<String, Result<Vec<Value>, CloudError>>;

impl<'a, K: Reporter> SyncPass<'a, K> {
    pub(super) async fn read_addresses(&self, plans: &ServicePlans<'a>) -> Result<AddressesByGroup, CloudError> {
        let default_group = self.names.addresses(None);
        let named = plans.values().filter_map(|plan| plan.settings.as_ref()?.address_group.as_deref());
        let remembered = self.wanted.places.iter().filter(|place| place.ends_with("/publicIPAddresses")).cloned();
        let mut groups = AddressesByGroup::from([(
            default_group.clone(),
            Ok(self.azure.arm.list(CloudReason::ListPublicIPAddresses, &default_group).await?),
        )]);
        for group in named.map(|group| self.names.addresses(Some(group))).chain(remembered) {
            if let Entry::Vacant(entry) = groups.entry(group) {
                let listed = self.azure.arm.list(CloudReason::ListPublicIPAddresses, entry.key()).await;
                entry.insert(listed.map_err(scoped_to_service));
            }
        }
        Ok(groups)
    }

    pub(super) async fn ensure_addresses(&self, plans: &mut ServicePlans<'a>, groups: &AddressesByGroup) {
        let until = Instant::now() + TIME_SLICE;
        let public = self.in_progress(plans).into_iter().filter_map(|(service, plan)| {
            Some((service, plan.settings.as_ref().filter(|settings| settings.side == Side::Public)?))
        });
        let outcomes = stream::iter(public).map(async |(service, settings)| {
            let outcome = self.ensure_address(service, settings, groups, until).await;
            let outcome = outcome
                .map_err(|error| if settings.address_group.is_some() { scoped_to_service(error) } else { error });
            Some((service.clone(), outcome.map_err(|error| self.fail(service, error)).ok()??))
        });
        for (service, (id, ip)) in outcomes.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten() {
            plans.entry(service).and_modify(|plan| (plan.public_ip, plan.address) = (Some(id), Some(ip)));
        }
    }

    /// Its id and address. `None` if the Service must wait.
    async fn ensure_address(
        &self,
        service: &str,
        settings: &AzureSettings<'_>,
        groups: &AddressesByGroup,
        until: Instant,
    ) -> Result<Option<(String, Ipv4Addr)>, CloudError> {
        let own = self.addresses_of(service, groups);
        // A Service that names no group keeps the address that it has, even if the configured group has changed.
        let is_unplaced =
            settings.address_group.is_none() && settings.address_name.is_none() && settings.address.is_none();
        let in_use = own
            .iter()
            .find(|(_, address)| is_unplaced && balancer::uses_address(&self.balancer(Side::Public).borrow(), address));
        let group = in_use
            .map_or_else(|| self.names.addresses(settings.address_group.as_deref()), |(group, _)| group.to_string());
        let listed = groups[&group].as_ref().map_err(CloudError::clone)?;
        let choice = address::choose(self.names, service, settings, listed)
            .map_err(|why| CloudError::new(GET, CloudErrorKind::Refused, why))?;
        let id = format!("{group}/{}", choice.name);
        let change = address::change(self.names, service, settings, &choice);
        if provisioning(choice.live) == Provisioning::Busy {
            self.wait_for(&id, service);
            return Ok(None);
        }
        if change.is_some() && Instant::now() > until {
            self.postpone(service);
            return Ok(None);
        }
        let mut ip = ip_of(choice.live);
        if let Some(body) = &change {
            let former = own.iter().filter(|(_, address)| address["id"] != choice.live["id"]);
            if !self.free_label(service, settings, former).await? {
                return Ok(None);
            }
            if choice.is_own {
                self.reporter.remember(&group).await?;
            }
            let write = ArmWrite { operation: PUT, id: &id, body: Some(body), only_if: OnlyIf::Unchanged(choice.live) };
            if !self.write(write, WAIT_LIMIT, &[service]).await? {
                return Ok(None);
            }
            // The reply to the write has no address in it yet.
            ip = ip_of(&self.azure.arm.get(GET, &id).await?);
        }
        let unusable = || {
            format!("the public IP {} has no IPv4 address; it must be a static one of the Standard SKU", choice.name)
        };
        Ok(Some((id.clone(), ip.ok_or_else(|| CloudError::new(GET, CloudErrorKind::Refused, unusable()))?)))
    }

    /// With the group of each.
    fn addresses_of<'g>(&self, service: &str, groups: &'g AddressesByGroup) -> Vec<(&'g str, &'g Value)> {
        let all = groups
            .iter()
            .flat_map(|(group, listed)| listed.iter().flatten().map(move |address| (group.as_str(), address)));
        all.filter(|(_, address)| name(address).eq_ignore_ascii_case(&self.names.address_name(service))).collect()
    }

    /// Takes the Service's DNS label off the address that it is leaving. Returns whether that has ended.
    async fn free_label<'g>(
        &self,
        service: &str,
        settings: &AzureSettings<'_>,
        mut former: impl Iterator<Item = &'g (&'g str, &'g Value)>,
    ) -> Result<bool, CloudError> {
        let has_label = |address: &Value| {
            settings.dns_label.is_some() && address::label_of(address) == settings.dns_label.as_deref()
        };
        let Some((group, live)) = former.find(|(_, address)| has_label(address)) else { return Ok(true) };
        let (choice, unlabelled) = (
            PublicIpChoice { name: name(live).into(), live, is_own: true },
            AzureSettings { dns_label: None, ..settings.clone() },
        );
        let Some(body) = address::change(self.names, service, &unlabelled, &choice) else { return Ok(true) };
        let id = format!("{group}/{}", choice.name);
        self.write(
            ArmWrite { operation: PUT, id: &id, body: Some(&body), only_if: OnlyIf::Unchanged(live) },
            WAIT_LIMIT,
            &[service],
        )
        .await
    }

    /// Deletes the addresses that were made for Services which are gone, or are now served on another.
    pub(super) async fn release_addresses(&self, plans: &ServicePlans<'a>, groups: &AddressesByGroup) {
        let (until, mut unused) = (Instant::now() + TIME_SLICE, Vec::new());
        for (group, listed) in groups {
            let listed = match listed {
                Ok(listed) => &listed[..],
                Err(error) if error.code == "ResourceGroupNotFound" => &[],
                // The group stays on record, so what may be in it is swept once it can be read.
                Err(error) if self.wanted.places.contains(group) => {
                    self.reporter.report(ProviderReport::SharedFailure(Vec::new(), error.clone()));
                    continue;
                }
                Err(_) => continue,
            };
            let own: Vec<_> =
                listed.iter().filter_map(|address| Some((self.names.service_of(address)?, address))).collect();
            let is_quiet = self.changed.borrow().is_empty() && self.stopped.borrow().is_empty();
            if own.is_empty()
                && is_quiet
                && self.wanted.places.contains(group)
                && !self.wanted.tasks.values().any(|task| task.is_waiting)
            {
                self.reporter.report(ProviderReport::PlaceEmptied(group.clone()));
            }
            for (service, address) in own {
                let id = format!("{group}/{}", name(address));
                let is_unused =
                    |used: &Option<String>| used.as_ref().is_none_or(|used| !used.eq_ignore_ascii_case(&id));
                if !self.is_stopped(&service) && plans.get(&service).is_some_and(|plan| is_unused(&plan.public_ip)) {
                    unused.push((service, id, address));
                }
            }
        }
        stream::iter(unused)
            .for_each_concurrent(AT_ONCE, async |(service, id, address)| {
                if provisioning(address) == Provisioning::Busy {
                    return self.wait_for(&id, &service);
                }
                if Instant::now() > until {
                    return self.postpone(&service);
                }
                let deleted = match balancer::uses_address(&self.balancer(Side::Public).borrow(), address) {
                    true => Err(still_in_use(address)),
                    false => Ok(ArmWrite {
                        operation: CloudReason::DeletePublicIPAddress,
                        id: &id,
                        body: None,
                        only_if: OnlyIf::Always,
                    }),
                };
                if let Err(error) = async { self.write(deleted?, WAIT_LIMIT, &[&service]).await }.await {
                    self.fail(&service, error);
                }
            })
            .await;
    }
}

fn still_in_use(address: &Value) -> CloudError {
    let why =
        format!("a rule that Keelson did not make uses the frontend of {}; remove that rule", text(&address["id"]));
    CloudError::new(CloudReason::DeletePublicIPAddress, CloudErrorKind::Refused, why)
}

/// A Service may name any resource group. What is wrong with that one does not make the CloudProvider unready.
fn scoped_to_service(error: CloudError) -> CloudError {
    CloudError {
        kind: if error.kind == CloudErrorKind::Account { CloudErrorKind::Refused } else { error.kind },
        ..error
    }
}
