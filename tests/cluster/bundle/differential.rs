//! Seeded edits to public manifests, applied by real kubectl in one namespace, and in another by kubectl at first and
//! then by Keelson. After every step the objects must be alike.

use keelson_testbed::outside_data;

use super::support::kubectl;
use crate::support::*;

const STEPS: usize = 6;
const SOURCES: [&str; 5] = [
    "podinfo/kustomize/deployment.yaml",
    "podinfo/kustomize/service.yaml",
    "kube-prometheus/blackboxExporter-deployment.yaml",
    "kube-prometheus/blackboxExporter-service.yaml",
    "kube-prometheus/blackboxExporter-configuration.yaml",
];
const POD: &str = "/spec/template/spec";
const CONTAINER: &str = "/spec/template/spec/containers/0";

fn public_objects() -> Vec<Value> {
    let read = |source: &str| {
        let mut object: Value =
            serde_saphyr::from_str(&std::fs::read_to_string(outside_data(&format!("manifests/{source}"))).unwrap())
                .unwrap();
        object["metadata"].as_object_mut().unwrap().remove("namespace");
        // Keelson keeps the count when this leaves a manifest, on purpose.
        object.pointer_mut("/spec/template").is_some().then(|| object["spec"]["replicas"] = json!(0));
        object
    };
    SOURCES.map(read).into()
}

/// Each names a map, a field of it, and the values that an edit chooses from. Null takes the field out.
fn choices(kind: &str) -> Vec<(&'static str, &'static str, Value)> {
    let mut choices = vec![("/metadata", "annotations", json!([null, {"a": "1"}, {"a": "2", "b": "1"}]))];
    choices.extend(match kind {
        "Deployment" => vec![
            ("/spec", "strategy", json!([null, {"type": "Recreate"}, {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 2}}])),
            ("/spec", "minReadySeconds", json!([null, 7])),
            ("/spec/template/metadata", "annotations", json!([null, {"scrape": "true"}])),
            (POD, "nodeSelector", json!([null, {"pool": "a"}, {"zone": "b"}])),
            (POD, "tolerations", json!([null, [{"key": "a", "operator": "Exists"}], [{"key": "b", "value": "c"}]])),
            (POD, "initContainers", json!([null, [{"name": "a", "image": "a:1"}], [{"name": "b", "image": "b:1"}, {"name": "a", "image": "a:2"}]])),
            (CONTAINER, "env", json!([null, [{"name": "A", "value": "1"}, {"name": "B", "value": "2"}], [{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}]])),
            (CONTAINER, "livenessProbe", json!([null, {"tcpSocket": {"port": 80}}, {"httpGet": {"port": 81}, "periodSeconds": 3}])),
            (CONTAINER, "ports", json!([null, [{"name": "http", "containerPort": 8080}], [{"name": "http", "containerPort": 8081}, {"name": "dns", "containerPort": 53, "protocol": "UDP"}]])),
            (CONTAINER, "resources", json!([null, {"limits": {"cpu": "1"}}, {"requests": {"memory": "1Gi"}}])),
            (CONTAINER, "args", json!([null, ["--one"], ["--two", "--one"]])),
        ],
        "Service" => vec![
            ("/spec", "ports", json!([[{"name": "http", "port": 80, "targetPort": "http"}], [{"name": "http", "port": 81, "targetPort": 8081}, {"name": "dns", "port": 53, "protocol": "UDP"}]])),
            ("/spec", "type", json!([null, "NodePort"])),
            ("/spec", "sessionAffinity", json!([null, "ClientIP"])),
            ("/spec", "selector", json!([{"app": "a"}, {"tier": "b"}])),
        ],
        _ => vec![("", "data", json!([null, {"a": "1"}, {"b": "2", "c": "3"}]))],
    });
    choices
}

fn edit(objects: &mut [Value], rng: &mut fastrand::Rng) {
    for object in objects {
        let choices = choices(text(&object["kind"]));
        for (parent, field, values) in (0..3).map(|_| &choices[rng.usize(..choices.len())]).collect::<Vec<_>>() {
            let parent = object.pointer_mut(parent).unwrap().as_object_mut().unwrap();
            match rng.choice(items(values)).unwrap() {
                Value::Null => parent.remove(*field),
                value => parent.insert(field.to_string(), value.clone()),
            };
        }
    }
}

/// Without each tool's own marks, and what the server allocates or counts.
fn comparable(value: &mut Value) {
    let differs = [
        "status",
        "uid",
        "resourceVersion",
        "generation",
        "creationTimestamp",
        "namespace",
        "clusterIP",
        "clusterIPs",
        "nodePort",
    ];
    let is_mark = |key: &str| {
        ["keelson.dev/", "kubectl.kubernetes.io/last-", "deployment.kubernetes.io/"]
            .iter()
            .any(|start| key.starts_with(start))
    };
    value.as_array_mut().into_iter().flatten().for_each(comparable);
    if let Some(map) = value.as_object_mut() {
        map.values_mut().for_each(comparable);
        map.retain(|key, value| {
            !(differs.contains(&key.as_str())
                || is_mark(key)
                || (["labels", "annotations"].contains(&key.as_str()) && *value == json!({})))
        });
    }
}

#[tokio::test]
#[ignore = "needs the public data in ../shared/data"]
async fn kubectl_and_keelson_end_alike_after_the_same_edits() {
    let world = world(0).await;
    let seeds = std::env::var("KEELSON_EDIT_SEEDS").map_or(4, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let mut tenants = Vec::new();
        for tool in ["kubectl", "keelson"] {
            let namespace = format!("{}-{tool}-{seed}", world.namespace);
            world.add_namespace(&namespace).await;
            tenants.push(world.tenant(&namespace).await);
        }
        let (mut rng, mut objects) = (fastrand::Rng::with_seed(seed), public_objects());
        // Server-side, kubectl cannot make every edit, so there it only installs.
        let is_server_side = seed % 3 == 2;
        let switch_at = if is_server_side { 1 } else { rng.usize(1..STEPS - 1) };
        for step in 0..STEPS {
            let file = world.file(&objects);
            kubectl(&world, &tenants[0], &["apply", "-f", &file]);
            match step {
                _ if step >= switch_at => drop(run(&world, &tenants[1], &["apply", "app", "-f", &file], 0).await),
                _ if is_server_side => drop(kubectl(&world, &tenants[1], &["apply", "--server-side", "-f", &file])),
                _ => drop(kubectl(&world, &tenants[1], &["apply", "-f", &file])),
            }
            let [theirs, ours] = [0, 1].map(|side| {
                let mut found: Value =
                    serde_json::from_str(&kubectl(&world, &tenants[side], &["get", "-f", &file, "-o=json"])).unwrap();
                comparable(&mut found);
                found
            });
            for (theirs, ours) in
                items(&theirs["items"]).iter().zip(items(&ours["items"])).filter(|_| step >= switch_at)
            {
                assert!(
                    theirs == ours,
                    "seed {seed}, step {step}, switch at {switch_at}:\nkubectl {theirs}\nkeelson {ours}"
                );
            }
            assert_eq!(items(&ours["items"]).len(), SOURCES.len());
            edit(&mut objects, &mut rng);
        }
    }
}
