//! etcd, the API server, the controller manager and the scheduler, as real processes on loopback.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Seek, SeekFrom},
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

use anyhow::Result;
use serde_json::{Value, json};

use crate::{
    admission_policies,
    api::{AGENTS, Api},
    assets, pki,
    process::{Process, ProcessGroup, Signal, free_port, output_of},
    repository,
    wait::until,
};

/// Everything that a service account does, except the control plane's own.
const AUDIT_POLICY: &str = r#"{
  "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
  "rules": [{"level": "Metadata", "userGroups": ["system:serviceaccounts"]}]
}"#;

/// As on GKE: a pod of a critical priority class needs a quota for that class in its namespace.
const CRITICAL_PODS_NEED_QUOTA: &str = r#"{
  "apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration",
  "plugins": [{"name": "ResourceQuota", "configuration": {
    "apiVersion": "apiserver.config.k8s.io/v1", "kind": "ResourceQuotaConfiguration",
    "limitedResources": [{"resource": "pods", "matchScopes": [
      {"scopeName": "PriorityClass", "operator": "In", "values": ["system-node-critical", "system-cluster-critical"]}
    ]}]
  }}]
}"#;
const DEFAULT_ADMISSION: &str = r#"{"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration"}"#;

pub struct ControlPlane {
    api_server: Mutex<Option<Process>>,
    /// With their flags.
    others: Mutex<BTreeMap<&'static str, (String, Process)>>,
    binaries: PathBuf,
    etcd_url: String,
    address: String,
    /// The first three bytes of the Services' addresses.
    services: String,
    port: u16,
    /// Where service accounts are sent instead.
    proxy_url: Mutex<Option<String>>,
    processes: ProcessGroup,
}

impl ControlPlane {
    pub async fn start() -> Result<Self> {
        Self::start_with("127.0.0.1", "10.96.0", DEFAULT_ADMISSION).await
    }

    pub async fn start_limiting_critical_pods() -> Result<Self> {
        Self::start_on("127.0.0.1", "10.96.0").await
    }

    /// With the API server on this address of this machine. It limits critical pods, so that real nodes test the quota.
    pub async fn start_on(address: &str, services: &str) -> Result<Self> {
        Self::start_with(address, services, CRITICAL_PODS_NEED_QUOTA).await
    }

    async fn start_with(address: &str, services: &str, admission: &str) -> Result<Self> {
        let (binaries, processes) = (assets::locate()?, ProcessGroup::new()?);
        let (folder, token) = (processes.folder(), pki::random_token());
        pki::write(folder, &[address.into(), format!("{services}.1")])?;
        fs::write(folder.join("tokens.csv"), format!("{token},admin,admin,system:masters\n"))?;
        fs::write(folder.join("audit.json"), AUDIT_POLICY)?;
        fs::write(folder.join("admission.json"), admission)?;

        let (etcd_url, peer_url) =
            (format!("http://127.0.0.1:{}", free_port()), format!("http://127.0.0.1:{}", free_port()));
        let plane = Self {
            api_server: Mutex::new(None),
            others: Mutex::default(),
            binaries,
            etcd_url,
            address: address.into(),
            services: services.into(),
            port: free_port(),
            proxy_url: Mutex::default(),
            processes,
        };
        write_kubeconfig(&plane.kubeconfig(), plane.cluster(), json!({"token": token}))?;
        let etcd = format!(
            "--data-dir=etcd --unsafe-no-fsync --quota-backend-bytes=8000000000 \
             --listen-client-urls={0} --advertise-client-urls={0} \
             --listen-peer-urls={peer_url} --initial-advertise-peer-urls={peer_url} --initial-cluster=default={peer_url}",
            plane.etcd_url
        );
        plane.restart("etcd", &etcd)?;
        plane.start_api_server().await?;

        let common =
            "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=500 --kube-api-burst=500";
        let manager = format!(
            "{common} --service-account-private-key-file=accounts.key --root-ca-file=ca.crt --flex-volume-plugin-dir=plugins"
        );
        plane.restart("kube-controller-manager", &manager)?;
        plane.restart("kube-scheduler", common)?;
        Ok(plane)
    }

