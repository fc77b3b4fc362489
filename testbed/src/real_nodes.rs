//! Real nodes that really reboot, with systemd, logind, containerd, a kubelet and kube-proxy, on a network that nothing
//! can leave. They are containers or virtual machines. The control plane is the usual one, on that network's gateway.

mod containers;
pub mod traffic;
pub mod vm;

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    api::{Api, NODES, items, text},
    assets,
    control_plane::ControlPlane,
    process::{Process, ProcessGroup, output_of},
    repository,
    wait::until,
    world::CommandOutput,
};

pub const BUSYBOX: &str = "keelson-e2e-busybox:latest";
pub const KEELSON: &str = "keelson-e2e:latest-build";

fn docker(arguments: &[&str]) -> Result<String> {
    output_of(Command::new("docker").args(arguments))
}

/// Builds the nodes' image, and Keelson's from the project's Dockerfile by the README's command.
pub fn build_images() -> Result<()> {
    docker(&["info"]).context("real nodes need Docker, and `make test` does not")?;
    let script = Command::new(repository().join("testbed/images.sh")).arg(assets::locate()?).status()?;
    anyhow::ensure!(script.success(), "the test images could not be built");
    let settings = [
        format!("IMAGE={KEELSON}"),
        "WITH=admission".into(),
        "BUILD_BASE=keelson-e2e-rust".into(),
        "DOCKER_FLAGS=--network=none".into(),
    ];
    output_of(Command::new("make").current_dir(repository()).arg("image").args(settings)).map(drop)
}

/// Fills the folder that nodes see at `/etc/cluster`.
fn export_cluster(plane: &ControlPlane, folder: &Path) -> Result<()> {
    plane.export_kubeconfig(folder, "/etc/cluster")?;
    docker(&["save", "--output", &folder.join("images.tar").to_string_lossy(), BUSYBOX, KEELSON]).map(drop)
}

pub struct RealNode {
    pub name: String,
    /// The command line that runs a script on it, less the script.
    shell: Vec<String>,
}

impl RealNode {
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new(&self.shell[0]);
        command.args(&self.shell[1..]).arg(script);
        command
    }

    pub fn run(&self, script: &str) -> String {
        output_of(&mut self.command(script)).unwrap()
    }

    /// How often it has booted. The node must be up.
    pub fn boots(&self) -> usize {
        self.run("cat /var/boots").lines().count()
    }

    pub fn need_reboot(&self) {
        self.run("touch /run/reboot-required");
    }

    /// Through its own logind. The command may be cut short by the shutdown.
    pub fn reboot(&self) {
        let _ = output_of(&mut self.command("systemctl reboot"));
    }

    /// By firewall rules inside it: Docker's own disconnect does not undo cleanly.
    pub fn set_cut_off(&self, is_cut_off: bool) {
        let change = if is_cut_off { "-I" } else { "-D" };
        self.run(&format!("iptables -t raw {change} PREROUTING -i eth0 -j DROP"));
    }

    pub fn path(&self) -> String {
        format!("{NODES}/{}", self.name)
    }
}

pub struct RealCluster {
    pub api: Api,
    pub plane: ControlPlane,
    pub nodes: Vec<RealNode>,
    /// Where test traffic comes from. It never reboots.
    pub probe: Option<RealNode>,
    /// This machine's address on the nodes' network.
    pub gateway: String,
    binary: PathBuf,
    processes: Vec<Process>,
    group: ProcessGroup,
}

impl RealCluster {
    /// Gives every node the images, and waits until it is Ready.
    async fn join(&self, nodes: impl IntoIterator<Item = &RealNode>) {
        for node in nodes {
            let import = "ctr --namespace k8s.io images import /etc/cluster/images.tar";
            until("containerd", async || output_of(&mut node.command(import)).is_ok()).await;
            until(&format!("{} to be Ready", node.name), async || self.ready_boot(node).await).await;
        }
    }

    pub async fn add_agent_flags(&self, flags: &[&str]) {
        let add = |flag| json!({"op": "add", "path": "/spec/template/spec/containers/0/args/-", "value": flag});
        self.patch_agents(flags.iter().map(add).collect()).await;
    }

    pub async fn patch_agents(&self, patch: Value) {
        let patch = format!("--patch={patch}");
        self.plane
            .kubectl(&["-n", "keelson-system", "patch", "daemonset/keelson-agent", "--type=json", &patch])
            .unwrap();
        self.settle().await;
    }

