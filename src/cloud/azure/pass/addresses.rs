//! Public IPs. Each is a resource of its own, so several are written at once.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::Ipv4Addr,
    time::Duration,
};

use futures::{StreamExt, stream};
use serde_json::Value;
use tokio::time::Instant;

use super::{Courses, Pass, SLICE};
use crate::{
    cloud::{
        azure::{
            address::{self, Choice, ip_of},
            arm::{OnlyIf, Write},
            balancer,
            names::Side,
            resource::{Provisioning, name, provisioning},
            settings::Settings,
        },
        fault::{Fault, Kind},
        provider::{Keeper, Report},
    },
    json::text,
};

const PUT: &str = "CreateOrUpdatePublicIPAddress";
const GET: &str = "GetPublicIPAddress";
const AT_ONCE: usize = 16;
/// One slow address must not hold up the rest.
const PATIENCE: Duration = Duration::from_secs(5);

/// The addresses of each resource group, or why they cannot be listed.
pub type Groups = BTreeMap<String, Result<Vec<Value>, Fault>>;

impl<'a, K: Keeper> Pass<'a, K> {
    pub(super) async fn read_addresses(&self, courses: &Courses<'a>) -> Result<Groups, Fault> {
        let home = self.names.addresses(None);
        let named = courses.values().filter_map(|course| course.settings.as_ref()?.address_group.as_deref());
        let remembered = self.wanted.places.iter().filter(|place| place.ends_with("/publicIPAddresses")).cloned();
        let mut groups = Groups::from([(home.clone(), Ok(self.azure.arm.list("ListPublicIPAddresses", &home).await?))]);
        for group in named.map(|group| self.names.addresses(Some(group))).chain(remembered) {
            if let Entry::Vacant(entry) = groups.entry(group) {
                let listed = self.azure.arm.list("ListPublicIPAddresses", entry.key()).await;
                entry.insert(listed.map_err(of_the_service));
            }
        }
        Ok(groups)
    }

    pub(super) async fn ensure_addresses(&self, courses: &mut Courses<'a>, groups: &Groups) {
        let until = Instant::now() + SLICE;
        let public = self.on_course(courses).into_iter().filter_map(|(service, course)| {
            Some((service, course.settings.as_ref().filter(|settings| settings.side == Side::Public)?))
        });
        let outcomes = stream::iter(public).map(async |(service, settings)| {
            let outcome = self.ensure_address(service, settings, groups, until).await;
            let outcome =
                outcome.map_err(|fault| if settings.address_group.is_some() { of_the_service(fault) } else { fault });
            Some((service.clone(), outcome.map_err(|fault| self.fail(service, fault)).ok()??))
        });
        for (service, (id, ip)) in outcomes.buffer_unordered(AT_ONCE).collect::<Vec<_>>().await.into_iter().flatten() {
            courses.entry(service).and_modify(|course| (course.public_ip, course.address) = (Some(id), Some(ip)));
        }
    }