    /// Kills etcd, the controller manager or the scheduler if it runs, and starts it with these flags added.
    pub fn restart(&self, binary: &'static str, more_flags: &str) -> Result<()> {
        let mut others = self.others.lock().unwrap();
        let flags = format!("{} {more_flags}", others.remove(binary).map(|(flags, _)| flags).unwrap_or_default());
        let process = self.launch(binary, &flags)?;
        others.insert(binary, (flags, process));
        Ok(())
    }

    /// Stops the controller manager or the scheduler where it stands, or lets it go on.
    pub fn set_frozen(&self, binary: &str, frozen: bool) {
        self.others.lock().unwrap()[binary].1.signal(if frozen { Signal::STOP } else { Signal::CONT });
    }

    /// Lets whatever is frozen go on.
    pub(crate) fn thaw(&self) {
        self.others.lock().unwrap().values().for_each(|(_, process)| process.signal(Signal::CONT));
    }

    fn launch(&self, binary: &str, flags: &str) -> Result<Process> {
        let mut command = Command::new(self.binaries.join(binary));
        // Fewer collections make a start several seconds quicker.
        command.current_dir(self.processes.folder()).args(flags.split_whitespace()).env("GOGC", "300");
        self.processes.spawn(binary, &mut command)
    }

    pub async fn start_api_server(&self) -> Result<()> {
        // Kubernetes lets no Service point at loopback.
        let endpoints = if self.address == "127.0.0.1" { "none" } else { "lease" };
        // Simulated nodes have made-up addresses, which the API server must never dial for a log.
        let kubelet_address = if self.address == "127.0.0.1" { "InternalDNS" } else { "InternalIP" };
        let flags = format!(
            "--etcd-servers={0} --secure-port={1} --bind-address={2} --advertise-address={2} --allow-privileged \
             --endpoint-reconciler-type={endpoints} --service-cluster-ip-range={3}.0/17 \
             --kubelet-preferred-address-types={kubelet_address} --enable-aggregator-routing \
             --tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens.csv \
             --authorization-mode=Node,RBAC --service-account-issuer=https://kubernetes.default.svc \
             --service-account-key-file=accounts.pub --service-account-signing-key-file=accounts.key \
             --admission-control-config-file=admission.json \
             --audit-policy-file=audit.json --audit-log-path=audit.jsonl --audit-log-maxsize=10000",
            self.etcd_url, self.port, self.address, self.services
        );
        let (server, api) = (self.launch("kube-apiserver", &flags)?, self.api().await);
        until("the API server", async || {
            assert!(server.exit_status().is_none(), "the API server ended:\n{}", self.processes.log_tails());
            api.try_get("/readyz").await.is_ok()
        })
        .await;
        *self.api_server.lock().unwrap() = Some(server);
        Ok(())
    }

    pub fn kill_api_server(&self) {
        self.api_server.lock().unwrap().take();
    }

