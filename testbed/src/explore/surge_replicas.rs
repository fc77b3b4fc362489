//! Keeps the surge controller's replicas running, kills them as drawn, and records when each was not ready.

use std::{cell::RefCell, time::Duration};

use tokio::time::{Instant, sleep, sleep_until};

use super::{
    history::{Outage, Recorder, now},
    scenario::Foreign,
};
use crate::{
    World,
    process::Signal,
    surge::{Launcher, is_reached},
    wait::until,
    world::Operator,
};

pub const LEASE_SECONDS: u64 = 4;

pub struct Replicas<'a> {
    launcher: Launcher<'a>,
    foreign: &'a Foreign,
    recorder: &'a Recorder,
    /// The first is the one that answers.
    running: Vec<RefCell<Operator>>,
}

impl<'a> Replicas<'a> {
    pub async fn start(world: &'a World, foreign: &'a Foreign, recorder: &'a Recorder) -> Self {
        let flags = [format!("--timeout={}s", foreign.timeout_seconds), format!("--lease-duration={LEASE_SECONDS}s")];
        let launcher = Launcher::new(world, &flags).await;
        let mut running = Vec::new();
        for index in (0..foreign.replicas).rev() {
            running.insert(0, launcher.spawn(index == 0));
            until("a surge replica", async || running[0].is_ready() && running.iter().any(Operator::leads)).await;
        }
        until("the webhook", async || running.iter().any(is_reached)).await;
        Self { launcher, foreign, recorder, running: running.into_iter().map(RefCell::new).collect() }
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
                replica.replace(self.launcher.spawn(answers));
            }
        }
    }
}
