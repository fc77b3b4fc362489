//! How long a server that throttles asks its client to wait. Pure.

use std::time::Duration;

use http::{HeaderMap, header::RETRY_AFTER};
use jiff::{Timestamp, fmt::rfc2822::DateTimeParser};

/// The header holds seconds or a date.
pub fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    text.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = DateTimeParser::new().parse_timestamp(text).ok()?;
        Some(date.duration_since(now).try_into().unwrap_or_default())
    })
}

#[test]
fn it_is_seconds_or_a_date() {
    let seconds = |text: &str| {
        let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
        retry_after(&headers, "2027-01-01T00:00:00Z".parse().unwrap()).map(|wait| wait.as_secs())
    };
    let texts = ["7", "Fri, 01 Jan 2027 00:00:30 GMT", "Thu, 31 Dec 2026 00:00:00 GMT", "-1", "soon"];
    assert_eq!(texts.map(seconds), [Some(7), Some(30), Some(0), None, None]);
}
