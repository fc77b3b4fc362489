//! `keelson apply`, `diff` and `delete`, as a namespace admin and with no operator.

use keelson_testbed::{outside_data, tenant::CustomKind};

use crate::support::*;

fn writes(calls: Vec<Value>) -> Vec<Value> {
    let is_write = |call: &Value| {
        !matches!(text(&call["verb"]), "get" | "list" | "watch") && !text(&call["requestURI"]).contains("dryRun")
    };
    calls.into_iter().filter(is_write).collect()
}

#[tokio::test]
#[ignore = "needs the public data in ../shared/data"]
async fn podinfo_and_a_custom_resource_apply_turn_ready_prune_and_delete() {
    let podinfo = outside_data("manifests/podinfo/kustomize");
    let (world, tenant) = world_with_tenant().await;
    let kind = CustomKind::with_status();
    kind.install(&world, &tenant).await;
    let (podinfo, octopus, path) =
        (podinfo.to_str().unwrap(), world.file(&[kind.object("paul")]), kind.path(&world.namespace, "paul"));

    let controller = async {
        until("the custom resource", async || !world.api.get(&path).await.is_null()).await;
        world.api.patch(&format!("{path}/status"), json!({"status": {"phase": "Ready"}})).await;
    };
    let command = ["apply", "app", "-f", podinfo, "-f", &octopus, "--wait"];
    let (output, ()) = tokio::join!(run(&world, &tenant, &command, 0), controller);
    assert_says(&output, &["deployment.apps/podinfo created", "4 objects ready", "no metrics yet"]);

    let mark = world.plane().audit_mark();
    assert_eq!(run(&world, &tenant, &command, 0).await.matches(" unchanged").count(), 4);
    assert_eq!(writes(world.plane().audit_since(mark)).len(), 0);

    assert_says(&run(&world, &tenant, &["apply", "app", "-f", podinfo], 0).await, &["/paul pruned"]);
    assert_eq!(world.api.get(&path).await, Value::Null);
    assert_eq!(run(&world, &tenant, &["delete", "app"], 0).await.matches(" deleted").count(), 3);
    assert_eq!(live(&world, &config_map("keelson-set-app", "")).await, Value::Null);
    assert!(world.audit().iter().all(|call| call["objectRef"]["subresource"] != "status"
        && call["objectRef"]["resource"] != "customresourcedefinitions"));
}

#[tokio::test]
#[ignore = "needs the public data in ../shared/data"]
async fn kube_prometheus_applies_in_one_run_and_its_dead_api_stops_nothing() {
    let manifests = outside_data("manifests/kube-prometheus");
    let mut world = world(1).await;
    world.discard_plane_afterwards();
    let command = ["apply", "monitoring", "-n", "monitoring", "-R", "-f", manifests.to_str().unwrap()];
    assert_eq!(keelson(&world, &command).await.matches(" created").count(), 98);

    // Its metrics API has no server here.
    let api = "/apis/apiregistration.k8s.io/v1/apiservices/v1beta1.metrics.k8s.io";
    until("the dead API", async || world.api.get(api).await["status"]["conditions"][0]["status"] == "False").await;
    assert_eq!(keelson(&world, &command).await.matches(" unchanged").count(), 98);
    keelson(
        &world,
        &["wait", "-n", "monitoring", "servicemonitor/grafana", "prometheusrule/grafana-rules", "--timeout=60s"],
    )
    .await;
    assert_says(&keelson(&world, &["delete", "monitoring", "-n", "monitoring"]).await, &["namespace/monitoring kept"]);
}

#[tokio::test]
async fn every_problem_comes_at_once_before_anything_is_written() {
    let (world, tenant) = world_with_tenant().await;
    let typed =
        |api_version: &str, kind: &str| json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "x"}});
    let objects = [
        config_map("fine", "a"),
        config_map("fine", "b"),
        typed("apps/v1", "Deploymnet"),
        typed("networking.k8s.io/v1beta1", "Ingress"),
        typed("rbac.authorization.k8s.io/v1", "ClusterRole"),
        merged(deployment("odd", 1), json!({"spec": {"replica": 2}})),
        merged(service("bad"), json!({"spec": {"ports": [{"port": 70000}]}})),
    ];
    let file = world.file(&objects);
    std::fs::write(&file, std::fs::read_to_string(&file).unwrap() + "---\nkind: [\n").unwrap();
    let mark = world.plane().audit_mark();
    let output = run(&world, &tenant, &["apply", "app", "-f", &file], 2).await;
    assert_says(
        &output,
        &[
            "7 problems, so nothing was changed",
            &format!("{file}:8: ConfigMap {}/fine: it is a duplicate of the one at {file}:1", world.namespace),
            "did you mean Deployment (apps/v1)?",
            "it serves it in networking.k8s.io/v1",
            "resources: [clusterroles], verbs: [get]",
            "spec.replica is no field of this kind",
            "70000",
            "not valid YAML",
        ],
    );
    assert_eq!(writes(world.plane().audit_since(mark)).len(), 0);

    // The rest can be applied on request, and then nothing is pruned.
    apply(&world, &tenant, "app", &[config_map("old", "a")], &[], 0).await;
    apply(&world, &tenant, "app", &[objects[0].clone(), objects[2].clone()], &["--keep-going"], 1).await;
    assert!(!live(&world, &objects[0]).await.is_null() && !live(&world, &config_map("old", "")).await.is_null());
}

