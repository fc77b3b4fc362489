//! Writes each balancer's pool, through the pool's own resource: ARM ignores members in a write of the balancer.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

use super::pass::{BUSY_RECHECK, SyncPass};
use crate::cloud::{
    azure::{
        arm::{ArmWrite, OnlyIf},
        balancer::{self, POOLS},
        names::{POOL, SIDES, Side},
        pool,
        resource::child,
    },
    error::{CloudError, CloudErrorKind},
    provider::{Backend, ProviderReport, Reporter},
    reason::CloudReason,
};

const WAIT_LIMIT: Duration = Duration::from_secs(60);
/// How many refusals one pass takes before it leaves the pool to the next.
const MAX_REFUSALS: usize = 8;
const REFUSAL_LASTS: Duration = Duration::from_secs(3600);

impl<K: Reporter> SyncPass<'_, K> {
    pub(super) async fn update_pools(&self) {
        for backend in self.wanted.backends.iter().filter(|backend| !pool::is_on_azure(backend)) {
            self.reporter.report(ProviderReport::NodeLeftOut {
                node: backend.node.clone(),
                why: "it is not an Azure machine".into(),
            });
        }
        let mut are_settled = true;
        for side in SIDES {
            let services = Vec::from_iter(balancer::services_on(&self.balancer(side).borrow()));
            match self.update_pool(side).await {
                Ok(Some(true)) => {
                    let count = pool::members(&self.pool(side)).len();
                    self.reporter.report(ProviderReport::BackendsChanged { services, count });
                }
                Ok(Some(false)) => {}
                Ok(None) => are_settled = false,
                Err(error) => {
                    are_settled = false;
                    self.reporter.report(ProviderReport::SharedFailure(services, error));
                }
            }
        }
        if are_settled {
            self.reporter.report(ProviderReport::BackendsSettled);
        }
    }

    pub(super) fn pool(&self, side: Side) -> Value {
        child(&self.balancer(side).borrow(), POOLS, POOL).cloned().unwrap_or_default()
    }

    /// Whether it had to be written. `None` while that is not settled.
    pub(super) async fn update_pool(&self, side: Side) -> Result<Option<bool>, CloudError> {
        let mut backends: Vec<&Backend> =
            self.wanted.backends.iter().filter(|backend| pool::is_on_azure(backend)).collect();
        self.azure.refused_nodes.borrow_mut().retain(|_, when| when.elapsed() < REFUSAL_LASTS);
        backends.retain(|backend| !self.azure.refused_nodes.borrow().contains_key(&backend.address));
        for refusals in 0.. {
            if self.is_busy(side) || refusals == MAX_REFUSALS {
                self.requeue_at(Instant::now() + BUSY_RECHECK);
                return Ok(None);
            }
            let live = self.pool(side);
            let Some(body) = pool::change(self.names, &live, &backends).filter(|_| !live.is_null()) else { break };
            let id = self.names.pool(side);
            let write = ArmWrite {
                operation: CloudReason::CreateOrUpdateBackendPool,
                id: &id,
                body: Some(&body),
                only_if: OnlyIf::Unchanged(&live),
            };
            let written = self.write(write, WAIT_LIMIT, &[]).await;
            // A balancer and its children share one etag, and the one in the reply is already stale.
            let read = self.read_balancer(side).await;
            let error = match written {
                Ok(has_ended) => return read.map(|()| has_ended.then_some(true)),
                Err(error) => error,
            };
            let named: Vec<_> =
                backends.extract_if(.., |backend| error.mentions(&backend.address.to_string())).collect();
            if error.kind != CloudErrorKind::Refused || named.is_empty() || backends.is_empty() || read.is_err() {
                return Err(error);
            }
            for backend in named {
                self.azure.refused_nodes.borrow_mut().insert(backend.address, Instant::now());
                self.reporter.report(ProviderReport::NodeLeftOut { node: backend.node.clone(), why: error.summary() });
            }
        }
        Ok(Some(false))
    }
}
