//! kured's flags.

use std::collections::BTreeSet;

use keelson_api::{NAMESPACE, notification::SECRET, values::show_duration};
use serde_json::{Value, json};

use super::{
    error::SettingError,
    flags::{FlagSyntax, Flags, LocalZone},
    install::Install,
    migration::Migration,
    selectors, windows,
};
use crate::json::{items, text};

const SYNTAX: FlagSyntax = FlagSyntax {
    program: "kured",
    variable_prefix: "KURED_",
    variable_wins: true,
    switches: &["force-reboot", "alert-filter-match-only", "alert-firing-only", "annotate-nodes"],
    irrelevant: &["node-id", "ds-name", "ds-namespace"],
    harmless: &["notify-url", "slack-hook-url", "slack-channel", "slack-username"],
    without_variable: &["blocking-pod-selector"],
};

/// Keelson's own alert for a long wait would otherwise make that wait endless.
const NOT_OVERDUE: &str = r#"alertname!="KeelsonRebootOverdue""#;
const LABELS: &str = "Keelson takes the node out of load balancers itself, and a hook can do more";
const FIXED_TEXT: &str = "notifications carry the Event's message";
const OWN_CHANNEL: &str = "a Slack webhook has its own name and channel";
/// With the value that means "off", and why the rest cannot be carried over.
const UNSUPPORTED: [(&str, &str, &str); 12] = [
    ("drain-grace-period", "-1", "each pod gets its own grace period"),
    ("drain-pod-selector", "", "every pod is evicted but those of DaemonSets and static pods"),
    (
        "skip-wait-for-delete-timeout",
        "0",
        "no node reboots with a pod still terminating; after drain.timeout Keelson uncordons the node",
    ),
    ("prefer-no-schedule-taint", "", "waiting nodes get the taint keelson.dev/reboot-pending instead"),
    ("pre-reboot-node-labels", "", LABELS),
    ("post-reboot-node-labels", "", LABELS),
    ("slack-username", "", OWN_CHANNEL),
    ("slack-channel", "", OWN_CHANNEL),
    ("message-template-drain", "", FIXED_TEXT),
    ("message-template-reboot", "", FIXED_TEXT),
    ("message-template-uncordon", "", FIXED_TEXT),
    ("metrics-host", "", "the agent's --listen sets that"),
];
const UNSUPPORTED_DURATIONS: [(&str, &str); 3] = [
    ("lock-ttl", "it is unsafe: a node counts against maxConcurrent until it is back, deleted or abandoned"),
    ("drain-delay", "Keelson waits drain.loadBalancerDelay, and only where a Service has a load balancer"),
    ("reboot-delay", "Keelson waits for volumes to detach, and a BeforeReboot hook can wait for more"),
];

pub fn carry(install: Install, objects: &[Value], migration: &mut Migration) -> Result<(), SettingError> {
    let (mut flags, local_zone) = Flags::read(install, objects, &SYNTAX, migration)?;
    selectors::carry_nodes(install, objects, migration);
    carry_window(&mut flags, local_zone, migration)?;
    carry_blocking_pods(&mut flags, migration);
    carry_alerts(&mut flags, migration)?;
    carry_lock(install, &mut flags, migration);
    carry_agent(install, &mut flags, migration)?;

    let concurrency =
        flags.parsed("concurrency", "a number above zero", |it| it.parse::<u32>().ok().filter(|it| *it > 0))?;
    migration.set("maxConcurrent", concurrency.unwrap_or(1));
    for (flag, field) in [("drain-timeout", "drain.timeout"), ("lock-release-delay", "recovery.soak")] {
        flags.duration(flag)?.inspect(|duration| migration.set(field, show_duration(*duration)));
    }
    let secret = format!("kubectl create secret generic {SECRET} -n {NAMESPACE} --from-literal=url=URL");
    match (flags.text("notify-url"), flags.text("slack-hook-url")) {
        (Some(_), _) => migration
            .skip_flag("notify-url", &format!("it is no plain webhook. Set `notifications`, and run `{secret}`")),
        (None, Some(_)) => {
            migration.set("notifications", json!([{"format": "Slack"}]));
            migration.notes.push(format!("note: the URL of --slack-hook-url belongs in a Secret: `{secret}`"));
        }
        (None, None) => {}
    }

    if flags.switch("force-reboot")? {
        migration.skip_flag(
            "force-reboot",
            "it is unsafe: no node reboots undrained. drain.force can delete pods whose eviction a PodDisruptionBudget keeps refusing",
        );
    }
    if flags.switch("annotate-nodes")? {
        migration.skip_flag(
            "annotate-nodes",
            "a node that is being drained or rebooted is annotated keelson.dev/turn instead",
        );
    }
    for (flag, off, why) in UNSUPPORTED {
        flags.text(flag).filter(|value| value != off).inspect(|_| migration.skip_flag(flag, why));
    }
    for (flag, why) in UNSUPPORTED_DURATIONS {
        flags.duration(flag)?.inspect(|_| migration.skip_flag(flag, why));
    }
    flags.report_unknown(migration);
    Ok(())
}

