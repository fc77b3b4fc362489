//! Scalars that several resources share. They hold what the user wrote and are parsed on use,
//! so that a bad value names its field instead of making the whole object unreadable.

use std::{borrow::Cow, time::Duration};

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// Why a value cannot be used. A variant's text is what the user wrote.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum ValueError {
    #[error("{0:?} is not a duration; write it like 90s, 15m or 1h30m")]
    NotADuration(String),
    #[error("{0:?} is longer than the limit of 8760h")]
    TooLong(String),
    #[error("{0:?} is neither a number of nodes nor a percentage up to 100%")]
    NotAnAmount(String),
    #[error("it must be above zero")]
    Zero,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DurationText(pub String);

impl DurationText {
    pub fn zero() -> Self {
        "0s".into()
    }

    pub fn parse(&self) -> Result<Duration, ValueError> {
        parse_duration(&self.0)
    }

    /// For a timeout, which cannot be zero.
    pub fn parse_positive(&self) -> Result<Duration, ValueError> {
        Some(self.parse()?).filter(|duration| !duration.is_zero()).ok_or(ValueError::Zero)
    }
}

impl From<&str> for DurationText {
    fn from(text: &str) -> Self {
        Self(text.to_owned())
    }
}

impl JsonSchema for DurationText {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "string",
            "maxLength": 32,
            "x-kubernetes-validations": [{
                "rule": "self.matches('^([0-9]+([.][0-9]+)?(h|m|s|ms))+$')",
                "message": "must be a duration such as 90s, 15m or 1h30m",
            }],
        })
    }
}

/// A reading of the clock that runs only while some operator leads.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Stamp {
    /// The UID of the Lease that keeps the clock.
    pub lease: String,
    /// Milliseconds on it.
    pub millis: i64,
}

pub fn parse_duration(text: &str) -> Result<Duration, ValueError> {
    let signed = text.parse::<SignedDuration>().ok();
    match signed.and_then(|signed| Duration::try_from(signed).ok()) {
        Some(duration) if duration <= LONGEST => Ok(duration),
        Some(_) => Err(ValueError::TooLong(text.into())),
        None => Err(ValueError::NotADuration(text.into())),
    }
}

/// Rounds a duration that was computed, before it is shown.
pub fn whole_seconds(duration: Duration) -> Duration {
    Duration::from_secs(duration.as_secs_f64().round() as u64).max(duration.min(Duration::from_secs(1)))
}

/// A duration as a policy would spell it, to the second.
pub fn show_duration(duration: Duration) -> String {
    let seconds = duration.as_secs();
    if seconds == 0 {
        return if duration.is_zero() { "0s".into() } else { format!("{}ms", duration.as_millis()) };
    }
    let parts = [(seconds / 3600, "h"), (seconds / 60 % 60, "m"), (seconds % 60, "s")];
    parts.iter().filter(|(count, _)| *count > 0).map(|(count, unit)| format!("{count}{unit}")).collect()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum AmountText {
    Number(i64),
    Text(String),
}

/// A number of nodes, or a share of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Nodes(usize),
    Percent(usize),
}

impl AmountText {
    pub fn parse(&self) -> Result<Amount, ValueError> {
        let text = match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.clone(),
        };
        let amount = match text.strip_suffix('%') {
            Some(share) => share.parse().ok().filter(|share| *share <= 100).map(Amount::Percent),
            None => text.parse().ok().map(Amount::Nodes),
        };
        amount.ok_or(ValueError::NotAnAmount(text))
    }
}

impl Amount {
    pub fn rounded_down(self, total: usize) -> usize {
        match self {
            Self::Nodes(nodes) => nodes,
            Self::Percent(share) => total * share / 100,
        }
    }

    pub fn rounded_up(self, total: usize) -> usize {
        match self {
            Self::Nodes(nodes) => nodes,
            Self::Percent(share) => (total * share).div_ceil(100),
        }
    }
}

impl JsonSchema for AmountText {
    fn schema_name() -> Cow<'static, str> {
        "Amount".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "maxLength": 10,
            "x-kubernetes-validations": [{
                "rule": "type(self) == int ? self >= 0 : self.matches('^([0-9]+|(100|[0-9]{1,2})%)$')",
                "message": "must be a number of nodes, or a whole percentage such as 10%",
            }],
        })
    }
}

/// `Time` is stored in whole seconds; truncating first keeps a status equal to its stored copy.
pub fn stored_time(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

/// A stored time that is at least `wait` after `now`.
pub fn stored_deadline(now: Timestamp, wait: Duration) -> Time {
    stored_time(now + wait + Duration::from_nanos(999_999_999))
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn durations_read_as_in_go() {
        for (text, millis) in [("0s", 0), ("500ms", 500), ("90s", 90_000), ("1h30m", 5_400_000), ("1.5h", 5_400_000)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "15", "-5m", "soon", "9000h", "99999999999999999999h"] {
            assert!(parse_duration(text).unwrap_err().to_string().contains(&format!("{text:?}")), "{text}");
        }
    }

    #[test]
    fn amounts_round_as_documented() {
        let share = AmountText::Text("10%".into()).parse().unwrap();
        assert_eq!((share.rounded_down(25), share.rounded_up(25), share.rounded_up(30)), (2, 3, 3));
        assert_eq!(AmountText::Text("3".into()).parse(), Ok(Amount::Nodes(3)));
        for bad in [AmountText::Number(-1), AmountText::Text("101%".into()), AmountText::Text("ten".into())] {
            assert!(bad.parse().is_err(), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_shown_duration_reads_back(seconds in 0..=LONGEST.as_secs()) {
            let duration = Duration::from_secs(seconds);
            prop_assert_eq!(parse_duration(&show_duration(duration)), Ok(duration));
        }

        #[test]
        fn any_text_is_refused_or_within_limits(text in "[-+0-9.hms% ]{0,24}") {
            prop_assert!(parse_duration(&text).ok().is_none_or(|duration| duration <= LONGEST));
            if let Ok(Amount::Percent(share)) = AmountText::Text(text).parse() {
                prop_assert!(share <= 100);
            }
        }
    }
}
