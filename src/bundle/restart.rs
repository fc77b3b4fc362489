//! `keelson.dev/restart-on-change`: gives a workload a digest of the set's configuration that it uses.

use std::collections::BTreeMap;

use keelson_api::marks;

use super::{desired::Desired, live_object::LiveObject, set_id::digest};

/// `new_salt` is for a Secret that has none yet. Whoever may view a workload sees the digest, and may not see the Secret.
pub fn add_digests(objects: &mut [(&mut Desired, Option<&LiveObject>)], new_salt: &str) {
    let mut used = BTreeMap::new();
    for (workload, _) in objects.iter() {
        used.extend(
            workload
                .restarts_with
                .iter()
                .map(|(kind, name)| ((workload.key.namespace.clone(), kind.to_string(), name.clone()), String::new())),
        );
    }
    for (desired, live) in
        objects.iter_mut().filter(|(desired, _)| desired.key.group.is_empty() && desired.ordering.hook.is_none())
    {
        let Some(of_values) =
            used.get_mut(&(desired.key.namespace.clone(), desired.key.kind.clone(), desired.key.name.clone()))
        else {
            continue;
        };
        if desired.is("", "Secret") {
            desired.salt = Some(live.and_then(|live| live.annotation(marks::SALT)).unwrap_or(new_salt).into());
        }
        // A chart's version label changes with every release, and is no reason to restart.
        *of_values = digest(&format!("{}{}", desired.salt.as_deref().unwrap_or_default(), desired.values_digest));
    }
    for (workload, _) in objects.iter_mut().filter(|(desired, _)| !desired.restarts_with.is_empty()) {
        let of_values = |(kind, name): &(&str, String)| {
            used[&(workload.key.namespace.clone(), kind.to_string(), name.clone())].as_str()
        };
        let all = digest(&String::from_iter(workload.restarts_with.iter().map(of_values)));
        (workload.digest, workload.config_digest) = (digest(&format!("{}{all}", workload.digest)), Some(all));
    }
}
