//! What ARM's replies say about a long-running operation. Pure.

use super::{
    refusal::field,
    resource::{Provisioning, provisioning},
};
use crate::{cluster::http::Reply, json::text};

/// How to learn the end of an operation.
#[derive(Clone, Debug, PartialEq)]
pub enum Watch {
    /// It answers 200 whatever the outcome, which is in `status`.
    Status(String),
    /// It answers 202 until it gives the real result.
    Location(String),
    /// The resource's own `provisioningState`.
    Resource,
}

#[derive(Debug, PartialEq)]
pub enum Progress {
    Running,
    Succeeded,
    /// The reply holds the cause.
    Failed,
    /// The poll itself failed, which says nothing about the operation.
    Unknown,
}

/// `None` if the write is complete. A 200, and even `Succeeded` in the body, does not mean that it is.
pub fn watch_for(accepted: &Reply) -> Option<Watch> {
    let by_status = accepted.header("azure-asyncoperation").map(|url| Watch::Status(url.into()));
    let by_location =
        accepted.header("location").filter(|_| accepted.status == 202).map(|url| Watch::Location(url.into()));
    let is_unfinished = accepted.status == 202 || provisioning(&accepted.json()) != Provisioning::Done;
    by_status.or(by_location).or(is_unfinished.then_some(Watch::Resource))
}

pub fn progress(watch: &Watch, is_deletion: bool, poll: &Reply) -> Progress {
    let body = poll.json();
    match (watch, poll.status) {
        (Watch::Status(_), 200..300) => match text(field(&body, "status")).to_lowercase().as_str() {
            "succeeded" => Progress::Succeeded,
            "failed" | "canceled" => Progress::Failed,
            "" => Progress::Unknown,
            _ => Progress::Running,
        },
        (Watch::Status(_), _) | (_, 401 | 408 | 429 | 500..) => Progress::Unknown,
        (_, 202) => Progress::Running,
        (_, 404) if is_deletion => Progress::Succeeded,
        (Watch::Location(_), 200..300) => Progress::Succeeded,
        (Watch::Location(_), _) => Progress::Failed,
        (Watch::Resource, 200..300) => match provisioning(&body) {
            Provisioning::Failed => Progress::Failed,
            Provisioning::Done if !is_deletion => Progress::Succeeded,
            _ => Progress::Running,
        },
        (Watch::Resource, _) => Progress::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::{super::refusal, *};
    use crate::json::items;

    fn reply(status: u16, body: &str) -> Reply {
        Reply { status, body: body.into(), ..Reply::default() }
    }

    #[test]
    fn only_a_final_word_ends_an_operation() {
        let (status, location) = (Watch::Status(String::new()), Watch::Location(String::new()));
        for (watch, poll, expected) in [
            (&status, reply(200, r#"{"status": "Provisioning"}"#), Progress::Running),
            (&status, reply(200, r#"{"Status": "canceled"}"#), Progress::Failed),
            (&status, reply(200, "<html>"), Progress::Unknown),
            (&status, reply(404, ""), Progress::Unknown),
            (&location, reply(202, ""), Progress::Running),
            (&location, reply(400, ""), Progress::Failed),
            (&location, reply(503, ""), Progress::Unknown),
            (&Watch::Resource, reply(200, r#"{"properties": {"provisioningState": "Updating"}}"#), Progress::Running),
            (&Watch::Resource, reply(200, r#"{"properties": {}}"#), Progress::Succeeded),
        ] {
            assert_eq!(progress(watch, false, &poll), expected, "{watch:?} {}", poll.status);
        }
    }

    #[test]
    fn every_recorded_reply_is_understood() {
        let Some(folder) = keelson_testbed::outside_data("azure/recordings") else { return };
        let exchanges = keelson_testbed::azure::recordings(&folder).concat();
        assert_eq!(exchanges.len(), 60);
        for exchange in exchanges {
            let (request, response) = (&exchange["request"], &exchange["response"]);
            let body = Some(&response["body"]).filter(|body| !body.is_null()).map(Value::to_string);
            let mut reply = reply(response["status"].as_u64().unwrap() as u16, &body.unwrap_or_default());
            let headers = response["headers"].as_object().unwrap().iter();
            reply.headers = headers.map(|(key, value)| (key.parse().unwrap(), text(value).parse().unwrap())).collect();
            if !reply.is_success() {
                let (fault, error) = (refusal::fault("Call", &reply), &response["body"]["error"]);
                assert_eq!(fault.code, items(&error["details"]).first().unwrap_or(error)["code"]);
            } else if request["method"] != "GET" {
                assert!(
                    matches!(watch_for(&reply), Some(Watch::Status(url)) if url.contains("/operations/")),
                    "{request}"
                );
            } else if text(&request["url"]).contains("/operations/") {
                assert_eq!(progress(&Watch::Status(String::new()), false, &reply), Progress::Succeeded);
            } else {
                let body = reply.json();
                let resource = items(&body["value"]).first().unwrap_or(&body);
                assert!(provisioning(resource) == Provisioning::Done && resource["etag"].is_string(), "{request}");
            }
        }
    }

    #[test]
    fn fuzz_replies_of_the_resource_manager() {
        let inner = serde_json::json!({"code": "Quota", "message": r#"{"error": {"code": "A", "message": "b"}}"#});
        let sample = serde_json::json!({
            "status": "Failed", "properties": {"provisioningState": "Updating"}, "error_description": "AADSTS1: no",
            "error": {"code": "Outer", "message": "See", "details": [inner], "innererror": inner},
        });
        crate::fuzz::Fuzzer::run(&[include_str!("refusal.rs"), include_str!("operation.rs")], |fuzzer| {
            let body = fuzzer.json(&sample).to_string();
            let body = if fuzzer.rng.u8(..4) == 0 { fuzzer.bytes(body.as_bytes()) } else { body.into() };
            let mut reply =
                Reply { status: *fuzzer.pick(&[200, 202, 400, 404, 429, 500, 999]), body, ..Reply::default() };
            for (name, sample) in [
                ("retry-after", "10"),
                ("retry-after", "Fri, 01 Jan 2027 00:00:00 GMT"),
                ("location", "/a"),
                ("x-ms-request-id", "1"),
            ] {
                reply
                    .headers
                    .extend(fuzzer.text(sample).parse().ok().map(|value| (http::HeaderName::from_static(name), value)));
            }
            watch_for(&reply).inspect(|watch| _ = progress(watch, fuzzer.rng.bool(), &reply));
            assert!(refusal::retry_after(&reply).is_none_or(|wait| wait.as_secs() <= 24 * 3600));
            assert!(format!("{:?}", refusal::fault("Get", &reply)).len() < 20_000);
        });
    }
}
