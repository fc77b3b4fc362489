//! Writes all Services' changes to a balancer at once. If Azure refuses them, the Service that its message names is
//! set aside; if it names none, the changes are halved until the one at fault stands alone.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::Value;

use super::{Courses, Pass};
use crate::cloud::{
    azure::{
        arm::{OnlyIf, Write},
        balancer::{self, Changes, Parts},
        names::{SIDES, Side},
        pool,
        resource::{Provisioning, provisioning},
    },
    fault::{Fault, Kind},
    provider::{Keeper, Report, Uid},
};

const PUT: &str = "CreateOrUpdateLoadBalancer";
const GET: &str = "GetLoadBalancer";
const PATIENCE: Duration = Duration::from_secs(120);
/// Enough to find one bad Service among hundreds.
const MOST_ATTEMPTS: usize = 24;
/// Refusals that are about the balancer itself, whatever is in it.
const ABOUT_THE_WHOLE: [&str; 2] = ["ScopeLocked", "RequestDisallowedByPolicy"];

/// What each Service should have on one balancer. `None`: nothing.
type Shares = BTreeMap<Uid, Option<Parts>>;

impl<'a, K: Keeper> Pass<'a, K> {
    pub(super) async fn read_balancer(&self, side: Side) -> Result<(), Fault> {
        let id = self.names.balancer(side);
        let live = self.azure.arm.get(GET, &id).await?;
        if live.is_null() && !self.is_running(&id) {
            self.keeper.hear(Report::Vacated(id));
        }
        self.balancer(side).replace(live);
        Ok(())
    }

    pub(super) fn is_busy(&self, side: Side) -> bool {
        provisioning(&self.balancer(side).borrow()) == Provisioning::Busy || self.is_running(&self.names.balancer(side))
    }

    /// A configuration that names another group or subscription would abandon every address that is in use.
    pub(super) async fn refuse_a_move(&self) -> Result<(), Fault> {
        let is_current = |place: &str| SIDES.iter().any(|side| self.names.balancer(*side).eq_ignore_ascii_case(place));
        for place in self.wanted.places.iter().filter(|place| place.contains("/loadBalancers/") && !is_current(place)) {
            match self.azure.arm.get(GET, place).await {
                Err(fault)
                    if fault.code != "ResourceGroupNotFound"
                        && self.wanted.orders.values().any(|order| order.is_served) =>
                {
                    return Err(fault);
                }
                Ok(balancer) if !balancer.is_null() => {
                    let why = format!(
                        "azure.json now points away from {place}; restore it, and delete its Services before you move"
                    );
                    return Err(Fault::misconfigured(why));
                }
                _ => self.keeper.hear(Report::Vacated(place.clone())),
            }
        }
        Ok(())
    }

    pub(super) async fn write_balancers(&self, courses: &mut Courses<'a>) {
        // A Service that changes sides leaves the old one only once the new one holds it.
        let mut movers = BTreeSet::new();
        for side in SIDES {
            let shares = self.shares(side, courses, &mut movers);
            self.write_balancer(side, &shares).await;
            self.finish(side, &shares, courses).await;
        }
        for side in SIDES.into_iter().filter(|_| !movers.is_empty()) {
            let is_leaving =
                |service: &&Uid| courses[*service].settings.as_ref().is_some_and(|settings| settings.side != side);
            let leaving = movers.iter().filter(is_leaving).filter(|service| !self.is_stopped(service));
            self.write_balancer(side, &leaving.map(|service| (service.clone(), None)).collect()).await;
        }
    }

    fn shares(&self, side: Side, courses: &Courses<'a>, movers: &mut BTreeSet<Uid>) -> Shares {
        let live = self.balancer(side).borrow();
        let (present, mut shares) = (balancer::services_on(&live), Shares::new());
        for (service, course) in self.on_course(courses) {
            match &course.settings {
                Some(settings) if settings.side == side => {
                    let frontend = match &course.public_ip {
                        Some(id) => balancer::public_frontend(id),
                        None => balancer::internal_frontend(self.names, service, settings, &live),
                    };
                    shares.insert(service.clone(), Some(Parts::new(self.names, service, settings, frontend)));
                }
                Some(_) if present.contains(service) => drop(movers.insert(service.clone())),
                // Even one that is not on it waits while it is busy: an earlier leader's write may be adding it.
                None => drop(shares.insert(service.clone(), None)),
                Some(_) => {}
            }
        }
        shares
    }