#[tokio::test]
#[ignore = "needs the public data in ../shared/data"]
async fn a_removed_api_version_in_a_real_project_names_the_served_one() {
    let zelt = outside_data("manifests/zelt/combined");
    let world = world(0).await;
    let output = world.keelson(&["apply", "zelt", "-f", zelt.to_str().unwrap()]).await;
    assert!(output.code == 1 && output.stdout.is_empty(), "{output:?}");
    assert_says(&output.stderr, &["ingress.yaml:", "it serves it in networking.k8s.io/v1"]);
}

#[tokio::test]
async fn an_empty_set_and_one_too_big_for_its_inventory_are_refused() {
    let (world, tenant) = world_with_tenant().await;
    apply(&world, &tenant, "app", &[config_map("only", "a")], &[], 0).await;
    assert_says(&apply(&world, &tenant, "app", &[], &[], 2).await, &["the set is empty"]);
    let many: Vec<_> = (0..6000).map(|index| config_map(&format!("c{index}"), "")).collect();
    assert_says(&apply(&world, &tenant, "app", &many, &[], 2).await, &["would be too big"]);
    assert!(!live(&world, &config_map("only", "")).await.is_null() && live(&world, &many[0]).await.is_null());
}

#[tokio::test]
async fn an_interrupted_apply_is_pruned_by_the_next() {
    let (world, tenant) = world_with_tenant().await;
    let proxy = Proxy::start(&world, &tenant.kubeconfig).await;
    let last_write =
        proxy.park(|call| call.is_write() && call.url.contains("/deployments/") && !call.url.contains("dryRun"));
    let file = world.file(&[config_map("first", "a"), deployment("web", 1)]);
    let interrupted = world.spawn(&proxy.kubeconfig, &["apply", "app", "-n", &world.namespace, "-f", &file]);
    let last_write = last_write.await;
    drop(interrupted);
    last_write.deliver().await;

    let output = apply(&world, &tenant, "app", &[config_map("second", "a")], &[], 0).await;
    assert_says(&output, &["configmap/first pruned", "deployment.apps/web pruned"]);
}

#[tokio::test]
async fn pruning_goes_by_inventory_and_uid_and_keeps_what_it_could_not_delete() {
    let (world, tenant) = world_with_tenant().await;
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}});
    let precious =
        merged(config_map("precious", "a"), json!({"metadata": {"annotations": {"keelson.dev/prune": "false"}}}));
    let (stays, remade, denied) = (config_map("stays", "a"), config_map("remade", "a"), config_map("denied", "a"));
    apply(
        &world,
        &tenant,
        "app",
        &[stays.clone(), remade.clone(), denied.clone(), claim.clone(), precious.clone()],
        &[],
        0,
    )
    .await;

    // Two objects that the set did not create, with its label and annotation: a copy, and one of the same name.
    let copied = live(&world, &remade).await["metadata"].clone();
    world.api.delete(&path_in(&world, &remade)).await;
    for name in ["remade", "copy"] {
        let metadata =
            json!({"namespace": world.namespace, "labels": copied["labels"], "annotations": copied["annotations"]});
        world.api.apply(merged(config_map(name, "theirs"), json!({"metadata": metadata}))).await;
    }
    let proxy = Proxy::start(&world, &tenant.kubeconfig).await;
    proxy.refuse(|call| call.method == "DELETE", json!({"code": 403, "message": "User \"x\" cannot delete resource"}));
    let output = world
        .keelson_as(
            &proxy.kubeconfig,
            &["apply", "app", "-n", &world.namespace, "-f", &world.file(std::slice::from_ref(&stays))],
        )
        .await;
    assert!(output.code == 1 && output.stderr.contains("verbs: [delete]"), "{output:?}");

    assert_says(&apply(&world, &tenant, "app", &[stays], &[], 0).await, &["configmap/denied pruned"]);
    for survivor in [remade, config_map("copy", ""), claim, precious] {
        let object = live(&world, &survivor).await;
        assert!(!object.is_null() && object["metadata"]["deletionTimestamp"].is_null(), "{survivor}");
    }
}

