//! A NodeUpgrade from its first Job to the proof on the Node.

use keelson_testbed::api::TEMPLATES;

use crate::support::*;

fn counts(status: &Value) -> [i64; 4] {
    ["done", "inTurn", "waiting", "failed"].map(|field| status[field].as_i64().unwrap())
}

#[tokio::test]
async fn each_node_is_prepared_drained_upgraded_and_rebooted_once() {
    let (world, _operator) = world_with_policy(3, json!({})).await;
    world.deploy("web", 3, json!({})).await;
    world.job_template("download").await;
    world.node(3).switch_kernel(1).await;
    let prepare = json!({"podTemplate": "download"});
    world.upgrade("kernel", json!({"prepare": prepare, "reboot": "Always", "verify": kernel_is(1)})).await;
    for _ in 0..2 {
        let download = world.job_pod("download").await;
        let host = world.host_of(&download);
        assert!(!host.is_cordoned().await);
        world.end_job_pod(&download, 0).await;

        let install = world.job_pod("install").await;
        assert_eq!(install["spec"]["containers"][0]["env"], json!([{"name": "NODE_NAME", "value": host.name}]));
        let seen = host.take_snapshot().await.unwrap();
        assert!(seen.cordoned && seen.pods.is_empty() && host.orders() == 0, "{seen:?}");
        world.reaches(&host.name, "Upgrading").await;
        host.install_kernel(1);
        world.end_job_pod(&install, 0).await;
        let status = world.reaches(&host.name, "Succeeded").await["status"].take();
        assert_eq!([&status["before"]["kernelVersion"], &status["after"]["kernelVersion"]], ["0", "1"]);
    }
    assert_eq!(counts(&world.upgrade_reaches("kernel", "Done").await), [3, 0, 0, 0]);
    assert_says(&world.event("NodeUpgrade", "kernel", "UpgradeDone").await, &["3 nodes"]);
    keelson(&world, &["wait", "nodeupgrade/kernel"]).await;
    until_no_marks(&world).await;
    assert_rebooted_once(&world, [1, 2]);
    assert_eq!((world.node(3).orders(), world.peak_cordoned(), world.api.list(JOBS).await.len()), (0, 1, 4));
}

#[tokio::test]
async fn a_failed_job_is_on_both_objects_with_its_log_and_stops_the_roll() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    let _logs = world.serve_logs("E: dpkg was interrupted").await;
    world.upgrade("apt", json!({})).await;
    let pod = world.job_pod("install").await;
    assert_eq!(pod["spec"]["nodeName"], "node-1");
    world.end_job_pod(&pod, 100).await;

    let (request, upgrade) = (world.reaches("node-1", "Failed").await, world.upgrade_reaches("apt", "Failed").await);
    for job in [&request["status"]["failedJob"], &upgrade["failures"][0]["job"]] {
        assert_eq!(json!([job["reason"], job["exitCode"]]), json!(["Error", 100]));
    }
    for subject in ["node/node-1", "nodeupgrade/apt", &format!("nodereboot/{}", name(&request))] {
        assert_says(&world.keelson(&["why", subject]).await.stdout, &["exit code 100", "dpkg was interrupted"]);
    }
    world.reaches("node-2", "Halted").await;
    assert_eq!(counts(&world.upgrade_reaches("apt", "Failed").await), [0, 0, 1, 1]);
    assert!(world.node(1).is_cordoned().await && world.node(1).orders() == 0);
    assert_eq!(world.api.list(JOBS).await.len(), 1);

    keelson(&world, &["release", "node-1"]).await;
    keelson(&world, &["resume", "all"]).await;
    for _ in 0..2 {
        world.end_job_pod(&world.job_pod("install").await, 0).await;
    }
    world.upgrade_reaches("apt", "Done").await;
    until_no_marks(&world).await;
}

