//! Initializers hold a Pod or a Job in order, and the reaper lets nothing be held for ever.

use keelson_testbed::{repository, workloads::pod_template};

use crate::support::*;

const PENDING: &str = "initializers.keelson.dev/pending";

fn initializer(resource: &str, extra: Value) -> Value {
    merged(json!({"rules": creating(resource), "failurePolicy": "Fail", "timeout": "1h", "initializer": {}}), extra)
}

async fn create_pod(world: &World, api: &Api, app: &str, extra: Value) -> String {
    let pod = merged(merged(pod_template(app), json!({"metadata": {"name": app}})), extra);
    let pods = format!("/api/v1/namespaces/{}/pods", world.namespace);
    api.try_create(&pods, pod).await.unwrap();
    format!("{pods}/{app}")
}

fn leaving(rest: &str) -> Value {
    json!({"metadata": {"annotations": {PENDING: rest}}})
}

async fn runs(world: &World, pod: &str) -> Value {
    let running = until("the pod to run", async || {
        Some(world.api.get(pod).await).filter(|pod| pod["status"]["phase"] == "Running")
    })
    .await;
    assert!(
        !json!([running["metadata"]["labels"], running["metadata"]["annotations"]]).to_string().contains("keelson.dev"),
        "{running}"
    );
    running
}

/// An account that may patch pods, and initialize this step.
async fn controller_of(world: &World, step: &str) -> Api {
    let kubeconfig = world.add_account(&world.namespace, step).await;
    let rules = json!([
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["patch"]},
        {"apiGroups": ["keelson.dev"], "resources": ["admissionsteps"], "resourceNames": [step], "verbs": ["initialize"]},
    ]);
    let (rbac, name) = ("rbac.authorization.k8s.io", format!("{}-{step}", world.namespace));
    let object = |kind: &str| json!({"apiVersion": format!("{rbac}/v1"), "kind": kind, "metadata": {"name": name}});
    world.api.apply(merged(object("ClusterRole"), json!({"rules": rules}))).await;
    let subjects = [json!({"kind": "ServiceAccount", "name": step, "namespace": world.namespace})];
    world
        .api
        .apply(merged(
            object("ClusterRoleBinding"),
            json!({"roleRef": {"apiGroup": rbac, "kind": "ClusterRole", "name": name}, "subjects": subjects}),
        ))
        .await;
    world.await_right(&format!("{}:{step}", world.namespace), json!({"verb": "patch", "resource": "pods"})).await;
    Api::connect(&kubeconfig).await
}

#[tokio::test]
async fn a_pod_is_scheduled_only_after_its_initializers_in_order_and_its_creator_cannot_skip_them() {
    let (world, _, _operator) = world_with_admission(1).await;
    let (tenant, volumes, secrets) = (
        world.tenant(&world.namespace).await,
        controller_of(&world, "volumes").await,
        controller_of(&world, "secrets").await,
    );
    world.api.active_step("secrets", initializer("pods", json!({"after": ["volumes"]}))).await;
    world.api.active_step("volumes", initializer("pods", json!({}))).await;
    let pod = create_pod(&world, &tenant.api, "web", leaving("")).await;
    let held = world.api.get(&pod).await;
    assert_eq!(held["metadata"]["annotations"][PENDING], "volumes,secrets");
    assert_says(text(&held["metadata"]["annotations"]["initializers.keelson.dev/creator"]), &["deployer"]);

    for (who, forgery) in [
        (&tenant.api, leaving("secrets")),
        (&tenant.api, json!({"spec": {"schedulingGates": null}})),
        (&tenant.api, json!({"metadata": {"labels": {"initializers.keelson.dev/held": null}}})),
        (&tenant.api, json!({"metadata": {"annotations": {"initializers.keelson.dev/since": "volumes@x@0"}}})),
        (&secrets, leaving("volumes")),
        (&secrets, leaving("secrets")),
        (&volumes, leaving("")),
    ] {
        assert_says(&who.try_patch(&pod, forgery).await.unwrap_err().message, &["only volumes may"]);
    }
    tenant.api.try_patch(&pod, json!({"metadata": {"labels": {"mine": "yes"}}})).await.unwrap();
    volumes.try_patch(&pod, leaving("secrets")).await.unwrap();
    until("the clock of the second", async || {
        text(&world.api.get(&pod).await["metadata"]["annotations"]["initializers.keelson.dev/since"])
            .starts_with("secrets@")
    })
    .await;
    assert!(world.api.get(&pod).await["spec"]["nodeName"].is_null());
    secrets.try_patch(&pod, leaving("")).await.unwrap();
    runs(&world, &pod).await;

    let controller = Api::connect(&world.account("admission").await).await;
    assert_says(
        &controller.try_patch(&pod, json!({"metadata": {"labels": {"a": "b"}}})).await.unwrap_err().message,
        &["only what initializers hold"],
    );
}

