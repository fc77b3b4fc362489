//! `keelson wait`, `apply --wait` and `why`.

use keelson_testbed::{tenant::CustomKind, workloads::pod_template};

use crate::support::*;

#[tokio::test]
async fn a_custom_resource_is_awaited_until_its_controller_reports_on_this_generation() {
    let (world, tenant) = world_with_tenant().await;
    let kind = CustomKind::with_status();
    kind.install(&world, &tenant).await;
    let output = apply(&world, &tenant, "app", &[kind.object("paul")], &["--wait", "--timeout=11s"], 1).await;
    assert_says(&output, &["timed out", "its controller has written no status"]);

    let object = format!("octopodes.{}/paul", kind.group());
    let waiting = world.spawn(&tenant.kubeconfig, &["wait", &object, "-n", &world.namespace]);
    for (status, shown) in [
        (json!({"observedGeneration": 1}), "follows no convention"),
        (
            json!({"conditions": [{"type": "Ready", "status": "False", "reason": "Growing", "message": "3 of 8 arms"}]}),
            "3 of 8 arms",
        ),
        (json!({"observedGeneration": "1", "conditions": [{"type": "Ready", "status": "True"}]}), "1 object ready"),
    ] {
        assert_eq!(waiting.exit_status(), None);
        world.api.patch(&format!("{}/status", kind.path(&world.namespace, "paul")), json!({"status": status})).await;
        waiting.logged(shown).await;
    }
    assert!(waiting.exited().await.success());
}

#[tokio::test]
async fn a_kind_that_declares_a_status_and_never_writes_it_does_not_hang() {
    let (world, tenant) = world_with_tenant().await;
    let kind = CustomKind::new(json!({"subresources": {"status": {}}}));
    kind.install(&world, &tenant).await;
    let output = apply(&world, &tenant, "app", &[kind.object("paul")], &["--wait"], 0).await;
    assert_says(&output, &["nothing reports on it"]);
}

#[tokio::test]
async fn rules_from_a_file_come_before_the_clusters() {
    let world = world(0).await;
    world.api.apply(merged(config_map("flags", "off"), json!({"metadata": {"namespace": world.namespace}}))).await;
    let rule = |ready: &str| json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "ReadinessRule", "metadata": {"name": "flags"}, "spec": {"kind": "ConfigMap", "ready": ready}});
    world.api.apply(rule("self.data.key == 'on'")).await;
    assert_says(&keelson(&world, &["why", "cm/flags", "-n", &world.namespace]).await, &["Progressing: not yet true"]);
    keelson(
        &world,
        &["wait", "cm/flags", "-n", &world.namespace, "--rules", &world.file(&[rule("self.data.key == 'off'")])],
    )
    .await;
    let ran = world.keelson(&["wait", "cm/flags", "--rules", &world.file(&[rule("self.data.key ==")])]).await;
    assert!(ran.code == 2 && ran.stderr.contains("does not compile"), "{ran:?}");
}

#[tokio::test]
async fn a_rollout_that_quota_forbids_fails_at_once_with_the_quota() {
    let (world, tenant) = world_with_tenant().await;
    let quota = json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "none", "namespace": world.namespace}, "spec": {"hard": {"pods": "0"}}});
    let path = path_of(&world.api.apply(quota).await);
    until("the quota", async || world.api.get(&path).await["status"]["used"].is_object()).await;
    assert_says(
        &apply(&world, &tenant, "app", &[deployment("web", 1)], &["--wait", "--timeout=1h"], 1).await,
        &["1 object failed", "exceeded quota: none"],
    );
}

