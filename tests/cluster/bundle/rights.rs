//! A Bundle can do nothing that its account cannot, and nobody borrows an account through one.

use super::controller::controlled;
use crate::support::*;

#[tokio::test]
async fn every_call_on_a_bundles_objects_is_its_accounts() {
    let (world, tenant, _controller) = controlled().await;
    let elsewhere = merged(config_map("intruder", "a"), json!({"metadata": {"namespace": "kube-system"}}));
    tenant.bundle("writes", json!({"resources": [elsewhere]})).await;
    assert_says(
        &tenant.reaches("writes", "ApplyFailed").await,
        &["in namespace kube-system: forbidden", "resources: [configmaps]"],
    );
    tenant
        .bundle(
            "spies",
            json!({"observe": [{"apiVersion": "v1", "kind": "Secret", "namespace": "kube-system", "selector": {}}]}),
        )
        .await;
    assert_says(&tenant.reaches("spies", "CannotWatch").await, &["cannot list secrets in namespace kube-system"]);
    tenant.bundle("sound", json!({"resources": [config_map("own", "a")]})).await;
    tenant.reaches("sound", "Ready").await;

    // The deployer's watch on ConfigMaps is open, and must be of no use to another account.
    world.add_account(&world.namespace, "nobody").await;
    tenant.bundle("reads", json!({"serviceAccountName": "nobody", "sources": [{"configMap": "own"}]})).await;
    assert_says(&tenant.reaches("reads", "CannotWatch").await, &["cannot list configmaps"]);

    let own = ["bundles", "readinessrules", "leases", "events", "serviceaccounts", ""];
    for call in world.audit().iter().filter(|call| text(&call["user"]["username"]).ends_with(":keelson-bundle")) {
        assert!(call["impersonatedUser"].is_object() || own.contains(&text(&call["objectRef"]["resource"])), "{call}");
    }
}

#[tokio::test]
async fn an_author_must_be_allowed_to_impersonate_the_account() {
    let (world, tenant) = world_with_tenant().await;
    let author = Api::connect(&world.add_account(&world.namespace, "author").await).await;
    let rules = json!([
        {"apiGroups": ["keelson.dev"], "resources": ["bundles"], "verbs": ["*"]},
        {"apiGroups": [""], "resources": ["serviceaccounts"], "resourceNames": ["modest"], "verbs": ["impersonate"]},
    ]);
    world.grant(&world.namespace, "author", rules).await;
    let refusal = author.try_apply(tenant.manifest("borrowed", json!({}))).await.unwrap_err();
    assert_says(&refusal.message, &["must be allowed to impersonate its service account, deployer"]);
    author.apply(tenant.manifest("own", json!({"serviceAccountName": "modest"}))).await;

    let theirs = tenant.bundle("theirs", json!({})).await;
    assert_eq!(
        author.try_patch(&theirs, json!({"spec": {"resources": [config_map("a", "b")]}})).await.unwrap_err().code,
        403
    );
    author.patch(&theirs, json!({"metadata": {"labels": {"harmless": "yes"}}})).await;
    assert_eq!(
        tenant.api.try_patch(&format!("{theirs}/status"), json!({"status": {"inventory": []}})).await.unwrap_err().code,
        403
    );
}

#[tokio::test]
async fn each_missing_piece_is_named_and_the_bundle_goes_on_when_it_arrives() {
    let (world, tenant, _controller) = controlled().await;
    let namespace = &world.namespace;
    world
        .api
        .delete(&format!(
            "/apis/rbac.authorization.k8s.io/v1/namespaces/{namespace}/rolebindings/keelson-bundle-impersonator"
        ))
        .await;
    tenant.bundle("shop", json!({"serviceAccountName": "late", "resources": [config_map("a", "1")]})).await;

    // The tenant runs the commands that the Bundle prints.
    for reason in ["AccountNotFound", "ImpersonationForbidden"] {
        let message = tenant.reaches("shop", reason).await;
        let mut command: Vec<_> = message.split('`').nth(1).unwrap().split(' ').skip(1).collect();
        command.extend(["--kubeconfig", tenant.kubeconfig.to_str().unwrap()]);
        world.plane().kubectl(&command).unwrap();
    }
    tenant.reaches("shop", "ApplyFailed").await;
    world.grant(namespace, "late", json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "watch", "create", "patch"]}])).await;
    tenant.reaches("shop", "Ready").await;
}

#[tokio::test]
async fn deleting_the_account_stops_its_bundles() {
    let (world, tenant, _controller) = controlled().await;
    let path = tenant.bundle("shop", json!({"resources": [config_map("a", "1")]})).await;
    tenant.reaches("shop", "Ready").await;
    world.api.delete(&format!("/api/v1/namespaces/{}/serviceaccounts/deployer", world.namespace)).await;
    world.api.patch(&path, json!({"spec": {"resources": [config_map("a", "2")]}})).await;
    world.event("Bundle", "shop", "Failed").await;
    assert_eq!(live(&world, &config_map("a", "")).await["data"]["key"], "1");
}
