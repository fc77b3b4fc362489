//! The reading half of a run: what is wanted, what is there, and whose it is.

use std::collections::{BTreeMap, BTreeSet};

use super::{Action, Engine, Item, Options, Outcome};
use crate::{
    api::{
        inventory::{Entry, Key},
        marks,
    },
    bundle::{
        desired::{self, Desired, Problem},
        fields, live,
        plan::{self, Need},
    },
    manifest::Manifests,
};

/// An entry's UID, digests and verdict, which are not known before the apply, and its field names.
const ENTRY_GROWTH: usize = 220;

impl Engine<'_> {
    pub(super) async fn prepare(
        &self,
        manifests: Manifests,
        options: &Options<'_>,
        outcome: &mut Outcome,
    ) -> Vec<Item> {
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
            let need = plan::need(
                self.set,
                &desired,
                entries.get(&desired.key).copied(),
                live.as_ref(),
                jiff::Timestamp::now(),
            );
            let autoscaled = desired.autoscaled;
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
        for item in &mut items {
            let by_history = || item.live.as_ref().is_some_and(fields::was_autoscaled);
            item.autoscaled |= scaled
                .get(&item.desired.key.namespace)
                .map_or_else(by_history, |keys| keys.contains(&item.desired.key));
        }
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
}

fn too_big(desired: &[Desired], entries: &BTreeMap<Key, &Entry>, room: usize) -> Option<Problem> {
    let mut all: BTreeMap<_, _> = entries.iter().map(|(key, entry)| (key, entry.api_version.len())).collect();
    all.extend(desired.iter().map(|one| (&one.key, one.kind.all.api_version().len())));
    let bytes: usize = all
        .iter()
        .map(|(key, version)| version + key.kind.len() + key.namespace.len() + key.name.len() + ENTRY_GROWTH)
        .sum();
    let fits = all.len() * room / bytes.max(1);
    (bytes > room).then(|| {
        Problem::input(format!(
            "the inventory of these {} objects would be too big; about {fits} fit, so split the set",
            all.len()
        ))
    })
}
