//! Reads what is in the cluster now. "Forbidden" is an error here, and never "absent".

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::inventory::Key;
use serde::Deserialize;

use super::{
    concurrency::{concurrently, offload},
    desired::{Desired, scale_target},
    live_object::LiveObject,
};
use crate::{
    cluster::{ApiError, Cluster, ResourceRef},
    json::JsonText,
};

/// From this many objects of a kind in a namespace, one list is cheaper than a call for each.
const LIST_FROM: usize = 12;

pub type Found = Result<Option<LiveObject>, ApiError>;

pub async fn inspect(text: JsonText, manager: &str) -> LiveObject {
    let manager = manager.to_owned();
    offload([text.as_str().len()], move || LiveObject::new(text, &manager)).await
}

pub async fn get(cluster: &Cluster, target: &ResourceRef, manager: &str) -> Found {
    match cluster.get(target).await {
        Ok(Some(text)) => Ok(Some(inspect(text, manager).await)),
        // The kind itself is absent until its CRD is applied.
        Err(error) if error.code() != 404 => Err(error),
        _ => Ok(None),
    }
}

#[derive(Deserialize)]
struct Named {
    metadata: NameOnly,
}

#[derive(Deserialize)]
struct NameOnly {
    name: String,
}

/// In the order of `desired`. Lists may read `most_bytes`, and so may the calls for single objects.
pub async fn read(cluster: &Cluster, desired: &[Desired], manager: &str, most_bytes: usize) -> Vec<Found> {
    let mut groups: BTreeMap<ResourceRef, BTreeSet<String>> = BTreeMap::new();
    for one in desired {
        groups.entry(one.kind.within(&one.key.namespace)).or_default().insert(one.key.name.clone());
    }
    let (for_lists, for_gets) = (cluster.reading_at_most(most_bytes), cluster.reading_at_most(most_bytes));
    let list = async |(target, names): (ResourceRef, BTreeSet<String>)| {
        // An account may be allowed to get these objects by name and not to list them.
        let (listed, manager) = (for_lists.list::<JsonText>(&target).await.ok()?, manager.to_owned());
        let sizes = Vec::from_iter(listed.iter().map(|text| text.as_str().len()));
        let by_name = move |text: JsonText| {
            let name = serde_json::from_str::<Named>(text.as_str()).ok()?.metadata.name;
            names.contains(&name).then(|| (name, LiveObject::new(text, &manager)))
        };
        Some((target, offload(sizes, move || BTreeMap::from_iter(listed.into_iter().filter_map(by_name))).await))
    };
    let lists = concurrently(groups.into_iter().filter(|(_, names)| names.len() >= LIST_FROM).map(list)).await;
    let mut lists: BTreeMap<_, _> = lists.into_iter().flatten().collect();
    let listed = desired
        .iter()
        .map(|one| (one, lists.get_mut(&one.kind.within(&one.key.namespace)).map(|list| list.remove(&one.key.name))));
    concurrently(listed.map(async |(one, listed)| match listed {
        Some(object) => Ok(object),
        None => get(&for_gets, &one.target(), manager).await,
    }))
    .await
}

/// What autoscalers scale in each of these namespaces. One whose autoscalers cannot be listed is left out.
pub async fn autoscaled(cluster: &Cluster, namespaces: BTreeSet<&str>) -> BTreeMap<String, BTreeSet<Key>> {
    let list = async |namespace: &str| {
        let autoscalers = cluster
            .list::<JsonText>(&ResourceRef::new("autoscaling/v2", "horizontalpodautoscalers").within(namespace))
            .await
            .ok()?;
        Some((
            namespace.to_owned(),
            offload(Vec::from_iter(autoscalers.iter().map(|it| it.as_str().len())), move || {
                autoscalers.iter().filter_map(|it| scale_target(&it.parsed())).collect()
            })
            .await,
        ))
    };
    concurrently(namespaces.into_iter().map(list)).await.into_iter().flatten().collect()
}
