//! Words the API server's refusal of an object as a sentence about a field, without Go's types. Pure.

use kube::core::{Status, response::StatusCause};
use serde_json::Value;

use crate::{cluster::ApiError, json::JsonText};

/// How the API server words a change that only a new object can have.
const IMMUTABLE: [&str; 6] = [
    "immutable",
    "may not change",
    "may not be changed",
    "cannot change",
    "updates to statefulset spec",
    "cannot be updated",
];

pub fn causes(error: &ApiError) -> &[StatusCause] {
    error
        .status()
        .filter(|status| status.code == 422)
        .and_then(|status| status.details.as_ref())
        .map_or(&[], |details| &details.causes)
}

pub fn is_immutable(error: &ApiError) -> bool {
    causes(error).iter().any(|cause| IMMUTABLE.iter().any(|words| without_dump(&cause.message).contains(words)))
}

/// The object is named already, so a plain refusal needs only the server's reason.
pub fn describe(error: &ApiError, manifest: &JsonText) -> String {
    let Some(Status { message, .. }) = error.status().filter(|_| !error.lacks_right() && error.code() != 401) else {
        return error.to_string();
    };
    let of_field = |cause: &StatusCause| match cause.field.as_str() {
        "" | "<nil>" => without_dump(&cause.message),
        // A value that could not be decoded is quoted in full, and the reason follows it.
        "patch" => {
            wrong_type(&cause.message).unwrap_or_else(|| cause.message.rsplit("\": ").next().unwrap_or_default().into())
        }
        field => format!("{field}: {}", without_dump(&cause.message)),
    };
    match causes(error) {
        [] => schema_errors(message)
            .or_else(|| wrong_type(message))
            .or_else(|| conversion_error(message, manifest))
            .unwrap_or_else(|| message.clone()),
        causes => Vec::from_iter(causes.iter().map(of_field)).join("; "),
    }
}

/// `Invalid value: core.PodSpec{...}: reason` becomes `reason`. A plain value stays, and a diff after the reason goes.
fn without_dump(message: &str) -> String {
    let message = message.lines().next().unwrap_or_default();
    let dump = message.split_once(": ").map(|(_, value)| value).filter(|value| {
        !value.starts_with('"')
            && value.split([' ', ':']).next().is_some_and(|start| start.contains(['{', '(']) || start.starts_with('['))
    });
    let end = dump.and_then(|dump| ["}: ", "): ", "]: "].iter().filter_map(|end| dump.rfind(end)).max());
    dump.zip(end).map_or(message, |(dump, end)| &dump[end + 3..]).into()
}

/// From `failed to create typed patch object (...): .spec.replicas: expected numeric (int or float), got string`.
fn schema_errors(message: &str) -> Option<String> {
    let (_, errors) = message.strip_prefix("failed to create typed patch object")?.split_once("): ")?;
    let sentence = |line: &str| {
        let (field, what) = line.trim().split_once(": ")?;
        Some(match what.strip_prefix("expected ").and_then(|what| what.split([' ', ',']).next()) {
            Some(kind) => format!("{field} {}", must_be(kind)),
            None if what.starts_with("field not declared") => {
                format!("{field} is no field of this kind; check its spelling and its indentation")
            }
            None if let Some(key) = what.strip_prefix("duplicate entries for key ") => {
                format!("{field} has two entries with {key}; keep one")
            }
            None => format!("{field}: {what}"),
        })
    };
    Some(Vec::from_iter(errors.lines().filter_map(sentence)).join("; ")).filter(|text| !text.is_empty())
}

/// From `json: cannot unmarshal number 1.5 into Go struct field DeploymentSpec.spec.replicas of type int32`.
fn wrong_type(message: &str) -> Option<String> {
    let (field, kind) = message.rsplit_once(" into Go struct field ")?.1.split_once(" of type ")?;
    Some(format!("{} {}", field.split_once('.')?.1, must_be(kind)))
}

/// From `failed to convert new object (...) to proper version: ...: cannot convert float64 to int32`, which names no field.
fn conversion_error(message: &str, manifest: &JsonText) -> Option<String> {
    let (_, reason) = message
        .strip_prefix("failed to convert new object")?
        .split_once("unable to convert unstructured")?
        .1
        .split_once(": ")?;
    let is_quantity = |path: &str| {
        [".limits.", ".requests.", ".hard.", ".capacity.", ".sizeLimit"].iter().any(|part| path.contains(part))
    };
    let is_valid_quantity = |text: &str| {
        let units = ["", "n", "u", "m", "k", "M", "G", "T", "P", "E", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
        units.iter().any(|unit| text.strip_suffix(unit).is_some_and(|number| number.parse::<f64>().is_ok()))
    };
    let (field, what) = match reason {
        _ if reason.contains("float64") => {
            (find(&manifest.parsed(), "", &|path, value| value.is_f64() && !is_quantity(path)), must_be("int"))
        }
        _ if reason.contains("quantit") => (
            find(&manifest.parsed(), "", &|path, value| {
                is_quantity(path) && value.as_str().is_some_and(|text| !is_valid_quantity(text))
            }),
            "must be a quantity, such as 500m or 2Gi",
        ),
        _ => (None, ""),
    };
    Some(field.map_or_else(|| reason.into(), |field| format!("{field} {what}")))
}

fn find(value: &Value, path: &str, is_it: &dyn Fn(&str, &Value) -> bool) -> Option<String> {
    match value {
        Value::Object(map) => map.iter().find_map(|(key, child)| find(child, &format!("{path}.{key}"), is_it)),
        Value::Array(list) => {
            list.iter().enumerate().find_map(|(index, child)| find(child, &format!("{path}[{index}]"), is_it))
        }
        _ => is_it(path, value).then(|| path.into()),
    }
}

fn must_be(kind: &str) -> &'static str {
    match kind {
        "string" => "must be text; put the value in quotes",
        "numeric" | "float64" => "must be a number, without quotes",
        "boolean" | "bool" => "must be true or false, without quotes",
        "[]uint8" => "must be base64",
        _ if kind.starts_with("int") => "must be a whole number, and not too large",
        _ if kind == "list" || kind.starts_with("[]") => "must be a list, with a dash before each entry",
        _ => "must be a map of fields; check its indentation",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dumps_go_and_plain_values_stay() {
        for (message, expected) in [
            (
                r#"Invalid value: v1.LabelSelector{MatchLabels:map[string]string{"a":"b"}, M:[]v1.R(nil)}: field is immutable"#,
                "field is immutable",
            ),
            (r#"Invalid value: {"matchLabels":{"a":"b}: "}}: field is immutable"#, "field is immutable"),
            (r#"Invalid value: []string{"None"}: may not change once set"#, "may not change once set"),
            (
                r#"Invalid value: "a{": must be a label (e.g. 'a'): so"#,
                r#"Invalid value: "a{": must be a label (e.g. 'a'): so"#,
            ),
            ("Forbidden: spec is immutable\n  core.Spec{\n- a\n}", "Forbidden: spec is immutable"),
        ] {
            assert_eq!(without_dump(message), expected);
        }
    }

    #[test]
    fn each_schema_error_names_its_field_and_the_fix() {
        let message = "failed to create typed patch object (a/b; /v1, Kind=X): errors:\n  .data.a: expected string, got &value.valueUnstructured{Value:1}\n  .spec.env: duplicate entries for key [name=\"A\"]";
        let expected =
            ".data.a must be text; put the value in quotes; .spec.env has two entries with [name=\"A\"]; keep one";
        assert_eq!(schema_errors(message).unwrap(), expected);
    }
}
