//! Argo Rollouts' pods. Its controller does not run: the test makes what it would make of a finished rollout.

use super::support::*;

const HASH: &str = "6d4f8b7c9";

async fn install_crd(world: &mut World) {
    world.discard_plane_afterwards();
    let scale = json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.HPAReplicas", "labelSelectorPath": ".status.selector"});
    let version = json!({
        "name": "v1alpha1", "served": true, "storage": true, "subresources": {"status": {}, "scale": scale},
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
    });
    let crd = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "rollouts.argoproj.io"},
        "spec": {"group": "argoproj.io", "scope": "Namespaced", "names": {"kind": "Rollout", "plural": "rollouts"}, "versions": [version]},
    });
    world.api.apply(crd).await;
    // The garbage collector and the budgets' controller would otherwise take half a minute to learn of the kind.
    until("the CRD", async || world.api.try_get("/apis/argoproj.io/v1alpha1/rollouts").await.is_ok()).await;
    world.plane().restart("kube-controller-manager", "").unwrap();
}

/// Returns its one pod, whose replacement will not become ready until the test lets it.
async fn rollout(world: &World, app: &str, strategy: Value) -> Value {
    let kind = json!({"apiVersion": "argoproj.io/v1alpha1", "kind": "Rollout"});
    let rest = json!({"metadata": {"namespace": world.namespace}, "spec": {"strategy": strategy}});
    let rollout = world.api.apply(merged(merged(deployment(app, 1), kind.clone()), rest)).await;

    let owner = merged(kind, json!({"name": app, "uid": rollout["metadata"]["uid"], "controller": true}));
    let labels = json!({"app": app, "rollouts-pod-template-hash": HASH});
    let replica_set = json!({
        "kind": "ReplicaSet",
        "metadata": {"name": format!("{app}-{HASH}"), "namespace": world.namespace, "labels": labels, "ownerReferences": [owner]},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}},
    });
    world.api.apply(merged(deployment(app, 1), replica_set)).await;
    let pod = until("the Rollout's pod", async || world.pods(app).await.pop().filter(is_ready)).await;
    world.stall_pods(app, true);

    let status = json!({
        "phase": "Healthy", "observedGeneration": "1", "currentPodHash": HASH, "stableRS": HASH, "selector": format!("app={app}"),
        "replicas": 1, "HPAReplicas": 1, "updatedReplicas": 1, "readyReplicas": 1, "availableReplicas": 1,
    });
    world.api.patch(&format!("{}/status", path_of(&rollout)), json!({"status": status})).await;
    pod
}

#[tokio::test]
async fn a_plain_canary_is_surged_and_one_whose_traffic_follows_the_hash_is_left_with_a_reason() {
    let mut world = surge_world(2).await;
    install_crd(&mut world).await;
    let _pair = Pair::start(&world, &[]).await;

    for app in ["plain", "budgeted"] {
        let old = rollout(&world, app, json!({"canary": {}})).await;
        if app == "budgeted" {
            world.budget(app, app, json!({"minAvailable": 1})).await;
        }
        let observer = Observer::start(&world, app, 1).await;
        assert_held(evict(&world, &old).await);
        let owner = until_surging(&world, &old).await["metadata"]["ownerReferences"][0].take();
        assert_eq!(json!([owner["kind"], owner["name"]]), json!(["Rollout", app]));
        world.stall_pods(app, false);
        observer.until_replaced(&[&old]).await;
        observer.assert_kept_serving();
        world.event("Rollout", app, "SurgeSucceeded").await;
        assert_eq!(
            world.api.get(&format!("/apis/argoproj.io/v1alpha1/namespaces/{}/rollouts/{app}", world.namespace)).await["metadata"]
                ["generation"],
            1
        );
    }

    let by_hash =
        json!({"metadata": {"namespace": world.namespace}, "spec": {"selector": {"rollouts-pod-template-hash": HASH}}});
    world.api.apply(merged(service("selected"), by_hash)).await;
    for (app, strategy) in [
        ("blue-green", json!({"blueGreen": {"activeService": "active"}})),
        ("routed", json!({"canary": {"trafficRouting": {"nginx": {"stableIngress": "routed"}}}})),
        ("selected", json!({"canary": {}})),
    ] {
        let old = rollout(&world, app, strategy).await;
        evict(&world, &old).await.unwrap_or_else(|refusal| panic!("{app}: {refusal:?}"));
        warning(&world, "Rollout", app, "SurgeSkipped").await;
    }
}
