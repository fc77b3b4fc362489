use jiff::{SignedDuration, Timestamp};
use keelson_api::RebootPolicy;
use proptest::{collection::btree_set, prelude::*};
use serde_json::json;

use super::*;
// Only a test may import another feature: it proves that the controller reads the policy as the old tool behaved.
use crate::{json::text, reboot::model::policy::Policy};

fn workload(kind: &str, image: &str, mut container: Value) -> Value {
    container["image"] = image.into();
    container["volumeMounts"] = json!([{"name": "run", "mountPath": "/sentinel"}]);
    let volumes = json!([{"name": "run", "hostPath": {"path": "/var/run"}}]);
    let pod = json!({"containers": [container], "tolerations": [{"operator": "Exists"}], "volumes": volumes});
    json!({"kind": kind, "metadata": {"name": "old"}, "spec": {"template": {"spec": pod}}})
}

/// Words like `A=b` are variables, and the rest arguments.
fn container(line: &str) -> Value {
    let (variables, args): (Vec<_>, Vec<_>) = shlex::split(line).unwrap().into_iter().partition(|word| {
        word.split_once('=').is_some_and(|(name, _)| name.chars().all(|c| c.is_ascii_uppercase() || c == '_'))
    });
    let variable = |word: &String| word.split_once('=').map(|(name, value)| json!({"name": name, "value": value}));
    json!({"args": args, "env": Vec::from_iter(variables.iter().filter_map(variable))})
}

fn kured(line: &str) -> Result<Migration, MigrateError> {
    migrate(Tool::Kured, &[workload("DaemonSet", "kured", container(line))])
}

fn flatcar(operator: &str, agent: &str) -> Result<Migration, MigrateError> {
    let part = |kind, line| workload(kind, "flatcar-linux-update-operator", container(line));
    migrate(Tool::Flatcar, &[part("Deployment", operator), part("DaemonSet", agent)])
}

fn parsed(migration: &Migration) -> Policy {
    let policy = Policy::parse(serde_json::from_value::<RebootPolicy>(migration.policy("p")).unwrap().into());
    assert_eq!(policy.errors, [""; 0]);
    policy
}

/// Everything that differs from a migration with no settings, on one line.
fn effect(migration: Result<Migration, MigrateError>, plain: &Migration) -> String {
    let migration = match migration {
        Ok(migration) => migration,
        Err(error) => return format!("error: {error}"),
    };
    parsed(&migration);
    let fields = migration.spec.iter().filter(|(field, value)| plain.spec.get(*field) != Some(value));
    let fields = fields.map(|(field, value)| format!("{field}={}", value.to_string().replace('"', "")));
    let agent = migration.agent_flags.iter().filter(|flag| !plain.agent_flags.contains(flag));
    Vec::from_iter(fields.chain(agent.chain(&migration.notes).cloned())).join(" ")
}

fn check(table: &[(&str, &str)], run: impl Fn(&str) -> Result<Migration, MigrateError>) {
    let plain = run("").unwrap();
    for (line, expected) in table {
        let effect = effect(run(line), &plain);
        let is_right = expected.strip_suffix("...").map_or(effect == *expected, |start| effect.starts_with(start));
        assert!(is_right && !effect.contains("s3cret"), "{line}: {effect}");
    }
}

