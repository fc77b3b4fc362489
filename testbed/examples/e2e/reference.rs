//! Three nodes are rebooted one at a time under traffic: by Keelson, by a script that surges, and by plain drains.

use keelson_testbed::{
    api::{LEDGERS, REQUESTS, name},
    real_nodes::{
        RealCluster, RealNode,
        traffic::{APPS, Traffic},
    },
    wait::until,
};
use serde_json::{Value, json};

pub const TRAFFIC: Traffic =
    Traffic { per_second: 10, request_timeout: 2, probe_period: 1, probe_timeout: 3, pre_stop: 2 };
const PODS: &str = "/api/v1/namespaces/default/pods";
const SLOWEST: f64 = 1.2;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Driver {
    Keelson,
    SurgeScript,
    PlainDrain,
}

pub async fn compare(cluster: &RealCluster) {
    use Driver::*;
    println!("{:<12} {:>7}   {:<22} {:<22}", "Driver", "Time", "Failed, one replica", "Failed, three replicas");
    let mut times = Vec::new();
    for driver in [Keelson, SurgeScript, Keelson, Keelson, SurgeScript, Keelson, Keelson, SurgeScript, PlainDrain] {
        let boots: Vec<_> = cluster.nodes.iter().map(|node| node.boots() + 1).collect();
        let (seconds, counts) = TRAFFIC.during(cluster, roll(cluster, driver)).await;
        let shown = counts.map(|(failed, sent)| format!("{failed} of {sent}"));
        println!("{:<12} {seconds:>5.1} s   {:<22} {:<22}", format!("{driver:?}"), shown[0], shown[1]);
        assert_eq!(
            Vec::from_iter(cluster.nodes.iter().map(RealNode::boots)),
            boots,
            "each node must boot exactly once"
        );
        assert!(
            driver != Keelson || counts.iter().all(|(failed, sent)| *failed == 0 && *sent > 100),
            "a request failed"
        );
        times.push((driver, seconds));
    }
    let mean = |wanted| {
        let times: Vec<f64> =
            times.iter().filter(|(driver, _)| *driver == wanted).map(|(_, seconds)| *seconds).collect();
        times.iter().sum::<f64>() / times.len() as f64
    };
    let ratio = mean(Keelson) / mean(SurgeScript);
    println!(
        "Keelson {:.1} s against the script's {:.1} s: {ratio:.2} times (at most {SLOWEST})",
        mean(Keelson),
        mean(SurgeScript)
    );
    assert!(ratio <= SLOWEST);
}

async fn roll(cluster: &RealCluster, driver: Driver) {
    if driver != Driver::Keelson {
        for node in &cluster.nodes {
            by_script(cluster, node, driver == Driver::SurgeScript).await;
        }
        return;
    }
    cluster.api.delete(REQUESTS).await;
    cluster.nodes.iter().for_each(RealNode::need_reboot);
    for done in 1..=cluster.nodes.len() {
        let succeeded = async || {
            cluster.api.list(REQUESTS).await.iter().filter(|request| request["status"]["phase"] == "Succeeded").count()
        };
        until(&format!("{done} turns"), async || succeeded().await >= done).await;
    }
    assert_eq!(cluster.api.get(&format!("{LEDGERS}/cluster")).await["spec"]["slots"], json!({}));
}

async fn by_script(cluster: &RealCluster, node: &RealNode, surges: bool) {
    let ready = async |app: &str| {
        let pods = cluster.api.list(&format!("{PODS}?labelSelector=app%3D{app},pod-template-hash")).await;
        let is_ready = |pod: &Value| {
            pod["status"]["containerStatuses"][0]["ready"] == true && pod["metadata"]["deletionTimestamp"].is_null()
        };
        pods.into_iter().filter(is_ready).collect::<Vec<_>>()
    };
    let boot = cluster.ready_boot(node).await;
    cluster.kubectl(&format!("cordon {}", node.name));
    if let Some(pod) = ready("single").await.pop().filter(|pod| surges && pod["spec"]["nodeName"] == node.name) {
        cluster.kubectl(&format!("label pod {} pod-template-hash-", name(&pod)));
        until("the replacement", async || !ready("single").await.is_empty()).await;
    }
    cluster.kubectl(&format!("drain {} --ignore-daemonsets --force", node.name));
    node.reboot();
    until("the new boot", async || cluster.ready_boot(node).await.is_some_and(|new| Some(new) != boot)).await;
    cluster.kubectl(&format!("uncordon {}", node.name));
    for (app, replicas) in APPS {
        until(app, async || ready(app).await.len() == replicas).await;
    }
}
