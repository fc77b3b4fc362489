//! One pass over Azure: pools first, since a drain may wait for them; then addresses, balancers and security rules;
//! and last the addresses that nothing uses any more.
//!
//! A Service that fails, or must wait, takes no further part in the pass and keeps what it has.

mod addresses;
mod balancers;
mod pass;
mod pools;
mod rules;
mod zones;

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use self::pass::{ServicePlan, ServicePlans, SyncPass};
use super::{
    annotations::{self, AzureSettings},
    balancer,
    client::Azure,
    names::SIDES,
    security,
};
use crate::cloud::{
    error::CloudError,
    provider::{DesiredState, Provider, ProviderReport, Reporter, ServiceAction, Uid},
};

impl Provider for Azure {
    async fn pass(&self, wanted: &DesiredState, reporter: &impl Reporter) -> Result<Option<Duration>, CloudError> {
        run(self, wanted, reporter).await
    }
}

async fn run(azure: &Azure, wanted: &DesiredState, reporter: &impl Reporter) -> Result<Option<Duration>, CloudError> {
    let pass = SyncPass::new(azure, wanted, reporter);
    pass.follow_running().await;
    pass.refuse_relocation().await?;
    for side in SIDES {
        pass.read_balancer(side).await?;
    }
    pass.update_pools().await;

    let mut plans = pass.plans();
    let groups = pass.read_addresses(&plans).await?;
    let mut security_group = pass.read_security_group().await?;
    pass.add_orphans(&mut plans, &groups, &security_group).await;

    pass.ensure_addresses(&mut plans, &groups).await;
    pass.write_balancers(&mut plans).await;
    pass.write_rules(&plans, &mut security_group).await;
    for (service, plan) in pass.in_progress(&plans) {
        if let Some(address) = plan.address {
            reporter.report(ProviderReport::Served {
                service: service.clone(),
                address,
                changed: pass.changed.borrow().contains(service),
            });
        }
    }
    pass.release_addresses(&plans, &groups).await;
    for (service, _) in pass.in_progress(&plans).into_iter().filter(|(_, plan)| plan.settings.is_none()) {
        reporter.report(ProviderReport::Removed(service.clone()));
    }
    let is_kept =
        |service: &Uid| wanted.tasks.get(service).is_some_and(|task| matches!(task.action, ServiceAction::Keep));
    azure.waiting_since.borrow_mut().retain(|service, _| pass.is_stopped(service) || is_kept(service));
    Ok(pass.next_pass.get().map(|at| at.saturating_duration_since(Instant::now())))
}

impl<'a, K: Reporter> SyncPass<'a, K> {
    fn plans(&self) -> ServicePlans<'a> {
        let mut plans = ServicePlans::new();
        for (service, task) in &self.wanted.tasks {
            let settings = match &task.action {
                ServiceAction::Keep => continue,
                ServiceAction::Remove => Ok(None),
                ServiceAction::Serve(request) => annotations::read(request, &self.names.placement).map(Some),
            };
            match settings {
                Ok(settings) => {
                    for warning in settings.iter().flat_map(AzureSettings::warnings) {
                        self.reporter.report(ProviderReport::Warning(service.clone(), warning));
                    }
                    plans.insert(service.clone(), ServicePlan { settings, public_ip: None, address: None });
                }
                Err(why) => self.fail(service, CloudError::unsupported(why)),
            }
        }
        plans
    }

    /// What this provider made for Services that no longer exist is removed like anything else.
    async fn add_orphans(
        &self,
        plans: &mut ServicePlans<'a>,
        groups: &addresses::AddressesByGroup,
        security_group: &Value,
    ) {
        let mut unknown = security::services_in(self.names, security_group);
        unknown.extend(SIDES.into_iter().flat_map(|side| balancer::services_on(&self.balancer(side).borrow())));
        unknown.extend(groups.values().flatten().flatten().filter_map(|address| self.names.service_of(address)));
        unknown.retain(|service| !self.wanted.tasks.contains_key(service));
        if !unknown.is_empty() {
            for orphan in self.reporter.confirm_deleted(unknown).await {
                tracing::info!(service_uid = orphan, "deleting the cloud resources of a Service that no longer exists");
                plans.insert(orphan, ServicePlan { settings: None, public_ip: None, address: None });
            }
        }
    }
}
