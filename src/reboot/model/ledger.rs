//! The ledger: which nodes have a slot, and which turns have failed.

use std::{collections::BTreeMap, sync::Arc};

use keelson_api::{
    RebootLedger,
    reboot_ledger::{self, Failure, RebootLedgerSpec, Slot},
};
use serde_json::json;

use crate::cluster::{ResourceRef, meta::Meta, write::Write};

/// The ledger, which is as good as empty until the first slot is given.
#[derive(Clone, Debug, Default)]
pub struct Ledger(pub Option<Arc<RebootLedger>>);

impl Ledger {
    pub fn target() -> ResourceRef {
        ResourceRef::all::<RebootLedger>().named(reboot_ledger::NAME)
    }

    /// With the UID of each slot's Node.
    pub fn slots(&self) -> impl Iterator<Item = (&String, &Slot)> {
        self.0.iter().flat_map(|ledger| &ledger.spec.slots)
    }

    pub fn slot_of(&self, turn: &str) -> Option<(&String, &Slot)> {
        self.slots().find(|(_, slot)| slot.turn == turn)
    }

    /// With the id of each failed turn.
    pub fn failures(&self) -> impl Iterator<Item = (&String, &Failure)> {
        self.0.iter().flat_map(|ledger| &ledger.spec.failures)
    }

    /// The nodes whose slot has been given, freed or marked.
    pub fn nodes_changed_since<'a>(&'a self, earlier: &'a Self) -> Vec<&'a str> {
        let lacks = |ledger: &Self, (uid, slot): &(&String, &Slot)| {
            ledger.0.as_ref().is_none_or(|ledger| ledger.spec.slots.get(*uid) != Some(slot))
        };
        let (new, old) = (self.slots().filter(|it| lacks(earlier, it)), earlier.slots().filter(|it| lacks(self, it)));
        new.chain(old).map(|(_, slot)| slot.node_name.as_str()).collect()
    }

    /// Slots that were decided on `seen` are then still within every limit.
    pub fn has_only_freed_since(&self, seen: &Self) -> bool {
        self.0.as_ref().zip(seen.0.as_ref()).is_some_and(|(now, seen)| {
            now.uid() == seen.uid()
                && now.spec.failures == seen.spec.failures
                && now.spec.slots.iter().all(|(node, slot)| seen.spec.slots.get(node) == Some(slot))
        })
    }

    pub fn failures_under(&self, policy_uid: &str) -> impl Iterator<Item = &Failure> {
        self.failures().map(|(_, failure)| failure).filter(move |failure| failure.policy_uid == policy_uid)
    }
}

/// Gives slots and forgets failures, if the ledger is still as the queue saw it, or has only freed slots since.
pub fn amend_ledger(seen: &Ledger, latest: &Ledger, slots: BTreeMap<String, Slot>, forgotten: &[String]) -> Write {
    match &if latest.has_only_freed_since(seen) { latest } else { seen }.0 {
        Some(ledger) => {
            let failures: BTreeMap<_, _> = forgotten.iter().map(|turn| (turn, ())).collect();
            Write::patch_if_unchanged(&**ledger, json!({"spec": {"slots": slots, "failures": failures}}))
        }
        None => {
            Write::create(&RebootLedger::new(reboot_ledger::NAME, RebootLedgerSpec { slots, ..Default::default() }))
        }
    }
}
