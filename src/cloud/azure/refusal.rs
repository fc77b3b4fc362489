//! An error reply of any shape, as a fault that leads with its innermost cause. Pure.

use std::time::Duration;

use serde_json::Value;

use crate::{
    cloud::fault::{Fault, Kind},
    cluster::http::Reply,
    json::{items, text},
    text::clip,
};

const MESSAGE_BYTES: usize = 8192;
const LONGEST_RETRY_AFTER: u64 = 3600;
const ACCOUNT_CODES: [&str; 5] = [
    "AuthorizationFailed",
    "ResourceGroupNotFound",
    "SubscriptionNotFound",
    "MissingSubscriptionRegistration",
    "ReadOnlyDisabledSubscription",
];
const PASSING_CODES: [&str; 6] = [
    "RetryableError",
    "Canceled",
    "OperationPreempted",
    "AnotherOperationInProgress",
    "InternalServerError",
    "GatewayError",
];

/// Some replies capitalise their keys.
pub fn field<'a>(value: &'a Value, name: &str) -> &'a Value {
    let mut fields = value.as_object().into_iter().flatten();
    fields.find(|(key, _)| key.eq_ignore_ascii_case(name)).map_or(&Value::Null, |(_, value)| value)
}

pub fn retry_after(reply: &Reply) -> Option<Duration> {
    let seconds: u64 = reply.header("retry-after")?.trim().parse().ok()?;
    Some(Duration::from_secs(seconds.min(LONGEST_RETRY_AFTER)))
}

/// Codes and messages, from the outermost error down its first branch. Further branches join the last message.
fn chain(error: &Value) -> Vec<(String, String)> {
    let (code, message) = (text(field(error, "code")), error.as_str().unwrap_or(text(field(error, "message"))));
    let mut links = vec![(code.to_owned(), message.to_owned())];
    // A gateway may pass the provider's whole reply on as its own message.
    if let Ok(inner @ Value::Object(_)) = serde_json::from_str::<Value>(message) {
        links.extend(chain(unwrapped(&inner)));
    }
    let inner = Some(field(error, "innerError")).filter(|inner| !text(field(inner, "code")).is_empty());
    let mut branches =
        items(field(error, "details")).iter().chain(inner).map(chain).filter(|branch| !branch.is_empty());
    links.extend(branches.next().unwrap_or_default());
    links.retain(|(code, message)| !code.is_empty() || !message.is_empty());
    for (code, message) in branches.take(4).filter_map(|mut branch| branch.pop()) {
        links.last_mut().into_iter().for_each(|(_, last)| *last += &format!(" Also {code}: {message}"));
    }
    links
}

fn unwrapped(body: &Value) -> &Value {
    Some(field(body, "error")).filter(|error| error.is_object()).unwrap_or(body)
}

fn links(reply: &Reply, body: &Value) -> Vec<(String, String)> {
    // The sign-in service has a shape of its own, and ends its text with ids.
    if let Some(code) = field(body, "error").as_str() {
        let description = text(field(body, "error_description"));
        return vec![(code.into(), description.split("Trace ID:").next().unwrap_or_default().trim().into())];
    }
    let links = chain(unwrapped(body));
    if !links.is_empty() {
        return links;
    }
    let raw = String::from_utf8_lossy(&reply.body);
    // JSON that was cut short, or that nests too deep to parse, still begins with its outermost error.
    let quoted = |key: &str| {
        let (_, rest) = raw.split_once(&format!("\"{key}\""))?;
        Some(rest.split('"').nth(1)?.to_owned())
    };
    vec![(quoted("code").unwrap_or_default(), quoted("message").unwrap_or_else(|| without_markup(&raw)))]
}

fn without_markup(page: &str) -> String {
    let (mut parts, mut words) = (page.split('<'), Vec::new());
    words.extend(parts.next().unwrap_or_default().split_whitespace());
    for part in parts {
        let (tag, rest) = part.split_once('>').unwrap_or(("", part));
        if !["style", "script"]
            .iter()
            .any(|hidden| tag.get(..hidden.len()).is_some_and(|tag| tag.eq_ignore_ascii_case(hidden)))
        {
            words.extend(rest.split_whitespace());
        }
    }
    words.join(" ")
}

fn kind(status: u16, links: &[(String, String)]) -> Kind {
    let has = |codes: &[&str]| links.iter().any(|(code, _)| codes.contains(&code.as_str()));
    let is_limit = |code: &str| ["LimitReached", "LimitExceeded", "Quota"].iter().any(|word| code.contains(word));
    match status {
        408 | 412 | 429 | 500.. => Kind::Passing,
        _ if status == 401 || has(&ACCOUNT_CODES) => Kind::Account,
        _ if has(&PASSING_CODES) => Kind::Passing,
        _ if links.iter().any(|(code, _)| is_limit(code)) => Kind::Quota,
        _ => Kind::Refused,
    }
}

