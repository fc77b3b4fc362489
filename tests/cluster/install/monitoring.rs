//! The alerts, the dashboard and the manual's metrics, against what the product really serves.

use std::{collections::BTreeSet, process::Command};

use keelson_testbed::{process::free_port, prometheus::Prometheus, repository, world::http_get};

use crate::support::*;

fn read(path: &str) -> String {
    std::fs::read_to_string(repository().join(path)).unwrap()
}

fn metrics_in(text: &str) -> BTreeSet<&str> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let names = words.filter(|word| word.starts_with("keelson_") || word.starts_with("kured_"));
    names
        .map(|name| {
            ["_total", "_bucket", "_sum", "_count"].iter().find_map(|end| name.strip_suffix(end)).unwrap_or(name)
        })
        .collect()
}

fn alert_rules() -> Value {
    serde_saphyr::from_str(&read("deploy/components/alerts/rules.yaml")).unwrap()
}

#[test]
#[ignore = "needs promtool on the PATH"]
fn promtool_accepts_the_alerts() {
    let processes = keelson_testbed::process::ProcessGroup::new().unwrap();
    let file = processes.folder().join("alerts.json");
    std::fs::write(&file, alert_rules()["spec"].to_string()).unwrap();
    let checked = Command::new("promtool").args(["check", "rules"]).arg(file).output().expect("promtool on the PATH");
    assert!(checked.status.success(), "{checked:?}");
}

#[test]
#[ignore = "needs promtool on the PATH"]
fn the_alerts_fit_an_install_of_surge_alone() {
    let leads = (r#"keelson_leader{job="keelson-surge"}"#, "1x30");
    let reachable = (r#"keelson_surge_webhook_reachable{job="keelson-surge"}"#, "1x30");
    let aborted = r#"keelson_surges_total{outcome="aborted"}"#;
    let cases = [
        (vec![leads, reachable, (aborted, "3x30")], vec![]),
        (vec![], vec!["KeelsonNoLeader"]),
        (vec![leads, reachable, (r#"up{job="keelson-agent"}"#, "1x30")], vec!["KeelsonNoLeader"]),
        (vec![leads, reachable, (r#"up{job="keelson-reboot"}"#, "0x30")], vec!["KeelsonNoLeader"]),
        (vec![leads, reachable, (r#"up{job="keelson-reboot"}"#, "1x30"), ("keelson_turns", "0x30")], vec![]),
        (vec![(leads.0, "0x30"), (reachable.0, "0x30")], vec!["KeelsonNoLeader"]),
        (vec![leads, (reachable.0, "0x30")], vec!["KeelsonSurgeWebhookUnreachable"]),
        (vec![leads, reachable, (aborted, "0x10 1x20")], vec!["KeelsonSurgesAborted"]),
    ];
    let tests = cases.map(|(series, firing)| {
        let input = Vec::from_iter(series.iter().map(|(series, values)| json!({"series": series, "values": values})));
        let samples = Vec::from_iter(firing.iter().map(|alert| json!({"labels": format!(r#"{{alertname="{alert}"}}"#), "value": 1})));
        let query = r#"max by (alertname) (ALERTS{alertstate="firing"})"#;
        json!({"interval": "1m", "input_series": input, "promql_expr_test": [{"expr": query, "eval_time": "20m", "exp_samples": samples}]})
    });
    let processes = keelson_testbed::process::ProcessGroup::new().unwrap();
    let file = processes.folder().join("tests.json");
    std::fs::write(processes.folder().join("alerts.json"), alert_rules()["spec"].to_string()).unwrap();
    std::fs::write(&file, json!({"rule_files": ["alerts.json"], "tests": tests}).to_string()).unwrap();
    let tested = Command::new("promtool").args(["test", "rules"]).arg(file).output().expect("promtool on the PATH");
    assert!(tested.status.success(), "{tested:?}");
}

#[tokio::test]
#[ignore = "needs Prometheus, from the PATH or conda-forge"]
async fn every_query_has_a_result_and_every_metric_is_documented() {
    let (mut world, reboots) = world_with_policy(1, json!({"repair": {}})).await;
    world.add_surge_component().await;
    let surge = world.start_surge_controller(&[]).await;
    let (bundles, admission, (_azure, cloud)) =
        (world.start_bundle_controller().await, world.start_admission(&[]).await, world.start_cloud(json!({})).await);
    let (steps, agent) = (StepServer::start("127.0.0.1", &[]).await, free_port());
    world
        .node(1)
        .restart_agent_with(&["--reboot-command=true", "--kured-metric", &format!("--listen=127.0.0.1:{agent}")])
        .await;
    world.api.active_step("broken", steps.step("error", json!({"failurePolicy": "Ignore"}))).await;
    world
        .api
        .active_step(
            "late",
            json!({"rules": creating("pods"), "failurePolicy": "Ignore", "timeout": "1s", "initializer": {}}),
        )
        .await;
    world.api.apply(merged(config_map("a", ""), json!({"metadata": {"namespace": world.namespace}}))).await;
    world.deploy("web", 1, json!({})).await;
    world.upgrade("done", json!({"verify": "true"})).await;
    world.balance("web", json!({}), json!({})).await;
    let ports = [reboots.port, bundles.port, admission.port, cloud.port, surge.port, agent];
    let prometheus = Prometheus::scraping(&world, &ports).await;

    let rules = alert_rules();
    let dashboard: Value = serde_json::from_str(&read("deploy/components/dashboard/keelson.json")).unwrap();
    let panels = items(&dashboard["panels"]).iter().flat_map(|panel| items(&panel["targets"]));
    // An alert has no result while all is well, but what it compares must have one.
    let conditions = items(&rules["spec"]["groups"][0]["rules"]).iter();
    for query in
        panels.chain(conditions).map(|it| text(&it["expr"]).split(" > ").next().unwrap().split(" == ").next().unwrap())
    {
        until(query, async || prometheus.has_result(query)).await;
    }
    let served = ports.map(|port| http_get(port, "/metrics").unwrap().1).concat();
    assert_eq!(metrics_in(&served), metrics_in(&read("docs/monitoring.md")));
}
