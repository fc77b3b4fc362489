mod conventions;
mod hints;

use std::time::Duration;

use keelson_api::readiness_rule::ReadinessRuleSpec;
use proptest::prelude::*;
use serde_json::json;

use super::{
    State::*,
    hints::{StatusHint, without_status},
    rules::CompiledRule,
    *,
};

/// `body` is the rest of a YAML flow map. The object is at generation 2.
fn object(api_version: &str, kind: &str, body: &str) -> Value {
    let mut object: Value =
        serde_saphyr::from_str(&format!("{{apiVersion: {api_version}, kind: {kind}, {body}}}")).unwrap();
    object["metadata"]["generation"] = json!(2);
    object
}

#[track_caller]
fn assert_judged(api_version: &str, kind: &str, cases: &[(&str, State, &str)]) {
    for (body, state, says) in cases {
        let verdict = judge(&object(api_version, kind, body), &Rules::default());
        assert!(
            verdict.state == *state && verdict.message.contains(says) && !verdict.rule.is_empty(),
            "{body}: {verdict:?}"
        );
    }
}

#[test]
fn deployments() {
    let full = "observedGeneration: 2, replicas: 1, updatedReplicas: 1, readyReplicas: 1, availableReplicas: 1";
    let overdue = "conditions: [{type: Progressing, status: 'False', reason: ProgressDeadlineExceeded}]";
    let quota = "conditions: [{type: ReplicaFailure, status: 'True', message: exceeded quota}]";
    assert_judged(
        "apps/v1",
        "Deployment",
        &[
            (&format!("status: {{{full}}}"), Ready, "1 of 1"),
            (&format!("status: {{{full}, {overdue}}}"), Ready, ""),
            (&format!("spec: {{replicas: 0}}, status: {{{full}}}"), Progressing, "0 are wanted"),
            (&format!("spec: {{paused: true}}, status: {{{full}}}"), Suspended, "spec.paused"),
            (&format!("status: {{observedGeneration: 1, {overdue}}}"), Progressing, "not seen"),
            (&format!("status: {{observedGeneration: 2, {overdue}}}"), Failed, "ProgressDeadlineExceeded"),
            (&format!("status: {{observedGeneration: 2, {quota}}}"), Failed, "exceeded quota"),
        ],
    );
}

#[test]
fn on_delete_and_partitions_excuse_old_pods_but_not_missing_ones() {
    let (on_delete, seen) = ("spec: {updateStrategy: {type: OnDelete}}", "observedGeneration: 2");
    let partition = "spec: {replicas: 3, updateStrategy: {rollingUpdate: {partition: 2}}}";
    assert_judged(
        "apps/v1",
        "StatefulSet",
        &[
            (&format!("{on_delete}, status: {{{seen}}}"), Progressing, "0 of 1"),
            (&format!("{on_delete}, status: {{{seen}, readyReplicas: 1}}"), Ready, ""),
            (&format!("{on_delete}, status: {{{seen}, readyReplicas: 1, availableReplicas: 0}}"), Progressing, ""),
            (&format!("{partition}, status: {{{seen}, readyReplicas: 3}}"), Progressing, "0 of 1 pods are updated"),
            (&format!("{partition}, status: {{{seen}, readyReplicas: 3, updatedReplicas: 1}}"), Ready, ""),
        ],
    );
    assert_judged(
        "apps/v1",
        "DaemonSet",
        &[
            (&format!("{on_delete}, status: {{{seen}, desiredNumberScheduled: 2}}"), Progressing, "0 of 2"),
            (
                &format!(
                    "{on_delete}, status: {{{seen}, desiredNumberScheduled: 2, numberReady: 2, numberAvailable: 2}}"
                ),
                Ready,
                "",
            ),
        ],
    );
}

#[test]
fn jobs_and_pods_are_ready_only_when_they_did_well() {
    assert_judged(
        "batch/v1",
        "Job",
        &[
            ("status: {active: 1, conditions: [{type: Suspended, status: 'False'}]}", Progressing, "1 running"),
            ("status: {conditions: [{type: Complete, status: 'True'}]}", Ready, ""),
            (
                "status: {conditions: [{type: Failed, status: 'True', reason: BackoffLimitExceeded}]}",
                Failed,
                "BackoffLimit",
            ),
            ("spec: {suspend: true}", Suspended, ""),
        ],
    );
    assert_judged(
        "batch/v1",
        "CronJob",
        &[("spec: {}", Ready, ""), ("status: {lastScheduleTime: '2027'}", Ready, "did not succeed")],
    );
    assert_judged(
        "v1",
        "Pod",
        &[
            ("status: {phase: Failed, reason: Evicted}", Failed, "Evicted"),
            (
                "status: {containerStatuses: [{name: a, state: {waiting: {reason: ImagePullBackOff}}}]}",
                Failed,
                "ImagePullBackOff",
            ),
            (
                "status: {initContainerStatuses: [{name: a, state: {waiting: {reason: CrashLoopBackOff}}, lastState: {terminated: {exitCode: 137, reason: OOMKilled}}}]}",
                Failed,
                "137 (OOMKilled)",
            ),
            (
                "status: {conditions: [{type: PodScheduled, status: 'False', reason: Unschedulable}]}",
                Progressing,
                "Unschedulable",
            ),
        ],
    );
}