#[test]
fn every_flag_of_kured_is_carried_over_or_named() {
    let table = [
        ("--node-id=a --ds-namespace b --ds-name=c --lock-annotation=d --log-format=json --metrics-port=8080", ""),
        ("--force-reboot=false --drain-grace-period -1 --lock-ttl=0 --drain-timeout=0s --annotate-nodes=F", ""),
        ("--reboot-sentinel=/sentinel/reboot-required --reboot-command='/bin/systemctl reboot' --reboot-signal=39", ""),
        ("--period=.5h90s", "--check-interval=31m30s"),
        ("--reboot-sentinel=/sentinel/a/b", "--sentinel=/host/run/a/b"),
        ("--reboot-sentinel='/etc/a b'", "--sentinel-command=test -e '/etc/a b' --on-host"),
        ("--reboot-sentinel-command='sh -c \"! x\"'", "--sentinel-command=sh -c \"! x\" --on-host note: ..."),
        ("--reboot-method command --reboot-command=kexec", "--reboot-command=kexec --on-host"),
        ("--reboot-method=signal --reboot-command=kexec", "not carried over: --reboot-method: ..."),
        ("--reboot-method=signal --reboot-signal=40", "not carried over: --reboot-signal: ..."),
        ("--force-reboot --concurrency 3", "maxConcurrent=3 not carried over: --force-reboot: it is unsafe..."),
        ("--drain-timeout=30s1h --lock-release-delay=1500ms", "drain={timeout:1h30s} recovery={soak:2s}"),
        (
            "--reboot-days=MON,tu --reboot-days=0,Friday",
            "windows=[{days:[Mon,Tue,Fri,Sun],duration:24h,start:00:00,timeZone:UTC}]",
        ),
        (
            "--start-time=10pm --end-time=04:30am --time-zone=Asia/Tokyo",
            "windows=[{duration:6h30m,start:22:00,timeZone:Asia/Tokyo}]",
        ),
        (
            "--reboot-days=sa --start-time=22 --end-time=4:00:00",
            "windows=[{days:[Sat],duration:4h,start:00:00,timeZone:UTC},{days:[Sat],duration:2h,start:22:00,timeZone:UTC}]",
        ),
        ("--start-time=12am --end-time=12pm", "windows=[{duration:12h,start:00:00,timeZone:UTC}]"),
        ("--start-time=3 --end-time=3am", "mode=Observe ..."),
        ("--time-zone=Local", "mode=Observe ..."),
        ("--time-zone=Local TZ=Asia/Tokyo --end-time=1", "windows=[{duration:1h,start:00:00,timeZone:Asia/Tokyo}]"),
        (
            "--prometheus-url=http://p:9090",
            r"gates=[{name:alerts,prometheus:{blockIf:ALERTS{alertname!=\KeelsonRebootOverdue\},url:http://p:9090}}] note: the gate is read from...",
        ),
        (
            "--prometheus-url=http://p.ns --alert-filter-regexp=^A|B --alert-firing-only",
            r"gates=[{name:alerts,prometheus:{blockIf:ALERTS{alertname!~\.*(?:^A|B).*\, alertstate=\firing\, alertname!=\KeelsonRebootOverdue\},url:http://p.ns}}]",
        ),
        (
            "--prometheus-url=http://p.ns --alert-filter-regexp A --alert-filter-match-only=1",
            r"gates=[{name:alerts,prometheus:{blockIf:ALERTS{alertname=~\.*(?:A).*\, alertname!=\KeelsonRebootOverdue\},url:http://p.ns}}]",
        ),
        ("--prometheus-url=http://a:s3cret@p", "mode=Observe ..."),
        (
            "--blocking-pod-selector=a=b,c==d --blocking-pod-selector e",
            "blockingPods=[{matchLabels:{a:b,c:d}},{matchExpressions:[{key:e,operator:Exists}]}]",
        ),
        (
            "--blocking-pod-selector='a notin (b, c), !d'",
            "blockingPods=[{matchExpressions:[{key:a,operator:NotIn,values:[b,c]},{key:d,operator:DoesNotExist}]}]",
        ),
        ("--blocking-pod-selector=a>1", "mode=Observe ..."),
        ("--slack-hook-url=https://s3cret", "notifications=[{format:Slack}] note: ..."),
        ("KURED_CONCURRENCY=2 --concurrency=5", "maxConcurrent=2 note: both ..."),
        ("MANY=4 --concurrency=$(MANY)", "maxConcurrent=4"),
        ("KURED_BLOCKING_POD_SELECTOR=a", "not carried over: KURED_BLOCKING_POD_SELECTOR..."),
        (
            "--new-switch --concurrency=2",
            "maxConcurrent=2 not carried over: --new-switch: Keelson does not know this setting",
        ),
        ("--reboot-days=mo,funday", "error: DaemonSet old: --reboot-days: \"funday\" is not a day"),
        ("--start-time=25:00", "error: DaemonSet old: --start-time: ..."),
        ("--time-zone=Mars/Base", "error: DaemonSet old: --time-zone: ..."),
        (
            "--reboot-command='flock /l /bin/systemctl reboot'",
            "--reboot-command=flock /l /bin/systemctl reboot --on-host",
        ),
        ("--reboot-days=", "mode=Observe ..."),
        ("sh -c 'exec /usr/bin/kured --concurrency=2'", "maxConcurrent=2"),
        ("/bin/sh -c /start.sh", "error: DaemonSet old: a shell script..."),
        ("'--slack-hook-url https://s3cret'", "error: DaemonSet old: --slack-hook-url and its value..."),
        ("--period=soon", "error: DaemonSet old: --period: ..."),
    ];
    check(&table, kured);
    let named = "log-format=text metrics-host=a metrics-port=1 reboot-delay=1s drain-delay=1s drain-grace-period=5 drain-pod-selector=a \
                 skip-wait-for-delete-timeout=9 lock-ttl=1h annotate-nodes=true prefer-no-schedule-taint=a pre-reboot-node-labels=a=b \
                 post-reboot-node-labels=a=c notify-url=slack://s3cret slack-username=a slack-channel=a message-template-drain=a \
                 message-template-reboot=a message-template-uncordon=a";
    for (flag, value) in named.split(' ').filter_map(|setting| setting.split_once('=')) {
        let (variable, expected) = (flag.to_uppercase().replace('-', "_"), format!("not carried over: --{flag}: ..."));
        check(&[(&format!("--{flag}={value}"), &expected), (&format!("KURED_{variable}={value}"), &expected)], kured);
        assert!(!kured(&format!("--{flag}={value}")).unwrap().notes[0].contains("does not know"));
    }
}

