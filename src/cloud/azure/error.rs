//! An error reply of any shape, as a `CloudError` that leads with its innermost cause. Pure.

use std::time::Duration;

use serde_json::Value;

use crate::{
    cloud::{
        error::{CloudError, CloudErrorKind},
        reason::CloudReason,
    },
    http::client::Reply,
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
const TRANSIENT_CODES: [&str; 6] = [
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

/// What Keelson reads of an error reply. Azure's services and gateways differ in shape and in the case of their keys,
/// so it is not derived with serde.
struct ErrorReply {
    /// From the outermost to the innermost.
    causes: Vec<ErrorCause>,
    /// How a polled operation ended.
    status: String,
    /// The sign-in service's request id.
    trace_id: Option<String>,
}

struct ErrorCause {
    code: String,
    message: String,
}

impl ErrorReply {
    fn parse(reply: &Reply) -> Self {
        let body = reply.json();
        Self {
            causes: causes(reply, &body),
            status: text(field(&body, "status")).into(),
            trace_id: field(&body, "trace_id").as_str().map(Into::into),
        }
    }

    fn codes(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.causes.iter().map(|cause| cause.code.as_str())
    }

    fn kind(&self, http_status: u16) -> CloudErrorKind {
        let has = |codes: &[&str]| self.codes().any(|code| codes.contains(&code));
        let is_limit = |code: &str| ["LimitReached", "LimitExceeded", "Quota"].iter().any(|word| code.contains(word));
        match http_status {
            408 | 412 | 429 | 500.. => CloudErrorKind::Transient,
            _ if http_status == 401 || has(&ACCOUNT_CODES) => CloudErrorKind::Account,
            _ if has(&TRANSIENT_CODES) => CloudErrorKind::Transient,
            _ if self.codes().any(is_limit) => CloudErrorKind::Quota,
            _ => CloudErrorKind::Refused,
        }
    }
}

/// From the outermost error down its first branch. Further branches join the last message.
fn nested_causes(error: &Value) -> Vec<ErrorCause> {
    let (code, message) = (text(field(error, "code")), error.as_str().unwrap_or(text(field(error, "message"))));
    let mut causes = vec![ErrorCause { code: code.into(), message: message.into() }];
    // A gateway may pass the provider's whole reply on as its own message.
    if let Ok(inner @ Value::Object(_)) = serde_json::from_str::<Value>(message) {
        causes.extend(nested_causes(unwrapped(&inner)));
    }
    let inner = Some(field(error, "innerError")).filter(|inner| !text(field(inner, "code")).is_empty());
    let mut branches =
        items(field(error, "details")).iter().chain(inner).map(nested_causes).filter(|branch| !branch.is_empty());
    causes.extend(branches.next().unwrap_or_default());
    causes.retain(|cause| !cause.code.is_empty() || !cause.message.is_empty());
    for ErrorCause { code, message } in branches.take(4).filter_map(|mut branch| branch.pop()) {
        causes.last_mut().into_iter().for_each(|last| last.message += &format!(" Also {code}: {message}"));
    }
    causes
}

fn unwrapped(body: &Value) -> &Value {
    Some(field(body, "error")).filter(|error| error.is_object()).unwrap_or(body)
}

fn causes(reply: &Reply, body: &Value) -> Vec<ErrorCause> {
    // The sign-in service has a shape of its own, and ends its text with ids.
    if let Some(code) = field(body, "error").as_str() {
        let description = text(field(body, "error_description"));
        let message = description.split("Trace ID:").next().unwrap_or_default().trim();
        return vec![ErrorCause { code: code.into(), message: message.into() }];
    }
    let causes = nested_causes(unwrapped(body));
    if !causes.is_empty() {
        return causes;
    }
    let raw = String::from_utf8_lossy(&reply.body);
    // JSON that was cut short, or that nests too deep to parse, still begins with its outermost error.
    let quoted = |key: &str| {
        let (_, rest) = raw.split_once(&format!("\"{key}\""))?;
        Some(rest.split('"').nth(1)?.to_owned())
    };
    vec![ErrorCause {
        code: quoted("code").unwrap_or_default(),
        message: quoted("message").unwrap_or_else(|| without_markup(&raw)),
    }]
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

/// Whether the subscription or the resource provider is throttled, rather than one resource busy.
pub fn is_throttled(reply: &Reply) -> bool {
    reply.status == 429 && {
        let parsed = ErrorReply::parse(reply);
        parsed.codes().any(|code| code.contains("Throttl") || code.contains("TooManyRequests"))
            || parsed.codes().all(str::is_empty)
    }
}

pub fn outer_code(reply: &Reply) -> String {
    text(field(unwrapped(&reply.json()), "code")).into()
}

pub fn from_reply(operation: CloudReason, reply: &Reply) -> CloudError {
    let parsed = ErrorReply::parse(reply);
    let fallback_code = if reply.is_success() && !parsed.status.is_empty() {
        parsed.status.clone()
    } else {
        let phrase = http::StatusCode::from_u16(reply.status).ok().and_then(|status| status.canonical_reason());
        phrase.unwrap_or("Error").replace(' ', "")
    };
    let code = clip(parsed.codes().rfind(|code| !code.is_empty()).unwrap_or(&fallback_code), 100);
    let message = parsed.causes.iter().map(|cause| cause.message.as_str()).rfind(|message| !message.is_empty());

    let outer = parsed.codes().next().map(|outer| clip(outer, 60)).filter(|outer| !outer.is_empty() && *outer != code);
    let status = (!reply.is_success()).then(|| format!("HTTP {}", reply.status));
    let id =
        reply.header("x-ms-request-id").or(parsed.trace_id.as_deref()).or(reply.header("x-ms-correlation-request-id"));
    let trace: Vec<_> =
        [outer, status, id.map(|id| format!("request id {}", clip(id, 80)))].into_iter().flatten().collect();
    CloudError {
        reason: operation,
        kind: parsed.kind(reply.status),
        code,
        message: clip(message.unwrap_or("Azure gave no reason"), MESSAGE_BYTES),
        trace: trace.join(", "),
        retry_after: retry_after(reply).filter(|_| !reply.is_success()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn event_message(status: u16, body: impl Into<Vec<u8>>) -> String {
        let headers =
            [(http::HeaderName::from_static("x-ms-request-id"), "id-1".parse().unwrap())].into_iter().collect();
        from_reply(
            CloudReason::CreateOrUpdateLoadBalancer,
            &Reply { status, headers, body: body.into(), is_cut: false },
        )
        .in_full()
    }

    #[test]
    fn the_innermost_cause_leads_and_the_request_id_ends() {
        let details = json!([{"code": "Middle", "details": [{"code": "Inner", "message": "The cause."}]}, {"code": "Too", "message": "More."}]);
        assert_eq!(
            event_message(
                400,
                json!({"error": {"code": "Outer", "message": "Bland.", "details": details}}).to_string()
            ),
            "Inner: The cause. Also Too: More. (Outer, HTTP 400, request id id-1)"
        );
        let relayed = json!({"code": "BadRequest", "message": json!({"error": {"code": "Inner", "message": "The cause."}}).to_string()});
        assert!(event_message(400, relayed.to_string()).starts_with("Inner: The cause. ("));
    }

    #[test]
    fn replies_that_are_not_whole_json_still_say_something() {
        let page = "<html><style>p {}</style><h1>Bad\n gateway</h1><p>Try later</html>";
        assert_eq!(event_message(502, page), "BadGateway: Bad gateway Try later (HTTP 502, request id id-1)");
        assert_eq!(event_message(503, ""), "ServiceUnavailable: Azure gave no reason (HTTP 503, request id id-1)");
        assert!(
            event_message(400, r#"{"error": {"code": "Long", "message": "It goes on and"#)
                .starts_with("Long: It goes on and (")
        );
        assert!(event_message(200, r#"{"status": "Failed"}"#).starts_with("Failed: "));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_reply_gives_one_line_that_fits_an_event(status in 200u16..600, inner in crate::testing::any_json(), text in ".{0,20}", times in 0usize..200) {
            let long = text.repeat(times);
            for body in [long.clone(), inner.to_string(), json!({"error": {"code": long, "message": long, "details": [inner]}}).to_string()] {
                let event_message = event_message(status, body);
                prop_assert!(event_message.len() <= 1024 && event_message.ends_with("request id id-1)") && !event_message.contains('\n'), "{event_message}");
            }
        }
    }
}
