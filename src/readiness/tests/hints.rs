use super::*;
use crate::readiness::hints::{StatusSchema, from_columns};

fn schema(root: &str) -> StatusSchema {
    let body = format!("spec: {{versions: [{{name: v1, schema: {{openAPIV3Schema: {{type: object, {root}}}}}}}]}}");
    StatusSchema::of(&object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &body), "v1").unwrap()
}

fn with_status(fields: &str) -> StatusSchema {
    schema(&format!("properties: {{status: {{type: object, properties: {{{fields}}}}}}}"))
}

#[test]
fn the_worst_status_column_decides() {
    for (row, state) in [
        (json!({"Synced": "True", "Ready": null}), Some(Progressing)),
        (json!({"Synced": "True", "Ready": "True"}), Some(Ready)),
        (json!({"Synced": "True"}), Some(Ready)),
        (json!({"Ready": "1/3"}), Some(Progressing)),
        (json!({"Ready": true, "Status": "Broken"}), Some(Failed)),
        (json!({"Health": "HEALTH_OK", "Name": "failed"}), Some(Ready)),
        (json!({"Phase": "Created"}), None),
        (json!({"TLS Ready": "True"}), None),
        (json!({"State": 1, "Ready": 0}), None),
    ] {
        let cells = Vec::from_iter(row.as_object().unwrap().clone());
        assert_eq!(from_columns(&json!({"kind": "Widget"}), &cells).map(|verdict| verdict.state), state, "{row}");
    }
}

#[test]
fn a_schema_says_whether_a_status_will_come() {
    assert_eq!(schema("properties: {spec: {}}").hint(), StatusHint::Impossible);
    assert_eq!(with_status("").hint(), StatusHint::Impossible);
    assert_eq!(schema("x-kubernetes-preserve-unknown-fields: true").hint(), StatusHint::Declared);
    assert_eq!(with_status("conditions: {}").hint(), StatusHint::Declared);
    assert_eq!(with_status("phase: {}").hint(), StatusHint::Shown);
}

#[test]
fn a_schema_says_whether_anything_can_follow() {
    let settles = |fields, status: Value| with_status(fields).settle(&json!({"status": status})).is_some();
    assert!(settles("phase: {enum: [Pending, Created, Failed]}", json!({"phase": "Created"})));
    assert!(settles("observedGeneration: {}, remoteID: {}", json!({"remoteID": "a"})));
    for fields in ["phase: {enum: [Created, Running]}", "phase: {enum: [Created, Aloft]}", "phase: {}"] {
        assert!(!settles(fields, json!({"phase": "Created"})), "{fields}");
    }
}
