//! One run over a set.
//!
//! Nothing is written until every object has been checked. The inventory names an object before it is created, so a
//! run that is cut short is finished or pruned by the next. Nothing is pruned unless everything was applied.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde_json::{Value, json};

use super::{
    changes, concurrently,
    desired::{self, Desired, Problem, Stage},
    fields,
    identity::SetId,
    live,
    plan::{self, Need},
};
use crate::{
    api::{
        inventory::{Entry, Key},
        marks,
    },
    cluster::{
        ApiError, Cluster,
        client::Apply,
        discovery::{Directory, Kind},
    },
    manifest::Manifests,
};

/// What an inventory may take of the 1 MiB that a ConfigMap, or with its spec a Bundle, can safely hold.
pub const INVENTORY_BYTES: usize = 1_000_000;
/// An entry's UID, digests and verdict, which are not known before the apply.
const ENTRY_GROWTH: usize = 170;
const NEW_KIND_SERVED_WITHIN: Duration = Duration::from_secs(30);

/// Where a set's inventory is kept.
pub trait Keeper {
    async fn keep(&mut self, inventory: &[Entry]) -> Result<(), ApiError>;
}

pub struct Engine<'a> {
    pub cluster: &'a Cluster,
    pub directory: &'a Directory,
    pub set: &'a SetId,
    pub dry_run: bool,
}

pub struct Options<'a> {
    pub prune: bool,
    /// Take any object from the set that has it.
    pub take_over: bool,
    /// Apply the sound objects although others have problems.
    pub keep_going: bool,
    /// The set has something to be about even with no object.
    pub may_be_empty: bool,
    pub inventory_bytes: usize,
    /// Whether an object's drift is repaired, or only reported.
    pub repairs: &'a dyn Fn(&Key) -> bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Created,
    Configured,
    Unchanged,
    Finished,
    Repaired(String),
    Drifted(String),
    Pruned,
    Kept(&'static str),
}

pub struct Record {
    pub key: Key,
    pub kind: Kind,
    pub action: Action,
    pub before: Option<Value>,
    pub after: Option<Value>,
}

pub struct Outcome {
    /// To be kept by the caller.
    pub inventory: Vec<Entry>,
    pub records: Vec<Record>,
    pub problems: Vec<Problem>,
}

/// One object on its way through a run.
struct Item {
    desired: Desired,
    live: Option<Value>,
    need: Need,
    taken_from: Option<SetId>,
    autoscaled: bool,
    /// The server has accepted it in a dry run.
    checked: bool,
    result: Option<Result<(Action, Option<Value>), Problem>>,
}

impl Item {
    fn is_open(&self) -> bool {
        self.result.is_none()
    }

    fn has_failed(&self) -> bool {
        matches!(self.result, Some(Err(_)))
    }
}