#[tokio::test]
async fn a_node_that_boots_the_old_kernel_stays_cordoned() {
    let (world, _operator) = world_with_policy(2, json!({"recovery": {"timeout": "3s"}})).await;
    world.upgrade("kernel", json!({"reboot": "Always", "verify": kernel_is(1)})).await;
    let pod = world.job_pod("install").await;
    world.end_job_pod(&pod, 0).await;
    let (host, status) = (world.host_of(&pod), world.upgrade_reaches("kernel", "Failed").await);
    assert_eq!(status["failures"][0]["reason"], "VerifyFailed");
    assert_says(text(&status["message"]), &["verify is false", "kernel \"0\""]);
    policy_reaches(&world, "all", "Halted").await;
    assert!(host.is_cordoned().await && host.orders() == 1 && world.peak_cordoned() == 1);
}

#[tokio::test]
async fn a_fault_in_the_spec_stalls_it_before_any_cordon() {
    let (mut world, _operator) = world_with_policy(1, json!({})).await;
    for (spec, cause) in [
        (json!({"run": {"podTemplate": "absent"}}), "no PodTemplate \"absent\""),
        (json!({"verify": "self.status =="}), "does not compile"),
        (json!({"verify": "self.status.nodeInfo.kernelVersion"}), "true or false"),
        (json!({"verify": "self.status.nodeinfo.kernelVersion == '1'"}), "nodeInfo"),
    ] {
        world.upgrade("u", spec).await;
        assert_says(text(&world.upgrade_reaches("u", "Stalled").await["message"]), &[cause]);
    }
    assert_eq!(world.peak_cordoned(), 0);
    assert!(world.api.list(JOBS).await.is_empty());

    world.upgrade("u", json!({"run": {"podTemplate": "late"}})).await;
    world.upgrade_reaches("u", "Stalled").await;
    world.job_template("late").await;
    world.end_job_pod(&world.job_pod("late").await, 0).await;
    world.upgrade_reaches("u", "Done").await;

    world.discard_plane_afterwards();
    drop(_operator);
    world.api.delete(TEMPLATES).await;
    world.plane().kubectl(&["delete", "rolebinding", "keelson-reboot", "--namespace=keelson-jobs"]).unwrap();
    world.vacate_lease("reboot").await;
    let _operator = world.start_operator().await;
    warning(&world, "NodeUpgrade", "u", "deploy/components/jobs").await;
}

#[tokio::test]
async fn with_no_reboot_it_needs_no_agent_and_keeps_a_persons_cordon() {
    let mut world = world(0).await;
    for node in ["node-1", "node-2"] {
        world.add_machine(node).await;
    }
    world.node(2).set_cordon(true).await;
    world.policy("all", json!({"maxUnavailable": 2})).await;
    let _operator = world.start_operator().await;
    world.upgrade("kubelet", json!({"reboot": "Never", "verify": kernel_is(1)})).await;
    for _ in 0..2 {
        let pod = world.job_pod("install").await;
        world.end_job_pod(&pod, 0).await;
        let host = world.host_of(&pod);
        world.reaches(&host.name, "Verifying").await;
        assert!(host.is_cordoned().await);
        host.switch_kernel(1).await;
        world.reaches(&host.name, "Upgraded").await;
    }
    world.upgrade_reaches("kubelet", "Done").await;
    assert_eq!([world.node(1).is_cordoned().await, world.node(2).is_cordoned().await], [false, true]);
}

#[tokio::test]
async fn the_agent_decides_on_the_reboot_and_each_revision_runs_once() {
    let (world, _operator) = world_with_policy(1, json!({})).await;
    for (revision, is_needed, orders) in [("1", false, 0), ("2", true, 1)] {
        world.upgrade("apt", json!({"revision": revision})).await;
        let pod = world.job_pod("install").await;
        if is_needed {
            world.node(1).need_reboot();
        }
        world.end_job_pod(&pod, 0).await;
        world.upgrade_reaches("apt", "Done").await;
        until_no_marks(&world).await;
        assert_eq!(world.node(1).orders(), orders);
    }
    assert_eq!([world.api.list(JOBS).await.len(), world.requests("node-1").await.len()], [2, 2]);
}

#[tokio::test]
async fn a_due_reboot_and_a_due_upgrade_share_one_turn() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    keelson(&world, &["pause", "all"]).await;
    world.node(1).need_reboot();
    world.reaches("node-1", "Paused").await;
    let selector = json!({"matchLabels": {"kubernetes.io/hostname": "node-1"}});
    world.upgrade("apt", json!({"nodeSelector": selector})).await;
    world.upgrade_reaches("apt", "Waiting").await;
    keelson(&world, &["resume", "all"]).await;
    world.end_job_pod(&world.job_pod("install").await, 0).await;
    world.upgrade_reaches("apt", "Done").await;
    until_no_marks(&world).await;
    assert_rebooted_once(&world, [1]);
    assert_eq!(world.api.list(REQUESTS).await.len(), 1);
}

