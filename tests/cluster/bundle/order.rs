//! Waves, hooks, replacing, restarting, pruning after readiness and deleting in reverse, by command and by Bundle.

use keelson_testbed::tenant::CustomKind;

use super::{controller::controlled, support::*};
use crate::support::*;

fn release(version: &str) -> Vec<Value> {
    vec![
        versioned("web", version),
        annotated(versioned("db", version), json!({"keelson.dev/wave": "-1"})),
        config_map(&format!("settings-{version}"), ""),
        hook("migrate", version, "pre-apply"),
        hook("smoke", version, "post-apply"),
    ]
}

/// Lets each step of [`release`] end in turn, and checks that nothing has run ahead of it.
async fn follow_release(world: &World, version: &str, before: &str) {
    let (app, settings) =
        (|name: &str| format!("{name}-{version}"), |version: &str| config_map(&format!("settings-{version}"), ""));
    until_running(world, &app("db")).await;
    assert!(world.pods(&app("migrate")).await.is_empty() && !exists(world, &settings(version)).await);
    world.stall_pods(&app("db"), false);

    until_running(world, &app("migrate")).await;
    assert!(exists(world, &settings(version)).await);
    assert_eq!(version_of(world, "web").await, before);
    world.finish_pod(&app("migrate"), "Succeeded").await;

    until_running(world, &app("web")).await;
    assert!(world.pods(&app("smoke")).await.is_empty());
    world.stall_pods(&app("web"), false);

    until_running(world, &app("smoke")).await;
    assert_eq!(exists(world, &settings(before)).await, !before.is_empty());
    world.finish_pod(&app("smoke"), "Succeeded").await;
    until("the pruning", async || !exists(world, &settings(before)).await).await;
}

fn stall(world: &World, version: &str) {
    ["db", "web"].iter().for_each(|name| world.stall_pods(&format!("{name}-{version}"), true));
}

#[tokio::test]
async fn the_command_takes_waves_and_hooks_in_order_once_for_each_revision() {
    let (world, tenant) = world_with_tenant().await;
    for (version, before) in [("v1", ""), ("v2", "v1")] {
        stall(&world, version);
        let applying = start_apply(&world, &tenant.kubeconfig, &release(version), &[]);
        follow_release(&world, version, before).await;
        ends_with(&applying, 0).await;
    }
    assert!(!apply(&world, &tenant, "app", &release("v2"), &["--wait"], 0).await.contains("job.batch"));
}

#[tokio::test]
async fn a_bundle_takes_waves_and_hooks_in_order_and_a_new_leader_runs_none_again() {
    let (world, tenant, controller) = controlled().await;
    for (version, before) in [("v1", ""), ("v2", "v1")] {
        stall(&world, version);
        tenant.bundle("shop", json!({"resources": release(version)})).await;
        follow_release(&world, version, before).await;
        assert_eq!(tenant.reaches("shop", "Ready").await, "3 objects ready");
    }
    drop(controller);
    world.vacate_lease("bundle").await;
    for gone in [hook("migrate", "", ""), config_map("settings-v2", "")] {
        world.api.delete(&format!("{}?propagationPolicy=Background", path_in(&world, &gone))).await;
    }
    let _controller = world.start_bundle_controller().await;
    world.event("Bundle", "shop", "Drifted").await;
    assert!(!exists(&world, &hook("migrate", "", "")).await);
}

#[tokio::test]
async fn a_failed_hook_stops_the_apply_and_the_next_runs_it_again() {
    let (world, tenant) = world_with_tenant().await;
    let objects = [
        versioned("web", "v1"),
        merged(hook("migrate", "v1", "pre-apply"), json!({"spec": {"ttlSecondsAfterFinished": 0}})),
    ];
    let applying = start_apply(&world, &tenant.kubeconfig, &objects, &[]);
    world.finish_pod("migrate-v1", "Failed").await;
    assert_says(&ends_with(&applying, 1).await, &["Job/migrate is Failed"]);
    assert_eq!(version_of(&world, "web").await, "");
    assert_says(&run(&world, &tenant, &["wait", "set/app"], 1).await, &["revision 1 of set/app failed"]);

    let applying = start_apply(&world, &tenant.kubeconfig, &objects, &[]);
    world.finish_pod("migrate-v1", "Succeeded").await;
    assert_says(&ends_with(&applying, 0).await, &["job.batch/migrate deleted (the hook has served)"]);
    assert_eq!(version_of(&world, "web").await, "v1");
}

