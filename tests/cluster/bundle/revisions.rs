//! Revisions, and rolling back to one.

use super::{controller::controlled, support::*};
use crate::support::*;

async fn revisions(world: &World, tenant: &Tenant, set: &str) -> Vec<(u64, String)> {
    let listed: Value = serde_json::from_str(&run(world, tenant, &["revisions", set, "-o=json"], 0).await).unwrap();
    items(&listed).iter().map(|it| (it["number"].as_u64().unwrap(), text(&it["state"]).into())).collect()
}

#[tokio::test]
async fn ten_revisions_are_kept_and_any_of_them_can_be_restored() {
    let (world, tenant) = world_with_tenant().await;
    let secret = |value: usize| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"key": format!("{value:03}")}});
    assert_says(&run(&world, &tenant, &["rollback", "app"], 1).await, &["there is no set app"]);
    // Up to the last, they differ only in a Secret's value, which no digest in the inventory covers.
    for number in [1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11] {
        apply(&world, &tenant, "app", &[secret(number), config_map("old", "")], &[], 0).await;
    }
    apply(&world, &tenant, "app", &[secret(12), config_map("new", "")], &[], 0).await;
    assert_eq!(
        revisions(&world, &tenant, "app").await,
        Vec::from_iter((3..=12).map(|number| (number, "Applied".into())))
    );
    assert_eq!(
        kubectl(&world, &tenant, &["get", "secrets", "-l=keelson.dev/revision-of", "-o=name"]).lines().count(),
        10
    );

    assert_says(
        &run(&world, &tenant, &["rollback", "app"], 0).await,
        &["configmap/old created", "configmap/new pruned"],
    );
    assert_eq!(live(&world, &secret(0)).await["data"]["key"], "MDEx");
    run(&world, &tenant, &["rollback", "app", "--to=5", "--wait"], 0).await;
    assert_eq!(live(&world, &secret(0)).await["data"]["key"], "MDA1");
    assert_says(&run(&world, &tenant, &["revisions", "app"], 0).await, &["rollback to 5", ":deployer"]);
    assert_says(&run(&world, &tenant, &["rollback", "app", "--to=1"], 1).await, &["there is no revision 1"]);

    let path = |number: u32| format!("/api/v1/namespaces/{}/secrets/keelson-set-app.v{number}", world.namespace);
    world.api.patch(&path(7), json!({"data": world.api.get(&path(8)).await["data"]})).await;
    assert_says(&run(&world, &tenant, &["rollback", "app", "--to=7"], 1).await, &["has been altered"]);
}

#[tokio::test]
async fn without_the_right_to_write_secrets_an_apply_goes_on_and_says_so() {
    let (world, tenant) = world_with_tenant().await;
    let tenant = Tenant { kubeconfig: world.add_account(&world.namespace, "modest").await, ..tenant };
    world
        .grant(
            &world.namespace,
            "modest",
            json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "patch", "delete"]}]),
        )
        .await;
    for value in ["a", "b"] {
        assert_says(
            &apply(&world, &tenant, "app", &[config_map("c", value)], &[], 0).await,
            &["is not kept", "secrets"],
        );
    }
    assert_says(&run(&world, &tenant, &["rollback", "app"], 1).await, &["revision 1 were not kept"]);
    run(&world, &tenant, &["delete", "app"], 0).await;
}

fn release(version: &str) -> [Value; 2] {
    [versioned("web", version), config_map(&format!("settings-{version}"), "")]
}

async fn assert_is_at(world: &World, version: &str, not: &str) {
    assert_eq!(version_of(world, "web").await, version);
    assert!(exists(world, &release(version)[1]).await && !exists(world, &release(not)[1]).await);
}

#[tokio::test]
async fn a_failed_apply_goes_back_to_the_last_revision_that_did_not_fail() {
    let (world, tenant) = world_with_tenant().await;
    ["web-v2", "web-v3"].iter().for_each(|app| world.crash_pods(app, true));
    apply(&world, &tenant, "app", &release("v1"), &["--wait"], 0).await;
    apply(&world, &tenant, "app", &release("v2"), &["--wait", "--timeout=1s"], 1).await;
    let v3 =
        [merged(versioned("web", "v3"), json!({"spec": {"progressDeadlineSeconds": 1}})), release("v3")[1].clone()];
    let output = apply(&world, &tenant, "app", &v3, &["--rollback-on-failure"], 1).await;
    assert_says(&output, &["revision 3 failed, and the set was rolled back to revision 1"]);
    assert_is_at(&world, "v1", "v2").await;
    assert_is_at(&world, "v1", "v3").await;
    assert_eq!(
        Vec::from_iter(revisions(&world, &tenant, "app").await.into_iter().map(|(_, state)| state)),
        ["Ready", "Failed", "Failed", "Ready"]
    );
}

