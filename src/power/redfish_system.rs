//! What a Redfish service says, read leniently. Pure.

use keelson_api::node_power::PowerState;
use serde_json::Value;

use super::{
    executor::{Machine, Reset},
    uuid::MachineUuid,
};
use crate::{
    http::client::Origin,
    json::{items, text},
};

const RESET: &str = "#ComputerSystem.Reset";

pub fn machine(system: &Value) -> Machine {
    let state = match text(&system["PowerState"]) {
        "On" => PowerState::On,
        "Off" => PowerState::Off,
        _ => PowerState::Changing,
    };
    Machine { uuid: MachineUuid::parse(text(&system["UUID"])), state }
}

pub fn reset_target(system: &Value) -> Option<&str> {
    system["Actions"][RESET]["target"].as_str()
}

/// Where the reset types are listed, if the system does not list them itself.
pub fn action_info(system: &Value) -> Option<&str> {
    let action = &system["Actions"][RESET];
    action["@Redfish.ActionInfo"].as_str().filter(|_| action["ResetType@Redfish.AllowableValues"].is_null())
}

/// `None` if the system lists its types, and none of them does that. Many list none.
pub fn reset_type(system: &Value, action_info: &Value, reset: Reset) -> Option<&'static str> {
    let parameters = items(&action_info["Parameters"]).iter().filter(|it| it["Name"] == "ResetType");
    let own = items(&system["Actions"][RESET]["ResetType@Redfish.AllowableValues"]);
    let listed = Vec::from_iter(own.iter().chain(parameters.flat_map(|it| items(&it["AllowableValues"]))).map(text));
    // Never a button, which toggles, nor a restart, which is not Off for long enough.
    let types: &[&str] = if reset == Reset::On { &["On", "ForceOn"] } else { &["ForceOff"] };
    types.iter().copied().find(|it| listed.is_empty() || listed.contains(it))
}

/// The URL of a link, unless it leads away from `base`, which has no path.
pub fn resolve(base: &str, link: &str) -> Option<String> {
    let url = if link.starts_with('/') { format!("{base}{link}") } else { link.into() };
    Origin::of(&url).is_some_and(|origin| Some(origin) == Origin::of(base)).then_some(url)
}

/// Words of our own for a refusal, since the server's may repeat what it was sent.
pub fn hint(body: &[u8]) -> &'static str {
    let body = String::from_utf8_lossy(body).to_lowercase();
    let hints = [
        ("license", ", and asks for a licence"),
        ("invalidoperationforsystemstate", ", as it does while the power changes"),
    ];
    hints.iter().find(|(sign, _)| body.contains(sign)).map_or("", |(_, hint)| hint)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    #[test]
    fn only_off_is_off() {
        for state in [json!("PoweringOff"), json!("PoweringOn"), json!("Paused"), json!("off"), json!(null), json!(0)] {
            assert_eq!(machine(&json!({"PowerState": state})).state, PowerState::Changing);
        }
    }

    #[test]
    fn the_reset_type_is_one_that_the_system_allows() {
        let types = |own: Value, behind: Value| {
            let system = json!({"Actions": {RESET: {"ResetType@Redfish.AllowableValues": own}}});
            let info = json!({"Parameters": [{"Name": "ResetType", "AllowableValues": behind}]});
            [Reset::ForceOff, Reset::On].map(|reset| reset_type(&system, &info, reset))
        };
        assert_eq!(types(json!(null), json!(null)), [Some("ForceOff"), Some("On")]);
        assert_eq!(types(json!(null), json!(["ForceOn", "ForceOff"])), [Some("ForceOff"), Some("ForceOn")]);
        assert_eq!(types(json!(["PushPowerButton", "ForceRestart", "GracefulShutdown"]), json!(null)), [None, None]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_link_leads_to_another_origin(link in "(https?:|/|//|@|:444|bmc|evil|\\.|\\\\|#|\\?){0,6}") {
            let url = resolve("https://bmc", &link).map(|url| url.parse::<http::Uri>().unwrap());
            prop_assert!(url.is_none_or(|url| url.scheme_str() == Some("https") && url.host() == Some("bmc") && url.port().is_none()));
        }
    }
}
