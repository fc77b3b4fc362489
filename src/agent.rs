//! The agent on each host. It watches its own NodeAgent, reports whether the host needs a reboot, and carries out
//! the order that it finds there. It sends no heartbeat, and it can neither cordon nor evict.

pub mod boot;
mod bus;
pub mod command;
mod host;
pub mod logind;
mod os;
mod reboot;
pub mod report;
mod trigger_output;
pub mod triggers;
mod update_engine;

use std::{path::PathBuf, sync::Arc, time::Duration};

use futures::{FutureExt, future::LocalBoxFuture};
use keelson_api::{
    NodeAgent,
    node_agent::{Need, NodeAgentStatus, RECHECK_SUFFIX},
};
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};

pub use self::boot::KERNEL_BOOT_ID;
use self::{
    command::CommandLine,
    logind::Obstacles,
    report::{ClaimedOrder, HostState},
    triggers::{TriggerOptions, Triggers},
};
use crate::cluster::{
    ApiError, Cluster, ResourceRef,
    backoff::Backoff,
    cache::{Cache, ChangeSignal},
};

pub struct AgentOptions {
    pub node: String,
    pub triggers: TriggerOptions,
    /// `None`: through logind.
    pub reboot_command: Option<CommandLine>,
    pub boot_id_file: PathBuf,
    pub os_root: Option<PathBuf>,
    pub has_kured_metric: bool,
}

pub struct Agent {
    cluster: Cluster,
    options: AgentOptions,
    target: ResourceRef,
    signal: ChangeSignal,
    cache: Arc<Cache<NodeAgent>>,
    required: Gauge,
}

/// How long a claimed order waits for an inhibitor. It leaves the host most of its time to reboot in.
fn inhibitor_wait(object: &NodeAgent, now: jiff::Timestamp) -> Duration {
    let left = object.spec.order.as_ref().and_then(|order| order.expires_at.0.duration_since(now).try_into().ok());
    left.map_or(Duration::ZERO, |left: Duration| (left / 4).min(Duration::from_secs(20)))
}

impl Agent {
    pub fn start(cluster: &Cluster, options: AgentOptions, registry: &mut Registry) -> Self {
        let (target, signal, required) =
            (ResourceRef::all::<NodeAgent>().named(&options.node), ChangeSignal::default(), Gauge::default());
        let help = "1 while this host needs a reboot";
        registry.sub_registry_with_prefix("keelson").register("agent_reboot_required", help, required.clone());
        if options.has_kured_metric {
            let node = ("node".into(), options.node.clone().into());
            registry.sub_registry_with_label(node).register("kured_reboot_required", help, required.clone());
        }
        let cache = Arc::new(Cache::watch(cluster, &target, &signal));
        Self { cluster: cluster.clone(), options, target, signal, cache, required }
    }

    pub fn readiness(&self) -> impl Fn() -> bool + use<> {
        let cache = self.cache.clone();
        move || cache.is_current()
    }

