//! A region's availability zones, from the description of the network resource provider. Pure.

use serde_json::Value;

use crate::json::{items, text};

/// A frontend is no resource type, so it takes the zones of the type that has an address too.
const RESOURCE_TYPE: &str = "publicIPAddresses";

/// Empty for a region that has none. `location` is spelt as in `westeurope`, and the description says `West Europe`.
pub fn of_region(provider: &Value, location: &str) -> Vec<String> {
    let mut zones: Vec<String> = items(&provider["resourceTypes"])
        .iter()
        .filter(|kind| text(&kind["resourceType"]).eq_ignore_ascii_case(RESOURCE_TYPE))
        .flat_map(|kind| items(&kind["zoneMappings"]))
        .filter(|mapping| text(&mapping["location"]).replace(' ', "").eq_ignore_ascii_case(location))
        .flat_map(|mapping| items(&mapping["zones"]))
        .map(|zone| text(zone).into())
        .collect();
    zones.sort();
    zones
}
