//! An argument of the form KIND/NAME, and the object that it names.

use std::str::FromStr;

use keelson_api::inventory::Key;

use super::{error::CliError, waiter::AwaitedObject};
use crate::{
    bundle::set_id::SetId,
    cluster::{Cluster, discovery::Discovery},
};

#[derive(Clone)]
pub struct ObjectArg {
    kind: String,
    name: String,
}

impl ObjectArg {
    /// `set/NAME`. A custom kind of that name needs its group.
    pub fn as_set(&self, namespace: &str) -> Option<SetId> {
        ["set", "sets"].contains(&self.kind.as_str()).then(|| SetId {
            is_bundle: false,
            namespace: namespace.into(),
            name: self.name.clone(),
        })
    }
}

impl FromStr for ObjectArg {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parts =
            text.split_once('/').filter(|(kind, name)| !kind.is_empty() && !name.is_empty() && !name.contains('/'));
        parts
            .map(|(kind, name)| Self { kind: kind.into(), name: name.into() })
            .ok_or("write it as KIND/NAME, such as deploy/web")
    }
}

pub async fn find(
    cluster: &Cluster,
    discovery: &Discovery,
    namespace: &str,
    reference: &ObjectArg,
) -> Result<AwaitedObject, CliError> {
    let kind = discovery.resolve(&reference.kind).map_err(|error| CliError::Failed(error.to_string()))?;
    let watch = kind.within(namespace).named(&reference.name);
    let key = Key {
        group: kind.all.group.clone(),
        kind: kind.name.clone(),
        namespace: watch.namespace.clone().unwrap_or_default(),
        name: reference.name.clone(),
    };
    let object = cluster
        .get(&watch)
        .await?
        .ok_or_else(|| CliError::Failed(format!("{key} was not found; check the name and -n")))?;
    Ok(AwaitedObject { key, kind: kind.clone(), watch, object: Some(object) })
}
