//! `make e2e-vm`: Keelson, installed as the README says, on virtual machines with kernels of their own.

mod kernel;
mod repair;
mod turns;
mod upgrade;

use std::{path::Path, process::Command, time::Instant};

use anyhow::{bail, ensure};
use keelson_testbed::real_nodes::{RealCluster, traffic::Traffic, vm};

/// With room for software emulation on a busy machine.
const TRAFFIC: Traffic =
    Traffic { per_second: 1, request_timeout: 10, probe_period: 5, probe_timeout: 10, pre_stop: 5 };

const SCENARIOS: [&str; 3] = ["kernel", "upgrade", "repair"];

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (binary, scenario) = match &arguments[..] {
        [binary, scenario] if SCENARIOS.contains(&scenario.as_str()) => (binary, scenario),
        // Each needs nodes with the older kernel, and so a network namespace of its own.
        [binary] => {
            for scenario in SCENARIOS {
                ensure!(Command::new(std::env::current_exe()?).args([binary, scenario]).status()?.success());
            }
            return Ok(());
        }
        _ => bail!("usage: e2e-vm KEELSON [{}]", SCENARIOS.join("|")),
    };
    let files = vm::prepare()?;

    println!("Starting two nodes.");
    let began = Instant::now();
    let cluster = RealCluster::start_vms(Path::new(binary), &files, 2).await?;
    if scenario != "repair" {
        TRAFFIC.deploy(&cluster).await;
    }
    // It says "kvm" with that accelerator, and "qemu" under emulation.
    let accelerator = if cluster.nodes[0].run("systemd-detect-virt").trim() == "kvm" { "KVM" } else { "emulation" };
    println!("All runs after {:.0} s, under {accelerator}.", began.elapsed().as_secs_f64());

    println!("\n== {scenario}");
    if scenario == "kernel" {
        kernel::apt_installs_a_kernel_and_the_nodes_roll(&cluster).await;
    } else if scenario == "repair" {
        repair::dead_nodes_are_power_cycled(&cluster).await;
    } else {
        upgrade::apt_installs_a_kernel_canary_first(&cluster).await;
        upgrade::a_package_that_breaks_the_canary_goes_no_further(&cluster).await;
    }
    println!("\nIt passed.");
    Ok(())
}
