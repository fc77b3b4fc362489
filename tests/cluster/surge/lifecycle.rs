//! Installing, checking and removing the surge controller where nothing else of Keelson's is.

use super::support::*;

#[tokio::test]
async fn alone_it_is_restricted_passes_doctor_and_goes_without_a_trace() {
    let mut world = surge_world(3).await;
    world.discard_plane_afterwards();
    let namespace = "/api/v1/namespaces/keelson-system";
    world
        .api
        .patch(namespace, json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}))
        .await;
    world.plane().kubectl(&["apply", "-k", "deploy/surge/"]).unwrap();
    let own = "/apis/apps/v1/namespaces/keelson-system/deployments/keelson-surge";
    until("both pods", async || world.api.get(own).await["status"]["availableReplicas"] == 2).await;
    assert_eq!(world.api.list("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").await, [] as [Value; 0]);

    let old = lone_pod(&world).await;
    let operator = world.start_surge_controller(&[]).await;
    assert_says(&keelson(&world, &["doctor"]).await, &["surge"]);
    assert_held(evict(&world, &old).await);
    until_surging(&world, &old).await;

    drop(operator);
    assert!(!world.api.get(SURGE_REGISTRATION).await.is_null());
    world.plane().kubectl(&["delete", "-k", "deploy/surge/", "--wait=false"]).unwrap();
    until("the registration to go", async || world.api.get(SURGE_REGISTRATION).await.is_null()).await;

    keelson(&world, &["cleanup"]).await;
    until_pods_are_owned(&world, 1).await;
    assert_eq!(name(&world.pods("web").await[0]), name(&old));
}

#[tokio::test]
async fn cleanup_beside_a_running_controller_undoes_its_surges_and_lets_evictions_through() {
    let world = surge_world(2).await;
    let old = lone_pod(&world).await;
    let _pair = Pair::start(&world, &[]).await;
    assert_held(evict(&world, &old).await);
    until_surging(&world, &old).await;

    keelson(&world, &["cleanup"]).await;
    until_pods_are_owned(&world, 1).await;
    assert_eq!(name(&world.pods("web").await[0]), name(&old));
    assert!(world.api.get(SURGE_REGISTRATION).await.is_null());
    until("evictions to pass", async || evict(&world, &old).await.is_ok()).await;
}
