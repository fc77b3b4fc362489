//! Writes all Services' changes to a balancer at once. If Azure refuses them, the Service that its message names is
//! set aside; if it names none, the changes are halved until the one that causes it is found.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::Value;

use super::pass::{ServicePlans, SyncPass};
use crate::cloud::{
    azure::{
        arm::{ArmWrite, OnlyIf},
        balancer::{self, EntryChanges, ServiceEntries},
        names::{SIDES, Side},
        pool,
        resource::{Provisioning, provisioning},
    },
    error::{CloudError, CloudErrorKind},
    provider::{ProviderReport, Reporter, Uid},
    reason::CloudReason,
};

const PUT: CloudReason = CloudReason::CreateOrUpdateLoadBalancer;
const GET: CloudReason = CloudReason::GetLoadBalancer;
const WAIT_LIMIT: Duration = Duration::from_secs(120);
/// Enough to find one bad Service among hundreds.
const MAX_ATTEMPTS: usize = 24;
/// Refusals that are about the balancer itself, whatever is in it.
const BALANCER_WIDE_CODES: [&str; 2] = ["ScopeLocked", "RequestDisallowedByPolicy"];

/// What each Service should have on one balancer. `None`: nothing.
type EntriesByService = BTreeMap<Uid, Option<ServiceEntries>>;

impl<'a, K: Reporter> SyncPass<'a, K> {
    /// A configuration that names another group or subscription would abandon every address that is in use.
    pub(super) async fn refuse_relocation(&self) -> Result<(), CloudError> {
        let is_current = |place: &str| SIDES.iter().any(|side| self.names.balancer(*side).eq_ignore_ascii_case(place));
        for place in self.wanted.places.iter().filter(|place| place.contains("/loadBalancers/") && !is_current(place)) {
            match self.azure.arm.get(GET, place).await {
                Err(error)
                    if error.code != "ResourceGroupNotFound"
                        && self.wanted.tasks.values().any(|task| task.is_served) =>
                {
                    return Err(error);
                }
                Ok(balancer) if !balancer.is_null() => {
                    let why = format!(
                        "azure.json now points away from the load balancer {place}, which still exists; restore the old subscription and group, and delete its Services before you change them"
                    );
                    return Err(CloudError::misconfigured(why));
                }
                _ => self.reporter.report(ProviderReport::PlaceEmptied(place.clone())),
            }
        }
        Ok(())
    }

    pub(super) async fn write_balancers(&self, plans: &mut ServicePlans<'a>) {
        // A Service that changes sides leaves the old one only once the new one holds it.
        let mut changing_side = BTreeSet::new();
        for side in SIDES {
            let mut entries_by_service = self.entries_by_service(side, plans, &mut changing_side);
            // A public frontend has the zones of its IP.
            if side == Side::Internal {
                self.add_zones(&mut entries_by_service).await;
            }
            self.write_balancer(side, &entries_by_service).await;
            self.finish(side, &entries_by_service, plans).await;
        }
        for side in SIDES.into_iter().filter(|_| !changing_side.is_empty()) {
            let is_leaving =
                |service: &&Uid| plans[*service].settings.as_ref().is_some_and(|settings| settings.side != side);
            let leaving = changing_side.iter().filter(is_leaving).filter(|service| !self.is_stopped(service));
            self.write_balancer(side, &leaving.map(|service| (service.clone(), None)).collect()).await;
        }
    }

    fn entries_by_service(
        &self,
        side: Side,
        plans: &ServicePlans<'a>,
        changing_side: &mut BTreeSet<Uid>,
    ) -> EntriesByService {
        let live = self.balancer(side).borrow();
        let (present, mut entries_by_service) = (balancer::services_on(&live), EntriesByService::new());
        for (service, plan) in self.in_progress(plans) {
            match &plan.settings {
                Some(settings) if settings.side == side => {
                    let frontend = match &plan.public_ip {
                        Some(id) => balancer::public_frontend(id),
                        None => balancer::internal_frontend(self.names, service, settings, &live),
                    };
                    entries_by_service
                        .insert(service.clone(), Some(ServiceEntries::new(self.names, service, settings, frontend)));
                }
                Some(_) if present.contains(service) => drop(changing_side.insert(service.clone())),
                // Even one that is not on it waits while it is busy: an earlier leader's write may be adding it.
                None => drop(entries_by_service.insert(service.clone(), None)),
                Some(_) => {}
            }
        }
        entries_by_service
    }

