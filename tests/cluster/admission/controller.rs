//! The chain, through a real API server.

use crate::support::*;

#[tokio::test]
async fn steps_named_against_their_order_run_in_the_declared_one_as_explain_says() {
    let (world, server, _operator) = world_with_admission(0).await;
    world.api.active_step("a-policy", server.step("append/policy", json!({"after": ["m-sidecar", "absent"]}))).await;
    world.api.active_step("m-sidecar", server.step("append/sidecar", json!({"failurePolicy": "Ignore"}))).await;
    world.api.active_step("pods-only", server.step("deny", json!({"rules": creating("pods")}))).await;
    world.api.active_step("z-secrets", server.step("append/secrets", json!({"before": ["m-sidecar"]}))).await;
    assert_eq!((trail(&world).await.unwrap().as_str(), server.calls()), ("secrets sidecar policy", 3));
    let status = world.api.get(&format!("{STEPS}/a-policy")).await["status"].take();
    assert_eq!(status["position"], 4);
    assert_says(text(&status["problems"][0]), &["no step is named absent"]);

    let file = world.file(&[config_map("settings", "x")]);
    let explained: Value =
        serde_json::from_str(&keelson(&world, &["explain", "-f", &file, "-n", &world.namespace, "-o", "json"]).await)
            .unwrap();
    let running: Vec<_> =
        items(&explained["steps"]).iter().filter(|step| step["runs"] == true).map(|step| text(&step["name"])).collect();
    assert_eq!(running, ["z-secrets", "m-sidecar", "a-policy"]);
    assert_says(
        &keelson(&world, &["explain", "-f", &file]).await,
        &["after z-secrets and before a-policy", "do not cover CREATE of configmaps"],
    );
    assert_says(
        &keelson(&world, &["explain", "-f", &file, "-n", "kube-system"]).await,
        &["0 steps would run", "kube-system is exempt"],
    );
}

#[tokio::test]
async fn a_request_right_after_active_always_meets_the_step_even_on_a_replica_that_does_not_lead() {
    let (world, server) = (world(0).await, StepServer::start("127.0.0.1", &[]).await);
    let (account, serving) = (world.account("admission").await, keelson_testbed::process::free_port());
    let leader = world.spawn_admission(&account, keelson_testbed::process::free_port(), serving, &[]);
    until("the leader", async || leader.leads()).await;
    let standby = world.spawn_admission(&account, serving, serving, &[]);
    until("the standby", async || standby.is_ready()).await;
    for round in 0..100 {
        // Every other round, the resource is new to the registration too.
        let resource = ["configmaps", "secrets"][round / 2 % 2];
        let policy = ["Fail", "Ignore"][round % 2];
        world
            .api
            .active_step(
                "step",
                server.step(&format!("append/{round}"), json!({"rules": creating(resource), "failurePolicy": policy})),
            )
            .await;
        let path = format!("/api/v1/namespaces/{}/{resource}?dryRun=All", world.namespace);
        let created = world.api.try_create(&path, json!({"metadata": {"name": "probe"}})).await.unwrap();
        assert_eq!(created["metadata"]["annotations"]["trail"], round.to_string());
    }
}

#[tokio::test]
async fn selectors_see_what_earlier_steps_wrote_and_the_chain_runs_once_however_labels_change() {
    let (world, server, _operator) = world_with_admission(0).await;
    let fresh =
        json!({"objectSelector": {"matchExpressions": [{"key": "done", "operator": "NotIn", "values": ["yes"]}]}});
    world.api.active_step("a", server.step("label/done/yes", fresh)).await;
    world
        .api
        .active_step(
            "b",
            server.step(
                "append/b",
                json!({"failurePolicy": "Ignore", "objectSelector": {"matchLabels": {"done": "yes"}}}),
            ),
        )
        .await;
    let created = world
        .api
        .try_create(&format!("/api/v1/namespaces/{}/configmaps", world.namespace), json!({"metadata": {"name": "m"}}))
        .await;
    assert_eq!(created.unwrap()["metadata"]["annotations"], json!({"trail": "b"}));
    let forged =
        json!({"metadata": {"name": "forged", "labels": {"done": "yes"}, "annotations": {"keelson.dev/chained": "0"}}});
    let created = world.api.try_create(&format!("/api/v1/namespaces/{}/configmaps", world.namespace), forged).await;
    assert_eq!(created.unwrap()["metadata"]["annotations"], json!({"trail": "b"}));
}