#[tokio::test]
async fn a_reboot_that_is_asked_for_during_an_upgrade_with_none_still_happens() {
    let (world, _operator) = world_with_policy(1, json!({})).await;
    world.upgrade("kubelet", json!({"reboot": "Never"})).await;
    let pod = world.job_pod("install").await;
    keelson(&world, &["reboot", "node-1"]).await;
    world.end_job_pod(&pod, 0).await;
    world.reaches("node-1", "Rebooted").await;
    assert_eq!((world.node(1).orders(), world.api.list(JOBS).await.len()), (1, 1));
}

#[tokio::test]
async fn an_expression_that_fails_on_one_node_starts_no_job_on_another() {
    let (world, _operator) = world_with_policy(2, json!({})).await;
    world.node(1).label("level", Some("1")).await;
    world.node(2).label("level", Some("high")).await;
    world.upgrade("u", json!({"verify": "int(self.metadata.labels['level']) > 3"})).await;
    assert_says(text(&world.upgrade_reaches("u", "Stalled").await["message"]), &["node-2"]);
    policy_reaches(&world, "all", "Idle").await;
    until("no request", async || world.api.list(REQUESTS).await.is_empty()).await;
    assert_eq!((world.peak_cordoned(), world.api.list(JOB_PODS).await.len()), (0, 0));
    world.node(2).label("level", Some("4")).await;
    assert_eq!(world.job_pod("install").await["spec"]["nodeName"], "node-1");
}

#[tokio::test]
async fn a_job_that_reboots_its_own_node_is_judged_by_verify() {
    let (world, _operator) = world_with_policy(1, json!({})).await;
    world.upgrade("kernel", json!({"reboot": "Always", "verify": kernel_is(1)})).await;
    world.end_job_pod(&world.job_pod("install").await, 143).await;
    world.reaches("node-1", "WaitingForBoot").await;
    world.node(1).install_kernel(1);
    world.node(1).boot(true).await;
    world.reaches("node-1", "Succeeded").await;
    assert_eq!((world.node(1).orders(), world.api.list(JOBS).await.len()), (0, 1));
}

#[tokio::test]
async fn every_example_and_a_migrated_plan_is_accepted_and_makes_a_pod() {
    let (world, _operator) = world_with_policy(1, json!({})).await;
    let spec = json!({"concurrency": 1, "nodeSelector": {}, "version": "v1.35.2+k3s1", "upgrade": {"image": "rancher/k3s-upgrade"}, "channel": "x"});
    let plan =
        json!({"apiVersion": "upgrade.cattle.io/v1", "kind": "Plan", "metadata": {"name": "server"}, "spec": spec});
    let output = world.keelson(&["migrate", "system-upgrade-controller", "-f", &world.file(&[plan])]).await;
    assert_says(&output.stderr, &["not carried over: channel"]);
    let migrated = world.folder().join("migrated.yaml");
    std::fs::write(&migrated, output.stdout.replace("suspend: true", "suspend: false")).unwrap();

    let examples = ["apt", "dnf", "k3s", "kubelet"].map(|name| format!("examples/upgrades/{name}.yaml"));
    for file in examples.into_iter().chain([migrated.display().to_string()]) {
        world.plane().kubectl(&["apply", "--validate=strict", "-f", &file]).unwrap();
        if file.ends_with("migrated.yaml") {
            world.api.delete(&format!("{POLICIES}/all")).await;
        }
        let pod = until("a pod", async || world.api.list(JOB_PODS).await.pop()).await;
        assert_eq!(pod["spec"]["nodeName"], "node-1");
        world.api.delete(UPGRADES).await;
        if !file.ends_with("migrated.yaml") {
            until("the Job to go", async || world.api.list(JOB_PODS).await.is_empty()).await;
            until_no_marks(&world).await;
        }
    }
}
