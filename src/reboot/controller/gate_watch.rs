//! Keeps the state of each gate: resources by watch, and Prometheus by asking while a node waits for it.

use std::{cell::RefCell, collections::BTreeMap, convert::Infallible, rc::Rc, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{AbortHandle, Abortable, LocalBoxFuture},
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use keelson_api::{
    readiness_rule::ReadinessRuleSpec,
    reboot_gates::{Gate, PrometheusGate, ResourceGate},
};
use kube::{api::DynamicObject, core::Selector};
use serde_json::json;

use super::{
    auth_secret::{CallError, SignedInClient},
    context::RebootContext,
};
use crate::{
    cluster::{
        ResourceRef,
        cache::{Cache, ChangeSignal},
        discovery::Kind,
    },
    http::client::{Limits, Origin, form},
    readiness::rules::{CompiledRule, Rules},
    reboot::schedule::{
        fleet::GateStates,
        gates::{self, GateClosed, GateState},
    },
};

const ASK_EVERY: Duration = Duration::from_secs(5);
const LIMITS: Limits = Limits { time: Duration::from_secs(10), bytes: 4 << 20 };
/// Many objects that change all the time are judged no more often than this.
const JUDGE_EVERY: Duration = Duration::from_millis(100);

type SharedState = Rc<RefCell<Option<GateState>>>;

struct WatchedGate {
    gate: Gate,
    state: SharedState,
    task: AbortHandle,
}

impl Drop for WatchedGate {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Default)]
pub struct GateWatch<'a> {
    /// By policy UID and the gate's name.
    watched: BTreeMap<(String, String), WatchedGate>,
    /// They must be polled.
    pub tasks: FuturesUnordered<LocalBoxFuture<'a, ()>>,
}

impl<'a> GateWatch<'a> {
    pub fn states(&self) -> GateStates {
        self.watched.iter().filter_map(|(key, watched)| Some((key.clone(), watched.state.borrow().clone()?))).collect()
    }

    /// What was true before one of the policy's turns ended says little about now.
    pub fn turn_ended(&mut self, policy: &str) {
        self.watched.retain(|(uid, _), watched| uid != policy || !gates::is_polled(&watched.gate));
        for (_, watched) in self.watched.iter().filter(|((uid, _), _)| uid == policy) {
            if let Some(GateState::Open(since)) = &mut *watched.state.borrow_mut() {
                *since = Timestamp::now();
            }
        }
    }

    /// Drops the states of gates that are no longer as these are.
    pub fn keep_only<'g>(&mut self, gates: impl Iterator<Item = (&'g str, &'g Gate)> + Clone) {
        self.watched
            .retain(|(policy, _), watched| gates.clone().any(|(uid, gate)| uid == policy && *gate == watched.gate));
    }

    pub fn keep(&mut self, context: &'a RebootContext<'a>, policy: &str, gate: &Gate) {
        self.watched.entry((policy.into(), gate.name.clone())).or_insert_with(|| {
            let (state, (task, registration)) = (SharedState::default(), AbortHandle::new_pair());
            let follow = follow(context, gate.clone(), state.clone());
            self.tasks.push(Abortable::new(follow, registration).map(drop).boxed_local());
            WatchedGate { gate: gate.clone(), state, task }
        });
    }
}

async fn follow(context: &RebootContext<'_>, gate: Gate, shared: SharedState) {
    let publish = |verdict: Option<Result<(), GateClosed>>| {
        let state = verdict.map(|verdict| match (verdict, &*shared.borrow()) {
            (Ok(()), Some(open @ GateState::Open(_))) => open.clone(),
            (Ok(()), _) => GateState::Open(Timestamp::now()),
            (Err(why), _) => GateState::Closed(why.to_string()),
        });
        if shared.replace(state.clone()) != state {
            context.watches.wakeups.signal.send_replace(());
        }
    };
    let auth_secret = gate.prometheus.as_ref().and_then(|prometheus| prometheus.auth_secret.as_deref());
    let mut client = SignedInClient::new(context.cluster, context.namespace, auth_secret);
    loop {
        let verdict = match (&gate.resource, &gate.prometheus) {
            (Some(resource), _) => watch(context, resource, &publish).await.map(|never| match never {}),
            (_, Some(prometheus)) => ask(&mut client, prometheus).await,
            _ => Err(GateClosed::NoSource),
        };
        publish(Some(verdict));
        tokio::time::sleep(ASK_EVERY).await;
    }
}

