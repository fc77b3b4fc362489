//! Asks logind whether the host may reboot now.
//!
//! The agent must ask for itself: before systemd 257, logind lets root pass the inhibitors that root holds, as apt does.

use std::time::Duration;

use zbus::{Connection, Message};

use super::bus::{is_named, system_bus};
use crate::text::{clip, one_line, some_of};

/// How often logind is asked again while something blocks a reboot. It does not signal every change.
pub const RECHECK: Duration = Duration::from_secs(1);
const ANSWERS_WITHIN: Duration = Duration::from_secs(5);
/// Errors that say that logind is absent, masked or closed to the agent, and not just busy.
const UNREACHABLE: [&str; 6] =
    ["ServiceUnknown", "NameHasNoOwner", "NoSuchUnit", "UnitMasked", ".Spawn.", "AccessDenied"];

/// What, who, why, mode, UID and PID.
type Inhibitor = (String, String, String, String, u32, u32);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Obstacles {
    pub inhibited_by: Option<String>,
    pub cannot_reboot: Option<String>,
}

pub async fn call(bus: &Connection, method: &str, interactive: Option<bool>) -> zbus::Result<Message> {
    let (name, path, interface) =
        (Some("org.freedesktop.login1"), "/org/freedesktop/login1", Some("org.freedesktop.login1.Manager"));
    match interactive {
        Some(interactive) => bus.call_method(name, path, interface, method, &interactive).await,
        None => bus.call_method(name, path, interface, method, &()).await,
    }
}

/// A host that reboots by a command need not have logind, but if it does, its inhibitors count.
pub async fn obstacles(reboots_by_logind: bool) -> Obstacles {
    let no_answer = || Obstacles { inhibited_by: Some(unknown("it does not answer")), cannot_reboot: None };
    let found = tokio::time::timeout(ANSWERS_WITHIN, query()).await.unwrap_or_else(|_| no_answer());
    let shown = |text: String| clip(&one_line(&text), 512);
    Obstacles {
        inhibited_by: found.inhibited_by.map(shown),
        cannot_reboot: found.cannot_reboot.filter(|_| reboots_by_logind).map(shown),
    }
}

async fn query() -> Obstacles {
    let cannot = |why| Obstacles { inhibited_by: None, cannot_reboot: Some(why) };
    let bus = match system_bus().await {
        Ok(bus) => bus,
        Err(error) => return cannot(format!("the agent cannot reach the system bus: {error}; check its mount")),
    };
    let inhibitors = call(&bus, "ListInhibitors", None).await.and_then(|it| it.body().deserialize::<Vec<Inhibitor>>());
    let inhibited_by = match inhibitors {
        Ok(inhibitors) => holders(&inhibitors),
        Err(error) if is_named(&error, "UnknownMethod") => None,
        Err(error) if UNREACHABLE.iter().any(|name| is_named(&error, name)) => {
            return cannot(format!("the agent cannot reach logind: {error}"));
        }
        Err(error) => Some(unknown(&error.to_string())),
    };
    // From systemd 257 an inhibitor also changes this answer.
    if inhibited_by.is_some() {
        return Obstacles { inhibited_by, cannot_reboot: None };
    }
    match call(&bus, "CanReboot", None).await.and_then(|answer| answer.body().deserialize::<String>()) {
        Ok(answer) if answer == "yes" => Obstacles::default(),
        Ok(answer) => cannot(format!("logind answered {answer:?} to CanReboot")),
        Err(error) if is_named(&error, "UnknownMethod") => Obstacles::default(),
        Err(error) => cannot(format!("logind answered {error}")),
    }
}

fn unknown(why: &str) -> String {
    format!("a program that the agent cannot name, since logind does not list its inhibitors ({why})")
}

/// A `delay` lock only slows a shutdown that goes ahead, and the kubelet always holds one for its graceful shutdown.
fn holders(inhibitors: &[Inhibitor]) -> Option<String> {
    let blocking = inhibitors
        .iter()
        .filter(|(what, _, _, mode, ..)| mode.starts_with("block") && what.split(':').any(|it| it == "shutdown"));
    Some(some_of(blocking.map(|(_, who, why, .., pid)| format!("{who} (PID {pid}: {why})"))))
        .filter(|it| !it.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_block_on_shutdown_inhibits_a_reboot() {
        let held =
            |what: &str, mode: &str| holders(&[(what.into(), "APT".into(), "installing".into(), mode.into(), 0, 7)]);
        assert_eq!(held("sleep:shutdown:idle", "block").as_deref(), Some("APT (PID 7: installing)"));
        assert!(held("shutdown", "block-weak").is_some());
        assert_eq!([held("shutdown", "delay"), held("sleep:handle-power-key", "block")], [None, None]);
    }
}
