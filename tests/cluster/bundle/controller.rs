//! The Bundle controller.

use keelson_testbed::tenant::CustomKind;

use crate::support::*;

pub async fn controlled() -> (World, Tenant, Operator) {
    let (world, tenant) = world_with_tenant().await;
    let controller = world.start_bundle_controller().await;
    (world, tenant, controller)
}

async fn edit(world: &World, object: &Value, patch: Value) {
    world.api.patch(&format!("{}?fieldManager=meddler", path_in(world, object)), patch).await;
}

async fn value_becomes(world: &World, map: &str, value: &str) {
    until(&format!("{map} to hold {value}"), async || live(world, &config_map(map, "")).await["data"]["key"] == value)
        .await;
}

#[tokio::test]
async fn a_bundle_is_applied_turns_ready_prunes_and_then_rests() {
    let (world, tenant, controller) = controlled().await;
    let path = tenant
        .bundle("shop", json!({"resources": [deployment("web", 2), service("web"), config_map("old", "a")]}))
        .await;
    assert_eq!(tenant.reaches("shop", "Ready").await, "3 objects ready");
    let inventory = world.api.get(&path).await["status"]["inventory"].clone();
    assert!(
        items(&inventory)
            .iter()
            .all(|entry| entry["state"] == "Ready" && entry["uid"].is_string() && entry["rule"].is_string())
    );
    assert_eq!(controller.metric("keelson_bundle_watches"), Some(3.0));
    let log = controller.process.log();
    assert_says(log.lines().find(|line| line.contains("Applied")).unwrap(), &[&world.namespace, "bundle", "shop"]);

    tenant.bundle("shop", json!({"resources": [deployment("web", 2), service("web")]})).await;
    assert_says(&world.event("Bundle", "shop", "Pruned").await, &["/old deleted"]);
    until("the unused watch to stop", async || controller.metric("keelson_bundle_watches") == Some(2.0)).await;
    assert_eq!(tenant.reaches("shop", "Ready").await, "2 objects ready");
    until("an Event for each step", async || {
        reasons(&world, "Bundle", "shop").await == ["Applied", "Ready", "Pruned", "Ready"]
    })
    .await;

    // Not even a new controller has anything to write.
    drop(controller);
    world.vacate_lease("bundle").await;
    let mark = world.plane().audit_mark();
    let _controller = world.start_bundle_controller().await;
    let is_lease = |call: &&Value| call["objectRef"]["resource"] == "leases";
    let calls = until("a few renewals", async || {
        Some(world.plane().audit_since(mark)).filter(|calls| calls.iter().filter(is_lease).count() >= 5)
    })
    .await;
    let writes = |call: &&Value| !is_lease(call) && matches!(text(&call["verb"]), "patch" | "update" | "delete");
    assert_eq!(calls.iter().find(writes), None);
}

#[tokio::test]
async fn drift_is_repaired_and_names_the_field_and_the_writer() {
    let (world, tenant, _controller) = controlled().await;
    let (web, map) = (deployment("web", 1), config_map("settings", "a"));
    tenant.bundle("shop", json!({"resources": [web, map]})).await;
    tenant.reaches("shop", "Ready").await;

    edit(&world, &web, json!({"spec": {"replicas": 4}, "metadata": {"labels": {"theirs": "stays"}}})).await;
    assert_says(&world.event("Bundle", "shop", "Drifted").await, &["spec.replicas changed by meddler (repaired)"]);
    let repaired = live(&world, &web).await;
    assert_eq!(
        (&repaired["spec"]["replicas"], &repaired["metadata"]["labels"]["theirs"]),
        (&json!(1), &json!("stays"))
    );

    edit(&world, &map, json!({"data": null, "metadata": {"labels": null, "annotations": null}})).await;
    value_becomes(&world, "settings", "a").await;
    world.api.delete(&path_in(&world, &map)).await;
    value_becomes(&world, "settings", "a").await;
}

