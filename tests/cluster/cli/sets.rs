//! What the commands on sets accept, and what they say.

use crate::support::*;

#[tokio::test]
async fn input_that_leaves_out_part_of_the_folder_prunes_nothing_until_the_user_insists() {
    let (world, tenant) = world_with_tenant().await;
    let folder = world.folder().join("manifests");
    std::fs::create_dir_all(folder.join("db")).unwrap();
    for name in ["web", "old", "db/db"] {
        std::fs::write(
            folder.join(format!("{name}.json")),
            config_map(name.rsplit('/').next().unwrap(), "").to_string(),
        )
        .unwrap();
    }
    let folder = folder.to_str().unwrap();
    run(&world, &tenant, &["apply", "-R", "-f", folder, "app"], 0).await;
    for part in [folder.to_owned(), format!("{folder}/web.json"), format!("{folder}/db")] {
        assert_says(
            &run(&world, &tenant, &["apply", "app", "-f", &part], 2).await,
            &["nothing was changed", "--force-prune"],
        );
    }
    std::fs::remove_file(format!("{folder}/old.json")).unwrap();
    assert_says(&run(&world, &tenant, &["apply", "app", "-R", "-f", folder], 0).await, &["configmap/old pruned"]);
    assert_says(
        &run(&world, &tenant, &["apply", "app", "-f", folder, "--force-prune"], 0).await,
        &["configmap/db pruned"],
    );
    let files = [format!("{folder}/web.json"), "db.json".into()];
    assert_says(&run(&world, &tenant, &["apply", "-f", &files[0], &files[1]], 2).await, &["needs a name"]);
}

#[tokio::test]
async fn the_servers_warnings_are_shown_and_its_refusals_are_sentences() {
    let (world, tenant) = world_with_tenant().await;
    let labels = json!({"metadata": {"labels": {"pod-security.kubernetes.io/warn": "restricted"}}});
    world.api.patch(&format!("/api/v1/namespaces/{}", world.namespace), labels).await;
    let output = apply(&world, &tenant, "app", &[deployment("web", 0), job("task", 600)], &[], 0).await;
    assert_says(&output, &["warning: ", ".yaml:1: Deployment", "would violate PodSecurity \"restricted"]);

    let containers = |container: Value| json!({"spec": {"template": {"spec": {"containers": [merged(json!({"name": "app", "image": "new"}), container)]}}}});
    let objects = [
        merged(job("task", 600), containers(json!({}))),
        merged(deployment("a", 0), containers(json!({"env": [{"name": "PORT", "value": 80}]}))),
        merged(deployment("b", 0), containers(json!({"args": "--one"}))),
        merged(deployment("c", 0), json!({"spec": {"replicas": 1.5}})),
        merged(deployment("e", 0), containers(json!({"resources": {"limits": {"cpu": 0.5, "memory": "2GB"}}}))),
        merged(deployment("d", 0), json!({"spec": {"replicas": "2"}})),
    ];
    let output = apply(&world, &tenant, "app", &objects, &[], 1).await;
    let says = [
        "spec.template: field is immutable",
        "keelson.dev/replace",
        "[name=\"PORT\"].value must be text",
        "args must be a list",
        "limits.memory must be a quantity",
        "spec.replicas must be a whole number",
        "spec.replicas must be a number",
    ];
    assert_says(&output, &says);
    assert!(!output.contains(['{', '&']) && !output.contains("Go struct"), "{output}");
}

#[tokio::test]
async fn a_wait_shows_a_pods_trouble_at_once_and_its_log_only_on_the_terminal() {
    let (world, tenant) = world_with_tenant().await;
    let _logs = world.serve_logs("panic: no database\u{1b}[2J").await;
    world.crash_pods("web", true);
    let nowhere =
        merged(deployment("nowhere", 1), json!({"spec": {"template": {"spec": {"nodeSelector": {"gpu": "yes"}}}}}));
    let objects = [deployment("web", 1), nowhere];
    let waiting = world
        .spawn(&tenant.kubeconfig, &["apply", "app", "-n", &world.namespace, "-f", &world.file(&objects), "--wait"]);
    for trouble in ["CrashLoopBackOff: container app exited with 1", "Unschedulable"] {
        waiting.logged(trouble).await;
    }
    drop(waiting);

    let failed = apply(&world, &tenant, "app", &objects, &["--wait", "--timeout=1s"], 1).await;
    for output in [failed, run(&world, &tenant, &["why", "set/app"], 0).await] {
        assert_says(&output, &["the last lines of container app", "| panic: no database", "previous=true"]);
        assert!(!output.contains('\x1b'));
    }
    assert!(!live(&world, &config_map("keelson-set-app", "")).await.to_string().contains("no database"));

    let reader = Tenant { kubeconfig: world.add_account(&world.namespace, "reader").await, ..tenant };
    let rules = json!([{"apiGroups": ["", "apps"], "resources": ["pods", "events", "deployments", "replicasets"], "verbs": ["get", "list"]}]);
    world.grant(&world.namespace, "reader", rules).await;
    assert_says(&run(&world, &reader, &["why", "deploy/web"], 0).await, &["is not shown", "resources: [pods/log]"]);
}