async fn ask(client: &mut SignedInClient<'_>, gate: &PrometheusGate) -> Result<(), GateClosed> {
    Origin::of(&gate.url).ok_or(GateClosed::InvalidUrl)?;
    let url = format!("{}/api/v1/query?{}", gate.url.trim_end_matches('/'), form(&[("query", &gate.block_if)]));
    let reply = client.send(http::Request::get(url), Vec::new(), LIMITS).await;
    gates::check_query(&reply.map_err(|error| match error {
        CallError::Http(why) => GateClosed::Unreachable(gate.url.clone(), why),
        error => GateClosed::NoCredentials(error.to_string()),
    })?)
}

fn target(gate: &ResourceGate, kind: &Kind) -> Result<ResourceRef, GateClosed> {
    let collection = gate.namespace.as_ref().map_or_else(|| kind.all.clone(), |namespace| kind.within(namespace));
    match &gate.name {
        Some(_) if kind.namespaced && gate.namespace.is_none() => Err(GateClosed::NoNamespace(gate.kind.clone())),
        Some(name) => Ok(collection.named(name)),
        None => {
            let selector = Selector::try_from(gate.selector.clone().unwrap_or_default())?;
            Ok(collection.labelled(&selector.to_string()))
        }
    }
}

/// Returns only if the objects cannot be watched.
async fn watch(
    context: &RebootContext<'_>,
    gate: &ResourceGate,
    publish: &impl Fn(Option<Result<(), GateClosed>>),
) -> Result<Infallible, GateClosed> {
    let discovery =
        context.discovery_cache.ensure_kinds([(gate.api_version.as_str(), gate.kind.as_str())].into_iter()).await;
    let kind = discovery?.find(&gate.api_version, &gate.kind)?.clone();
    let own_rule = gate.ready.clone().map(|ready| ReadinessRuleSpec {
        group: kind.all.group.clone(),
        kind: gate.kind.clone(),
        ready,
        failed: None,
    });
    let own_rule = own_rule.map(|spec| Arc::new(CompiledRule::compile("gate", &spec)));
    if let Some(error) = own_rule.as_ref().and_then(|rule| rule.error()) {
        return Err(GateClosed::InvalidRule(error.to_string()));
    }
    let signal = ChangeSignal::default();
    let cache = Cache::<DynamicObject>::watch(context.cluster, &target(gate, &kind)?, &signal);
    let (mut changes, mut rule_changes) = (signal.subscribe(), context.watches.rule_signal.subscribe());
    loop {
        publish(match cache.error().filter(|error| error.code() != 410) {
            Some(error) if error.lacks_right() => Some(Err(GateClosed::Forbidden(kind.all.clone().into()))),
            Some(error) => Some(Err(error.into())),
            None => cache.is_current().then(|| {
                let objects: Vec<_> = cache.all().iter().map(|object| kind.typed(json!(object))).collect();
                gates::check_objects(
                    gate,
                    &objects,
                    &Rules(Vec::from_iter(own_rule.clone())).then(&context.watches.rules.compiled()),
                )
            }),
        });
        if cache.len() > 100 {
            tokio::time::sleep(JUDGE_EVERY).await;
        }
        tokio::select! {
            _ = changes.changed() => {}
            _ = rule_changes.changed() => {}
        }
    }
}