#[tokio::test]
async fn drift_can_be_only_reported_until_the_mode_changes() {
    let (world, tenant, _controller) = controlled().await;
    let map = config_map("settings", "a");
    let path = tenant.bundle("shop", json!({"drift": "Report", "resources": [map]})).await;
    tenant.reaches("shop", "Ready").await;
    let drift_is = async |drift: Value| {
        until("the drift", async || world.api.get(&path).await["status"]["inventory"][0]["drift"] == drift).await
    };

    for (value, drift) in
        [("b", json!("data.key changed by meddler")), ("a", Value::Null), ("c", json!("data.key changed by meddler"))]
    {
        edit(&world, &map, json!({"data": {"key": value}})).await;
        drift_is(drift).await;
    }
    assert_says(&world.event("Bundle", "shop", "Drifted").await, &["not repaired"]);
    assert_eq!(live(&world, &map).await["data"]["key"], "c");

    tenant.bundle("shop", json!({"drift": "Repair", "resources": [map]})).await;
    value_becomes(&world, "settings", "a").await;
    drift_is(Value::Null).await;
}

#[tokio::test]
async fn repairs_that_are_undone_back_off_but_delay_no_new_spec() {
    let (world, tenant, _controller) = controlled().await;
    let map = config_map("settings", "a");
    tenant.bundle("shop", json!({"resources": [map]})).await;
    tenant.reaches("shop", "Ready").await;
    for _ in 0..6 {
        edit(&world, &map, json!({"data": {"key": "theirs"}})).await;
        value_becomes(&world, "settings", "a").await;
    }
    assert_says(&world.event("Bundle", "shop", "Fighting").await, &["data.key changed by meddler", "waits 2s"]);
    edit(&world, &map, json!({"data": {"key": "theirs"}})).await;
    tenant.bundle("shop", json!({"resources": [config_map("settings", "new")]})).await;
    value_becomes(&world, "settings", "new").await;
}

#[tokio::test]
async fn waiting_holds_up_no_new_spec_and_a_failure_gives_its_cause() {
    let (world, tenant, _controller) = controlled().await;
    world.stall_pods("slow", true);
    tenant.bundle("shop", json!({"resources": [deployment("slow", 1)]})).await;
    assert_says(&tenant.reaches("shop", "Progressing").await, &["/slow"]);
    until("the pod", async || world.pods("slow").await.iter().any(|pod| pod["status"]["phase"] == "Running")).await;

    tenant
        .bundle(
            "shop",
            json!({"resources": [merged(deployment("slow", 1), json!({"spec": {"progressDeadlineSeconds": 1}}))]}),
        )
        .await;
    assert_says(&world.event("Bundle", "shop", "Failed").await, &["ProgressDeadlineExceeded", "Below it, Pod/slow-"]);
    assert_says(&run(&world, &tenant, &["why", "bundle/shop"], 0).await, &["Bundle/shop is Failed", "      Pod/slow-"]);

    tenant.bundle("shop", json!({"resources": [deployment("quick", 1)]})).await;
    tenant.reaches("shop", "Ready").await;
}

#[tokio::test]
async fn sources_are_watched_and_a_missing_one_prunes_nothing() {
    let (world, tenant, controller) = controlled().await;
    let source = async |kind: &str, field: &str, object: Value| {
        let metadata = json!({"name": "source", "namespace": world.namespace});
        let yaml = format!("\u{feff}{}", serde_saphyr::to_string(&object).unwrap().replace('\n', "\r\n"));
        path_of(
            &world
                .api
                .apply(json!({"apiVersion": "v1", "kind": kind, "metadata": metadata, field: {"all.yaml": yaml}}))
                .await,
        )
    };
    let secret = |value: &str| json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s"}, "stringData": {"password": value}});
    let path = tenant.bundle("shop", json!({"sources": [{"configMap": "source"}, {"secret": "source"}]})).await;
    assert_says(&tenant.reaches("shop", "SourceNotFound").await, &["ConfigMap source"]);
    let map_source = source("ConfigMap", "data", config_map("settings", "a")).await;
    source("Secret", "stringData", secret("hunter2-a")).await;
    tenant.reaches("shop", "Ready").await;

    source("Secret", "stringData", secret("hunter2-b")).await;
    let password = async || live(&world, &secret("")).await["data"]["password"].clone();
    until("the new password", async || password().await == "aHVudGVyMi1i").await;
    edit(&world, &secret(""), json!({"stringData": {"password": "hunter2-c"}})).await;
    assert_says(&world.event("Bundle", "shop", "Drifted").await, &["data.password"]);

    source("Secret", "stringData", merged(service("web"), json!({"spec": {"type": "hunter2-d"}}))).await;
    assert_says(&tenant.reaches("shop", "ApplyFailed").await, &["Secret source key all.yaml:1", "(hidden)"]);
    world.event("Bundle", "shop", "Failed").await;
    let everything = format!(
        "{} {:?} {}",
        world.api.get(&path).await,
        world.events("Bundle", "shop").await,
        controller.process.log()
    );
    assert!(!everything.contains("hunter2") && !everything.contains("aHVudGVy"), "{everything}");

    world.api.delete(&map_source).await;
    tenant.reaches("shop", "SourceNotFound").await;
    assert!(!live(&world, &config_map("settings", "")).await.is_null() && password().await.is_string());
}

