//! What only real nodes can show.

use keelson_testbed::{
    api::{AGENTS, LEASES, NODES, POLICIES, REQUESTS, name, text},
    real_nodes::{RealCluster, RealNode},
    wait::until,
};
use serde_json::{Value, json};

use crate::reference::TRAFFIC;

fn succeeds(cluster: &RealCluster, arguments: &str) {
    let output = cluster.keelson(arguments);
    assert_eq!(output.code, 0, "{arguments}: {output:#?}");
}

fn boots(cluster: &RealCluster) -> Vec<usize> {
    cluster.nodes.iter().map(RealNode::boots).collect()
}

async fn set_policy(cluster: &RealCluster, spec: Value) {
    cluster.api.delete(POLICIES).await;
    cluster.api.delete(REQUESTS).await;
    cluster.api.apply(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "RebootPolicy", "metadata": {"name": "all"}, "spec": spec})).await;
}

async fn reaches(cluster: &RealCluster, node: &RealNode, reason: &str) -> String {
    until(&format!("{} to reach {reason}", node.name), async || {
        let requests = cluster.api.list(&format!("{REQUESTS}?fieldSelector=spec.nodeName%3D{}", node.name)).await;
        requests
            .iter()
            .find(|request| request["status"]["reason"] == reason)
            .map(|request| text(&request["status"]["message"]).into())
    })
    .await
}

/// Whether a turn has left anything on this node or pod.
fn is_marked(object: &Value) -> bool {
    let marks =
        json!([object["metadata"]["labels"], object["metadata"]["annotations"], object["spec"]["taints"]]).to_string();
    object["spec"]["unschedulable"] == true
        || ["keelson.dev", "exclude-from-external", "scale-down", "karpenter", "medik8s"]
            .iter()
            .any(|mark| marks.contains(mark))
}

async fn node_of_pod<'a>(cluster: &'a RealCluster, path: &str) -> &'a RealNode {
    let found = cluster.api.get(path).await;
    let pod = found["items"].get(0).unwrap_or(&found);
    cluster.nodes.iter().find(|node| pod["spec"]["nodeName"] == node.name).unwrap()
}

pub async fn the_leaders_own_node_reboots(cluster: &RealCluster) {
    let leader =
        async || text(&cluster.api.get(&format!("{LEASES}/keelson-reboot")).await["spec"]["holderIdentity"]).to_owned();
    let pod_of = |holder: &str| format!("/api/v1/namespaces/keelson-system/pods/{}", holder.split('_').next().unwrap());
    // A pod that was lost holds the Lease until that expires.
    let before = until("a leader that runs", async || {
        let holder = leader().await;
        (!holder.is_empty() && !cluster.api.get(&pod_of(&holder)).await.is_null()).then_some(holder)
    })
    .await;
    let node = node_of_pod(cluster, &pod_of(&before)).await;
    let boots = node.boots();
    let reboot = async { succeeds(cluster, &format!("reboot {} --wait --timeout=90s", node.name)) };
    assert_eq!(TRAFFIC.during(cluster, reboot).await.1.map(|(failed, _)| failed), [0, 0]);
    assert!(node.boots() == boots + 1 && leader().await != before);
}

pub async fn logind_refuses_and_the_turn_fails_cleanly(cluster: &RealCluster) {
    let (node, before) = (&cluster.nodes[0], boots(cluster));
    set_policy(cluster, json!({})).await;
    node.run("systemctl mask --runtime reboot.target");
    assert_eq!(cluster.keelson("reboot node-1 --wait --timeout=90s").code, 1);
    let message = reaches(cluster, node, "RebootRefused").await;
    println!("{message}");
    assert!(message.contains("logind answered") && !is_marked(&cluster.api.get(&node.path()).await));
    assert_eq!(boots(cluster), before);
    node.run("systemctl unmask --runtime reboot.target");
    succeeds(cluster, "resume all");
    cluster.settle().await;
}

