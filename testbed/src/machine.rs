//! A simulated host: a Node, a real agent process, and a "reboot" that changes the boot id.
//!
//! The agent's reboot command only appends a line to a file, which this module watches.

use std::{
    fs,
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use crate::{
    api::{AGENTS, NODES, items, name, text},
    pki::random_token,
    process::Process,
    wait::until,
    world::Environment,
};

/// What the node looked like when its host was told to reboot.
#[derive(Clone, Debug)]
pub struct RebootSnapshot {
    pub cordoned: bool,
    /// Those that no DaemonSet owns, outside Keelson's namespaces.
    pub pods: Vec<String>,
}

#[derive(Default)]
struct State {
    uid: String,
    agent: Option<Process>,
    agent_flags: Option<Vec<String>>,
    /// The host ignores orders until the test calls `boot`.
    by_hand: bool,
    keeps_sentinel: bool,
    down: bool,
    boot_time: Duration,
    /// Those that are running, and installed for the next boot.
    kernels: (u32, u32),
    snapshots: Vec<RebootSnapshot>,
    /// Since its last reboot.
    agent_starts: usize,
    /// Orders that a restarted agent gave again in the same boot. They reboot nothing.
    repeated_orders: usize,
}

pub struct Machine {
    pub name: String,
    environment: Arc<Environment>,
    folder: PathBuf,
    state: Mutex<State>,
}

impl Machine {
    pub(crate) async fn new(environment: &Arc<Environment>, name: &str) -> Self {
        let folder = environment.processes.folder().join(name);
        fs::create_dir_all(&folder).unwrap();
        let machine = Self { name: name.into(), environment: environment.clone(), folder, state: Mutex::default() };
        machine.new_boot_id();
        machine.register().await;
        machine
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn path(&self) -> String {
        format!("{NODES}/{}", self.name)
    }

    /// `10.0.0.N` for `node-N`.
    pub fn address(&self) -> String {
        let number: u16 = self.name.rsplit('-').next().and_then(|number| number.parse().ok()).unwrap_or(u16::MAX);
        format!("10.0.{}.{}", number >> 8, number & 255)
    }

    pub fn sentinel(&self) -> PathBuf {
        self.folder.join("reboot-required")
    }

    /// Creates the Node. After the Node was deleted, this gives it a new UID.
    pub async fn register(&self) {
        let labels = json!({"kubernetes.io/hostname": self.name, "kubernetes.io/os": "linux"});
        let node = json!({"metadata": {"name": self.name, "labels": labels}, "status": self.node_status(true)});
        let node = self.environment.api.try_create(NODES, node).await.unwrap();
        self.state().uid = text(&node["metadata"]["uid"]).into();
        self.heartbeat().await;
        self.environment.kubelets.amend(|rules| _ = rules.running.insert(self.name.clone(), Instant::now()));
    }

    fn node_status(&self, ready: bool) -> Value {
        let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        let status = if ready { "True" } else { "False" };
        let resources = json!({"cpu": "16", "memory": "64Gi", "pods": "250"});
        json!({
            "capacity": resources,
            "allocatable": resources,
            "addresses": [{"type": "InternalIP", "address": self.address()}],
            "nodeInfo": {"bootID": fs::read_to_string(self.folder.join("boot_id")).unwrap().trim(), "systemUUID": self.uuid(), "kernelVersion": self.state().kernels.0.to_string()},
            "conditions": [{"type": "Ready", "status": status, "lastHeartbeatTime": now, "lastTransitionTime": now}],
        })
    }

    pub async fn set_ready(&self, ready: bool) {
        let (path, patch) = (format!("{}/status", self.path()), json!({"status": self.node_status(ready)}));
        // The API server may be down, as it can be for a real kubelet.
        while self.environment.api.try_patch(&path, patch.clone()).await.is_err_and(|refusal| refusal.code != 404) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// As a kubelet does after an outage in which the controller manager missed its heartbeats.
    pub async fn correct_unknown_status(&self) {
        let is_unknown = |node: Value| items(&node["status"]["conditions"]).iter().any(|it| it["status"] == "Unknown");
        if self.environment.api.try_get(&self.path()).await.is_ok_and(is_unknown) && !self.state().down {
            self.set_ready(true).await;
        }
    }

    async fn heartbeat(&self) {
        let lease = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": self.name, "namespace": "kube-node-lease"},
            "spec": {"holderIdentity": self.name, "leaseDurationSeconds": 40, "renewTime": format!("{:.6}", jiff::Timestamp::now())},
        });
        let _ = self.environment.api.try_apply(lease).await;
    }

    fn new_boot_id(&self) {
        fs::write(self.folder.join("boot_id.new"), format!("{}\n", random_token())).unwrap();
        fs::rename(self.folder.join("boot_id.new"), self.folder.join("boot_id")).unwrap();
    }

    /// With a token bound to this Node, as the agent's pod would have.
    pub async fn agent_kubeconfig(&self) -> PathBuf {
        let bound_to = json!({"apiVersion": "v1", "kind": "Node", "name": self.name, "uid": self.state().uid});
        self.environment.plane.account("keelson-system", "keelson-agent", bound_to).await
    }

    /// Starts the agent, in place of a running one.
    pub async fn start_agent(&self) {
        self.kill_agent();
        self.state().agent_starts += 1;
        let mut command = self.environment.keelson(&self.agent_kubeconfig().await);
        command.args(["agent", "--node", &self.name, "--boot-id-file"]).arg(self.folder.join("boot_id"));
        command.current_dir(&self.folder).env("DBUS_SYSTEM_BUS_ADDRESS", self.bus_address());
        self.add_agent_flags(&mut command);
        self.state().agent =
            Some(self.environment.processes.spawn(&format!("agent-{}", self.name), &mut command).unwrap());
    }

    fn add_agent_flags(&self, command: &mut Command) {
        match &self.state().agent_flags {
            Some(flags) => command.args(flags),
            None => command.arg("--sentinel").arg(self.sentinel()).args(["--reboot-command", Self::REBOOT_COMMAND]),
        };
    }

    pub const REBOOT_COMMAND: &str = "sh -c 'echo >> orders'";

    /// Replaces the triggers and the reboot command. Without a command the agent finds only this host's private bus.
    pub async fn restart_agent_with(&self, flags: &[&str]) {
        self.state().agent_flags = Some(flags.iter().map(|flag| flag.to_string()).collect());
        self.start_agent().await;
    }

    pub fn bus_address(&self) -> String {
        format!("unix:path={}", self.folder.join("bus").display())
    }

    pub fn kill_agent(&self) {
        self.state().agent = None;
    }

    pub fn has_agent(&self) -> bool {
        self.state().agent.is_some()
    }

    pub fn with_agent<T>(&self, use_it: impl FnOnce(&Process) -> T) -> T {
        use_it(self.state().agent.as_ref().expect("a running agent"))
    }

    pub async fn node(&self) -> Value {
        self.environment.api.get(&self.path()).await
    }

    pub async fn node_agent(&self) -> Value {
        self.environment.api.get(&format!("{AGENTS}/{}", self.name)).await
    }

    pub async fn reported(&self, need: &str) -> Value {
        until(&format!("the agent of {} to report {need}", self.name), async || {
            Some(self.node_agent().await["status"].clone())
                .filter(|status| status["need"] == need && status["running"] == true)
        })
        .await
    }

    pub async fn is_cordoned(&self) -> bool {
        self.node().await["spec"]["unschedulable"] == true
    }

    pub async fn set_cordon(&self, cordoned: bool) {
        self.environment.api.patch(&self.path(), json!({"spec": {"unschedulable": cordoned}})).await;
    }

    pub async fn label(&self, key: &str, value: Option<&str>) {
        self.environment.api.patch(&self.path(), json!({"metadata": {"labels": {key: value}}})).await;
    }

    pub fn need_reboot(&self) {
        fs::write(self.sentinel(), "").unwrap();
    }

    /// A host begins with kernel 0.
    pub fn install_kernel(&self, version: u32) {
        self.state().kernels.1 = version;
    }

    fn start_installed_kernel(&self) {
        let kernels = &mut self.state().kernels;
        kernels.0 = kernels.1;
    }

    /// With no reboot, as a new kubelet would show.
    pub async fn switch_kernel(&self, version: u32) {
        self.state().kernels = (version, version);
        self.set_ready(true).await;
    }

    pub fn boot_by_hand(&self) {
        self.state().by_hand = true;
    }

    pub fn keep_sentinel(&self) {
        self.state().keeps_sentinel = true;
    }

    pub fn set_boot_time(&self, boot_time: Duration) {
        self.state().boot_time = boot_time;
    }

    /// How often the host has been told to reboot.
    pub fn orders(&self) -> usize {
        fs::read(self.folder.join("orders")).map_or(0, |lines| lines.len())
    }

    /// How many of those orders it has acted on.
    pub fn reboots(&self) -> usize {
        self.state().snapshots.len()
    }

    pub(crate) fn take_order(&self) {
        let mut orders = fs::File::options().create(true).append(true).open(self.folder.join("orders")).unwrap();
        std::io::Write::write_all(&mut orders, b"\n").unwrap();
    }

    pub async fn ordered(&self, times: usize) {
        until(&format!("{times} orders on {}", self.name), async || self.reboots() >= times).await;
    }

    pub fn reboot_snapshots(&self) -> Vec<RebootSnapshot> {
        self.state().snapshots.clone()
    }

    /// Stops everything. The Node keeps saying Ready, as a real one does for a while.
    pub fn power_off(&self) {
        self.kill_agent();
        self.state().down = true;
        self.environment.kubelets.amend(|rules| _ = rules.running.remove(&self.name));
    }

    pub async fn boot(&self, ready: bool) {
        self.power_off();
        if !self.state().keeps_sentinel {
            let _ = fs::remove_file(self.sentinel());
        }
        self.new_boot_id();
        self.start_installed_kernel();
        self.come_up(ready).await;
    }

    /// In the same boot, as after a network's outage.
    pub async fn resume(&self) {
        self.come_up(true).await;
    }

    async fn come_up(&self, ready: bool) {
        self.state().down = false;
        self.environment.kubelets.amend(|rules| _ = rules.running.insert(self.name.clone(), Instant::now()));
        self.set_ready(ready).await;
        self.start_agent().await;
    }

    pub async fn take_snapshot(&self) -> Option<RebootSnapshot> {
        let node = self
            .environment
            .api
            .try_get(&self.path())
            .await
            .or_else(|refusal| if refusal.code == 404 { Ok(Value::Null) } else { Err(()) })
            .ok()?;
        let pods = self
            .environment
            .api
            .try_get(&format!("/api/v1/pods?fieldSelector=spec.nodeName%3D{}", self.name))
            .await
            .ok()?;
        let is_workload = |pod: &&Value| {
            pod["metadata"]["ownerReferences"][0]["kind"] != "DaemonSet"
                && !text(&pod["metadata"]["namespace"]).starts_with("keelson-")
        };
        let pods = items(&pods["items"]).iter().filter(is_workload).map(|pod| name(pod).to_owned()).collect();
        Some(RebootSnapshot { cordoned: node["spec"]["unschedulable"] == true, pods })
    }

    /// One for each restart of the agent. Any further order causes a reboot of its own, for a test to see.
    fn excuse_repeated_orders(&self) {
        let without_reboot = self.orders() - self.reboots();
        let mut state = self.state();
        let restarts = std::mem::take(&mut state.agent_starts).saturating_sub(1);
        state.repeated_orders = without_reboot.min(state.repeated_orders + restarts);
    }

    pub(crate) async fn run(&self) {
        let mut last_heartbeat = Instant::now();
        loop {
            tokio::time::sleep(Duration::from_millis(5)).await;
            if last_heartbeat.elapsed() > Duration::from_secs(10) && !self.state().down {
                last_heartbeat = Instant::now();
                self.heartbeat().await;
            }
            if self.orders() == self.reboots() + self.state().repeated_orders {
                continue;
            }
            let Some(snapshot) = self.take_snapshot().await else { continue };
            let (by_hand, boot_time) = {
                let mut state = self.state();
                state.snapshots.push(snapshot);
                (state.by_hand, state.boot_time)
            };
            if !by_hand {
                self.power_off();
                tokio::time::sleep(boot_time).await;
                // A test may have started an agent meanwhile.
                self.kill_agent();
                self.excuse_repeated_orders();
                self.boot(true).await;
            }
        }
    }
}
