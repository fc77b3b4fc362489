//! The same webhooks, registered natively and as steps, give the same object or the same denial.

use std::collections::BTreeMap;

use fastrand::Rng;

use crate::support::*;

/// In the order in which they are called.
const HOOKS: [&str; 4] = ["a", "b", "c", "d"];

/// What a native webhook and a step spell alike.
fn shared_fields(hook: &str) -> Value {
    let own = match hook {
        "a" => json!({"reinvocationPolicy": "IfNeeded"}),
        "b" => json!({"matchConditions": [
            {"name": "tier", "expression": "object.metadata.?labels.tier.orValue('') != 'skip'"},
            {"name": "small", "expression": "request.operation == 'CREATE' && oldObject == null && size(object.spec.containers) < 3"},
        ]}),
        "c" => json!({"reinvocationPolicy": "IfNeeded", "objectSelector": {
            "matchExpressions": [{"key": "tier", "operator": "NotIn", "values": ["web"]}],
        }}),
        _ => {
            json!({"reinvocationPolicy": "IfNeeded", "rules": [merged(creating("pods")[0].take(), json!({"operations": ["*"]}))]})
        }
    };
    merged(json!({"rules": creating("pods"), "failurePolicy": "Fail"}), own)
}

fn container(rng: &mut Rng) -> Value {
    let image = rng.choice(["app", "app:1", "app:latest", "registry.example:5000/team/app"]);
    let extras = [
        json!({"ports": [{"containerPort": 80}]}),
        json!({"env": [{"name": "POD", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]}),
        json!({"resources": {"limits": {"memory": "1Gi"}}}),
        json!({"readinessProbe": {"httpGet": {"port": 80}}}),
        json!({"args": []}),
    ];
    let base = json!({"name": format!("c{}", rng.u32(..)), "image": image});
    extras.into_iter().filter(|_| rng.u8(..3) == 0).fold(base, merged)
}

fn operation(rng: &mut Rng) -> Value {
    let at = format!("/spec/containers/{}", rng.choice(["0", "0", "-1", "-1", "-1", "1", "-2"]).unwrap());
    let tier = rng.choice(["skip", "web", "db"]);
    match rng.u8(..22) {
        0..=2 => json!({"op": "add", "path": "/spec/containers/-", "value": container(rng)}),
        3 => json!({"op": "add", "path": at, "value": container(rng)}),
        4 => json!({"op": "replace", "path": at, "value": container(rng)}),
        5 => json!({"op": "add", "path": "/spec/initContainers", "value": [container(rng)]}),
        6 | 7 => json!({"op": "add", "path": format!("{at}/resources/limits"), "value": {"cpu": "2"}}),
        8 => json!({"op": "add", "path": format!("{at}/resources/requests/cpu"), "value": "1"}),
        9 => json!({"op": "replace", "path": format!("{at}/workingDir"), "value": "/work"}),
        10 => json!({"op": "replace", "path": format!("{at}/image"), "value": "mirror/app:2"}),
        11 => json!({"op": "test", "path": format!("{at}/workingDir"), "value": null}),
        12 => json!({"op": "add", "path": format!("{at}/env")}),
        13 => json!({"op": "remove", "path": format!("{at}/imagePullPolicy")}),
        14 => json!({"op": "remove", "path": at}),
        15 => json!({"op": "add", "path": "/metadata/labels/example.com~1empty"}),
        16 | 17 => json!({"op": "replace", "path": "/metadata/labels/tier", "value": tier}),
        18 => json!({"op": "copy", "from": "/metadata/labels/tier", "path": "/metadata/labels/copy"}),
        19 => json!({"op": "move", "from": at, "path": "/spec/containers/0"}),
        20 => json!({"op": "add", "path": "/spec/nodeSelector", "value": {}}),
        _ => json!({"op": "add", "path": "/spec/volumes", "value": [{"name": "v", "secret": {"secretName": "s"}}]}),
    }
}

fn script(rng: &mut Rng) -> Value {
    let details =
        json!({"name": "p", "causes": [{"reason": "FieldValueInvalid", "field": "spec", "message": "too plain"}]});
    let status = json!({"code": rng.choice([200, 403, 422]), "reason": "Invalid", "message": "no", "details": details});
    let response = if rng.u8(..30) == 0 { json!({"allowed": false, "status": status}) } else { json!({}) };
    let patch = Value::from_iter((0..rng.u8(..3)).map(|_| operation(rng)));
    json!({"patch": patch, "records": rng.bool(), "response": response})
}

fn pod(rng: &mut Rng) -> Value {
    let scripts = Value::from_iter(HOOKS.map(|hook| (format!("script.{hook}"), script(rng).to_string())));
    let containers = Value::from_iter((0..rng.u8(1..3)).map(|_| container(rng)));
    let labels = if rng.bool() { json!({"app": "p"}) } else { json!({"tier": rng.choice(["skip", "web", "db"])}) };
    // The token's volume has a random name.
    let spec = json!({"containers": containers, "automountServiceAccountToken": false});
    json!({"metadata": {"name": "p", "labels": labels, "annotations": scripts}, "spec": spec})
}

/// The kind of outcome, and all of it that does not name the webhook or the namespace.
async fn outcome(api: &Api, namespace: &str, pod: &Value) -> (&'static str, Value) {
    let answer = api.object_or_status(&format!("/api/v1/namespaces/{namespace}/pods?dryRun=All"), pod).await;
    let metadata = &answer["metadata"];
    match (answer["code"].as_u64(), text(&answer["message"]).rsplit_once("denied the request: ")) {
        (None, _) => ("admitted", json!([metadata["labels"], metadata["annotations"], answer["spec"]])),
        (Some(500), _) => ("failed", Value::Null),
        // A match condition that fails is a 403 from the API server, and a 500 like any failed step from Keelson.
        (Some(403), None) if text(&answer["message"]).contains("resulted in error") => ("failed", Value::Null),
        (code, Some((_, why))) => ("denied", json!([code, answer["reason"], why, answer["details"]])),
        (_, None) => ("invalid", answer),
    }
}

#[tokio::test]
async fn seeded_pods_and_patches_end_alike_under_native_webhooks_and_under_steps() {
    let (world, server, _operator) = world_with_admission(0).await;
    let native_namespace = format!("{}-native", world.namespace);
    world.add_namespace(&native_namespace).await;
    let within = |hook: &str, namespace: &str| {
        let selector = json!({"matchLabels": {"kubernetes.io/metadata.name": namespace}});
        merged(shared_fields(hook), json!({"namespaceSelector": selector}))
    };
    let native = HOOKS.map(|hook| {
        let client = json!({"url": format!("{}/script/{hook}", server.url), "caBundle": server.ca_bundle});
        let own = json!({"name": format!("{hook}.example.com"), "clientConfig": client, "sideEffects": "None", "admissionReviewVersions": ["v1"]});
        merged(within(hook, &native_namespace), own)
    });
    let (api_version, kind) = ("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration");
    world
        .api
        .apply(json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": "native"}, "webhooks": native}))
        .await;
    for hook in HOOKS {
        world.api.active_step(hook, server.step(&format!("script/{hook}"), within(hook, &world.namespace))).await;
    }
    until("the native webhooks", async || {
        outcome(&world.api, &native_namespace, &pod(&mut Rng::with_seed(0))).await;
        server.calls() > 0
    })
    .await;

    let seeds = std::env::var("KEELSON_ADMISSION_SEEDS").map_or(300, |seeds| seeds.parse().unwrap());
    let mut counts = BTreeMap::<_, u64>::new();
    for seed in 0..seeds {
        let (pod, before) = (pod(&mut Rng::with_seed(seed)), server.calls());
        let (native, between) = (outcome(&world.api, &native_namespace, &pod).await, server.calls());
        let stepped = outcome(&world.api, &world.namespace, &pod).await;
        assert!(native == stepped, "seed {seed}: {pod}\nnative: {}\nsteps:  {}", json!(native), json!(stepped));
        assert_eq!(between - before, server.calls() - between, "the calls for seed {seed}: {pod}");
        *counts.entry(native.0).or_default() += 1;
    }
    println!("{counts:?}");
    assert!(counts["admitted"] > seeds / 3 && counts["denied"] > 0 && counts["failed"] > 0, "{counts:?}");
}
