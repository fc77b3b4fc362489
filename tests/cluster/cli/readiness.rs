//! What the cluster adds to a verdict: columns, schemas and ReadinessRules.

use keelson_testbed::tenant::CustomKind;

use crate::support::*;

/// Installs the kind, and makes one object of it, `paul`.
async fn install(world: &World, tenant: &Tenant, version: Value, status: Value) -> CustomKind {
    let kind = CustomKind::new(version);
    kind.install(world, tenant).await;
    let object = merged(kind.object("paul"), json!({"status": status}));
    tenant.api.try_create(kind.path(&world.namespace, "").trim_end_matches('/'), object).await.unwrap();
    kind
}

fn target(kind: &CustomKind) -> String {
    format!("octopodes.{}/paul", kind.group())
}

fn calls_for_definitions(world: &World) -> usize {
    world.audit().iter().filter(|call| call["objectRef"]["resource"] == "customresourcedefinitions").count()
}

#[tokio::test]
async fn a_printer_column_shows_a_tenant_where_the_outcome_is() {
    let (world, tenant) = world_with_tenant().await;
    let column = json!({"name": "Ready", "type": "string", "jsonPath": ".status.tank.filled"});
    let synced = json!({"conditions": [{"type": "Synced", "status": "True"}]});
    let kind = install(&world, &tenant, json!({"additionalPrinterColumns": [column]}), synced).await;

    let why = world.keelson_as(&tenant.kubeconfig, &["why", &target(&kind), "-n", &world.namespace]).await;
    assert_says(&why.stdout, &["shows nothing under READY"]);
    world.api.patch(&kind.path(&world.namespace, "paul"), json!({"status": {"tank": {"filled": "True"}}})).await;
    run(&world, &tenant, &["wait", &target(&kind)], 0).await;
    world.api.patch(&kind.path(&world.namespace, "paul"), json!({"status": {"conditions": null}})).await;
    assert_says(&run(&world, &tenant, &["wait", &target(&kind)], 0).await, &["shows True under READY"]);
    assert_eq!(calls_for_definitions(&world), 0);
}

#[tokio::test]
async fn a_schema_says_that_a_step_is_the_last_and_a_refusal_costs_only_that() {
    let (world, tenant) = world_with_tenant().await;
    let phase = json!({"type": "string", "enum": ["Pending", "Created", "Failed"]});
    let status = json!({"type": "object", "properties": {"phase": phase}});
    let version = json!({"schema": {"openAPIV3Schema": {"properties": {"status": status}}}});
    let kind = install(&world, &tenant, version, json!({"phase": "Created"})).await;

    let why = world.keelson_as(&tenant.kubeconfig, &["why", &target(&kind), "-n", &world.namespace]).await;
    assert_says(&why.stdout, &["that is a step, not an outcome"]);
    assert!(!why.stderr.contains("customresourcedefinitions"), "{why:?}");
    assert_says(
        &keelson(&world, &["wait", &target(&kind), "-n", &world.namespace]).await,
        &["the last that its kind has"],
    );
}

#[tokio::test]
async fn a_tenant_gets_the_clusters_rules_and_is_told_if_that_right_is_removed() {
    let (mut world, tenant) = world_with_tenant().await;
    world.discard_plane_afterwards();
    let kind = install(&world, &tenant, json!({}), json!({"phase": "Ready"})).await;
    let spec = json!({"group": kind.group(), "kind": "Octopus", "ready": "self.spec.arms == 8"});
    let rule = json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "ReadinessRule", "metadata": {"name": "arms"}, "spec": spec});
    world.api.apply(rule).await;
    assert_says(&run(&world, &tenant, &["wait", &target(&kind)], 0).await, &["self.spec.arms == 8"]);

    world.api.delete("/apis/rbac.authorization.k8s.io/v1/clusterrolebindings/keelson-readiness-rule-view").await;
    let rules = "/apis/keelson.dev/v1alpha1/readinessrules";
    until("the refusal", async || tenant.api.try_get(rules).await.is_err()).await;
    let output = run(&world, &tenant, &["wait", &target(&kind)], 0).await;
    assert_says(&output, &["may not list the cluster's ReadinessRules", "status.phase is Ready"]);
}
