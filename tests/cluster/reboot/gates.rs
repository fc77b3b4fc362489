//! Gates before a turn, and hooks within one.

use keelson_testbed::prometheus::Prometheus;

use crate::support::*;

async fn set_health(world: &World, name: &str, health: &str) {
    world
        .api
        .apply(merged(
            config_map(name, health),
            json!({"metadata": {"namespace": world.namespace, "labels": {"storage": ""}}}),
        ))
        .await;
}

async fn closed(world: &World, why: &str) {
    until(&format!("a gate that says {why:?}"), async || {
        let status = &world.api.get(&format!("{POLICIES}/all")).await["status"];
        status["state"] == "GateClosed" && text(&status["message"]).contains(why)
    })
    .await;
}

#[tokio::test]
async fn a_gate_that_cannot_be_read_or_compiled_is_closed_and_says_why() {
    let (mut world, _operator) = world_with_policy(1, json!({"mode": "Observe"})).await;
    world.discard_plane_afterwards();
    world.node(1).need_reboot();
    let maps = |more| json!({"resource": merged(json!({"apiVersion": "v1", "kind": "ConfigMap", "namespace": world.namespace}), more)});
    for (gate, why) in [
        (json!({"resource": {"apiVersion": "ceph.rook.io/v1", "kind": "CephCluster", "name": "main"}}), "CephCluster"),
        (maps(json!({"name": "ceph", "ready": "self.data.key =="})), "does not compile"),
        (json!({"prometheus": {"url": "http://127.0.0.1:1", "blockIf": "ALERTS"}}), "cannot be reached"),
        (maps(json!({"name": "ceph", "ready": "self.data.key == 'ok'"})), "keelson.dev/aggregate-to-reboot"),
    ] {
        world.policy("all", json!({"gates": [merged(json!({"name": "storage"}), gate)]})).await;
        closed(&world, why).await;
    }
    assert_says(&world.event("RebootPolicy", "all", "RebootBlocked").await, &["gate storage"]);

    let metadata = json!({"name": "gates", "labels": {"keelson.dev/aggregate-to-reboot": "true"}});
    let rules = json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["list", "watch"]}]);
    world.api.apply(json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": metadata, "rules": rules})).await;
    closed(&world, "there is no ConfigMap ceph").await;
    set_health(&world, "ceph", "degraded").await;
    closed(&world, "ConfigMap ceph is Progressing").await;
    assert_says(&keelson(&world, &["why", "node/node-1"]).await, &["gate storage of policy all is closed"]);
    assert_eq!(world.peak_cordoned(), 0);
    set_health(&world, "ceph", "ok").await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn every_match_must_be_ready_and_stay_so_after_each_turn() {
    let gate = |namespace: &str, allow_empty: bool| {
        let resource = json!({"apiVersion": "apps/v1", "kind": "Deployment", "namespace": namespace, "selector": {}, "allowEmpty": allow_empty});
        json!({"gates": [{"name": "apps", "for": "3s", "resource": resource}]})
    };
    let (world, _operator) = world_with_policy(2, gate("nowhere", false)).await;
    world.node(1).need_reboot();
    closed(&world, "set allowEmpty").await;

    world.deploy("good", 1, json!({})).await;
    world.stall_pods("bad", true);
    world.api.apply(merged(deployment("bad", 1), json!({"metadata": {"namespace": world.namespace}}))).await;
    world.policy("all", gate(&world.namespace, true)).await;
    closed(&world, "Deployment bad").await;
    world.node(2).need_reboot();
    world.stall_pods("bad", false);
    let (first, second) = (world.reaches("node-1", "Succeeded").await, world.reaches("node-2", "Succeeded").await);
    let time = |request: &Value, field: &str| text(&request["status"][field]).parse::<jiff::Timestamp>().unwrap();
    assert!(time(&second, "startedAt").duration_since(time(&first, "finishedAt")).as_secs() >= 2);
}

#[tokio::test]
#[ignore = "needs Prometheus, from the PATH or conda-forge"]
async fn a_firing_alert_blocks_unless_the_query_leaves_it_out() {
    let world = world(2).await;
    let prometheus = Prometheus::start(&world).await;
    let gate =
        |query: &str| json!({"gates": [{"name": "alerts", "prometheus": {"url": prometheus.url, "blockIf": query}}]});
    world.policy("all", gate("ALERTS{")).await;
    let _operator = world.start_operator().await;
    prometheus.set_firing(true).await;
    world.node(1).need_reboot();
    closed(&world, "parse error").await;

    world.policy("all", gate(r#"ALERTS{severity="critical"}"#)).await;
    closed(&world, "the query returns Trouble").await;
    world.policy("all", gate(r#"ALERTS{severity="critical", alertname!~"Trouble|A&B"}"#)).await;
    world.reaches("node-1", "Succeeded").await;

    world.policy("all", gate(r#"ALERTS{severity="critical"}"#)).await;
    world.node(2).need_reboot();
    closed(&world, "the query returns Trouble").await;
    prometheus.set_firing(false).await;
    world.reaches("node-2", "Succeeded").await;
}

#[tokio::test]
#[ignore = "needs Prometheus, from the PATH or conda-forge"]
async fn a_gate_signs_in_with_a_password_and_a_certificate() {
    /// bcrypt of "secret".
    const HASH: &str = "$2b$04$NvDi2WU8rA6XL8AVhCQkXuD6SIrkuHXhhUpCynXCifAPhf1eLpAsW";
    let world = world(1).await;
    let key = |name: &str| world.plane().kubeconfig().with_file_name(name);
    let tls = json!({
        "cert_file": key("server.crt"), "key_file": key("server.key"),
        "client_ca_file": key("ca.crt"), "client_auth_type": "RequireAndVerifyClientCert",
    });
    let web = json!({"tls_server_config": tls, "basic_auth_users": {"keelson": HASH}});
    let prometheus = Prometheus::start_with(&world, &[], web).await;
    let query = json!({"url": prometheus.url.replace("http", "https"), "blockIf": "ALERTS", "authSecret": "prom"});
    world.policy("all", json!({"gates": [{"name": "alerts", "prometheus": query}]})).await;
    let operator = world.start_operator().await;
    world.node(1).need_reboot();
    closed(&world, "authSecret keelson-system/prom cannot be used: it does not exist").await;

    let sign_in = async |password: &str| {
        let pem = |name| std::fs::read_to_string(key(name)).unwrap();
        let data = json!({
            "username": "keelson", "password": password,
            "ca.crt": pem("ca.crt"), "tls.crt": pem("server.crt"), "tls.key": pem("server.key"),
        });
        let metadata = json!({"name": "prom", "namespace": "keelson-system"});
        world.api.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})).await;
    };
    sign_in("mistaken").await;
    closed(&world, "401").await;
    sign_in("secret\n").await;
    world.reaches("node-1", "Succeeded").await;
    assert!(!operator.process.log().contains("mistaken"));
}

#[tokio::test]
async fn a_closed_gate_is_named_for_every_node_and_a_person_may_pass_it() {
    let gate = |name: &str| json!({"name": name, "prometheus": {"url": "http://127.0.0.1:1", "blockIf": "ALERTS"}});
    let (world, _operator) = world_with_policy(3, json!({"gates": [gate("ceph"), gate("alerts")]})).await;
    for machine in &world.machines {
        machine.need_reboot();
    }
    for machine in &world.machines {
        says(&world, &machine.name, "gate ceph").await;
    }
    let misspelt = world.keelson(&["reboot", "node-3", "--ignore=gate/cpeh"]).await;
    assert_says(&misspelt.stderr, &["\"cpeh\"", "ceph"]);
    keelson(&world, &["reboot", "node-3", "--ignore=gate/ceph"]).await;
    says(&world, "node-3", "gate alerts").await;
    keelson(&world, &["reboot", "node-3", "--ignore=gate/alerts", "--wait"]).await;
    assert_eq!([1, 2, 3].map(|number| world.node(number).orders()), [0, 0, 1]);
}

const ANSWER: &str = "example.com/done";

async fn answer(world: &World) {
    world.api.patch(&world.node(1).path(), json!({"metadata": {"annotations": {ANSWER: "true"}}})).await;
}

async fn at_stage(world: &World, stage: &str) -> Value {
    until(stage, async || {
        Some(world.node(1).node().await).filter(|node| node["metadata"]["labels"]["keelson.dev/stage"] == stage)
    })
    .await
}

#[tokio::test]
async fn hooks_hold_each_stage_and_no_old_answer_counts() {
    let hooks =
        ["BeforeDrain", "BeforeReboot", "AfterReboot"].map(|stage| json!({"stage": stage, "annotation": ANSWER}));
    let (world, _operator) = world_with_policy(2, json!({"hooks": hooks})).await;
    world.pod("app", "node-1", json!({})).await;
    answer(&world).await;
    world.node(1).need_reboot();
    for (stage, cordoned, pods, orders) in
        [("BeforeDrain", false, 1, 0), ("BeforeReboot", true, 0, 0), ("AfterReboot", true, 0, 1)]
    {
        let node = at_stage(&world, stage).await;
        assert_says(message(&world.reaches("node-1", "WaitingForHook").await), &[stage, ANSWER]);
        assert!(node["metadata"]["annotations"][ANSWER].is_null());
        assert_eq!(
            (node["spec"]["unschedulable"] == true, world.pods("app").await.len(), world.node(1).orders()),
            (cordoned, pods, orders),
            "{stage}"
        );
        answer(&world).await;
    }
    world.reaches("node-1", "Succeeded").await;
    until_no_marks(&world).await;
    assert!(world.node(1).node().await["metadata"]["annotations"][ANSWER].is_null());
}

#[tokio::test]
async fn a_hook_that_never_answers_times_out_by_name() {
    for (stage, event, orders) in
        [("BeforeDrain", "RebootBlocked", 0), ("BeforeReboot", "DrainAborted", 0), ("AfterReboot", "RebootFailed", 1)]
    {
        let (world, _operator) =
            world_with_policy(1, json!({"hooks": [{"stage": stage, "annotation": ANSWER, "timeout": "1s"}]})).await;
        world.node(1).need_reboot();
        assert_says(&world.event("Node", "node-1", event).await, &[stage, ANSWER, "1s"]);
        until_no_marks(&world).await;
        assert_eq!(world.node(1).orders(), orders);
    }
}
