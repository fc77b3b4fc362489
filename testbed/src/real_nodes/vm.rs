//! Nodes as QEMU machines with kernels of their own. The whole run lives in a network namespace that has no way out, and
//! that ends with its last process.

use std::{
    env, fs,
    io::{BufRead, BufReader, Write},
    os::unix::{net::UnixStream, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};

use super::{RealCluster, RealNode, build_images, export_cluster};
use crate::{
    assets,
    control_plane::ControlPlane,
    process::{Process, ProcessGroup, output_of},
    repository,
    wait::{deadline, until},
};

/// The first two bytes of every address.
const NET: &str = "10.77";
/// Names the folder of `testbed/vm/disk.sh`, once the run is in its own namespace.
const FILES: &str = "KEELSON_TEST_VM_FILES";
/// The seconds for each wait, unless the user sets them. Emulation on a busy machine is that slow.
const DEADLINE: &str = "1800";
const SSH: &str = "ssh -F /dev/null -o BatchMode=yes -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null \
    -o PubkeyAuthentication=no -o KexAlgorithms=curve25519-sha256 -o ConnectTimeout=60 -o ServerAliveInterval=20 \
    -o LogLevel=error";

/// Builds the images and the disk, which needs the network, and starts this program again in a new network namespace.
/// There it returns the folder with the disk.
pub fn prepare() -> Result<PathBuf> {
    if let Some(files) = env::var_os(FILES) {
        return Ok(files.into());
    }
    println!("Building the images and the disk.");
    build_images()?;
    assets::program("helm", "kubernetes-helm")?;
    let disk = Command::new(repository().join("testbed/vm/disk.sh")).stderr(Stdio::inherit()).output()?;
    ensure!(disk.status.success(), "the nodes' disk could not be made");
    let mut again = Command::new("unshare");
    again.arg("--net").arg(env::current_exe()?).args(env::args_os().skip(1));
    again.env(FILES, String::from_utf8(disk.stdout)?.trim());
    again.env("KEELSON_TEST_DEADLINE", env::var("KEELSON_TEST_DEADLINE").unwrap_or(DEADLINE.into()));
    Err(again.exec()).context("cannot run unshare")
}

fn ip(arguments: &str) -> Result<String> {
    output_of(Command::new("ip").args(arguments.split(' ')))
}

/// A bridge with this process at the gateway's address, and a tap for each node.
fn make_network(nodes: usize) -> Result<()> {
    ensure!(ip("route show table all")?.is_empty(), "this is not a new network namespace");
    ip("link set lo up")?;
    // Otherwise a bridge takes the address of one of its ports.
    ip("link add nodes address 52:54:00:00:00:00 up type bridge")?;
    ip(&format!("address add {NET}.0.1/16 dev nodes"))?;
    for number in 1..=nodes {
        ip(&format!("tuntap add tap{number} mode tap"))?;
        ip(&format!("link set tap{number} master nodes up"))?;
        ip(&format!("route add {NET}.{number}.0/24 via {NET}.0.1{number}"))?;
    }
    Ok(())
}

/// QEMU takes the first that it can open. Where the processor has no virtualization, KVM may open and yet boot nothing.
fn accelerators() -> Result<&'static str> {
    let is_able = fs::read_to_string("/proc/cpuinfo")?.split_whitespace().any(|flag| ["vmx", "svm"].contains(&flag));
    Ok(if is_able { "-accel kvm -accel tcg" } else { "-accel tcg" })
}

/// A node's machine, from outside.
pub struct Vm {
    number: usize,
    socket: PathBuf,
}

impl Vm {
    fn of(group: &ProcessGroup, number: usize) -> Self {
        Self { number, socket: group.folder().join(format!("qmp-{number}")) }
    }

    pub fn uuid(&self) -> String {
        format!("4c4c4544-0042-3510-8052-{:012x}", self.number)
    }

    fn execute(&self, commands: &[&str]) {
        let mut socket = UnixStream::connect(&self.socket).unwrap();
        let mut lines = BufReader::new(socket.try_clone().unwrap()).lines().map(Result::unwrap);
        for command in ["qmp_capabilities"].iter().chain(commands) {
            writeln!(socket, "{}", serde_json::json!({"execute": command})).unwrap();
            let answer = lines.find(|line| line.contains("\"return\"") || line.contains("\"error\"")).unwrap();
            assert!(answer.contains("\"return\""), "{answer}");
        }
    }

    pub fn freeze(&self) {
        self.execute(&["stop"]);
    }

    /// A machine that is off is one that has been reset and does not run, so that it keeps its disk.
    pub fn set_power(&self, is_on: bool) {
        self.execute(if is_on { &["cont"] } else { &["stop", "system_reset"] });
    }

