//! The flags of Flatcar's and Container Linux's update operators, and of their agents.

use keelson_api::{
    marks,
    peers::{Interface, Peer},
};
use serde_json::{Value, json};

use super::{
    error::SettingError,
    flags::{FlagSyntax, Flags, LocalZone},
    install::Install,
    migration::Migration,
    selectors, windows,
};
use crate::text::some_of;

const OPERATOR: FlagSyntax = FlagSyntax {
    program: "update-operator",
    variable_prefix: "UPDATE_OPERATOR_",
    variable_wins: false,
    switches: &[
        "auto-label-container-linux",
        "manage-agent",
        "analytics",
        "force-drain",
        "logtostderr",
        "alsologtostderr",
    ],
    irrelevant: &["kubeconfig", "node", "v", "vmodule", "logtostderr", "alsologtostderr", "stderrthreshold"],
    harmless: &[],
    without_variable: &[],
};
const AGENT: FlagSyntax = FlagSyntax { program: "update-agent", variable_prefix: "UPDATE_AGENT_", ..OPERATOR };

/// That operator waits for a hook for ever. This is the longest that a timeout can be.
const HOOK_TIMEOUT: &str = "8760h";

pub fn carry(
    operator: Install,
    agents: &[Install],
    objects: &[Value],
    migration: &mut Migration,
) -> Result<(), SettingError> {
    let (mut flags, zone) = Flags::read(operator, objects, &OPERATOR, migration)?;
    let interface = if let Peer::UpdateOperator(interface) = operator.peer { interface } else { Interface::Flatcar };
    migration.set("maxConcurrent", 1);
    migration.set("interfaces", json!([interface]));
    migration.agent_flags = vec!["--update-engine".into(), "--os-root=/host".into()];

    let is_empty_window = "--reboot-window-length is zero";
    match (
        flags.text("reboot-window-start"),
        flags.has_value("reboot-window-length"),
        flags.duration("reboot-window-length")?,
    ) {
        (Some(start), _, Some(length)) => {
            if matches!(zone, LocalZone::Hidden) {
                migration.only_observe("the window's time zone, which comes from TZ or /etc/localtime");
            }
            let zone = if let LocalZone::Named(zone) = &zone { zone } else { "UTC" };
            windows::check_zone("TZ", zone)?;
            let window =
                windows::of_flatcar(&start, length, zone).ok_or_else(|| SettingError::InvalidWindow(start.clone()))?;
            migration.set("windows", json!([window]));
        }
        (Some(_), true, None) => migration.only_observe(is_empty_window),
        (Some(_), false, _) => {
            migration.skip_flag("reboot-window-start", "the operator ignores it without --reboot-window-length")
        }
        (None, true, _) => {
            migration.skip_flag("reboot-window-length", "the operator ignores it without --reboot-window-start")
        }
        (None, false, _) => {}
    }

    let mut hooks = Vec::new();
    for (flag, stage) in [("before-reboot-annotations", "BeforeDrain"), ("after-reboot-annotations", "AfterReboot")] {
        for annotation in flags.list(flag) {
            match marks::is_reserved(&annotation) {
                true => migration
                    .only_observe(format!("--{flag}: {annotation} is in a reserved domain, which a hook cannot use")),
                false => hooks.push(json!({"stage": stage, "annotation": annotation, "timeout": HOOK_TIMEOUT})),
            }
        }
    }
    if !hooks.is_empty() {
        migration.set("hooks", hooks);
    }
    for flag in ["auto-label-container-linux", "manage-agent", "analytics"] {
        if flags.switch(flag)? {
            migration.skip_flag(
                flag,
                "Keelson's agent is an ordinary DaemonSet on every Linux node, and Keelson sends no analytics",
            );
        }
    }
    flags
        .text("agent-image-repo")
        .inspect(|_| migration.skip_flag("agent-image-repo", "the agent is in Keelson's own image"));
    flags.report_unknown(migration);

    let beside = Vec::from_iter(agents.iter().copied().filter(|agent| agent.namespace() == operator.namespace()));
    // Flatcar's agent refuses a pod with no controller, unless forced. Container Linux's deletes it.
    let mut is_forced = interface != Interface::Flatcar;
    match if beside.is_empty() { agents } else { &beside } {
        [agent] => is_forced |= carry_agent(*agent, objects, migration)?,
        [] => migration.notes.push(
            "note: no DaemonSet of the agent was found, so the policy takes its defaults and governs every node".into(),
        ),
        several => migration.only_observe(format!(
            "the settings and nodes of several agents ({}); run this for each with -f",
            some_of(several.iter().map(Install::label))
        )),
    }
    if !is_forced {
        migration.set("drain.unmanagedPods", "Block");
    }
    Ok(())
}

/// Returns whether it has `--force-drain`.
fn carry_agent(agent: Install, objects: &[Value], migration: &mut Migration) -> Result<bool, SettingError> {
    let (mut flags, _) = Flags::read(agent, objects, &AGENT, migration)?;
    selectors::carry_nodes(agent, objects, migration);
    let is_forced = flags.switch("force-drain")?;
    if let Some(seconds) = flags
        .parsed("grace-period", "a number of seconds", |it| it.parse::<u64>().ok().filter(|it| *it <= 31_536_000))?
    {
        (seconds > 0).then(|| {
            migration.set("drain.timeout", keelson_api::values::show_duration(std::time::Duration::from_secs(seconds)))
        });
        migration.notes.push("note: after --grace-period the agent rebooted undrained, which is unsafe. After drain.timeout Keelson uncordons the node and does not reboot it".into());
    }
    flags.report_unknown(migration);
    Ok(is_forced)
}
