//! The cloud controller, against the simulated Azure.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use keelson_testbed::{
    World,
    api::text,
    azure::{Azure, Call},
};
use serde_json::json;

use crate::{Scores, largest};

pub async fn balancers(binary: &str, scores: &mut Scores) {
    const SERVICES: usize = 100;
    let world = World::new(binary, 3).await;
    let azure = Azure::start(None).await;
    world.set_azure_config(azure.config()).await;
    world.use_azure(&azure, json!({})).await;
    // Not `start_cloud`, whose controller logs at debug level.
    let operator = world.spawn_operator("cloud", &world.account("cloud").await, &[]);
    operator.process.logged("leading").await;

    let names: Vec<_> = (0..SERVICES).map(|number| format!("service-{number}")).collect();
    stream::iter(&names)
        .for_each_concurrent(16, async |name| drop(world.balance(name, json!({}), json!({})).await))
        .await;
    for name in &names {
        world.address(name).await;
    }
    let writes = azure.calls(|call| call.is_write() && call.path.contains("/loadBalancers/")).len();
    scores.at_most("Balancer and pool writes for 100 Services at once", writes as f64, "", 10.0);

    // At the default interval no resync would fall in the 30 s, and the figure would show nothing.
    world.use_azure(&azure, json!({"resyncInterval": "5s"})).await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    let writes = || {
        let is_write = |call: &&serde_json::Value| {
            !matches!(text(&call["verb"]), "get" | "list" | "watch") && call["objectRef"]["resource"] != "leases"
        };
        azure.calls(Call::is_write).len() + world.audit().iter().filter(is_write).count()
    };
    let before = writes();
    tokio::time::sleep(Duration::from_secs(30)).await;
    scores.at_most("Writes in 30 s at rest, with a resync every 5 s", (writes() - before) as f64, "", 0.0);
    world.use_azure(&azure, json!({})).await;

    let (mut events, mut delays) = (world.api.watch("v1", "events"), Vec::new());
    for label in (0..10).map(|number| format!("taken-{number}")) {
        azure.cloud().taken_labels.insert(label.clone());
        world.balance(&label, json!({"azure-dns-label-name": label}), json!({})).await;
        while events
            .next()
            .await
            .is_some_and(|(event, _)| event["type"] != "Warning" || event["involvedObject"]["name"] != label)
        {}
        delays.push((Instant::now() - azure.calls(|call| call.body.contains(&label))[0].at).as_secs_f64());
    }
    scores.at_most("From the cloud's refusal to the Warning (worst of 10)", largest(delays), "s", 1.0);
}