/// kured stops for a lock of any name. Its own have a time of creation.
fn carry_lock(install: Install, flags: &mut Flags, migration: &mut Migration) {
    let key = flags.text("lock-annotation").unwrap_or_else(|| "weave.works/kured-node-lock".into());
    let Some(written) = install.workload["metadata"]["annotations"][key].as_str() else { return };
    let lock: Value = serde_json::from_str(written).unwrap_or_default();
    for holder in if lock.get("maxOwners").is_some() { items(&lock["locks"]) } else { std::slice::from_ref(&lock) } {
        let node = text(&holder["nodeID"]);
        if node == "manual" || holder["created"].is_null() {
            migration.is_paused = true;
            migration
                .notes
                .push("note: kured is locked by hand, so the policy is paused until `keelson resume`".into());
        } else {
            migration.notes.push(format!("note: {node} holds kured's lock; let it finish before you delete kured"));
        }
    }
}

fn carry_window(flags: &mut Flags, local_zone: LocalZone, migration: &mut Migration) -> Result<(), SettingError> {
    let day = |day: &String| {
        windows::day(day).ok_or_else(|| SettingError::InvalidValue {
            flag: "reboot-days".into(),
            value: day.clone(),
            expected: "a day",
        })
    };
    let is_given = flags.is_given("reboot-days");
    let days: BTreeSet<_> = flags.list("reboot-days").iter().map(day).collect::<Result<_, _>>()?;
    if is_given && days.is_empty() {
        migration.only_observe("--reboot-days names no day");
    }
    let days = if days.is_empty() { (0..7).collect() } else { days };
    let mut time = |flag| flags.parsed(flag, "a time such as 17:00 or 5pm", windows::time);
    let (start, end) = (time("start-time")?.unwrap_or(0), time("end-time")?.unwrap_or(24 * 3600 - 1));
    let zone = match (flags.text("time-zone"), local_zone) {
        (Some(zone), LocalZone::Named(local)) if zone == "Local" => local,
        (Some(zone), _) if zone == "Local" => {
            migration.only_observe("--time-zone is Local, which may be any zone");
            "UTC".into()
        }
        (zone, _) => zone.unwrap_or_else(|| "UTC".into()),
    };
    windows::check_zone("--time-zone", &zone)?;
    match windows::of_kured(&days, start, end, &zone) {
        Some(windows) if windows.is_empty() => {
            migration.only_observe("--start-time and --end-time leave not even a minute")
        }
        Some(windows) => migration.set("windows", json!(windows)),
        None => {}
    }
    Ok(())
}

fn carry_blocking_pods(flags: &mut Flags, migration: &mut Migration) {
    let mut pods = Vec::new();
    for selector in flags.every("blocking-pod-selector") {
        match selectors::parse(&selector) {
            Some(selector) => pods.push(selector),
            None => migration.only_observe(format!("--blocking-pod-selector: {selector:?} is no label selector")),
        }
    }
    if !pods.is_empty() {
        migration.set("blockingPods", pods);
    }
}

