//! Two replicas of each controller, and the faults that are injected into them and the control plane.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use keelson_testbed::{
    World,
    process::{Signal, free_port},
    wait::until,
    world::Operator,
};
use serde_json::json;

const CONTROLLERS: [&str; 5] = ["reboot", "power", "bundle", "cloud", "admission"];
const SECRETS: &str = "/api/v1/namespaces/keelson-system/secrets";

struct Replica {
    controller: &'static str,
    kubeconfig: PathBuf,
    operator: Operator,
    /// Its heap and stacks over time, in MiB.
    memory: Vec<f64>,
}

pub struct Replicas<'a> {
    world: &'a World,
    /// The first of each controller is never killed, so that a leak would show.
    replicas: Vec<Replica>,
    webhook_port: u16,
    /// When each set of tokens was made. Each is bound to a Secret, and ends with it.
    tokens: Vec<Instant>,
}

impl<'a> Replicas<'a> {
    pub async fn start(world: &'a World) -> Self {
        let mut replicas = Self { world, replicas: Vec::new(), webhook_port: free_port(), tokens: Vec::new() };
        replicas.rotate_tokens().await;
        for (nth, controller) in CONTROLLERS.into_iter().cycle().take(2 * CONTROLLERS.len()).enumerate() {
            let kubeconfig =
                world.plane().kubeconfig_of(controller, json!({"tokenFile": world.folder().join(controller)}));
            let operator = replicas.spawn(controller, &kubeconfig, nth < CONTROLLERS.len());
            replicas.replicas.push(Replica { controller, kubeconfig, operator, memory: Vec::new() });
        }
        replicas
    }

    fn spawn(&self, controller: &str, kubeconfig: &std::path::Path, is_first: bool) -> Operator {
        let port = if is_first { self.webhook_port } else { free_port() };
        match controller {
            "admission" => self.world.spawn_admission(kubeconfig, port, self.webhook_port, &["--rotate-after=5m"]),
            _ => self.world.spawn_operator(controller, kubeconfig, &[]),
        }
    }

    /// As a kubelet does it: the old token lasts until the file has been read again.
    async fn rotate_tokens(&mut self) {
        let (world, name) = (self.world, format!("tokens-{}", self.tokens.len()));
        let secret =
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": "keelson-system"}});
        until("the tokens' Secret", async || world.api.try_apply(secret.clone()).await.is_ok()).await;
        for controller in CONTROLLERS {
            let bound_to = json!({"apiVersion": "v1", "kind": "Secret", "name": name});
            let token = world.plane().token("keelson-system", &format!("keelson-{controller}"), bound_to).await;
            std::fs::write(world.folder().join("token"), token).unwrap();
            std::fs::rename(world.folder().join("token"), world.folder().join(controller)).unwrap();
        }
        if let Some(outdated) = self.tokens.iter().rposition(|made| made.elapsed().as_secs() > 70) {
            for old in 0..outdated {
                let _ = world
                    .api
                    .send(http::Method::DELETE, &format!("{SECRETS}/tokens-{old}"), "application/json", &json!({}))
                    .await;
            }
        }
        self.tokens.push(Instant::now());
    }

    pub async fn inject_fault(&mut self, rng: &mut fastrand::Rng) -> &'static str {
        let (plane, nth) = (self.world.plane(), rng.usize(..CONTROLLERS.len()));
        match rng.u8(..20) {
            0 => {
                plane.kill_api_server();
                plane.start_api_server().await.unwrap();
                "API server restart"
            }
            1 => plane.restart("etcd", "").map(|()| "etcd restart").unwrap(),
            2 | 3 => {
                self.rotate_tokens().await;
                "token rotation"
            }
            4..8 => {
                let pair = self.replicas.iter().filter(|replica| replica.controller == CONTROLLERS[nth]);
                let leader = pair.max_by_key(|replica| replica.operator.leads()).unwrap();
                leader.operator.process.signal(Signal::STOP);
                tokio::time::sleep(Duration::from_secs(rng.u64(3..25))).await;
                leader.operator.process.signal(Signal::CONT);
                "SIGSTOP of a leader"
            }
            8..14 => {
                let Replica { controller, kubeconfig, operator, .. } = &self.replicas[CONTROLLERS.len() + nth];
                assert_eq!(operator.process.exit_status(), None, "{controller} ended by itself");
                let fault = if operator.leads() { "SIGKILL of a leader" } else { "SIGKILL of a standby" };
                self.replicas[CONTROLLERS.len() + nth].operator = self.spawn(controller, kubeconfig, false);
                fault
            }
            _ => {
                let machine = self.world.node(rng.usize(1..=crate::NODES));
                if machine.has_agent() {
                    machine.start_agent().await;
                }
                "SIGKILL of an agent"
            }
        }
    }

    pub fn sample_memory(&mut self) {
        for replica in &mut self.replicas[..CONTROLLERS.len()] {
            assert_eq!(replica.operator.process.exit_status(), None, "{} ended by itself", replica.controller);
            replica.memory.push(replica.operator.process.memory("RssAnon"));
        }
    }

    /// The first half is for every code path to have run once.
    pub fn conclude(&self) {
        for Replica { controller, memory, .. } in &self.replicas[..CONTROLLERS.len()] {
            let (half, all) = memory.split_at(memory.len() / 2);
            let [half, all] = [half, all].map(|memory| memory.iter().copied().fold(0.0, f64::max));
            println!("{controller}: at most {half:.1} MiB of heap in the first half, and {all:.1} in the second");
            assert!(all <= half + 1.0, "the memory of {controller} grows");
        }
    }
}
