//! Checks a body against Microsoft's schema, made strict: as published, it lets a misspelt key pass.

use std::{collections::BTreeMap, sync::LazyLock};

use serde_json::{Value, json};

use super::network::Address;

const KINDS: [&str; 5] = [
    "loadBalancers",
    "loadBalancers_backendAddressPools",
    "publicIPAddresses",
    "networkSecurityGroups",
    "networkSecurityGroups_securityRules",
];

type Compiled = (boon::Schemas, BTreeMap<&'static str, boon::SchemaIndex>);

/// `None` without the public data, and then no body is checked. The ignored test `a_misspelt_key_fails_the_strict_schema`
/// fails in that case, so a run of all tests cannot pass without the check.
static SCHEMAS: LazyLock<Option<Compiled>> = LazyLock::new(|| {
    let file = crate::find_outside_data("azure/schema/Microsoft.Network.NRP.2025-05-01.json")?;
    let mut schema: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    tighten(&mut schema);
    schema.as_object_mut().unwrap().remove("id");
    let (mut compiler, mut schemas) = (boon::Compiler::new(), boon::Schemas::new());
    compiler.add_resource("urn:network", schema).unwrap();
    let compiled = KINDS.map(|kind| {
        (kind, compiler.compile(&format!("urn:network#/resourceDefinitions/{kind}"), &mut schemas).unwrap())
    });
    Some((schemas, compiled.into()))
});

fn tighten(schema: &mut Value) {
    // The one remote reference is to template expressions, which a call never holds.
    if schema["$ref"].as_str().is_some_and(|reference| reference.starts_with("http")) {
        *schema = json!({"not": {}});
    }
    if schema["type"] == "object"
        && schema["properties"].as_object().is_some_and(|fields| !fields.is_empty())
        && schema["additionalProperties"].is_null()
    {
        schema["additionalProperties"] = json!(false);
    }
    match schema {
        Value::Object(fields) => fields.values_mut().for_each(tighten),
        Value::Array(values) => values.iter_mut().for_each(tighten),
        _ => {}
    }
}

pub fn check(address: &Address, body: &str) -> Result<(), String> {
    let mut body: Value = serde_json::from_str(body).map_err(|error| error.to_string())?;
    let Some((schemas, kinds)) = &*SCHEMAS else { return Ok(()) };
    body["name"] = json!(address.name);
    body["type"] = json!(format!("Microsoft.Network/{}", address.kind_path()));
    body["apiVersion"] = json!("2025-05-01");
    schemas.validate(&body, kinds[address.kind_path().replace('/', "_").as_str()]).map_err(|error| format!("{error:#}"))
}
