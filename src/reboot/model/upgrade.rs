//! NodeUpgrades, parsed, and whether one is due on a node.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keelson_api::{
    NodeAgent, NodeUpgrade,
    node_upgrade::{NodeUpgradeSpec, UpgradeJob},
    turn_record::UpgradeRef,
};
use kube::core::Selector;

use super::{
    objects::Node,
    spec_errors::SpecErrors,
    templates::JobTemplates,
    verify::{Verifier, VerifyResult, VerifyResults},
};
use crate::{
    cluster::{
        cache::Cached,
        meta::{Meta, selects},
    },
    text::digest,
};

impl Cached for NodeUpgrade {}

#[derive(Clone, Debug)]
pub struct Upgrade {
    pub source: Arc<NodeUpgrade>,
    pub reference: UpgradeRef,
    /// Each names its field. While there are any, it starts nothing.
    pub errors: Vec<String>,
    selector: Selector,
    /// Those of newer upgrades that verify the same versions. On a node of both, each would undo the other.
    superseded_on: Vec<Selector>,
    every: Option<Duration>,
    /// The PodTemplate and the timeout.
    pub prepare: Option<(String, Duration)>,
    pub run: (String, Duration),
}

/// Where one upgrade stands on a node that it selects.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum UpgradeNeed<'a> {
    /// With when it is due again.
    Done(Option<Timestamp>),
    Due,
    /// `verify` has not been evaluated yet.
    Unknown,
    Error(&'a str),
}

impl Upgrade {
    fn parse(source: Arc<NodeUpgrade>, templates: &JobTemplates, verifier: &Verifier) -> Self {
        let (spec, mut errors) = (&source.spec, SpecErrors::default());
        let mut job = |field: &str, job: &UpgradeJob| {
            errors.check(&format!("{field}.podTemplate: "), templates.problem(&job.pod_template).map_or(Ok(()), Err));
            (job.pod_template.clone(), errors.timeout(&format!("{field}.timeout"), &job.timeout))
        };
        let (prepare, run) = (spec.prepare.as_ref().map(|it| job("prepare", it)), job("run", &spec.run));
        errors.check("verify: ", spec.verify.as_ref().and_then(|it| verifier.problem(it)).map_or(Ok(()), Err));
        let identity = serde_json::json!([source.uid(), spec.revision, spec.verify]).to_string();
        Self {
            reference: UpgradeRef {
                name: source.name().into(),
                uid: source.uid().into(),
                revision: spec.revision.clone(),
                digest: digest(&identity, 12),
            },
            selector: errors.selector("nodeSelector", spec.node_selector.as_ref()),
            superseded_on: Vec::new(),
            every: spec.every.as_ref().and_then(|every| errors.check("every: ", every.parse_positive())),
            prepare,
            run,
            errors: errors.0,
            source,
        }
    }

    pub fn spec(&self) -> &NodeUpgradeSpec {
        &self.source.spec
    }

    pub fn name(&self) -> &str {
        &self.reference.name
    }

