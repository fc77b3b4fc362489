//! Tells a list of past phases from a list of things that hold now.

use jiff::Timestamp;
use serde_json::Value;

use super::words::{Sentiment, is_start_up, sentiment, split, step};
use crate::json::{items, text};

/// When an entry was written, by the first such field that it has.
pub fn time(entry: &Value) -> Option<Timestamp> {
    ["lastTransitionTime", "transitionTime", "timestamp", "time", "lastUpdateTime", "startTime", "startedAt"]
        .iter()
        .find_map(|field| text(&entry[field]).parse().ok())
}

/// The last among equals, since such lists are mostly appended to.
fn newest<'a>(entries: impl IntoIterator<Item = &'a Value>) -> Option<&'a Value> {
    entries.into_iter().max_by_key(|entry| time(entry))
}

/// The one condition that counts, if each was added as a phase began and none was ever set to false.
pub fn latest_condition(conditions: &Value) -> Option<&Value> {
    let all = items(conditions);
    if all.iter().any(|entry| !(entry["status"] == "True" || entry["status"] == true)) {
        return None;
    }
    let latest = newest(all)?;
    let mut names: Vec<_> = all.iter().map(|entry| text(&entry["type"])).collect();
    // A start-up stage cannot hold beside a later outcome. `Degraded` or `Upgrading` can, so they prove nothing.
    let has_past_stage = names.iter().any(|name| is_start_up(name) && split(name).len() == 1)
        && sentiment(text(&latest["type"])) == Some(Sentiment::Good)
        && split(text(&latest["type"])).len() == 1
        && step(text(&latest["type"])).is_none()
        && all
            .iter()
            .all(|entry| !is_start_up(text(&entry["type"])) || time(entry).is_none() || time(entry) < time(latest));
    names.sort_unstable();
    names.dedup();
    let repeats = names.len() > 1 && all.len() > names.len() + 1;
    (repeats || has_past_stage).then_some(latest)
}

/// The newest entry, if the list is the object's own phases. Members have names, and phases have only times.
pub fn latest_phase<'a>(key: &str, list: &'a Value) -> Option<&'a Value> {
    let is_phase = |entry: &Value| {
        let is_name =
            |key: &String| split(key).last().is_some_and(|word| ["id", "key", "name", "ref"].contains(&&**word));
        let is_member = entry.as_object().is_none_or(|fields| fields.keys().any(is_name))
            || (entry["type"].is_string() && ["phase", "state", "status"].iter().any(|field| !entry[field].is_null()));
        !is_member && (time(entry).is_some() || key == "phases")
    };
    // One condition that lacks its `status` is more likely unfinished than a phase.
    let is_named_so = ["phases", "states", "statuses"].contains(&key) || (key == "conditions" && items(list).len() > 1);
    newest(items(list)).filter(|_| is_named_so && items(list).iter().all(is_phase))
}
