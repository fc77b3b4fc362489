//! A watched object, with only what readiness and drift detection need.

use std::collections::BTreeMap;

use kube::api::ObjectMeta;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, value::RawValue};

use crate::{
    bundle::{desired::LAST_APPLIED, managed_fields, set_id::SetId},
    cluster::cache::{Cached, Raw, Unreadable},
    json::JsonText,
    manifest,
};

/// A longer field is kept as the API server sent it. Parsed, it could take a hundred times its size.
const LONGEST_PARSED_FIELD: usize = 64 << 10;
/// The most that serde_json parses.
const DEEPEST: usize = 127;
/// The struct, its short strings, and its entry in a cache.
const FIXED_BYTES: usize = 1536;

type Fields<'a> = BTreeMap<String, &'a RawValue>;

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::ConfigMap)]
pub struct WatchedObject {
    pub metadata: ObjectMeta,
    /// Of the fields that its owning set has.
    pub fingerprint: String,
    pub owner: Option<String>,
    pub has_set_label: bool,
    /// A Job with a TTL that has been deleted. It is kept as it was then.
    pub is_gone: bool,
    expires: bool,
    body: JsonText,
}

impl WatchedObject {
    pub fn of(mut object: Value) -> Self {
        let owner = SetId::owning(&object);
        let fingerprint =
            owner.as_ref().map(|owner| managed_fields::fingerprint(&object, &owner.manager())).unwrap_or_default();
        let text = |field: &str| object["metadata"][field].as_str().map(String::from);
        let (name, namespace, uid, resource_version) =
            (text("name"), text("namespace"), text("uid"), text("resourceVersion"));
        object["metadata"]["managedFields"].take();
        object["metadata"]["annotations"].get_mut(LAST_APPLIED).map(Value::take);
        let expires = object["spec"]["ttlSecondsAfterFinished"].is_number() && object["spec"]["template"].is_object();
        // The deletion is not such a Job's verdict; how it ended is.
        let is_gone = expires && object["metadata"]["deletionTimestamp"].take().is_string();
        Self {
            metadata: ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() },
            fingerprint,
            owner: owner.map(|owner| owner.to_string()),
            has_set_label: object["metadata"]["labels"][keelson_api::marks::SET].is_string(),
            is_gone,
            expires,
            body: JsonText::of(&object),
        }
    }

    pub fn object(&self) -> Value {
        self.body.parsed()
    }

    pub fn text(&self) -> &JsonText {
        &self.body
    }

    /// The same as [`Self::of`], but long fields are not parsed.
    pub fn of_text(text: &str) -> serde_json::Result<Self> {
        if text.len() <= LONGEST_PARSED_FIELD {
            return serde_json::from_str(text).map(Self::of);
        }
        let (short, long): (Fields, Fields) = serde_json::from_str::<Fields>(text)?
            .into_iter()
            .partition(|(name, value)| name == "metadata" || value.get().len() <= LONGEST_PARSED_FIELD);
        let mut outline = serde_json::Map::new();
        for (name, value) in short {
            outline.insert(name, serde_json::from_str(value.get())?);
        }
        outline.extend(long.get("spec").map(|spec| ("spec".into(), expiry_fields(spec))));
        let watched = Self::of(outline.into());
        let mut fields: Fields = serde_json::from_str(watched.body.as_str())?;
        fields.extend(long);
        let body = serde_json::from_str(&serde_json::to_string(&fields)?)?;
        Ok(Self { body, ..watched })
    }
}

/// As much of a spec as tells whether the object expires.
fn expiry_fields(spec: &RawValue) -> Value {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Expiring {
        ttl_seconds_after_finished: f64,
        #[serde(rename = "template")]
        _template: IgnoredAny,
    }
    serde_json::from_str::<Expiring>(spec.get()).map_or(
        Value::Null,
        |spec| serde_json::json!({"ttlSecondsAfterFinished": spec.ttl_seconds_after_finished, "template": {}}),
    )
}

impl PartialEq for WatchedObject {
    fn eq(&self, other: &Self) -> bool {
        // The owner, and whether it expires, follow from the body.
        (&self.metadata, &self.fingerprint, self.is_gone, self.body.as_str())
            == (&other.metadata, &other.fingerprint, other.is_gone, other.body.as_str())
    }
}

impl Cached for WatchedObject {
    fn from_raw(raw: &Raw) -> Result<Self, Unreadable> {
        let too_deep = || {
            (manifest::depth(raw.text()) > DEEPEST)
                .then(|| raw.unreadable(format_args!("it nests deeper than {DEEPEST} levels")))
        };
        if raw.text().len() > LONGEST_PARSED_FIELD
            && let Some(unreadable) = too_deep()
        {
            return Err(unreadable);
        }
        Self::of_text(raw.text()).map_err(|error| too_deep().unwrap_or_else(|| raw.unreadable(error)))
    }

    fn held_bytes(&self) -> usize {
        FIXED_BYTES + self.body.as_str().len() + self.owner.as_ref().map_or(0, String::len)
    }

    fn remains(self) -> Option<Self> {
        self.expires.then_some(Self { is_gone: true, ..self })
    }
}

#[cfg(test)]
mod tests {
    use keelson_api::marks;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::testing::seeded() })]

        #[test]
        fn a_long_object_is_held_as_if_it_had_been_parsed(
            status in crate::testing::any_json(),
            long_field in "spec|status|metadata|data",
            ttl in proptest::option::of(0..9),
        ) {
            let ours = json!({"manager": "keelson/set/a/b", "operation": "Apply", "fieldsV1": {"f:spec": {}}});
            let mut object = json!({
                "metadata": {"name": "n", "deletionTimestamp": "t", "managedFields": [ours], "annotations": {marks::OWNER: "set/a/b"}},
                "spec": {"ttlSecondsAfterFinished": ttl, "template": {}},
                "status": {"any": status},
            });
            object[long_field]["long"] = "a".repeat(LONGEST_PARSED_FIELD).into();
            let (read, parsed) = (WatchedObject::of_text(&object.to_string()).unwrap(), WatchedObject::of(object));
            prop_assert!(read == parsed && (read.expires, read.owner) == (parsed.expires, parsed.owner));
        }
    }
}
