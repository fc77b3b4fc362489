//! Reads the fleet live, for commands and for the last check before a write.

use std::sync::Arc;

use keelson_api::{NodePower, NodeUpgrade, RebootPolicy};
use serde::de::DeserializeOwned;

use super::other_tool_watch;
use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        cache::{Raw, Unreadable},
        error::ErrorKind,
    },
    disruption::pod::Pod,
    reboot::{
        model::{
            ledger::Ledger, objects::Node, policy::Policies, quorum, templates::JobTemplates, upgrade::Upgrades,
            verify::Verifier,
        },
        schedule::{
            fleet::{Fleet, GateStates, by_name},
            gates::GateState,
            pdb_usage::sort,
        },
    },
};

/// The operator's gate states, as its policies' statuses show them. A command may have no way to Prometheus.
pub fn published_gates(policies: &Policies) -> GateStates {
    let gates = policies.declared.iter().flat_map(|policy| {
        policy.source.status.iter().flat_map(|status| &status.gates).map(move |gate| (policy, gate))
    });
    let state = |open: bool, why: &str| {
        if open { GateState::Open(jiff::Timestamp::UNIX_EPOCH) } else { GateState::Closed(why.into()) }
    };
    gates
        .filter_map(|(policy, gate)| Some(((policy.uid().into(), gate.name.clone()), state(gate.open?, &gate.message))))
        .collect()
}

/// Every turn reads the ledger, whose managed fields take twice the memory of its slots.
pub async fn get_without_managed_fields<K: DeserializeOwned>(
    cluster: &Cluster,
    target: &ResourceRef,
) -> Result<Option<K>, ApiError> {
    let parsed = cluster.get::<Raw>(target).await?.map(|raw| raw.parse()).transpose();
    parsed.map_err(|it| ApiError::new("get", target, ErrorKind::Unreadable(it.error)))
}

/// Lists a kind, setting aside what cannot be read.
pub async fn list_leniently<K>(cluster: &Cluster, quickly: bool) -> Result<(Vec<Arc<K>>, Vec<Unreadable>), ApiError>
where
    K: kube::Resource<DynamicType = ()> + DeserializeOwned,
{
    let (mut readable, mut unreadable) = (Vec::new(), Vec::new());
    let all = ResourceRef::all::<K>();
    for object in if quickly { cluster.list_quickly::<Raw>(&all).await? } else { cluster.list(&all).await? } {
        match object.parse() {
            Ok(object) => readable.push(object),
            Err(object) => unreadable.push(object),
        }
    }
    Ok((readable, unreadable))
}

pub async fn read_policies(cluster: &Cluster) -> Result<Policies, ApiError> {
    let (readable, unreadable) = list_leniently::<RebootPolicy>(cluster, false).await?;
    Ok(Policies::parse(readable, &unreadable))
}

/// `known` spares compiling what it has.
pub async fn read_upgrades(
    cluster: &Cluster,
    templates: JobTemplates,
    known: &Verifier,
) -> Result<(Upgrades, Verifier), ApiError> {
    let (upgrades, _) = list_leniently::<NodeUpgrade>(cluster, false).await?;
    let verifier = known.for_sources(upgrades.iter().filter_map(|upgrade| upgrade.spec.verify.as_deref()));
    Ok((Upgrades::parse(upgrades, templates, &verifier), verifier))
}

impl Fleet {
    /// Reads it live, for commands that write.
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        Self::list(cluster, false).await
    }

    /// For commands that only show it.
    pub async fn read_cached(cluster: &Cluster) -> Result<Self, ApiError> {
        Self::list(cluster, true).await
    }

    pub async fn list(cluster: &Cluster, quickly: bool) -> Result<Self, ApiError> {
        let all_nodes = ResourceRef::all::<Node>();
        let nodes =
            async { if quickly { cluster.list_quickly(&all_nodes).await } else { cluster.list(&all_nodes).await } };
        let (policies, nodes, (agents, _), (requests, _), ledger, other_tools, static_pods, powers) = futures::try_join!(
            read_policies(cluster),
            nodes,
            list_leniently(cluster, quickly),
            list_leniently(cluster, quickly),
            Ledger::read(cluster),
            // A caller may lack the right to look for them.
            async { Ok(other_tool_watch::read(cluster).await.unwrap_or_default()) },
            async { Ok(cluster.list(&quorum::static_pods()).await.unwrap_or_default()) },
            async { Ok(by_name(list_leniently::<NodePower>(cluster, quickly).await.unwrap_or_default().0)) },
        )?;
        let gates = published_gates(&policies);
        let fleet =
            Self { gates, other_tools, static_pods, powers, ..Self::new(nodes, agents, requests, policies, ledger) };
        fleet.with_upgrades(cluster).await
    }

    /// A role or a set of CRDs may be older than NodeUpgrades, and a caller need not be able to read PodTemplates.
    async fn with_upgrades(mut self, cluster: &Cluster) -> Result<Self, ApiError> {
        let templates = cluster.list(&JobTemplates::target()).await.map(JobTemplates::of).unwrap_or_default();
        self.policies = self.policies.checked_against(&templates);
        let verifier;
        (self.upgrades, verifier) = match read_upgrades(cluster, templates, &Verifier::default()).await {
            Err(error) if error.lacks_right() || error.code() == 404 => return Ok(self),
            read => read?,
        };
        if !verifier.is_empty() {
            let nodes = cluster.list_quickly::<Raw>(&ResourceRef::all::<Node>()).await?;
            let verified = |node: &Raw| Some((node.metadata.name.clone()?, verifier.evaluate_raw(node).into()));
            self.verify_results = nodes.iter().filter_map(verified).collect();
        }
        Ok(self)
    }
}

impl Ledger {
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        Ok(Self(get_without_managed_fields(cluster, &Self::target()).await?))
    }
}

pub async fn pods_on(cluster: &Cluster, node: &str) -> Result<Vec<Arc<Pod>>, ApiError> {
    let mut pods: Vec<Arc<Pod>> = cluster.list(&ResourceRef::all::<Pod>().with_field("spec.nodeName", node)).await?;
    sort(&mut pods);
    Ok(pods)
}

#[tokio::test]
async fn the_ledger_is_read_with_its_slots_and_without_its_managed_fields() {
    let metadata = serde_json::json!({"name": "cluster", "managedFields": [{"manager": "keelson"}]});
    let stored = serde_json::json!({"metadata": metadata, "spec": {"slots": {"uid": {"turn": "t"}}}}).to_string();
    let api_server = tower::service_fn(move |_: http::Request<kube::client::Body>| {
        std::future::ready(http::Response::builder().body(kube::client::Body::from(stored.clone().into_bytes())))
    });
    let ledger = Ledger::read(&Cluster::new(kube::Client::new(api_server, "a"))).await.unwrap().0.unwrap();
    assert_eq!((ledger.spec.slots["uid"].turn.as_str(), &ledger.metadata.managed_fields), ("t", &None));
}
