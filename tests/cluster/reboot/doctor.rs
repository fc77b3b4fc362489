use crate::support::*;

#[tokio::test]
async fn a_sound_install_passes_and_each_fault_comes_with_its_fix() {
    let (mut world, operator) = world_with_policy(2, json!({})).await;
    let _bundles = world.start_bundle_controller().await;
    assert_eq!(keelson(&world, &["doctor"]).await.matches("ok  ").count(), 8);

    world.discard_plane_afterwards();
    world.deploy("web", 2, json!({})).await;
    world.budget("shut", "web", json!({"maxUnavailable": 0})).await;
    world.budget("also", "web", json!({"maxUnavailable": 1})).await;
    world.policy("all", json!({"nodeSelector": {"matchLabels": {"kubernetes.io/hostname": "node-1"}}})).await;
    world.add_machine("node-3").await;
    let windows = json!({"name": "windows-1", "labels": {"kubernetes.io/os": "windows"}});
    world.api.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": windows})).await;
    drop(operator);
    world.vacate_lease("reboot").await;
    let older =
        r#"[{"op": "remove", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/hooks"}]"#;
    world.plane().kubectl(&["patch", "crd", "rebootpolicies.keelson.dev", "--type=json", "-p", older]).unwrap();
    world.plane().kubectl(&["delete", "crd/cloudproviders.keelson.dev", "clusterrolebinding/keelson-agent"]).unwrap();

    let ran = until("the lost right", async || {
        Some(world.keelson(&["doctor"]).await).filter(|ran| ran.stdout.contains("rights:"))
    })
    .await;
    let expected = [
        "rebootpolicies.keelson.dev is out of date: it lacks .spec.hooks",
        "missing: cloudproviders.keelson.dev",
        "keelson-agent may not list nodeagents",
        "keelson-reboot has no leader",
        "1 node with no running agent: node-3",
        "2 nodes with no policy: node-2, node-3",
        "/shut can never open",
        "also and shut overlap",
    ];
    assert!(expected.iter().all(|problem| ran.stdout.contains(problem)), "{}", ran.stdout);
    assert_eq!((ran.code, ran.stdout.matches("fix: ").count()), (1, expected.len()));

    let ran = world.keelson_as(&world.account("agent").await, &["doctor"]).await;
    assert!(ran.stdout.contains("PROBLEM  rival tools: not checked"), "{ran:?}");
}
