//! Collects what is wrong with a spec while its fields are parsed. Each error names its field.

use std::{fmt::Display, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelson_api::values::{Amount, AmountText, DurationText};
use kube::core::Selector;

use super::field_error::FieldError;

#[derive(Default)]
pub struct SpecErrors(pub Vec<String>);

impl SpecErrors {
    pub fn check<T>(&mut self, prefix: &str, parsed: Result<T, impl Display>) -> Option<T> {
        parsed.map_err(|error| self.0.push(format!("spec.{prefix}{error}"))).ok()
    }

    pub fn timeout(&mut self, field: &str, text: &DurationText) -> Duration {
        self.check(&format!("{field}: "), text.parse_positive()).unwrap_or(Duration::from_secs(15 * 60))
    }

    pub fn optional_duration(&mut self, field: &str, text: Option<&DurationText>) -> Option<Duration> {
        self.check(&format!("{field}: "), text?.parse()).filter(|duration| !duration.is_zero())
    }

    pub fn amount(&mut self, field: &str, text: &AmountText) -> Amount {
        self.check(&format!("{field}: "), text.parse()).unwrap_or(Amount::Nodes(1))
    }

    /// A selector that cannot be read selects everything, and the error stalls the policy.
    pub fn selector(&mut self, field: &str, selector: Option<&LabelSelector>) -> Selector {
        let parsed = Selector::try_from(selector.cloned().unwrap_or_default())
            .map_err(|error| format!("{error}; use In or NotIn with values, or Exists or DoesNotExist"));
        self.check(&format!("{field}: "), parsed).unwrap_or_default()
    }

    pub fn each<S, T>(&mut self, field: &str, items: &[S], parse: fn(&S) -> Result<T, FieldError>) -> Vec<T> {
        items
            .iter()
            .enumerate()
            .filter_map(|(index, item)| self.check(&format!("{field}[{index}]."), parse(item)))
            .collect()
    }
}