#[tokio::test]
async fn why_follows_owners_down_to_the_cause() {
    let (world, tenant) = world_with_tenant().await;
    let nowhere =
        merged(deployment("nowhere", 1), json!({"spec": {"template": {"spec": {"nodeSelector": {"gpu": "yes"}}}}}));
    let balancer = merged(service("shop"), json!({"spec": {"type": "LoadBalancer"}}));
    world.stall_pods("web", true);
    apply(&world, &tenant, "app", &[nowhere, deployment("web", 1), balancer.clone()], &[], 0).await;
    let why = async |object: &str, cause: &str| {
        until(cause, async || {
            Some(run(&world, &tenant, &["why", object], 0).await).filter(|output| output.contains(cause))
        })
        .await
    };
    assert_says(
        &why("deploy/nowhere", "Unschedulable").await,
        &["Deployment/nowhere is Progressing", "  ReplicaSet/", "    Pod/", "node affinity/selector"],
    );

    let pod =
        until("the pod", async || world.pods("web").await.pop().filter(|pod| pod["status"]["phase"] == "Running"))
            .await;
    for (state, cause) in [
        (
            json!({"state": {"waiting": {"reason": "ImagePullBackOff", "message": "app: not found"}}}),
            "ImagePullBackOff: app: not found",
        ),
        (
            json!({"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": {"exitCode": 3}}}),
            "exited with 3",
        ),
    ] {
        let status = json!({"status": {"containerStatuses": [merged(json!({"name": "app", "image": "app"}), state)]}});
        world.api.patch(&format!("/api/v1/namespaces/{}/pods/{}/status", world.namespace, name(&pod)), status).await;
        why("deployment.apps/web", cause).await;
    }

    let about = json!({"kind": "Service", "name": "shop", "namespace": world.namespace, "uid": live(&world, &balancer).await["metadata"]["uid"]});
    let event = json!({"metadata": {"name": "e"}, "involvedObject": about, "type": "Warning", "reason": "SyncFailed", "message": "DnsRecordInUse\u{1b}[2J"});
    world.api.try_create(&format!("/api/v1/namespaces/{}/events", world.namespace), event).await.unwrap();
    assert!(!why("svc/shop", "SyncFailed: DnsRecordInUse").await.contains('\x1b'));
    world
        .api
        .patch(
            &format!("{}/status", path_in(&world, &balancer)),
            json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.7"}]}}}),
        )
        .await;
    assert_says(&run(&world, &tenant, &["wait", "svc/shop"], 0).await, &["at 192.0.2.7"]);
}

#[tokio::test]
async fn an_idle_claim_a_suspended_job_and_an_ignored_ingress_are_not_waited_for() {
    let (world, tenant) = world_with_tenant().await;
    let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "late"}, "provisioner": "example.com/late", "volumeBindingMode": "WaitForFirstConsumer"});
    world.api.apply(class).await;
    let claim = |class: &str| {
        json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": class},
        "spec": {"storageClassName": class, "accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}})
    };
    let template = merged(pod_template("job"), json!({"spec": {"restartPolicy": "Never"}}));
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": {"suspend": true, "template": template}});
    let ingress = json!({"apiVersion": "networking.k8s.io/v1", "kind": "Ingress", "metadata": {"name": "in", "annotations": {"keelson.dev/readiness": "ignore"}},
        "spec": {"defaultBackend": {"service": {"name": "web", "port": {"number": 80}}}}});
    let output = apply(&world, &tenant, "app", &[claim("late"), job, ingress], &["--wait"], 0).await;
    assert_says(&output, &["idle: it binds when a pod first uses it", "1 suspended as asked"]);

    apply(&world, &tenant, "other", &[claim("absent")], &["--wait", "--timeout=2s"], 1).await;
}

#[tokio::test]
async fn a_missing_verb_is_named_and_never_taken_for_absence() {
    let (world, tenant) = world_with_tenant().await;
    world.stall_pods("web", true);
    apply(&world, &tenant, "app", &[deployment("web", 1)], &[], 0).await;
    let reader = world.add_account(&world.namespace, "reader").await;
    let wait = async || world.keelson_as(&reader, &["wait", "deploy/web", "-n", &world.namespace]).await.stderr;
    assert_says(&wait().await, &["cannot get deployments", &world.namespace, "verbs: [get]"]);
    world
        .grant(
            &world.namespace,
            "reader",
            json!([{"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["get", "list"]}]),
        )
        .await;
    assert_says(&wait().await, &["{apiGroups: [\"apps\"], resources: [deployments], verbs: [watch]}"]);
    assert_says(&run(&world, &tenant, &["wait", "deploy/wbe"], 1).await, &["was not found"]);
}

#[tokio::test]
async fn a_pause_that_the_manifest_did_not_ask_for_is_not_done() {
    let (world, tenant) = world_with_tenant().await;
    let web = deployment("web", 1);
    apply(&world, &tenant, "app", std::slice::from_ref(&web), &["--wait"], 0).await;
    world.api.patch(&path_in(&world, &web), json!({"spec": {"paused": true}})).await;
    assert_says(&apply(&world, &tenant, "app", &[web], &["--wait", "--timeout=1s"], 1).await, &["timed out"]);
}

#[tokio::test]
async fn a_retry_does_not_pass_a_job_that_failed_and_expired() {
    let (world, tenant) = world_with_tenant().await;
    let job = merged(job("migrate", 0), json!({"spec": {"backoffLimit": 0}}));
    let waiting = world.spawn(
        &tenant.kubeconfig,
        &["apply", "app", "-n", &world.namespace, "--wait", "-f", &world.file(std::slice::from_ref(&job))],
    );
    waiting.logged("1 running").await;
    world.finish_pod("migrate", "Failed").await;
    assert_eq!(waiting.exited().await.code(), Some(1));
    until("the TTL", async || live(&world, &job).await.is_null()).await;
    assert_says(&apply(&world, &tenant, "app", &[job], &["--wait"], 1).await, &["failed, and its TTL has removed it"]);
}
