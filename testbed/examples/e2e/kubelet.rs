//! The example for kubelets takes real nodes from one minor version to the next, under traffic and with no agent.

use keelson_testbed::{
    api::{REQUESTS, UPGRADES, text},
    assets,
    real_nodes::{RealCluster, RealNode},
    wait::until,
};

use crate::reference::TRAFFIC;

async fn version(cluster: &RealCluster, node: &RealNode) -> String {
    text(&cluster.api.get(&node.path()).await["status"]["nodeInfo"]["kubeletVersion"]).into()
}

pub async fn nodes_go_to_the_next_version(cluster: &RealCluster) {
    let probe = cluster.probe.as_ref().unwrap();
    let newer = version(cluster, probe).await;
    cluster.kubectl("-n keelson-system delete daemonset keelson-agent");
    std::fs::copy(assets::previous_kubelet().unwrap(), cluster.processes().folder().join("cluster/kubelet")).unwrap();
    for node in &cluster.nodes {
        node.run("cp --remove-destination /etc/cluster/kubelet /usr/local/bin/ && systemctl restart kubelet");
        until("the older kubelet", async || version(cluster, node).await != newer).await;
    }
    let older = version(cluster, &cluster.nodes[0]).await;
    TRAFFIC.deploy(cluster).await;

    // The probe serves its own kubelet, in place of the project's download site.
    let checksum = probe.run("busybox httpd -p 8080 -h /usr/local/bin && sha256sum /usr/local/bin/kubelet");
    let url = format!("http://{}4:8080/kubelet", cluster.gateway);
    let roll = async {
        let site = "https://dl.k8s.io/release/v1.34.3/bin/linux/amd64/kubelet";
        let checksum = format!("value: \"{}\"", &checksum[..64]);
        // A node that is itself a container cannot grant every device, which `privileged` asks for.
        let rights = ("privileged: true", "capabilities: {add: [SYS_ADMIN, SYS_CHROOT, SYS_PTRACE]}");
        let changes = [(site, url.as_str()), ("value: CHECKSUM", &checksum), ("v1.34.3", &newer), rights];
        cluster.apply_upgrade_example("kubelet", &changes);
        // The probe is done from the start.
        for done in 2..=4 {
            until("the next node", async || {
                let status = &cluster.api.get(&format!("{UPGRADES}/kubelet")).await["status"];
                assert!(status["failed"].as_i64() <= Some(0), "{status}");
                status["done"].as_i64() >= Some(done)
            })
            .await;
        }
    };
    let (seconds, counts) = TRAFFIC.during(cluster, roll).await;
    println!("From {older} to {newer} in {seconds:.0} s. Failed and sent requests: {counts:?}");
    let history = cluster.keelson("history").stdout;
    println!("{history}");
    assert_eq!(history.matches(&format!("{older} -> {newer}")).count(), 3);
    assert_eq!(cluster.api.list(REQUESTS).await.len(), 3);
    for node in &cluster.nodes {
        assert!(node.run("kubelet --version").contains(&newer) && node.boots() == 1, "{}", node.name);
    }
    assert!(counts.iter().all(|(failed, sent)| *failed == 0 && *sent > 100), "a request failed");
}