    /// With the README's two commands. Returns once the admission policies are in force.
    pub async fn install(&self) -> Result<()> {
        self.kubectl(&["apply", "--server-side", "-f", "crds/"])?;
        self.kubectl(&["apply", "-k", "deploy/"])?;
        self.kubectl(&["apply", "-k", "deploy/components/jobs/"])?;
        // Tests run the opt-in controllers as processes, and need only their rights.
        for part in ["power", "cloud", "admission"] {
            self.kubectl(&["apply", "-k", &format!("deploy/components/{part}/")])?;
            self.kubectl(&["delete", "deployment", &format!("keelson-{part}"), "--namespace=keelson-system"])?;
        }
        let (api, probe) = (self.api().await, format!("{AGENTS}/probe"));
        let agent = json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "NodeAgent", "metadata": {"name": "probe"}});
        until("the CRDs", async || api.try_apply(agent.clone()).await.is_ok()).await;
        api.delete(&probe).await;
        admission_policies::until_in_force(&api).await;
        let admin = "/apis/rbac.authorization.k8s.io/v1/clusterroles/admin";
        until("the aggregated roles", async || {
            api.get(admin).await["rules"].to_string().matches("bundles").count() >= 2
        })
        .await;
        Ok(())
    }

    /// The admin's.
    pub fn kubeconfig(&self) -> PathBuf {
        self.processes.folder().join("kubeconfig")
    }

    pub async fn api(&self) -> Api {
        Api::connect(&self.kubeconfig()).await
    }

    fn cluster(&self) -> Value {
        json!({"server": format!("https://{}:{}", self.address, self.port), "certificate-authority": self.processes.folder().join("ca.crt")})
    }

    /// Copies the admin's kubeconfig into a folder that others will see at `mounted_at`.
    pub fn export_kubeconfig(&self, folder: &Path, mounted_at: &str) -> Result<()> {
        fs::create_dir_all(folder)?;
        fs::copy(self.processes.folder().join("ca.crt"), folder.join("ca.crt"))?;
        let text =
            fs::read_to_string(self.kubeconfig())?.replace(&*self.processes.folder().to_string_lossy(), mounted_at);
        Ok(fs::write(folder.join("kubeconfig"), text)?)
    }

    /// Service accounts' kubeconfigs name this server from now on. The result reaches the real one, as nobody.
    pub async fn divert_accounts(&self, url: &str) -> Api {
        *self.proxy_url.lock().unwrap() = Some(url.into());
        let file = self.processes.folder().join("nobody.kubeconfig");
        write_kubeconfig(&file, self.cluster(), json!({})).unwrap();
        Api::connect(&file).await
    }

    /// Bound to `bound_to` unless that is null.
    pub async fn token(&self, namespace: &str, account: &str, bound_to: Value) -> String {
        let request = json!({"spec": {"expirationSeconds": 86_400, "boundObjectRef": bound_to}});
        let (api, path) = (self.api().await, format!("/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"));
        let ask = move || {
            let (api, path, request) = (api.clone(), path.clone(), request.clone());
            async move { api.try_create(&path, request).await.ok() }
        };
        let answer = until("a token", ask).await;
        crate::api::text(&answer["status"]["token"]).into()
    }

    pub async fn account(&self, namespace: &str, account: &str, bound_to: Value) -> PathBuf {
        self.kubeconfig_of(account, json!({"token": self.token(namespace, account, bound_to).await}))
    }

    pub fn kubeconfig_of(&self, account: &str, user: Value) -> PathBuf {
        let file = self.processes.folder().join(format!("{account}-{}.kubeconfig", &pki::random_token()[..8]));
        let cluster =
            self.proxy_url.lock().unwrap().as_ref().map_or_else(|| self.cluster(), |url| json!({"server": url}));
        write_kubeconfig(&file, cluster, user).unwrap();
        file
    }

    /// As the admin, in the root of the checkout.
    pub fn kubectl_command(&self) -> Command {
        let mut command = Command::new(self.binaries.join("kubectl"));
        command.current_dir(repository()).env("KUBECONFIG", self.kubeconfig()).env("KUBERC", "off");
        command.env("KUBECACHEDIR", self.processes.folder().join("kubectl-cache"));
        command
    }

    pub fn kubectl(&self, arguments: &[&str]) -> Result<String> {
        output_of(self.kubectl_command().args(arguments))
    }

    pub fn binaries(&self) -> &Path {
        &self.binaries
    }

    /// A place in the audit log, for [`Self::audit_since`].
    pub fn audit_mark(&self) -> u64 {
        fs::metadata(self.processes.folder().join("audit.jsonl")).map_or(0, |file| file.len())
    }

    pub fn audit_since(&self, mark: u64) -> Vec<Value> {
        self.audit_entries(mark).collect()
    }

    /// The same one at a time, for a log that is too large to hold.
    pub fn audit_entries(&self, mark: u64) -> impl Iterator<Item = Value> + use<> {
        let file = fs::File::open(self.processes.folder().join("audit.jsonl")).ok();
        let lines = file.into_iter().flat_map(move |mut file| {
            file.seek(SeekFrom::Start(mark)).unwrap();
            BufReader::new(file).lines()
        });
        lines.filter_map(|line| serde_json::from_str(&line.unwrap()).ok())
    }
}

pub(crate) fn write_kubeconfig(path: &Path, cluster: Value, user: Value) -> Result<()> {
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "testbed",
        "clusters": [{"name": "testbed", "cluster": cluster}],
        "users": [{"name": "testbed", "user": user}],
        "contexts": [{"name": "testbed", "context": {"cluster": "testbed", "user": "testbed"}}],
    });
    Ok(fs::write(path, serde_saphyr::to_string(&config)?)?)
}
