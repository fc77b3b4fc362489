//! Keeps the nodes at rest out of every decision, so that one node's change costs the same in any fleet. Pure.
//!
//! A node rests when nothing is due for it and nobody else depends on it. It is then only counted, until its Node,
//! its NodeAgent or one of its NodeReboots changes, or the rules do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;

use super::{
    fleet::{Fleet, Ledger},
    intake::Chore,
    marking,
    objects::Node,
    policy::{Policies, Policy},
    queue::{NEWS_LASTS, Survey},
    reasons,
};
use crate::{
    api::{NodeAgent, NodeReboot, node_agent::Need, peers::Interface, reboot_policy::Mode},
    cluster::stored::Stored,
};

/// The caches, by node name.
pub trait Shelves {
    fn node(&self, name: &str) -> Option<Arc<Node>>;
    fn agent(&self, name: &str) -> Option<Arc<NodeAgent>>;
    fn requests(&self, name: &str) -> Vec<Arc<NodeReboot>>;
    /// Every name that has any of them.
    fn names(&self) -> BTreeSet<String>;
}

/// Values that may repeat, in order.
#[derive(Clone, Debug)]
pub struct Bag<T>(BTreeMap<T, usize>);

impl<T> Default for Bag<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord + Copy> Bag<T> {
    pub fn change(&mut self, value: T, by: isize) {
        let count = self.0.remove(&value).unwrap_or(0).saturating_add_signed(by);
        self.0.extend((count > 0).then_some((value, count)));
    }

