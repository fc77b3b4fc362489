//! The simulator, compared with what Azure really answered and with Microsoft's own client.

use std::collections::BTreeSet;

use keelson_testbed::{
    azure::{Call, Cloud},
    outside_data, repository,
};

use crate::support::*;

/// The paths of a body's fields. The default security rules are not simulated.
fn shape(value: &Value, path: &str) -> BTreeSet<String> {
    match value {
        _ if path.ends_with("defaultSecurityRules") || path.ends_with("details") => BTreeSet::from([path.into()]),
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, value)| shape(value, &format!("{path}/{key}"))).collect()
        }
        Value::Array(values) => values.iter().flat_map(|value| shape(value, path)).chain([path.into()]).collect(),
        _ => BTreeSet::from([path.into()]),
    }
}

#[test]
#[ignore = "needs the public data in ../shared/data"]
fn the_recorded_calls_get_replies_like_the_recorded_ones() {
    let folder = outside_data("azure/recordings");
    for exchanges in azure::recordings(&folder) {
        let (mut cloud, mut operation) = (Cloud::new(""), String::new());
        // Some recorded bodies echo read-only fields, which Azure let pass and the strict schema does not.
        (cloud.checks_schema, cloud.operation_time) = (false, std::time::Duration::ZERO);
        cloud.add_group(text(&exchanges[0]["request"]["url"]).split('/').nth(6).unwrap());
        for exchange in exchanges {
            let (request, recorded) = (&exchange["request"], &exchange["response"]);
            let url = text(&request["url"]).trim_start_matches("https://management.azure.com");
            let mut call = Call::new(
                text(&request["method"]),
                if url.contains("/operations/") { &operation } else { url },
                &request["body"],
            );
            call.headers.insert("authorization".into(), format!("Bearer {}", cloud.give_token()));
            call.headers.extend(request["headers"]["if-match"].as_str().map(|etag| ("if-match".into(), etag.into())));
            let reply = cloud.answer(call);
            operation = reply.header("azure-asyncoperation").map_or(operation, Into::into);

            let context = format!("{} {url}", request["method"]);
            assert_eq!(reply.status, recorded["status"], "{context}");
            for header in ["azure-asyncoperation", "location"] {
                assert_eq!(
                    reply.header(header).is_some(),
                    recorded["headers"][header].is_string(),
                    "{header} of {context}"
                );
            }
            assert_eq!(shape(&reply.json(), ""), shape(&recorded["body"], ""), "{context}");
            for field in ["/status", "/error/code", "/error/details/0/code", "/properties/provisioningState"] {
                assert_eq!(reply.json().pointer(field), recorded["body"].pointer(field), "{field} of {context}");
            }
        }
    }
}

#[test]
#[ignore = "needs the public data in ../shared/data"]
fn a_misspelt_key_fails_the_strict_schema() {
    outside_data("azure/schema");
    let mut cloud = Cloud::new("");
    cloud.add_group(azure::GROUP);
    for (key, status) in [("idleTimeoutInMinutes", 201), ("idleTimeoutinMinutes", 400)] {
        let url = azure::id(&format!("publicIPAddresses/{status}?api-version=2025-05-01"));
        let mut call = Call::new("PUT", &url, &json!({"location": "westeurope", "properties": {key: 4}}));
        call.headers.insert("authorization".into(), format!("Bearer {}", cloud.give_token()));
        assert_eq!(cloud.answer(call).status, status);
    }
}

#[tokio::test]
#[ignore = "needs KEELSON_TEST_PYTHON to name a Python with azure-mgmt-network"]
async fn microsofts_python_client_creates_lists_and_deletes() {
    let python = std::env::var_os("KEELSON_TEST_PYTHON").expect("KEELSON_TEST_PYTHON to name a Python");
    let processes = keelson_testbed::process::ProcessGroup::new().unwrap();
    let azure = Azure::start(Some(processes.folder())).await;
    let token = {
        let mut cloud = azure.cloud();
        cloud.page_size = 1;
        cloud.taken_labels.insert("taken".into());
        cloud.give_token()
    };
    let mut command = tokio::process::Command::new(python);
    command
        .env_clear()
        .arg(repository().join("tests/azure_client.py"))
        .args([&azure.url, &token])
        .arg(azure.authority.as_ref().unwrap());
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    assert_eq!(
        (resource_counts(&azure), azure.calls(|call| call.method == "DELETE" && call.status == 202).len()),
        ([0, 0, 0], 3)
    );
}