#[tokio::test]
async fn a_bundle_rolls_back_and_holds_that_until_its_spec_changes() {
    let (world, tenant, controller) = controlled().await;
    let spec = |version: &str, timeout: &str| json!({"resources": release(version), "rollbackOnFailure": true, "timeout": timeout});
    world.crash_pods("web-v2", true);
    tenant.bundle("shop", spec("v1", "1h")).await;
    tenant.reaches("shop", "Ready").await;
    tenant.bundle("shop", spec("v2", "2s")).await;
    assert_says(
        &tenant.reaches("shop", "RolledBack").await,
        &["revision 2 failed, and revision 1 was restored", "not ready after 2s"],
    );
    assert_is_at(&world, "v1", "v2").await;

    drop(controller);
    world.vacate_lease("bundle").await;
    world.api.delete(&path_in(&world, &release("v1")[1])).await;
    let _controller = world.start_bundle_controller().await;
    world.event("Bundle", "shop", "Drifted").await;
    assert_is_at(&world, "v1", "v2").await;

    for version in ["v1", "v3"] {
        tenant.bundle("shop", spec(version, "1h")).await;
        tenant.reaches("shop", "Ready").await;
    }
    assert_is_at(&world, "v3", "v1").await;
    assert_eq!(revisions(&world, &tenant, "bundle/shop").await.len(), 4);
}

#[tokio::test]
async fn a_refusal_in_a_later_wave_rolls_back_too() {
    let (world, tenant) = world_with_tenant().await;
    apply(&world, &tenant, "app", &release("v1"), &["--wait"], 0).await;
    let never_served = json!({"apiVersion": "absent.example.com/v1", "kind": "Absent", "metadata": {"name": "a", "annotations": {"keelson.dev/wave": "1"}}});
    let output =
        apply(&world, &tenant, "app", &[&release("v2")[..], &[never_served]].concat(), &["--rollback-on-failure"], 1)
            .await;
    assert_says(&output, &["has no kind Absent", "rolled back to revision 1"]);
    assert_is_at(&world, "v1", "v2").await;
}

#[tokio::test]
async fn a_rollback_that_failed_is_tried_again_and_not_undone() {
    let (world, tenant) = world_with_tenant().await;
    for version in ["v1", "v2"] {
        world.stall_pods(&format!("web-{version}"), true);
        apply(&world, &tenant, "app", &release(version), &[], 0).await;
    }
    run(&world, &tenant, &["rollback", "app", "--wait", "--timeout=1s"], 1).await;
    assert_says(&run(&world, &tenant, &["rollback", "app"], 0).await, &["rolling back to revision 1"]);
}

#[tokio::test]
async fn a_secrets_new_value_is_one_new_revision_even_in_a_hook_or_behind_one() {
    let (world, tenant, _controller) = controlled().await;
    let secret = |name: &str, value: &str| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}, "stringData": {"key": value}});
    let of_helm =
        |object: Value, events: &str| annotated(object, json!({"helm.sh/hook": events, "keelson.dev/hook": ""}));
    let migrate = of_helm(hook("migrate", "v1", ""), "pre-upgrade");
    apply(&world, &tenant, "app", &[secret("s", "old"), migrate.clone()], &[], 0).await;
    let mut jobs = std::collections::BTreeSet::new();
    for _ in 0..2 {
        apply(&world, &tenant, "app", &[secret("s", "new"), migrate.clone()], &["--timeout=1s"], 1).await;
        jobs.insert(live(&world, &migrate).await["metadata"]["uid"].to_string());
    }
    assert_eq!((jobs.len(), revisions(&world, &tenant, "app").await.len()), (1, 2));

    for (value, stored) in [("old", "b2xk"), ("new", "bmV3")] {
        tenant
            .bundle(
                "shop",
                json!({"resources": [of_helm(secret("hook", value), "pre-install,pre-upgrade"), config_map("c", "")]}),
            )
            .await;
        tenant.reaches("shop", "Ready").await;
        assert_eq!(live(&world, &secret("hook", "")).await["data"]["key"], stored);
    }
}