#[tokio::test]
async fn an_object_of_another_set_is_refused_until_it_is_handed_over_alive() {
    let (world, tenant) = world_with_tenant().await;
    let shared = config_map("shared", "b");
    apply(
        &world,
        &tenant,
        "a",
        &[merged(config_map("shared", "a"), json!({"data": {"only-a": "x"}})), config_map("a", "")],
        &[],
        0,
    )
    .await;
    let uid = live(&world, &shared).await["metadata"]["uid"].clone();
    let owner = format!("set/{}/a", world.namespace);
    assert_says(
        &apply(&world, &tenant, "b", std::slice::from_ref(&shared), &[], 1).await,
        &[&format!("it belongs to {owner}"), "--take-over"],
    );

    apply(
        &world,
        &tenant,
        "b",
        &[merged(shared.clone(), json!({"metadata": {"annotations": {"keelson.dev/take-over": owner}}}))],
        &[],
        0,
    )
    .await;
    apply(&world, &tenant, "a", &[config_map("a", "")], &[], 0).await;
    let object = live(&world, &shared).await;
    assert_eq!((&object["metadata"]["uid"], &object["data"]), (&uid, &json!({"key": "b"})));
}

#[tokio::test]
async fn an_invalid_edit_leaves_the_live_object_alone() {
    let (world, tenant) = world_with_tenant().await;
    apply(&world, &tenant, "app", &[deployment("web", 0)], &[], 0).await;
    let labels = json!({"app": "renamed"});
    let edit = merged(
        deployment("web", 0),
        json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}}),
    );
    assert_says(
        &apply(&world, &tenant, "app", std::slice::from_ref(&edit), &[], 1).await,
        &["immutable", "nothing was changed"],
    );
    assert_eq!(live(&world, &edit).await["spec"]["selector"]["matchLabels"]["app"], "web");
}

#[tokio::test]
async fn replicas_go_to_an_autoscaler_without_a_dip() {
    let (world, tenant) = world_with_tenant().await;
    let (web, replicas) =
        (deployment("web", 3), async || live(&world, &deployment("web", 0)).await["spec"]["replicas"].clone());
    apply(&world, &tenant, "app", std::slice::from_ref(&web), &[], 0).await;
    let mut without = web.clone();
    without["spec"].as_object_mut().unwrap().remove("replicas");
    apply(&world, &tenant, "app", &[without], &[], 0).await;
    assert_eq!(replicas().await, 3);

    // It is not in the set, and it scales up to its minimum with no metrics.
    let spec = json!({"scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web"}, "minReplicas": 5, "maxReplicas": 9});
    let metadata = json!({"name": "web", "namespace": world.namespace});
    world.api.apply(json!({"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": metadata, "spec": spec})).await;
    until("the autoscaler", async || replicas().await == 5).await;
    assert_says(&apply(&world, &tenant, "app", &[web], &[], 0).await, &["unchanged"]);
    assert_eq!(replicas().await, 5);

    world
        .api
        .delete(&format!("/apis/autoscaling/v2/namespaces/{}/horizontalpodautoscalers/web", world.namespace))
        .await;
    apply(&world, &tenant, "app", &[deployment("web", 2)], &[], 0).await;
    assert_eq!(replicas().await, 2);
}

#[tokio::test]
async fn diff_and_dry_run_write_nothing_and_no_output_holds_a_secret() {
    let (world, tenant) = world_with_tenant().await;
    let secret = |value: Value| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"password": value}});
    let mut all = apply(
        &world,
        &tenant,
        "app",
        &[secret(json!("hunter2-old")), config_map("c", "old"), config_map("gone", "")],
        &[],
        0,
    )
    .await;
    let next = [secret(json!("hunter2-new")), config_map("c", "new\u{85}line"), config_map("added", "")];

    let mark = world.plane().audit_mark();
    let diff = run(&world, &tenant, &["diff", "app", "-f", &world.file(&next)], 0).await;
    assert_says(
        &diff,
        &["-  key: old", "+  key: ", "+  password: (hidden, new)", "configmap/added created", "configmap/gone pruned"],
    );
    run(&world, &tenant, &["diff", "app", "-f", &world.file(&next), "--exit-code"], 1).await;
    all += &(diff + &apply(&world, &tenant, "app", &next, &["--dry-run"], 0).await);
    assert_eq!(writes(world.plane().audit_since(mark)).len(), 0);

    all += &apply(&world, &tenant, "app", &next, &[], 0).await;
    assert_eq!(live(&world, &next[1]).await["data"]["key"], "new\u{85}line");
    assert_eq!(live(&world, &next[0]).await["data"]["password"], "aHVudGVyMi1uZXc=");
    all += &apply(&world, &tenant, "app", &[secret(json!(20_202_020))], &[], 2).await;
    all += &live(&world, &config_map("keelson-set-app", "")).await.to_string();
    assert!(["hunter2", "aHVudGVy", "20202020"].iter().all(|leak| !all.contains(leak)), "{all}");
}