/// A spent budget, of the subscription or of the resource provider, rather than one busy resource.
pub fn is_budget_spent(reply: &Reply) -> bool {
    let is_about_budget = |(code, _): &(String, String)| code.contains("Throttl") || code.contains("TooManyRequests");
    reply.status == 429 && {
        let links = links(reply, &reply.json());
        links.iter().any(is_about_budget) || links.iter().all(|(code, _)| code.is_empty())
    }
}

pub fn outer_code(reply: &Reply) -> String {
    text(field(unwrapped(&reply.json()), "code")).into()
}

pub fn fault(operation: &'static str, reply: &Reply) -> Fault {
    let body = reply.json();
    let links = links(reply, &body);
    let innermost = |part: fn(&(String, String)) -> &String| links.iter().rev().map(part).find(|text| !text.is_empty());
    let stock = http::StatusCode::from_u16(reply.status).ok().and_then(|status| status.canonical_reason());
    let stock_code = match text(field(&body, "status")) {
        ended if reply.is_success() && !ended.is_empty() => ended.to_owned(),
        _ => stock.unwrap_or("Error").replace(' ', ""),
    };
    let code = clip(innermost(|link| &link.0).unwrap_or(&stock_code), 100);
    let message = innermost(|link| &link.1).map_or("Azure gave no reason", String::as_str);

    let outer = links.first().map(|(outer, _)| clip(outer, 60)).filter(|outer| !outer.is_empty() && *outer != code);
    let status = (!reply.is_success()).then(|| format!("HTTP {}", reply.status));
    let id = reply
        .header("x-ms-request-id")
        .or(field(&body, "trace_id").as_str())
        .or(reply.header("x-ms-correlation-request-id"));
    let trace: Vec<_> =
        [outer, status, id.map(|id| format!("request id {}", clip(id, 80)))].into_iter().flatten().collect();
    Fault {
        operation,
        kind: kind(reply.status, &links),
        code,
        message: clip(message, MESSAGE_BYTES),
        trace: trace.join(", "),
        retry_after: retry_after(reply).filter(|_| !reply.is_success()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn said(status: u16, body: impl Into<Vec<u8>>) -> String {
        let headers =
            [(http::HeaderName::from_static("x-ms-request-id"), "id-1".parse().unwrap())].into_iter().collect();
        fault("Put", &Reply { status, headers, body: body.into(), is_cut: false }).in_full()
    }

    #[test]
    fn the_innermost_cause_leads_and_the_request_id_ends() {
        let details = json!([{"code": "Middle", "details": [{"code": "Inner", "message": "The cause."}]}, {"code": "Too", "message": "More."}]);
        assert_eq!(
            said(400, json!({"error": {"code": "Outer", "message": "Bland.", "details": details}}).to_string()),
            "Inner: The cause. Also Too: More. (Outer, HTTP 400, request id id-1)"
        );
        let relayed = json!({"code": "BadRequest", "message": json!({"error": {"code": "Inner", "message": "The cause."}}).to_string()});
        assert!(said(400, relayed.to_string()).starts_with("Inner: The cause. ("));
    }

    #[test]
    fn replies_that_are_not_whole_json_still_say_something() {
        let page = "<html><style>p {}</style><h1>Bad\n gateway</h1><p>Try later</html>";
        assert_eq!(said(502, page), "BadGateway: Bad gateway Try later (HTTP 502, request id id-1)");
        assert_eq!(said(503, ""), "ServiceUnavailable: Azure gave no reason (HTTP 503, request id id-1)");
        assert!(
            said(400, r#"{"error": {"code": "Long", "message": "It goes on and"#).starts_with("Long: It goes on and (")
        );
        assert!(said(200, r#"{"status": "Failed"}"#).starts_with("Failed: "));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_reply_gives_one_line_that_fits_an_event(status in 200u16..600, inner in crate::testing::any_json(), text in ".{0,20}", times in 0usize..200) {
            let long = text.repeat(times);
            for body in [long.clone(), inner.to_string(), json!({"error": {"code": long, "message": long, "details": [inner]}}).to_string()] {
                let said = said(status, body);
                prop_assert!(said.len() <= 1024 && said.ends_with("request id id-1)") && !said.contains('\n'), "{said}");
            }
        }
    }
}
