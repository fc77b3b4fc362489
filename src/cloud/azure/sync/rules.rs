//! Writes security rules, one after another: two writes to one group at once would cancel each other.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::pass::{ServicePlans, SyncPass, TIME_SLICE};
use crate::cloud::{
    azure::{
        arm::{ArmWrite, OnlyIf},
        resource::{Provisioning, provisioning},
        security::{self, RuleWrite},
    },
    error::{CloudError, CloudErrorKind},
    provider::Reporter,
    reason::CloudReason,
};

const PUT: CloudReason = CloudReason::CreateOrUpdateSecurityRule;
const WAIT_LIMIT: Duration = Duration::from_secs(30);

impl<'a, K: Reporter> SyncPass<'a, K> {
    /// Null if none is configured.
    pub(super) async fn read_security_group(&self) -> Result<Value, CloudError> {
        let Some(id) = self.names.security_group() else { return Ok(Value::Null) };
        let group =
            Some(self.azure.arm.get(CloudReason::GetSecurityGroup, &id).await?).filter(|group| !group.is_null());
        group.ok_or_else(|| {
            CloudError::misconfigured(format!("{id} is absent; create it, or correct securityGroupName in azure.json"))
        })
    }

    pub(super) async fn write_rules(&self, plans: &ServicePlans<'a>, group: &mut Value) {
        let Some(id) = self.names.security_group() else { return };
        let until = Instant::now() + TIME_SLICE;
        for (service, plan) in self.in_progress(plans) {
            let wanted = plan.settings.as_ref().zip(plan.address);
            let wanted = wanted.map(|(settings, address)| security::rules(self.names, service, settings, address));
            if let Err(error) = self.write_rules_of(service, &wanted.unwrap_or_default(), (&id, group), until).await {
                self.fail(service, error);
                // The write may have taken effect, or somebody else's may have.
                match self.read_security_group().await {
                    Ok(read) => *group = read,
                    Err(_) => group["properties"]["provisioningState"] = "Unknown".into(),
                }
            }
        }
    }

    async fn write_rules_of(
        &self,
        service: &str,
        wanted: &[Value],
        (group_id, group): (&str, &mut Value),
        until: Instant,
    ) -> Result<(), CloudError> {
        while let Some(rule_write) = security::next_write(self.names, group, service, wanted)
            .map_err(|why| CloudError::new(PUT, CloudErrorKind::Quota, why))?
        {
            if provisioning(group) == Provisioning::Busy || self.is_running(group_id) {
                self.wait_for(group_id, service);
                break;
            }
            if Instant::now() > until {
                self.postpone(service);
                break;
            }
            let (operation, name, body) = match &rule_write {
                RuleWrite::Put { name, body } => (PUT, name, Some(body)),
                RuleWrite::Delete(name) => (CloudReason::DeleteSecurityRule, name, None),
            };
            let id = format!("{group_id}/securityRules/{name}");
            if !self
                .write(ArmWrite { operation, id: &id, body, only_if: OnlyIf::Always }, WAIT_LIMIT, &[service])
                .await?
            {
                break;
            }
            security::apply(group, &rule_write);
        }
        Ok(())
    }
}