impl Engine<'_> {
    pub async fn run(
        &self,
        manifests: Manifests,
        inventory: &[Entry],
        options: &Options<'_>,
        keeper: &mut impl Keeper,
    ) -> Outcome {
        let mut outcome = Outcome { inventory: inventory.into(), records: Vec::new(), problems: Vec::new() };
        let mut items = self.prepare(manifests, options, &mut outcome).await;
        let wanted: BTreeSet<_> = items.iter().map(|item| item.desired.key.clone()).collect();
        let may_go_on = |items: &[Item]| options.keep_going || !items.iter().any(Item::has_failed);
        self.check(&mut items, options).await;

        if !self.dry_run && may_go_on(&items) && (options.keep_going || outcome.problems.is_empty()) {
            match self.declare(&mut items, &mut outcome.inventory, keeper).await {
                Ok(()) => {
                    self.write(&mut items, Stage::Foundations).await;
                    self.await_new_kinds(&mut items).await;
                    self.check(&mut items, options).await;
                    for stage in items.iter().map(|item| item.desired.stage).collect::<BTreeSet<_>>() {
                        if may_go_on(&items) {
                            self.write(&mut items, stage).await;
                        }
                    }
                }
                Err(problem) => outcome.problems.push(problem),
            }
        }
        self.sum_up(items, &mut outcome);

        if outcome.problems.is_empty() {
            let (staying, left) =
                std::mem::take(&mut outcome.inventory).into_iter().partition(|entry| wanted.contains(&entry.key()));
            let pruned = self.prune(left, options.prune).await;
            outcome.inventory = [staying, pruned.remaining].concat();
            outcome.records.extend(pruned.records);
            outcome.problems = pruned.problems;
        }
        outcome
    }

    async fn prepare(&self, manifests: Manifests, options: &Options<'_>, outcome: &mut Outcome) -> Vec<Item> {
        let problems = &mut outcome.problems;
        problems.extend(manifests.faults.into_iter().map(Problem::input));
        if manifests.documents.is_empty()
            && problems.is_empty()
            && !(options.may_be_empty && outcome.inventory.is_empty())
        {
            problems.push(Problem::input(
                "the set is empty, which would prune everything; to remove its objects, delete the set",
            ));
        }
        let kinds = manifests
            .documents
            .iter()
            .filter_map(|document| Some((document.object["apiVersion"].as_str()?, document.object["kind"].as_str()?)));
        let discovery = match self.directory.knowing(kinds.collect::<BTreeSet<_>>().into_iter()).await {
            Ok(discovery) => discovery,
            Err(error) => {
                problems.push(Problem::cluster(error));
                return Vec::new();
            }
        };
        let (desired, unresolved) = desired::resolve(self.set, manifests.documents, &discovery);
        problems.extend(unresolved);
        let entries: BTreeMap<_, _> = outcome.inventory.iter().map(|entry| (entry.key(), entry)).collect();
        if let Some(problem) = too_big(&desired, &entries, options.inventory_bytes) {
            problems.push(problem);
            return Vec::new();
        }

        let found = live::read(self.cluster, &desired).await;
        let mut items = Vec::new();
        let mut departed = BTreeMap::new();
        for (desired, found) in desired.into_iter().zip(found) {
            let (live, result) =
                found.map_or_else(|error| (None, Some(Err(desired.problem(error)))), |live| (live, None));
            let need = plan::need(self.set, &desired, entries.get(&desired.key).copied(), live.as_ref());
            let autoscaled = desired.autoscaled || live.as_ref().is_some_and(fields::was_autoscaled);
            let mut item = Item { desired, live, need, taken_from: None, autoscaled, checked: false, result };
            self.settle_claim(&mut item, options, &mut departed).await;
            items.push(item);
        }
        let may_be_scaled = |item: &&Item| {
            item.is_open()
                && !item.autoscaled
                && item.live.as_ref().is_some_and(|live| live["spec"]["replicas"].is_number())
        };
        let scaled = live::autoscaled(
            self.cluster,
            items.iter().filter(may_be_scaled).map(|item| item.desired.key.namespace.as_str()).collect(),
        )
        .await;
        items.iter_mut().for_each(|item| item.autoscaled |= scaled.contains(&item.desired.key));
        items
    }

    /// Closes the items that need no write, and those that another set keeps.
    async fn settle_claim(&self, item: &mut Item, options: &Options<'_>, departed: &mut BTreeMap<String, bool>) {
        match item.need.clone() {
            _ if !item.is_open() => {}
            Need::Nothing => item.result = Some(Ok((Action::Unchanged, item.live.take()))),
            Need::Finished => item.result = Some(Ok((Action::Finished, None))),
            Need::Apply | Need::Repair => {}
            Need::Foreign(owner) => {
                let is_gone = match departed.get(&owner.to_string()) {
                    Some(is_gone) => *is_gone,
                    None => owner.is_gone(self.cluster).await,
                };
                departed.insert(owner.to_string(), is_gone);
                if is_gone || options.take_over || plan::may_take_over(&item.desired, &owner) {
                    (item.need, item.taken_from) = (Need::Apply, Some(owner));
                } else {
                    let flag = if self.set.is_bundle { "" } else { ", or pass --take-over" };
                    let way = format!("to hand it over, annotate this manifest {}: {owner}{flag}", marks::TAKE_OVER);
                    item.result = Some(Err(Problem::cluster(format_args!(
                        "{}: {}: it belongs to {owner}; {way}",
                        item.desired.origin, item.desired.key
                    ))));
                }
            }
        }
    }

    /// Has the server try every change that it can try yet.
    async fn check(&self, items: &mut [Item], options: &Options<'_>) {
        let changing_definitions: BTreeSet<_> =
            (items.iter().filter(|item| item.is_open() && item.desired.key.group == "apiextensions.k8s.io"))
                .map(|item| item.desired.key.name.clone())
                .collect();
        let checks = items.iter_mut().filter(|item| item.is_open() && !item.checked).map(async |item| {
            let (desired, all) = (&item.desired, &item.desired.kind.all);
            let only_reports = item.need == Need::Repair && !(options.repairs)(&desired.key);
            if item.need == Need::Repair && !only_reports && !self.dry_run {
                return;
            }
            let answer = match changing_definitions.contains(&format!("{}.{}", all.plural, all.group)) {
                true => None,
                false => Some(self.send(item, true).await).filter(|answer| !answer.as_ref().is_err_and(may_pass_later)),
            };
            item.checked = answer.is_some();
            item.result = match answer {
                Some(Err(error)) => Some(Err(item.desired.problem(refusal(&error)))),
                answer if self.dry_run || only_reports => {
                    let after = answer.and_then(Result::ok).unwrap_or_else(|| item.desired.object.clone());
                    Some(Ok(match self.action(item, &after) {
                        Action::Repaired(drift) if only_reports => (Action::Drifted(drift), item.live.clone()),
                        _ if only_reports => (Action::Unchanged, item.live.clone()),
                        action => (action, Some(after)),
                    }))
                }
                _ => None,
            };
        });
        concurrently(checks).await;
    }

    /// Writes down every object that is about to be created or adopted.
    async fn declare(
        &self,
        items: &mut [Item],
        inventory: &mut Vec<Entry>,
        keeper: &mut impl Keeper,
    ) -> Result<(), Problem> {
        let mut entries: BTreeMap<_, _> = inventory.iter().map(|entry| (entry.key(), entry.clone())).collect();
        let mut changed = false;
        for item in items.iter().filter(|item| item.is_open()) {
            let uid = item.live.as_ref().and_then(|live| live["metadata"]["uid"].as_str()).unwrap_or_default();
            if entries.get(&item.desired.key).is_none_or(|entry| entry.uid != uid) {
                entries.insert(item.desired.key.clone(), Entry { uid: uid.into(), ..item.desired.entry() });
                changed = true;
            }
        }
        // The inventory cannot come before its own namespace, which is never pruned anyway.
        let is_home = |item: &&mut Item| {
            item.desired.is("", "Namespace") && item.desired.key.name == self.set.namespace && item.live.is_none()
        };
        if let Some(home) = items.iter_mut().find(is_home) {
            self.write(std::slice::from_mut(home), Stage::Foundations).await;
        }
        if changed {
            let declared: Vec<_> = entries.into_values().collect();
            keeper.keep(&declared).await.map_err(|error| match error.code() {
                409 => Problem::cluster("the set was changed by someone else during this run; run it again"),
                _ => Problem::cluster(format_args!("the inventory cannot be written, so nothing was applied: {error}")),
            })?;
            *inventory = declared;
        }
        Ok(())
    }

    async fn write(&self, items: &mut [Item], stage: Stage) {
        let writes = items.iter_mut().filter(|item| item.is_open() && item.desired.stage == stage).map(async |item| {
            item.result = Some(match self.send(item, false).await {
                Ok(after) => {
                    let after = self.dismiss_old_owner(item).await.unwrap_or(after);
                    Ok((self.action(item, &after), Some(after)))
                }
                Err(error) => Err(item.desired.problem(refusal(&error))),
            });
        });
        concurrently(writes).await;
    }

    async fn send(&self, item: &mut Item, dry_run: bool) -> Result<Value, ApiError> {
        let (target, manager) = (item.desired.target(), self.set.manager());
        let mut backoff = crate::cluster::backoff::Backoff::default();
        let mut retries = 0..5;
        loop {
            // Unforced, a create loses to another set that made the object a moment ago.
            let how = Apply { manager: &manager, force: item.live.is_some(), dry_run };
            let body = plan::body(self.set, &item.desired, item.live.as_ref(), item.autoscaled);
            let error = match self.cluster.apply(&target, body, how).await {
                Err(error) if matches!(error.code(), 409 | 429 | 503) && retries.next().is_some() => error,
                answer => return answer,
            };
            if error.code() == 409 {
                let live = live::get(self.cluster, &target).await?;
                let owner = live.as_ref().and_then(SetId::owning);
                if owner.is_some_and(|owner| owner != *self.set && Some(&owner) != item.taken_from.as_ref()) {
                    return Err(error);
                }
                item.live = live;
            }
            tokio::time::sleep(backoff.next_wait()).await;
        }
    }

    /// An empty apply in the old set's name drops the fields that only it had.
    async fn dismiss_old_owner(&self, item: &Item) -> Option<Value> {
        let (manager, object) = (item.taken_from.as_ref()?.manager(), &item.desired.object);
        let metadata = json!({"name": item.desired.key.name, "uid": item.live.as_ref()?["metadata"]["uid"]});
        let mut nothing = json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata});
        if fields::owns_replicas(item.live.as_ref()?, &manager)
            && (item.autoscaled || object["spec"]["replicas"].is_null())
        {
            nothing["spec"] = json!({"replicas": item.live.as_ref()?["spec"]["replicas"]});
        }
        self.cluster
            .apply(&item.desired.target(), nothing, Apply { manager: &manager, force: false, dry_run: false })
            .await
            .ok()
    }

    fn action(&self, item: &Item, after: &Value) -> Action {
        match (&item.need, &item.live) {
            (Need::Repair, live) => {
                changes::drift(live.as_ref(), after, &self.set.manager()).map_or(Action::Unchanged, Action::Repaired)
            }
            (_, None) => Action::Created,
            (_, Some(live)) if changes::paths(live, after).is_empty() => Action::Unchanged,
            _ => Action::Configured,
        }
    }

    /// A CRD that was just applied is served a moment later.
    async fn await_new_kinds(&self, items: &mut [Item]) {
        let is_new_definition = |item: &Item| {
            item.desired.key.group == "apiextensions.k8s.io"
                && matches!(item.result, Some(Ok((Action::Created | Action::Configured | Action::Repaired(_), _))))
        };
        if !items.iter().any(is_new_definition) {
            return;
        }
        let deadline = tokio::time::Instant::now() + NEW_KIND_SERVED_WITHIN;
        while !items.iter().any(Item::has_failed) && tokio::time::Instant::now() < deadline {
            let Ok(discovery) = self.directory.fresh().await else { return };
            let is_served =
                |item: &Item| discovery.find(&item.desired.kind.all.api_version(), &item.desired.key.kind).is_ok();
            if items.iter().filter(|item| item.is_open()).all(is_served) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    fn sum_up(&self, items: Vec<Item>, outcome: &mut Outcome) {
        let mut entries: BTreeMap<_, _> = outcome.inventory.drain(..).map(|entry| (entry.key(), entry)).collect();
        for Item { desired, live, need, result, .. } in items {
            let (action, after) = match result {
                Some(Ok(done)) => done,
                Some(Err(problem)) => {
                    outcome.problems.push(problem);
                    continue;
                }
                None => continue,
            };
            if let Some(entry) = entries.get_mut(&desired.key) {
                entry.drift = if let Action::Drifted(drift) = &action { drift.clone() } else { String::new() };
                // Unless the set has written, the old fingerprint stays, so that a field which it lost is still looked at.
                if let Some(after) = after
                    .as_ref()
                    .filter(|after| need != Need::Nothing && Some(*after) != live.as_ref() || need == Need::Apply)
                {
                    entry.api_version = desired.kind.all.api_version();
                    entry.uid = after["metadata"]["uid"].as_str().unwrap_or_default().into();
                    (entry.digest, entry.fields) = (desired.digest, fields::fingerprint(after, &self.set.manager()));
                }
            }
            outcome.records.push(Record { key: desired.key, kind: desired.kind, action, before: live, after });
        }
        outcome.inventory = entries.into_values().collect();
    }
}

fn too_big(desired: &[Desired], entries: &BTreeMap<Key, &Entry>, room: usize) -> Option<Problem> {
    let mut all: BTreeMap<_, _> = entries.iter().map(|(key, entry)| (key, entry.api_version.len())).collect();
    all.extend(desired.iter().map(|one| (&one.key, one.kind.all.api_version().len())));
    let bytes: usize = all
        .iter()
        .map(|(key, version)| version + key.kind.len() + key.namespace.len() + key.name.len() + ENTRY_GROWTH + 50)
        .sum();
    let fits = all.len() * room / bytes.max(1);
    (bytes > room).then(|| {
        Problem::input(format!(
            "the inventory of these {} objects would be too big; about {fits} fit, so split the set",
            all.len()
        ))
    })
}

/// A dry run fails for want of objects that this set has yet to apply: a namespace, an account, a role, a class.
fn may_pass_later(error: &ApiError) -> bool {
    let message = error.status().map_or("", |status| &status.message);
    let lacks_object = ["not found", "no PriorityClass", "exceeded quota", "status unknown for quota"]
        .iter()
        .any(|sign| message.contains(sign));
    error.code() == 404 || (error.code() == 403 && !error.lacks_right() && lacks_object)
}

/// The object is named already, so a plain refusal needs only the server's words.
fn refusal(error: &ApiError) -> String {
    match error.status().filter(|_| !error.lacks_right() && error.code() != 401) {
        Some(status) if status.message.contains("immutable") => {
            format!("{}; delete the object to have it made again, or give it a new name", status.message)
        }
        Some(status) => status.message.clone(),
        None => error.to_string(),
    }
}
