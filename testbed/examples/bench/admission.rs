//! What a chain of admission steps adds to a request.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream::FuturesUnordered};
use keelson_testbed::{
    World,
    wait::until,
    webhooks::{StepServer, creating},
};
use serde_json::{Value, json};

use crate::Scores;

const STEPS: [&str; 3] = ["a", "b", "c"];
const WARM_UP: usize = 1000;
const CREATES: usize = 6000;
/// Well short of one of the API server's garbage collections. Those make the p99, and must fall on both ways alike.
const CREATES_PER_ROUND: usize = 5;

/// The same three webhooks, as steps for one label and registered natively for another. Rounds of each alternate.
pub async fn latency(binary: &str, scores: &mut Scores) {
    let (world, server) = (World::new(binary, 0).await, StepServer::start("127.0.0.1", &[]).await);
    let operator = world.start_admission(&[]).await;
    let only = |way: &str| json!({"matchLabels": {"way": way}});
    let native = STEPS.map(|name| json!({
        "name": format!("{name}.example.com"), "admissionReviewVersions": ["v1"], "sideEffects": "None", "rules": creating("configmaps"),
        "objectSelector": only("native"), "clientConfig": {"url": format!("{}/append/{name}", server.url), "caBundle": server.ca_bundle},
    }));
    let kind = "MutatingWebhookConfiguration";
    world.api.apply(json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "native"}, "webhooks": native})).await;
    // By namespace, which the API server checks first: the native requests must not pay for Keelson's match conditions.
    let native_namespace = format!("{}-native", world.namespace);
    world.add_namespace(&native_namespace).await;
    for name in STEPS {
        let here = json!({"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": world.namespace}}});
        world.api.active_step(name, server.step(&format!("append/{name}"), here)).await;
    }
    let create = async |way: &str| {
        let (began, namespace) = (Instant::now(), if way == "native" { &native_namespace } else { &world.namespace });
        let map =
            json!({"metadata": {"generateName": "map-", "labels": {"way": way}}, "data": {"key": "x".repeat(2000)}});
        let created: Value =
            world.api.try_create(&format!("/api/v1/namespaces/{namespace}/configmaps"), map).await.unwrap();
        (created["metadata"]["annotations"]["trail"] == "a b c").then(|| began.elapsed().as_secs_f64() * 1000.0)
    };
    until("the native webhooks", async || create("native").await).await;

    let (mut times, began) = ([Vec::new(), Vec::new()], tokio::time::Instant::now());
    let paced = (0..WARM_UP + CREATES).map(async |index| {
        tokio::time::sleep_until(began + Duration::from_millis(10) * index as u32).await;
        let way = index / CREATES_PER_ROUND % 2;
        (way, create(["native", "chain"][way]).await.expect("all three steps to run"))
    });
    for (way, time) in paced.collect::<FuturesUnordered<_>>().collect::<Vec<_>>().await.split_off(WARM_UP) {
        times[way].push(time);
    }
    times.iter_mut().for_each(|times| times.sort_by(f64::total_cmp));
    for (name, share, target) in [("median", 0.5, 2.0), ("p99", 0.99, 10.0)] {
        let [native, chain] = [0, 1].map(|way| times[way][(times[way].len() as f64 * share) as usize]);
        scores.at_most(
            &format!("Three steps add, {name} ({chain:.1} ms against {native:.1} ms natively)"),
            chain - native,
            "ms",
            target,
        );
    }
    scores.at_most("Admission controller, peak resident", operator.process.memory("VmHWM"), "MiB", 32.0);
}
