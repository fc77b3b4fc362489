//! The stored objects, in the product's own caches. One set is always current, and each operator's is behind.

use std::{cell::OnceCell, collections::BTreeSet, sync::Arc};

use keelson_api::{NodeAgent, NodePower, NodeReboot, NodeUpgrade, RebootLedger, RebootPolicy, marks, reboot_ledger};
use serde::Deserialize;
use serde_json::Value;

use super::jobs;
use crate::{
    cluster::{
        cache::{Cached, contents::Contents},
        meta::Meta,
    },
    disruption::{attachment::Attachment, pod::Pod, surge::surged_by},
    reboot::{
        fixtures,
        model::{
            job::{Job, JobPod, TurnJobs},
            ledger::Ledger,
            objects::Node,
            policy::Policies,
            upgrade::Upgrades,
            verify::{Verifier, VerifyResults},
        },
        schedule::{
            fleet::{Fleet, by_name, oldest_first},
            idle_nodes::NodeIndex,
        },
    },
};

pub const KINDS: [&str; 11] = [
    "nodepowers",
    "nodes",
    "nodeagents",
    "nodereboots",
    "rebootpolicies",
    "rebootledgers",
    "pods",
    "volumeattachments",
    "nodeupgrades",
    "jobs",
    "jobpods",
];