    fn verified_versions(&self) -> Vec<&'static str> {
        let is_named = |field: &&str| self.spec().verify.as_ref().is_some_and(|verify| verify.contains(field));
        ["kernelVersion", "osImage", "kubeletVersion", "containerRuntimeVersion"].into_iter().filter(is_named).collect()
    }

    /// Neither stalled nor suspended.
    pub fn is_active(&self) -> bool {
        // Only a pass over all its nodes can tell that `verify` fails on one of them.
        let is_stalled = self.source.status.as_ref().is_some_and(|status| {
            status.state == "Stalled" && status.observed_generation == self.source.metadata.generation
        });
        self.errors.is_empty() && !is_stalled && !self.spec().suspend && !self.source.is_terminating()
    }

    /// `None` if it does not select the node.
    pub fn need<'a>(
        &self,
        node: &Node,
        agent: Option<&NodeAgent>,
        results: Option<&'a VerifyResults>,
        now: Timestamp,
    ) -> Option<UpgradeNeed<'a>> {
        let is_selected = |selector| selects(selector, &node.metadata);
        if !node.can_have_agent() || !is_selected(&self.selector) || self.superseded_on.iter().any(is_selected) {
            return None;
        }
        if let Some(verify) = &self.spec().verify {
            return Some(match results.and_then(|results| results.get(verify.as_str())) {
                None => UpgradeNeed::Unknown,
                Some(VerifyResult::True) => UpgradeNeed::Done(None),
                Some(VerifyResult::False | VerifyResult::MissingField) => UpgradeNeed::Due,
                Some(VerifyResult::Error(error)) => UpgradeNeed::Error(error),
            });
        }
        let Some(agent) = agent else { return Some(UpgradeNeed::Unknown) };
        let UpgradeRef { uid, revision, .. } = &self.reference;
        let last = agent.spec.upgrades.iter().find(|last| (&last.uid, &last.revision) == (uid, revision));
        Some(match last.map(|last| last.started_at.0.checked_add(self.every?).ok()) {
            Some(again) if again.is_none_or(|again| again > now) => UpgradeNeed::Done(again),
            _ => UpgradeNeed::Due,
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Upgrades {
    /// Oldest first, which is the order in which they run on a node.
    pub declared: Arc<[Upgrade]>,
    pub templates: JobTemplates,
}

impl Upgrades {
    pub fn parse(mut sources: Vec<Arc<NodeUpgrade>>, templates: JobTemplates, verifier: &Verifier) -> Self {
        sources.sort_by(|a, b| {
            (&a.metadata.creation_timestamp, a.name()).cmp(&(&b.metadata.creation_timestamp, b.name()))
        });
        let mut declared = Vec::from_iter(sources.into_iter().map(|it| Upgrade::parse(it, &templates, verifier)));
        for index in 0..declared.len() {
            let versions = declared[index].verified_versions();
            let newer =
                declared[index + 1..].iter().filter(|it| !versions.is_empty() && it.verified_versions() == versions);
            declared[index].superseded_on = newer.map(|it| it.selector.clone()).collect();
        }
        Self { declared: declared.into(), templates }
    }

    pub fn with_uid(&self, uid: &str) -> Option<&Upgrade> {
        self.declared.iter().find(|upgrade| upgrade.reference.uid == uid)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        reboot::fixtures::{node, upgrades},
        testing::NOW,
    };

    #[test]
    fn without_verify_a_node_runs_once_per_revision_and_period() {
        let hours_ago = |hours: u64| NOW - Duration::from_secs(hours * 3600);
        let need = |spec, uid, revision, hours| {
            let last = json!([{"uid": uid, "revision": revision, "startedAt": hours_ago(hours)}]);
            let agent = serde_json::from_value(json!({"metadata": {}, "spec": {"upgrades": last}})).unwrap();
            upgrades(spec).declared[0].need(&node("a"), Some(&agent), None, NOW)
        };
        assert_eq!(need(json!({"revision": "1"}), "uid-u", "1", 999), Some(UpgradeNeed::Done(None)));
        assert_eq!(need(json!({"revision": "2"}), "uid-u", "1", 0), Some(UpgradeNeed::Due));
        assert_eq!(need(json!({}), "another", "", 0), Some(UpgradeNeed::Due));
        assert_eq!(need(json!({"every": "5h"}), "uid-u", "", 5), Some(UpgradeNeed::Due));
        let in_an_hour = NOW + Duration::from_secs(3600);
        assert_eq!(need(json!({"every": "5h"}), "uid-u", "", 4), Some(UpgradeNeed::Done(Some(in_an_hour))));
        assert_eq!(need(json!({"verify": "true"}), "uid-u", "", 0), Some(UpgradeNeed::Unknown));
        assert_eq!(need(json!({"nodeSelector": {"matchLabels": {"a": "b"}}}), "uid-u", "", 0), None);
    }

    #[test]
    fn a_newer_upgrade_of_the_same_version_takes_its_nodes_from_the_older() {
        let applies = |field: &str, selector| {
            let source = |name: &str, verify: String, selector| {
                let spec = json!({"run": {"podTemplate": "install"}, "verify": verify, "nodeSelector": selector});
                serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap()
            };
            let older = source("a", "self.status.nodeInfo.kubeletVersion == '1'".into(), json!({}));
            let newer = source("b", format!("self.status.nodeInfo.{field} == '2'"), selector);
            let upgrades = Upgrades::parse(vec![newer, older], JobTemplates::Unread, &Verifier::default());
            [0, 1].map(|index| upgrades.declared[index].need(&node("a"), None, None, NOW).is_some())
        };
        assert_eq!(applies("kubeletVersion", json!({})), [false, true]);
        assert_eq!(applies("kubeletVersion", json!({"matchLabels": {"a": "b"}})), [true, false]);
        assert_eq!(applies("kernelVersion", json!({})), [true, true]);
    }

    #[test]
    fn every_fault_names_its_field() {
        let spec =
            json!({"prepare": {"podTemplate": "absent"}, "run": {"timeout": "0s"}, "verify": "==", "every": "0s"});
        let errors = upgrades(spec).declared[0].errors.clone();
        let fields = Vec::from_iter(errors.iter().map(|error| error.split(':').next().unwrap()));
        assert_eq!(fields, ["spec.prepare.podTemplate", "spec.run.timeout", "spec.verify", "spec.every"]);
    }
}
