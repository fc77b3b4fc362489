//! A controller's calls, from the audit log.

use std::collections::BTreeMap;

use keelson_testbed::{World, api::text};
use serde_json::Value;

/// Without those for the Lease. A watch counts when it ends.
pub fn entries(world: &World, mark: u64) -> impl Iterator<Item = Value> {
    let is_counted = |call: &Value| call["objectRef"]["resource"] != "leases" && call["stage"] == "ResponseComplete";
    world.plane().audit_entries(mark).filter(is_counted)
}

/// How many there were of each verb and resource.
pub struct Calls(BTreeMap<String, usize>);

impl Calls {
    pub fn since(world: &World, mark: u64) -> Self {
        let mut counts = BTreeMap::new();
        for call in entries(world, mark) {
            let parts = ["resource", "subresource"].map(|part| text(&call["objectRef"][part])).join("/");
            let resource = if parts == "/" { "discovery" } else { parts.trim_end_matches('/') };
            let refused = if call["responseStatus"]["code"].as_u64() >= Some(400) { " (refused)" } else { "" };
            *counts.entry(format!("{} {resource}{refused}", text(&call["verb"]))).or_default() += 1;
        }
        Self(counts)
    }

    pub fn count(&self, kind: &str) -> usize {
        self.0.get(kind).copied().unwrap_or(0)
    }

    pub fn besides_watches(&self) -> usize {
        self.0.iter().filter(|(kind, _)| !kind.starts_with("watch ")).map(|(_, count)| count).sum()
    }

    pub fn per_turn(&self, turns: usize) -> f64 {
        self.0.values().sum::<usize>() as f64 / turns as f64
    }

    pub fn print_per_turn(&self, turns: usize) {
        let mut counts = Vec::from_iter(&self.0);
        counts.sort_by_key(|(_, count)| std::cmp::Reverse(**count));
        for (kind, count) in counts {
            println!("    {kind:<60} {:>8.2}", *count as f64 / turns as f64);
        }
    }
}
