//! Writes security rules, one after another: two writes to one group at once would cancel each other.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::{Courses, Pass, SLICE};
use crate::cloud::{
    azure::{
        arm::{OnlyIf, Write},
        resource::{Provisioning, provisioning},
        security::{self, Step},
    },
    fault::{Fault, Kind},
    provider::Keeper,
};

const PUT: &str = "CreateOrUpdateSecurityRule";
const PATIENCE: Duration = Duration::from_secs(30);

impl<'a, K: Keeper> Pass<'a, K> {
    /// Null if none is configured.
    pub(super) async fn read_security_group(&self) -> Result<Value, Fault> {
        let Some(id) = self.names.security_group() else { return Ok(Value::Null) };
        let group = Some(self.azure.arm.get("GetSecurityGroup", &id).await?).filter(|group| !group.is_null());
        group.ok_or_else(|| {
            Fault::misconfigured(format!("{id} is absent; create it, or correct securityGroupName in azure.json"))
        })
    }

    pub(super) async fn write_rules(&self, courses: &Courses<'a>, group: &mut Value) {
        let Some(id) = self.names.security_group() else { return };
        let until = Instant::now() + SLICE;
        for (service, course) in self.on_course(courses) {
            let wanted = course.settings.as_ref().zip(course.address);
            let wanted = wanted.map(|(settings, address)| security::rules(self.names, service, settings, address));
            if let Err(fault) = self.write_rules_of(service, &wanted.unwrap_or_default(), (&id, group), until).await {
                self.fail(service, fault);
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
    ) -> Result<(), Fault> {
        while let Some(step) =
            security::next_step(self.names, group, service, wanted).map_err(|why| Fault::new(PUT, Kind::Quota, why))?
        {
            if provisioning(group) == Provisioning::Busy || self.is_running(group_id) {
                self.wait_for(group_id, service);
                break;
            }
            if Instant::now() > until {
                self.postpone(service);
                break;
            }
            let (operation, name, body) = match &step {
                Step::Put { name, body } => (PUT, name, Some(body)),
                Step::Delete(name) => ("DeleteSecurityRule", name, None),
            };
            let id = format!("{group_id}/securityRules/{name}");
            if !self.write(Write { operation, id: &id, body, only_if: OnlyIf::Always }, PATIENCE, &[service]).await? {
                break;
            }
            security::apply(group, &step);
        }
        Ok(())
    }
}
