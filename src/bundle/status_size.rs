//! Keeps a Bundle small enough to be stored, whatever its objects report. Pure.

use keelson_api::{Bundle, bundle::BundleStatus, inventory::State};

/// etcd takes 1.5 MiB, of which the managed fields have their share.
const BUNDLE_BYTES: usize = 1_450_000;
/// For the conditions, the history, and the entries that stay in full.
const RESERVED: usize = 150_000;
const ALWAYS_IN_FULL: usize = 50;

fn size(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}

/// `kubectl apply` keeps a second copy of the spec in an annotation.
fn room(bundle: &Bundle) -> usize {
    BUNDLE_BYTES.saturating_sub(size(&bundle.spec) + size(&bundle.metadata))
}

/// What the entries may take without their rules and messages.
pub fn inventory_bytes(bundle: &Bundle) -> usize {
    room(bundle).saturating_sub(RESERVED).min(1_000_000)
}

/// Drops rules and messages until it fits, those of ready objects first. Every entry keeps its identity and its state.
pub fn fit(bundle: &Bundle, status: &mut BundleStatus) {
    let mut excess = size(status).saturating_sub(room(bundle));
    let mut entries = Vec::from_iter(status.inventory.iter_mut().chain(&mut status.observed));
    entries.sort_by_key(|entry| (entry.state != Some(State::Failed), entry.state == Some(State::Ready)));
    for entry in entries.into_iter().skip(ALWAYS_IN_FULL).rev() {
        if excess == 0 {
            return;
        }
        let before = size(entry);
        (entry.rule, entry.message) = Default::default();
        if !entry.drift.is_empty() {
            entry.drift = "changed".into();
        }
        excess = excess.saturating_sub(before.saturating_sub(size(entry)));
    }
}

#[cfg(test)]
mod tests {
    use keelson_api::inventory::Entry;

    use super::*;

    #[test]
    fn the_largest_set_with_the_longest_messages_fits_and_still_shows_what_failed() {
        let bundle =
            Bundle::new("big", serde_json::from_value(serde_json::json!({"serviceAccountName": "a"})).unwrap());
        let entry = |index: usize| Entry {
            name: format!("{index:0>120}"),
            uid: "u".repeat(36),
            state: Some(if index == 3000 { State::Failed } else { State::Progressing }),
            message: "\"".repeat(256),
            drift: "d".repeat(256),
            ..Entry::default()
        };
        let mut status = BundleStatus { inventory: (0..3400).map(entry).collect(), ..BundleStatus::default() };
        fit(&bundle, &mut status);
        assert!(size(&status) <= room(&bundle), "{}", size(&status));
        assert_eq!((status.inventory.len(), &status.inventory[3000]), (3400, &entry(3000)));
        assert!(status.inventory.iter().all(|entry| entry.state.is_some() && !entry.uid.is_empty()));
    }
}