    pub fn set_cut_off(&self, is_cut_off: bool) {
        ip(&format!("link set tap{} {}", self.number, if is_cut_off { "nomaster" } else { "master nodes" })).unwrap();
    }
}

/// Its log is the node's console. Its writes outlast a reboot, and never reach the disk that all nodes share.
fn start_node(group: &ProcessGroup, files: &Path, number: usize) -> Result<(RealNode, Process)> {
    let (name, address) = (format!("node-{number}"), format!("{NET}.0.1{number}"));
    let vm = Vm::of(group, number);
    let flags = format!(
        "{} -cpu qemu64,-svm -smp 1 -m 1536 -nodefaults -display none -serial stdio -kernel grub.img \
         -smbios type=1,serial={address} -uuid {} -qmp unix:{},server,nowait -device virtio-rng-pci \
         -drive id=root,file=disk.raw,format=raw,if=none,snapshot=on -device nvme,drive=root,serial=root,bootindex=1 \
         -netdev tap,id=net,ifname=tap{number},script=no,downscript=no \
         -device virtio-net-pci,netdev=net,romfile=,mac=52:54:00:00:00:0{number}",
        accelerators()?,
        vm.uuid(),
        vm.socket.display()
    );
    let cluster_disk =
        format!("file={},format=raw,if=virtio,readonly=on", group.folder().join("cluster.raw").display());
    let mut qemu = Command::new("qemu-system-x86_64");
    qemu.current_dir(files).args(flags.split(' ')).args(["-drive", &cluster_disk]);
    let shell = format!("{SSH} root@{address}").split(' ').map(String::from).collect();
    let process = group.spawn(&name, &mut qemu)?;
    Ok((RealNode { name, shell }, process))
}

/// This namespace itself, which reaches Services through a kube-proxy of its own. That costs less than a third machine.
fn start_probe(group: &ProcessGroup, files: &Path, plane: &ControlPlane) -> Result<(RealNode, Process)> {
    // The zeros keep it from changing the settings of this machine's kernel.
    let flags = "--hostname-override=probe --conntrack-max-per-core=0 --oom-score-adj=0 \
        --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0";
    let mut proxy = Command::new(plane.binaries().join("kube-proxy"));
    proxy.arg("--kubeconfig").arg(plane.kubeconfig()).args(flags.split(' '));
    let (folder, path) =
        (format!("--chdir={}", group.folder().display()), format!("PATH={}:{}", files.display(), env::var("PATH")?));
    let shell = ["env", "--ignore-environment", &folder, &path, "bash", "-c"].map(String::from).into();
    Ok((RealNode { name: "probe".into(), shell }, group.spawn("kube-proxy", &mut proxy)?))
}

impl RealCluster {
    pub fn vms(&self) -> Vec<Vm> {
        (1..=self.nodes.len()).map(|number| Vm::of(&self.group, number)).collect()
    }

    /// All that the node at this index has written to its serial port.
    pub fn console(&self, index: usize) -> String {
        self.processes[index].log()
    }

    /// With up to four nodes, and Keelson installed by the README's commands. `files` comes from [`prepare`].
    pub async fn start_vms(binary: &Path, files: &Path, nodes: usize) -> Result<Self> {
        make_network(nodes)?;
        let (group, gateway) = (ProcessGroup::new()?, format!("{NET}.0.1"));
        let plane = ControlPlane::start_on(&gateway, &format!("{NET}.128")).await?;
        export_cluster(&plane, &group.folder().join("cluster"))?;
        let mke2fs = "-q -t ext4 -d cluster cluster.raw 256M";
        output_of(Command::new("mke2fs").current_dir(group.folder()).args(mke2fs.split(' ')))?;

        let (nodes, mut processes): (Vec<_>, Vec<_>) =
            (1..=nodes).map(|number| start_node(&group, files, number)).collect::<Result<_>>()?;
        let (probe, proxy) = start_probe(&group, files, &plane)?;
        processes.push(proxy);
        let (api, binary) = (plane.api().await, binary.canonicalize()?);
        let cluster = Self { api, plane, nodes, probe: Some(probe), gateway, binary, processes, group };
        for node in &cluster.nodes {
            // Failed logins would slow the boot down.
            until(&format!("{} to register", node.name), async || {
                assert!(cluster.processes.iter().all(|it| it.exit_status().is_none()), "QEMU or kube-proxy ended");
                !cluster.api.get(&node.path()).await.is_null()
            })
            .await;
        }
        cluster.join(&cluster.nodes).await;
        // Under emulation the pods may need more than Helm's own five minutes.
        cluster.install_chart(&[&format!("--timeout={}s", deadline().as_secs())]);
        Ok(cluster)
    }
}
