//! `make e2e-vm`: Keelson, installed as the README says, on virtual machines with kernels of their own.

mod kernel;

use std::{path::Path, time::Instant};

use anyhow::ensure;
use keelson_testbed::real_nodes::{RealCluster, traffic::Traffic, vm};

/// With room for software emulation on a busy machine.
const TRAFFIC: Traffic =
    Traffic { per_second: 1, request_timeout: 10, probe_period: 5, probe_timeout: 10, pre_stop: 5 };

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    ensure!(
        !arguments.is_empty() && arguments[1..].iter().all(|scenario| scenario == "kernel"),
        "usage: e2e-vm KEELSON [kernel]"
    );
    let files = vm::prepare()?;

    println!("Starting two nodes.");
    let began = Instant::now();
    let cluster = RealCluster::start_vms(Path::new(&arguments[0]), &files, 2).await?;
    TRAFFIC.deploy(&cluster).await;
    // It says "kvm" with that accelerator, and "qemu" under emulation.
    let accelerator = if cluster.nodes[0].run("systemd-detect-virt").trim() == "kvm" { "KVM" } else { "emulation" };
    println!("Keelson and the apps run after {:.0} s, under {accelerator}.", began.elapsed().as_secs_f64());

    println!("\n== kernel");
    kernel::apt_installs_a_kernel_and_the_nodes_roll(&cluster).await;
    println!("\nAll passed.");
    Ok(())
}