#[tokio::test]
async fn a_denial_and_a_warning_carry_the_steps_name_and_a_denial_ends_the_chain() {
    let (world, server, _operator) = world_with_admission(0).await;
    world.api.active_step("advisor", server.step("warn", json!({}))).await;
    let created = world
        .plane()
        .kubectl_command()
        .args(["create", "configmap", "m", "-n", &world.namespace])
        .stdin(std::process::Stdio::null())
        .stdout(std::process::Stdio::null())
        .stderr(std::process::Stdio::piped())
        .spawn();
    let output = tokio::task::spawn_blocking(|| created.unwrap().wait_with_output().unwrap()).await.unwrap();
    assert_says(&String::from_utf8_lossy(&output.stderr), &["Warning: step advisor: mind the gap"]);

    world
        .api
        .active_step("guard", server.step("deny", json!({"failurePolicy": "Ignore", "before": ["advisor"]})))
        .await;
    let calls = server.calls();
    assert_says(&trail(&world).await.unwrap_err(), &["step guard denied the request: not on my watch"]);
    assert_eq!(server.calls(), calls + 1);
}

#[tokio::test]
async fn a_step_that_misbehaves_is_called_once_and_gets_its_failure_policy_by_name() {
    let (world, server, operator) = world_with_admission(0).await;
    world.api.active_step("zz-last", server.step("append/last", json!({}))).await;
    for (path, why) in [
        ("hang", "no answer in 1s"),
        ("reset", "step reset failed"),
        ("garbage", "not an AdmissionReview"),
        ("error", "HTTP 500: out of order"),
        ("wrong-uid", "another uid"),
        ("huge", "limit of 7 MiB"),
        ("bad-patch", "does not apply at /absent"),
    ] {
        let timeout = if path == "hang" { "1s" } else { "20s" };
        world.api.active_step(path, server.step(path, json!({"timeout": timeout}))).await;
        let calls = server.calls();
        assert_says(
            &trail(&world).await.unwrap_err(),
            &[&format!("step {path} failed, and its failurePolicy is Fail"), why],
        );
        assert_eq!(server.calls(), calls + 1);
        world.api.active_step(path, server.step(path, json!({"timeout": timeout, "failurePolicy": "Ignore"}))).await;
        assert_eq!(trail(&world).await.unwrap(), "last");
        assert!(
            operator.metric(&format!("keelson_admission_steps_total{{step=\"{path}\",outcome=\"failed\"}}"))
                >= Some(2.0)
        );
        assert_eq!(warning(&world, "AdmissionStep", path, why).await["count"], 1);
        world.api.delete(&format!("{STEPS}/{path}")).await;
    }
}

#[tokio::test]
async fn slow_steps_share_one_deadline_so_that_the_api_server_always_gets_an_answer() {
    let (world, server, _operator) = world_with_admission(0).await;
    for name in ["first", "second"] {
        world.api.active_step(name, server.step("hang", json!({"timeout": "29s", "failurePolicy": "Ignore"}))).await;
    }
    world.api.active_step("third", server.step("append/third", json!({}))).await;
    let path = format!("/api/v1/namespaces/{}/configmaps?timeout=3s", world.namespace);
    let refusal = world.api.try_create(&path, json!({"metadata": {"name": "m"}})).await.unwrap_err();
    assert_says(&refusal.message, &["step third failed", "used up the chain's time"]);
}

