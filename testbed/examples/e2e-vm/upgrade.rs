//! The example for apt, against a repository on each node's disk. First it brings a kernel, and then a broken package.

use keelson_testbed::{
    api::{JOBS, POLICIES, REQUESTS, UPGRADES, text},
    real_nodes::{RealCluster, RealNode},
    wait::until,
};
use serde_json::{Value, json};

use crate::{TRAFFIC, turns::Turns};

/// `publish VERSION DEPENDS POSTINST` puts that version of the package `site` in the repository, beside the newer kernel.
const PUBLISH: &str = r#"set -e
    publish() {
        mkdir -p /tmp/site/DEBIAN
        printf '%s\n' 'Package: site' "Version: $1" 'Architecture: all' 'Maintainer: Keelson' 'Description: test' \
            "Depends: $2" >/tmp/site/DEBIAN/control
        printf '%s\n' '#!/bin/sh' "$3" >/tmp/site/DEBIAN/postinst
        chmod 755 /tmp/site/DEBIAN/postinst
        cd /var/local/upgrade
        dpkg-deb --build /tmp/site site.deb
        for package in *.deb; do
            dpkg-deb --field "$package"
            printf '%s\n' "Filename: ./$package" "Size: $(stat -c %s "$package")" "SHA256: $(sha256sum <"$package" | cut -c-64)" ''
        done >Packages
    }
    echo 'deb [trusted=yes] file:/var/local/upgrade ./' >/etc/apt/sources.list
    "#;

fn installed(node: &RealNode) -> String {
    node.run("dpkg-query --show --showformat='${Version}' site")
}

fn time(status: &Value, field: &str) -> jiff::Timestamp {
    text(&status[field]).parse().unwrap()
}

pub async fn apt_installs_a_kernel_canary_first(cluster: &RealCluster) {
    let nodes = [&cluster.nodes[0], &cluster.nodes[1]];
    let (older, newer) = (nodes[0].run("uname -r"), nodes[0].run("cat /var/local/upgrade/release"));
    let (older, newer, boots) = (older.trim(), newer.trim(), nodes.map(RealNode::boots));
    for node in nodes {
        node.run(&format!(
            "{PUBLISH} publish 1 dpkg true; dpkg --install site.deb; publish 2 linux-image-{newer} true"
        ));
    }
    // Nothing but the canary keeps the second node back.
    let limits = json!({"maxConcurrent": 2, "maxUnavailable": "100%", "maxFailures": 2, "canary": {"soak": "20s"}});
    let policy = cluster.api.list(POLICIES).await.remove(0);
    cluster.api.patch(&format!("{POLICIES}/{}", text(&policy["metadata"]["name"])), json!({"spec": limits})).await;

    let mut turns = Turns::new(cluster);
    let roll = async {
        cluster.apply_upgrade_example("apt", &[]);
        for done in 1..=2 {
            until("the next node", async || {
                turns.statuses(nodes).await.iter().filter(|status| status["phase"] == "Succeeded").count() >= done
            })
            .await;
        }
    };
    let (seconds, counts) = TRAFFIC.during(cluster, roll).await;
    println!("From {older} to {newer} in {seconds:.0} s. Failed and sent requests: {counts:?}");
    let history = cluster.keelson("history").stdout;
    println!("{history}");
    assert_eq!(history.matches(&format!("{older} -> {newer}")).count(), 2);

    let mut statuses = turns.statuses(nodes).await;
    statuses.sort_by_key(|status| time(status, "startedAt"));
    let soak = time(&statuses[1], "startedAt").duration_since(time(&statuses[0], "finishedAt"));
    assert!(soak.as_secs() >= 20, "the second node began {soak:#} after the canary");
    for (node, boots) in nodes.into_iter().zip(boots) {
        assert_eq!((node.run("uname -r").trim(), node.boots(), &*node.run("dpkg --audit")), (newer, boots + 1, ""));
    }
    assert_eq!(cluster.api.list(REQUESTS).await.len(), 2, "each node must have one turn");
    assert!(counts.iter().all(|(failed, sent)| *failed == 0 && *sent > 0), "a request failed");
}

/// The package installs without an error, and the kubelet does not start after the reboot.
pub async fn a_package_that_breaks_the_canary_goes_no_further(cluster: &RealCluster) {
    let nodes = [&cluster.nodes[0], &cluster.nodes[1]];
    let boots = nodes.map(RealNode::boots);
    for node in nodes {
        node.run(&format!("{PUBLISH} publish 3 dpkg 'systemctl disable kubelet; touch /run/reboot-required'"));
    }
    cluster.api.delete(REQUESTS).await;
    let policy = text(&cluster.api.list(POLICIES).await[0]["metadata"]["name"]).to_owned();
    cluster.api.patch(&format!("{POLICIES}/{policy}"), json!({"spec": {"rebootTimeout": "3m"}})).await;
    let jobs = cluster.api.list(JOBS).await;
    cluster.api.patch(&format!("{UPGRADES}/apt"), json!({"spec": {"revision": "broken"}})).await;

    let mut turns = Turns::new(cluster);
    turns.may_fail = true;
    let canary = until("the canary to fail, and the other node to say so", async || {
        let statuses = turns.statuses(nodes).await;
        let canary = statuses.iter().position(|status| status["phase"] == "Failed")?;
        let other = &statuses[1 - canary];
        assert!(other["startedAt"].is_null(), "{other}");
        (other["reason"] == "WaitingForCanary" && text(&other["message"]).contains("failed")).then_some(canary)
    })
    .await;
    println!("{}", cluster.keelson("status").stdout);
    let (broken, other) = (nodes[canary], nodes[1 - canary]);
    until("the canary's boot", async || broken.command("true").output().unwrap().status.success()).await;
    assert_eq!((&*installed(broken), broken.boots()), ("3", boots[canary] + 1));
    assert_eq!(broken.run("systemctl is-active kubelet || true").trim(), "inactive");
    assert_eq!(cluster.api.get(&broken.path()).await["spec"]["unschedulable"], true);

    assert_eq!((&*installed(other), other.boots()), ("2", boots[1 - canary]));
    assert_ne!(cluster.api.get(&other.path()).await["spec"]["unschedulable"], true);
    let on_other =
        |jobs: &[Value]| jobs.iter().filter(|it| it["spec"]["template"]["spec"]["nodeName"] == other.name).count();
    assert_eq!(on_other(&cluster.api.list(JOBS).await), on_other(&jobs));
}
