//! Why a load balancer is not as asked, in the cloud's own words.

use std::time::Duration;

use crate::text::{clip, one_line};

/// Leaves room in an Event for the request id.
const SUMMARY_BYTES: usize = 800;

#[derive(Clone, Debug, PartialEq)]
pub struct Fault {
    /// What was tried. It is the reason of the Event and of the condition.
    pub operation: &'static str,
    pub kind: Kind,
    /// The cloud's innermost code. Empty where Keelson itself refuses.
    pub code: String,
    pub message: String,
    /// What tells one attempt from the next: the status and the request id.
    pub trace: String,
    pub retry_after: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// What was asked is at fault.
    Refused,
    /// The same request may work next time.
    Passing,
    /// The configuration, the credentials or their rights.
    Account,
    Quota,
    /// No retry helps until the Service or the configuration changes.
    Invalid,
}

impl Fault {
    pub fn new(operation: &'static str, kind: Kind, message: impl Into<String>) -> Self {
        Self { operation, kind, code: String::new(), message: message.into(), trace: String::new(), retry_after: None }
    }

    pub fn unsupported(message: impl Into<String>) -> Self {
        Self::new("UnsupportedConfiguration", Kind::Invalid, message)
    }

    pub fn misconfigured(message: impl Into<String>) -> Self {
        Self::new("InvalidCloudConfiguration", Kind::Account, message)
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
        let said = |id: char, time: &str, wait: u32| {
            let id = "xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx".replace('x', &id.to_string());
            cause_of(&format!("Operation ({id}) at '{time}' failed. Try again after '{wait}' seconds."))
        };
        assert_eq!(said('1', "9/20/2024 4:01:35 AM", 1), said('a', "2026-01-02T03:04:05.6Z", 17));
    }

    #[test]
    fn names_addresses_and_limits_do() {
        for (one, other) in [("shop1 is used", "shop2 is used"), ("10.0.0.0/8", "10.0.0.0/9"), ("over 20", "over 30")] {
            assert_ne!(cause_of(one), cause_of(other));
        }
    }

    #[test]
    fn a_longer_name_is_no_mention() {
        let fault = Fault::new("Put", Kind::Refused, "Address 110.0.0.41 of /IPs/Shop2 is bad.");
        assert!(fault.mentions("110.0.0.41") && fault.mentions("/ips/shop2"));
        assert!(!fault.mentions("110.0.0.4") && !fault.mentions("10.0.0.41") && !fault.mentions("/ips/shop"));
    }
}