    /// The Services whose entries are not in place.
    fn unsettled<'s>(&self, side: Side, entries_by_service: &'s EntriesByService) -> Vec<&'s str> {
        let live = self.balancer(side).borrow();
        let (present, is_provisioned) =
            (balancer::services_on(&live), provisioning(&live) == Provisioning::Done && !self.is_busy(side));
        let is_waiting = |service: &str| self.wanted.tasks.get(service).is_some_and(|task| task.is_waiting);
        let is_unsettled = |(service, entries): &(&Uid, &Option<ServiceEntries>)| match entries {
            Some(entries) => !entries.are_in(&live, service) || (!is_provisioned && is_waiting(service)),
            None => present.contains(*service) || self.is_busy(side),
        };
        entries_by_service.iter().filter(is_unsettled).map(|(service, _)| service.as_str()).collect()
    }

    async fn write_balancer(&self, side: Side, entries_by_service: &EntriesByService) {
        let (mut batches, mut placed) = (vec![self.unsettled(side, entries_by_service)], BTreeSet::new());
        let mut last_good = Value::Null;
        for _ in 0..MAX_ATTEMPTS {
            let batch = batches.pop().unwrap_or_default();
            if self.is_busy(side) {
                let id = self.names.balancer(side);
                return batches.concat().into_iter().chain(batch).for_each(|service| self.wait_for(&id, service));
            }
            if batch.is_empty() && !balancer::needs_repair(self.names, side, &self.balancer(side).borrow()) {
                return;
            }
            // A write that fails late leaves its content behind, where it would fail every later write too.
            let mut base = self.balancer(side).borrow().clone();
            if provisioning(&base) != Provisioning::Failed {
                last_good.clone_from(&base);
            } else if !last_good.is_null() {
                base["properties"] = last_good["properties"].clone();
            }
            let written = self.attempt(side, &base, entries_by_service, &batch, &placed).await;
            let is_last = batch.is_empty();
            match written {
                Ok(()) => placed.extend(batch),
                Err(error) if is_last => {
                    let services = Vec::from_iter(balancer::services_on(&self.balancer(side).borrow()));
                    self.reporter.report(ProviderReport::SharedFailure(services, error));
                }
                Err(error) => self.isolate_failure(&error, batch, entries_by_service, &mut batches),
            }
            if let Err(error) = self.read_balancer(side).await {
                return batches
                    .concat()
                    .into_iter()
                    .chain(placed)
                    .for_each(|service| self.fail(service, error.clone()));
            }
            if is_last {
                return;
            }
        }
        batches.concat().into_iter().for_each(|service| self.postpone(service));
    }

    async fn attempt(
        &self,
        side: Side,
        live: &Value,
        entries_by_service: &EntriesByService,
        batch: &[&str],
        placed: &BTreeSet<&str>,
    ) -> Result<(), CloudError> {
        let id = self.names.balancer(side);
        // With no good state to go back to, what has never served is taken out.
        let never_served = |service: &&Uid| {
            provisioning(live) == Provisioning::Failed
                && !placed.contains(service.as_str())
                && self.wanted.tasks.get(*service).is_some_and(|task| !task.is_served)
        };
        let present = balancer::services_on(live);
        let mut changes: EntryChanges =
            present.iter().filter(never_served).map(|service| (service.as_str(), None)).collect();
        changes.extend(batch.iter().map(|service| (*service, entries_by_service[*service].as_ref())));
        let body = balancer::compose(self.names, side, live, &changes);
        if body.is_some() {
            self.reporter.remember(&id).await?;
        }
        let operation = if body.is_some() { PUT } else { CloudReason::DeleteLoadBalancer };
        let write = ArmWrite { operation, id: &id, body: body.as_ref(), only_if: OnlyIf::Unchanged(live) };
        self.write(write, WAIT_LIMIT, batch).await.map(drop).map_err(|error| self.reclassify_shared(error))
    }

    /// A right to join what the provider itself chose is missing for everyone.
    fn reclassify_shared(&self, error: CloudError) -> CloudError {
        let subnet =
            format!("{}/subnets/{}", self.names.network(), self.names.placement.subnet.as_deref().unwrap_or_default());
        let own_addresses = format!("{}/{}", self.names.addresses(None), self.names.owner_prefix.trim_end_matches('-'));
        let is_common =
            error.code == "LinkedAuthorizationFailed" && (error.mentions(&subnet) || error.mentions(&own_addresses));
        CloudError { kind: if is_common { CloudErrorKind::Account } else { error.kind }, ..error }
    }

    fn isolate_failure<'s>(
        &self,
        error: &CloudError,
        mut batch: Vec<&'s str>,
        entries_by_service: &EntriesByService,
        batches: &mut Vec<Vec<&'s str>>,
    ) {
        let is_named = |service: &str| {
            entries_by_service[service]
                .iter()
                .flat_map(ServiceEntries::identifiers)
                .any(|identifier| error.mentions(identifier))
        };
        let named: Vec<&str> = batch.iter().copied().filter(|service| is_named(service)).collect();
        // What already serves is never taken down to make way, so all that can be done is to name it.
        let named_outside_batch: Vec<Uid> = entries_by_service
            .keys()
            .filter(|service| !batch.contains(&service.as_str()) && is_named(service))
            .cloned()
            .collect();
        let is_about_another_service = named.is_empty() && !named_outside_batch.is_empty();
        if is_about_another_service {
            self.reporter.report(ProviderReport::SharedFailure(named_outside_batch, error.clone()));
        }
        if !matches!(error.kind, CloudErrorKind::Refused | CloudErrorKind::Quota)
            || BALANCER_WIDE_CODES.contains(&error.code.as_str())
            || is_about_another_service
        {
            batch.extend(std::mem::take(batches).concat());
            return batch.into_iter().for_each(|service| self.fail(service, error.clone()));
        }
        match (&named[..], &batch[..]) {
            ([refused], _) | (_, [refused]) => {
                let refused = *refused;
                self.fail(refused, error.clone());
                batch.retain(|service| *service != refused);
            }
            _ => batches.push(batch.split_off(batch.len() / 2)),
        }
        batches.extend(Some(batch).filter(|batch| !batch.is_empty()));
    }

    /// Fills a new balancer's pool, and reads the addresses of internal frontends.
    async fn finish(&self, side: Side, entries_by_service: &EntriesByService, plans: &mut ServicePlans<'a>) {
        let served = || {
            entries_by_service
                .iter()
                .filter(|(service, _)| !self.is_stopped(service))
                .filter_map(|(service, entries)| Some((service, entries.as_ref()?)))
        };
        if served().next().is_some() && pool::members(&self.pool(side)).is_empty() {
            let no_node = || {
                CloudError::new(
                    CloudReason::UnAvailableLoadBalancer,
                    CloudErrorKind::Transient,
                    "no node can take traffic; check the CloudProvider's nodeSelector, and the nodes' exclusion labels",
                )
            };
            match self.update_pool(side).await {
                Ok(Some(true)) => {}
                Ok(Some(false)) => served().for_each(|(service, _)| self.fail(service, no_node())),
                Ok(None) => served().for_each(|(service, _)| self.wait_for(&self.names.pool(side), service)),
                Err(error) => served().for_each(|(service, _)| self.fail(service, error.clone())),
            }
        }
        for (service, entries) in served().filter(|_| side == Side::Internal) {
            match entries.private_ip(&self.balancer(side).borrow()) {
                Some(ip) => drop(plans.entry(service.clone()).and_modify(|plan| plan.address = Some(ip))),
                None => self.fail(
                    service,
                    CloudError::new(GET, CloudErrorKind::Transient, "Azure has given the frontend no address yet"),
                ),
            }
        }
    }
}