#[test]
fn every_flag_of_the_update_operators_is_carried_over_or_named() {
    let operator = [
        ("-kubeconfig=a -v 4 --analytics=false", ""),
        (
            "-reboot-window-start 'thu 23:00' -reboot-window-length=1h30m",
            "windows=[{days:[Thu],duration:1h30m,start:23:00,timeZone:UTC}]",
        ),
        (
            "UPDATE_OPERATOR_REBOOT_WINDOW_START=4:5 UPDATE_OPERATOR_REBOOT_WINDOW_LENGTH=2h TZ=Europe/Oslo",
            "windows=[{duration:2h,start:04:05,timeZone:Europe/Oslo}]",
        ),
        (
            "UPDATE_OPERATOR_BEFORE_REBOOT_ANNOTATIONS=x --before-reboot-annotations=a/b,c",
            "hooks=[{annotation:a/b,stage:BeforeDrain,timeout:8760h},{annotation:c,stage:BeforeDrain,timeout:8760h}] note: both ...",
        ),
        ("--after-reboot-annotations=a", "hooks=[{annotation:a,stage:AfterReboot,timeout:8760h}]"),
        ("--reboot-window-start=14:00", "not carried over: --reboot-window-start: ..."),
        ("--reboot-window-length=1h", "not carried over: --reboot-window-length: ..."),
        ("--reboot-window-start=14:00 --reboot-window-length=0", "mode=Observe ..."),
        ("--reboot-window-start=14:00 --reboot-window-length=24h", "error: ..."),
        ("--auto-label-container-linux", "not carried over: --auto-label-container-linux: Keelson's..."),
        (
            "-new -after-reboot-annotations=a",
            "hooks=[{annotation:a,stage:AfterReboot,timeout:8760h}] not carried over: --new: ...",
        ),
        ("-manage-agent", "not carried over: --manage-agent: Keelson's..."),
        ("--agent-image-repo=a", "not carried over: --agent-image-repo: the agent..."),
    ];
    check(&operator, |line| flatcar(line, ""));
    let agent = [("--node=a", ""), ("-grace-period 90", "drain={timeout:1m30s,unmanagedPods:Block} note: ...")];
    check(&agent, |line| flatcar("", line));
    assert!(!flatcar("", "UPDATE_AGENT_FORCE_DRAIN=true").unwrap().spec.contains_key("drain"));
}

#[test]
fn a_value_is_read_from_a_config_map_and_never_guessed() {
    let from =
        json!({"env": [{"name": "KURED_CONCURRENCY", "valueFrom": {"configMapKeyRef": {"name": "m", "key": "k"}}}]});
    let (daemon_set, map) = (
        workload("DaemonSet", "kured", from),
        json!({"kind": "ConfigMap", "metadata": {"name": "m"}, "data": {"k": "3"}}),
    );
    assert_eq!(migrate(Tool::Kured, &[daemon_set.clone(), map]).unwrap().spec["maxConcurrent"], 3);
    assert_eq!(migrate(Tool::Kured, &[daemon_set]).unwrap().spec["mode"], "Observe");
}