#[test]
fn addresses_claims_and_the_rest() {
    assert_judged(
        "v1",
        "Service",
        &[
            ("spec: {}", Ready, ""),
            ("spec: {type: LoadBalancer, clusterIP: 10.0.0.1}", Progressing, "waiting for an address"),
            ("spec: {type: LoadBalancer}, status: {loadBalancer: {ingress: [{ip: 192.0.2.1}]}}", Ready, "192.0.2.1"),
        ],
    );
    assert_judged(
        "networking.k8s.io/v1",
        "Ingress",
        &[
            ("spec: {}", Progressing, "keelson.dev/readiness=ignore"),
            ("metadata: {annotations: {keelson.dev/readiness: ignore}}", Ready, "not judged"),
        ],
    );
    assert_judged(
        "v1",
        "PersistentVolumeClaim",
        &[("status: {phase: Lost}", Failed, ""), ("spec: {}", Progressing, "first pod")],
    );
    assert_judged(
        "autoscaling/v2",
        "HorizontalPodAutoscaler",
        &[
            (
                "status: {conditions: [{type: ScalingActive, status: 'False', reason: FailedGetResourceMetric}]}",
                Ready,
                "no metrics",
            ),
            (
                "status: {conditions: [{type: AbleToScale, status: 'False', reason: FailedGetScale}]}",
                Failed,
                "FailedGetScale",
            ),
        ],
    );
    assert_judged(
        "policy/v1",
        "PodDisruptionBudget",
        &[("status: {observedGeneration: 2}", Ready, "0 disruptions"), ("spec: {}", Progressing, "")],
    );
    assert_judged(
        "apiregistration.k8s.io/v1",
        "APIService",
        &[("status: {conditions: [{type: Available, status: 'False'}]}", Progressing, "")],
    );
    assert_judged(
        "v1",
        "ConfigMap",
        &[("data: {}", Ready, ""), ("metadata: {deletionTimestamp: x, finalizers: [a/b]}", Terminating, "a/b")],
    );
}

#[test]
fn an_unknown_kind_needs_positive_evidence() {
    let ready = "{type: Ready, status: 'True'}";
    assert_judged(
        "example.com/v1",
        "Widget",
        &[
            ("spec: {}", Progressing, "no status yet"),
            ("status: {observedGeneration: 2}", Unknown, "ReadinessRule"),
            (&format!("status: {{conditions: [{ready}]}}"), Ready, "Ready is True"),
            (&format!("status: {{observedGeneration: '1', conditions: [{ready}]}}"), Progressing, "generation 1"),
            ("status: {observedGeneration: '2', phase: Healthy}", Ready, "Healthy"),
            ("status: {observedGeneration: 7bcdbf7bd9, phase: Healthy}", Ready, ""),
            (
                "status: {conditions: [{type: Ready, status: 'True', observedGeneration: 1}]}",
                Progressing,
                "generation 1",
            ),
            (
                &format!(
                    "status: {{conditions: [{{type: Ready, status: Unknown}}, {{type: Ready, status: 'False'}}, {ready}]}}"
                ),
                Ready,
                "",
            ),
            (
                "status: {conditions: [{type: Ready, status: 'False', reason: Provisioning, message: 2 of 3}]}",
                Progressing,
                "2 of 3",
            ),
            ("status: {conditions: [{type: Ready, status: 'False', reason: InvalidConfig}]}", Failed, "InvalidConfig"),
            (&format!("status: {{conditions: [{ready}, {{type: Degraded, status: 'True'}}]}}"), Failed, "Degraded"),
            (&format!("status: {{conditions: [{ready}, {{type: Upgradeable, status: 'False'}}]}}"), Ready, ""),
            ("status: {parents: [{conditions: [{type: Accepted, status: 'False'}]}]}", Progressing, "Accepted"),
            ("status: {state: NOT_READY}", Progressing, ""),
            ("status: {phase: Running}", Ready, ""),
            ("status: {phase: Running, startedAt: x}", Progressing, ""),
            ("spec: {replicas: 3}, status: {readyReplicas: 2}", Progressing, "2 of 3"),
        ],
    );
}

#[test]
fn only_a_kind_that_shows_a_status_is_awaited_for_ever() {
    let after = |hint, seconds| without_status(hint, Duration::from_secs(seconds)).0.state;
    assert_eq!(
        [after(StatusHint::Absent, 0), after(StatusHint::Declared, 5), after(StatusHint::Shown, 9999)],
        [Progressing; 3]
    );
    assert_eq!([after(StatusHint::Absent, 3), after(StatusHint::Declared, 10)], [Ready; 2]);
}

