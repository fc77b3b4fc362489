//! One cluster with Keelson installed, its machines, and the means to run the product against it.

use std::{
    collections::BTreeSet,
    ffi::OsStr,
    io::{Read, Write},
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::StreamExt;
use serde_json::{Value, json};
use tokio::task::{AbortHandle, JoinSet};

use crate::{
    api::{Api, LEASES, items, name, text},
    control_plane::ControlPlane,
    kubelet::Kubelets,
    machine::Machine,
    pki::random_token,
    pool::{self, Install, PooledPlane},
    process::{Process, ProcessGroup, free_port},
    wait::until,
};

/// What a world's machines share.
pub(crate) struct Environment {
    pub plane: Arc<ControlPlane>,
    pub api: Api,
    pub kubelets: Kubelets,
    pub processes: ProcessGroup,
    binary: PathBuf,
}

impl Environment {
    pub fn keelson(&self, kubeconfig: &Path) -> Command {
        let mut command = Command::new(&self.binary);
        command.env_clear().envs(std::env::var_os("PATH").map(|path| ("PATH", path))).env("KUBECONFIG", kubeconfig);
        // No process of ours may ever find this machine's own logind.
        command
            .env("DBUS_SYSTEM_BUS_ADDRESS", format!("unix:path={}", self.processes.folder().join("no-bus").display()));
        command
    }
}

pub struct World {
    pub api: Api,
    /// For this world's workloads.
    pub namespace: String,
    pub machines: Vec<Arc<Machine>>,
    pub(crate) environment: Arc<Environment>,
    peak_cordoned: Arc<AtomicUsize>,
    audit_mark: u64,
    tasks: JoinSet<()>,
    pub(crate) kubelet_task: AbortHandle,
    pooled: PooledPlane,
}

pub struct Operator {
    pub process: Process,
    pub port: u16,
}

#[derive(Debug)]
pub struct CommandOutput {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for CommandOutput {
    fn from(output: std::process::Output) -> Self {
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Self { code: output.status.code().unwrap_or(-1), stdout: text(output.stdout), stderr: text(output.stderr) }
    }
}

impl World {
    /// With machines `node-1` and so on, whose agents run. No operator runs yet.
    pub async fn new(binary: impl AsRef<Path>, machines: usize) -> Self {
        Self::with(Install::Default, binary.as_ref(), machines).await
    }

    /// With only `deploy/surge/` installed: no CRD and no agent.
    pub async fn with_surge_alone(binary: impl AsRef<Path>, machines: usize) -> Self {
        Self::with(Install::SurgeAlone, binary.as_ref(), machines).await
    }

    async fn with(install: Install, binary: &Path, machines: usize) -> Self {
        let pooled = pool::acquire(install).await;
        let (plane, binary) = (pooled.plane.clone(), binary.canonicalize().expect("the keelson binary"));
        let api = plane.api().await;
        let audit_mark = plane.audit_mark();
        let environment = Arc::new(Environment {
            plane,
            api: api.clone(),
            kubelets: Kubelets::default(),
            processes: ProcessGroup::new().unwrap(),
            binary,
        });
        let (mut tasks, peak_cordoned) = (JoinSet::new(), Arc::default());
        let kubelets = environment.clone();
        let kubelet_task = tasks.spawn(async move { kubelets.kubelets.run(kubelets.api.clone()).await });
        tasks.spawn(count_cordons(api.clone(), Arc::clone(&peak_cordoned)));

        let namespace = format!("apps-{}", &random_token()[..6]);
        let mut world = Self {
            api,
            namespace,
            machines: Vec::new(),
            environment,
            peak_cordoned,
            audit_mark,
            tasks,
            kubelet_task,
            pooled,
        };
        world.add_namespace(&world.namespace).await;
        for number in 1..=machines {
            let machine = world.add_machine(&format!("node-{number}")).await;
            if install == Install::Default {
                machine.start_agent().await;
            }
        }
        // Until then the scheduler would pile every pod on whichever node came first.
        for machine in &world.machines {
            until("the node to take pods", async || items(&machine.node().await["spec"]["taints"]).is_empty()).await;
        }
        world
    }

    pub async fn add_namespace(&self, name: &str) {
        self.api
            .apply(
                json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": {"testbed": ""}}}),
            )
            .await;
        let account = format!("/api/v1/namespaces/{name}/serviceaccounts/default");
        until("the controller manager", async || !self.api.get(&account).await.is_null()).await;
    }

    /// Its agent does not run yet.
    pub async fn add_machine(&mut self, name: &str) -> Arc<Machine> {
        let machine = Arc::new(Machine::new(&self.environment, name).await);
        let host = machine.clone();
        self.tasks.spawn(async move { host.run().await });
        self.machines.push(machine.clone());
        machine
    }

    /// `node(1)` is `node-1`.
    pub fn node(&self, number: usize) -> &Arc<Machine> {
        &self.machines[number - 1]
    }

    pub fn plane(&self) -> &ControlPlane {
        &self.environment.plane
    }

    pub fn folder(&self) -> &Path {
        self.environment.processes.folder()
    }

    /// Call it before changing roles, CRDs or the control plane: nobody else gets this cluster afterwards.
    pub fn discard_plane_afterwards(&mut self) {
        self.pooled.is_modified = true;
    }

    /// The most nodes that were ever cordoned at once.
    pub fn peak_cordoned(&self) -> usize {
        self.peak_cordoned.load(Ordering::Relaxed)
    }

    /// Whether pods with this `app` label fail to become ready when they start.
    pub fn stall_pods(&self, app: &str, stalled: bool) {
        self.environment.kubelets.amend(|rules| set(&mut rules.stalled, app, stalled));
    }

    /// Whether pods with this `app` label go into CrashLoopBackOff when they start. Those that are ready stay so.
    pub fn crash_pods(&self, app: &str, crashing: bool) {
        self.environment.kubelets.amend(|rules| set(&mut rules.crashing, app, crashing));
    }

    /// Whether pods with this `app` label fail to finish terminating.
    pub fn linger_pods(&self, app: &str, lingering: bool) {
        self.environment.kubelets.amend(|rules| set(&mut rules.lingering, app, lingering));
    }

    pub fn set_pod_start_time(&self, start_time: Duration) {
        self.environment.kubelets.amend(|rules| rules.start_time = start_time);
    }

    /// How long pods with this `app` label take to start and to stop.
    pub fn set_pod_times(&self, app: &str, start: Duration, stop: Duration) {
        self.environment.kubelets.amend(|rules| _ = rules.times.insert(app.into(), (start, stop)));
    }

    /// The kubeconfig of a controller's shipped account.
    pub async fn account(&self, controller: &str) -> PathBuf {
        self.plane().account("keelson-system", &format!("keelson-{controller}"), Value::Null).await
    }

    /// Starts the product in the background, with its output in the process's log.
    pub fn spawn(&self, kubeconfig: &Path, arguments: &[&str]) -> Process {
        self.spawn_with(kubeconfig, arguments, &[])
    }

    pub fn spawn_with(&self, kubeconfig: &Path, arguments: &[&str], variables: &[(&str, &Path)]) -> Process {
        self.environment
            .processes
            .spawn(arguments[0], self.environment.keelson(kubeconfig).args(arguments).envs(variables.to_vec()))
            .unwrap()
    }

    pub fn spawn_operator(&self, controller: &str, kubeconfig: &Path, flags: &[&str]) -> Operator {
        let port = free_port();
        let listen = format!("--listen=127.0.0.1:{port}");
        Operator { process: self.spawn(kubeconfig, &[&["operator", controller, &listen], flags].concat()), port }
    }

    /// A reboot controller that leads, once every running agent has reported.
    pub async fn start_operator(&self) -> Operator {
        let operator = self.spawn_operator("reboot", &self.account("reboot").await, &[]);
        operator.process.logged("leading").await;
        for machine in self.machines.iter().filter(|machine| machine.has_agent()) {
            until("the agent's first report", async || machine.node_agent().await["status"]["running"] == true).await;
        }
        operator
    }

    /// Adds the surge controller's rights to the default install.
    pub async fn add_surge_component(&mut self) {
        self.discard_plane_afterwards();
        pool::install_surge(self.plane(), "deploy/components/surge/").await;
    }

    /// A surge controller that serves on `port`, and registers `registered_port` if it leads.
    pub async fn spawn_surge_replica(&self, port: u16, registered_port: u16, flags: &[&str]) -> Operator {
        let listen = format!("--webhook-listen=127.0.0.1:{port}");
        let url = format!("--webhook-url=https://127.0.0.1:{registered_port}");
        self.spawn_operator("surge", &self.account("surge").await, &[&[listen.as_str(), &url], flags].concat())
    }

    /// A lone surge controller, once the API server calls it.
    pub async fn start_surge_controller(&self, flags: &[&str]) -> Operator {
        let port = free_port();
        let operator = self.spawn_surge_replica(port, port, flags).await;
        until("the surge webhook", async || operator.is_ready() && operator.has_reached_surge_webhook()).await;
        operator
    }

    /// Spares the next operator the wait for a killed one's Lease.
    pub async fn vacate_lease(&self, controller: &str) {
        let _ = self
            .api
            .try_patch(&format!("{LEASES}/keelson-{controller}"), json!({"spec": {"holderIdentity": ""}}))
            .await;
    }

    /// Runs a command as the admin.
    pub async fn keelson(&self, arguments: &[&str]) -> CommandOutput {
        self.keelson_as(&self.plane().kubeconfig(), arguments).await
    }

    pub async fn keelson_as(&self, kubeconfig: &Path, arguments: &[impl AsRef<OsStr>]) -> CommandOutput {
        let mut command = tokio::process::Command::from(self.environment.keelson(kubeconfig));
        let output = command.args(arguments).stdin(std::process::Stdio::null()).kill_on_drop(true).output();
        tokio::time::timeout(Duration::from_secs(180), output).await.expect("the command to end").unwrap().into()
    }

    /// The product's calls since this world began.
    pub fn audit(&self) -> Vec<Value> {
        self.plane().audit_since(self.audit_mark)
    }

    /// The Events that Keelson has put on an object, oldest first.
    pub async fn events(&self, kind: &str, object: &str) -> Vec<Value> {
        let selector = format!("fieldSelector=involvedObject.kind%3D{kind},involvedObject.name%3D{object}");
        let mut events = self.api.list(&format!("/api/v1/namespaces/default/events?{selector}")).await;
        events.extend(self.api.list(&format!("/api/v1/namespaces/{}/events?{selector}", self.namespace)).await);
        events.retain(|event| text(&event["reportingComponent"]).starts_with("keelson") && !is_incidental(event));
        events.sort_by(|a, b| text(&a["eventTime"]).cmp(text(&b["eventTime"])));
        events
    }

    /// Waits for an Event, and returns its message.
    pub async fn event(&self, kind: &str, object: &str, reason: &str) -> String {
        until(&format!("{reason} on {kind} {object}"), async || {
            self.events(kind, object)
                .await
                .iter()
                .rfind(|event| event["reason"] == reason)
                .map(|event| text(&event["message"]).into())
        })
        .await
    }
}

/// For an Event or a status. Both of the operator's own pods may land on one node, and then one waits a moment for
/// their budget. That is no test's subject.
pub(crate) fn is_incidental(report: &Value) -> bool {
    report["reason"] == "EvictionBlocked" && text(&report["message"]).starts_with("pod keelson-system/")
}

impl Drop for World {
    fn drop(&mut self) {
        self.tasks.abort_all();
        self.machines.iter().for_each(|machine| machine.kill_agent());
        if std::thread::panicking() {
            let requests =
                self.plane().kubectl(&["get", "keelson", "--all-namespaces", "-o", "wide"]).unwrap_or_default();
            eprintln!("{}\n{requests}", self.environment.processes.log_tails());
            return;
        }
        let reads_status = |call: &Value| {
            call["objectRef"]["subresource"] == "status" && !matches!(text(&call["verb"]), "patch" | "update")
        };
        assert_eq!(self.plane().audit_entries(self.audit_mark).find(reads_status), None, "something read /status");
    }
}

fn set(set: &mut BTreeSet<String>, item: &str, present: bool) {
    let _ = if present { set.insert(item.into()) } else { set.remove(item) };
}

async fn count_cordons(api: Api, peak: Arc<AtomicUsize>) {
    let (mut nodes, mut cordoned) = (api.watch_where("v1", "nodes", "spec.unschedulable=true"), BTreeSet::new());
    while let Some((node, gone)) = nodes.next().await {
        set(&mut cordoned, name(&node), !gone);
        peak.fetch_max(cordoned.len(), Ordering::Relaxed);
    }
}

/// The status code and body, or `None` while nothing listens.
pub fn http_get(port: u16, path: &str) -> Option<(u16, String)> {
    let (mut stream, mut answer) = (std::net::TcpStream::connect(("127.0.0.1", port)).ok()?, String::new());
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut answer)).ok()?;
    Some((answer.split(' ').nth(1)?.parse().ok()?, answer.split_once("\r\n\r\n")?.1.into()))
}

impl Operator {
    /// The value of a series, written as it is exposed: `name{label="value"}`.
    pub fn metric(&self, series: &str) -> Option<f64> {
        http_get(self.port, "/metrics")?
            .1
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }

    pub fn leads(&self) -> bool {
        self.metric("keelson_leader") == Some(1.0)
    }

    pub fn has_reached_surge_webhook(&self) -> bool {
        self.metric("keelson_surge_webhook_reachable") == Some(1.0)
    }

    pub fn is_ready(&self) -> bool {
        http_get(self.port, "/readyz").is_some_and(|(code, _)| code == 200)
    }
}
