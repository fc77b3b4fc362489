//! What is in the cluster is what is in the manifest, whoever deployed or edited the object before.

use super::{controller::controlled, support::*};
use crate::support::*;

fn web(container: Value) -> Value {
    let container = merged(json!({"name": "app", "image": "app"}), container);
    merged(deployment("web", 0), json!({"spec": {"template": {"spec": {"containers": [container]}}}}))
}

async fn container(world: &World) -> Value {
    let containers = live(world, &web(json!({}))).await["spec"]["template"]["spec"]["containers"].take();
    assert_eq!(items(&containers).len(), 1, "{containers}");
    containers[0].clone()
}

#[tokio::test]
async fn a_deployers_fields_are_taken_over_and_a_controllers_stay() {
    let (world, tenant) = world_with_tenant().await;
    let old = web(json!({"env": [{"name": "DEBUG", "value": "1"}], "livenessProbe": {"exec": {"command": ["true"]}}}));
    let old = world.file(&[merged(old, json!({"spec": {"template": {"spec": {"serviceAccountName": "old"}}}}))]);
    let new = world.file(&[web(json!({"livenessProbe": {"tcpSocket": {"port": 80}}}))]);
    for deployer in [
        &["apply"][..],
        &["apply", "--server-side"],
        &["create", "--field-manager=helm"],
        &["apply", "--server-side", "--field-manager=kustomize-controller"],
        &["apply", "--field-manager=argocd-controller"],
    ] {
        kubectl(&world, &tenant, &[deployer, &["-f", &old]].concat());
        kubectl(&world, &tenant, &["rollout", "restart", "deploy/web"]);
        kubectl(&world, &tenant, &["label", "deploy/web", "added=yes", "--field-manager=some-controller"]);
        if deployer.contains(&"--server-side") {
            // Such a deployer never owned the older spelling of the account, which the server fills in.
            run(&world, &tenant, &["apply", "app", "-f", &old], 0).await;
        }
        assert_says(&run(&world, &tenant, &["diff", "app", "-f", &new], 0).await, &["name: DEBUG", "tcpSocket"]);
        run(&world, &tenant, &["apply", "app", "-f", &new], 0).await;
        let (container, object) = (container(&world).await, live(&world, &web(json!({}))).await);
        assert!(
            container["env"].is_null() && container["livenessProbe"]["exec"].is_null(),
            "{deployer:?}: {container}"
        );
        assert_eq!(
            (&object["metadata"]["labels"]["added"], &object["spec"]["template"]["spec"]["serviceAccountName"]),
            (&json!("yes"), &Value::Null),
            "{deployer:?}"
        );
        assert!(object["spec"]["template"]["metadata"]["annotations"]["kubectl.kubernetes.io/restartedAt"].is_string());
        run(&world, &tenant, &["delete", "app"], 0).await;
    }
}

#[tokio::test]
async fn a_union_can_change_whoever_set_its_other_half() {
    let (world, tenant) = world_with_tenant().await;
    let with = |spec: Value| merged(deployment("web", 0), json!({"spec": spec}));
    let volume =
        |source: Value| with(json!({"template": {"spec": {"volumes": [merged(json!({"name": "v"}), source)]}}}));
    let stateful = |spec: Value| merged(with(spec), json!({"kind": "StatefulSet"}));
    for (before, after) in [
        (with(json!({})), with(json!({"strategy": {"type": "Recreate"}}))),
        (volume(json!({})), volume(json!({"configMap": {"name": "c"}}))),
        (stateful(json!({})), stateful(json!({"updateStrategy": {"type": "OnDelete"}}))),
        (
            merged(service("web"), json!({"spec": {"type": "LoadBalancer", "sessionAffinity": "ClientIP"}})),
            service("web"),
        ),
    ] {
        apply(&world, &tenant, "app", &[before], &[], 0).await;
        for expected in ["configured", "unchanged"] {
            assert_says(&apply(&world, &tenant, "app", std::slice::from_ref(&after), &[], 0).await, &[expected]);
        }
    }
}

#[tokio::test]
async fn a_bundle_undoes_an_edited_key_and_a_swapped_union() {
    let (world, tenant, _controller) = controlled().await;
    let wanted = json!({"ports": [{"name": "http", "containerPort": 80}], "env": [{"name": "A", "value": "1"}], "livenessProbe": {"tcpSocket": {"port": 80}}});
    tenant.bundle("shop", json!({"resources": [web(wanted), service("web")]})).await;
    tenant.reaches("shop", "Ready").await;
    let before = container(&world).await;
    for (path, value) in [
        ("ports/0/containerPort", json!(81)),
        ("name", json!("renamed")),
        ("env/0", json!({"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}})),
        ("livenessProbe", json!({"exec": {"command": ["true"]}})),
    ] {
        let patch =
            json!([{"op": "replace", "path": format!("/spec/template/spec/containers/0/{path}"), "value": value}]);
        kubectl(&world, &tenant, &["patch", "deploy/web", "--type=json", "-p", &patch.to_string()]);
        until(&format!("the repair of {path}"), async || container(&world).await == before).await;
    }
    kubectl(
        &world,
        &tenant,
        &[
            "patch",
            "service/web",
            "--type=json",
            "-p",
            r#"[{"op": "replace", "path": "/spec/ports/0/port", "value": 81}]"#,
        ],
    );
    until(
        "the port",
        async || matches!(items(&live(&world, &service("web")).await["spec"]["ports"]), [only] if only["port"] == 80),
    )
    .await;
}

#[tokio::test]
async fn what_the_control_plane_fills_in_is_no_drift() {
    let world = world(0).await;
    let selector = json!({"matchLabels": {"rbac.authorization.k8s.io/aggregate-to-view": "true"}});
    let role = json!({"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRole", "metadata": {"name": world.namespace},
        "aggregationRule": {"clusterRoleSelectors": [selector]}, "rules": []});
    let exported = annotated(deployment("web", 0), json!({"deployment.kubernetes.io/revision": "7"}));
    let file = world.file(&[role.clone(), exported, merged(service("web"), json!({"spec": {"clusterIP": ""}}))]);
    keelson(&world, &["apply", "app", "-n", &world.namespace, "-f", &file, "--wait"]).await;
    until("the rules", async || !items(&world.api.get(&path_of(&role)).await["rules"]).is_empty()).await;
    assert_eq!(
        keelson(&world, &["apply", "app", "-n", &world.namespace, "-f", &file]).await.matches(" unchanged").count(),
        3
    );
    keelson(&world, &["delete", "app", "-n", &world.namespace]).await;
}
