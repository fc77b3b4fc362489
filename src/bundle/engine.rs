//! One run over a set.
//!
//! Nothing is written until every object has been checked. The inventory names an object before it is created, so a
//! run that is cut short is finished or pruned by the next. Nothing is pruned unless everything was applied.

mod prepare;
mod write;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    desired::{Desired, Problem, Stage},
    fields,
    identity::SetId,
    plan::{self, Need},
};
use crate::{
    api::inventory::{Entry, Key},
    cluster::{
        ApiError, Cluster,
        discovery::{Directory, Kind},
    },
    manifest::Manifests,
};

/// What an inventory may take of the 1 MiB that a ConfigMap, or with its spec a Bundle, can safely hold.
pub const INVENTORY_BYTES: usize = 1_000_000;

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

    /// Writes down every object that is about to be created, adopted or changed.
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
            // Until the write is known to have landed, the object may hold either manifest, so it matches neither.
            if entries
                .get(&item.desired.key)
                .is_none_or(|entry| entry.uid != uid || (item.need == Need::Apply && !entry.digest.is_empty()))
            {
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
                _ => Problem::cluster(format_args!("the inventory cannot be written: {error}")),
            })?;
            *inventory = declared;
        }
        Ok(())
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
                    entry.expires_from = plan::earliest_expiry(&desired, after);
                    entry.uid = after["metadata"]["uid"].as_str().unwrap_or_default().into();
                    (entry.digest, entry.fields) = (desired.digest, fields::fingerprint(after, &self.set.manager()));
                }
            }
            outcome.records.push(Record { key: desired.key, kind: desired.kind, action, before: live, after });
        }
        outcome.inventory = entries.into_values().collect();
    }
}