fn carry_alerts(flags: &mut Flags, migration: &mut Migration) -> Result<(), SettingError> {
    let sign = if flags.switch("alert-filter-match-only")? { "=~" } else { "!~" };
    // kured finds the pattern anywhere in a name, and PromQL wants it to match the whole.
    let names = flags
        .text("alert-filter-regexp")
        .map(|pattern| format!("alertname{sign}{}", json!(format!(".*(?:{pattern}).*"))));
    let firing = flags.switch("alert-firing-only")?.then(|| r#"alertstate="firing""#.to_owned());
    let matchers = Vec::from_iter(names.into_iter().chain(firing));
    match flags.text("prometheus-url") {
        Some(url) if url.contains('@') => {
            migration.only_observe("--prometheus-url holds credentials, which a gate cannot send")
        }
        Some(url) => {
            let host = url.parse::<http::Uri>().ok().and_then(|url| url.host().map(str::to_owned));
            if let Some(host) = host.filter(|host| !host.contains(['.', ':'])) {
                migration.notes.push(format!(
                    "note: the gate is read from Keelson's pods, where {host} may mean another host; give a Service's URL its namespace"
                ));
            }
            let query = format!("ALERTS{{{}}}", [matchers, vec![NOT_OVERDUE.into()]].concat().join(", "));
            migration.set("gates", json!([{"name": "alerts", "prometheus": {"url": url, "blockIf": query}}]));
        }
        None if matchers.is_empty() => {}
        None => migration.notes.push(
            "not carried over: --alert-filter-regexp and --alert-firing-only do nothing without --prometheus-url"
                .into(),
        ),
    }
    Ok(())
}

/// Where a path in kured's container is on the host. One that is not mounted is the host's already.
fn on_host(install: Install, path: &str) -> String {
    let through = |mount: &Value| {
        let rest = std::path::Path::new(path).strip_prefix(text(&mount["mountPath"])).ok()?;
        let volume = items(&install.pod()["volumes"]).iter().find(|volume| volume["name"] == mount["name"])?;
        let folder = std::path::Path::new(volume["hostPath"]["path"].as_str()?).join(text(&mount["subPath"]));
        Some(folder.join(rest).to_string_lossy().trim_end_matches('/').to_owned())
    };
    items(&install.container["volumeMounts"]).iter().filter_map(through).next_back().unwrap_or_else(|| path.into())
}

fn carry_agent(install: Install, flags: &mut Flags, migration: &mut Migration) -> Result<(), SettingError> {
    let sentinel =
        on_host(install, &flags.text("reboot-sentinel").unwrap_or_else(|| "/var/run/reboot-required".into()));
    let in_run = sentinel.strip_prefix("/var").unwrap_or(&sentinel).strip_prefix("/run/");
    let mut agent = vec![match (flags.text("reboot-sentinel-command"), in_run) {
        (Some(command), _) => {
            migration
                .notes
                .push("note: --reboot-sentinel-command must exit 0 or 1; any other code means \"cannot tell\"".into());
            format!("--sentinel-command={command}")
        }
        (None, Some(file)) => format!("--sentinel=/host/run/{file}"),
        (None, None) => format!("--sentinel-command=test -e {}", shlex::try_quote(&sentinel)?),
    }];
    let method = flags.parsed("reboot-method", "command or signal", |it| {
        ["command", "signal"].into_iter().find(|known| *known == it)
    })?;
    let is_plain = |command: &String| matches!(Vec::from_iter(command.split_whitespace())[..], [program, "reboot"] if program.ends_with("systemctl"));
    let command = flags.text("reboot-command").filter(|command| method != Some("signal") && !is_plain(command));
    agent.extend(command.map(|command| format!("--reboot-command={command}")));
    if flags.text("reboot-signal").is_some_and(|signal| signal != "39") && method == Some("signal") {
        migration.skip_flag("reboot-signal", "the agent asks logind for an ordinary reboot");
    } else if method == Some("signal") {
        migration.skip_flag("reboot-method", "the agent asks logind, which has the same effect as the signal");
    }
    if agent.iter().any(|flag| !flag.starts_with("--sentinel=")) {
        agent.push("--on-host".into());
    }
    agent.extend(flags.duration("period")?.map(|period| format!("--check-interval={}", show_duration(period))));
    agent.push("--kured-metric".into());
    flags
        .text("metrics-port")
        .filter(|port| port != "8080")
        .inspect(|_| migration.skip_flag("metrics-port", "the agent serves on 8080"));
    flags
        .text("log-format")
        .filter(|it| it != "json")
        .inspect(|_| migration.skip_flag("log-format", "the shipped agent logs JSON"));
    migration.agent_flags = agent;
    Ok(())
}