#[test]
fn nodes_that_taints_kept_from_the_old_tool_are_not_rebooted() {
    const ROLE: &str = "node-role.kubernetes.io/control-plane";
    let node = |name: &str, label: &str, taint: &str| {
        let taints = Vec::from_iter(taint.split_once(':').map(|(key, effect)| json!({"key": key, "effect": effect})));
        json!({"kind": "Node", "metadata": {"name": name, "labels": {label: "", "pool": name}}, "spec": {"taints": taints}})
    };
    let (member, gpu) = (node("member", ROLE, &format!("{ROLE}:NoSchedule")), node("gpu", "a", "gpu:NoSchedule"));
    let spared = format!("nodeSelector={{matchExpressions:[{{key:{ROLE},operator:DoesNotExist}}]}} note: ...");
    let observes = "mode=Observe not carried over: taints keep DaemonSet old off ...";
    for (pod, nodes, expected) in [
        (json!({"tolerations": null}), vec![], "note: taints may have kept..."),
        (json!({"tolerations": [{"operator": "Exists", "effect": "NoExecute"}]}), vec![], "note: taints may..."),
        (json!({"tolerations": null}), vec![member.clone()], &spared),
        (json!({"tolerations": [{"key": ROLE, "effect": "NoExecute"}]}), vec![member.clone()], &spared),
        (json!({"tolerations": [{"key": ROLE, "effect": "NoSchedule"}]}), vec![member.clone()], ""),
        (json!({"tolerations": null}), vec![node("k3s", ROLE, "")], ""),
        (json!({"tolerations": null}), vec![member.clone(), node("k3s", ROLE, "")], observes),
        (json!({"tolerations": null}), vec![gpu.clone()], observes),
        (json!({"tolerations": [{"key": "gpu", "value": "other"}]}), vec![gpu.clone()], observes),
        (json!({}), vec![member, gpu.clone()], ""),
        (json!({"tolerations": null, "nodeSelector": {"pool": "b"}}), vec![gpu], "nodeSelector={matchLabels:{pool:b}}"),
        (json!({"tolerations": null}), vec![node("a", "a", "node.kubernetes.io/unschedulable:NoSchedule")], ""),
        (json!({"tolerations": null}), vec![node("a", "a", "soft:PreferNoSchedule")], ""),
    ] {
        let mut daemon_set = workload("DaemonSet", "kured", json!({}));
        json_patch::merge(&mut daemon_set["spec"]["template"]["spec"], &pod);
        let objects = [vec![daemon_set], nodes].concat();
        check(
            &[(&pod.to_string(), expected)],
            |row| if row.is_empty() { kured("") } else { migrate(Tool::Kured, &objects) },
        );
    }
}