#[tokio::test]
async fn observed_objects_count_by_the_bundles_rules_and_are_never_written() {
    let (world, tenant, _controller) = controlled().await;
    let kind = CustomKind::with_status();
    kind.install(&world, &tenant).await;
    let rule = json!({"group": kind.group(), "kind": "Octopus", "ready": "self.status.arms == self.spec.arms"});
    let observe = json!([{"apiVersion": "apps/v1", "kind": "Deployment", "name": "legacy"}, {"apiVersion": kind.api_version, "kind": "Octopus", "selector": {}}]);
    tenant.bundle("watch", json!({"observe": observe, "readinessRules": [rule]})).await;
    let waits_for =
        async |what: &str| until(what, async || tenant.reaches("watch", "Progressing").await.contains(what)).await;
    waits_for("/legacy: it does not exist").await;
    world.workload("Deployment", "legacy", 1, json!({})).await;
    waits_for("nothing matches the selector").await;
    world.api.try_create(&kind.path(&world.namespace, ""), kind.object("paul")).await.unwrap();
    waits_for("/paul").await;
    world.api.patch(&format!("{}/status", kind.path(&world.namespace, "paul")), json!({"status": {"arms": 8}})).await;
    tenant.reaches("watch", "Ready").await;

    let is_reading = |call: &Value| {
        matches!(text(&call["verb"]), "get" | "list" | "watch") || call["objectRef"]["resource"] == "selfsubjectreviews"
    };
    assert!(world.audit().iter().filter(|call| call["impersonatedUser"].is_object()).all(is_reading));
}

#[tokio::test]
async fn dependencies_go_first_and_a_cycle_is_named() {
    let (world, tenant, _controller) = controlled().await;
    world.stall_pods("db", true);
    tenant.bundle("shop", json!({"dependsOn": ["db"], "resources": [config_map("shop", "a")]})).await;
    assert_says(&tenant.reaches("shop", "DependencyNotReady").await, &["db, which does not exist"]);
    tenant.bundle("db", json!({"dependsOn": ["shop"], "resources": [deployment("db", 1)]})).await;
    assert_says(&tenant.reaches("shop", "DependencyCycle").await, &["shop -> db -> shop"]);

    tenant.bundle("db", json!({"resources": [deployment("db", 1)]})).await;
    tenant.reaches("db", "Progressing").await;
    tenant.reaches("shop", "DependencyNotReady").await;
    assert_eq!(live(&world, &config_map("shop", "")).await, Value::Null);
    world.stall_pods("db", false);
    tenant.reaches("shop", "Ready").await;
}

#[tokio::test]
async fn a_job_is_awaited_and_does_not_run_again_after_its_ttl() {
    let (world, tenant, controller) = controlled().await;
    let job = job("migrate", 0);
    tenant.bundle("shop", json!({"resources": [job]})).await;
    tenant.reaches("shop", "Progressing").await;
    world.finish_pod("migrate", "Succeeded").await;
    until("the TTL", async || live(&world, &job).await.is_null()).await;
    tenant.reaches("shop", "Ready").await;

    drop(controller);
    world.vacate_lease("bundle").await;
    let _controller = world.start_bundle_controller().await;
    tenant.bundle("shop", json!({"resources": [job, config_map("more", "a")]})).await;
    assert_eq!(tenant.reaches("shop", "Ready").await, "2 objects ready");
    assert_eq!(live(&world, &job).await, Value::Null);
}

