//! Generates `crds/` and the field reference from the types, and fails when the committed files differ.

use std::{fs, path::Path};

use keelson_api::{
    AdmissionStep, Bundle, CloudProvider, NodeAgent, NodePower, NodeReboot, NodeUpgrade, ReadinessRule, RebootLedger,
    RebootPolicy,
};
use kube::CustomResourceExt;
use serde_json::{Value, json};

use crate::json::{items, text};

fn definitions() -> Vec<Value> {
    let crds = [
        RebootPolicy::crd(),
        NodeReboot::crd(),
        NodeUpgrade::crd(),
        NodePower::crd(),
        NodeAgent::crd(),
        RebootLedger::crd(),
        ReadinessRule::crd(),
        Bundle::crd(),
        AdmissionStep::crd(),
        CloudProvider::crd(),
    ];
    crds.iter().map(|crd| finish(json!(crd))).collect()
}

fn finish(mut crd: Value) -> Value {
    let root = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    // A spec whose fields are all optional may be left out.
    if root["properties"]["spec"].get("required").is_none() {
        root.as_object_mut().unwrap().remove("required");
        root["properties"]["spec"]["default"] = json!({});
    }
    // Defaults belong to what people write. In a status they would invent answers.
    if let Some(status) = root["properties"].get_mut("status") {
        walk(status, &mut |schema| drop(schema.as_object_mut().unwrap().remove("default")));
    }
    walk(root, &mut |schema| {
        let schema = schema.as_object_mut().unwrap();
        schema.remove("nullable");
        // The API server reads bounds as floats, but people read integers.
        for bound in ["minimum", "maximum"] {
            if let Some(number) = schema.get(bound).and_then(Value::as_f64) {
                schema.insert(bound.into(), json!(number as i64));
            }
        }
    });
    crd
}

fn walk(schema: &mut Value, visit: &mut dyn FnMut(&mut Value)) {
    visit(schema);
    for (key, child) in schema.as_object_mut().unwrap() {
        match (key.as_str(), child) {
            ("properties", Value::Object(fields)) => fields.values_mut().for_each(|field| walk(field, visit)),
            ("items" | "additionalProperties", child @ Value::Object(_)) => walk(child, visit),
            _ => {}
        }
    }
}

fn reference(crd: &Value) -> String {
    let root = &crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    let (kind, scope) = (text(&crd["spec"]["names"]["kind"]), text(&crd["spec"]["scope"]));
    let table = format!("| Field | Type | Default | Meaning |\n|---|---|---|---|\n{}", rows("", root));
    format!("\n## {kind}\n\n{} Scope: {scope}.\n\n{table}", text(&root["description"]))
}

fn rows(prefix: &str, schema: &Value) -> String {
    let row = |(name, field): (&String, &Value)| {
        let (inner, list) = field.get("items").map_or((field, ""), |item| (item, "[]"));
        let is_selector = inner["properties"].get("matchLabels").is_some();
        let kind = match items(&inner["enum"]) {
            _ if is_selector => "label selector".into(),
            [] => inner["type"].as_str().unwrap_or("number or text").into(),
            words => Vec::from_iter(words.iter().filter_map(Value::as_str)).join(", "),
        };
        let default = match &field["default"] {
            _ if items(&schema["required"]).contains(&json!(name)) => "required".into(),
            Value::Null | Value::Object(_) => String::new(),
            default => format!("`{default}`"),
        };
        // Kubernetes documents its own types, and what only the operator reads back is no interface.
        let is_opaque = is_selector || ["conditions", "turn", "refusals"].contains(&name.as_str());
        let below = if is_opaque {
            String::new()
        } else {
            rows(&format!("{prefix}{name}{list}."), inner.get("additionalProperties").unwrap_or(inner))
        };
        let meaning = text(&field["description"]).replace('\n', " ").replace('|', "\\|");
        format!("| `{prefix}{name}{list}` | {kind} | {default} | {meaning} |\n{below}")
    };
    schema["properties"].as_object().into_iter().flatten().map(row).collect()
}

fn check(path: &Path, wanted: &str) {
    if std::env::var_os("KEELSON_WRITE_CRDS").is_some() {
        fs::write(path, wanted).unwrap();
    }
    assert!(fs::read_to_string(path).is_ok_and(|file| file == wanted), "{path:?} is stale: run `make crds`");
}

#[test]
fn committed_crds_match_the_types() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("crds");
    for crd in definitions() {
        let path = folder.join(format!("{}.yaml", crd["spec"]["names"]["plural"].as_str().unwrap()));
        let yaml = format!("# Generated from api/src by `make crds`.\n{}", serde_saphyr::to_string(&crd).unwrap());
        check(&path, &yaml);
    }
    let pages = definitions().into_iter().map(|crd| reference(&crd));
    let head = "# Fields\n\nGenerated from the CRDs by `make crds`. `kubectl explain` shows the same.\n";
    check(&folder.with_file_name("docs/fields.md"), &pages.fold(head.to_owned(), |text, page| text + &page));
    assert_eq!(fs::read_dir(folder).unwrap().count(), definitions().len(), "crds/ holds a file of no type");
}

#[test]
fn every_field_is_described() {
    for mut crd in definitions() {
        walk(&mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"], &mut |schema| {
            for (name, field) in schema["properties"].clone().as_object().into_iter().flatten() {
                assert!(field["description"].is_string(), "{name} has no description");
            }
        });
    }
}
