//! Nodes as Docker containers on an internal network. They boot in seconds, and share this machine's kernel.

use std::{path::Path, process::Command};

use anyhow::{Context, Result};

use super::{RealCluster, RealNode, docker, export_cluster};
use crate::{
    control_plane::ControlPlane,
    pki::random_token,
    process::{ProcessGroup, output_of},
};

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

impl RealCluster {
    /// With up to three nodes, and Keelson installed.
    pub async fn start(binary: &Path, nodes: usize, with_probe: bool) -> Result<Self> {
        let cluster = Self::start_empty(binary, nodes, with_probe).await?;
        cluster.install().await;
        Ok(cluster)
    }

    /// With nothing installed.
    pub async fn start_empty(binary: &Path, nodes: usize, with_probe: bool) -> Result<Self> {
        let (id, mut group) = (format!("keelson-e2e-{}", &random_token()[..8]), ProcessGroup::new()?);
        group.on_close(&format!(
            "docker rm --force --volumes $(docker ps --all --quiet --filter label={id}); docker network rm {id}"
        ))?;
        // The subnet covers nodes, pods and Services, or Docker would drop their traffic.
        let create =
            |net: &String| docker(&["network", "create", "--internal", &format!("--subnet={net}.0.0/16"), &id]).is_ok();
        let net = (24..32).map(|second| format!("172.{second}")).find(create).context("Docker has no free subnet")?;
        let plane = ControlPlane::start_on(&format!("{net}.0.1"), &format!("{net}.128")).await?;

        let shared = group.folder().join("cluster");
        export_cluster(&plane, &shared)?;
        let start = |number: usize| {
            let name = if number == PROBE { "probe".into() } else { format!("node-{number}") };
            let container = format!("{id}-{name}");
            let flags = format!(
                "--detach --name={container} --hostname={name} --label={id} --network={id} --ip={net}.0.1{number} \
                 --env=NET={net} --env=NUMBER={number} --volume={}:/etc/cluster:ro keelson-e2e-node",
                shared.display()
            );
            let shell = ["docker", "exec", &container, "bash", "-c"].map(String::from).into();
            output_of(Command::new("docker").arg("run").args(NODE_FLAGS).args(flags.split(' ')))
                .map(|_| RealNode { name, shell })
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
            processes: Vec::new(),
            group,
        };
        cluster.join(cluster.nodes.iter().chain(&cluster.probe)).await;
        if with_probe {
            cluster.kubectl("taint node probe testbed=probe:NoSchedule");
        }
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
}