#[tokio::test]
async fn suspend_and_prune_false_leave_things_as_they_are() {
    let (world, tenant, controller) = controlled().await;
    tenant.bundle("shop", json!({"resources": [config_map("a", "1"), config_map("b", "1")]})).await;
    tenant.reaches("shop", "Ready").await;
    tenant.bundle("shop", json!({"suspend": true, "resources": [config_map("a", "2")]})).await;
    tenant.reaches("shop", "Suspended").await;
    until("the watches to stop", async || controller.metric("keelson_bundle_watches") == Some(0.0)).await;
    assert_eq!(live(&world, &config_map("a", "")).await["data"]["key"], "1");

    tenant.bundle("shop", json!({"prune": false, "resources": [config_map("a", "2")]})).await;
    tenant.reaches("shop", "Ready").await;
    assert_eq!(live(&world, &config_map("b", "")).await["data"]["key"], "1");
    tenant.bundle("shop", json!({})).await;
    assert_says(&tenant.reaches("shop", "InvalidManifests").await, &["the set is empty"]);
}

#[tokio::test]
async fn deletion_follows_the_policy_but_removing_the_crd_deletes_nothing() {
    let (mut world, tenant, _controller) = controlled().await;
    world.discard_plane_afterwards();
    let mut paths = Vec::new();
    for (name, policy) in [("orphaned", "Orphan"), ("deleted", "Delete"), ("uninstalled", "Delete")] {
        paths.push(tenant.bundle(name, json!({"deletionPolicy": policy, "resources": [config_map(name, "a")]})).await);
        tenant.reaches(name, "Ready").await;
    }
    for path in &paths[..2] {
        tenant.api.delete(path).await;
        until("the Bundle to go", async || world.api.get(path).await.is_null()).await;
    }
    assert_eq!(live(&world, &config_map("deleted", "")).await, Value::Null);
    // What a Bundle left behind can be adopted by any set.
    apply(&world, &tenant, "heir", &[config_map("orphaned", "a")], &[], 0).await;

    world.plane().kubectl(&["delete", "crd", "bundles.keelson.dev", "--timeout=60s"]).unwrap();
    assert!(!live(&world, &config_map("uninstalled", "")).await.is_null());
}

#[tokio::test]
async fn cleanup_lets_a_bundle_go_without_its_controller() {
    let (world, tenant, controller) = controlled().await;
    let path = tenant.bundle("shop", json!({"deletionPolicy": "Delete", "resources": [config_map("a", "1")]})).await;
    tenant.reaches("shop", "Ready").await;
    drop(controller);
    assert_says(&keelson(&world, &["cleanup"]).await, &["/shop: set deletionPolicy to Orphan"]);
    tenant.api.delete(&path).await;
    assert_eq!(world.api.get(&path).await, Value::Null);
}

#[tokio::test]
async fn a_job_that_is_deleted_unfinished_is_made_again() {
    let (world, tenant, _controller) = controlled().await;
    let job = job("migrate", 0);
    tenant.bundle("shop", json!({"resources": [job]})).await;
    tenant.reaches("shop", "Progressing").await;
    let first = live(&world, &job).await["metadata"]["uid"].clone();
    world.api.delete(&path_in(&world, &job)).await;
    until("another Job", async || ![&first, &Value::Null].contains(&&live(&world, &job).await["metadata"]["uid"]))
        .await;
}

#[tokio::test]
async fn a_kind_that_went_with_its_crd_can_leave_the_bundle() {
    let (world, tenant, _controller) = controlled().await;
    let kind = CustomKind::new(json!({}));
    kind.install(&world, &tenant).await;
    tenant.bundle("shop", json!({"resources": [kind.object("paul"), config_map("a", "1")]})).await;
    tenant.reaches("shop", "Ready").await;
    world.plane().kubectl(&["delete", "crd", name(&kind.definition)]).unwrap();
    tenant.bundle("shop", json!({"resources": [config_map("a", "1")]})).await;
    assert_eq!(tenant.reaches("shop", "Ready").await, "1 object ready");
}
