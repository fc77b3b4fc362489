//! What ARM's replies say about a long-running operation. Pure.

use super::{
    error::field,
    resource::{Provisioning, provisioning},
};
use crate::{http::client::Reply, json::text};

/// How to learn the end of an operation.
#[derive(Clone, Debug, PartialEq)]
pub enum PollTarget {
    /// It answers 200 whatever the outcome, which is in `status`.
    Status(String),
    /// It answers 202 until it gives the real result.
    Location(String),
    /// The resource's own `provisioningState`.
    Resource,
}

#[derive(Debug, PartialEq)]
pub enum OperationState {
    Running,
    Succeeded,
    /// The reply holds the cause.
    Failed,
    /// The poll itself failed, which says nothing about the operation.
    Unknown,
}

/// `None` if the write is complete. A 200, and even `Succeeded` in the body, does not mean that it is.
pub fn poll_target(accepted: &Reply) -> Option<PollTarget> {
    let by_status = accepted.header("azure-asyncoperation").map(|url| PollTarget::Status(url.into()));
    let by_location =
        accepted.header("location").filter(|_| accepted.status == 202).map(|url| PollTarget::Location(url.into()));
    let is_unfinished = accepted.status == 202 || provisioning(&accepted.json()) != Provisioning::Done;
    by_status.or(by_location).or(is_unfinished.then_some(PollTarget::Resource))
}

pub fn state_of(target: &PollTarget, is_deletion: bool, poll: &Reply) -> OperationState {
    let body = poll.json();
    match (target, poll.status) {
        (PollTarget::Status(_), 200..300) => match text(field(&body, "status")).to_lowercase().as_str() {
            "succeeded" => OperationState::Succeeded,
            "failed" | "canceled" => OperationState::Failed,
            "" => OperationState::Unknown,
            _ => OperationState::Running,
        },
        (PollTarget::Status(_), _) | (_, 401 | 408 | 429 | 500..) => OperationState::Unknown,
        (_, 202) => OperationState::Running,
        (_, 404) if is_deletion => OperationState::Succeeded,
        (PollTarget::Location(_), 200..300) => OperationState::Succeeded,
        (PollTarget::Location(_), _) => OperationState::Failed,
        (PollTarget::Resource, 200..300) => match provisioning(&body) {
            Provisioning::Failed => OperationState::Failed,
            Provisioning::Done if !is_deletion => OperationState::Succeeded,
            _ => OperationState::Running,
        },
        (PollTarget::Resource, _) => OperationState::Unknown,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::{
        cloud::{azure::error, reason::CloudReason},
        json::items,
    };

    fn reply(status: u16, body: &str) -> Reply {
        Reply { status, body: body.into(), ..Reply::default() }
    }

    #[test]
    fn only_a_final_state_ends_an_operation() {
        let (status, location) = (PollTarget::Status(String::new()), PollTarget::Location(String::new()));
        for (target, poll, expected) in [
            (&status, reply(200, r#"{"status": "Provisioning"}"#), OperationState::Running),
            (&status, reply(200, r#"{"Status": "canceled"}"#), OperationState::Failed),
            (&status, reply(200, "<html>"), OperationState::Unknown),
            (&status, reply(404, ""), OperationState::Unknown),
            (&location, reply(202, ""), OperationState::Running),
            (&location, reply(400, ""), OperationState::Failed),
            (&location, reply(503, ""), OperationState::Unknown),
            (
                &PollTarget::Resource,
                reply(200, r#"{"properties": {"provisioningState": "Updating"}}"#),
                OperationState::Running,
            ),
            (&PollTarget::Resource, reply(200, r#"{"properties": {}}"#), OperationState::Succeeded),
        ] {
            assert_eq!(state_of(target, false, &poll), expected, "{target:?} {}", poll.status);
        }
    }

    #[test]
    #[ignore = "needs the public data in ../shared/data"]
    fn every_recorded_reply_is_understood() {
        let folder = keelson_testbed::outside_data("azure/recordings");
        let exchanges = keelson_testbed::azure::recordings(&folder).concat();
        assert_eq!(exchanges.len(), 60);
        for exchange in exchanges {
            let (request, response) = (&exchange["request"], &exchange["response"]);
            let body = Some(&response["body"]).filter(|body| !body.is_null()).map(Value::to_string);
            let mut reply = reply(response["status"].as_u64().unwrap() as u16, &body.unwrap_or_default());
            let headers = response["headers"].as_object().unwrap().iter();
            reply.headers = headers.map(|(key, value)| (key.parse().unwrap(), text(value).parse().unwrap())).collect();
            if !reply.is_success() {
                let (parsed, error) =
                    (error::from_reply(CloudReason::GetLoadBalancer, &reply), &response["body"]["error"]);
                assert_eq!(parsed.code, items(&error["details"]).first().unwrap_or(error)["code"]);
            } else if request["method"] != "GET" {
                assert!(
                    matches!(poll_target(&reply), Some(PollTarget::Status(url)) if url.contains("/operations/")),
                    "{request}"
                );
            } else if text(&request["url"]).contains("/operations/") {
                assert_eq!(state_of(&PollTarget::Status(String::new()), false, &reply), OperationState::Succeeded);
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
        crate::testing::fuzz::Fuzzer::run(&[include_str!("error.rs"), include_str!("operation.rs")], |fuzzer| {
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
            poll_target(&reply).inspect(|target| _ = state_of(target, fuzzer.rng.bool(), &reply));
            assert!(error::retry_after(&reply).is_none_or(|wait| wait.as_secs() <= 24 * 3600));
            assert!(format!("{:?}", error::from_reply(CloudReason::GetLoadBalancer, &reply)).len() < 20_000);
        });
    }
}
