//! `make demo`: a Bundle, a load balancer and a roll of three simulated nodes, on a real control plane.

use std::{collections::BTreeSet, time::Duration};

use futures::StreamExt;
use keelson_testbed::{
    World,
    api::{Api, name, text},
    wait::until,
};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

#[tokio::main]
async fn main() {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt()).unwrap(), signal(SignalKind::terminate()).unwrap());
    tokio::select! {
        () = demo(&arguments[0], arguments.iter().any(|argument| argument == "--keep")) => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    println!("\nThe cluster is gone, and so are its files.");
}

async fn demo(binary: &str, keep: bool) {
    println!("Starting etcd, an API server, a controller manager and a scheduler, and installing crds/ and deploy/.");
    println!("The kubelets of the three nodes are simulated; the operator and the agents are the real ones.");
    let mut world = World::new(binary, 3).await;
    world.discard_plane_afterwards();
    world.set_pod_start_time(Duration::from_secs(1));
    let _operator = world.start_operator().await;

    let _bundles = world.start_bundle_controller().await;
    let _events = tokio::spawn(stream_events(world.api.clone()));

    println!("\nA Bundle deploys four replicas of `web`, with a budget that lets one go at a time.");
    kubectl(&world, "apply -f examples/shop-bundle.yaml");
    let ready = world.keelson(&["wait", "bundle/web", "-n", "shop"]).await;
    assert_eq!(ready.code, 0, "{ready:?}");

    println!("\nA Service asks for a load balancer, with a DNS label that is taken. Azure is simulated, on loopback.");
    let (azure, _cloud) = world.start_cloud(json!({})).await;
    azure.cloud().taken_labels.insert("shop".into());
    kubectl(&world, "apply -f examples/shop-balancer.yaml");
    let describe = || world.plane().kubectl(&["describe", "service", "storefront", "-n", "shop"]).unwrap();
    let described =
        until("the refusal", async || Some(describe()).filter(|text| text.contains("DnsRecordInUse"))).await;
    print!(
        "\n$ kubectl describe service storefront -n shop\n...\n{}",
        &described[described.find("Events:").unwrap()..]
    );
    kubectl(
        &world,
        "annotate service storefront -n shop --overwrite service.beta.kubernetes.io/azure-dns-label-name=our-shop",
    );
    let ready = world.keelson(&["wait", "service/storefront", "-n", "shop"]).await;
    assert_eq!(ready.code, 0, "{ready:?}");
    kubectl(&world, "get service storefront -n shop");

    println!("\nEach host now asks for a reboot, and no policy allows one yet.\n");
    for machine in &world.machines {
        machine.set_boot_time(Duration::from_secs(2));
        machine.need_reboot();
        world.event("Node", &machine.name, "RebootRequired").await;
    }
    status(&world).await;

    kubectl(&world, "apply -f examples/one-at-a-time.yaml");
    for machine in &world.machines {
        world.event("Node", &machine.name, "RebootSucceeded").await;
    }
    status(&world).await;
    let orders: Vec<_> = world.machines.iter().map(|machine| machine.orders()).collect();
    println!("\nReboots per node: {orders:?}. Most nodes cordoned at once: {}.", world.peak_cordoned());

    if keep {
        let binary = std::fs::canonicalize(binary).unwrap();
        println!("\nThe cluster stays up until Ctrl-C. In another terminal:\n");
        println!("  export KUBECONFIG={}", world.plane().kubeconfig().display());
        println!("  export PATH={}:{}:$PATH", binary.parent().unwrap().display(), world.plane().binaries().display());
        println!("  keelson reboot node-1 --wait");
        println!("  touch {}   # as a package manager would", world.node(2).sentinel().display());
        std::future::pending::<()>().await;
    }
}

fn kubectl(world: &World, arguments: &str) {
    println!("\n$ kubectl {arguments}\n{}", world.plane().kubectl(&Vec::from_iter(arguments.split(' '))).unwrap());
}

async fn status(world: &World) {
    let status = world.keelson(&["status"]).await;
    print!("\n$ keelson status\n{}", status.stdout);
}

async fn stream_events(api: Api) {
    let (mut events, mut shown) = (api.watch("v1", "events"), BTreeSet::new());
    while let Some((event, _)) = events.next().await {
        let about = &event["involvedObject"];
        // The Node's copy of an Event is enough here.
        let is_copy = matches!(text(&about["kind"]), "NodeReboot" | "Pod" | "PodDisruptionBudget");
        if text(&event["reportingComponent"]).starts_with("keelson")
            && !is_copy
            && shown.insert(name(&event).to_owned())
        {
            let time = text(&event["lastTimestamp"]).get(11..19).unwrap_or_default();
            println!("{time}  {:10}  {:20}  {}", text(&about["name"]), text(&event["reason"]), text(&event["message"]));
        }
    }
}