    /// The Services whose share is not in place.
    fn unsettled<'s>(&self, side: Side, shares: &'s Shares) -> Vec<&'s str> {
        let live = self.balancer(side).borrow();
        let (present, is_sound) =
            (balancer::services_on(&live), provisioning(&live) == Provisioning::Done && !self.is_busy(side));
        let is_waiting = |service: &str| self.wanted.orders.get(service).is_some_and(|order| order.is_waiting);
        let is_unsettled = |(service, share): &(&Uid, &Option<Parts>)| match share {
            Some(parts) => !parts.are_in(&live, service) || (!is_sound && is_waiting(service)),
            None => present.contains(*service) || self.is_busy(side),
        };
        shares.iter().filter(is_unsettled).map(|(service, _)| service.as_str()).collect()
    }

    async fn write_balancer(&self, side: Side, shares: &Shares) {
        let (mut batches, mut placed) = (vec![self.unsettled(side, shares)], BTreeSet::new());
        let mut last_sound = Value::Null;
        for _ in 0..MOST_ATTEMPTS {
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
                last_sound.clone_from(&base);
            } else if !last_sound.is_null() {
                base["properties"] = last_sound["properties"].clone();
            }
            let written = self.attempt(side, &base, shares, &batch, &placed).await;
            let is_last = batch.is_empty();
            match written {
                Ok(()) => placed.extend(batch),
                Err(fault) if is_last => {
                    let services = Vec::from_iter(balancer::services_on(&self.balancer(side).borrow()));
                    self.keeper.hear(Report::Troubled(services, fault));
                }
                Err(fault) => self.blame(&fault, batch, shares, &mut batches),
            }
            if let Err(fault) = self.read_balancer(side).await {
                return batches
                    .concat()
                    .into_iter()
                    .chain(placed)
                    .for_each(|service| self.fail(service, fault.clone()));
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
        shares: &Shares,
        batch: &[&str],
        placed: &BTreeSet<&str>,
    ) -> Result<(), Fault> {
        let id = self.names.balancer(side);
        // With no sound state to go back to, what has never served is taken out.
        let is_unproved = |service: &&Uid| {
            provisioning(live) == Provisioning::Failed
                && !placed.contains(service.as_str())
                && self.wanted.orders.get(*service).is_some_and(|order| !order.is_served)
        };
        let present = balancer::services_on(live);
        let mut changes: Changes = present.iter().filter(is_unproved).map(|service| (service.as_str(), None)).collect();
        changes.extend(batch.iter().map(|service| (*service, shares[*service].as_ref())));
        let body = balancer::compose(self.names, side, live, &changes);
        if body.is_some() {
            self.keeper.remember(&id).await?;
        }
        let operation = if body.is_some() { PUT } else { "DeleteLoadBalancer" };
        let write = Write { operation, id: &id, body: body.as_ref(), only_if: OnlyIf::Unchanged(live) };
        self.write(write, PATIENCE, batch).await.map(drop).map_err(|fault| self.with_its_scope(fault))
    }

    /// A right to join what the provider itself chose is missing for everyone.
    fn with_its_scope(&self, fault: Fault) -> Fault {
        let subnet =
            format!("{}/subnets/{}", self.names.network(), self.names.site.subnet.as_deref().unwrap_or_default());
        let own_addresses = format!("{}/{}", self.names.addresses(None), self.names.stem.trim_end_matches('-'));
        let is_common =
            fault.code == "LinkedAuthorizationFailed" && (fault.mentions(&subnet) || fault.mentions(&own_addresses));
        Fault { kind: if is_common { Kind::Account } else { fault.kind }, ..fault }
    }

    fn blame<'s>(&self, fault: &Fault, mut batch: Vec<&'s str>, shares: &Shares, batches: &mut Vec<Vec<&'s str>>) {
        let is_named = |service: &str| shares[service].iter().flat_map(Parts::clues).any(|clue| fault.mentions(clue));
        let named: Vec<&str> = batch.iter().copied().filter(|service| is_named(service)).collect();
        // What already serves is never taken down to make way, so all that can be done is to name it.
        let bystanders: Vec<Uid> =
            shares.keys().filter(|service| !batch.contains(&service.as_str()) && is_named(service)).cloned().collect();
        let is_about_a_bystander = named.is_empty() && !bystanders.is_empty();
        if is_about_a_bystander {
            self.keeper.hear(Report::Troubled(bystanders, fault.clone()));
        }
        if !matches!(fault.kind, Kind::Refused | Kind::Quota)
            || ABOUT_THE_WHOLE.contains(&fault.code.as_str())
            || is_about_a_bystander
        {
            batch.extend(std::mem::take(batches).concat());
            return batch.into_iter().for_each(|service| self.fail(service, fault.clone()));
        }
        match (&named[..], &batch[..]) {
            ([culprit], _) | (_, [culprit]) => {
                let culprit = *culprit;
                self.fail(culprit, fault.clone());
                batch.retain(|service| *service != culprit);
            }
            _ => batches.push(batch.split_off(batch.len() / 2)),
        }
        batches.extend(Some(batch).filter(|batch| !batch.is_empty()));
    }

    /// Fills a new balancer's pool, and reads the addresses of internal frontends.
    async fn finish(&self, side: Side, shares: &Shares, courses: &mut Courses<'a>) {
        let served = || {
            shares
                .iter()
                .filter(|(service, _)| !self.is_stopped(service))
                .filter_map(|(service, parts)| Some((service, parts.as_ref()?)))
        };
        if served().next().is_some() && pool::members(&self.pool(side)).is_empty() {
            let no_node = || {
                Fault::new(
                    "UnAvailableLoadBalancer",
                    Kind::Passing,
                    "no node can take traffic; check the CloudProvider's nodeSelector, and the nodes' exclusion labels",
                )
            };
            match self.update_pool(side).await {
                Ok(Some(true)) => {}
                Ok(Some(false)) => served().for_each(|(service, _)| self.fail(service, no_node())),
                Ok(None) => served().for_each(|(service, _)| self.wait_for(&self.names.pool(side), service)),
                Err(fault) => served().for_each(|(service, _)| self.fail(service, fault.clone())),
            }
        }
        for (service, parts) in served().filter(|_| side == Side::Internal) {
            match parts.private_ip(&self.balancer(side).borrow()) {
                Some(ip) => drop(courses.entry(service.clone()).and_modify(|course| course.address = Some(ip))),
                None => {
                    self.fail(service, Fault::new(GET, Kind::Passing, "Azure has given the frontend no address yet"))
                }
            }
        }
    }
}