#[tokio::test]
async fn sets_are_listed_awaited_and_reported_as_json() {
    let (world, tenant) = world_with_tenant().await;
    let json_of = async |arguments: &[&str]| {
        let output =
            world.keelson_as(&tenant.kubeconfig, &[arguments, &["-n", &world.namespace, "-o=json"]].concat()).await;
        serde_json::from_str::<Value>(&output.stdout).unwrap()
    };
    let report = json_of(&["apply", "app", "--wait", "-f", &world.file(&[deployment("web", 1)])]).await;
    assert_eq!(
        (&report["revision"]["state"], &report["objects"][0]["action"], &report["error"]),
        (&json!("Ready"), &json!("created"), &Value::Null)
    );
    let refused = json_of(&["apply", "app", "-f", &world.file(&[config_map("Bad", "")])]).await;
    assert_says(text(&refused["error"]), &["nothing was changed"]);
    let listed = json_of(&["sets"]).await;
    assert_eq!(
        ["name", "state", "revision", "objects"].map(|field| listed[0][field].clone()),
        [json!("app"), json!("Ready"), json!(1), json!(1)]
    );
    assert_says(&keelson(&world, &["sets", "-A"]).await, &[&world.namespace, "set/app"]);
    assert_says(&run(&world, &tenant, &["wait", "set/app"], 0).await, &["1 object ready"]);

    world.api.delete(&path_in(&world, &deployment("web", 0))).await;
    assert_says(&run(&world, &tenant, &["wait", "set/app"], 1).await, &["/web: it was deleted"]);
    assert_says(&run(&world, &tenant, &["why", "set/app"], 0).await, &["/web does not exist", "0 of 1 object ready"]);
}

#[tokio::test]
async fn a_namespace_is_created_on_request_and_another_user_can_be_acted_as() {
    let (world, _tenant) = world_with_tenant().await;
    let (namespace, file) = (format!("{}-new", world.namespace), world.file(&[config_map("c", "")]));
    let command = ["apply", "app", "-n", &namespace, "-f", &file];
    assert_says(&world.keelson(&command).await.stderr, &["not found"]);
    keelson(&world, &[&command[..], &["--create-namespace", "--dry-run"]].concat()).await;
    assert_eq!(world.api.get(&format!("/api/v1/namespaces/{namespace}")).await, Value::Null);
    assert_says(&keelson(&world, &[&command[..], &["--create-namespace"]].concat()).await, &["configmap/c created"]);
    world.api.delete(&format!("/api/v1/namespaces/{namespace}")).await;

    let deployer = format!("system:serviceaccount:{}:deployer", world.namespace);
    assert_says(
        &world.keelson(&["apply", "app", "-n", "default", "-f", &file, "--as", &deployer]).await.stderr,
        &["forbidden"],
    );
    keelson(&world, &["apply", "app", "-n", &world.namespace, "-f", &file, "--as", &deployer]).await;
}

#[tokio::test]
async fn diff_previews_a_change_to_a_bundle_or_to_its_source() {
    let (world, tenant) = world_with_tenant().await;
    let _controller = world.start_bundle_controller().await;
    let source = |value: &str| config_map("source", &config_map("settings", value).to_string());
    apply(&world, &tenant, "sources", &[source("old")], &[], 0).await;
    let spec = |inline: &str| json!({"sources": [{"configMap": "source"}], "resources": [config_map(inline, "")]});
    tenant.bundle("shop", spec("before")).await;
    tenant.reaches("shop", "Ready").await;

    run(&world, &tenant, &["diff", "--exit-code", "-f", &world.file(&[tenant.manifest("shop", spec("before"))])], 0)
        .await;
    let output =
        run(&world, &tenant, &["diff", "--exit-code", "-f", &world.file(&[tenant.manifest("shop", spec("after"))])], 1)
            .await;
    assert_says(&output, &["configmap/after created", "configmap/before pruned", "2 objects would change"]);
    assert_says(
        &run(&world, &tenant, &["diff", "bundle/shop", "-f", &world.file(&[source("new")])], 0).await,
        &["-  key: old", "+  key: new"],
    );
    assert_eq!(live(&world, &config_map("settings", "")).await["data"]["key"], "old");
}
