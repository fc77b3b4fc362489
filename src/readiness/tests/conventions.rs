//! Statuses in the styles that controllers use. They are invented, and model-labelled.

use super::*;

/// `Name=Status/Reason@minute`, with all but the name optional.
fn conditions(list: &str) -> String {
    let condition = |entry: &str| {
        let (entry, minute) = entry.split_once('@').unwrap_or((entry, ""));
        let (entry, reason) = entry.split_once('/').unwrap_or((entry, ""));
        let (name, status) = entry.split_once('=').unwrap_or((entry, "True"));
        let time = (!minute.is_empty()).then(|| format!("2027-01-01T00:0{minute}:00Z"));
        json!({"type": name, "status": status, "reason": reason, "lastTransitionTime": time})
    };
    format!("status: {{conditions: {}}}", Value::from_iter(list.split(' ').map(condition)))
}

#[track_caller]
fn assert_states(cases: &[(&str, &str, State)]) {
    let misses = cases.iter().filter_map(|(kind, body, state)| {
        let whole = if body.contains(':') { body.to_string() } else { conditions(body) };
        let verdict = judge(&object("example.com/v1", kind, &whole), &Rules::default());
        (verdict.state != *state).then(|| format!("{kind} {body}: {verdict:?}"))
    });
    assert_eq!(misses.collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn a_step_is_not_the_outcome() {
    assert_states(&[
        ("Widget", "Created", Progressing),
        ("Widget", "Launched Initialized", Progressing),
        ("Widget", "Synced/ReconcileSuccess", Progressing),
        ("Widget", "Ready/Reconciling", Progressing),
        ("Widget", "Available Progressing/RevisionCreated", Progressing),
        ("Widget", "status: {phase: Created}", Progressing),
        ("Widget", "status: {state: LAUNCHED}", Progressing),
        (
            "Widget",
            "status: {conditions: [{type: Running, status: 'True', message: a reconcile is running}]}",
            Progressing,
        ),
        ("Widget", "spec: {replicas: 2}, status: {synced: true}", Progressing),
        ("Widget", "spec: {image: a}, status: {syncStatus: Succeeded}", Progressing),
        ("Widget", "status: {phase: Running, currentVersion: '1.2', targetVersion: '1.3'}", Progressing),
        ("CacheCluster", "Reconciled ConfigApplied", Progressing),
        ("CacheCluster", "ReconcileSuccess", Progressing),
        ("VirtualMachine", "Launched Registered", Progressing),
        ("TrainingJob", "Created Running", Progressing),
        ("TrainingJob", "Admitted QuotaReserved", Progressing),
        ("TrainingJob", "VolumesReady", Progressing),
        ("CacheCluster", "status: {phase: Created, networkReady: true}", Progressing),
        ("DiskBackup", "status: {phase: Running}", Progressing),
        ("DiskRestore", "status: {phase: Accepted}", Progressing),
        ("QueueUser", "Requested", Progressing),
    ]);
}

#[test]
fn a_step_is_enough_beside_an_outcome_or_where_nothing_follows_it() {
    assert_states(&[
        ("Widget", "Synced/ReconcileSuccess Ready/Available", Ready),
        ("Widget", "Accepted", Ready),
        ("Widget", "Ready/NothingPending", Ready),
        ("Widget", "Ready/ProvisioningSucceeded", Ready),
        ("Widget", "status: {phase: Running, currentVersion: 1.3.2, targetVersion: '1.3'}", Ready),
        ("CacheCluster", "Reconciled Available", Ready),
        ("CacheCluster", "status: {phase: Reconciled, readyNodes: 3, desiredNodes: 3}", Ready),
        ("TrainingJob", "Created Running=False Succeeded", Ready),
        ("TrainingJob", "Created Running Succeeded", Ready),
        ("MirroredSecret", "Synced", Ready),
        ("QueueUser", "status: {phase: Created}", Ready),
    ]);
}

#[test]
fn past_phases_are_not_the_present() {
    let at = |minute| format!("time: '2027-01-01T00:0{minute}:00Z'");
    assert_states(&[
        ("Widget", "Pending@1 Creating@2 Running@3", Ready),
        ("Widget", "Running@3 Failed@2 Pending@1", Ready),
        ("Widget", "Pending Ready", Ready),
        ("Widget", "Pending@1 Ready@2 Failed@3", Failed),
        ("Widget", "Ready@1 Pending@2", Progressing),
        ("Widget", "Pending@1 Ready@1", Progressing),
        ("Widget", "Provisioning@1 NetworkReady@2", Progressing),
        ("Widget", "Degraded@1 Available@2", Failed),
        ("Widget", "Upgrading@1 Ready@2", Progressing),
        ("Widget", "RestartPending@1 Ready@2", Progressing),
        (
            "Widget",
            &format!("status: {{conditions: [{{type: Creating, {}}}, {{type: Running, {}}}]}}", at(1), at(2)),
            Ready,
        ),
        ("Widget", "status: {phases: [{phase: Pending}, {phase: Running}]}", Ready),
        ("Widget", &format!("status: {{states: [{{state: Failed, {}}}, {{state: Ready, {}}}]}}", at(2), at(1)), Failed),
        ("Widget", &format!("status: {{statuses: [{{state: Ready, {}}}, {{state: Odd, {}}}]}}", at(1), at(2)), Unknown),
        ("Widget", "status: {phase: Ready, phases: [{phase: Pending}]}", Ready),
        ("Widget", "status: {phase: Ready, recentRuns: [{phase: Failed}]}", Ready),
        ("Widget", "status: {state: Ready, lastState: Failed}", Ready),
        ("Widget", "status: {phase: Ready, phases: [{name: a, phase: Pending}, {name: b, phase: Done}]}", Progressing),
    ]);
}

#[test]
fn less_common_statuses_are_read() {
    assert_states(&[
        ("Widget", "status: Ready", Ready),
        ("Widget", "status: {stage: Provisioning}", Progressing),
        ("Widget", "status: {succeeded: true}", Ready),
        ("Widget", "status: {state: Unbound}", Progressing),
        ("Widget", "status: {healthyMembers: 1, expectedMembers: 3}", Progressing),
        ("Widget", "status: {ready: 2, total: 2}", Ready),
        ("Widget", "status: {phase: Active, validationErrors: [no such zone]}", Failed),
        ("Widget", "Degraded=False", Ready),
        ("CacheCluster", "Degraded=False", Unknown),
        ("AccessPolicy", "status: {observedGeneration: 2, policyID: a1}", Ready),
        ("AccessPolicy", "status: {observedGeneration: 2, code: 7}", Unknown),
        ("AccessPolicy", "status: {lastFailureTime: '2027'}", Unknown),
        ("CronReport", "spec: {schedule: '@daily'}, status: {lastScheduleTime: '2027'}", Ready),
    ]);
}

#[test]
fn settings_need_no_status_unless_a_controller_has_them_in_hand() {
    assert_states(&[
        ("ReportTemplate", "spec: {}", Ready),
        ("QueueMonitor", "spec: {selector: {}}", Ready),
        ("ProxyConfig", "metadata: {finalizers: [a/b]}", Progressing),
        ("UptimeMonitor", "spec: {url: a}", Progressing),
        ("AccessPolicy", "spec: {}", Progressing),
    ]);
}