#[derive(Clone)]
pub enum Object {
    Node(Arc<Node>),
    Agent(Arc<NodeAgent>),
    Power(Arc<NodePower>),
    Request(Arc<NodeReboot>),
    Policy(Arc<RebootPolicy>),
    Ledger(Arc<RebootLedger>),
    Pod(Arc<Pod>),
    Attachment(Arc<Attachment>),
    Upgrade(Arc<NodeUpgrade>),
    Job(Arc<Job>),
    JobPod(Arc<JobPod>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Via {
    Watch { is_gone: bool },
    Answer,
}

impl Object {
    pub fn parse(plural: &str, json: &Value) -> Self {
        let parsed = match plural {
            "nodes" => Deserialize::deserialize(json).map(Self::Node),
            "nodeagents" => Deserialize::deserialize(json).map(Self::Agent),
            "nodepowers" => Deserialize::deserialize(json).map(Self::Power),
            "nodereboots" => Deserialize::deserialize(json).map(Self::Request),
            "rebootpolicies" => Deserialize::deserialize(json).map(Self::Policy),
            "rebootledgers" => Deserialize::deserialize(json).map(Self::Ledger),
            "pods" => Deserialize::deserialize(json).map(Self::Pod),
            "nodeupgrades" => Deserialize::deserialize(json).map(Self::Upgrade),
            "jobs" => Deserialize::deserialize(json).map(Self::Job),
            "jobpods" => Deserialize::deserialize(json).map(Self::JobPod),
            _ => Deserialize::deserialize(json).map(Self::Attachment),
        };
        parsed.unwrap()
    }

    pub fn node(&self) -> Option<&str> {
        match self {
            Self::Node(node) => Some(node.name()),
            Self::Agent(agent) => Some(agent.name()),
            Self::Power(power) => Some(power.name()),
            Self::Request(request) => Some(&request.spec.node_name),
            Self::Attachment(attachment) => Some(&attachment.spec.node_name),
            Self::Policy(_) | Self::Ledger(_) | Self::Pod(_) => None,
            Self::Upgrade(_) | Self::Job(_) | Self::JobPod(_) => None,
        }
    }
}

#[derive(Default)]
pub struct SimCaches {
    pub nodes: Contents<Node>,
    pub agents: Contents<NodeAgent>,
    powers: Contents<NodePower>,
    pub requests: Contents<NodeReboot>,
    pub policies: Contents<RebootPolicy>,
    ledger: Contents<RebootLedger>,
    pub pods: Contents<Pod>,
    pub attachments: Contents<Attachment>,
    pub upgrades: Contents<NodeUpgrade>,
    pub jobs: Contents<Job>,
    pub job_pods: Contents<JobPod>,
    parsed: OnceCell<Policies>,
}

impl SimCaches {
    /// Returns whether anything changed.
    pub fn take_in(&mut self, object: &Object, via: Via) -> bool {
        fn take<K: Cached + Clone>(contents: &mut Contents<K>, object: &K, via: Via) -> bool {
            match via {
                Via::Watch { is_gone } => contents.observe(object.clone(), is_gone).is_some(),
                Via::Answer => contents.remember(object.clone()).is_some(),
            }
        }
        match object {
            Object::Node(node) => take(&mut self.nodes, node, via),
            Object::Agent(agent) => take(&mut self.agents, agent, via),
            Object::Power(power) => take(&mut self.powers, power, via),
            Object::Request(request) => take(&mut self.requests, request, via),
            Object::Policy(policy) => {
                self.parsed.take();
                take(&mut self.policies, policy, via)
            }
            Object::Ledger(ledger) => take(&mut self.ledger, ledger, via),
            Object::Pod(pod) => take(&mut self.pods, pod, via),
            Object::Attachment(attachment) => take(&mut self.attachments, attachment, via),
            Object::Upgrade(upgrade) => take(&mut self.upgrades, upgrade, via),
            Object::Job(job) => take(&mut self.jobs, job, via),
            Object::JobPod(pod) => take(&mut self.job_pods, pod, via),
        }
    }

    pub fn ledger(&self) -> Ledger {
        Ledger(self.ledger.get("", reboot_ledger::NAME))
    }

    pub fn policies(&self) -> Policies {
        self.parsed.get_or_init(|| Policies::parse(self.policies.all().cloned().collect(), &[])).clone()
    }

    pub fn upgrades(&self) -> Upgrades {
        Upgrades::parse(self.upgrades.all().cloned().collect(), fixtures::templates(), &Verifier::default())
    }

    pub fn jobs_of(&self, turns: &[&str]) -> TurnJobs {
        let is_theirs = |meta| marks::label(meta, marks::TURN).is_some_and(|turn| turns.contains(&turn));
        TurnJobs {
            jobs: self.jobs.all().filter(|job| is_theirs(&job.metadata)).cloned().collect(),
            pods: self.job_pods.all().filter(|pod| is_theirs(&pod.metadata)).cloned().collect(),
        }
    }

    pub fn pods_on(&self, node: &str) -> Vec<Arc<Pod>> {
        self.pods.all().filter(|pod| pod.spec.node_name == node).cloned().collect()
    }

    pub fn surged(&self) -> impl Iterator<Item = Arc<Pod>> {
        self.pods.all().filter(|pod| surged_by(pod).is_some()).cloned()
    }

    pub fn whole_fleet(&self) -> Fleet {
        let (nodes, agents) = (self.nodes.all().cloned().collect(), self.agents.all().cloned().collect());
        let verify_results = self.nodes.all().map(|node| (node.name().into(), jobs::verify_results(node))).collect();
        let fleet = Fleet::new(nodes, agents, self.requests.all().cloned().collect(), self.policies(), self.ledger());
        Fleet {
            powers: by_name(self.powers.all().cloned().collect()),
            upgrades: self.upgrades(),
            verify_results,
            ..fleet
        }
    }
}

impl NodeIndex for SimCaches {
    fn node(&self, name: &str) -> Option<Arc<Node>> {
        self.nodes.get("", name)
    }

    fn agent(&self, name: &str) -> Option<Arc<NodeAgent>> {
        self.agents.get("", name)
    }

    fn power(&self, name: &str) -> Option<Arc<NodePower>> {
        self.powers.get("", name)
    }

    fn requests(&self, name: &str) -> Vec<Arc<NodeReboot>> {
        oldest_first(self.requests.by_index(name))
    }

    fn verify_results(&self, name: &str) -> Option<Arc<VerifyResults>> {
        self.node(name).map(|node| jobs::verify_results(&node))
    }

    fn names(&self) -> BTreeSet<String> {
        self.whole_fleet().names()
    }
}
