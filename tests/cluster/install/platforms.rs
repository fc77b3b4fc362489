//! What particular platforms ask of an install.

use keelson_testbed::control_plane::ControlPlane;

use crate::support::*;

const QUOTA: &str = "/api/v1/namespaces/keelson-system/resourcequotas/keelson-critical-pods";

#[tokio::test]
async fn where_critical_pods_need_a_quota_the_manifests_bring_it() {
    let plane = ControlPlane::start_limiting_critical_pods().await.unwrap();
    let api = plane.api().await;
    let node = json!({"name": "node-1", "labels": {"kubernetes.io/os": "linux"}});
    api.apply(json!({"apiVersion": "v1", "kind": "Node", "metadata": node})).await;
    plane.kubectl(&["apply", "-k", "deploy/"]).unwrap();
    let pods = "/api/v1/namespaces/keelson-system/pods";
    for class in ["system-node-critical", "system-cluster-critical"] {
        until(class, async || api.list(pods).await.iter().any(|pod| pod["spec"]["priorityClassName"] == class)).await;
    }

    api.delete(QUOTA).await;
    let spec =
        api.list(pods).await.into_iter().find(|pod| name(pod).starts_with("keelson-agent")).unwrap()["spec"].take();
    let pod = json!({"metadata": {"name": "another"}, "spec": spec});
    until("a refusal without the quota", async || {
        let answer = api.try_create(&format!("{pods}?dryRun=All"), pod.clone()).await;
        answer.is_err_and(|refusal| refusal.message.contains("insufficient quota to match these scopes"))
    })
    .await;
}

#[tokio::test]
async fn on_gke_doctor_passes_with_notes_and_fails_without_the_quota() {
    let (mut world, _operator) = world_with_policy(1, json!({})).await;
    let _bundles = world.start_bundle_controller().await;
    assert!(!keelson(&world, &["doctor"]).await.contains("note "));

    let labels = json!({"cloud.google.com/gke-nodepool": "default-pool"});
    world.api.patch(&world.node(1).path(), json!({"metadata": {"labels": labels}})).await;
    assert_says(&keelson(&world, &["doctor"]).await, &["note     GKE: ", "`admission.port`", "10250"]);

    world.discard_plane_afterwards();
    world.api.delete(QUOTA).await;
    let ran = world.keelson(&["doctor", "-o", "json"]).await;
    let checks: Value = serde_json::from_str(&ran.stdout).unwrap();
    let platform = items(&checks).iter().find(|it| it["check"] == "platform").unwrap();
    assert_says(&platform["findings"].to_string(), &["system-node-critical", "system-cluster-critical"]);
    assert!(ran.code == 1 && !items(&platform["notes"]).is_empty(), "{ran:?}");
}