pub async fn a_node_that_is_cut_off_holds_the_others(cluster: &RealCluster) {
    let ([cut, others @ ..], before) = (&cluster.nodes[..], boots(cluster)) else { unreachable!() };
    // Longer than Kubernetes takes to notice a silent node, as the default is.
    set_policy(
        cluster,
        json!({"rebootTimeout": "65s", "hooks": [{"stage": "BeforeReboot", "annotation": "example.com/go"}]}),
    )
    .await;
    succeeds(cluster, "reboot node-1");
    until("the hook", async || {
        cluster.api.get(&cut.path()).await["metadata"]["labels"]["keelson.dev/stage"] == "BeforeReboot"
    })
    .await;
    cut.set_cut_off(true);
    succeeds(cluster, "reboot node-2 node-3");
    cluster.kubectl("annotate node node-1 example.com/go=true");
    for other in others {
        println!("{}", reaches(cluster, other, "TooManyUnavailable").await);
        assert!(
            cluster
                .api
                .list(REQUESTS)
                .await
                .iter()
                .all(|request| request["spec"]["nodeName"] != other.name || request["status"]["startedAt"].is_null())
        );
    }
    cluster.api.delete(REQUESTS).await;
    cut.set_cut_off(false);
    until("the node to return", async || cluster.ready_boot(cut).await).await;
    until("its agent to answer", async || {
        let agent = cluster.api.get(&format!("{AGENTS}/node-1")).await;
        agent["status"]["pong"] == agent["spec"]["ping"]
    })
    .await;
    cluster.settle().await;
    assert_eq!(boots(cluster), before, "an order that was taken back must not fire later");
}

pub async fn commands_run_on_the_host(cluster: &RealCluster) {
    let (node, mut expected) = (&cluster.nodes[1], boots(cluster));
    set_policy(cluster, json!({})).await;
    let check = r#"--sentinel-command=sh -c 'file=/etc/stale; test -e ${file} && $(cat $file)'"#;
    cluster
        .add_agent_flags(&[
            "--on-host",
            "--check-interval=1s",
            check,
            "--reboot-command=sh -c 'rm /etc/stale; systemctl reboot'",
        ])
        .await;
    node.run("echo no-such-tool >/etc/stale");
    until("the host's complaint", async || {
        text(&cluster.api.get(&format!("{AGENTS}/node-2")).await["status"]["message"])
            .contains("no-such-tool: not found")
    })
    .await;
    node.run("echo true >/etc/stale");
    reaches(cluster, node, "Rebooted").await;
    expected[1] += 1;
    assert_eq!(boots(cluster), expected);
    assert!(
        node.run("systemctl list-units --all --no-legend 'keelson*'").lines().count() <= 1,
        "transient units pile up"
    );

    let daemons = "-n keelson-system get daemonset keelson-agent -o json";
    let mut arguments =
        serde_json::from_str::<Value>(&cluster.kubectl(daemons)).unwrap()["spec"]["template"]["spec"]["containers"][0]
            ["args"]
            .take();
    *arguments.as_array_mut().unwrap().iter_mut().find(|argument| *argument == check).unwrap() =
        json!("--sentinel-command=/usr/bin/no-such-tool");
    let patch = json!([{"op": "replace", "path": "/spec/template/spec/containers/0/args", "value": arguments}]);
    cluster.patch_agents(patch).await;
    let report = &cluster.api.get(&format!("{AGENTS}/node-2")).await["status"];
    assert!(report["need"] == "Unknown" && text(&report["message"]).contains("no such program"), "{report}");
}

pub async fn an_uninstall_leaves_no_mark(cluster: &RealCluster) {
    set_policy(cluster, json!({})).await;
    let (node, before) = (node_of_pod(cluster, "/api/v1/pods?labelSelector=app%3Dsingle").await, boots(cluster));
    let uninstall = async {
        succeeds(cluster, &format!("reboot {}", node.name));
        succeeds(cluster, "reboot node-1 node-2 node-3");
        reaches(cluster, node, "Surging").await;
        succeeds(cluster, "cleanup");
        cluster.kubectl("delete -k dist/deploy/");
        cluster.kubectl("delete -f crds/");
    };
    assert_eq!(TRAFFIC.during(cluster, uninstall).await.1.map(|(failed, _)| failed), [0, 0]);
    let (nodes, pods) = (cluster.api.list(NODES).await, cluster.api.list("/api/v1/pods").await);
    assert_eq!(nodes.iter().chain(&pods).filter(|object| is_marked(object)).map(name).collect::<Vec<_>>(), [""; 0]);
    assert!(pods.len() == 4 && pods.iter().all(|pod| pod["metadata"]["ownerReferences"].is_array()));
    assert_eq!(boots(cluster), before);
}

