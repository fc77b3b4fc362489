//! Why a load balancer is not as asked, in the cloud's own words.

use std::{fmt::Display, time::Duration};

use super::reason::CloudReason;
use crate::text::{clip, one_line};

/// Leaves room in an Event for the request id.
const SUMMARY_BYTES: usize = 800;

#[derive(Clone, Debug, PartialEq)]
pub struct CloudError {
    /// Of the Event and of the condition. For a failed call, the operation.
    pub reason: CloudReason,
    pub kind: CloudErrorKind,
    /// The cloud's innermost code. Empty where Keelson itself refuses.
    pub code: String,
    pub message: String,
    /// The HTTP status and the request id, which differ between attempts.
    pub trace: String,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CloudErrorKind {
    /// The cloud rejects what the Service asks for.
    Refused,
    /// The same request may work next time.
    Transient,
    /// The configuration, the credentials or their rights.
    Account,
    Quota,
    /// No retry helps until the Service or the configuration changes.
    Invalid,
}

impl CloudError {
    pub fn new(reason: CloudReason, kind: CloudErrorKind, message: impl Display) -> Self {
        Self {
            reason,
            kind,
            code: String::new(),
            message: message.to_string(),
            trace: String::new(),
            retry_after: None,
        }
    }

    pub fn unsupported(message: impl Display) -> Self {
        Self::new(CloudReason::UnsupportedConfiguration, CloudErrorKind::Invalid, message)
    }

    pub fn misconfigured(message: impl Display) -> Self {
        Self::new(CloudReason::InvalidCloudConfiguration, CloudErrorKind::Account, message)
    }

    /// A call to the API server failed.
    pub fn sync_failed(message: impl Display) -> Self {
        Self::new(CloudReason::SyncLoadBalancerFailed, CloudErrorKind::Transient, message)
    }

    /// The code, then the message.
    pub fn summary(&self) -> String {
        let text = if self.code.is_empty() { self.message.clone() } else { format!("{}: {}", self.code, self.message) };
        clip(&one_line(&text), SUMMARY_BYTES)
    }

    pub fn in_full(&self) -> String {
        if self.trace.is_empty() { self.summary() } else { format!("{} ({})", self.summary(), self.trace) }
    }

    pub fn cause(&self) -> String {
        cause_of(&self.summary())
    }

    /// Whether the message names this resource or address, rather than one whose name merely begins so.
    pub fn mentions(&self, name: &str) -> bool {
        let (message, name) = (self.message.to_lowercase(), name.to_lowercase());
        let goes_on = |rest: &str| rest.starts_with(|c: char| c.is_ascii_alphanumeric());
        message.match_indices(&name).any(|(at, _)| {
            !goes_on(&message[at + name.len()..]) && !message[..at].ends_with(|c: char| c.is_ascii_digit())
        })
    }
}

/// A summary without the ids, times and waits that differ between two attempts with one cause.
pub fn cause_of(summary: &str) -> String {
    let varies = |word: &&str| {
        let is_id = word.len() == 36 && word.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        let is_time =
            word.contains([':', '/', '-']) && word.chars().all(|c| c.is_ascii_digit() || ":/-.TZ+".contains(c));
        let is_address_range = word.matches('.').count() == 3;
        is_id || (is_time && !is_address_range) || matches!(*word, "AM" | "PM")
    };
    let words = summary.split(|c: char| c.is_whitespace() || "'\"(),".contains(c));
    let mut kept = Vec::new();
    for word in words.map(|word| word.trim_end_matches('.')).filter(|word| !word.is_empty() && !varies(word)) {
        if !(kept.last() == Some(&"after") && word.parse::<u64>().is_ok()) {
            kept.push(word);
        }
    }
    kept.join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_times_and_waits_make_no_new_cause() {
        let cause = |id: char, time: &str, wait: u32| {
            let id = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx".replace('x', &id.to_string());
            cause_of(&format!("Operation ({id}) at '{time}' failed. Try again after '{wait}' seconds."))
        };
        assert_eq!(cause('1', "9/20/2024 4:01:35 AM", 1), cause('a', "2026-01-02T03:04:05.6Z", 17));
    }

    #[test]
    fn names_addresses_and_limits_make_a_new_cause() {
        for (one, other) in [("shop1 is used", "shop2 is used"), ("10.0.0.0/8", "10.0.0.0/9"), ("over 20", "over 30")] {
            assert_ne!(cause_of(one), cause_of(other));
        }
    }

    #[test]
    fn a_longer_name_is_no_mention() {
        let error = CloudError::new(
            CloudReason::CreateOrUpdateLoadBalancer,
            CloudErrorKind::Refused,
            "Address 110.0.0.41 of /IPs/Shop2 is bad.",
        );
        assert!(error.mentions("110.0.0.41") && error.mentions("/ips/shop2"));
        assert!(!error.mentions("110.0.0.4") && !error.mentions("10.0.0.41") && !error.mentions("/ips/shop"));
    }
}
