//! Keeps a reading of each gate: resources by watch, and Prometheus by asking while a node waits for it.

use std::{cell::RefCell, collections::BTreeMap, convert::Infallible, rc::Rc, sync::Arc, time::Duration};

use futures::{
    FutureExt,
    future::{AbortHandle, Abortable, LocalBoxFuture},
    stream::FuturesUnordered,
};
use jiff::Timestamp;
use kube::{api::DynamicObject, core::Selector};
use serde_json::json;

use super::{
    controller::Context,
    fleet::GateReadings,
    gates::{self, Reading},
};
use crate::{
    api::{
        readiness_rule::ReadinessRuleSpec,
        reboot_gates::{Gate, PrometheusGate, ResourceGate},
    },
    cluster::{
        Target,
        cache::{Bell, Cache},
        discovery::Kind,
        http::{Http, Limits, Origin, form},
    },
    readiness::rules::{Rule, Rules},
};

const ASK_EVERY: Duration = Duration::from_secs(5);
const LIMITS: Limits = Limits { time: Duration::from_secs(10), bytes: 4 << 20 };
/// Many objects that change all the time are judged no more often than this.
const JUDGE_EVERY: Duration = Duration::from_millis(100);

type Slot = Rc<RefCell<Option<Reading>>>;

struct Kept {
    gate: Gate,
    reading: Slot,
    task: AbortHandle,
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.task.abort();
    }
}

#[derive(Default)]
pub struct Gatekeeper<'a> {
    /// By policy UID and the gate's name.
    kept: BTreeMap<(String, String), Kept>,
    /// They must be polled.
    pub tasks: FuturesUnordered<LocalBoxFuture<'a, ()>>,
}

impl<'a> Gatekeeper<'a> {
    pub fn readings(&self) -> GateReadings {
        self.kept.iter().filter_map(|(key, kept)| Some((key.clone(), kept.reading.borrow().clone()?))).collect()
    }

    /// What was true before one of the policy's turns ended says little about now.
    pub fn turn_ended(&mut self, policy: &str) {
        self.kept.retain(|(uid, _), kept| uid != policy || kept.gate.prometheus.is_none());
        for (_, kept) in self.kept.iter().filter(|((uid, _), _)| uid == policy) {
            if let Some(Reading::Open(since)) = &mut *kept.reading.borrow_mut() {
                *since = Timestamp::now();
            }
        }
    }

    /// Drops the readings of gates that are no longer as these are.
    pub fn keep_only<'g>(&mut self, gates: impl Iterator<Item = (&'g str, &'g Gate)> + Clone) {
        self.kept.retain(|(policy, _), kept| gates.clone().any(|(uid, gate)| uid == policy && *gate == kept.gate));
    }

    pub fn keep(&mut self, context: &'a Context<'a>, policy: &str, gate: &Gate) {
        self.kept.entry((policy.into(), gate.name.clone())).or_insert_with(|| {
            let (reading, (task, registration)) = (Slot::default(), AbortHandle::new_pair());
            let follow = follow(context, gate.clone(), reading.clone());
            self.tasks.push(Abortable::new(follow, registration).map(drop).boxed_local());
            Kept { gate: gate.clone(), reading, task }
        });
    }
}

async fn follow(context: &Context<'_>, gate: Gate, slot: Slot) {
    let tell = |verdict: Option<Result<(), String>>| {
        let reading = verdict.map(|verdict| match (verdict, &*slot.borrow()) {
            (Ok(()), Some(open @ Reading::Open(_))) => open.clone(),
            (Ok(()), _) => Reading::Open(Timestamp::now()),
            (Err(why), _) => Reading::Closed(why),
        });
        if slot.replace(reading.clone()) != reading {
            context.watches.news.bell.send_replace(());
        }
    };
    loop {
        let verdict = match (&gate.resource, &gate.prometheus) {
            (Some(resource), _) => watch(context, resource, &tell).await.map(|never| match never {}),
            (_, Some(prometheus)) => ask(context.http.get_or_init(Http::with_system_roots), prometheus).await,
            _ => Err("set one of resource and prometheus".into()),
        };
        tell(Some(verdict));
        tokio::time::sleep(ASK_EVERY).await;
    }
}

async fn ask(http: &Http, gate: &PrometheusGate) -> Result<(), String> {
    Origin::of(&gate.url).ok_or("url must be an http or https URL, with no user name in it")?;
    let url = format!("{}/api/v1/query?{}", gate.url.trim_end_matches('/'), form(&[("query", &gate.block_if)]));
    let reply = http.send(http::Request::get(url), Vec::new(), LIMITS).await;
    gates::judge_query(&reply.map_err(|why| format!("Prometheus at {} cannot be reached ({why})", gate.url))?)
}

fn target(gate: &ResourceGate, kind: &Kind) -> Result<Target, String> {
    let collection = gate.namespace.as_ref().map_or_else(|| kind.all.clone(), |namespace| kind.within(namespace));
    match &gate.name {
        Some(_) if kind.namespaced && gate.namespace.is_none() => {
            Err(format!("{} is namespaced; set namespace", gate.kind))
        }
        Some(name) => Ok(collection.named(name)),
        None => {
            let selector = Selector::try_from(gate.selector.clone().unwrap_or_default())
                .map_err(|why| format!("selector: {why}"))?;
            Ok(collection.labelled(&selector.to_string()))
        }
    }
}

/// Returns only if the objects cannot be watched.
async fn watch(
    context: &Context<'_>,
    gate: &ResourceGate,
    tell: &impl Fn(Option<Result<(), String>>),
) -> Result<Infallible, String> {
    let discovery = context.directory.knowing([(gate.api_version.as_str(), gate.kind.as_str())].into_iter()).await;
    let kind = discovery.map_err(|error| error.to_string())?.find(&gate.api_version, &gate.kind)?.clone();
    let own_rule = gate.ready.clone().map(|ready| ReadinessRuleSpec {
        group: kind.all.group.clone(),
        kind: gate.kind.clone(),
        ready,
        failed: None,
    });
    let own_rule = own_rule.map(|spec| Arc::new(Rule::compile("gate", &spec)));
    if let Some(fault) = own_rule.as_ref().and_then(|rule| rule.fault()) {
        return Err(fault.clone());
    }
    let bell = Bell::default();
    let cache = Cache::<DynamicObject>::watch(context.cluster, &target(gate, &kind)?, &bell);
    let (mut changes, mut rule_changes) = (bell.subscribe(), context.watches.rule_bell.subscribe());
    loop {
        tell(match cache.fault().filter(|fault| fault.code() != 410) {
            Some(fault) if fault.lacks_right() => Some(Err(format!(
                "the operator may not read {}. Add a ClusterRole labelled keelson.dev/aggregate-to-reboot: \"true\" with the rule \
                 {{apiGroups: [{:?}], resources: [{}], verbs: [get, list, watch]}}",
                kind.all, kind.all.group, kind.all.plural,
            ))),
            Some(fault) => Some(Err(fault.to_string())),
            None => cache.is_current().then(|| {
                let objects: Vec<_> = cache.all().iter().map(|object| kind.typed(json!(object))).collect();
                gates::judge_objects(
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