/// On a cluster from which Keelson has been removed.
pub async fn helm_installs_upgrades_in_a_roll_and_uninstalls(cluster: &RealCluster) {
    // The first two nodes each have a pool whose agent alone knows their sentinel. The third has the default agent.
    let pools = ["suse", "arch"];
    let sentinels = ["/run/reboot-needed", "/run/reboot-pending", "/run/reboot-required"];
    let flags =
        sentinels.map(|path| json!([format!("--sentinel=/host{path}"), "--boot-id-file=/host/run/stand-ins/boot_id"]));
    let mut agent = json!({"flags": flags[2], "pools": []});
    for ((pool, node), flags) in pools.iter().zip(&cluster.nodes).zip(&flags) {
        cluster.kubectl(&format!("label node {} os={pool}", node.name));
        agent["pools"]
            .as_array_mut()
            .unwrap()
            .push(json!({"name": pool, "nodeSelector": {"os": pool}, "flags": flags}));
    }
    cluster.install_chart(&[&format!("--set-json=agent={agent}")]);
    for node in &cluster.nodes {
        let agents = format!(
            "/api/v1/pods?labelSelector=app.kubernetes.io/name%3Dkeelson-agent&fieldSelector=spec.nodeName%3D{}",
            node.name
        );
        assert_eq!(cluster.api.list(&agents).await.len(), 1, "agents on {}", node.name);
    }
    set_policy(cluster, json!({})).await;
    until("a clean bill of health", async || cluster.keelson("doctor").code == 0).await;

    let (before, pods) = (boots(cluster), async || cluster.api.list("/api/v1/namespaces/keelson-system/pods").await);
    let old_pods = pods().await;
    let roll = async {
        for (node, sentinel) in cluster.nodes.iter().zip(sentinels) {
            node.run(&format!("touch {sentinel}"));
        }
        until("an order", async || {
            cluster.api.list(REQUESTS).await.iter().any(|it| it["status"]["phase"] == "Rebooting")
        })
        .await;
        // This replaces every pod of Keelson's.
        cluster.helm("upgrade keelson charts/keelson --reuse-values --set=image.pullPolicy=Never");
        for node in &cluster.nodes {
            reaches(cluster, node, "Rebooted").await;
        }
    };
    assert_eq!(TRAFFIC.during(cluster, roll).await.1.map(|(failed, _)| failed), [0, 0]);
    cluster.settle().await;
    assert_eq!(boots(cluster), Vec::from_iter(before.iter().map(|boots| boots + 1)));
    assert!(pods().await.iter().all(|pod| old_pods.iter().all(|old| name(old) != name(pod))));

    succeeds(cluster, "cleanup");
    cluster.helm("uninstall keelson");
    until("Keelson's pods to go", async || pods().await.is_empty()).await;
    assert!(!cluster.api.list(NODES).await.iter().any(is_marked));
}

pub async fn a_one_node_cluster_reboots_and_recovers(cluster: &RealCluster) {
    TRAFFIC.deploy(cluster).await;
    let node = &cluster.nodes[0];
    node.need_reboot();
    println!("{}", reaches(cluster, node, "Rebooted").await);
    let pods = cluster.api.list("/api/v1/namespaces/default/pods").await;
    let has_restarted = |pod: &Value| {
        pod["status"]["containerStatuses"][0]["ready"] == true
            && pod["status"]["containerStatuses"][0]["restartCount"] == 1
    };
    assert!(
        pods.len() == 4 && pods.iter().all(has_restarted),
        "success was declared on a status from before the reboot"
    );
    assert!(node.boots() == 2 && !is_marked(&cluster.api.get(&node.path()).await));
}