#[tokio::test]
async fn a_cycle_is_named_affects_only_its_members_and_drops_no_fail_closed_step() {
    let (world, server, _operator) = world_with_admission(0).await;
    let guarded = json!({"after": ["egg"], "objectSelector": {"matchLabels": {"guard": "yes"}}});
    world.api.active_step("bystander", server.step("append/bystander", json!({"after": ["hen"]}))).await;
    world.api.active_step("hen", server.step("append/hen", guarded)).await;
    let status =
        world.api.step("egg", server.step("append/egg", json!({"after": ["hen"], "failurePolicy": "Ignore"}))).await;
    assert!(status["conditions"][0]["reason"] == "Cycle" && status["position"].is_null(), "{status}");
    warning(&world, "AdmissionStep", "hen", "a cycle among egg, hen").await;
    until("the chain to know", async || trail(&world).await.unwrap() == "bystander").await;
    assert_says(
        &trail_in(&world.api, &world.namespace, json!({"guard": "yes"})).await.unwrap_err(),
        &["step hen failed", "cycle"],
    );
}

#[tokio::test]
async fn a_service_is_reached_on_its_only_port_and_what_is_wrong_with_a_reference_shows_on_the_step() {
    let (world, _, _operator) = world_with_admission(0).await;
    let server = StepServer::start("127.0.0.1", &[format!("injector.{}.svc", world.namespace)]).await;
    let step = |ca_bundle: &str| {
        let service = json!({"namespace": world.namespace, "name": "injector", "path": "/append/injected"});
        json!({"rules": creating("configmaps"), "failurePolicy": "Fail", "webhook": {"service": service, "caBundle": ca_bundle}})
    };
    // No cluster IP leads anywhere here. `make e2e` has real ones.
    let with_ports = async |ports: &[u16]| {
        let ports = Value::from_iter(ports.iter().map(|port| json!({"name": format!("p{port}"), "port": port})));
        let spec = json!({"type": "ExternalName", "externalName": "127.0.0.1", "ports": ports});
        world.api.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "injector", "namespace": world.namespace}, "spec": spec})).await;
    };
    let path = format!("{STEPS}/injector");
    assert_eq!(world.api.step("injector", step("bm90IFBFTQ==")).await["conditions"][0]["reason"], "InvalidCABundle");
    assert_eq!(world.api.step("injector", step(&server.ca_bundle)).await["conditions"][0]["reason"], "ServiceNotFound");
    with_ports(&[server.port, 80]).await;
    condition_says(&world, &path, "Active", "AmbiguousPort").await;
    with_ports(&[server.port]).await;
    condition_says(&world, &path, "Active", "Probed").await;
    assert_eq!(trail(&world).await.unwrap(), "injected");

    let stranger = StepServer::start("127.0.0.1", &[]).await;
    let status = world.api.step("injector", step(&stranger.ca_bundle)).await;
    assert_eq!(status["conditions"][0]["reason"], "CertificateNotTrusted");
    assert_says(&trail(&world).await.unwrap_err(), &["step injector failed", "certificate"]);
}

#[tokio::test]
async fn a_match_condition_that_fails_or_cannot_be_compiled_gets_the_failure_policy_by_name() {
    let (world, server, _operator) = world_with_admission(0).await;
    let step = |expression: &str| {
        server.step("append/seen", json!({"matchConditions": [{"name": "wanted", "expression": expression}]}))
    };
    world.api.active_step("step", step("object.metadata.labels.wanted == 'yes'")).await;
    for (wanted, expected) in [("yes", "seen"), ("no", "")] {
        assert_eq!(trail_in(&world.api, &world.namespace, json!({"wanted": wanted})).await.unwrap(), expected);
    }
    assert_says(&trail(&world).await.unwrap_err(), &["step step failed", "match condition wanted: it reads a field"]);
    let file = world.file(&[config_map("settings", "x")]);
    assert_says(&keelson(&world, &["explain", "-f", &file]).await, &["if its matchConditions hold"]);

    let status = world.api.step("step", step("authorizer.path('/').check('get').allowed()")).await;
    assert_eq!(status["conditions"][0]["reason"], "InvalidSpec");
    assert_says(&trail(&world).await.unwrap_err(), &["match condition wanted", "is not supported"]);
}