    pub async fn run(&self) -> std::convert::Infallible {
        let AgentOptions { node, triggers: options, boot_id_file, .. } = &self.options;
        let mut changes = self.signal.subscribe();
        let mut triggers = Triggers::start(options, boot_id_file, &self.signal);
        let mut boot = boot::read(boot_id_file);
        let mut claimed_order: Option<ClaimedOrder> = None;
        let mut rebooting: LocalBoxFuture<Option<String>> = futures::future::pending().boxed_local();
        let (mut backoff, mut rechecked) = (Backoff::default(), None);
        loop {
            changes.mark_unchanged();
            // Read before the triggers, so that no answer from the old boot is reported for a new one.
            let earlier_boot = std::mem::replace(&mut boot, boot::read(boot_id_file));
            let object = self.cache.get(node).filter(|_| self.cache.is_current());
            // After an upgrade, an answer that a command gave before it must not pass for the present one.
            let recheck = object.as_ref().and_then(|it| it.spec.ping.clone()).filter(|it| it.ends_with(RECHECK_SUFFIX));
            let is_asked_again = recheck.is_some() && std::mem::replace(&mut rechecked, recheck.clone()) != recheck;
            if boot != earlier_boot || is_asked_again {
                triggers = Triggers::start(options, boot_id_file, &self.signal);
            }
            // A turn that cannot step back withdraws an order that was refused, and gives it again.
            claimed_order
                .take_if(|it| it.refusal.is_some() && object.as_ref().is_some_and(|it| it.spec.order.is_none()));
            let mut wait = options.interval;
            match (object, triggers.answers()) {
                (Some(object), Some(answers)) => {
                    let obstacles = match report::needs_obstacles(&object, &answers, claimed_order.as_ref()) {
                        true => logind::obstacles(self.options.reboot_command.is_none()).await,
                        false => Obstacles::default(),
                    };
                    if obstacles != Obstacles::default() || object.spec.turn.is_some() {
                        wait = wait.min(logind::RECHECK);
                    }
                    let now = jiff::Timestamp::now();
                    let host =
                        HostState { boot: &boot, answers, claimed_order: claimed_order.as_ref(), obstacles, now };
                    let (mut status, is_claiming) = report::decide(&object, host);
                    status.os = self.options.os_root.as_deref().map(|root| os::read(root).into());
                    self.required.set((status.need == Need::Required).into());
                    match self.report(&object, &status).await {
                        Ok(()) => {
                            backoff.reset();
                            if let Some(claim) = status.claim.filter(|_| is_claiming) {
                                tracing::info!(turn = claim.turn, attempt = claim.attempts, "rebooting");
                                let command = self.options.reboot_command.as_ref();
                                rebooting = reboot::reboot(command, claim.attempts > 1, inhibitor_wait(&object, now))
                                    .boxed_local();
                                claimed_order = Some(ClaimedOrder { turn: claim.turn, refusal: None });
                            }
                        }
                        Err(error) => {
                            if !error.is_conflict() && backoff.is_new_error(&error.to_string()) {
                                tracing::warn!("{error}");
                            }
                            wait = backoff.next_wait();
                        }
                    }
                }
                (None, _) if self.cache.is_current() && backoff.is_new_error("absent") => {
                    tracing::info!(
                        "waiting for NodeAgent {node}, which the reboot controller creates for each Node; if this lasts, check --node and that the controller runs"
                    );
                }
                _ => {}
            }
            tokio::select! {
                _ = tokio::time::timeout(wait, changes.changed()) => {}
                refusal = &mut rebooting => {
                    rebooting = futures::future::pending().boxed_local();
                    if let (Some(order), Some(refusal)) = (&mut claimed_order, refusal) {
                        tracing::error!("the host refused to reboot: {refusal}");
                        order.refusal = Some(refusal);
                    }
                }
            }
        }
    }

    async fn report(&self, seen: &NodeAgent, status: &NodeAgentStatus) -> Result<(), ApiError> {
        if seen.status.as_ref() == Some(status) {
            return Ok(());
        }
        self.cache.remember(
            self.cluster
                .replace_status_if_unchanged(&self.target, seen.metadata.resource_version.as_deref(), status)
                .await?,
        );
        if seen.status.as_ref().is_none_or(|before| (before.need, &before.message) != (status.need, &status.message)) {
            tracing::info!(need = ?status.need, "{}", status.message);
        }
        Ok(())
    }

    /// Lets `keelson status` say at once that this node has no agent. The host may be going down, so it tries once.
    pub async fn report_stopped(&self) {
        let Some(object) = self.cache.get(&self.options.node) else { return };
        let Some(status) = object.status.clone() else { return };
        let status = NodeAgentStatus { running: false, ..status };
        let _ = tokio::time::timeout(Duration::from_secs(1), self.report(&object, &status)).await;
    }
}
