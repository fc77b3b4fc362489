//! Coming from kured or from Flatcar's update operator.

use keelson_testbed::{process::free_port, world::http_get};

use crate::support::*;

const FLATCAR: &str = "flatcar-linux-update.v1.flatcar-linux.net/";

fn key(name: &str) -> String {
    format!("{FLATCAR}{name}")
}

async fn annotate(world: &World, node: &str, key: &str, value: Option<&str>) {
    world.api.patch(&format!("/api/v1/nodes/{node}"), json!({"metadata": {"annotations": {key: value}}})).await;
}

/// Migrates from what runs, and applies the policy.
async fn migrate(world: &World, tool: &str) -> keelson_testbed::world::CommandOutput {
    let (ran, file) = (world.keelson(&["migrate", tool]).await, world.folder().join("policy.yaml"));
    assert_eq!(ran.code, 0, "{ran:?}");
    std::fs::write(&file, &ran.stdout).unwrap();
    world.plane().kubectl(&["apply", "-f", file.to_str().unwrap()]).unwrap();
    ran
}

#[tokio::test]
async fn keelson_only_observes_until_kured_is_gone_and_then_keeps_its_blockers_and_its_metric() {
    let (world, port) = (world(2).await, free_port());
    let arguments = ["--force-reboot", "--blocking-pod-selector=app=job", "--reboot-days=su,mo,tu,we,th,fr,sa"];
    let pod = json!({"hostPID": true, "containers": [{"name": "kured", "image": "mirror.example/kubereboot/kured:1.20.0", "args": arguments}]});
    let kured = world.workload("DaemonSet", "patcher", 2, pod).await;
    let flags = [
        "--sentinel=reboot-required",
        "--reboot-command=sh -c 'echo >> orders'",
        "--kured-metric",
        &format!("--listen=127.0.0.1:{port}"),
    ];
    world.node(1).restart_agent_with(&flags).await;
    let _operator = world.start_operator().await;
    assert!(migrate(&world, "kured").await.stderr.contains("--force-reboot: it is unsafe"));
    until("status to name it", async || keelson(&world, &["status"]).await.contains("node-2: kured still runs")).await;

    world.node(1).need_reboot();
    assert!(world.event("Node", "node-1", "RebootRequired").await.contains("Nothing will happen: kured still runs"));
    assert!(http_get(port, "/metrics").unwrap().1.contains("\nkured_reboot_required{node=\"node-1\"} 1\n"));
    keelson(&world, &["reboot", "node-2"]).await;
    assert!(message(&world.reaches("node-2", "RivalTool").await).contains("kubectl delete daemonset patcher"));
    assert!(keelson(&world, &["status"]).await.contains("kured still runs"));
    assert!(world.keelson(&["doctor"]).await.stdout.contains("PROBLEM  rival tools: node-1, node-2: kured"));

    world.pod("job", "node-1", json!({})).await;
    world.linger_pods("patcher", true);
    world.api.delete(&kured).await;
    assert!(message(&world.reaches("node-2", "PodsBlock").await).contains("it is kured"));
    assert_eq!(world.peak_cordoned(), 0);
    world.linger_pods("patcher", false);
    world.reaches("node-2", "Succeeded").await;
    until("the job to block", async || {
        world.requests("node-1").await.iter().any(|it| message(it).contains("blockingPods"))
    })
    .await;
    assert!(!world.node(1).is_cordoned().await && world.node(1).orders() == 0);
    world.finish_pod("job", "Succeeded").await;
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn hook_daemon_sets_written_for_flatcars_operator_work_unchanged() {
    let world = world(2).await;
    let arguments = [
        "/bin/update-operator",
        "-before-reboot-annotations=example.com/before",
        "-after-reboot-annotations",
        "example.com/after",
    ];
    let container = json!({"name": "operator", "image": "flatcar-linux-update-operator:v0.9.0", "command": arguments});
    let old = world.workload("Deployment", "updates", 1, json!({"containers": [container]})).await;
    migrate(&world, "flatcar").await;
    world.api.delete(&old).await;
    for stage in ["before", "after"] {
        let pod = json!({"spec": {"nodeSelector": {key(&format!("{stage}-reboot")): "true"}}});
        let template = merged(keelson_testbed::workloads::pod_template(stage), pod);
        let spec = json!({"selector": {"matchLabels": {"app": stage}}, "template": template});
        world.api.apply(json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": stage, "namespace": world.namespace}, "spec": spec})).await;
    }
    let _operator = world.start_operator().await;

    world.node(1).need_reboot();
    for (stage, is_cordoned, orders) in [("before", false, 0), ("after", true, 1)] {
        let pod =
            until(stage, async || world.pods(stage).await.pop().filter(|pod| pod["status"]["phase"] == "Running"))
                .await;
        assert_eq!((world.node(1).is_cordoned().await, world.node(1).orders()), (is_cordoned, orders));
        // Kubelets are simulated, so this does what the hook's container would.
        annotate(&world, text(&pod["spec"]["nodeName"]), &format!("example.com/{stage}"), Some("true")).await;
        until("the hook's pod to go", async || world.pods(stage).await.is_empty()).await;
    }
    world.reaches("node-1", "Succeeded").await;
}

#[tokio::test]
async fn flatcars_labels_and_annotations_are_kept_and_obeyed() {
    let (world, _operator) = world_with_policy(2, json!({"interfaces": ["Flatcar"]})).await;
    let (node, root) = (world.node(1), world.folder().join("root"));
    for (file, content) in [
        ("etc/os-release", "\u{feff}ID=debian\r\nVERSION=\"12 (bookworm)\"\r\n"),
        ("usr/share/flatcar/update.conf", "GROUP=stable"),
        ("etc/flatcar/update.conf", "GROUP=beta"),
    ] {
        std::fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
        std::fs::write(root.join(file), content).unwrap();
    }
    node.restart_agent_with(&[
        "--sentinel=reboot-required",
        "--reboot-command=sh -c 'echo >> orders'",
        &format!("--os-root={}", root.display()),
    ])
    .await;
    let shows = async |name: &str, value: &str| {
        until(name, async || node.node().await["metadata"]["labels"][key(name)] == value).await
    };
    for (name, value) in [("id", "debian"), ("version", "12_bookworm"), ("group", "beta"), ("reboot-needed", "false")] {
        shows(name, value).await;
    }

    annotate(&world, "node-1", &key("reboot-paused"), Some("true")).await;
    node.need_reboot();
    assert!(message(&world.reaches("node-1", "NodeHeld").await).contains("reboot-paused"));
    shows("reboot-needed", "true").await;
    annotate(&world, "node-1", &key("reboot-paused"), None).await;
    shows("reboot-needed", "false").await;

    annotate(&world, "node-1", &key("reboot-needed"), Some("true")).await;
    node.ordered(2).await;
    shows("reboot-needed", "false").await;
    assert!(node.orders() == 2 && world.requests("node-1").await.len() == 2);

    keelson(&world, &["cleanup"]).await;
    keelson(&world, &["resume", "all"]).await;
    shows("id", "debian").await;
    world.policy("all", json!({})).await;
    until("the keys to go", async || !node.node().await["metadata"].to_string().contains(&format!("\"{FLATCAR}")))
        .await;
}