#[tokio::test]
async fn a_star_stands_for_every_operation() {
    let (world, server, _operator) = world_with_admission(0).await;
    let rule = merged(creating("configmaps")[0].take(), json!({"operations": ["*"]}));
    let guarded = json!({"rules": [rule], "objectSelector": {"matchLabels": {"guard": "yes"}}});
    let maps = format!("/api/v1/namespaces/{}/configmaps", world.namespace);
    world.api.try_create(&maps, json!({"metadata": {"name": "m", "labels": {"guard": "yes"}}})).await.unwrap();
    world.api.active_step("guard", server.step("deny", guarded)).await;
    let refusals = [
        trail_in(&world.api, &world.namespace, json!({"guard": "yes"})).await.unwrap_err(),
        world.api.try_patch(&format!("{maps}/m"), json!({"data": {"a": "b"}})).await.unwrap_err().message,
        world.api.send(http::Method::DELETE, &format!("{maps}/m"), "", &Value::Null).await.unwrap_err().message,
    ];
    refusals.iter().for_each(|refusal| assert_says(refusal, &["step guard denied"]));
}

#[tokio::test]
async fn wildcards_and_a_missing_failure_policy_are_refused() {
    let (world, server) = (world(0).await, StepServer::start("127.0.0.1", &[]).await);
    for (field, value, why) in [
        ("/rules/0/resources", json!(["*"]), "wildcards are refused"),
        ("/rules/0/resources", json!(["pods/*"]), "wildcards are refused"),
        ("/rules/0/apiGroups", json!(["*"]), "wildcards are refused"),
        ("/failurePolicy", Value::Null, "failurePolicy"),
        ("/webhook", Value::Null, "one of webhook and initializer"),
    ] {
        let mut spec = server.step("warn", json!({}));
        *spec.pointer_mut(field).unwrap() = value;
        let step = json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "AdmissionStep", "metadata": {"name": "s"}, "spec": spec});
        assert_says(&world.api.try_create(STEPS, step).await.unwrap_err().message, &[why]);
    }
}

#[tokio::test]
async fn the_guides_step_and_commands_work_as_written() {
    let (world, _, _operator) = world_with_admission(0).await;
    let example = include_str!("../../../docs/admission.md").split("```").nth(1).unwrap().strip_prefix("yaml").unwrap();
    let example = example.replace("namespace: mesh", &format!("namespace: {}", world.namespace));
    world.api.apply_text(&format!("{STEPS}/sidecar"), &example).await;
    // The leader dials it to see its certificate, so it must be on loopback.
    let ports = [json!({"port": keelson_testbed::process::free_port()})];
    let spec = json!({"type": "ExternalName", "externalName": "127.0.0.1", "ports": ports});
    let metadata = json!({"name": "injector", "namespace": world.namespace});
    world.api.apply(json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec})).await;
    let labels = json!({"metadata": {"labels": {"mesh": "on"}}});
    world.api.patch(&format!("/api/v1/namespaces/{}", world.namespace), labels).await;

    let kubectl = |line: &str| world.plane().kubectl(&Vec::from_iter(line.split(' '))).unwrap();
    kubectl("wait --for=condition=Active admissionstep/sidecar");
    assert_says(&kubectl("get admissionsteps --sort-by=.status.position"), &["sidecar", "True"]);
    let file = world.file(&[json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "web"}})]);
    assert_says(&keelson(&world, &["explain", "-f", &file, "-n", &world.namespace]).await, &["1 step would run"]);
}
