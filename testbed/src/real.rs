//! Real nodes that really reboot: Docker containers with systemd, logind, containerd, a kubelet and kube-proxy, on an
//! internal network that nothing can leave. The control plane is the usual one, on that network's gateway.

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
    pki::random_token,
    process::{Yard, output_of},
    repository,
    wait::until,
    world::Ran,
};

pub const BUSYBOX: &str = "keelson-e2e-busybox:latest";
pub const KEELSON: &str = "keelson-e2e:latest-build";
/// The number of the node that sends test traffic, and takes no workload.
const PROBE: usize = 4;
/// Short of `--privileged`, which needs a capability that some machines lack.
const NODE_FLAGS: [&str; 15] = [
    "--cap-add=ALL",
    "--cap-drop=SYS_RESOURCE",
    "--security-opt=seccomp=unconfined",
    "--security-opt=apparmor=unconfined",
    "--security-opt=systempaths=unconfined",
    "--device=/dev/kmsg",
    "--device-cgroup-rule=c *:* rwm",
    "--device-cgroup-rule=b *:* m",
    "--cgroupns=private",
    "--tmpfs=/run:exec",
    "--volume=/var/lib/containerd",
    "--volume=/var/lib/kubelet",
    "--restart=always",
    "--pull=never",
    "--tty",
];

fn docker(arguments: &[&str]) -> Result<String> {
    output_of(Command::new("docker").args(arguments))
}

/// Builds the nodes' image, and Keelson's from the project's Dockerfile by the README's command.
pub fn build_images() -> Result<()> {
    docker(&["info"]).context("`make e2e` needs Docker, and `make test` does not")?;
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

pub struct RealNode {
    pub name: String,
    container: String,
}

impl RealNode {
    pub fn command(&self, script: &str) -> Command {
        let mut command = Command::new("docker");
        command.args(["exec", &self.container, "bash", "-c", script]);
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
    pub probe: Option<RealNode>,
    /// This machine's address on the nodes' network.
    pub gateway: String,
    binary: PathBuf,
    yard: Yard,
}

impl RealCluster {
    /// With up to three nodes, and Keelson installed.
    pub async fn start(binary: &Path, nodes: usize, with_probe: bool) -> Result<Self> {
        let (id, mut yard) = (format!("keelson-e2e-{}", &random_token()[..8]), Yard::new()?);
        yard.on_close(&format!(
            "docker rm --force --volumes $(docker ps --all --quiet --filter label={id}); docker network rm {id}"
        ))?;
        // The subnet covers nodes, pods and Services, or Docker would drop their traffic.
        let create =
            |net: &String| docker(&["network", "create", "--internal", &format!("--subnet={net}.0.0/16"), &id]).is_ok();
        let net = (24..32).map(|second| format!("172.{second}")).find(create).context("Docker has no free subnet")?;
        let plane = ControlPlane::start_on(&format!("{net}.0.1"), &format!("{net}.128")).await?;

        let shared = yard.folder().join("cluster");
        plane.export_kubeconfig(&shared, "/etc/cluster")?;
        docker(&["save", "--output", &shared.join("images.tar").to_string_lossy(), BUSYBOX, KEELSON])?;
        let start = |number: usize| {
            let name = if number == PROBE { "probe".into() } else { format!("node-{number}") };
            let container = format!("{id}-{name}");
            let flags = format!(
                "--detach --name={container} --hostname={name} --label={id} --network={id} --ip={net}.0.1{number} \
                 --env=NET={net} --env=NUMBER={number} --volume={}:/etc/cluster:ro keelson-e2e-node",
                shared.display()
            );
            output_of(Command::new("docker").arg("run").args(NODE_FLAGS).args(flags.split(' ')))
                .map(|_| RealNode { name, container })
        };
        let (nodes, probe) =
            ((1..=nodes).map(start).collect::<Result<_>>()?, with_probe.then(|| start(PROBE)).transpose()?);
        let cluster = Self {
            api: plane.api().await,
            plane,
            nodes,
            probe,
            gateway: format!("{net}.0.1"),
            binary: binary.canonicalize()?,
            yard,
        };
        for node in cluster.nodes.iter().chain(&cluster.probe) {
            let import = "ctr --namespace k8s.io images import /etc/cluster/images.tar";
            until("containerd", async || output_of(&mut node.command(import)).is_ok()).await;
            until(&format!("{} to be Ready", node.name), async || cluster.ready_boot(node).await).await;
        }
        if with_probe {
            cluster.kubectl("taint node probe testbed=probe:NoSchedule");
        }
        cluster.install().await;
        Ok(cluster)
    }

    async fn install(&self) {
        self.kubectl("apply --server-side -f crds/");
        self.kubectl("apply -k dist/deploy/");
        // Only the scenario about it runs the opt-in controller.
        self.kubectl("-n keelson-system scale deployment keelson-admission --replicas=0");
        // A container shares this machine's kernel, and so sees its boot id instead of the node's.
        self.add_agent_flags(&["--boot-id-file=/host/run/stand-ins/boot_id"]).await;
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

    /// A command, as the admin.
    pub fn keelson(&self, arguments: &str) -> Ran {
        Command::new(&self.binary)
            .env_clear()
            .env("KUBECONFIG", self.plane.kubeconfig())
            .args(arguments.split(' '))
            .output()
            .unwrap()
            .into()
    }

    pub fn yard(&self) -> &Yard {
        &self.yard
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
        }
    }
}