#[tokio::test]
async fn a_bundles_failed_hook_stalls_it_although_the_hook_is_deleted() {
    let (world, tenant, _controller) = controlled().await;
    let migrate = annotated(hook("migrate", "v1", "pre-apply"), json!({"helm.sh/hook-delete-policy": "hook-failed"}));
    let resources = json!([versioned("web", "v1"), migrate, config_map("settings", "a")]);
    tenant.bundle("shop", json!({"resources": resources})).await;
    world.finish_pod("migrate-v1", "Failed").await;
    assert_says(&tenant.reaches("shop", "HookFailed").await, &["/migrate"]);
    until("the hook to go", async || !exists(&world, &migrate).await).await;
    world.api.delete(&path_in(&world, &config_map("settings", ""))).await;
    world.event("Bundle", "shop", "Drifted").await;
    assert!(!exists(&world, &migrate).await && version_of(&world, "web").await.is_empty());

    tenant.bundle("shop", json!({"resources": resources, "timeout": "1h"})).await;
    world.finish_pod("migrate-v1", "Succeeded").await;
    tenant.reaches("shop", "Ready").await;
}

#[tokio::test]
async fn nothing_is_pruned_until_ready_unless_pruning_comes_first() {
    let (world, tenant, _controller) = controlled().await;
    let objects = |name: &str, version: &str| [versioned(name, version), config_map(&format!("{name}-{version}"), "")];
    ["web-v2", "api-v2"].iter().for_each(|app| world.crash_pods(app, true));
    apply(&world, &tenant, "app", &objects("web", "v1"), &["--wait"], 0).await;
    let output = apply(&world, &tenant, "app", &objects("web", "v2"), &["--wait", "--timeout=1s"], 1).await;
    assert_says(&output, &["Not pruned: configmap/web-v1", "--prune-first"]);
    assert!(exists(&world, &config_map("web-v1", "")).await);
    let output =
        apply(&world, &tenant, "app", &objects("web", "v2"), &["--wait", "--timeout=1s", "--prune-first"], 1).await;
    assert_says(&output, &["configmap/web-v1 pruned"]);

    tenant.bundle("shop", json!({"resources": objects("api", "v1")})).await;
    tenant.reaches("shop", "Ready").await;
    tenant.bundle("shop", json!({"resources": objects("api", "v2")})).await;
    assert_says(&tenant.reaches("shop", "Progressing").await, &["/api-v1", "spec.pruneFirst"]);
    assert!(exists(&world, &config_map("api-v1", "")).await);
    tenant.bundle("shop", json!({"resources": objects("api", "v2"), "pruneFirst": true})).await;
    until("the pruning", async || !exists(&world, &config_map("api-v1", "")).await).await;
}

#[tokio::test]
async fn deleting_runs_its_hook_and_an_operator_outlives_what_it_finalizes() {
    let (world, tenant, _controller) = controlled().await;
    let kind = CustomKind::new(json!({}));
    kind.install(&world, &tenant).await;
    let finalized = merged(
        kind.object("paul"),
        json!({"metadata": {"finalizers": ["example.com/operator"], "annotations": {"keelson.dev/readiness": "ignore"}}}),
    );
    let (operator, path) = (deployment("operator", 0), kind.path(&world.namespace, "paul"));
    let objects = |version: &str| [operator.clone(), finalized.clone(), hook("backup", version, "pre-delete")];
    let follow = async |version: &str| {
        until_running(&world, &format!("backup-{version}")).await;
        assert!(world.api.get(&path).await["metadata"]["deletionTimestamp"].is_null());
        world.finish_pod(&format!("backup-{version}"), "Succeeded").await;
        until("the deletion", async || world.api.get(&path).await["metadata"]["deletionTimestamp"].is_string()).await;
    };
    let finalize = async || {
        assert!(exists(&world, &operator).await);
        world.api.patch(&path, json!({"metadata": {"finalizers": null}})).await;
    };

    apply(&world, &tenant, "app", &objects("v1"), &[], 0).await;
    assert!(!exists(&world, &hook("backup", "", "")).await);
    let deleting = world.spawn(&tenant.kubeconfig, &["delete", "app", "-n", &world.namespace]);
    follow("v1").await;
    deleting.logged("to go").await;
    drop(deleting);
    assert_says(
        &run(&world, &tenant, &["delete", "app", "--timeout=1s"], 1).await,
        &["timed out", "example.com/operator"],
    );
    finalize().await;
    run(&world, &tenant, &["delete", "app"], 0).await;
    assert_eq!(kubectl(&world, &tenant, &["get", "deploy,job,secret", "-o=name"]), "");

    let bundle = tenant.bundle("shop", json!({"resources": objects("v2"), "deletionPolicy": "Delete"})).await;
    tenant.reaches("shop", "Ready").await;
    tenant.api.delete(&bundle).await;
    follow("v2").await;
    tenant.reaches("shop", "Pruning").await;
    finalize().await;
    until("the Bundle to go", async || world.api.get(&bundle).await.is_null()).await;
    assert_eq!(kubectl(&world, &tenant, &["get", "deploy,job", "-o=name"]), "");
}