    /// Waits until every workload has all its pods ready, and no pod is terminating.
    pub async fn settle(&self) {
        until("every workload", async || {
            let is_whole = |workload: &Value| {
                let status = &workload["status"];
                let (wanted, counts) = match workload["spec"].get("replicas") {
                    Some(wanted) => (wanted, ["readyReplicas", "updatedReplicas", "replicas"]),
                    None => (
                        &status["desiredNumberScheduled"],
                        ["numberReady", "updatedNumberScheduled", "currentNumberScheduled"],
                    ),
                };
                status["observedGeneration"] == workload["metadata"]["generation"]
                    && counts.iter().all(|count| status[count].as_i64().unwrap_or(0) == *wanted)
            };
            let workloads =
                [self.api.list("/apis/apps/v1/deployments").await, self.api.list("/apis/apps/v1/daemonsets").await]
                    .concat();
            workloads.iter().all(is_whole)
                && self.api.list("/api/v1/pods").await.iter().all(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        })
        .await;
    }

    /// The node's boot id, while it is Ready.
    pub async fn ready_boot(&self, node: &RealNode) -> Option<String> {
        let status = &self.api.get(&node.path()).await["status"];
        let is_ready = items(&status["conditions"])
            .iter()
            .any(|condition| condition["type"] == "Ready" && condition["status"] == "True");
        is_ready.then(|| text(&status["nodeInfo"]["bootID"]).into())
    }

    /// The arguments are split at spaces.
    pub fn kubectl(&self, arguments: &str) -> String {
        self.plane.kubectl(&Vec::from_iter(arguments.split(' '))).unwrap()
    }

    /// On the release in `keelson-system`, waiting for its pods. The arguments are split at spaces.
    pub fn helm(&self, arguments: &str) {
        let mut helm = assets::helm();
        helm.env("KUBECONFIG", self.plane.kubeconfig()).args(arguments.split(' '));
        output_of(helm.args(["--namespace=keelson-system", "--wait"])).unwrap();
    }

    /// With the README's commands, and these flags added to Helm's.
    pub fn install_chart(&self, flags: &[&str]) {
        let (repository, tag) = KEELSON.split_once(':').unwrap();
        let install = format!("install keelson charts/keelson --set image.repository={repository},image.tag={tag}");
        self.kubectl("apply -f deploy/namespace.yaml");
        self.helm(&[&[install.as_str()], flags].concat().join(" "));
    }

    /// Installs the component for Jobs, and applies a file of `examples/upgrades/` with the test's image and these changes.
    pub fn apply_upgrade_example(&self, name: &str, changes: &[(&str, &str)]) {
        let mut example = std::fs::read_to_string(repository().join(format!("examples/upgrades/{name}.yaml"))).unwrap();
        let image = format!("{BUSYBOX}\n      imagePullPolicy: Never");
        for (from, to) in changes.iter().chain(&[("busybox:1.37", image.as_str())]) {
            assert!(example.contains(from), "{from}");
            example = example.replace(from, to);
        }
        let file = self.group.folder().join("upgrade.yaml");
        std::fs::write(&file, example).unwrap();
        self.kubectl("apply -k deploy/components/jobs/");
        self.kubectl(&format!("apply -f {}", file.display()));
    }

    /// A command, as the admin.
    pub fn keelson(&self, arguments: &str) -> CommandOutput {
        Command::new(&self.binary)
            .env_clear()
            .env("KUBECONFIG", self.plane.kubeconfig())
            .args(arguments.split(' '))
            .output()
            .unwrap()
            .into()
    }

    pub fn processes(&self) -> &ProcessGroup {
        &self.group
    }
}

impl Drop for RealCluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = "logs --namespace=keelson-system --selector=app.kubernetes.io/name --prefix --tail=20 --max-log-requests=20 --ignore-errors";
            for arguments in [
                "get nodes,pods,nodereboots --all-namespaces -o wide",
                "get events --all-namespaces --field-selector=type=Warning,reason!=MissingClusterDNS",
                logs,
            ] {
                eprintln!(
                    "{}",
                    self.plane.kubectl(&Vec::from_iter(arguments.split(' '))).unwrap_or_else(|error| error.to_string())
                );
            }
            let jobs = ["logs", "--namespace=keelson-jobs", "--selector=keelson.dev/turn", "--prefix", "--tail=20"];
            eprintln!("{}", self.plane.kubectl(&jobs).unwrap_or_default());
            if !self.processes.is_empty() {
                eprintln!("{}", self.group.log_tails());
            }
        }
    }
}
