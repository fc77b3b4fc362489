//! Takes over the fields of whatever deployed an object before, so that one which leaves the manifest goes. Pure.

use serde_json::{Value, json};

use super::{desired::LAST_APPLIED, managed_fields};
use crate::json::text;

/// What a tool that is also a controller holds on its own kinds. It is no part of a deployment.
const CONTROLLERS_FIELDS: [&str; 4] =
    ["/f:status", "/f:operation", "/f:metadata/f:finalizers", "/f:metadata/f:ownerReferences"];

/// The field managers whose fields become the set's.
#[derive(Clone, Debug)]
pub struct Managers {
    pub own: String,
    /// That of the set which the object is taken from.
    pub taken_from: Option<String>,
}

/// `kubectl edit`, `patch`, `create` and `rollout restart` are none: what they set was never in a manifest that was applied.
fn is_deployer(entry: &Value) -> bool {
    match text(&entry["manager"]).to_lowercase().as_str() {
        "kubectl" | "kustomize-controller" if entry["operation"] == "Apply" => true,
        "kubectl-client-side-apply" | "kubectl-last-applied" | "helm" | "helm-controller" => true,
        "argocd-controller" | "argocd-application-controller" => true,
        name => name.starts_with("terraform-provider-helm") || (is_client_side_apply(entry) && name != "kubectl-edit"),
    }
}

fn is_client_side_apply(entry: &Value) -> bool {
    entry["fieldsV1"]["f:metadata"]["f:annotations"][format!("f:{LAST_APPLIED}")].is_object()
}

impl Managers {
    /// The managed fields once the set has taken over. `None` if there is nothing to take.
    pub fn after_takeover(&self, object: &Value) -> Option<Vec<Value>> {
        let owned = managed_fields::owned(object, &self.own);
        // Once the set has the object, a tool that sets only other fields is adding to it, and did not deploy it.
        let has_deployed = |entry: &Value| {
            owned.is_null() || is_client_side_apply(entry) || managed_fields::overlap(owned, &entry["fieldsV1"])
        };
        let is_taken = |entry: &Value| {
            let is_named =
                [Some(&self.own), self.taken_from.as_ref()].into_iter().flatten().any(|name| entry["manager"] == *name);
            entry["subresource"].is_null() && (is_named || (is_deployer(entry) && has_deployed(entry)))
        };
        let is_own_apply = |entry: &Value| entry["manager"] == self.own && entry["operation"] == "Apply";
        if managed_fields::managers(object).all(|entry| is_own_apply(entry) || !is_taken(entry)) {
            return None;
        }
        let (mut own, mut entries, mut has_taken) = (Value::Null, Vec::new(), false);
        for mut entry in managed_fields::managers(object).cloned() {
            if !is_taken(&entry) {
                entries.push(entry);
                continue;
            }
            let left = if entry["operation"] == "Update" && entry["manager"] != self.own {
                split_off_controllers_fields(&mut entry["fieldsV1"])
            } else {
                Value::Null
            };
            has_taken |= !is_own_apply(&entry) && entry["fieldsV1"] != json!({});
            if own.is_null() {
                own = entry.clone();
            }
            json_patch::merge(&mut own["fieldsV1"], &entry["fieldsV1"]);
            entry["fieldsV1"] = left;
            entries.extend(entry["fieldsV1"].is_object().then_some(entry));
        }
        (own["manager"], own["operation"]) = (self.own.as_str().into(), "Apply".into());
        entries.push(own);
        has_taken.then_some(entries)
    }
}

fn split_off_controllers_fields(fields: &mut Value) -> Value {
    let mut left = Value::Null;
    for (parent, key) in CONTROLLERS_FIELDS.iter().filter_map(|pointer| pointer.rsplit_once('/')) {
        if let Some(part) = fields.pointer_mut(parent).and_then(|parent| parent.as_object_mut()?.remove(key)) {
            parent.split('/').skip(1).fold(&mut left, |node, key| &mut node[key])[key] = part;
        }
    }
    if let Some(fields) = fields.as_object_mut() {
        fields.retain(|key, part| key != "f:metadata" || *part != json!({}));
    }
    left
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(manager: &str, operation: &str, fields: Value) -> Value {
        json!({"manager": manager, "operation": operation, "fieldsV1": fields})
    }

    fn data(keys: &str) -> Value {
        json!({"f:data": Value::from_iter(keys.chars().map(|key| (format!("f:{key}"), json!({}))))})
    }

    fn takeover(entries: &[Value]) -> Option<Vec<Value>> {
        Managers { own: "own".into(), taken_from: None }
            .after_takeover(&json!({"metadata": {"managedFields": entries}}))
    }

    #[test]
    fn deployers_fields_are_taken_and_controllers_and_people_keep_theirs() {
        let (edit, finalizer) =
            (entry("kubectl-edit", "Update", data("c")), json!({"f:metadata": {"f:finalizers": {".": {}}}}));
        let controller = entry("helm-controller", "Update", finalizer);
        let before = [
            entry("helm", "Update", data("a")),
            entry("kubectl", "Apply", data("b")),
            edit.clone(),
            controller.clone(),
        ];
        let after = takeover(&before).unwrap();
        assert_eq!(after, [edit, controller, entry("own", "Apply", data("ab"))]);
        assert_eq!(takeover(&after), None);
    }

    #[test]
    fn after_adoption_only_a_tool_that_shares_fields_is_taken_over() {
        let own = entry("own", "Apply", data("a"));
        assert_eq!(takeover(&[own.clone(), entry("kubectl", "Apply", data("b"))]), None);
        assert_eq!(
            takeover(&[own, entry("kubectl", "Apply", data("ab"))]),
            Some(vec![entry("own", "Apply", data("ab"))])
        );
    }
}
