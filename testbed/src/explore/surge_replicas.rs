//! Keeps the surge controller's replicas running, kills them as drawn, and records when each was not ready.

use std::{cell::RefCell, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};

use super::{
    history::{Outage, Recorder, now},
    scenario::Foreign,
};
use crate::{
    World,
    api::SURGE_REGISTRATION,
    pool::install_surge,
    process::{Signal, free_port},
    wait::until,
    world::Operator,
};

pub const LEASE_SECONDS: u64 = 4;
const COMPONENT: &str = "deploy/components/surge/";

pub struct Replicas<'a> {
    world: &'a World,
    /// The one that the API server calls, since there is no Service on loopback.
    port: u16,
    foreign: &'a Foreign,
    recorder: &'a Recorder,
    /// The first is the one that answers.
    running: Vec<RefCell<Operator>>,
}

impl<'a> Replicas<'a> {
    pub async fn start(world: &'a World, foreign: &'a Foreign, recorder: &'a Recorder) -> Self {
        install_surge(world.plane(), COMPONENT).await;
        let mut replicas = Self { world, port: free_port(), foreign, recorder, running: Vec::new() };
        for index in (0..foreign.replicas).rev() {
            let replica = replicas.spawn(index == 0).await;
            until("a surge replica", async || replica.is_ready() && (!replicas.running.is_empty() || replica.leads()))
                .await;
            replicas.running.insert(0, RefCell::new(replica));
        }
        until("the webhook", async || replicas.running.iter().any(|it| it.borrow().has_reached_surge_webhook())).await;
        replicas
    }

    /// So that the next seed can have this control plane.
    pub async fn uninstall(mut self) {
        self.running.clear();
        self.world.api.delete(SURGE_REGISTRATION).await;
        self.world.plane().kubectl(&["delete", "-k", COMPONENT, "--ignore-not-found"]).unwrap();
    }

    async fn spawn(&self, answers: bool) -> Operator {
        let flags =
            [format!("--timeout={}s", self.foreign.timeout_seconds), format!("--lease-duration={LEASE_SECONDS}s")];
        let port = if answers { self.port } else { free_port() };
        self.world.spawn_surge_replica(port, self.port, &[&flags[0], &flags[1]]).await
    }

    pub async fn kill(&self) {
        let began = Instant::now();
        for at in &self.foreign.kills {
            sleep_until(began + Duration::from_millis(*at)).await;
            self.running[self.running.len() - 1].borrow().process.signal(Signal::KILL);
            self.recorder.note(format!("surge replica {} is killed", self.running.len())).await;
        }
    }

    /// As their kubelets would. Never returns.
    pub async fn restart(&self) {
        futures::future::join_all((0..self.running.len()).map(|index| self.restart_one(index))).await;
    }

    async fn restart_one(&self, index: usize) {
        let (replica, answers) = (&self.running[index], index == 0);
        let (mut last_ready, mut outage) = (now(), None);
        loop {
            sleep(Duration::from_millis(100)).await;
            let (asked, has_ended) = (now(), replica.borrow().process.exit_status().is_some());
            if !has_ended && replica.borrow().is_ready() {
                last_ready = asked;
                if let Some(outage) = outage.take() {
                    self.recorder.amend(|history| history.outages.get_mut::<usize>(outage).unwrap().to = now());
                    self.recorder.note(format!("surge replica {} is ready again", index + 1)).await;
                }
                continue;
            }
            if outage.is_none() {
                self.recorder.amend(|history| {
                    outage = Some(history.outages.len());
                    history.outages.push(Outage { from: last_ready, to: f64::MAX, answers });
                });
            }
            if has_ended {
                replica.replace(self.spawn(answers).await);
            }
        }
    }
}
