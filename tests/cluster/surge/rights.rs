//! What the surge controller's account may not do, and what keeps it and the reboot controller off each other's pods.

use super::support::*;

/// The patches that detach the one pod of `web` and give it back, without a turn's label.
async fn detaching_and_reattaching(world: &World) -> (String, Value, Value) {
    let deployment = world.api.get(&world.deploy("web", 1, json!({})).await).await;
    let pod = world.pods("web").await.remove(0);
    let owner = |kind: &str, it: &Value| json!({"apiVersion": "apps/v1", "kind": kind, "name": it["name"], "uid": it["uid"], "controller": true});
    let owners =
        [owner("Deployment", &deployment["metadata"]), owner("ReplicaSet", &pod["metadata"]["ownerReferences"][0])];
    let patch = |hash: &Value, record: Value, owner: &Value| {
        let (labels, annotations) = (json!({"pod-template-hash": hash}), json!({"keelson.dev/detachment": record}));
        json!({"metadata": {"labels": labels, "annotations": annotations, "ownerReferences": [owner]}})
    };
    (
        pod_path(&pod),
        patch(&Value::Null, json!(json!(owners).to_string()), &owners[0]),
        patch(&pod["metadata"]["labels"]["pod-template-hash"], Value::Null, &owners[1]),
    )
}

fn labelling(key: &str, value: impl Into<Value>) -> Value {
    json!({"metadata": {"labels": {key: value.into()}}})
}

#[track_caller]
fn assert_limited(answer: Result<Value, Refusal>) {
    assert_says(&answer.unwrap_err().message, &["controller may"]);
}

#[tokio::test]
async fn on_a_pod_it_changes_only_a_surges_marks() {
    let world = surge_world(1).await;
    let surge = Api::connect(&world.account("surge").await).await;
    let (pod, detach, reattach) = detaching_and_reattaching(&world).await;
    assert_limited(surge.try_patch(&pod, detach.clone()).await);
    surge.patch(&pod, labelling("keelson.dev/surge-requested", "uid")).await;

    let owner = &detach["metadata"]["ownerReferences"][0];
    let owned_by = |owners: Value| merged(detach.clone(), json!({"metadata": {"ownerReferences": owners}}));
    let changes = [
        json!({"name": "other"}),
        json!({"uid": "0"}),
        json!({"kind": "StatefulSet"}),
        json!({"blockOwnerDeletion": true}),
    ];
    let patches = [
        labelling("app", "other"),
        labelling("pod-template-hash", Value::Null),
        labelling("keelson.dev/surged", "turn"),
        json!({"metadata": {"annotations": {"example.com/x": "y"}}}),
        json!({"metadata": {"annotations": {"argocd.argoproj.io/sync-options": "Force=true"}}}),
        json!({"metadata": {"finalizers": ["example.com/x"]}}),
        json!({"spec": {"activeDeadlineSeconds": 1}}),
        owned_by(json!([])),
        owned_by(json!([owner, merged(owner.clone(), json!({"uid": "0", "controller": false}))])),
    ];
    for patch in patches.into_iter().chain(changes.map(|change| owned_by(json!([merged(owner.clone(), change)])))) {
        assert_limited(surge.try_patch(&pod, patch).await);
    }
    surge.patch(&pod, detach).await;
    surge.patch(&pod, merged(reattach, labelling("keelson.dev/surge-aborted", "1"))).await;
}

#[tokio::test]
async fn it_registers_only_for_evictions_and_has_only_its_own_secret_and_lease() {
    let world = surge_world(0).await;
    let kubeconfig = world.account("surge").await;
    let surge = Api::connect(&kubeconfig).await;
    let register = async |name: &str, rule: Value, failure_policy: &str| {
        let evictions =
            json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods/eviction"], "operations": ["CREATE"]});
        let webhook = json!({
            "name": "test.keelson.dev", "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": failure_policy,
            "clientConfig": {"service": {"namespace": "keelson-system", "name": "keelson-surge"}}, "rules": [merged(evictions, rule)],
        });
        let kind = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "ValidatingWebhookConfiguration"});
        surge.try_apply(merged(kind, json!({"metadata": {"name": name}, "webhooks": [webhook]}))).await
    };
    // First as a creation, and then as an update.
    for _ in 0..2 {
        for rule in [json!({"resources": ["secrets"]}), json!({"apiGroups": ["*"]}), json!({"operations": ["*"]})] {
            assert_limited(register("keelson-surge", rule, "Ignore").await);
        }
        assert_limited(register("keelson-surge", json!({}), "Fail").await);
        register("keelson-surge", json!({}), "Ignore").await.unwrap();
    }
    assert_eq!(register("other", json!({}), "Ignore").await.unwrap_err().code, 403);

    let secrets = "/api/v1/namespaces/keelson-system/secrets";
    let named = |name: &str| json!({"metadata": {"name": name}});
    let token = json!({"type": "kubernetes.io/service-account-token", "metadata": {"annotations": {"kubernetes.io/service-account.name": "default"}}});
    assert_limited(surge.try_create(secrets, named("other")).await);
    assert_limited(surge.try_create(secrets, merged(named("keelson-surge-tls"), token)).await);
    assert_limited(surge.try_create(LEASES, named("keelson-reboot")).await);

    for (verb, resource) in [
        ("list", "secrets"),
        ("get", "secrets/other"),
        ("delete", "pods"),
        ("create", "pods"),
        ("patch", "nodes"),
        ("patch", "deployments.apps"),
        ("patch", "replicasets.apps"),
        ("patch", "poddisruptionbudgets.policy"),
    ] {
        let mut kubectl = world.plane().kubectl_command();
        let asked =
            kubectl.env("KUBECONFIG", &kubeconfig).args(["auth", "can-i", verb, resource, "-n", "keelson-system"]);
        assert_eq!(asked.output().unwrap().stdout, b"no\n", "{verb} {resource}");
    }
}

#[tokio::test]
async fn neither_account_can_undo_the_others_surge() {
    let mut world = world(1).await;
    world.add_surge_component().await;
    let surge = Api::connect(&world.account("surge").await).await;
    let reboot = Api::connect(&world.account("reboot").await).await;
    let (pod, detach, reattach) = detaching_and_reattaching(&world).await;
    // So that the ReplicaSet keeps this pod when it gets it back.
    world.stall_pods("web", true);
    let undoings = [
        reattach.clone(),
        json!({"metadata": {"labels": reattach["metadata"]["labels"]}}),
        json!({"metadata": {"annotations": reattach["metadata"]["annotations"]}}),
    ];
    let (turn, no_turn) = (labelling("keelson.dev/surged", "turn"), labelling("keelson.dev/surged", Value::Null));

    surge.patch(&pod, labelling("keelson.dev/surge-requested", "uid")).await;
    surge.patch(&pod, detach.clone()).await;
    for patch in undoings.iter().chain([&turn]) {
        assert_limited(reboot.try_patch(&pod, patch.clone()).await);
    }
    surge.patch(&pod, reattach.clone()).await;

    // The pod still carries the request.
    reboot.patch(&pod, merged(detach, turn)).await;
    for patch in undoings.iter().chain([&no_turn]) {
        assert_limited(surge.try_patch(&pod, patch.clone()).await);
    }
    surge.patch(&pod, labelling("keelson.dev/surge-aborted", "1")).await;
    reboot.patch(&pod, merged(reattach, no_turn)).await;
}
