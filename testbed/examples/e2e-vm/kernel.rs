//! apt installs a newer kernel on each node under traffic, and Keelson rolls them. On one node apt goes on for long.

use keelson_testbed::{
    api::{REQUESTS, name, text},
    process::Process,
    real_nodes::{RealCluster, RealNode, traffic::APPS},
    wait::until,
};

use crate::{TRAFFIC, turns::Turns};

/// Builds a package that is configured after the kernel, and whose postinst reads a pipe until the test writes to it.
const WAITING_PACKAGE: &str = r#"set -e
    mkfifo /run/go-on
    mkdir -p /tmp/waiting/DEBIAN
    cd /tmp/waiting/DEBIAN
    printf '%s\n' 'Package: waiting' 'Version: 1' 'Architecture: all' 'Maintainer: Keelson' 'Description: waits' \
        "Depends: linux-image-$(cat /var/local/upgrade/release)" >control
    printf '%s\n' '#!/bin/sh' 'cat /run/go-on' >postinst
    chmod 755 postinst
    dpkg-deb --build /tmp/waiting /var/local/upgrade/waiting.deb"#;
const INSTALL: &str = "DEBIAN_FRONTEND=noninteractive apt-get install -y /var/local/upgrade/*.deb";

pub async fn apt_installs_a_kernel_and_the_nodes_roll(cluster: &RealCluster) {
    pods_are_confined(cluster).await;
    let doctor = cluster.keelson("doctor");
    assert_eq!(doctor.code, 0, "{doctor:#?}");

    // The node with the single replica goes first, so that the replica has to move twice.
    let single = cluster.api.list("/api/v1/pods?labelSelector=app%3Dsingle").await.remove(0);
    let mut nodes = Vec::from_iter(&cluster.nodes);
    nodes.sort_by_key(|node| single["spec"]["nodeName"] != node.name);
    let [quick, slow] = nodes[..] else { unreachable!() };
    let (older, newer) = (quick.run("uname -r"), quick.run("cat /var/local/upgrade/release"));
    let (older, newer) = (older.trim(), newer.trim());
    assert_ne!(older, newer);
    let boots = [quick, slow].map(RealNode::boots);
    slow.run(WAITING_PACKAGE);

    let (seconds, counts) = TRAFFIC.during(cluster, roll(cluster, quick, slow)).await;
    println!("From {older} to {newer} in {seconds:.0} s.");
    for ((app, _), (failed, sent)) in APPS.iter().zip(counts) {
        println!("{failed} of {sent} requests to {app} failed.");
    }
    for (node, boots) in nodes.into_iter().zip(boots) {
        assert_eq!(node.run("uname -r").trim(), newer);
        assert_eq!(cluster.api.get(&node.path()).await["status"]["nodeInfo"]["kernelVersion"], newer);
        assert_eq!(node.boots(), boots + 1, "{} must boot exactly once", node.name);
        assert_eq!(node.run("dpkg --audit"), "");
    }
    assert_eq!(cluster.api.list(REQUESTS).await.len(), cluster.nodes.len(), "each node must have one turn");
    assert!(counts.iter().all(|(failed, sent)| *failed == 0 && *sent > 0), "a request failed");
    pods_are_confined(cluster).await;
}

async fn roll(cluster: &RealCluster, quick: &RealNode, slow: &RealNode) {
    let mut turns = Turns::new(cluster);
    let install =
        |node: &RealNode| cluster.processes().spawn(&format!("apt-{}", node.name), &mut node.command(INSTALL)).unwrap();
    let (boot, quick_apt, slow_apt) = (cluster.ready_boot(slow).await, install(quick), install(slow));

    // The other node's whole turn shows that the wait lasts, and that it holds nobody else up.
    until("one node to wait for apt, and the other to reboot", async || {
        let [other, waiting] = turns.statuses([quick, slow]).await;
        assert!(
            !["Rebooting", "Recovering", "Succeeded"].contains(&text(&waiting["phase"])),
            "{} was rebooted under apt",
            slow.name
        );
        assert!(slow_apt.exit_status().is_none(), "apt ended early:\n{}", slow_apt.log());
        assert!(quick_apt.exit_status().is_none_or(|status| status.success()), "apt failed:\n{}", quick_apt.log());
        other["phase"] == "Succeeded"
            && waiting["reason"] == "ShutdownInhibited"
            && text(&waiting["message"]).to_lowercase().contains("apt")
    })
    .await;
    assert_eq!(cluster.ready_boot(slow).await, boot);
    assert_ne!(cluster.api.get(&slow.path()).await["spec"]["unschedulable"], true, "apt's node was cordoned");

    turns.say(&format!("The test lets apt end on {}.", slow.name));
    slow.run("timeout 300 sh -c ': >/run/go-on'");
    succeeds(&slow_apt).await;
    until("the last turn", async || turns.statuses([slow]).await[0]["phase"] == "Succeeded").await;
}

async fn succeeds(apt: &Process) {
    assert!(apt.exited().await.success(), "apt failed:\n{}", apt.log());
}

/// Every node has cgroup v2, and AppArmor enforces the runtime's profile on the apps' pods.
async fn pods_are_confined(cluster: &RealCluster) {
    for node in &cluster.nodes {
        assert_eq!(node.run("stat --file-system --format=%T /sys/fs/cgroup").trim(), "cgroup2fs");
    }
    for pod in cluster.api.list("/api/v1/namespaces/default/pods").await {
        let read = "read -r profile </proc/1/attr/current; echo $profile";
        let profile = cluster.plane.kubectl(&["exec", name(&pod), "--", "sh", "-c", read]).unwrap();
        assert_eq!(profile.trim(), "cri-containerd.apparmor.d (enforce)", "{}", name(&pod));
    }
    println!("The nodes have cgroup v2, and AppArmor confines the apps' pods.");
}
