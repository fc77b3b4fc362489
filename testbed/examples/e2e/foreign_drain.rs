//! `kubectl drain` over three nodes under traffic: with nothing installed, and then with only the surge controller.

use keelson_testbed::{
    api::{SURGE_REGISTRATION, name, text},
    real_nodes::{RealCluster, traffic::APPS},
    wait::until,
};
use serde_json::{Value, json};

use crate::reference::TRAFFIC;

const REQUESTS: usize = 2000;
const NAMESPACE: &str = "/api/v1/namespaces/keelson-system";
const ENFORCE: &str = "pod-security.kubernetes.io/enforce";

/// On a cluster with nothing installed.
pub async fn compare(cluster: &RealCluster) {
    let api = &cluster.api;
    TRAFFIC.deploy_apps(cluster).await;
    // It needs no metrics to undo a raised `replicas`.
    let target = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": "single"});
    api.apply(json!({
        "apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "single", "namespace": "default"},
        "spec": {"scaleTargetRef": target, "minReplicas": 1, "maxReplicas": 1},
    }))
    .await;
    let generations = async || {
        let deployments = api.list("/apis/apps/v1/namespaces/default/deployments").await;
        Vec::from_iter(deployments.iter().map(|deployment| deployment["metadata"]["generation"].clone()))
    };
    let before = generations().await;

    println!("{:<16} {:>6} {:>9}   {:<22} Failed, three replicas", "", "Drains", "Each", "Failed, one replica");
    drain_under_traffic(cluster, "Without Keelson").await;
    install(cluster).await;
    let replicas = async || api.list(&format!("{NAMESPACE}/pods")).await;
    let first_replicas = replicas().await;
    assert_eq!(drain_under_traffic(cluster, "With Keelson").await, 0, "a request failed");

    let has_moved = |pod: &Value| first_replicas.iter().all(|first| name(first) != name(pod));
    assert!(first_replicas.len() == 2 && replicas().await.iter().all(has_moved), "the webhook's nodes must be drained");
    assert_eq!(generations().await, before, "a Deployment was written");
    let surges = "/api/v1/namespaces/default/events?fieldSelector=reason%3DSurgeSucceeded,involvedObject.name%3Dsingle";
    assert!(!api.list(surges).await.is_empty(), "the lone replica was never surged");
    let pods = api.list("/api/v1/namespaces/default/pods").await;
    let is_plain = |pod: &Value| {
        pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet"
            && !json!([pod["metadata"]["labels"], pod["metadata"]["annotations"]]).to_string().contains("keelson.dev")
    };
    assert!(pods.len() == APPS.iter().map(|(_, replicas)| replicas).sum::<usize>() && pods.iter().all(is_plain));

    cluster.kubectl("delete -k dist/surge/ --timeout=120s");
    until("the replicas to go", async || replicas().await.is_empty()).await;
    until("the registration to go", async || api.get(SURGE_REGISTRATION).await.is_null()).await;
}

async fn install(cluster: &RealCluster) {
    let api = &cluster.api;
    // Before any pod is made, so that each has to pass it.
    let metadata = json!({"name": "keelson-system", "labels": {ENFORCE: "restricted"}});
    api.apply(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await;
    cluster.kubectl("apply -k dist/surge/");
    assert_eq!(text(&api.get(NAMESPACE).await["metadata"]["labels"][ENFORCE]), "restricted");
    assert!(api.list("/apis/apiextensions.k8s.io/v1/customresourcedefinitions").await.is_empty());
    cluster.settle().await;
    until("the registration", async || !api.get(SURGE_REGISTRATION).await.is_null()).await;
}

/// Drains all the nodes in turn, as often as it takes to send enough requests. Returns how many of those failed.
async fn drain_under_traffic(cluster: &RealCluster, title: &str) -> usize {
    let (mut drains, mut seconds, mut totals) = (0, 0.0, [(0, 0); 2]);
    while totals.iter().map(|(_, sent)| sent).sum::<usize>() < REQUESTS {
        let round = async {
            for node in &cluster.nodes {
                cluster.kubectl(&format!("drain {} --timeout=120s", node.name));
                cluster.kubectl(&format!("uncordon {}", node.name));
                cluster.settle().await;
            }
        };
        let (time, counts) = TRAFFIC.during(cluster, round).await;
        (drains, seconds) = (drains + cluster.nodes.len(), seconds + time);
        for (total, (failed, sent)) in totals.iter_mut().zip(counts) {
            *total = (total.0 + failed, total.1 + sent);
        }
    }
    let shown = totals.map(|(failed, sent)| format!("{failed} of {sent}"));
    println!("{title:<16} {drains:>6} {:>7.1} s   {:<22} {}", seconds / drains as f64, shown[0], shown[1]);
    totals.iter().map(|(failed, _)| failed).sum()
}