#[tokio::test]
async fn a_dead_initializer_is_reaped_under_both_policies_also_when_the_leader_is_killed_in_between() {
    let (world, _, operator) = world_with_admission(1).await;
    for (step, policy) in [("lenient", "Ignore"), ("strict", "Fail")] {
        world
            .api
            .active_step(
                step,
                initializer("pods", json!({"failurePolicy": policy, "objectSelector": {"matchLabels": {"app": step}}})),
            )
            .await;
    }
    let (lenient, strict) = (
        create_pod(&world, &world.api, "lenient", json!({})).await,
        create_pod(&world, &world.api, "strict", json!({})).await,
    );
    let since = async |pod: &str| {
        world.api.get(pod).await["metadata"]["annotations"]["initializers.keelson.dev/since"].as_str().map(String::from)
    };
    for pod in [&lenient, &strict] {
        until("the clock", async || since(pod).await).await;
    }
    drop(operator);
    for step in ["lenient", "strict"] {
        world.api.patch(&format!("{STEPS}/{step}"), json!({"spec": {"timeout": "3s"}})).await;
    }
    world.vacate_lease("admission").await;
    let _operator = world.start_admission(&[]).await;

    runs(&world, &lenient).await;
    assert_says(
        &world.event("Pod", "lenient", "InitializerSkipped").await,
        &["initializer lenient did not finish in 3s", "Ignore"],
    );
    assert_says(&world.event("Pod", "strict", "InitializerTimedOut").await, &["was deleted", "initializer strict"]);
    assert!(world.api.get(&strict).await.is_null());
}

#[tokio::test]
async fn daemons_mirrors_and_pods_that_name_their_node_are_never_held() {
    let (world, _, operator) = world_with_admission(1).await;
    world.api.active_step("slow", initializer("pods", json!({}))).await;
    world.workload("DaemonSet", "network", 1, json!({})).await;
    world.pod("placed", "node-1", json!({})).await;
    world.pod("static", "node-1", json!({"metadata": {"annotations": {"kubernetes.io/config.mirror": "x"}}})).await;
    let held = create_pod(&world, &world.api, "ordinary", json!({})).await;
    assert_eq!(world.api.get(&held).await["spec"]["schedulingGates"], json!([{"name": "keelson.dev/initializers"}]));
    world.api.delete(&format!("{STEPS}/slow")).await;
    runs(&world, &held).await;

    world.api.active_step("slow", initializer("pods", json!({}))).await;
    drop(operator);
    world.workload("DaemonSet", "while-down", 1, json!({})).await;
    world.pod("placed-while-down", "node-1", json!({})).await;
}

#[tokio::test]
async fn a_job_is_suspended_until_its_initializers_are_done_and_stays_so_if_its_creator_asked() {
    let (world, _, _operator) = world_with_admission(1).await;
    let tenant = world.tenant(&world.namespace).await;
    world.api.active_step("data", initializer("jobs", json!({}))).await;
    for (name, suspend) in [("eager", false), ("patient", true)] {
        let held = world
            .api
            .apply(merged(
                job(name, 600),
                json!({"metadata": {"namespace": world.namespace}, "spec": {"suspend": suspend}}),
            ))
            .await;
        let path = path_of(&held);
        assert_eq!(held["spec"]["suspend"], true);
        assert_says(
            &tenant.api.try_patch(&path, json!({"spec": {"suspend": false}})).await.unwrap_err().message,
            &["only data may"],
        );
        world.api.patch(&path, leaving("")).await;
        until("the release", async || world.api.get(&path).await["metadata"]["annotations"][PENDING].is_null()).await;
        assert_eq!(world.api.get(&path).await["spec"]["suspend"], suspend);
    }
    until("the pod", async || world.pods("eager").await.len() == 1).await;
    assert_eq!(
        world.api.step("odd", initializer("configmaps", json!({}))).await["conditions"][0]["reason"],
        "InvalidSpec"
    );
}

