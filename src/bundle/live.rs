//! Reads what is in the cluster now. "Forbidden" is an error here, and never "absent".

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::inventory::Key;
use serde_json::Value;

use super::{
    concurrency::concurrently,
    desired::{Desired, scale_target},
};
use crate::cluster::{ApiError, Cluster, ResourceRef, discovery::Kind};

/// From this many objects of a kind in a namespace, one list is cheaper than a call for each.
const LIST_FROM: usize = 12;

pub type Found = Result<Option<Value>, ApiError>;

pub async fn get(cluster: &Cluster, target: &ResourceRef) -> Found {
    // The kind itself is absent until its CRD is applied.
    cluster.get(target).await.or_else(|error| if error.code() == 404 { Ok(None) } else { Err(error) })
}

/// In the order of `desired`.
pub async fn read(cluster: &Cluster, desired: &[Desired]) -> Vec<Found> {
    let mut groups: BTreeMap<ResourceRef, (&Kind, usize)> = BTreeMap::new();
    for one in desired {
        groups.entry(one.kind.within(&one.key.namespace)).or_insert((&one.kind, 0)).1 += 1;
    }
    let list = async |(target, (kind, _)): (ResourceRef, (&Kind, usize))| {
        let by_name =
            |object: Value| (object["metadata"]["name"].as_str().unwrap_or_default().to_owned(), kind.typed(object));
        // An account may be allowed to get these objects by name and not to list them.
        let objects: BTreeMap<_, _> = cluster.list(&target).await.ok()?.into_iter().map(by_name).collect();
        Some((target, objects))
    };
    let lists = concurrently(groups.into_iter().filter(|(_, (_, count))| *count >= LIST_FROM).map(list)).await;
    let mut lists: BTreeMap<_, _> = lists.into_iter().flatten().collect();
    let listed = desired
        .iter()
        .map(|one| (one, lists.get_mut(&one.kind.within(&one.key.namespace)).map(|list| list.remove(&one.key.name))));
    concurrently(listed.map(async |(one, listed)| match listed {
        Some(object) => Ok(object),
        None => get(cluster, &one.target()).await,
    }))
    .await
}

/// What autoscalers scale in each of these namespaces. One whose autoscalers cannot be listed is left out.
pub async fn autoscaled(cluster: &Cluster, namespaces: BTreeSet<&str>) -> BTreeMap<String, BTreeSet<Key>> {
    let list = async |namespace: &str| {
        let autoscalers = cluster
            .list::<Value>(&ResourceRef::new("autoscaling/v2", "horizontalpodautoscalers").within(namespace))
            .await
            .ok()?;
        Some((namespace.to_owned(), autoscalers.iter().filter_map(scale_target).collect()))
    };
    concurrently(namespaces.into_iter().map(list)).await.into_iter().flatten().collect()
}