#[tokio::test]
async fn a_set_can_bring_its_own_namespace_kind_and_rights() {
    let world = world(1).await;
    let (kind, own_namespace) = (CustomKind::new(json!({})), format!("{}-new", world.namespace));
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": own_namespace, "labels": {"testbed": ""}}});
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "app"}});
    let pod = merged(
        keelson_testbed::workloads::pod_template("app"),
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "app"}, "spec": {"serviceAccountName": "app"}}),
    );
    let file = world.file(&[kind.object("paul"), pod, account, kind.definition.clone(), namespace]);
    assert_says(
        &keelson(&world, &["apply", "app", "-n", &own_namespace, "-f", &file, "--wait"]).await,
        &["5 objects ready", "nothing reports on it"],
    );
}

#[tokio::test]
async fn an_interrupted_update_can_be_rolled_back() {
    let (world, tenant) = world_with_tenant().await;
    apply(&world, &tenant, "app", &[config_map("c", "v1")], &[], 0).await;
    let proxy = Proxy::start(&world, &tenant.kubeconfig).await;
    let write =
        proxy.park(|call| call.is_write() && call.url.contains("/configmaps/c?") && !call.url.contains("dryRun"));
    let interrupted = world.spawn(
        &proxy.kubeconfig,
        &["apply", "app", "-n", &world.namespace, "-f", &world.file(&[config_map("c", "v2")])],
    );
    let write = write.await;
    drop(interrupted);
    write.deliver().await;

    apply(&world, &tenant, "app", &[config_map("c", "v1")], &[], 0).await;
    assert_eq!(live(&world, &config_map("c", "")).await["data"]["key"], "v1");
}

#[tokio::test]
async fn a_mistyped_namespace_is_found_before_anything_is_written() {
    let world = world(0).await;
    let mistyped = merged(deployment("web", 0), json!({"metadata": {"namespace": "typo"}}));
    let output = world
        .keelson(&["apply", "app", "-n", &world.namespace, "-f", &world.file(&[config_map("c", ""), mistyped])])
        .await;
    assert!(output.code == 1 && output.stderr.contains("\"typo\" not found"), "{output:?}");
    assert_eq!(live(&world, &config_map("c", "")).await, Value::Null);
}

#[tokio::test]
async fn a_large_set_still_gets_all_its_problems_before_any_write() {
    let (world, tenant) = world_with_tenant().await;
    let mut objects: Vec<_> = (0..600).map(|index| config_map(&format!("c{index}"), &"x".repeat(index))).collect();
    objects.extend(["Bad-1", "Bad-2"].map(|name| config_map(name, "")));
    assert_says(&apply(&world, &tenant, "app", &objects, &[], 1).await, &["2 problems, so nothing was changed"]);
    assert_eq!(live(&world, &objects[0]).await, Value::Null);
}

#[tokio::test]
async fn one_invalid_object_among_hundreds_alike_stops_the_apply_before_any_write() {
    let (world, tenant) = world_with_tenant().await;
    // They differ only in digits, so no sample of them could stand for the rest.
    let with_address = |index: usize, address: &str| {
        let metadata = json!({"name": format!("e{index:03}")});
        let subsets = json!([{"addresses": [{"ip": address}], "ports": [{"port": 80}]}]);
        json!({"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": subsets})
    };
    let rules = json!([{"apiGroups": [""], "resources": ["endpoints"], "verbs": ["*"]}]);
    world.grant(&world.namespace, "deployer", rules).await;
    let mut objects: Vec<_> = (0..600).map(|index| with_address(index, "192.0.2.100")).collect();
    objects[550] = with_address(550, "192.0.2.999");
    let mark = world.plane().audit_mark();
    assert_says(
        &apply(&world, &tenant, "app", &objects, &[], 1).await,
        &["1 problem, so nothing was changed", "/e550"],
    );
    assert_eq!(writes(world.plane().audit_since(mark)).len(), 0);
}