#[tokio::test]
async fn cleanup_removes_the_registration_and_releases_every_hold_with_or_without_a_controller() {
    for is_running in [true, false] {
        let (world, server, operator) = world_with_admission(1).await;
        world.api.active_step("slow", initializer("pods", json!({}))).await;
        world.api.active_step("guard", server.step("deny", json!({}))).await;
        let held = create_pod(&world, &world.api, "web", json!({})).await;
        let _operator = is_running.then_some(operator);
        assert_says(&keelson(&world, &["cleanup", "--dry-run"]).await, &["would remove", "would release"]);
        assert!(trail(&world).await.is_err());
        keelson(&world, &["cleanup"]).await;
        runs(&world, &held).await;
        if is_running {
            condition_says(&world, &format!("{STEPS}/guard"), "Active", "Paused").await;
        }
        until("the cluster to take writes", async || trail(&world).await.is_ok()).await;
        assert!(world.api.list(WEBHOOKS).await.is_empty());
    }
}

#[tokio::test]
async fn the_example_initializer_labels_a_pod_or_fails_it_where_its_owner_can_see() {
    let (world, _, _operator) = world_with_admission(1).await;
    let namespace = format!("/api/v1/namespaces/{}", world.namespace);
    world.api.patch(&namespace, json!({"metadata": {"labels": {"billing": "on"}}})).await;
    world.plane().kubectl(&["apply", "-f", "examples/initializer/step.yaml"]).unwrap();
    condition_says(&world, &format!("{STEPS}/cost-centre"), "Active", "Probed").await;
    let processes = keelson_testbed::process::ProcessGroup::new().unwrap();
    let path = format!("{}:{}", world.plane().binaries().display(), std::env::var("PATH").unwrap());
    let mut script = std::process::Command::new(repository().join("examples/initializer/initializer.sh"));
    script
        .env_clear()
        .env("PATH", path)
        .env("HOME", processes.folder())
        .env("KUBECONFIG", world.plane().account("default", "cost-centre", Value::Null).await);
    let _initializer = processes.spawn("initializer", &mut script).unwrap();

    let mut replicas = merged(deployment("web", 1), json!({"kind": "ReplicaSet"}));
    replicas["metadata"]["namespace"] = json!(world.namespace);
    world.api.apply(replicas).await;
    assert_says(
        &world.event("ReplicaSet", "web", "InitializerFailed").await,
        &["initializer cost-centre failed it", "has no label cost-centre"],
    );
    world.api.patch(&namespace, json!({"metadata": {"labels": {"cost-centre": "4711"}}})).await;
    until("a labelled pod to run", async || {
        world
            .pods("web")
            .await
            .iter()
            .any(|pod| pod["status"]["phase"] == "Running" && pod["metadata"]["labels"]["cost-centre"] == "4711")
    })
    .await;
}

#[tokio::test]
async fn where_no_step_matches_a_hold_cannot_be_made_in_another_users_name() {
    let world = world(0).await;
    let marks = json!({"name": "forged", "labels": {"initializers.keelson.dev/held": "true"},
        "annotations": {PENDING: "cost-centre", "initializers.keelson.dev/creator": "another"}});
    let pods = format!("/api/v1/namespaces/{}/pods", world.namespace);
    let refusal = world.api.try_create(&pods, merged(pod_template("forged"), json!({"metadata": marks}))).await;
    assert_says(&refusal.unwrap_err().message, &["only Keelson writes the marks"]);
}
