//! `make e2e`: Keelson's own image and manifests, on real kubelets that reboot through a real logind.

mod admission;
mod foreign_drain;
mod kubelet;
mod reference;
mod scenarios;

use std::path::Path;

use keelson_testbed::real_nodes::{RealCluster, build_images};

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let binary = Path::new(&arguments[0]);
    let is_wanted = |name: &str| arguments.len() == 1 || arguments.iter().any(|argument| argument == name);
    let wanted = |name: &str| is_wanted(name).then(|| println!("\n== {name}")).is_some();
    println!("Building the images.");
    build_images()?;

    if ["reference", "admission", "leader", "refusal", "cut-off", "on-host", "uninstall", "helm"]
        .into_iter()
        .any(is_wanted)
    {
        let cluster = RealCluster::start(binary, 3, true).await?;
        reference::TRAFFIC.deploy(&cluster).await;
        if wanted("reference") {
            reference::compare(&cluster).await;
        }
        if wanted("admission") {
            admission::steps_are_reached_by_service_and_a_cold_cluster_comes_back(&cluster).await;
        }
        if wanted("leader") {
            scenarios::the_leaders_own_node_reboots(&cluster).await;
        }
        if wanted("refusal") {
            scenarios::logind_refuses_and_the_turn_fails_cleanly(&cluster).await;
        }
        if wanted("cut-off") {
            scenarios::a_node_that_is_cut_off_holds_the_others(&cluster).await;
        }
        if wanted("on-host") {
            scenarios::commands_run_on_the_host(&cluster).await;
        }
        if wanted("uninstall") || is_wanted("helm") {
            scenarios::an_uninstall_leaves_no_mark(&cluster).await;
        }
        if wanted("helm") {
            scenarios::helm_installs_upgrades_in_a_roll_and_uninstalls(&cluster).await;
        }
    }
    if wanted("foreign-drain") {
        foreign_drain::compare(&RealCluster::start_empty(binary, 3, true).await?).await;
    }
    if wanted("kubelet") {
        kubelet::nodes_go_to_the_next_version(&RealCluster::start(binary, 3, true).await?).await;
    }
    if wanted("one-node") {
        scenarios::a_one_node_cluster_reboots_and_recovers(&RealCluster::start(binary, 1, false).await?).await;
    }
    println!("\nAll passed.");
    Ok(())
}