    pub fn median(&self) -> Option<T> {
        let (half, mut passed) = (self.0.values().sum::<usize>() / 2, 0);
        let is_middle = |(_, count): &(&T, &usize)| {
            passed += **count;
            passed > half
        };
        self.0.iter().find(is_middle).map(|(value, _)| *value)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Headcount {
    pub nodes: usize,
    pub need_reboot: usize,
}

/// The nodes at rest, summed up.
#[derive(Clone, Debug, Default)]
pub struct Rest {
    /// By policy UID.
    pub headcounts: BTreeMap<String, Headcount>,
    /// By policy name: how long its reboots took.
    pub turns: BTreeMap<String, Bag<Duration>>,
    /// By policy name: when its latest turn ended.
    pub last_ends: BTreeMap<String, Timestamp>,
}

/// A finished request.
pub struct Past {
    pub policy: String,
    ended: Timestamp,
    /// Of a reboot that succeeded.
    pub took: Option<Duration>,
}

impl Past {
    pub fn of(request: &NodeReboot) -> Option<Self> {
        let status = request.status.as_ref()?;
        let ended = status.finished_at.as_ref()?.0;
        let started = status.started_at.as_ref().filter(|_| status.reason == reasons::REBOOTED);
        let took = started.map(|started| ended.duration_since(started.0).unsigned_abs());
        Some(Self { policy: status.policy.clone().unwrap_or_default(), ended, took })
    }
}

struct Resting {
    /// The UID of its policy, and whether it needs a reboot. `None` if only its history is left.
    governed: Option<(String, bool)>,
    history: Box<[Past]>,
}

#[derive(Clone, Debug, PartialEq)]
struct Chapter {
    uid: String,
    is_paused: bool,
    selector: Option<LabelSelector>,
    mode: Mode,
    history_limit: i32,
    interfaces: Vec<Interface>,
}

/// All that the decisions about a node at rest take from policies and from the ledger's failures.
#[derive(Clone, Debug, PartialEq)]
struct Rulebook {
    /// By priority.
    policies: Vec<Chapter>,
    failures: Vec<String>,
}

impl Rulebook {
    fn of(policies: &Policies, ledger: &Ledger) -> Self {
        let chapter = |policy: &Policy| {
            let spec = policy.spec();
            Chapter {
                uid: policy.uid().into(),
                is_paused: policy.is_paused(),
                selector: spec.node_selector.clone(),
                mode: spec.mode,
                history_limit: spec.history_limit,
                interfaces: spec.interfaces.clone(),
            }
        };
        Self {
            policies: policies.declared.iter().map(chapter).collect(),
            failures: ledger.failures().map(|(turn, _)| turn.clone()).collect(),
        }
    }
}

#[derive(Default)]
pub struct Roster {
    /// `None` makes the next look take in every node.
    rulebook: Option<Rulebook>,
    awake: BTreeSet<String>,
    resting: BTreeMap<String, Resting>,
    rest: Rest,
    ends: BTreeMap<String, Bag<Timestamp>>,
}

impl Roster {
    pub fn wake(&mut self, name: &str) {
        if let Some(resting) = self.resting.remove(name) {
            self.count(&resting, -1);
        }
        if !self.awake.contains(name) {
            self.awake.insert(name.into());
        }
    }

    fn count(&mut self, resting: &Resting, by: isize) {
        if let Some((policy, needs_reboot)) = &resting.governed {
            let Headcount { nodes, need_reboot } = self.rest.headcounts.entry(policy.clone()).or_default();
            *nodes = nodes.saturating_add_signed(by);
            *need_reboot = need_reboot.saturating_add_signed(by * isize::from(*needs_reboot));
        }
        for Past { policy, ended, took } in &resting.history {
            self.ends.entry(policy.clone()).or_default().change(*ended, by);
            took.inspect(|took| self.rest.turns.entry(policy.clone()).or_default().change(*took, by));
        }
    }

    /// The nodes that are awake, and the sum of the rest.
    pub fn fleet(&mut self, shelves: &impl Shelves, policies: Policies, ledger: Ledger) -> Fleet {
        let rulebook = Some(Rulebook::of(&policies, &ledger));
        if self.rulebook != rulebook {
            *self = Self { rulebook, awake: shelves.names(), ..Self::default() };
        }
        ledger.slots().for_each(|(_, slot)| self.wake(&slot.node_name));
        // A turn asks whether there is any other available node, so two stand in for those at rest.
        let with_nodes = self.resting.iter().filter(|(_, resting)| resting.governed.is_some());
        Vec::from_iter(with_nodes.take(2).map(|(name, _)| name.clone())).iter().for_each(|name| self.wake(name));

        let last_end = |(policy, ends): (&String, &Bag<Timestamp>)| Some((policy.clone(), *ends.0.last_key_value()?.0));
        self.rest.last_ends = self.ends.iter().filter_map(last_end).collect();
        let nodes = self.awake.iter().filter_map(|name| shelves.node(name)).collect();
        let agents = self.awake.iter().filter_map(|name| shelves.agent(name)).collect();
        let requests = self.awake.iter().flat_map(|name| shelves.requests(name)).collect();
        Fleet { rest: self.rest.clone(), ..Fleet::new(nodes, agents, requests, policies, ledger) }
    }

    /// Lets those rest that may. `chores` are all that the survey has led to.
    pub fn dismiss<'a>(&mut self, survey: &'a Survey, chores: impl Iterator<Item = &'a Chore>) {
        let fleet = survey.fleet;
        let is_over = |request: &NodeReboot| {
            let ended = request.status.as_ref().and_then(|status| status.finished_at.as_ref());
            request.is_history() && ended.is_none_or(|ended| survey.now.duration_since(ended.0) >= NEWS_LASTS)
        };
        let open = fleet.requests.iter().filter(|request| !is_over(request)).map(|request| &*request.spec.node_name);
        let is_snoozed = |agent: &NodeAgent| agent.spec.snoozed_until.as_ref().is_some_and(|end| end.0 > survey.now);
        let matters = |node: &&Arc<Node>| {
            !node.is_available()
                || node.is_control_plane()
                || marking::is_steered_from(node)
                || fleet.agent_of(node).is_some_and(is_snoozed)
        };
        let staying: BTreeSet<&str> = (open.chain(chores.filter_map(Chore::node)).chain(survey.busy.keys().copied()))
            .chain(fleet.nodes.values().filter(matters).map(|node| node.title()))
            .collect();

        let mut histories: BTreeMap<&str, Vec<Past>> = BTreeMap::new();
        for request in fleet.requests.iter().filter(|request| !staying.contains(&*request.spec.node_name)) {
            histories.entry(&request.spec.node_name).or_default().extend(Past::of(request));
        }
        for name in Vec::from_iter(self.awake.extract_if(.., |name| !staying.contains(name.as_str()))) {
            let governed = fleet
                .nodes
                .get(&name)
                .map(|node| survey.standing(node))
                .map(|standing| (standing.governor.policy.uid().into(), standing.need() == Some(Need::Required)));
            let resting = Resting { governed, history: histories.remove(name.as_str()).unwrap_or_default().into() };
            if resting.governed.is_some() || !resting.history.is_empty() {
                self.count(&resting, 1);
                self.resting.insert(name, resting);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::reboot::fixtures::policy;

    #[test]
    fn only_an_edit_that_can_concern_a_node_at_rest_wakes_the_fleet() {
        let rulebook = |spec: Value| {
            let policies = vec![policy("edited", spec), policy("other", json!({"priority": -5}))];
            Rulebook::of(&Policies::parse(policies, &[]), &Ledger::default())
        };
        let window = json!([{"start": "22:00", "duration": "1h"}]);
        for spec in [json!({"priority": 9}), json!({"maxConcurrent": 3}), json!({"windows": window})] {
            assert_eq!(rulebook(spec.clone()), rulebook(json!({})), "{spec}");
        }
        for spec in [
            json!({"priority": -6}),
            json!({"mode": "Observe"}),
            json!({"historyLimit": 0}),
            json!({"nodeSelector": {"matchLabels": {"a": "b"}}}),
        ] {
            assert_ne!(rulebook(spec.clone()), rulebook(json!({})), "{spec}");
        }
    }
}
