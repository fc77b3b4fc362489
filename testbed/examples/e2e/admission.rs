//! Admission on real nodes: Keelson and its steps behind real Services, and a restart of everything at once.

use keelson_testbed::{
    api::{STEPS, WEBHOOKS, text},
    real_nodes::{RealCluster, RealNode},
    wait::until,
    webhooks::{StepServer, creating},
};
use serde_json::{Value, json};

pub async fn steps_are_reached_by_service_and_a_cold_cluster_comes_back(cluster: &RealCluster) {
    cluster.kubectl("-n keelson-system scale deployment keelson-admission --replicas=2");
    cluster.settle().await;
    // The nodes have no image that speaks TLS, so the Service's one endpoint is on this machine.
    let server = StepServer::start(&cluster.gateway, &["injector.default.svc".into()]).await;
    let metadata =
        json!({"name": "injector", "namespace": "default", "labels": {"kubernetes.io/service-name": "injector"}});
    cluster
        .api
        .apply(
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 8443}]}}),
        )
        .await;
    let endpoints = json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4",
        "endpoints": [{"addresses": [cluster.gateway]}], "ports": [{"name": "", "port": server.port}]});
    cluster.api.apply(endpoints).await;
    for (name, after) in [("z-first", json!([])), ("a-second", json!(["z-first"]))] {
        let service = json!({"namespace": "default", "name": "injector", "path": format!("/append/{name}")});
        let webhook = json!({"service": service, "caBundle": server.ca_bundle});
        cluster
            .api
            .active_step(
                name,
                json!({"rules": creating("pods"), "after": after, "failurePolicy": "Fail", "webhook": webhook}),
            )
            .await;
    }
    let pods = async || cluster.api.list("/api/v1/namespaces/default/pods").await;
    let is_injected = |pod: &Value| text(&pod["metadata"]["annotations"]["trail"]) == "z-first a-second";
    cluster.kubectl("rollout restart deployment single");
    until("an injected pod", async || pods().await.iter().any(is_injected)).await;
    cluster.settle().await;

    let mut boots = Vec::new();
    for node in &cluster.nodes {
        boots.push(cluster.ready_boot(node).await);
    }
    cluster.nodes.iter().for_each(RealNode::reboot);
    // Every pod must be made anew, Keelson's own included, while no replica of the webhook runs.
    cluster.kubectl("delete pods --all --all-namespaces --force --grace-period=0 --wait=false");
    for (node, old) in cluster.nodes.iter().zip(boots) {
        until("the new boot", async || cluster.ready_boot(node).await.is_some_and(|new| Some(new) != old)).await;
    }
    until("every pod to be back, and injected", async || {
        pods().await.iter().filter(|pod| is_injected(pod)).count() == 4
    })
    .await;
    cluster.settle().await;

    cluster.api.delete(STEPS).await;
    cluster.kubectl("-n keelson-system scale deployment keelson-admission --replicas=0");
    cluster.settle().await;
    cluster.api.delete(WEBHOOKS).await;
}