#[test]
fn any_lock_made_by_hand_pauses_the_policy() {
    for (lock, is_paused, notes) in [
        (r#"{"nodeID":"manual"}"#, true, 1),
        (r#"{"nodeID":"maintenance"}"#, true, 1),
        ("stop", true, 1),
        (r#"{"nodeID":"node-1","created":"2027-01-01T00:00:00Z"}"#, false, 1),
        (r#"{"maxOwners":2,"locks":[{"nodeID":"node-1","created":"2027-01-01T00:00:00Z"}]}"#, false, 1),
        (r#"{"maxOwners":2,"locks":null}"#, false, 0),
    ] {
        let mut daemon_set = workload("DaemonSet", "kured", json!({}));
        daemon_set["metadata"]["annotations"] = json!({"weave.works/kured-node-lock": lock});
        let migration = migrate(Tool::Kured, &[daemon_set]).unwrap();
        assert_eq!((migration.is_paused, migration.notes.len()), (is_paused, notes), "{lock}");
    }
}

#[test]
fn flatcars_policy_only_observes_if_its_zone_or_its_agent_is_uncertain() {
    let part = |kind, line| workload(kind, "flatcar-linux-update-operator", container(line));
    let (operator, agent) =
        (part("Deployment", "-reboot-window-start=1:00 -reboot-window-length=1h"), part("DaemonSet", ""));
    let with = |field: &str, value: Value| {
        let mut operator = operator.clone();
        operator["spec"]["template"]["spec"]["containers"][0][field] = json!([value]);
        operator
    };
    for (objects, mode) in [
        (vec![operator.clone()], None),
        (vec![operator.clone(), agent.clone(), agent], Some("Observe")),
        (
            vec![with("env", json!({"name": "TZ", "valueFrom": {"secretKeyRef": {"name": "s", "key": "k"}}}))],
            Some("Observe"),
        ),
        (vec![with("volumeMounts", json!({"name": "zone", "mountPath": "/etc/localtime"}))], Some("Observe")),
    ] {
        let spec = Value::from(migrate(Tool::Flatcar, &objects).unwrap().spec);
        assert_eq!((spec["mode"].as_str(), text(&spec["drain"]["unmanagedPods"])), (mode, "Block"), "{objects:?}");
    }
}

#[test]
fn fuzz_migrations() {
    let line = "A=1 --period=$(A)h --reboot-days=mo,2 --start-time=10pm --end-time 4:00:01 --blocking-pod-selector='a in (b),!c' --concurrency=2";
    let sample = workload("DaemonSet", "kured", container(line));
    crate::testing::fuzz::Fuzzer::run(&[include_str!("kured.rs"), include_str!("flags.rs")], |fuzzer| {
        let mut sample = sample.clone();
        let container = &mut sample["spec"]["template"]["spec"]["containers"][0];
        container["args"] = fuzzer.json(&container["args"]);
        migrate(Tool::Kured, &[sample]).iter().for_each(|migration| drop(parsed(migration)));
    });
}

/// Half a minute into each minute of a week in which no clock changes, with its day from Sunday and its second.
fn assert_agree(migration: Migration, zone: &str, was_open: impl Fn(usize, u32) -> bool) {
    let (policy, zone) = (parsed(&migration), jiff::tz::TimeZone::get(zone).unwrap());
    let sunday: Timestamp = zone.to_timestamp("2027-01-10T00:00:30".parse().unwrap()).unwrap();
    let mut until = (Timestamp::MIN, false);
    for minute in 0..7 * 1440 {
        let time = sunday + SignedDuration::from_mins(minute.into());
        if time >= until.0 {
            let is_open = policy.calendar.in_window(time) && !migration.spec.contains_key("mode");
            until = (policy.calendar.next_change(time).unwrap_or(Timestamp::MAX), is_open);
        }
        assert_eq!(until.1, was_open(minute as usize / 1440, minute % 1440 * 60 + 30), "{time} {:?}", migration.spec);
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn kureds_window_and_the_policys_agree_at_every_minute_of_a_week(
        days in btree_set(0..7usize, 1..=7),
        start in prop_oneof![Just(0), 0..1440u32],
        end in prop_oneof![Just(0), Just(86_399), (0..1440u32).prop_map(|minute| minute * 60)],
        zone in "UTC|Asia/Kolkata|America/New_York",
    ) {
        let (start, clock) = (start * 60, |time: u32| format!("{}:{:02}:{:02}", time / 3600, time / 60 % 60, time % 60));
        let list = Vec::from_iter(days.iter().map(usize::to_string)).join(",");
        let line = format!("--reboot-days={list} --start-time={} --end-time={} --time-zone={zone}", clock(start), clock(end));
        assert_agree(kured(&line).unwrap(), &zone, |day, time| {
            days.contains(&day) && if start <= end { (start..=end).contains(&time) } else { time >= start || time <= end }
        });
    }

    #[test]
    fn flatcars_window_and_the_policys_agree_at_every_minute_of_a_week(day in prop::option::of(0..7u32), start in 0..1440u32, length in 1..10_080u32) {
        let (period, name) = day.map_or((1440, ""), |day| (10_080, ["Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat"][day as usize]));
        let length = (length % period).max(1);
        let line = format!("-reboot-window-start='{name} {}:{}' -reboot-window-length={length}m", start / 60, start % 60);
        assert_agree(flatcar(&line, "").unwrap(), "UTC", |now, time| {
            (10_080 + now as u32 * 1440 + time / 60 - day.unwrap_or(0) * 1440 - start) % period < length
        });
    }
}
