//! The HTTP request for one call to the API server. Pure.

use http::header::{CONTENT_TYPE, HeaderValue};
use kube::{
    api::{DeleteParams, GetParams, ListParams, LogParams, Patch, PatchParams, PostParams},
    core::request,
};
use serde_json::Value;

use super::resource_ref::ResourceRef;
use crate::json::JsonText;

pub const MANAGER: &str = "keelson";

pub enum ApiCall<'a> {
    Get,
    /// The selectors come from the target.
    List(ListParams),
    Create(&'a Value),
    /// A dry run of a create.
    TryCreate(&'a JsonText),
    Apply(PatchParams, &'a JsonText),
    /// A merge patch with parameters of the caller's.
    MergeWith(PatchParams, &'a JsonText),
    Merge(&'a Value),
    JsonPatch(&'a Value),
    StrategicMerge(&'a Value),
    Delete(DeleteParams),
    /// The target is a pod.
    Log(LogParams),
}

impl ApiCall<'_> {
    /// As RBAC spells it.
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Get | Self::Log(_) => "get",
            Self::List(_) => "list",
            Self::Create(_) | Self::TryCreate(_) => "create",
            Self::Apply(..) | Self::MergeWith(..) | Self::Merge(_) | Self::JsonPatch(_) | Self::StrategicMerge(_) => {
                "patch"
            }
            Self::Delete(_) => "delete",
        }
    }

    pub fn to(self, target: &ResourceRef) -> Result<http::Request<Vec<u8>>, request::Error> {
        let (collection, name) = (request::Request::new(target.collection_path()), target.name.as_deref());
        let name = name.unwrap_or_default();
        let field_manager = Some(MANAGER.to_owned());
        let patch = |params: &PatchParams, patch: Patch<&JsonText>| match target.subresource {
            Some(subresource) => collection.patch_subresource(subresource, name, params, &patch),
            None => collection.patch(name, params, &patch),
        };
        match self {
            Self::Get => match target.subresource {
                Some(subresource) => collection.get_subresource(subresource, name),
                None => collection.get(name, &GetParams::default()),
            },
            Self::List(params) => collection.list(&ListParams {
                label_selector: target.labels.clone(),
                field_selector: target.fields.clone(),
                ..params
            }),
            Self::Create(body) => {
                let (params, body) = (PostParams { field_manager, dry_run: false }, body.to_string().into_bytes());
                match target.subresource {
                    Some(subresource) => collection.create_subresource(subresource, name, &params, body),
                    None => collection.create(&params, body),
                }
            }
            Self::Apply(params, body) => Ok(patch(&params, Patch::Apply(body))?.map(escape_for_yaml)),
            Self::TryCreate(body) => {
                collection.create(&PostParams { field_manager, dry_run: true }, body.as_str().into())
            }
            Self::MergeWith(params, body) => patch(&params, Patch::Merge(body)),
            Self::Merge(body) => {
                patch(&PatchParams { field_manager, ..PatchParams::default() }, Patch::Merge(&JsonText::of(body)))
            }
            Self::JsonPatch(body) => {
                let mut request = Self::Merge(body).to(target)?;
                request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json-patch+json"));
                Ok(request)
            }
            Self::StrategicMerge(body) => {
                patch(&PatchParams { field_manager, ..PatchParams::default() }, Patch::Strategic(&JsonText::of(body)))
            }
            Self::Delete(params) => collection.delete(name, &params),
            Self::Log(params) => collection.logs(name, &params),
        }
    }
}

/// The server reads an apply as YAML, which refuses or folds some characters that JSON lets stand.
fn escape_for_yaml(json: Vec<u8>) -> Vec<u8> {
    let is_special =
        |c: char| matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    let text = String::from_utf8_lossy(&json);
    if !text.contains(is_special) {
        return json;
    }
    let escape = |c| if is_special(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    text.chars().map(escape).collect::<String>().into_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_selectors_stay_text_in_urls() {
        let url = |call: ApiCall, target: ResourceRef| call.to(&target).ok().map(|request| request.uri().to_string());
        let pods = || ResourceRef::new("v1", "pods");
        assert_eq!(url(ApiCall::Get, pods().within("shop").named("a/status")), None);
        assert_eq!(
            url(ApiCall::Get, pods().within("a/b").named("c?d#e")).unwrap(),
            "/api/v1/namespaces/a%2Fb/pods/c%3Fd%23e"
        );
        assert_eq!(
            url(ApiCall::List(ListParams::default().limit(5)), pods().with_field("spec.nodeName", "a,b=c")).unwrap(),
            "/api/v1/pods?&fieldSelector=spec.nodeName%3Da%5C%2Cb%5C%3Dc&limit=5"
        );
    }
}
