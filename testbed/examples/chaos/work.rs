//! What the controllers are asked to do meanwhile. Any call may fail, since the control plane comes and goes.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelson_testbed::{
    World,
    api::text,
    azure::{Azure, Effect, Reply, balanced},
    repair::power_cycling,
    tenant::Tenant,
    webhooks::StepServer,
    workloads::{config_map, merged},
};
use serde_json::{Value, json};

const SERVICES: usize = 5;

pub struct Work<'a> {
    world: &'a World,
    rng: fastrand::Rng,
    pub azure: Azure,
    tenant: Tenant,
    _steps: StepServer,
    /// By machine: how often it has been given a need.
    pub needs: Vec<usize>,
    /// The Bundle holds `kept` and `passing-N` for the latest N. This is when each of the others was taken out.
    pub dropped: BTreeMap<String, Timestamp>,
    pub admitted: usize,
}

impl<'a> Work<'a> {
    pub async fn start(world: &'a World, seed: u64) -> Self {
        let policy = json!({"maxConcurrent": crate::SLOTS, "drain": {"retryAfter": "5s"}});
        world.policy("all", merged(policy, power_cycling(json!({"maxAttempts": 100})))).await;
        world.deploy("web", 4, json!({})).await;
        world.budget("web", "web", json!({"maxUnavailable": 2})).await;
        world.deploy("solo", 1, json!({})).await;

        let (azure, mut dice) = (Azure::start(None).await, fastrand::Rng::with_seed(seed));
        azure.cloud().inject(move |_| {
            let error = Reply::error(500, "InternalServerError", "Lost.");
            [Effect::Reply(error.clone()), Effect::ReplyAfterwards(error)].into_iter().nth(dice.usize(..80))
        });
        world.set_azure_config(azure.config()).await;
        world.use_azure(&azure, json!({})).await;

        let steps = StepServer::start("127.0.0.1", &[]).await;
        for (word, after) in [("first", vec![]), ("second", vec!["first"])] {
            let extra = json!({"after": after, "objectSelector": {"matchLabels": {"probe": ""}}});
            world.api.active_step(word, steps.step(&format!("append/{word}"), extra)).await;
        }
        world.add_namespace("tenant").await;
        let (tenant, needs) = (world.tenant("tenant").await, vec![0; world.machines.len()]);
        world.api.apply(merged(config_map("bystander", ""), json!({"metadata": {"namespace": "tenant"}}))).await;
        Self {
            world,
            rng: fastrand::Rng::with_seed(seed),
            azure,
            tenant,
            _steps: steps,
            needs,
            dropped: BTreeMap::new(),
            admitted: 0,
        }
    }

    fn bundle(&self) -> Value {
        let resources = [config_map("kept", "same"), config_map(&format!("passing-{}", self.dropped.len()), "")];
        self.tenant.manifest("maps", json!({"resources": resources}))
    }

    pub async fn go_on(&mut self) {
        let (world, nth) = (self.world, self.rng.usize(..crate::NODES));
        // A need that comes back within its own turn would rightly count as having survived it.
        let machine = &world.machines[nth];
        let agent = world.api.try_get(&format!("{}/{}", keelson_testbed::api::AGENTS, machine.name)).await;
        if machine.reboots() == self.needs[nth]
            && !machine.sentinel().exists()
            && agent.is_ok_and(|it| it["spec"]["turn"].is_null())
        {
            self.needs[nth] += 1;
            machine.need_reboot();
        }

        let service = format!("service-{}", self.rng.usize(..SERVICES));
        match self.rng.u8(..8) {
            0 => self.delete(&world.service_path(&service)).await,
            1 | 2 => {
                let service = balanced(&service, json!({}), json!({"ports": [{"port": self.rng.u16(80..83)}]}));
                _ = world.api.try_apply(merged(service, json!({"metadata": {"namespace": world.namespace}}))).await;
            }
            3 => {
                _ = world
                    .api
                    .try_patch("/api/v1/namespaces/tenant/configmaps/kept", json!({"data": {"key": "drift"}}))
                    .await
            }
            4 | 5 => {
                self.dropped.insert(format!("passing-{}", self.dropped.len()), Timestamp::now());
                _ = world.api.try_apply(self.bundle()).await;
            }
            _ => {
                let probe = json!({"metadata": {"generateName": "probe-", "labels": {"probe": ""}}});
                let path = format!("/api/v1/namespaces/{}/configmaps?dryRun=All", world.namespace);
                if let Ok(admitted) = world.api.try_create(&path, probe).await {
                    assert_eq!(
                        text(&admitted["metadata"]["annotations"]["trail"]),
                        "first second",
                        "steps were passed over"
                    );
                    self.admitted += 1;
                }
            }
        }
    }

    async fn delete(&self, path: &str) {
        let _ = self.world.api.send(http::Method::DELETE, path, "application/json", &json!({})).await;
    }

    /// Takes every Service away, so that whatever is left in the cloud has leaked.
    pub async fn finish(&self) {
        self.azure.cloud().heal();
        keelson_testbed::wait::until("the last Bundle", async || self.world.api.try_apply(self.bundle()).await.is_ok())
            .await;
        for nth in 0..SERVICES {
            self.world.api.delete(&self.world.service_path(&format!("service-{nth}"))).await;
        }
    }
}