    /// Its id and address. `None` if the Service must wait.
    async fn ensure_address(
        &self,
        service: &str,
        settings: &Settings<'_>,
        groups: &Groups,
        until: Instant,
    ) -> Result<Option<(String, Ipv4Addr)>, Fault> {
        let own = self.addresses_of(service, groups);
        // A Service that names no group keeps the address that it has, even if the configured group has changed.
        let is_unplaced =
            settings.address_group.is_none() && settings.address_name.is_none() && settings.address.is_none();
        let in_use = own
            .iter()
            .find(|(_, address)| is_unplaced && balancer::uses_address(&self.balancer(Side::Public).borrow(), address));
        let group = in_use
            .map_or_else(|| self.names.addresses(settings.address_group.as_deref()), |(group, _)| group.to_string());
        let listed = groups[&group].as_ref().map_err(Fault::clone)?;
        let choice = address::choose(self.names, service, settings, listed)
            .map_err(|why| Fault::new(GET, Kind::Refused, why))?;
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
                self.keeper.remember(&group).await?;
            }
            let write = Write { operation: PUT, id: &id, body: Some(body), only_if: OnlyIf::Unchanged(choice.live) };
            if !self.write(write, PATIENCE, &[service]).await? {
                return Ok(None);
            }
            // The reply to the write has no address in it yet.
            ip = ip_of(&self.azure.arm.get(GET, &id).await?);
        }
        let unusable = || {
            format!("the public IP {} has no IPv4 address; it must be a static one of the Standard SKU", choice.name)
        };
        Ok(Some((id.clone(), ip.ok_or_else(|| Fault::new(GET, Kind::Refused, unusable()))?)))
    }

    /// With the group of each.
    fn addresses_of<'g>(&self, service: &str, groups: &'g Groups) -> Vec<(&'g str, &'g Value)> {
        let all = groups
            .iter()
            .flat_map(|(group, listed)| listed.iter().flatten().map(move |address| (group.as_str(), address)));
        all.filter(|(_, address)| name(address).eq_ignore_ascii_case(&self.names.address_name(service))).collect()
    }

    /// Takes the Service's DNS label off the address that it is leaving. Returns whether that has ended.
    async fn free_label<'g>(
        &self,
        service: &str,
        settings: &Settings<'_>,
        mut former: impl Iterator<Item = &'g (&'g str, &'g Value)>,
    ) -> Result<bool, Fault> {
        let has_label = |address: &Value| {
            settings.dns_label.is_some() && address::label_of(address) == settings.dns_label.as_deref()
        };
        let Some((group, live)) = former.find(|(_, address)| has_label(address)) else { return Ok(true) };
        let (choice, unlabelled) =
            (Choice { name: name(live).into(), live, is_own: true }, Settings { dns_label: None, ..settings.clone() });
        let Some(body) = address::change(self.names, service, &unlabelled, &choice) else { return Ok(true) };
        let id = format!("{group}/{}", choice.name);
        self.write(
            Write { operation: PUT, id: &id, body: Some(&body), only_if: OnlyIf::Unchanged(live) },
            PATIENCE,
            &[service],
        )
        .await
    }

    /// Deletes the addresses that were made for Services which are gone, or are now served on another.
    pub(super) async fn release_addresses(&self, courses: &Courses<'a>, groups: &Groups) {
        let (until, mut unused) = (Instant::now() + SLICE, Vec::new());
        for (group, listed) in groups {
            let listed = match listed {
                Ok(listed) => &listed[..],
                Err(fault) if fault.code == "ResourceGroupNotFound" => &[],
                // The group stays on record, so what may be in it is swept once it can be read.
                Err(fault) if self.wanted.places.contains(group) => {
                    self.keeper.hear(Report::Troubled(Vec::new(), fault.clone()));
                    continue;
                }
                Err(_) => continue,
            };
            let own: Vec<_> =
                listed.iter().filter_map(|address| Some((self.names.maker_of(address)?, address))).collect();
            let is_quiet = self.changed.borrow().is_empty() && self.stopped.borrow().is_empty();
            if own.is_empty()
                && is_quiet
                && self.wanted.places.contains(group)
                && !self.wanted.orders.values().any(|order| order.is_waiting)
            {
                self.keeper.hear(Report::Vacated(group.clone()));
            }
            for (service, address) in own {
                let id = format!("{group}/{}", name(address));
                let is_unused =
                    |used: &Option<String>| used.as_ref().is_none_or(|used| !used.eq_ignore_ascii_case(&id));
                if !self.is_stopped(&service)
                    && courses.get(&service).is_some_and(|course| is_unused(&course.public_ip))
                {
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
                    false => {
                        Ok(Write { operation: "DeletePublicIPAddress", id: &id, body: None, only_if: OnlyIf::Always })
                    }
                };
                if let Err(fault) = async { self.write(deleted?, PATIENCE, &[&service]).await }.await {
                    self.fail(&service, fault);
                }
            })
            .await;
    }
}

fn still_in_use(address: &Value) -> Fault {
    let why =
        format!("a rule that Keelson did not make uses the frontend of {}; remove that rule", text(&address["id"]));
    Fault::new("DeletePublicIPAddress", Kind::Refused, why)
}

/// A Service may name any resource group. What is wrong with that one is not the provider's trouble.
fn of_the_service(fault: Fault) -> Fault {
    Fault { kind: if fault.kind == Kind::Account { Kind::Refused } else { fault.kind }, ..fault }
}