#[test]
fn a_users_rule_comes_first_even_when_it_is_broken() {
    let state = |ready: &str, failed: Option<&str>| {
        let spec = ReadinessRuleSpec {
            group: String::new(),
            kind: "ConfigMap".into(),
            ready: ready.into(),
            failed: failed.map(Into::into),
        };
        judge(&object("v1", "ConfigMap", "data: {a: b}"), &Rules(vec![CompiledRule::compile("r", &spec).into()])).state
    };
    assert_eq!(state("self.data.a == 'b'", Some("self.data.absent == 'x'")), Ready);
    assert_eq!(state("self.data.absent == 'b'", None), Progressing);
    assert_eq!(state("true", Some("self.data.a == 'b'")), Failed);
    assert_eq!([state("self.data.a ==", None), state("slef.data.a == 'b'", None)], [Unknown; 2]);
}

#[test]
fn only_a_rule_that_hits_a_limit_is_too_costly() {
    let is_too_costly = |ready: &str| {
        let spec = ReadinessRuleSpec { group: String::new(), kind: "Secret".into(), ready: ready.into(), failed: None };
        judge(&object("v1", "Secret", "data: {}"), &Rules(vec![CompiledRule::compile("r", &spec).into()]))
            .is_too_costly()
    };
    assert!(is_too_costly(&format!("''.matches('{}')", "a".repeat(2000))) && is_too_costly(&"[".repeat(100)));
    assert!(!["true", "self.absent", "1 +", "1 / 0 == 1"].into_iter().any(is_too_costly));
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    #[test]
    fn no_status_makes_an_unobserved_or_unready_object_ready(status in crate::testing::any_json(), stale: bool) {
        let mut widget = object("example.com/v1", "Widget", "spec: {}");
        widget["status"] = json!({"part": status, "phase": "Ready"});
        match stale {
            true => widget["status"]["observedGeneration"] = json!(1),
            false => widget["status"]["conditions"] = json!([{"type": "Ready", "status": "False"}]),
        }
        prop_assert_ne!(judge(&widget, &Rules::default()).state, Ready);
    }

    #[test]
    fn any_status_of_any_kind_gets_a_verdict_with_its_rule(
        status in crate::testing::any_json(),
        kind in prop::sample::select(vec!["apps/v1 StatefulSet", "apps/v1 Deployment", "v1 Pod", "batch/v1 Job", "a.b/v1 C"]),
    ) {
        let (api_version, kind) = kind.split_once(' ').unwrap();
        let verdict = judge(&json!({"apiVersion": api_version, "kind": kind, "spec": status, "status": status}), &Rules::default());
        prop_assert!(!verdict.rule.is_empty() && verdict.message.len() <= 512);
    }
}

#[test]
fn fuzz_readiness() {
    let condition =
        json!({"type": "Ready", "status": "False", "reason": "Failed", "message": "why", "observedGeneration": 2});
    let container = json!({"name": "a", "restartCount": 3, "state": {"waiting": {"reason": "CrashLoopBackOff"}}});
    let sample = json!({
        "metadata": {"name": "a", "generation": 2, "creationTimestamp": "2027-01-01T00:00:00Z"},
        "spec": {"replicas": 3, "completions": 2, "type": "LoadBalancer", "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"partition": 1}}},
        "status": {
            "observedGeneration": 2, "replicas": 3, "readyReplicas": 2, "updatedReplicas": 3, "availableReplicas": 2, "phase": "Running",
            "desiredNumberScheduled": 3, "numberReady": 1, "conditions": [condition], "containerStatuses": [container],
        },
    });
    let sources = [
        include_str!("builtin.rs"),
        include_str!("conditions.rs"),
        include_str!("conventions.rs"),
        include_str!("evidence.rs"),
        include_str!("fields.rs"),
        include_str!("history.rs"),
        include_str!("kinds.rs"),
        include_str!("nature.rs"),
        include_str!("pod.rs"),
        include_str!("words.rs"),
        include_str!("workloads.rs"),
    ];
    let kinds = [
        "apps/v1 Deployment",
        "apps/v1 StatefulSet",
        "apps/v1 DaemonSet",
        "apps/v1 ReplicaSet",
        "batch/v1 Job",
        "v1 Pod",
        "v1 Service",
        "a.example/v1 A",
    ];
    crate::testing::fuzz::Fuzzer::run(&sources, |fuzzer| {
        let (mut sample, (version, kind)) = (sample.clone(), fuzzer.pick(&kinds).split_once(' ').unwrap());
        (sample["apiVersion"], sample["kind"]) = (version.into(), kind.into());
        let verdict = judge(&fuzzer.json(&sample), &Rules::default());
        assert!(!verdict.rule.is_empty() && crate::testing::fuzz::is_printable(&verdict.message, 1024), "{verdict:?}");
    });
}