#[tokio::test]
async fn an_object_is_replaced_only_if_it_asks_for_it_and_the_new_one_is_valid() {
    let (world, tenant, _controller) = controlled().await;
    let replaceable = |object: Value| annotated(object, json!({"keelson.dev/replace": "true"}));
    let task = |image: &str| {
        replaceable(merged(
            job("task", 600),
            json!({"spec": {"template": {"spec": {"containers": [{"name": "app", "image": image}]}}}}),
        ))
    };
    let claim = |mode: &str| {
        replaceable(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"},
        "spec": {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}}))
    };
    let uid = async |object: &Value| live(&world, object).await["metadata"]["uid"].clone();
    apply(&world, &tenant, "app", &[task("v1"), claim("ReadWriteOnce")], &[], 0).await;
    let first = uid(&task("")).await;
    assert_says(
        &apply(&world, &tenant, "app", &[task(""), claim("ReadWriteOnce")], &[], 1).await,
        &["image: Required value"],
    );
    assert_says(
        &apply(&world, &tenant, "app", &[task("v2"), claim("ReadWriteMany")], &[], 1).await,
        &["does not delete this object"],
    );
    assert_eq!(uid(&task("")).await, first);
    apply(&world, &tenant, "app", &[task("v2"), claim("ReadWriteOnce")], &[], 0).await;
    assert_eq!(live(&world, &task("")).await["spec"]["template"]["spec"]["containers"][0]["image"], "v2");
    assert_says(&apply(&world, &tenant, "app", &[claim("ReadWriteOnce")], &[], 0).await, &["job.batch/task pruned"]);

    for value in ["a", "b"] {
        tenant
            .bundle(
                "shop",
                json!({"resources": [replaceable(merged(config_map("fixed", value), json!({"immutable": true})))]}),
            )
            .await;
        tenant.reaches("shop", "Ready").await;
        assert_eq!(live(&world, &config_map("fixed", "")).await["data"]["key"], value);
    }
}

#[tokio::test]
async fn a_workload_rolls_when_the_values_that_it_uses_change_and_only_then() {
    let (world, tenant) = world_with_tenant().await;
    let container = json!({"name": "app", "image": "app", "envFrom": [{"configMapRef": {"name": "used"}}, {"secretRef": {"name": "s"}}]});
    let web = merged(deployment("web", 0), json!({"spec": {"template": {"spec": {"containers": [container]}}}}));
    let web = annotated(web, json!({"keelson.dev/restart-on-change": "true"}));
    let digest_after = async |used: &str, password: &str, other: &str| {
        let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"password": password}});
        let used = merged(config_map("used", used), json!({"metadata": {"labels": {"chart": other}}}));
        apply(&world, &tenant, "app", &[web.clone(), used, secret, config_map("unused", other)], &[], 0).await;
        text(&live(&world, &web).await["spec"]["template"]["metadata"]["annotations"]["keelson.dev/config-digest"])
            .to_owned()
    };
    let first = digest_after("a", "a", "a").await;
    assert_eq!(digest_after("a", "a", "b").await, first);
    let all = [first.clone(), digest_after("b", "a", "b").await, digest_after("b", "b", "b").await];
    assert_eq!(std::collections::BTreeSet::from(all).len(), 3);

    // The same values give another digest in another install, so nobody can check a guess against it.
    run(&world, &tenant, &["delete", "app"], 0).await;
    assert_ne!(digest_after("a", "a", "a").await, first);
}

#[tokio::test]
async fn a_later_wave_may_use_a_kind_that_an_earlier_one_brings() {
    let (world, tenant) = world_with_tenant().await;
    let kind = CustomKind::new(json!({}));
    world.stall_pods("operator", true);
    let objects = [deployment("operator", 1), annotated(kind.object("paul"), json!({"keelson.dev/wave": "1"}))];
    let applying = start_apply(&world, &tenant.kubeconfig, &objects, &[]);
    applying.logged("waiting for wave 0").await;
    kind.install(&world, &tenant).await;
    until("discovery", async || kubectl(&world, &tenant, &["api-resources"]).contains(kind.group())).await;
    world.stall_pods("operator", false);
    assert_says(&ends_with(&applying, 0).await, &["/paul created"]);
}

#[tokio::test]
async fn a_volume_that_its_kept_claim_holds_does_not_hold_up_a_deletion() {
    let world = world(0).await;
    let (size, name) = (json!({"storage": "1Gi"}), &world.namespace);
    let claim = json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": name, "storageClassName": ""}});
    let volume = json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name},
        "spec": {"accessModes": ["ReadWriteOnce"], "capacity": size, "hostPath": {"path": "/none"}, "claimRef": {"namespace": name, "name": "data"}}});
    keelson(&world, &["apply", "app", "-n", name, "-f", &world.file(&[claim, volume]), "--wait"]).await;
    assert_says(
        &keelson(&world, &["delete", "app", "-n", name, "--timeout=20s"]).await,
        &["persistentvolumeclaim/data kept"],
    );
}
