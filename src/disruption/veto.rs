//! Why a pod that needs a surge may not have one, and what would change that. Pure.

use std::time::Duration;

use keelson_api::{marks, values::show_duration};

use super::owner_kind::OwnerKind;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Veto {
    #[error("it is marked {}=false", marks::SURGE)]
    OptedOut,
    #[error("its namespace is marked {}=false", marks::SURGE)]
    NamespaceOptedOut,
    #[error("its {0}'s strategy allows no extra pod")]
    NoExtraPod(OwnerKind),
    #[error("its Rollout routes traffic by the pods' template hash")]
    RoutedByHash,
    #[error("its PodDisruptionBudget selects its {0}")]
    PdbSelectsHash(&'static str),
    #[error("PodDisruptionBudget {0} would count its Rollout's replicas twice during a surge")]
    PdbCountsTwice(String),
    #[error("more than one PodDisruptionBudget selects it, so the API server refuses every eviction")]
    SeveralPdbs,
    #[error("PodDisruptionBudget {0} wants more pods than a surge would give")]
    PdbWantsMore(String),
    #[error("its minReadySeconds is not below the surge's timeout of {}", show_duration(*.0))]
    MinReadyTooLong(Duration),
    #[error("its replacement could land on the same node")]
    ReturnsToNode,
    #[error("its volume {0} is ReadWriteOnce")]
    ExclusiveVolume(String),
    #[error("Service {0} selects its {1}")]
    ServiceSelectsHash(String, &'static str),
    #[error("NetworkPolicy {0} selects by {1}")]
    NetworkPolicySelectsHash(String, &'static str),
}

impl Veto {
    pub fn remedy(&self) -> &'static str {
        match self {
            Self::OptedOut | Self::NamespaceOptedOut => "remove that mark",
            Self::NoExtraPod(_) => "allow a maxSurge of 1 in a rolling update, if two of its pods may run at once",
            Self::RoutedByHash => "run two replicas on different nodes",
            Self::PdbSelectsHash(_) | Self::ServiceSelectsHash(..) | Self::NetworkPolicySelectsHash(..) => {
                "select by another label, or run two replicas on different nodes"
            }
            Self::PdbCountsTwice(_) => "give the budget a minAvailable that is a number",
            Self::SeveralPdbs => "keep one budget",
            Self::PdbWantsMore(_) => "lower its minAvailable, or run more replicas",
            Self::MinReadyTooLong(_) => "lower it, or raise --timeout of `keelson operator surge`",
            Self::ReturnsToNode => "give it no nodeName, and do not let it tolerate node.kubernetes.io/unschedulable",
            Self::ExclusiveVolume(_) => "use a ReadWriteMany volume, if two of its pods may write at once",
        }
    }
}
